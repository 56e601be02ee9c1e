"""Many clients on one server: 200 at once, one that takes a huge result, and one that cancels."""

import itertools
import os
import random
import socket
import struct
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measuring import Timed, median, p99, print_heading, print_row, verdict
from server import COLUMNS, REQUIRED, Hopgate
from wire import Wire
from workload import HINT, HOP

CONNECTIONS = 200
SECONDS = 60
STREAMED = 50_000_000


def mixed_statement(dice: random.Random) -> tuple[str, str]:
    key, hour = dice.randrange(1, 1000), dice.randrange(1, 23)
    at = f"TIMESTAMP '2022-08-01 {hour:02}:00:00'"
    windows = f"SELECT {HINT} window_end, SUM(f2) FROM {HOP} WHERE f1 = {key}"
    choices = [
        (50, "point, from the projection", f"{REQUIRED}; {windows} AND window_end = {at} GROUP BY 1; RESET ALL"),
        (15, "series, from the projection", f"{REQUIRED}; {windows} GROUP BY 1; RESET ALL"),
        (10, "an hour of the table", f"SELECT MAX(f2) FROM events WHERE ts >= {at} AND ts < {at} + INTERVAL '1' HOUR"),
        (5, "join", f"SELECT COUNT(*) FROM notes a JOIN notes b ON a.user_id = b.user_id WHERE a.f1 = {key}"),
        (5, "catalog", "SELECT column_name FROM information_schema.columns WHERE table_name = 'events'"),
        (15, "transaction", f"BEGIN; INSERT INTO notes VALUES ({key}, 1, {dice.randrange(10**6)}, {at}); COMMIT"),
    ]
    return dice.choices([it[1:] for it in choices], [it[0] for it in choices])[0]


def many_connections(server: Hopgate) -> None:
    """Any error ends the run."""
    server.plain.run(f"CREATE TABLE notes ({COLUMNS}); ALTER PROJECTION by_f1 REFRESH")
    wires = [Wire(server.port) for _ in range(CONNECTIONS)]
    end = time.monotonic() + SECONDS

    def work(seed: int) -> list[tuple[str, Timed]]:
        dice, done = random.Random(seed), []
        while time.monotonic() < end:
            kind, sql = mixed_statement(dice)
            done.append((kind, Timed(wires[seed].run(sql).ms, [])))
        return done

    runs = defaultdict(list)
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        for kind, request in itertools.chain.from_iterable(pool.map(work, range(CONNECTIONS))):
            runs[kind].append(request)
    if server.plain.run("SELECT COUNT(*) FROM notes").rows != [(str(len(runs["transaction"])),)]:
        raise SystemExit("the rows that were committed are not those that are there")
    server.plain.run("DROP TABLE notes")
    title = f"{CONNECTIONS} connections for {SECONDS} s on {server.events} rows, with no error, ms"
    print_heading(title, ["statement", "count", "median", "p99"])
    for kind, run in sorted(runs.items()):
        print_row(kind, f"{len(run):,}", median(run), p99(run))


def status(server: Hopgate, field: str) -> int:
    lines = Path(f"/proc/{server.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field))


def huge_result(server: Hopgate) -> None:
    """Reads the rows from a bare socket, since libpq would keep them all."""
    server.restart()
    rows = min(STREAMED, server.events.rows)
    query = f"SELECT * FROM events LIMIT {rows}\0".encode()
    greeting = struct.pack("!i", 3 << 16) + b"user\0bench\0\0"
    samples: list[float] = []
    size, tail = 0, b""
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        start = time.perf_counter()
        client.sendall(
            struct.pack("!i", len(greeting) + 4) + greeting + b"Q" + struct.pack("!i", len(query) + 4) + query
        )
        while f"SELECT {rows}\0".encode() not in tail:
            chunk = client.recv(1 << 20)
            if not chunk or b"SERROR" in chunk[-1000:]:
                raise SystemExit(f"the result ended early: {chunk[-1000:]!r}")
            size, tail = size + len(chunk), tail[-64:] + chunk[-64:]
            if size >> 24 >= len(samples):
                samples.append(status(server, "VmRSS:") / 1024)
        seconds = time.perf_counter() - start
    quarter = max(1, len(samples) // 4)
    print_heading("One large result", ["rows", "MB sent", "s", "resident MB, first quarter", "last quarter", "peak"])
    print_row(
        f"{rows:,}", size / 2**20, seconds, max(samples[:quarter]), max(samples[-quarter:]), server.peak_megabytes()
    )


def cores_in_use(server: Hopgate, seconds: float) -> float:
    def used() -> float:
        fields = Path(f"/proc/{server.process.pid}/stat").read_text().rsplit(")", 1)[1].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    before = used()
    time.sleep(seconds)
    return (used() - before) / seconds


def cancellation(server: Hopgate) -> None:
    print_heading(
        f"Cancelling a query over {server.events} rows",
        ["query", "cores before", "ms until the error", "ms until the cores are free", "target"],
    )
    for name, sql in [
        ("scan", "SELECT COUNT(*) FROM events WHERE md5(CAST(user_id AS STRING)) < '1'"),
        ("aggregate", "SELECT COUNT(*) FROM (SELECT DISTINCT user_id, f1, f2 FROM events)"),
        ("sort", "SELECT * FROM events ORDER BY f2, user_id"),
        ("join", "SELECT MAX(a.f2 - b.f2) FROM (SELECT * FROM events LIMIT 1000000) a JOIN events b ON a.f1 = b.f1"),
    ]:
        wire = Wire(server.port)
        runner = threading.Thread(target=wire.connection.exec_, args=[sql.encode()])
        cancel = wire.connection.get_cancel()
        runner.start()
        busy = cores_in_use(server, 1)
        start = time.perf_counter()
        cancel.cancel()
        runner.join()
        told = time.perf_counter() - start
        if "user request" not in wire.connection.get_error_message():
            raise SystemExit(f"the {name} was not cancelled: {wire.connection.get_error_message()}")
        while cores_in_use(server, 0.05) > 0.25:
            pass
        freed = time.perf_counter() - start
        print_row(name, busy, told * 1000, freed * 1000, verdict("1 s", freed < 1))


def run(servers: list[Hopgate]) -> None:
    many_connections(servers[0])
    huge_result(servers[-1])
    if len(servers) > 1:
        cancellation(servers[-1])
