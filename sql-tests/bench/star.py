"""The star workload beside DuckDB and ClickHouse: the backfill, the 13 queries, and answers right after changes."""

import random
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace

from measuring import Timed, check_alike, median, print_heading, print_row, race, times, verdict
from peers import Embedded, embedded, open_clickhouse, open_duckdb
from server import Hopgate
from star_workload import CUSTOMER, DIMENSIONS, LINEORDER, PART, PROJECTIONS, StarTable, queries
from wire import Wire
from workload import literal

# How often each query is asked, how often of the engines that take seconds, and how often each change is made.
REQUESTS, SLOW_REQUESTS, REPEATS = 21, 3, 3
ENABLED = "SET 'table.optimizer.materialization-enabled' = 'true'"


@dataclass(frozen=True)
class StarEngines:
    """The same rows in each engine."""

    scale: float
    server: Hopgate
    in_memory: Embedded
    on_parquet: Embedded
    clickhouse: Embedded

    def file(self, table: StarTable) -> str:
        return literal(self.server.events.directory / f"{table.name}.parquet")

    def load(self, table: StarTable) -> None:
        name, file, is_facts = table.name, self.file(table), table is LINEORDER
        rows = table.select(f"range(1, {table.rows(self.scale) + 1})", self.scale)
        self.on_parquet.run(f"COPY ({rows}) TO {file}; CREATE VIEW {name} AS FROM {file}")
        self.in_memory.run(f"CREATE TABLE {name} AS FROM {file}")
        order = "lo_orderdate, lo_orderkey" if is_facts else table.key
        self.clickhouse.run(f"CREATE TABLE {name} ({table.columns}) ENGINE = MergeTree ORDER BY ({order})")
        self.clickhouse.run(f"INSERT INTO {name} SELECT * FROM file({file}, Parquet)")
        self.clickhouse.run(f"OPTIMIZE TABLE {name} FINAL")
        key = "" if is_facts else f", PRIMARY KEY ({table.key}) NOT ENFORCED"
        self.server.plain.run(f"""CREATE TABLE {name} ({table.columns}{key});
            CREATE TABLE given ({table.columns}) WITH ('connector' = 'filesystem', 'format' = 'parquet', 'path' = {file});
            INSERT INTO {name} SELECT * FROM given; DROP TABLE given""")

    def write(self, table: StarTable, rows: str) -> Callable[[], Timed]:
        """Upserts or appends the rows of a query in DuckDB's tables. Gives the function that does so in Hopgate's."""
        file = self.server.events.directory / "change.csv"
        if table is not LINEORDER:
            self.in_memory.run(f"DELETE FROM {table.name} WHERE {table.key} IN (SELECT {table.key} FROM ({rows}))")
        self.in_memory.run(f"INSERT INTO {table.name} {rows}; COPY ({rows}) TO {literal(file)} (HEADER false)")
        return lambda: self.server.plain.copy(table.name, file.read_bytes())

    def settle(self) -> None:
        self.server.plain.run("; ".join(f"ALTER PROJECTION {name} REFRESH" for name in PROJECTIONS))


def backfill(engines: StarEngines) -> None:
    columns = ["projection", "slice rows", "Hopgate, s", "peak MB", "DuckDB in memory", "on Parquet", "target"]
    print_heading(f"Backfill of a star, SSB-like at scale {engines.scale:g}", columns)
    server = engines.server
    for name, query in PROJECTIONS.items():
        server.restart()
        ours = server.plain.run(f"CREATE PROJECTION {name} AS {query}; ALTER PROJECTION {name} REFRESH").ms / 1000
        peak, ducks = server.peak_megabytes(), (engines.in_memory, engines.on_parquet)
        in_memory, on_parquet = (duck.run(f"CREATE TABLE made AS {query}").ms / 1000 for duck in ducks)
        sizes = [duck.run("SELECT COUNT(*), SUM(total) FROM made") for duck in ducks]
        check_alike(name, [server.plain.run(f"SELECT COUNT(*), SUM(total) FROM {name}")], *([it] for it in sizes))
        for duck in ducks:
            duck.run("DROP TABLE made")
        target = verdict("no slower than DuckDB", ours <= in_memory)
        print_row(name, f"{int(sizes[0].rows[0][0]):,}", ours, peak, in_memory, on_parquet, target)


def thirteen(engines: StarEngines) -> None:
    columns = ["query", "Hopgate, ms", "DuckDB in memory", "gain", "target", "Hopgate's first"]
    columns += ["Hopgate plain", "DuckDB on Parquet", "ClickHouse"]
    print_heading(f"Queries of a star, SSB-like at scale {engines.scale:g}", columns)
    choose, server, gains = random.Random(1), engines.server, []
    server.rewritten.run(ENABLED)
    variants = [queries(choose) for _ in range(REQUESTS)]
    for name in variants[0]:
        asked = [it[name] for it in variants]
        first = server.rewritten.run(asked[-1])
        ours, duck = race(REQUESTS, server.rewritten.asking(asked), engines.in_memory.asking(asked))
        slow = race(SLOW_REQUESTS, *(it.asking(asked) for it in (server.plain, engines.on_parquet, engines.clickhouse)))
        check_alike(name, ours, duck)
        check_alike(name, duck[:SLOW_REQUESTS], *slow)
        gains.append(gain := median(duck) / median(ours))
        target = verdict("30×", gain >= 30)
        print_row(name, median(ours), median(duck), times(gain), target, first.ms, *map(median, slow))
    mean = statistics.geometric_mean(gains)
    print_row("geometric mean", "", "", times(mean), verdict("100×", mean >= 100), *[""] * 4)


def after_change(engines: StarEngines, wire: Wire, query: str, write: Callable[[], Timed]) -> list[float]:
    """The usual time of a query, its first after the write, the time until it is usual again, and its plain time."""
    engines.settle()
    usual = median([wire.run(query) for _ in range(21)])
    write()
    written, first = time.perf_counter(), wire.run(query)
    recovered, latest = 0.0, first
    while latest.ms > 1.5 * usual:
        recovered, latest = (time.perf_counter() - written) * 1000, wire.run(query)
        if recovered > 600_000:
            raise SystemExit("gave up waiting for the usual speed")
    engines.settle()
    plain = engines.server.plain.run(query)
    check_alike(query, [engines.in_memory.run(query)], [first], [latest], [plain], [wire.run(query)])
    return [usual, first.ms, recovered, plain.ms]


def changes(engines: StarEngines) -> None:
    columns = ["change", "query", "usual, ms", "first answer", "usual again after", "plain", "target"]
    print_heading(f"Answers after a change to a star, SSB-like at scale {engines.scale:g}", columns)
    # It lets the gateway take the plain query where that is quicker, as it does for users.
    wire, choose, scale = Wire(engines.server.port), random.Random(2), engines.scale
    wire.run(ENABLED)

    def measure(table: StarTable, name: str, rows: Callable[[int], str]) -> list[float]:
        runs = [
            after_change(engines, wire, queries(choose)[name], engines.write(table, rows(turn)))
            for turn in range(REPEATS)
        ]
        return [statistics.median(it) for it in zip(*runs, strict=True)]

    def new_rows(table: StarTable, count: int) -> Callable[[int], str]:
        first = table.rows(scale) + 1
        return lambda turn: table.select(f"range({first + turn * count}, {first + (turn + 1) * count})", scale)

    def scattered(table: StarTable, count: int, shift: int, touch: int) -> Callable[[int], str]:
        step = table.rows(scale) // count
        numbers = f"range({{}}, {step * count + 1}, {step})"
        return lambda turn: table.select(numbers.format(1 + turn % step), scale, shift, touch * (1 + turn))

    def report_free(what: str, table: StarTable, name: str, rows: Callable[[int], str]) -> None:
        usual, first, *_ = figures = measure(table, name, rows)
        print_row(what, name, *figures, verdict("within 1.5× of the usual", first <= 1.5 * usual))

    print_row("10,000 new facts", "4.1", *measure(LINEORDER, "4.1", new_rows(LINEORDER, 10_000)), "")
    for table, name in [(CUSTOMER, "4.1"), (PART, "2.1")]:
        report_free(f"an unused column of 100 {table.name}s", table, name, scattered(table, 100, 0, 1))
        report_free(f"a new {table.name}", table, name, new_rows(table, 1))
        for count in [1, 100, 10_000]:
            _, first, recovered, plain = figures = measure(table, name, scattered(table, count, count, 0))
            if count < 10_000:
                target = verdict("5× plain, and usual in 1 s", 5 * first <= plain and recovered <= 1000)
            else:
                target = verdict("no slower than plain", first <= plain)
            print_row(f"{count:,} {table.name}{'s' * (count > 1)}", name, *figures, target)


def start(like: Hopgate, stack: ExitStack) -> StarEngines:
    """The scale factor is the millions of rows that `like` has."""
    events = replace(like.events, directory=like.events.directory / "star")
    events.directory.mkdir()
    server = Hopgate(like.binary, events)
    stack.callback(server.stop)
    peers = [stack.enter_context(embedded(it, events)) for it in (open_duckdb, open_duckdb, open_clickhouse)]
    peers[-1].run("SET force_optimize_projection = 0")
    engines = StarEngines(events.rows / 1e6, server, *peers)
    for table in [*DIMENSIONS, LINEORDER]:
        engines.load(table)
    return engines


def run(like: Hopgate) -> None:
    with ExitStack() as stack:
        engines = start(like, stack)
        backfill(engines)
        thirteen(engines)
        changes(engines)
