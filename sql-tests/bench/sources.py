"""Rows in CSV, JSON and Avro files: the upkeep of a projection on them, and reading a few of many columns."""

import json
import os
import shutil
from datetime import datetime

import fastavro

from flink import flink
from measuring import Timed, check_alike, median, print_heading, print_row, times, verdict
from peers import embedded, open_duckdb
from server import COLUMNS, Hopgate
from workload import HINT, HOP, literal, projection

# The format, further columns and options for DuckDB's COPY, and the target. The last two cannot take the quick way.
FILES = {
    "CSV": ("csv", "", ", HEADER false", 10),
    "JSON": ("json", "", "", 7),
    "CSV with quotes": ("csv", "", ", HEADER false, FORCE_QUOTE (ts)", None),
    "JSON with nesting": ("json", ", [f1] AS tags", "", None),
}
WIDE_ROWS, WIDE_COLUMNS = 1_000_000, 50


def upkeep(server: Hopgate) -> None:
    """Flink reads a CSV file with one task, so each core gets a file, in time order."""
    cores, rows = len(os.sched_getaffinity(0)), server.events.rows
    hop = HOP.replace("events", "incoming")
    windows = f"CAST(window_end AS STRING), f1, SUM(f2) FROM {hop} GROUP BY window_start, window_end, f1"
    columns = ["rows", "format", "Hopgate", "Flink", "Hopgate / Flink", "target"]
    print_heading("Upkeep from files, million rows/s", columns)
    for name, (form, more, options, target) in FILES.items():
        directory = server.events.directory / form
        directory.mkdir()
        with embedded(open_duckdb, server.events) as duck:
            for part in range(cores):
                duck.run(f"""COPY (SELECT * REPLACE (strftime(ts, '%Y-%m-%d %H:%M:%S.%g') AS ts){more} FROM events
                    WHERE user_id % {cores} = {part}) TO {literal(directory / str(part))} (FORMAT {form}{options})""")
        table = f"""CREATE TABLE incoming ({COLUMNS})
            WITH ('connector' = 'filesystem', 'format' = '{form}', 'path' = {literal(directory)})"""
        server.plain.run(table)
        ours = []
        for _ in range(5):
            server.plain.run("DROP PROJECTION IF EXISTS kept")
            ours.append(server.plain.run(projection("kept", "SUM(f2)", hop)))
        answer = Timed(0, sorted(server.rewritten.run(f"SELECT {HINT} {windows}").rows))
        with flink() as peer:
            peer(table)
            peer("CREATE TABLE nowhere (e STRING, f1 INT, total BIGINT) WITH ('connector' = 'blackhole')")
            check_alike(f"upkeep from {name}", [answer], [Timed(0, sorted(peer(f"SELECT {windows}").rows))])
            theirs = [peer(f"INSERT INTO nowhere SELECT {windows}") for _ in range(3)]
        ratio = median(theirs) / median(ours)
        rates = (rows / median(run) / 1000 for run in (ours, theirs))
        print_row(server.events, name, *rates, times(ratio), verdict(f"{target}×", ratio >= target) if target else "")
        server.plain.run("DROP TABLE incoming CASCADE")
        shutil.rmtree(directory)


def push_down(server: Hopgate) -> None:
    kinds = [
        ("BIGINT", "(hash(i + {}) % 1000000)::BIGINT"),
        ("DOUBLE", "hash(i + {}) % 1000000 / 100"),
        ("STRING", "'name-' || hash(i + {}) % 100000"),
        ("TIMESTAMP(3)", "epoch_ms((1659312000000 + hash(i + {}) % 86400000)::BIGINT)"),
    ]
    wide = [(f"c{index}", *kinds[index % len(kinds)]) for index in range(WIDE_COLUMNS)]
    values = ", ".join(f"{value.format(name[1:])} AS {name}" for name, _, value in wide)
    title = f"Reading 3 of {WIDE_COLUMNS} columns in {WIDE_ROWS:,} rows, ms"
    print_heading(title, ["format", "3 columns", "all", "all / 3"])
    for form in ("csv", "json", "parquet"):
        file = server.events.directory / f"wide.{form}"
        with embedded(open_duckdb, server.events) as duck:
            duck.run(f"COPY (SELECT {values} FROM range({WIDE_ROWS}) AS numbers(i)) TO {literal(file)}")
        header = ", 'csv.header' = 'true'" if form == "csv" else ""
        server.plain.run(f"""CREATE TABLE wide ({", ".join(f"{name} {kind}" for name, kind, _ in wide)})
            WITH ('connector' = 'filesystem', 'format' = '{form}', 'path' = {literal(file)}{header})""")
        few, every = (
            [server.plain.run(f"SELECT {', '.join(f'MAX({it[0]})' for it in some)} FROM wide") for _ in range(5)]
            for some in (wide[::21], wide)
        )
        check_alike(f"push-down into {form}", few[:1], [Timed(0, [every[0].rows[0][::21]])])
        print_row(form, median(few), median(every), times(median(every) / median(few)))
        server.plain.run("DROP TABLE wide")
        file.unlink()


def from_avro(server: Hopgate) -> None:
    """The same rows in a file of each format, neither of them compressed."""
    kinds = {"f1": "int", "f2": "long", "user_id": "long", "ts": {"type": "long", "logicalType": "timestamp-millis"}}
    schema = {"type": "record", "name": "event", "fields": [{"name": name, "type": it} for name, it in kinds.items()]}
    files = {form: server.events.directory / f"events.{form}" for form in ("json", "avro")}
    with embedded(open_duckdb, server.events) as duck:
        duck.run(f"""COPY (SELECT f1, f2, user_id, strftime(ts, '%Y-%m-%d %H:%M:%S.%g') AS ts FROM events)
            TO {literal(files["json"])} (FORMAT json)""")
    with files["json"].open() as lines, files["avro"].open("wb") as file:
        rows = map(json.loads, lines)
        fastavro.writer(file, schema, (row | {"ts": datetime.fromisoformat(row["ts"] + "Z")} for row in rows))
    hop, runs, answers = HOP.replace("events", "incoming"), {}, []
    for form, path in files.items():
        server.plain.run(f"""CREATE TABLE incoming (f1 INT, f2 BIGINT, user_id BIGINT, ts TIMESTAMP(3))
            WITH ('connector' = 'filesystem', 'format' = '{form}', 'path' = {literal(path)})""")
        again = f"DROP PROJECTION IF EXISTS kept; {projection('kept', 'SUM(f2)', hop)}"
        runs[form] = median([server.plain.run(again) for _ in range(5)])
        answers.append(Timed(0, sorted(server.plain.run("SELECT * FROM kept").rows)))
        server.plain.run("DROP TABLE incoming CASCADE")
        path.unlink()
    check_alike("upkeep from Avro", answers[:1], answers[1:])
    ratio = runs["json"] / runs["avro"]
    print_heading("Upkeep from one file, million rows/s", ["rows", "JSON", "Avro", "Avro / JSON", "target"])
    print_row(
        server.events,
        *(server.events.rows / it / 1000 for it in runs.values()),
        times(ratio),
        verdict("1×", ratio >= 1),
    )
