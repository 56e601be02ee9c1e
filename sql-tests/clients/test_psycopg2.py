"""psycopg2, which writes parameters into the statement and speaks the simple protocol."""

import io
from contextlib import closing, contextmanager
from datetime import timedelta

import psycopg2
from psycopg2.extensions import TRANSACTION_STATUS_IDLE, TRANSACTION_STATUS_INERROR
from psycopg2.extras import Json, execute_values
from psycopg2.pool import SimpleConnectionPool

from common import (
    AWKWARD,
    COLUMNS,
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


@contextmanager
def session(autocommit=False):
    with closing(psycopg2.connect("")) as connection:
        connection.autocommit = autocommit
        yield connection, connection.cursor()


def rows(cursor, sql, parameters=None):
    cursor.execute(sql, parameters)
    return [tuple(bytes(value) if isinstance(value, memoryview) else value for value in row) for row in cursor]


def login():
    with session() as (connection, cursor):
        assert connection.info.ssl_in_use
        same(rows(cursor, "SELECT current_user, current_database()"), [("admin", connection.info.dbname)])
        same(rows(cursor, "SELECT pg_backend_pid()"), [(connection.get_backend_pid(),)])
    with refuses_password():
        psycopg2.connect(password="wrong")


def types():
    with session(autocommit=True) as (_, cursor):
        cursor.execute("SET TIME ZONE 'Asia/Kolkata'")
        cursor.executemany(f"INSERT INTO kinds VALUES ({', '.join(['%s'] * 18)})", [with_json(r, Json) for r in ROWS])
        read = rows(cursor, READ_KINDS)
        same(read, ROWS)
        same(read[0][13].utcoffset(), timedelta(hours=5, minutes=30))
        same([(column.name, column.type_code) for column in cursor.description], list(zip(COLUMNS, OIDS, strict=True)))
        same((cursor.description[6].precision, cursor.description[6].scale), (12, 3))
        same(rows(cursor, "SELECT id FROM shop.orders WHERE id = ANY(%s)", [[2, 3]]), [(2,)])
        same(rows(cursor, "SELECT id FROM shop.orders WHERE site = ANY(%s)", [["eu", AWKWARD]]), [(1,)])
        same(rows(cursor, "SELECT id FROM shop.orders WHERE id = ANY(%s)", [[]]), [])


def copy():
    with session(autocommit=True) as (_, cursor):
        for form, buffer in [("text", io.StringIO()), ("csv", io.StringIO()), ("binary", io.BytesIO())]:
            cursor.copy_expert(f"COPY kinds TO STDOUT (FORMAT {form})", buffer)
            cursor.execute("DELETE FROM kinds")
            buffer.seek(0)
            cursor.copy_expert(f"COPY kinds FROM STDIN (FORMAT {form})", buffer)
            same(cursor.rowcount, 3)
            same(rows(cursor, READ_KINDS), ROWS)

        cursor.copy_from(io.StringIO("7\n"), "numbers", columns=["n"])
        with fails("22P02"):
            cursor.copy_from(io.StringIO("8\nnine\n"), "numbers")
        out = io.StringIO()
        cursor.copy_to(out, "numbers")
        same(out.getvalue(), "7\n")
        cursor.execute("DELETE FROM numbers")


def transactions():
    with session() as (connection, cursor), session(autocommit=True) as (_, other):
        execute_values(cursor, "INSERT INTO numbers VALUES %s", [(1,), (2,)])
        same(rows(cursor, READ_NUMBERS), [(1,), (2,)])
        same(rows(other, READ_NUMBERS), [])
        connection.commit()
        same(rows(other, READ_NUMBERS), [(1,), (2,)])

        cursor.execute("INSERT INTO numbers VALUES (3)")
        with fails("42P01"):
            cursor.execute("SELECT * FROM nowhere")
        same(connection.info.transaction_status, TRANSACTION_STATUS_INERROR)
        with fails("25P02"):
            cursor.execute("SELECT 1")
        connection.rollback()
        same(connection.info.transaction_status, TRANSACTION_STATUS_IDLE)

        cursor.execute("INSERT INTO numbers VALUES (4); SAVEPOINT s; INSERT INTO numbers VALUES (5)")
        cursor.execute("ROLLBACK TO SAVEPOINT s")
        connection.commit()
        same(rows(other, READ_NUMBERS), [(1,), (2,), (4,)])

        connection.set_session(readonly=True)
        with fails("25006"):
            cursor.execute("INSERT INTO numbers VALUES (6)")


def cursors():
    with session() as (connection, _), connection.cursor("named") as cursor:
        cursor.itersize = 300
        cursor.execute(THOUSAND)
        same(cursor.fetchone(), (0,))
        same(cursor.fetchmany(2), [(1,), (2,)])
        same(list(cursor), [(i,) for i in range(3, 1000)])


def cancel():
    with session(autocommit=True) as (connection, cursor), session(autocommit=True) as (_, other):
        cancel_endless(cursor.execute, lambda sql: rows(other, sql)[0][0], connection.cancel)
        same(rows(cursor, "SELECT 1"), [(1,)])


def pool():
    connections = SimpleConnectionPool(1, 1, "")
    connection = connections.getconn()
    connection.cursor().execute("SET search_path = shop")
    connection.commit()
    same(rows(connection.cursor(), "SELECT COUNT(*) FROM orders"), [(2,)])
    connections.putconn(connection)
    assert connections.getconn() is connection
    connection.reset()
    same(rows(connection.cursor(), "SELECT current_schema()"), [("public",)])
    connections.closeall()


run(login, types, copy, transactions, cursors, cancel, pool)
