"""The product analytics workload beside DuckDB and ClickHouse: the backfills, and the panels."""

import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from measuring import Contestant, Timed, check_alike, median, print_heading, print_row, race, times, verdict
from peers import Embedded, embedded, open_clickhouse, open_duckdb
from product_workload import BITMAPS, DAYS, PROJECTIONS, Panel, ProductTable, clickhouse_states, tables, variants
from server import Hopgate
from star import ENABLED
from wire import Wire
from workload import literal

# The engines that keep aggregates are asked further variants of a panel, until they have spent this long on it.
BUDGET_MS = 2000


@dataclass(frozen=True)
class ProductEngines:
    """The same rows in each engine. ClickHouse has only the states of the distinct users."""

    server: Hopgate
    in_memory: Embedded
    on_parquet: Embedded
    clickhouse: Embedded


@dataclass(frozen=True)
class Figures:
    """The medians of a panel, in ms."""

    ours: float
    plain: float
    in_memory: float
    on_parquet: float
    clickhouse: float | None
    # The projections that answered, or why none did.
    answered_by: str
    is_rewritten: bool

    @property
    def gain(self) -> float:
        return self.in_memory / self.ours


def load(server: Hopgate, duck: Embedded, table: ProductTable) -> str:
    """Makes a managed table by way of a Parquet file. Gives the path of that file as a literal."""
    file = literal(server.events.directory / f"{table.name}.parquet")
    duck.run(f"COPY ({table.rows}) TO {file}")
    source = f"'connector' = 'filesystem', 'format' = 'parquet', 'path' = {file}"
    server.plain.run(f"""CREATE TABLE {table.name} ({table.columns});
        CREATE TABLE given ({table.columns.partition(", PRIMARY KEY")[0]}) WITH ({source});
        INSERT INTO {table.name} SELECT * FROM given; DROP TABLE given""")
    return file


def cell(problem: object) -> str:
    return " ".join(str(problem).replace("|", "/").split())[:200]


@contextmanager
def reporting(server: Hopgate, name: str, columns: list[str]) -> Iterator[None]:
    """Prints an error as the row of `name`, and lets the run go on."""
    try:
        yield
    except Exception as error:  # noqa: BLE001 Each engine has its own classes of error.
        print_row(name, *[""] * (len(columns) - 2), f"**failed**: {cell(error)}")
        if server.process.poll() is not None:
            server.start()


def backfill(engines: ProductEngines) -> None:
    columns = ["projection", "backfill, s", "MB", "ClickHouse's states, MB", "target"]
    server = engines.server
    print_heading(f"Projections for product analytics, {server.events}", columns)
    for name, query in PROJECTIONS.items():
        with reporting(server, name, columns):
            took = server.plain.run(f"CREATE PROJECTION {name} AS {query}; ALTER PROJECTION {name} REFRESH").ms / 1000
            ours = int(server.plain.run(f"SELECT bytes FROM sys.projections WHERE name = '{name}'").rows[0][0])
            if name == BITMAPS:
                parts = "SELECT sum(bytes_on_disk) FROM system.parts WHERE table = 'states' AND active"
                theirs = int(engines.clickhouse.run(parts).rows[0][0])
                print_row(name, took, ours / 2**20, theirs / 2**20, verdict("no more space", ours <= theirs))
            else:
                print_row(name, took, ours / 2**20, "", "")


def answered_by(server: Hopgate, enabled: Wire, query: str) -> tuple[str, bool]:
    """Names the projections that answer a query, or the reason that none does, and tells which of the two it is."""
    try:
        server.rewritten.run(f"{ENABLED}; {query}")
    except RuntimeError as error:
        return f"**not used**: {cell(error)}", False
    used = sorted({name for name, reason, *_ in enabled.run(f"EXPLAIN REWRITE {query}").rows if reason == "used"})
    return ", ".join(used) or "**not used**: costlier", bool(used)


def prolonged(run: list[Timed], contestant: Contestant, count: int) -> float:
    """The median of a run and of as many of the further requests as the budget allows."""
    longer = list(run)
    while len(longer) < count and sum(it.ms for it in longer) < BUDGET_MS:
        longer += contestant(slice(len(longer), len(longer) + 1))
    return median(longer)


def measure(engines: ProductEngines, name: str, asked: list[Panel]) -> Figures:
    # It lets the gateway take the plain query where it expects that to be quicker, as it does for users.
    server, enabled = engines.server, Wire(engines.server.port)
    enabled.run(ENABLED)
    ours, ducks = [it.hopgate for it in asked], [it.duckdb or it.hopgate for it in asked]
    each = [enabled.asking(ours), server.plain.asking(ours)]
    each += [engines.in_memory.asking(ducks), engines.on_parquet.asking(ducks)]
    if asked[0].clickhouse:
        each.append(engines.clickhouse.asking([it.clickhouse for it in asked]))
    runs = race(asked[0].repeats, *each)
    check_alike(name, *runs)
    return Figures(
        prolonged(runs[0], each[0], len(asked)),
        median(runs[1]),
        median(runs[2]),
        median(runs[3]),
        prolonged(runs[4], each[4], len(asked)) if asked[0].clickhouse else None,
        *answered_by(server, enabled, ours[0]),
    )


def print_panel(name: str, it: Figures) -> None:
    slower, plain_gain = it.ours / it.plain, it.on_parquet / it.plain
    print_row(
        name,
        *(it.ours, it.plain, it.in_memory, it.on_parquet),
        f"{times(it.gain)}; {verdict('30×', it.is_rewritten and it.gain >= 30)}",
        f"{times(plain_gain)}; {verdict('1×', plain_gain >= 1)}",
        f"{times(slower)}; {verdict('at most 1.2×', slower <= 1.2)}",
        it.answered_by,
    )


def panels(engines: ProductEngines) -> None:
    """Answers that differ end the run, but only after the other panels have been measured."""
    columns = ["panel", "Hopgate, ms", "plain", "DuckDB in memory", "on Parquet"]
    columns += ["in memory / Hopgate", "on Parquet / plain", "Hopgate / plain", "projection"]
    print_heading(f"Panels of product analytics, {engines.server.events}", columns)
    asked, measured, differences = variants(), {}, []
    for name in asked[0]:
        with reporting(engines.server, name, columns):
            try:
                measured[name] = measure(engines, name, [it[name] for it in asked])
            except SystemExit as difference:
                differences.append(str(difference))
                raise RuntimeError("the answers differ") from difference
            print_panel(name, measured[name])
    if measured:
        mean = statistics.geometric_mean(it.gain for it in measured.values())
        target = verdict("100×", mean >= 100 and len(measured) == len(asked[0]))
        what = f"geometric mean of {len(measured)} of {len(asked[0])}"
        print_row(what, *[""] * 4, f"{times(mean)}; {target}", *[""] * 3)

    columns = ["panel", "Hopgate", "ClickHouse", "ClickHouse / Hopgate", "target"]
    print_heading("Distinct users beside ClickHouse's groupBitmap states, ms", columns)
    for name, it in measured.items():
        if it.clickhouse is not None:
            ratio = it.clickhouse / it.ours
            print_row(name, it.ours, it.clickhouse, times(ratio), verdict("4×", it.is_rewritten and ratio >= 4))
    if differences:
        raise SystemExit("\n".join(differences))


def start(like: Hopgate, stack: ExitStack) -> ProductEngines:
    """It has twice the events that `like` has."""
    events = replace(like.events, rows=2 * like.events.rows, days=DAYS, directory=like.events.directory / "product")
    events.directory.mkdir()
    server = Hopgate(like.binary, events)
    stack.callback(server.stop)
    peers = [stack.enter_context(embedded(it, events)) for it in (open_duckdb, open_duckdb, open_clickhouse)]
    engines = ProductEngines(server, *peers)
    for table in tables(events.rows):
        file = load(server, engines.on_parquet, table)
        engines.on_parquet.run(f"CREATE VIEW {table.name} AS FROM {file}")
        engines.in_memory.run(f"CREATE TABLE {table.name} AS FROM {file}")
    for statement in ["SET force_optimize_projection = 0", *clickhouse_states(literal(events.parquet))]:
        engines.clickhouse.run(statement)
    return engines


def run(like: Hopgate) -> None:
    with ExitStack() as stack:
        engines = start(like, stack)
        backfill(engines)
        panels(engines)
