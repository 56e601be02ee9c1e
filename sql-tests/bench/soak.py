"""Inserts, queries, a projection, a job, retention and vacuum for 20 minutes. Nothing may keep growing."""

import os
import random
import time
from pathlib import Path

from deployment import STREAMING
from measuring import Timed, median, p99, print_heading, print_row
from server import COLUMNS, REQUIRED, Hopgate
from wire import Wire
from workload import HINT

PERIODS = 5
SECONDS = 240


def run(server: Hopgate) -> None:
    server.restart("--vacuum-grace", "10 s")
    server.plain.run(f"""CREATE TABLE live ({COLUMNS}) WITH ('retention' = '1 min');
        CREATE PROJECTION recent WITH ('retention' = '1 min') AS
            SELECT FLOOR(ts TO SECOND), f1, COUNT(*), SUM(f2) FROM live GROUP BY 1, 2;
        CREATE TABLE totals (f1 INT PRIMARY KEY NOT ENFORCED, total BIGINT);
        {STREAMING}; INSERT INTO totals SELECT f1, SUM(f2) FROM live GROUP BY f1; RESET ALL;
        ALTER PROJECTION recent REFRESH""")
    columns = ["minute", "resident MB", "open files", "files", "insert, ms", "query, ms", "its p99"]
    print_heading("Soak", columns)
    dice, inserted, process = random.Random(1), 0, Path(f"/proc/{server.process.pid}")
    for period in range(1, PERIODS + 1):
        end = time.monotonic() + SECONDS
        inserts: list[Timed] = []
        queries: list[Timed] = []
        samples: list[tuple[float, float, float]] = []
        while time.monotonic() < end:
            # A new connection each second, so that what connections leave behind shows too.
            wire = Wire(server.port)
            for _ in range(10):
                rows = "n % 50, 1, n, LOCALTIMESTAMP FROM UNNEST(generate_series(1, 200)) AS numbers(n)"
                inserts.append(wire.run(f"INSERT INTO live SELECT {rows}"))
                inserted += 200
                recent = f"f1 = {dice.randrange(50)} AND ts >= FLOOR(LOCALTIMESTAMP TO SECOND) - INTERVAL '20' SECOND"
                queries.append(wire.run(f"{REQUIRED}; SELECT {HINT} SUM(f2) FROM live WHERE {recent}; RESET ALL"))
                time.sleep(0.1)
            wire.connection.finish()
            resident = int((process / "statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20
            files = sum(len(names) for _, _, names in os.walk(server.events.directory / "hopgate"))
            samples.append((resident, len(os.listdir(process / "fd")), files))
        means = [sum(column) / len(samples) for column in zip(*samples, strict=True)]
        print_row(period * SECONDS // 60, *means, median(inserts), median(queries), p99(queries))
    time.sleep(3)
    if server.plain.run("SELECT SUM(total) FROM totals").rows != [(str(inserted),)]:
        raise SystemExit("the job has not counted each row once")
    server.plain.run("DROP TABLE live, totals CASCADE")
    server.restart()
