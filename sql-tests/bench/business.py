"""Mutable tables: a zipper table beside whole daily partitions, and a copy that is kept from MariaDB's binlog."""

import getpass
import socket
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import date, timedelta
from pathlib import Path

import duckdb

from measuring import Timed, check_alike, median, print_heading, print_row, times, verdict
from server import Hopgate
from workload import literal

KEYS, DAYS, CHANGED_DAILY = 1_000_000, 365, 1000
USER = "id BIGINT, nickname STRING, level INT, updated TIMESTAMP(3)"
ROWS_PER_TRANSACTION = 1000


def wait_for(has_happened: Callable[[], object]) -> float:
    """Gives the seconds that it took."""
    start = time.perf_counter()
    while not has_happened():
        if time.perf_counter() - start > 1800:
            raise SystemExit("gave up waiting")
        time.sleep(0.02)
    return time.perf_counter() - start


def zipper(server: Hopgate) -> None:
    file, run = server.events.directory / "users.parquet", server.plain.run
    days = [date(2022, 1, 1) + timedelta(days=day) for day in range(DAYS)]
    with duckdb.connect() as duck:
        duck.execute(f"""COPY (SELECT id, left(md5(id || '-' || day), 12) AS nickname,
            (hash(id, day) % 7)::INT AS level,
            TIMESTAMP '2022-01-01' + to_seconds(day * 86400 + (hash(day, id) % 86400)::BIGINT) AS updated,
            DATE '2022-01-01' + day::INT AS dt
            FROM (SELECT id, 0 AS day FROM range({KEYS}) t(id) UNION ALL
                SELECT ((hash(day) % {KEYS})::BIGINT + n * 997) % {KEYS}, day
                FROM range(1, {DAYS}) d(day), range({CHANGED_DAILY}) c(n))) TO {literal(file)}""")
    daily = f"({USER}, dt DATE) PARTITIONED BY (dt)"
    run(f"""CREATE TABLE given ({USER}, dt DATE)
        WITH ('connector' = 'filesystem', 'format' = 'parquet', 'path' = {literal(file)});
        CREATE TABLE changes {daily}; INSERT INTO changes SELECT * FROM given; CREATE TABLE whole {daily};
        CREATE TABLE zipped {daily} WITH ('layout' = 'zipper', 'zipper.key' = 'id')""")
    merged, applied = [], []
    for day in days:
        changes = f"SELECT id, nickname, level, updated FROM changes WHERE dt = '{day}'"
        merged.append(
            run(f"""INSERT OVERWRITE TABLE whole PARTITION (dt = '{day}') SELECT id, nickname, level, updated
            FROM (SELECT *, row_number() OVER (PARTITION BY id ORDER BY updated DESC) AS rn FROM ({changes} UNION ALL
            SELECT id, nickname, level, updated FROM whole WHERE dt = '{day - timedelta(days=1)}')) WHERE rn = 1""")
        )
        applied.append(run(f"APPLY CHANGES INTO zipped PARTITION (dt = '{day}') {changes}"))
    sums = "SELECT COUNT(*), SUM(id * level), MAX(updated), SUM(ASCII(nickname)) FROM {} WHERE dt = '{}'"
    reads = [[run(sums.format(table, day)) for day in days[::14]] for table in ("whole", "zipped")]
    check_alike("a zipper table", reads[0], reads[1])
    if run("CHECK TABLE zipped").rows:
        raise SystemExit("CHECK TABLE has found a problem")

    server.restart("--vacuum-grace", "1s")
    time.sleep(10)
    run = server.plain.run
    places = run("SELECT location FROM sys.tables WHERE name IN ('whole', 'zipped') ORDER BY name").rows
    whole, zipped = (sum(it.stat().st_size for it in Path(place).rglob("*")) / 1e6 for (place,) in places)
    print_heading(f"{KEYS:,} keys over {DAYS} days", ["", "whole partitions", "zipper table", "ratio", "target"])
    print_row("MB on disk, with the log", whole, zipped, times(whole / zipped), verdict("240×", whole / zipped >= 240))
    for name, plain, ours, target in (
        ("a day's changes, ms", merged, applied, 3),
        ("reading a day, ms", reads[0], reads[1], 0),
    ):
        ratio = median(plain) / median(ours)
        print_row(
            name, median(plain), median(ours), times(ratio), verdict(f"{target}×", ratio >= target) if target else ""
        )
    run("DROP TABLE given, changes, whole, zipped")
    server.restart()


@contextmanager
def mariadb(directory: Path) -> Iterator[tuple[int, Callable[[str], Timed]]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    common = ["--no-defaults", f"--datadir={directory}", f"--user={getpass.getuser()}"]
    subprocess.run(["mariadb-install-db", *common], check=True, capture_output=True)
    options = f"""--bind-address=127.0.0.1 --port={port} --socket=socket --skip-grant-tables
        --log-bin=binlog --binlog-format=ROW
        --innodb-buffer-pool-size=4G --innodb-log-file-size=2G --innodb-flush-log-at-trx-commit=0""".split()
    client = ["mariadb", "--no-defaults", "-N", "-h", "127.0.0.1", "-P", str(port)]

    def run(sql: str) -> Timed:
        output = subprocess.run(client, input=f"USE shop; {sql}", check=True, capture_output=True, text=True).stdout
        return Timed(0, [tuple(line.split("\t")) for line in output.splitlines()])

    with subprocess.Popen(["/usr/sbin/mariadbd", *common, *options], stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(
                lambda: (
                    subprocess.run([*client, "-e", "CREATE DATABASE shop"], capture_output=True, check=False).returncode
                    == 0
                )
            )
            yield port, run
        finally:
            process.kill()


def transaction(number: int, rows: int) -> str:
    """Of ten, one inserts, one deletes those rows, and the others update keys from all over the table."""
    first, numbers = rows + number // 10 * ROWS_PER_TRANSACTION, f"seq_1_to_{ROWS_PER_TRANSACTION}"
    if number % 10 == 0:
        return f"INSERT INTO users SELECT {first} + seq, 'new', 0, NOW(3) FROM {numbers};"
    if number % 10 == 9:
        return f"DELETE FROM users WHERE id > {first};"
    key = f"({number * ROWS_PER_TRANSACTION} + seq) * 7919 % {rows} + 1"
    return f"UPDATE {numbers} STRAIGHT_JOIN users ON id = {key} SET level = level + 1, updated = NOW(3);"


def cdc(server: Hopgate) -> None:
    rows, run = server.events.rows, server.plain.run

    def shows(level: int) -> Callable[[], bool]:
        return lambda: run("SELECT level FROM users WHERE id = 1").rows == [(str(level),)]

    with mariadb(server.events.directory / "mariadb") as (port, source):
        source(f"""CREATE TABLE users (id BIGINT PRIMARY KEY, nickname VARCHAR(20), level INT, updated DATETIME(3));
            INSERT INTO users SELECT seq, LEFT(MD5(seq), 12), 0, NOW(3) FROM seq_1_to_{rows}""")
        columns = f"({USER}, PRIMARY KEY (id) NOT ENFORCED)"
        run(f"""CREATE TABLE log {columns} WITH ('connector' = 'mysql-cdc', 'hostname' = '127.0.0.1', 'port' = '{port}',
            'username' = 'bench', 'database-name' = 'shop', 'table-name' = 'users'); CREATE TABLE users {columns};
            SET 'pipeline.name' = 'copy'; INSERT INTO users SELECT * FROM log""")
        snapshot = wait_for(shows(0))
        run("STOP JOB 'copy'")
        source("\n".join(transaction(number, rows) for number in range(rows // ROWS_PER_TRANSACTION)))
        source("UPDATE users SET level = -1 WHERE id = 1")
        run("RESUME JOB 'copy'")
        catching_up, delays = wait_for(shows(-1)), []
        for level in range(100, 120):
            time.sleep(level % 7 / 5)
            source(f"UPDATE users SET level = {level} WHERE id = 1")
            delays.append(wait_for(shows(level)))
        sums = "SELECT COUNT(*), SUM(id * level), SUM(ASCII(nickname)), SUM(SECOND(updated)) FROM users"
        check_alike("a copy", [source(sums)], [run(sums)])
    print_heading(f"A copy of {server.events} rows from MariaDB", ["", "s", "target"])
    print_row("the snapshot", snapshot, "")
    print_row(f"{server.events} changes", catching_up, verdict("300 s", catching_up < 300))
    print_row("one change, median of 20", statistics.median(delays), "")
    print_row("one change, slowest", max(delays), verdict("5 s", max(delays) < 5))
    run("DROP TABLE log, users CASCADE; RESET ALL")
