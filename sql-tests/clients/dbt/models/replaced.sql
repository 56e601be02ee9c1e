{{ config(materialized='incremental', unique_key='id', on_schema_change='sync_all_columns') }}
select id, status, {{ 'amount' if var('second', false) else 'channel' }} from {{ ref('stg_orders') }}
