"""What an upsert of one row costs as its table grows."""

import random
from contextlib import ExitStack
from dataclasses import replace

from measuring import Timed, check_alike, median, p99, print_heading, print_row, race, times, verdict
from peers import embedded, open_duckdb
from product import load
from product_workload import ProductTable
from server import Hopgate

UPSERTS = 50


def accounts(rows: int) -> ProductTable:
    return ProductTable(
        f"accounts_{rows}",
        "id BIGINT, name TEXT, balance BIGINT, PRIMARY KEY (id) NOT ENFORCED",
        f"SELECT i AS id, md5(i::TEXT) AS name, 1 + i % 1000 AS balance FROM range({rows}) numbers(i)",
    )


def upserts(server: Hopgate) -> None:
    """Each upsert replaces a row at a random place with one whose balance is 0."""
    sizes, choose = [server.events.rows // it for it in (100, 10, 1)], random.Random(1)
    tables, keys = [accounts(it) for it in sizes], [[choose.randrange(it) for _ in range(UPSERTS)] for it in sizes]
    with embedded(open_duckdb, server.events) as duck:
        for table in tables:
            load(server, duck, table)
    statements = [
        [f"INSERT INTO {table.name} VALUES ({key}, 'closed', 0)" for key in own]
        for table, own in zip(tables, keys, strict=True)
    ]
    runs = race(UPSERTS, *map(server.plain.asking, statements))
    print_heading("An upsert of one row, ms", ["rows", "median", "p99", "over the smallest", "target"])
    for rows, table, own, took in zip(sizes, tables, keys, runs, strict=True):
        found = server.plain.run(f"SELECT COUNT(*), COUNT(*) FILTER (WHERE balance = 0) FROM {table.name}")
        check_alike(table.name, [found], [Timed(0, [(str(rows), str(len(set(own))))])])
        ratio = median(took) / median(runs[0])
        target = verdict("at most 2×", ratio <= 2) if rows == sizes[-1] else ""
        print_row(f"{rows:,}", median(took), p99(took), times(ratio), target)


def run(like: Hopgate) -> None:
    """The largest table has as many rows as `like` has."""
    events = replace(like.events, directory=like.events.directory / "upsert")
    events.directory.mkdir()
    with ExitStack() as stack:
        server = Hopgate(like.binary, events)
        stack.callback(server.stop)
        upserts(server)
