name: shop
profile: shop
flags:
  send_anonymous_usage_stats: false
models:
  +persist_docs: {relation: true, columns: true}
on-run-start:
  - create table if not exists {{ target.schema }}_runs (id serial, model text)
