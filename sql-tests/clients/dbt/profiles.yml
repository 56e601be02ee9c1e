shop:
  outputs:
    default:
      type: postgres
      host: 127.0.0.1
      port: "{{ env_var('PGPORT') | int }}"
      user: "{{ env_var('PGUSER') }}"
      password: ""
      dbname: hopgate
      schema: shop
      threads: 4
