"""Automatic projections beside those that are made by hand, on the product analytics and the star workloads."""

import random
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import product_workload
import star_workload
from measuring import check_alike, median, print_heading, print_row, times, verdict
from peers import embedded, open_duckdb
from product import load
from product_workload import ProductTable
from server import Hopgate
from star import ENABLED
from wire import Wire

REQUESTS = 21
# The dashboard is refreshed until nothing has been decided for this many seconds.
QUIET_SECONDS = 20

Dashboards = list[dict[str, str]]


def timed(wire: Wire, dashboards: Dashboards) -> dict[str, float]:
    return {name: median([wire.run(it[name]) for it in dashboards]) for name in dashboards[0]}


def settle(server: Hopgate, dashboards: Dashboards) -> float:
    """Refreshes the dashboard every five seconds. Gives the seconds until the last projection was ready."""
    began = changed = time.perf_counter()
    known, turn = None, 0
    while time.perf_counter() - changed < QUIET_SECONDS:
        for query in dashboards[turn % len(dashboards)].values():
            server.plain.run(query)
        states = server.plain.run("SELECT name, state FROM sys.projections").rows
        if states != known or any(state == "backfilling" for _, state in states):
            known, changed = states, time.perf_counter()
        turn += 1
        time.sleep(5 if turn >= 3 else 0)
    return changed - began


def compare(title: str, server: Hopgate, facts: str, by_hand: dict[str, str], dashboards: Dashboards) -> None:
    def number(query: str) -> float:
        return float(server.plain.run(query).rows[0][0])

    answers = {name: server.plain.run(query) for name, query in dashboards[-1].items()}
    advice = server.plain.run("SELECT * FROM sys.projection_advice").ms
    server.plain.run(f"ALTER TABLE {facts} SET ('projections.auto' = 'true')")
    seconds = settle(server, dashboards)
    automatic = timed(server.plain, dashboards)
    for name, answer in answers.items():
        check_alike(name, [answer], [server.plain.run(dashboards[-1][name])])
    count = number("SELECT COUNT(*) FROM sys.projections")
    share = number(
        f"SELECT (SELECT SUM(bytes) FROM sys.projections) * 1.0 / bytes FROM sys.tables WHERE name = '{facts}'"
    )
    server.plain.run(f"ALTER TABLE {facts} RESET ('projections.auto')")
    while number("SELECT COUNT(*) FROM sys.projections"):
        time.sleep(0.5)
    for name, query in by_hand.items():
        server.plain.run(f"CREATE PROJECTION {name} AS {query}; ALTER PROJECTION {name} REFRESH")
    server.plain.run(ENABLED)
    made = timed(server.plain, dashboards)
    print_heading(f"Automatic projections, {title}", ["query", "automatic, ms", "by hand", "speed", "target"])
    for name, ms in automatic.items():
        print_row(name, ms, made[name], times(made[name] / ms), "")
    mean = statistics.geometric_mean(made[name] / ms for name, ms in automatic.items())
    print_row("geometric mean", "", "", times(mean), verdict("0.5×", mean >= 0.5))
    print_heading(
        "What they took", ["projections", "share of the table", "target", "ready after, s", "first advice, ms"]
    )
    print_row(f"{count:.0f}", f"{share:.1%}", verdict("at most 25%", share <= 0.25), seconds, advice)


def serving(like: Hopgate, name: str, tables: list[ProductTable], use: Callable[[Hopgate], None]) -> None:
    events = replace(like.events, directory=like.events.directory / f"automatic-{name}")
    events.directory.mkdir()
    with ExitStack() as stack:
        server, duck = Hopgate(like.binary, events), stack.enter_context(embedded(open_duckdb, events))
        stack.callback(server.stop)
        for table in tables:
            load(server, duck, table)
        use(server)


def run(like: Hopgate) -> None:
    panels = [{name: it.hopgate for name, it in variant.items()} for variant in product_workload.variants()[:REQUESTS]]
    serving(
        like,
        "product",
        product_workload.tables(like.events.rows),
        lambda it: compare(f"product analytics, {it.events}", it, "events", product_workload.PROJECTIONS, panels),
    )
    scale, choose, star = like.events.rows / 1e6, random.Random(1), []
    for table in [*star_workload.DIMENSIONS, star_workload.LINEORDER]:
        key = "" if table is star_workload.LINEORDER else f", PRIMARY KEY ({table.key}) NOT ENFORCED"
        star.append(
            ProductTable(table.name, table.columns + key, table.select(f"range(1, {table.rows(scale) + 1})", scale))
        )
    queries = [star_workload.queries(choose) for _ in range(REQUESTS)]
    serving(
        like,
        "star",
        star,
        lambda it: compare(f"SSB-like at scale {scale:g}", it, "lineorder", star_workload.PROJECTIONS, queries),
    )
