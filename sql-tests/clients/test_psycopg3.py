"""psycopg 3, which binds parameters and reads results in text or in binary."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from uuid import UUID

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.types import TypeInfo
from psycopg.types.json import Json, Jsonb
from psycopg_pool import ConnectionPool

from common import (
    AWKWARD,
    ENDLESS,
    OIDS,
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


def connect():
    return psycopg.connect(autocommit=True)


def value(connection, sql, parameters=None):
    return connection.execute(sql, parameters).fetchone()[0]


def login():
    with connect() as connection:
        assert connection.pgconn.ssl_in_use
        same(value(connection, "SELECT pg_backend_pid()"), connection.info.backend_pid)
        info = TypeInfo.fetch(connection, "text")
        same((info.oid, info.array_oid), (25, 1009))
        same(TypeInfo.fetch(connection, "no_such_type"), None)
    with refuses_password():
        psycopg.connect(password="wrong")


def types():
    with connect() as connection:
        connection.execute("SET TIME ZONE 'Asia/Kolkata'")
        for mark in ["%s", "%t", "%b"]:
            insert = f"INSERT INTO kinds VALUES ({', '.join([mark] * 18)})"
            connection.cursor().executemany(insert, [with_json(row, Json) for row in ROWS])
            for binary in [False, True]:
                cursor = connection.execute(READ_KINDS, binary=binary)
                read = cursor.fetchall()
                same(read, ROWS)
                same(read[0][13].utcoffset(), timedelta(hours=5, minutes=30))
                same([column.type_code for column in cursor.description], OIDS)
            same(connection.execute("DELETE FROM kinds").rowcount, 3)
            for column, among, count in [("id", [2, 3], 1), ("site", ["eu", "us", AWKWARD], 2), ("id", [], 0)]:
                same(
                    value(connection, f"SELECT COUNT(*) FROM shop.orders WHERE {column} = ANY({mark})", [among]), count
                )


def uuids_and_json():
    key = UUID("a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11")
    with connect() as connection:
        connection.execute("CREATE TEMPORARY TABLE documents (id uuid, body jsonb)")
        connection.execute("INSERT INTO documents VALUES (%s, %s)", [key, Jsonb({"a": 1})])
        same(value(connection, "SELECT COUNT(*) FROM documents WHERE id = ANY(%s)", [[str(key).upper()]]), 1)
        for mark in ["%s", "%t", "%b"]:
            for sql, parameters, expected in [
                ("SELECT COUNT(*) FROM documents WHERE id = ANY(?)", [[key]], 1),
                ("SELECT COUNT(*) FROM documents WHERE id <> ALL(?)", [[key]], 0),
                ("SELECT ?", [key], key),
                ("SELECT jsonb_build_object('j', ?)", [Jsonb([1])], {"j": [1]}),
                ("SELECT ? || ?", [Jsonb({"a": 1}), Jsonb({"b": 1})], {"a": 1, "b": 1}),
                ("SELECT ? - 'a'", [Jsonb({"a": 1})], {}),
            ]:
                same(value(connection, sql.replace("?", mark), parameters), expected)


def prepared():
    with psycopg.connect() as connection:
        # The driver prepares a statement after five runs, and deallocates them all after a rollback.
        for _ in range(2):
            for turn in range(8):
                same(
                    value(connection, "SELECT site FROM shop.orders WHERE id = %s", [turn % 2 + 1]),
                    ["eu", "us"][turn % 2],
                )
            connection.rollback()


def copy():
    with connect() as connection, connection.cursor() as cursor:
        for form in ["text", "binary"]:
            with cursor.copy(f"COPY kinds FROM STDIN (FORMAT {form})") as stream:
                stream.set_types(OIDS)
                for row in ROWS:
                    stream.write_row(row)
            same(cursor.execute(READ_KINDS).fetchall(), ROWS)
            with cursor.copy(f"COPY ({READ_KINDS}) TO STDOUT (FORMAT {form})") as stream:
                stream.set_types(OIDS)
                same(list(stream.rows()), ROWS)
            cursor.execute("DELETE FROM kinds")

        csv = b'c,i,p\n1,"a,""b""","{x,NULL}"\n2,"",{}\n3,,\n'
        with cursor.copy("COPY kinds (c, i, p) FROM STDIN (FORMAT csv, HEADER)") as stream:
            stream.write(csv)
        with cursor.copy("COPY (SELECT c, i, p FROM kinds ORDER BY c) TO STDOUT (FORMAT csv, HEADER)") as stream:
            same(b"".join(stream), csv)

        try:
            with cursor.copy("COPY numbers FROM STDIN") as stream:
                stream.write_row([1])
                raise InterruptedError
        except InterruptedError:
            same(cursor.execute(READ_NUMBERS).fetchall(), [])


def transactions():
    insert = "INSERT INTO numbers VALUES (%s)"
    with psycopg.connect() as connection, connect() as other:
        with connection.transaction():
            connection.execute(insert, [1])
            with fails("42P01"), connection.transaction():
                connection.execute(insert, [2])
                connection.execute("SELECT * FROM nowhere")
            with connection.transaction():
                connection.execute(insert, [3])
            same(connection.execute(READ_NUMBERS).fetchall(), [(1,), (3,)])
            same(other.execute(READ_NUMBERS).fetchall(), [])
        same(other.execute(READ_NUMBERS).fetchall(), [(1,), (3,)])

        connection.execute(insert, [4])
        connection.rollback()

        connection.execute(insert, [5])
        with fails("42P01"):
            connection.execute("SELECT * FROM nowhere")
        same(connection.info.transaction_status, TransactionStatus.INERROR)
        with fails("25P02"):
            connection.execute(insert, [6])
        same(connection.execute("COMMIT").statusmessage, "ROLLBACK")

        with fails("42P01"), other.pipeline():
            other.execute(insert, [7])
            other.execute("SELECT * FROM nowhere")
        same(other.execute(READ_NUMBERS).fetchall(), [(1,), (3,)])


def cursors():
    with psycopg.connect() as connection:
        for binary in [False, True]:
            with connection.cursor("named", binary=binary) as cursor:
                cursor.itersize = 300
                cursor.execute(f"SELECT i FROM ({THOUSAND}) u WHERE i >= %s ORDER BY i", [10])
                same(cursor.fetchmany(2), [(10,), (11,)])
                same(list(cursor), [(i,) for i in range(12, 1000)])
        same(list(connection.cursor().stream(THOUSAND)), [(i,) for i in range(1000)])


def cancel():
    with connect() as connection, connect() as other:
        cancel_endless(connection.execute, lambda sql: value(other, sql), connection.cancel_safe)
        same(value(connection, "SELECT 1"), 1)
        connection.execute("SET statement_timeout = 50")
        with fails("57014"):
            connection.execute(ENDLESS)


def pool():
    def ask(n):
        with connections.connection() as connection:
            return value(connection, "SELECT COUNT(*) + %s FROM shop.orders", [n])

    with (
        ConnectionPool(min_size=3, check=ConnectionPool.check_connection) as connections,
        ThreadPoolExecutor(6) as threads,
    ):
        same(list(threads.map(ask, range(30))), list(range(2, 32)))
        same(connections.get_stats().get("connections_lost", 0), 0)


run(login, types, uuids_and_json, prepared, copy, transactions, cursors, cancel, pool)
