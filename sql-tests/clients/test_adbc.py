"""The ADBC driver, which reads and writes Arrow tables through binary COPY."""

import json
from decimal import Decimal

import pyarrow as pa
from adbc_driver_manager import ProgrammingError
from adbc_driver_postgresql import dbapi

from common import (
    COLUMNS,
    READ_KINDS,
    READ_NUMBERS,
    ROWS,
    THOUSAND,
    cancel_endless,
    fails,
    refuses_password,
    run,
    same,
    with_json,
)

URI = "postgresql://"
TYPES = [
    *(pa.int16(), pa.int16(), pa.int32(), pa.int64(), pa.float32(), pa.float64(), pa.decimal128(12, 3), pa.bool_()),
    *(pa.string(), pa.binary(), pa.date32(), pa.time64("us"), pa.timestamp("us"), pa.timestamp("us", "UTC")),
    *(pa.list_(pa.int32()), pa.list_(pa.string()), pa.string(), pa.string()),
]


def rows(cursor, sql, parameters=None):
    cursor.execute(sql, parameters)
    return cursor.fetchall()


def login():
    with refuses_password():
        dbapi.connect(f"{URI}?password=wrong")


def objects():
    with dbapi.connect(URI) as connection:
        same(connection.adbc_current_db_schema, "public")
        name = connection.adbc_current_catalog
        [catalog] = connection.adbc_get_objects(catalog_filter=name, db_schema_filter="shop").read_all().to_pylist()
        [schema] = catalog["catalog_db_schemas"]
        tables = {table["table_name"]: table for table in schema["db_schema_tables"]}
        same(
            {name: (t["table_type"], [c["column_name"] for c in t["table_columns"]]) for name, t in tables.items()},
            {
                "by_site": ("materialized view", ["site", "orders"]),
                "large": ("view", ["id", "price"]),
                "orders": ("table", ["id", "site", "price", "ts"]),
                "sites": ("table", ["site", "name"]),
            },
        )
        [key] = tables["sites"]["table_constraints"]
        same(
            (key["constraint_name"], key["constraint_type"], key["constraint_column_names"]),
            ("sites_pkey", "PRIMARY KEY", ["site"]),
        )

        # The driver reads numeric and json as text.
        kinds = connection.adbc_get_table_schema("kinds")
        same(kinds.names, COLUMNS)
        same([getattr(kind, "storage_type", kind) for kind in kinds.types], [*TYPES[:6], pa.string(), *TYPES[7:]])
        same(connection.adbc_get_table_schema("orders", db_schema_filter="shop").names, ["id", "site", "price", "ts"])


def types():
    encoded = [with_json(row, json.dumps) for row in ROWS]
    table = pa.table(list(zip(*encoded, strict=True)), pa.schema(zip(COLUMNS, TYPES, strict=True)))
    with dbapi.connect(URI, autocommit=True) as connection, connection.cursor() as cursor:
        cursor.execute("SET TIME ZONE 'Asia/Kolkata'")
        same(cursor.adbc_ingest("kinds", table, mode="append"), 3)
        read = [
            with_json((*row[:6], row[6] and Decimal(row[6]), *row[7:]), json.loads) for row in rows(cursor, READ_KINDS)
        ]
        same(read, ROWS)
        same(rows(cursor, "SELECT site FROM shop.orders WHERE id = $1", [2]), [("us",)])
        same(rows(cursor, "SELECT site FROM shop.orders WHERE id = ANY($1)", [[1, 3]]), [("eu",)])
        same(rows(cursor, THOUSAND), [(i,) for i in range(1000)])


def ingest():
    table = pa.table({"id": range(10_000), "name": [None if i % 7 == 0 else f"n{i}" for i in range(10_000)]})
    with dbapi.connect(URI, autocommit=True) as connection, connection.cursor() as cursor:
        for mode, count in [("create", 10_000), ("create_append", 20_000), ("replace", 10_000)]:
            same(cursor.adbc_ingest("made", table, mode=mode, db_schema_name="shop"), 10_000)
            same(rows(cursor, "SELECT COUNT(*) FROM shop.made"), [(count,)])
        cursor.execute("SELECT * FROM shop.made ORDER BY id")
        same(cursor.fetch_arrow_table(), table)


def transactions():
    with dbapi.connect(URI) as connection, connection.cursor() as cursor:
        cursor.executemany("INSERT INTO numbers VALUES ($1)", [(1,), (2,)])
        connection.commit()
        cursor.adbc_ingest("numbers", pa.table({"n": [3]}), mode="append")
        same(rows(cursor, READ_NUMBERS), [(1,), (2,), (3,)])
        with fails("42P01"):
            cursor.execute("SELECT * FROM nowhere")
        # The driver sees the aborted state, and refuses by itself.
        try:
            cursor.execute("SELECT 1")
        except ProgrammingError as error:
            assert "error state" in str(error), error
        else:
            raise AssertionError("an aborted transaction went on")
        connection.rollback()
        same(rows(cursor, READ_NUMBERS), [(1,), (2,)])


def cancel():
    with (
        dbapi.connect(URI, autocommit=True) as connection,
        # Without COPY around it, the query shows in pg_stat_activity as it is written.
        connection.cursor(adbc_stmt_kwargs={"adbc.postgresql.use_copy": False}) as cursor,
        dbapi.connect(URI, autocommit=True) as other,
        other.cursor() as watcher,
    ):
        cancel_endless(lambda sql: rows(cursor, sql), lambda sql: rows(watcher, sql)[0][0], connection.adbc_cancel)
        same(rows(cursor, "SELECT 1"), [(1,)])


run(login, objects, types, ingest, transactions, cancel)
