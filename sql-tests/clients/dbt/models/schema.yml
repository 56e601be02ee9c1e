models:
  - name: orders
    description: One row for each order, with its customer's country
    columns:
      - name: id
        description: The order's key
        data_tests: [unique, not_null]
      - name: status
        data_tests:
          - accepted_values: {arguments: {values: [paid, returned, open]}, config: {store_failures: true}}
      - name: customer_id
        data_tests:
          - relationships: {arguments: {to: "ref('customers')", field: id}}
  - name: customers
    columns:
      - {name: id, data_type: int, constraints: [{type: not_null}, {type: primary_key}]}
      - {name: name, data_type: text}
      - {name: paid, data_type: "numeric(12, 2)"}
unit_tests:
  - name: a_missing_country_is_unknown
    model: stg_customers
    given:
      - {input: "ref('raw_customers')", rows: [{id: 1, name: a}]}
    expect:
      rows: [{id: 1, country: unknown}]
