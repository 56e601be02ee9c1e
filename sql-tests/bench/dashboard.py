"""The dashboard workload: Hopgate over the wire, beside ClickHouse's aggregate projection in-process.

Both get the same rows and the same questions, and must give the same answers.
"""

import argparse
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

import psycopg
from chdb import session

Rows = list[tuple[str, ...]]
Engine = Callable[[str], Rows]

DAY = datetime.fromisoformat("2022-08-01")
HOP = "TABLE(HOP(TABLE events, DESCRIPTOR(ts), INTERVAL '5' MINUTES, INTERVAL '60' MINUTES))"
HINT = "/*+ OPTIONS('table.optimizer.materialization-enabled'='true') */"
MARK = "/*+ OPTIONS('table.optimizer.materialization.sub-query'='true') */"
SLICE = "toStartOfFiveMinutes(ts)"


@dataclass(frozen=True)
class Question:
    hopgate: str
    clickhouse: str


def point(key: int, end: datetime) -> Question:
    return Question(
        f"""SELECT {HINT} window_end, f1, sum_f2 FROM (
              SELECT {MARK} CAST(window_end AS VARCHAR) AS window_end, f1, SUM(f2) AS sum_f2
              FROM {HOP} GROUP BY window_end, f1) c
            WHERE f1 = {key} AND window_end = '{end}.000'""",
        f"SELECT '{end}.000', f1, sum(f2) FROM events WHERE f1 = {key} AND {hour_before(end)} GROUP BY f1",
    )


def series(key: int, _end: datetime) -> Question:
    return Question(
        f"SELECT {HINT} window_end, SUM(f2) FROM {HOP} WHERE f1 = {key} GROUP BY window_end ORDER BY window_end",
        f"""SELECT slice + 300 * step AS window_end, sum(total)
            FROM (SELECT {SLICE} AS slice, sum(f2) AS total FROM events WHERE f1 = {key} GROUP BY slice)
            ARRAY JOIN range(1, 13) AS step GROUP BY window_end ORDER BY window_end""",
    )


def top10(_key: int, end: datetime) -> Question:
    order = "ORDER BY total DESC, f1 LIMIT 10"
    return Question(
        f"SELECT {HINT} f1, SUM(f2) AS total FROM {HOP} WHERE window_end = '{end}' GROUP BY window_end, f1 {order}",
        f"SELECT f1, sum(f2) AS total FROM events WHERE {hour_before(end)} GROUP BY f1 {order}",
    )


def rollup(_key: int, _end: datetime) -> Question:
    return Question(
        f"SELECT {HINT} FLOOR(ts TO HOUR), SUM(f2) FROM events GROUP BY 1 ORDER BY 1",
        f"SELECT toStartOfHour({SLICE}) AS hour, sum(f2) FROM events GROUP BY hour ORDER BY hour",
    )


def hour_before(end: datetime) -> str:
    return f"{SLICE} >= '{end - timedelta(hours=1)}' AND {SLICE} < '{end}'"


def literal(path: Path) -> str:
    return "'" + str(path).replace("'", "''") + "'"


@contextmanager
def clickhouse(directory: Path, events: Path, rows: int) -> Iterator[Engine]:
    """Makes the rows, writes them to `events`, and keeps them with a projection."""
    with session.Session(str(directory)) as database:

        def run(sql: str) -> Rows:
            return [tuple(line.split("\t")) for line in database.query(sql, "TabSeparated").data().splitlines()]

        run("SET session_timezone = 'UTC'")
        run(f"""INSERT INTO FUNCTION file({literal(events)}, Parquet) SELECT
                  toInt32(1 + floor(1000 * pow(cityHash64(number, 1) % 1000000000 / 1e9, 2))) AS f1,
                  toInt64(1 + cityHash64(number, 2) % 1000) AS f2,
                  toInt64(cityHash64(number, 3) % 1000000) AS user_id,
                  fromUnixTimestamp64Milli(toInt64(1659312000000 + intDiv(number * 86396000, {rows})
                    + cityHash64(number, 4) % 4000), 'UTC') AS ts
                FROM numbers({rows})""")
        run(f"""CREATE TABLE events (f1 Int32, f2 Int64, user_id Int64, ts DateTime64(3, 'UTC'),
                  PROJECTION by_f1 (SELECT f1, {SLICE}, sum(f2) GROUP BY f1, {SLICE}))
                ENGINE = MergeTree ORDER BY ts""")
        run(f"INSERT INTO events SELECT * FROM file({literal(events)}, Parquet)")
        run("OPTIMIZE TABLE events FINAL")
        run("SET force_optimize_projection = 1")
        print(f"ClickHouse {run('SELECT version()')[0][0]}, {rows:,} rows")
        yield run


@contextmanager
def hopgate(binary: Path, directory: Path, events: Path) -> Iterator[Engine]:
    command = [binary, "serve", "--data-dir", directory, "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"]
    with subprocess.Popen([str(word) for word in command], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            port = [server.stdout.readline() for _ in range(2)][1].split()[-1]
            with psycopg.connect(host="127.0.0.1", port=port, autocommit=True, prepare_threshold=None) as connection:

                def run(sql: str) -> Rows:
                    cursor = connection.execute(sql.encode())
                    return [tuple(map(str, row)) for row in cursor.fetchall()] if cursor.description else []

                load(run, events)
                yield run
        finally:
            server.terminate()


def load(run: Engine, events: Path) -> None:
    columns = "f1 INT, f2 BIGINT, user_id BIGINT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts - INTERVAL '5' SECOND"
    source = f"'connector' = 'filesystem', 'format' = 'parquet', 'path' = {literal(events)}"
    run(f"CREATE TABLE arrivals ({columns}) WITH ({source}); CREATE TABLE events ({columns})")
    print(f"Hopgate load: {timed(run, 'INSERT INTO events SELECT * FROM arrivals')[0] / 1000:.2f} s")
    backfill = f"""CREATE PROJECTION by_f1 AS SELECT window_end, f1, SUM(f2) FROM {HOP} GROUP BY window_end, f1;
                   ALTER PROJECTION by_f1 REFRESH"""
    print(f"Hopgate backfill: {timed(run, backfill)[0] / 1000:.2f} s")


def timed(run: Engine, sql: str) -> tuple[float, Rows]:
    """The milliseconds that a query takes, and its rows."""
    start = time.perf_counter()
    rows = run(sql)
    return (time.perf_counter() - start) * 1000, rows


def measure(ours: Engine, theirs: Engine, ask: Callable[[int, datetime], Question], requests: int) -> str:
    choose = random.Random(1)
    questions = [
        ask(choose.randint(1, 1000), DAY + timedelta(minutes=5 * choose.randint(12, 288))) for _ in range(requests)
    ]
    required = "SET 'table.optimizer.materialization.required' = "
    ours(required + "'true'")
    rewritten = [timed(ours, question.hopgate) for question in questions]
    peer = [timed(theirs, question.clickhouse) for question in questions]
    ours(required + "'false'")
    plain = [timed(ours, question.hopgate.replace(HINT, "").replace(MARK, "")) for question in questions[:20]]
    for runs in (rewritten, plain):
        for question, (_, rows), (_, expected) in zip(questions, runs, peer, strict=False):
            if rows != expected or not rows:
                raise SystemExit(f"the answers differ:\n{question}\n{rows[:3]}\n{expected[:3]}")
    own, other, unaided = (statistics.median(ms for ms, _ in runs) for runs in (rewritten, peer, plain))
    p99 = statistics.quantiles([ms for ms, _ in rewritten], n=100)[98]
    return f"| {ask.__name__} | {own:.2f} | {p99:.2f} | {other:.2f} | {other / own:.1f}× | {unaided:.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="a release build of hopgate")
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--requests", type=int, default=500)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        events = directory / "events.parquet"
        with (
            clickhouse(directory / "clickhouse", events, options.rows) as theirs,
            hopgate(options.binary, directory / "hopgate", events) as ours,
        ):
            print("| query | Hopgate, ms | its p99 | ClickHouse, ms | ratio | Hopgate with no projection, ms |")
            print("|---|---|---|---|---|---|")
            for ask in (point, series, top10, rollup):
                print(measure(ours, theirs, ask, options.requests), flush=True)


if __name__ == "__main__":
    main()
