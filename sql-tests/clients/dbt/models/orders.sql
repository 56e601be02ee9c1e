{{ config(materialized='table', indexes=[{'columns': ['customer_id']}], grants={'select': ['reporter']},
          post_hook="insert into {{ target.schema }}_runs (model) values ('{{ this.name }}')") }}
with orders as (select * from {{ ref('stg_orders') }})
select orders.*, c.country, row_number() over (partition by customer_id order by orders.id) as nth
from orders join {{ ref('stg_customers') }} c on c.id = customer_id
