"""Separate roles: remote state beside local, the time to fail over, and what a gateway's checks cost."""

import os
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from measuring import Timed, check_alike, median, print_heading, print_row, race, verdict
from server import COLUMNS, REQUIRED, Hopgate
from wire import Wire
from workload import HINT, HOP, literal, projection

CHANGED = 1000
STREAMING = "SET 'execution.runtime-mode' = 'streaming'"


def seconds_until(has_happened: Callable[[], bool]) -> float:
    start = time.perf_counter()
    while not has_happened():
        if time.perf_counter() - start > 600:
            raise SystemExit("it has not happened in ten minutes")
        time.sleep(0.01)
    return time.perf_counter() - start


class Processes:
    def __init__(self, binary: Path, directory: Path, stack: ExitStack, variables: dict[str, str]) -> None:
        self.binary, self.directory, self.stack = binary, directory, stack
        own = {"HOPGATE_LOG": "error", "HOPGATE_LISTEN": "127.0.0.1:0", "HOPGATE_HTTP": "127.0.0.1:0"}
        self.variables = os.environ | own | {"HOPGATE_DATA_DIR": str(directory / "data")} | variables
        self.running: dict[int, subprocess.Popen[str]] = {}

    def start(self, *arguments: str) -> str:
        """Gives the last word of the address that it prints first."""
        process = subprocess.Popen([self.binary, *arguments], stdout=subprocess.PIPE, env=self.variables, text=True)
        self.stack.callback(process.wait)
        self.stack.callback(process.kill)
        self.running[process.pid] = process
        assert process.stdout is not None
        return [process.stdout.readline() for _ in range(2)][1].split()[-1].removesuffix("/api/v1/projections")


@contextmanager
def processes(server: Hopgate, name: str, on_s3: bool) -> Iterator[Processes]:
    directory = server.events.directory / name
    with ExitStack() as stack:
        variables = start_minio(directory / "minio", stack) if on_s3 else {}
        yield Processes(server.binary, directory, stack, variables)


def start_minio(directory: Path, stack: ExitStack) -> dict[str, str]:
    (directory / "lake").mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    login = {"MINIO_ROOT_USER": "bench", "MINIO_ROOT_PASSWORD": "benchmark"}
    command = ["minio", "server", "--address", address, "--certs-dir", f"{directory}-certs", str(directory)]
    quiet = os.environ | login | {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    minio = subprocess.Popen(command, env=quiet, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    stack.callback(minio.wait)
    stack.callback(minio.kill)

    def serves() -> bool:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError), direct.open(f"http://{address}/minio/health/cluster"):
            return True
        return False

    seconds_until(serves)
    keys = {"AWS_ACCESS_KEY_ID": "bench", "AWS_SECRET_ACCESS_KEY": "benchmark"}
    return keys | {"AWS_ENDPOINT": f"http://{address}", "HOPGATE_WAREHOUSE": "s3://lake/house"}


def measure_job(wire: Wire, backend: str, keys: int) -> list[float]:
    """Seconds for the first rows; then ms until 1,000 keys' changes show, with them in memory and after a resume."""
    run = wire.run
    run(f"""RESET ALL; DROP TABLE IF EXISTS facts, sums CASCADE; CREATE TABLE facts (k BIGINT, n BIGINT);
        CREATE TABLE sums (k BIGINT, total BIGINT) WITH ('connector' = 'blackhole');
        INSERT INTO facts SELECT n % {keys}, n FROM UNNEST(generate_series(1, {5 * keys})) AS numbers(n)""")

    def progress() -> tuple[int, int]:
        rows, checkpoints = run("SELECT rows_in, checkpoints FROM sys.jobs").rows[0]
        return int(rows), int(checkpoints)

    def change(turn: int) -> Timed:
        """Its rows are counted only after their checkpoint."""
        rows = progress()[0] + CHANGED
        chosen = f"(n + {turn * CHANGED}) * 7919 % {keys}"
        run(f"INSERT INTO facts SELECT {chosen}, n FROM UNNEST(generate_series(1, {CHANGED})) AS numbers(n)")
        return Timed(seconds_until(lambda: progress()[0] == rows) * 1000, [])

    started = run(f"""{STREAMING}; SET 'state.backend' = '{backend}'; SET 'pipeline.name' = 'sums';
        INSERT INTO sums SELECT k, SUM(n) FROM facts GROUP BY k; RESET ALL""")
    first = started.ms / 1000 + seconds_until(lambda: progress()[0] == 5 * keys) + run("STOP JOB 'sums'").ms / 1000
    run("ALTER JOB 'sums' SET ('execution.checkpointing.interval' = '0'); RESUME JOB 'sums'")
    seconds_until(lambda: run("SELECT state FROM sys.jobs").rows == [("running",)])
    cold = median([change(turn) for turn in range(9)])
    return [first, median([change(0) for _ in range(9)]), cold]


def remote_state(server: Hopgate) -> None:
    columns = ["state", "keys", "5 rows a key, s", "1,000 keys in memory, ms", "1,000 keys from the store, ms"]
    print_heading("Remote state", columns)
    for name, backend, on_s3 in [
        ("local", "local", False),
        ("remote, on disk", "remote", False),
        ("remote, on MinIO", "remote", True),
    ]:
        with processes(server, name, on_s3) as started:
            wire = Wire(int(started.start("serve")))
            for keys in [20_000, 2_000_000]:
                print_row(name, f"{keys:,}", *measure_job(wire, backend, keys))


def roles(server: Hopgate, count: int) -> None:
    print_heading("Separate roles", ["warehouse", "point query, ms", "in `serve`", "failover, s", "target"])
    source = f"'connector' = 'filesystem', 'format' = 'parquet', 'path' = {literal(server.events.parquet)}"
    point = f"SELECT {HINT} SUM(f2) FROM {HOP} WHERE window_end = TIMESTAMP '2022-08-01 12:00:00' AND f1 = "
    points = [f"{point}{1 + it % 100} GROUP BY window_end" for it in range(count)]
    server.plain.run("ALTER PROJECTION by_f1 REFRESH")
    for name, on_s3 in [("a directory", False), ("MinIO", True)]:
        with processes(server, name, on_s3) as started:
            manager = started.start("manager")
            wire = Wire(int(started.start("gateway", "--manager", manager)))
            started.start("executor", "--manager", manager)
            wire.run(f"CREATE TABLE arrivals ({COLUMNS}) WITH ({source}); CREATE TABLE events ({COLUMNS})")
            wire.run(f"INSERT INTO events SELECT * FROM arrivals; {projection('by_f1', 'SUM(f2)')}")
            wire.run(f"ALTER PROJECTION by_f1 REFRESH; {REQUIRED}")
            split, whole = race(count, wire.asking(points), server.rewritten.asking(points))
            check_alike("the point query", split, whole)
            wire.run("RESET ALL")
            seconds = max(fail_over(started, manager, wire, turn) for turn in range(3))
            print_row(name, median(split), median(whole), seconds, verdict("15 s", seconds <= 15))


def fail_over(started: Processes, manager: str, wire: Wire, turn: int) -> float:
    """From `kill -9` until a row from after it is in the projection, and has passed a job with remote state."""
    if turn == 0:
        wire.run(f"""CREATE TABLE counts (f1 INT PRIMARY KEY NOT ENFORCED, n BIGINT); {STREAMING};
            SET 'state.backend' = 'remote'; INSERT INTO counts SELECT f1, COUNT(*) FROM events GROUP BY f1; RESET ALL""")
    started.start("executor", "--manager", manager)
    rows = wire.run("SELECT COUNT(*) FROM events").rows[0][0]
    done = "SELECT SUM(n), (SELECT lag_seconds = 0 FROM sys.projections) FROM counts"
    seconds_until(lambda: wire.run(done).rows == [(rows, "t")])
    for (name,) in wire.run("SELECT executor FROM sys.jobs UNION SELECT executor FROM sys.projections").rows:
        started.running[int(name.split("/")[-1])].kill()
    wire.run("INSERT INTO events VALUES (1, 1, 1, NULL)")
    return seconds_until(lambda: wire.run(done).rows == [(str(int(rows) + 1), "t")])
