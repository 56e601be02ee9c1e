"""Nexmark beside Flink, and what each of the streaming engine's optimizations is worth."""

import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import duckdb

from flink import flink
from measuring import Timed, check_alike, figure, median, print_heading, print_row, times, verdict
from nexmark_queries import CHANNEL_ID, KINDS, QUERIES, TABLES, TIMED
from server import Hopgate
from workload import literal

Run = Callable[[str], Timed]
COMPARED_EVENTS = 200_000
STREAMING = "SET 'execution.runtime-mode' = 'streaming'; SET 'table.dml-sync' = 'true'"
# Its heap and its managed memory.
FLINKS_MEMORY = "10GB"
# As Nexmark's own set-up has them.
CHECKPOINTS = "180 s"
FOR_FLINK = {
    "state.backend.type": "rocksdb",
    "execution.checkpointing.interval": CHECKPOINTS,
    "execution.checkpointing.incremental": "true",
    "table.exec.mini-batch.enabled": "true",
    "table.exec.mini-batch.allow-latency": "2 s",
    "table.exec.mini-batch.size": "50000",
    "table.optimizer.distinct-agg.split.enabled": "true",
}


def generate(directory: Path, events: int, parts: int) -> None:
    """Each table is a file in time order. With `parts`, the bids are also dealt out to so many."""
    (directory / "dealt").mkdir(parents=True)
    generator, raw = Path(sys.executable).with_name("nexmark"), directory / "events.json"
    with raw.open("wb") as out:
        subprocess.run([generator, "--number", str(events), "--no-wait"], stdout=out, check=True)
    with duckdb.connect() as duck:
        for table in TABLES:
            rows = f"(SELECT UNNEST({table}) FROM read_json({literal(raw)}) WHERE {table} IS NOT NULL)"
            clocks = ["date_time", "expires"][: 1 + (table == "auction")]
            spelt = {it: f"strftime(epoch_ms({it}), '%Y-%m-%d %H:%M:%S.%g') AS {it}" for it in clocks}
            names = [it.split()[0] for it in TABLES[table].split(",")] + ["date_time", "extra"]
            columns = ", ".join(spelt.get(it, it) for it in names)
            duck.execute(f"COPY (SELECT {columns} FROM {rows}) TO {literal(directory / table)} (HEADER false)")
        duck.execute(
            f"COPY (SELECT i, 'label ' || i FROM range(10000) t(i)) TO {literal(directory / 'side')} (HEADER 0)"
        )
    raw.unlink()
    subprocess.run(["split", f"--number=r/{parts}", directory / "bid", directory / "dealt" / "bid"], check=True)


def declare(run: Run, directory: Path, bids: str = "bid", options: str = "") -> None:
    def table(name: str, columns: str, file: str) -> None:
        run(f"DROP TABLE IF EXISTS {name}")
        place = f"'path' = {literal(directory / file)}{options}"
        run(f"CREATE TABLE {name} ({columns}) WITH ('connector' = 'filesystem', 'format' = 'csv', {place})")

    for name, columns in TABLES.items():
        table(name, f"{columns}, {TIMED}", bids if name == "bid" else name)
    table("arriving", f"{TABLES['bid']}, ts TIMESTAMP(3), extra STRING, arrived AS PROCTIME()", bids)
    table("side", "id BIGINT, label STRING", "side")


def rows_of(run: Run, kinds: str, query: str) -> list[Timed]:
    names = [f"c{index}" for index in range(len(kinds))]
    typed = (f"CAST({name} AS {KINDS[kind]})" for name, kind in zip(names, kinds, strict=True))
    texts = ", ".join(f"COALESCE(CAST({it} AS STRING), 'none')" for it in typed)
    return [Timed(0, sorted(run(f"SELECT {texts} FROM ({query}) AS answer ({', '.join(names)})").rows))]


def job(run: Run, kinds: str, query: str, files: Path | None = None) -> Timed:
    columns = ", ".join(f"c{index} {KINDS[kind]}" for index, kind in enumerate(kinds))
    sink = "WITH ('connector' = 'blackhole')"
    if files:
        sink = f"PARTITIONED BY (c5, c6) WITH ('connector' = 'filesystem', 'format' = 'csv', 'path' = {literal(files)})"
    run("DROP TABLE IF EXISTS answers")
    run(f"CREATE TABLE answers ({columns}) {sink}")
    timed = run(f"INSERT INTO answers {query}")
    if files:
        shutil.rmtree(files)
    return timed


def beside_flink(server: Hopgate) -> None:
    server.restart("--memory-limit", FLINKS_MEMORY)
    directory, ours, ratios = server.events.directory / "nexmark", server.plain.run, []
    generate(directory / "few", COMPARED_EVENTS, 1)
    generate(directory, server.events.rows, len(os.sched_getaffinity(0)))
    ours(f"{STREAMING}; SET 'execution.checkpointing.interval' = '{CHECKPOINTS}'")
    ours("SET 'sql-client.execution.result-mode' = 'table'")
    with flink(FOR_FLINK | {"execution.checkpointing.dir": (directory / "checkpoints").as_uri()}) as theirs:
        for run in (ours, theirs):
            declare(run, directory / "few")
        # The windows of q12 go by the clock.
        for number, (kinds, query) in QUERIES.items():
            if number != 12:
                check_alike(f"Nexmark q{number}", rows_of(ours, kinds, query), rows_of(theirs, kinds, query))
        declare(ours, directory)
        declare(theirs, directory, "dealt")
        print_heading(f"Nexmark over {server.events} events, s", ["query", "Hopgate", "Flink", "Flink / Hopgate"])
        for number, (kinds, query) in QUERIES.items():
            files = directory / "written" if number == 10 else None
            own = job(ours, kinds, query, files).ms
            patience = max(30_000, 10 * own)
            theirs(f"PATIENCE {patience:.0f}")
            timed = job(theirs, kinds, query, files)
            other, over = (patience, "over ") if timed.rows else (timed.ms, "")
            ratios.append(other / own)
            print_row(f"q{number}", own / 1000, over + figure(other / 1000), over + times(other / own))
    mean = statistics.geometric_mean(ratios)
    is_met = mean >= 5 and min(ratios) >= 1
    print_row("geometric mean", "", "", f"at least {times(mean)} ({verdict('5×, none slower', is_met)})")
    server.restart()


def optimizations(server: Hopgate) -> None:
    directory, run = server.events.directory / "nexmark", server.plain.run
    if not directory.exists():
        generate(directory, server.events.rows, 1)
    skewed = ("snn", "SELECT channel, COUNT(*), SUM(price) FROM bid GROUP BY channel")
    twice = ("ns", f"SELECT auction, {CHANNEL_ID} FROM bid WHERE {CHANNEL_ID} IS NOT NULL")
    cases = [
        ("mini-batch", "q17", QUERIES[17], "SET 'table.exec.mini-batch.enabled' = 'false'"),
        ("two phases", "sums by channel", skewed, "SET 'table.optimizer.agg-phase-strategy' = 'ONE_PHASE'"),
        (
            "function reuse",
            "a regular expression",
            twice,
            "SET 'table.optimizer.reuse-user-defined-function.enabled' = 0",
        ),
        ("object reuse", "q22", QUERIES[22], "SET 'pipeline.object-reuse' = 'false'"),
        ("4,096 key groups, not 3", "q19", QUERIES[19], "SET 'pipeline.max-parallelism' = '3'"),
        ("a slot group", "q17", QUERIES[17], ""),
    ]

    def seconds(query: tuple[str, str], setting: str, options: str) -> float:
        run(f"RESET ALL; {STREAMING}; SET 'execution.checkpointing.interval' = '{CHECKPOINTS}'; {setting}")
        declare(run, directory, options=options)
        return median([job(run, *query) for _ in range(3)]) / 1000

    print_heading(f"Optimizations over {server.events} events, s", ["optimization", "query", "on", "off", "off / on"])
    for name, label, query, setting in cases:
        on, off = seconds(query, "", "" if setting else ", 'slot-group' = 'bids'"), seconds(query, setting, "")
        print_row(name, label, on, off, times(off / on))
    run("RESET ALL")


def delay_join(server: Hopgate) -> None:
    """No row ever finds a partner, so all of them wait at once."""
    server.restart("--memory-limit", "512MB")
    timed = server.plain.run(f"""{STREAMING};
        CREATE TABLE orders (id BIGINT, note STRING, seen AS PROCTIME())
        WITH ('connector' = 'datagen', 'number-of-rows' = '1000000', 'rows-per-second' = '10000000');
        CREATE TABLE buyers (id BIGINT PRIMARY KEY NOT ENFORCED, name STRING);
        CREATE TABLE joined (note STRING, name STRING) WITH ('connector' = 'blackhole');
        INSERT INTO joined SELECT /*+ LOOKUP('table'='b', 'retry-predicate'='lookup_miss',
            'retry-strategy'='fixed_delay', 'fixed-delay'='10 s', 'max-attempts'='1') */ o.note, b.name
        FROM orders o LEFT JOIN buyers FOR SYSTEM_TIME AS OF o.seen b ON o.id = b.id""")
    given = server.plain.run("SELECT rows_out FROM sys.jobs WHERE sql LIKE '%buyers%'").rows[0][0]
    print_heading("A million rows that wait 10 s in a Delay-Join, with 512MB", ["rows given", "s", "peak MB"])
    print_row(f"{int(given):,}", timed.ms / 1000, server.peak_megabytes())
    server.restart()
