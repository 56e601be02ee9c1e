{{ config(materialized='table', contract={'enforced': true}) }}
select c.id, c.name, coalesce(sum(amount), 0)::numeric(12, 2) as paid
from {{ ref('stg_customers') }} c left join {{ ref('paid') }} p on p.customer_id = c.id
group by 1, 2
