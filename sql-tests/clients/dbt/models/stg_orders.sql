select id, customer_id, ordered_on, amount::numeric(10, 2) as amount, status, details::jsonb ->> 'channel' as channel
from {{ ref('raw_orders') }}
