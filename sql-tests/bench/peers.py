"""ClickHouse, DuckDB and Postgres, each with the events in the form that suits it."""

import multiprocessing
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from measuring import Contestant, Timed, peak_megabytes
from wire import Wire
from workload import CLICKHOUSE_SLICE, Events, literal

Engine = Callable[[str], Timed]
# In an embedded peer's process, that peer.
ENGINES: list[Engine] = []


def open_clickhouse(events: Events) -> None:
    from chdb import session

    database = session.Session(str(events.directory / "clickhouse"))

    def run(sql: str) -> Timed:
        start = time.perf_counter()
        result = database.query(sql, "TabSeparated")
        ms = (time.perf_counter() - start) * 1000
        return Timed(ms, [tuple(line.split("\t")) for line in result.data().splitlines()])

    run("SET session_timezone = 'UTC', force_optimize_projection = 1")
    ENGINES.append(run)


def open_duckdb(events: Events) -> None:
    import duckdb

    database = duckdb.connect()

    def run(sql: str) -> Timed:
        start = time.perf_counter()
        rows = database.execute(sql).fetchall()
        return Timed((time.perf_counter() - start) * 1000, [tuple(map(str, row)) for row in rows])

    run("SET parquet_metadata_cache = true; SET enable_progress_bar = false")
    if events.parquet.exists():
        run(f"CREATE VIEW events AS FROM {literal(events.parquet)}")
    ENGINES.append(run)


def run_all(statements: Sequence[str]) -> list[Timed]:
    return [ENGINES[0](sql) for sql in statements]


class Embedded:
    """A peer that is a library. It has a process of its own, in which it is timed, for its memory to be told apart."""

    def __init__(self, opener: Callable[[Events], None], events: Events) -> None:
        self.process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), opener, (events,))

    def run(self, sql: str) -> Timed:
        return self.asking([sql])(slice(None))[0]

    def asking(self, statements: Sequence[str]) -> Contestant:
        return lambda turn: self.process.submit(run_all, statements[turn]).result()

    def peak_megabytes(self) -> float:
        return peak_megabytes(self.process.submit(os.getpid).result())


@contextmanager
def embedded(opener: Callable[[Events], None], events: Events) -> Iterator[Embedded]:
    peer = Embedded(opener, events)
    with peer.process:
        yield peer


@contextmanager
def clickhouse(events: Events, aggregate: str) -> Iterator[Embedded]:
    """With the events in one part, and an aggregate projection by key and slice."""
    with embedded(open_clickhouse, events) as loader:
        loader.run("SET force_optimize_projection = 0")
        loader.run("DROP TABLE IF EXISTS events SYNC")
        loader.run("""CREATE TABLE events (f1 Int32, f2 Int64, user_id Int64, ts DateTime64(3, 'UTC'))
                      ENGINE = MergeTree ORDER BY ts""")
        loader.run(f"INSERT INTO events SELECT * FROM file({literal(events.parquet)}, Parquet)")
        loader.run("OPTIMIZE TABLE events FINAL")
        # The order of the keys is that of the projection's index.
        keys = f"f1, {CLICKHOUSE_SLICE}" if aggregate.startswith("sum") else f"{CLICKHOUSE_SLICE}, f1"
        loader.run(f"ALTER TABLE events ADD PROJECTION slices (SELECT {keys}, {aggregate} GROUP BY {keys})")
        loader.run("ALTER TABLE events MATERIALIZE PROJECTION slices SETTINGS mutations_sync = 2")
    with embedded(open_clickhouse, events) as peer:
        yield peer


def postgres_program(name: str) -> str:
    found = shutil.which(name) or max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), default=None)
    if found is None:
        raise SystemExit(f"{name} was not found. Install the Postgres server, as with: apt-get install postgresql")
    return str(found)


@contextmanager
def postgres(events: Events) -> Iterator[Wire]:
    """With the finished windows in an indexed table."""
    windows = events.directory / "windows.csv"
    with embedded(open_duckdb, events) as duck:
        duck.run(f"""COPY (SELECT f1, epoch_ms((slice + step) * 300000), sum(total)
            FROM (SELECT f1, epoch_ms(ts) // 300000 AS slice, sum(f2) AS total FROM events GROUP BY ALL),
            range(1, 13) AS steps(step) GROUP BY ALL ORDER BY ALL) TO {literal(windows)} (HEADER false)""")
    # Postgres refuses to run as root.
    user = "postgres" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as directory:
        if user:
            shutil.chown(directory, user)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]

        def call(program: str, *arguments: str) -> None:
            command = [postgres_program(program), "-D", f"{directory}/data", *arguments]
            subprocess.run(command, check=True, user=user, cwd=directory, stdout=subprocess.DEVNULL)

        call("initdb", "-U", "bench", "-A", "trust", "--no-sync")
        call("pg_ctl", "start", "-l", "log", "-o", f"-p {port} -h 127.0.0.1 -k '' -c jit=off")
        try:
            wire = Wire(port)
            wire.run("CREATE TABLE windows (f1 INT, window_end TIMESTAMP, total BIGINT)")
            wire.copy("windows", windows.read_bytes())
            wire.run("CREATE INDEX ON windows (f1, window_end) INCLUDE (total)")
            wire.run("CREATE INDEX ON windows (window_end, total DESC, f1)")
            wire.run("VACUUM ANALYZE")
            yield wire
        finally:
            call("pg_ctl", "stop", "-m", "immediate")
