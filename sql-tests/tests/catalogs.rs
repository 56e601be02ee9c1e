//! `pg_catalog` and `information_schema`, as psql and other tools ask about them.

use hopgate_sql_tests::{Client, Server};

use crate::drivers::{FIXTURE, has_psql};
use crate::serve;

async fn shop() -> (Server, Client) {
    let server = serve();
    let client = server.connect().await;
    client.run(FIXTURE).await;
    (server, client)
}

#[tokio::test]
async fn psql_lists_and_describes() {
    if !has_psql() {
        return;
    }
    let (server, _) = shop().await;
    let shown = |command: &str| {
        let (output, errors) = server.psql(&["-A", "-P", "footer=off", "-c", command]);
        assert_eq!(errors, "", "{command}");
        output
    };
    for (command, wanted) in [
        (r"\l", "\nhopgate|admin|UTF8|"),
        (r"\dn", "\npublic|admin\nshop|admin\nsys|admin\n"),
        (r"\dt", "Owner\npublic|kinds|table|admin\npublic|numbers|table|admin\n"),
        (r"\dt+ shop.*", "\nshop|orders|table|admin|permanent|heap|"),
        (r"\dv shop.*", "Owner\nshop|large|view|admin\n"),
        (r"\dm shop.*", "Owner\nshop|by_site|materialized view|admin\n"),
        (
            r"\d shop.orders",
            "\nid|bigint||not null|\nsite|text|||\nprice|numeric(10,2)|||\nts|timestamp(3) without time zone|||\n",
        ),
        (r"\d kinds", "\no|integer[]|||\np|text[]|||\nq|json|||\nr|json|||\n"),
        (r"\d shop.sites", "\"sites_pkey\" PRIMARY KEY, btree (site)"),
        (r"\d+ shop.by_site", "COUNT(*) AS orders FROM shop.orders GROUP BY site"),
        (r"\du", "\nadmin|Superuser"),
    ] {
        assert!(shown(command).contains(wanted), "{command}\n{}", shown(command));
    }
    shown("CREATE ROLE ann; GRANT SELECT, INSERT ON numbers TO ann");
    assert!(shown(r"\dp numbers").contains("|ann=ra/admin|"));
}

/// Every catalog can be read, and has as many columns as the catalogs say.
#[tokio::test]
async fn the_catalogs_describe_themselves() {
    let (_server, client) = shop().await;
    let all =
        client.run("SELECT oid::regclass, relnatts FROM pg_class WHERE relkind <> 'i' AND relname <> 'sites'").await;
    assert_eq!(all.lines().count(), 74);
    for (name, count) in all.lines().filter_map(|line| line.split_once(' ')) {
        let statement = client.driver.prepare(&format!("SELECT * FROM {name}")).await.unwrap();
        assert_eq!(statement.columns().len().to_string(), count, "{name}");
        client.try_prepared(&statement, &[]).await.unwrap();
    }
}

#[tokio::test]
async fn tools_get_their_answers() {
    let (mut server, client) = shop().await;
    for (sql, answer) in [
        ("", ""),
        ("-- ping", ""),
        ("SHOW TRANSACTION ISOLATION LEVEL", "read committed"),
        ("SET SESSION TIMEZONE TO 'Asia/Shanghai'; SELECT current_setting('TimeZone'), current_setting('no', true)", "Asia/Shanghai NULL"),
        ("SELECT set_config('search_path', 'shop, \"$user\", public', false); SELECT id FROM large", "shop, \"$user\", public\n1"),
        ("SELECT current_schema, current_schemas(true), 'orders'::regclass, 'sys.tables'::regclass", "shop {pg_catalog,shop,public} orders sys.tables"),
        ("SELECT (parse_ident('Shop.\"A.b\"'))[2], quote_ident('user'), format('%I %L', 'a b', 'it''s')", "A.b \"user\" \"a b\" 'it''s'"),
        (
            "SELECT column_name, data_type, is_nullable, numeric_precision, numeric_scale, datetime_precision
             FROM information_schema.columns WHERE table_name = 'orders' ORDER BY ordinal_position",
            "id bigint NO 64 0 NULL\nsite text YES NULL NULL NULL\nprice numeric YES 10 2 NULL\nts timestamp without time zone YES NULL NULL 3",
        ),
        (
            "SELECT table_name, column_name FROM information_schema.table_constraints
             JOIN information_schema.key_column_usage USING (table_schema, table_name)",
            "sites site",
        ),
        // A subquery that reads the outer row in its FROM.
        (
            "SELECT table_name FROM information_schema.tables t WHERE EXISTS (
               SELECT 1 FROM unnest(string_to_array(current_setting('search_path'), ',')) AS s WHERE trim(s) = t.table_schema
             ) AND table_type = 'BASE TABLE' ORDER BY 1 DESC LIMIT 3 OFFSET 1",
            "orders\nnumbers\nkinds",
        ),
        (
            "SELECT c.relname, (SELECT string_agg(attname, '+' ORDER BY attnum DESC) FROM pg_attribute WHERE attrelid = c.oid), conname
             FROM pg_class c LEFT JOIN pg_constraint k ON k.conrelid = c.oid WHERE relname IN ('large', 'sites') ORDER BY conname NULLS FIRST",
            "large price+id NULL\nsites name+site sites_pkey",
        ),
        (
            "SELECT relkind, COUNT(*), row_number() OVER (ORDER BY COUNT(*) DESC, relkind) FROM pg_class
             WHERE relnamespace = 'shop'::regnamespace GROUP BY 1 HAVING MIN(relnatts) > 1 ORDER BY 3",
            "r 2 1\nm 1 2\nv 1 3",
        ),
        ("SELECT 1 NOT IN (SELECT NULLIF(oid, 2) FROM pg_am), 2 = ANY ('{2,NULL}'::oid[]), NULL AND false FROM pg_database", "NULL t f"),
        ("SELECT n_live_tup, has_table_privilege(relid, 'select') FROM pg_stat_user_tables WHERE relname = 'orders'", "2 t"),
        ("SELECT state, now() - backend_start < interval '1 day' FROM pg_stat_activity WHERE pid = pg_backend_pid()", "active t"),
        // These two take the general planner: one for its function, and one for its table.
        ("SELECT ROUND(AVG(relnatts)) FROM pg_class WHERE relname = 'orders'", "4"),
        ("SELECT site FROM orders JOIN pg_catalog.pg_am ON id = oid", "us"),
    ] {
        assert_eq!(client.run(sql).await, answer, "{sql}");
    }
    for (sql, state) in [
        ("SELECT 'nowhere'::regclass", "42P01"),
        ("SELECT * FROM pg_catalog.pg_nothing", "42P01"),
        ("SELECT oid FROM pg_class, pg_type", "42702"),
        ("SELECT relname, COUNT(*) FROM pg_class", "42803"),
        ("SELECT (SELECT oid FROM pg_am)::regclass", "21000"),
    ] {
        assert_eq!(client.state(sql).await, state, "{sql}");
    }
    let number = client.run("SELECT 'shop.orders'::regclass::oid").await;
    server.restart();
    assert_eq!(
        server.connect().await.run(&format!("SELECT relname FROM pg_class WHERE oid = {number}")).await,
        "orders"
    );
}
