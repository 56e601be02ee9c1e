"""asyncpg, which has the server infer every parameter's type, and sends and reads only binary values."""

import asyncio
import io
import json
from contextlib import asynccontextmanager

import asyncpg

from common import (
    AWKWARD,
    ENDLESS,
    OIDS,
    READ_KINDS,
    READ_NUMBERS,
    ROWS,
    RUNNING,
    THOUSAND,
    fails,
    same,
    with_json,
)

ENCODED = [with_json(row, json.dumps) for row in ROWS]


@asynccontextmanager
async def connect(**options):
    connection = await asyncpg.connect(**options)
    try:
        yield connection
    finally:
        await connection.close()


async def kinds(connection):
    return [with_json(tuple(row), json.loads) for row in await connection.fetch(READ_KINDS)]


async def column(connection, sql, *parameters):
    return [row[0] for row in await connection.fetch(sql, *parameters)]


async def login():
    async with connect() as connection:
        same(await connection.fetchval("SELECT pg_backend_pid()"), connection.get_server_pid())
    with fails("28P01"):
        await asyncpg.connect(password="wrong")


async def types():
    async with connect(server_settings={"timezone": "Asia/Kolkata"}) as connection:
        same(await connection.fetchval("SHOW timezone"), "Asia/Kolkata")
        insert = await connection.prepare(f"INSERT INTO kinds VALUES ({', '.join(f'${n + 1}' for n in range(18))})")
        same([parameter.oid for parameter in insert.get_parameters()], OIDS)
        await insert.executemany(ENCODED)
        same(await kinds(connection), ROWS)
        same([field.type.oid for field in (await connection.prepare(READ_KINDS)).get_attributes()], OIDS)

        same(await column(connection, "SELECT id FROM shop.orders WHERE id = ANY($1)", [2, 3]), [2])
        same(await column(connection, "SELECT id FROM shop.orders WHERE id = ANY($1::int8[])", []), [])
        same(await column(connection, "SELECT id FROM shop.orders WHERE site = ANY($1)", ["eu", AWKWARD, None]), [1])

        await connection.set_type_codec("json", schema="pg_catalog", encoder=json.dumps, decoder=json.loads)
        same(await column(connection, "SELECT q FROM kinds ORDER BY c"), [row[16] for row in ROWS])
        same(await connection.execute("DELETE FROM kinds"), "DELETE 3")


async def copy():
    async with connect() as connection:
        same(await connection.copy_records_to_table("kinds", records=ENCODED), "COPY 3")
        same(await kinds(connection), ROWS)
        for form in ["text", "csv", "binary"]:
            buffer = io.BytesIO()
            same(await connection.copy_from_table("kinds", output=buffer, format=form), "COPY 3")
            await connection.execute("DELETE FROM kinds")
            buffer.seek(0)
            same(await connection.copy_to_table("kinds", source=buffer, format=form), "COPY 3")
            same(await kinds(connection), ROWS)
        buffer = io.BytesIO()
        await connection.copy_from_query("SELECT * FROM shop.orders WHERE id = $1", 2, output=buffer, format="csv")
        same(buffer.getvalue(), b"2,us,5.00,2022-08-01 11:30:00\n")


async def transactions():
    insert = "INSERT INTO numbers VALUES ($1)"
    async with connect() as connection, connect() as other:
        async with connection.transaction():
            await connection.execute(insert, 1)
            with fails("25P02"):
                async with connection.transaction():
                    await connection.execute(insert, 2)
                    with fails("42P01"):
                        await connection.fetch("SELECT * FROM nowhere")
                    await connection.execute(insert, 3)
            async with connection.transaction(isolation="read_committed"):
                await connection.execute(insert, 4)
            same(await column(connection, READ_NUMBERS), [1, 4])
            same(await column(other, READ_NUMBERS), [])

        transaction = connection.transaction()
        await transaction.start()
        await connection.execute(insert, 5)
        await transaction.rollback()
        with fails("25006"):
            async with connection.transaction(readonly=True):
                await connection.execute(insert, 6)
        assert not connection.is_in_transaction()
        same(await column(other, READ_NUMBERS), [1, 4])


async def cursors():
    async with connect() as connection, connection.transaction():
        same([row[0] async for row in connection.cursor(THOUSAND, prefetch=300)], list(range(1000)))
        cursor = await connection.cursor(THOUSAND)
        same([row[0] for row in await cursor.fetch(2)], [0, 1])
        same(await cursor.forward(10), 10)
        same((await cursor.fetchrow())[0], 12)


async def cancel():
    async def started():
        query = asyncio.create_task(connection.fetchval(ENDLESS))
        while not query.done() and await other.fetchval(RUNNING) == 0:
            pass
        return query

    async with connect() as connection, connect() as other:
        query = await started()
        same(await other.fetchval("SELECT pg_cancel_backend($1)", connection.get_server_pid()), True)
        with fails("57014"):
            await query

        # Cancelling the task sends a cancel request, and the next statement waits until that has worked.
        query = await started()
        query.cancel()
        await asyncio.wait([query])
        assert query.cancelled()
        same(await connection.fetchval("SELECT 1"), 1)
        same(await other.fetchval(RUNNING), 0)


async def pool():
    async with asyncpg.create_pool(min_size=1, max_size=1) as connections:
        async with connections.acquire() as connection:
            pid = connection.get_server_pid()
            await connection.execute("SET search_path = shop")
        same(tuple(await connections.fetchrow("SELECT pg_backend_pid(), current_schema()")), (pid, "public"))
        sql = "SELECT COUNT(*) FROM shop.orders WHERE id <= $1"
        same(await asyncio.gather(*(connections.fetchval(sql, n) for n in range(4))), [0, 1, 2, 2])


for check in [login, types, copy, transactions, cursors, cancel, pool]:
    asyncio.run(check())
