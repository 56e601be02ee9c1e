select day::date as day, count(id) as orders
from generate_series(timestamp '2024-01-01', timestamp '2024-01-08', interval '1 day') day
left join {{ ref('orders') }} on ordered_on = day
group by 1
