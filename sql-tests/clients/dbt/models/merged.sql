{{ config(materialized='incremental', incremental_strategy='merge', unique_key=['customer_id', 'status']) }}
select customer_id, status, count(*) as orders from {{ ref('stg_orders') }} group by 1, 2
