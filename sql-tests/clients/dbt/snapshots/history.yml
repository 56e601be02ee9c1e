snapshots:
  - name: customer_history
    relation: ref('raw_customers')
    config: {unique_key: id, strategy: timestamp, updated_at: updated_at}
  - name: order_history
    relation: ref('stg_orders')
    config: {unique_key: id, strategy: check, check_cols: [status], hard_deletes: invalidate}
