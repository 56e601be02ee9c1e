{{ config(materialized='materialized_view') }}
select status, count(*) as orders from {{ ref('appended') }} group by status
