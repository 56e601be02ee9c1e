"""The point query on a server that has other work: rows that arrive, large scans, and backfills."""

import multiprocessing
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.queues import SimpleQueue
from multiprocessing.sharedctypes import Synchronized

from measuring import Timed, check_alike, median, p99, print_heading, print_row, verdict
from server import Hopgate
from wire import Wire
from workload import DAY, headline, hour_before, questions, requests, rollup

BATCH_ROWS, BATCHES_A_SECOND = 10_000, 10
# Between one answer and the next question.
PAUSE = 0.002
FORK = multiprocessing.get_context("fork")


def batches(count: int, start: timedelta) -> tuple[list[bytes], list[list[int]]]:
    """Rows as CSV, and each key's sum before each batch and after the last."""
    choose, texts, sums = random.Random(2), [], [[0] * 1001]
    for batch in range(count):
        rows = [(1 + int(1000 * choose.random() ** 2), choose.randint(1, 1000)) for _ in range(BATCH_ROWS)]
        at = DAY + start + timedelta(seconds=batch / BATCHES_A_SECOND)
        stamps = [(at + timedelta(milliseconds=it)).isoformat(" ", "milliseconds") for it in range(100)]
        lines = (f"{key},{n},{choose.randrange(10**6)},{choose.choice(stamps)}\n" for key, n in rows)
        texts.append("".join(lines).encode())
        sums.append(sums[-1].copy())
        for key, n in rows:
            sums[-1][key] += n
    return texts, sums


def write(port: int, texts: list[bytes], acknowledged: "Synchronized[int]", report: "SimpleQueue[list[Timed]]") -> None:
    wire, start, took = Wire(port), time.perf_counter(), []
    for index, text in enumerate(texts):
        time.sleep(max(0.0, start + index / BATCHES_A_SECOND - time.perf_counter()))
        took.append(wire.copy("events", text))
        acknowledged.value = index + 1
    report.put(took)


def under_ingest(servers: list[Hopgate], count: int) -> None:
    columns = ["rows", "rows/s", "queries", "median", "p99", "slowest", "to acknowledge", "its p99", "target"]
    print_heading("Prepared point query on the window being written, ms", columns)
    end = DAY + timedelta(days=1, minutes=5)
    texts, sums = batches(max(20, count * 3 // 5), timedelta(days=1))
    for server in servers:
        earlier = server.plain.run(f"SELECT f1, SUM(f2) FROM events WHERE {hour_before(end, 'ts')} GROUP BY f1")
        before = {int(key): int(total) for key, total in earlier.rows}
        ask, choose, run = server.rewritten.prepare("live", headline("$1", "$2")), random.Random(3), []
        acknowledged: Synchronized[int] = FORK.Value("i", 0)
        report: SimpleQueue[list[Timed]] = FORK.SimpleQueue()
        writer = FORK.Process(target=write, args=(server.port, texts, acknowledged, report), daemon=True)
        writer.start()
        start = time.perf_counter()
        while (least := acknowledged.value) < len(texts) and writer.is_alive():
            key = choose.choice(list(before))
            run.append(ask((key, f"{end}.000")))
            # One more batch may be committed and not yet acknowledged.
            if int(run[-1].rows[0][2]) - before[key] not in [it[key] for it in sums[least : acknowledged.value + 2]]:
                raise SystemExit(f"after {least} batches, the sum of key {key} is wrong: {run[-1].rows}")
            time.sleep(PAUSE)
        if acknowledged.value < len(texts):
            raise SystemExit("the writer has failed")
        rate, writes = len(texts) * BATCH_ROWS / (time.perf_counter() - start), report.get()
        figures = median(run), p99(run), max(it.ms for it in run), median(writes), p99(writes)
        print_row(server.events, rate, f"{len(run):,}", *figures, verdict("p99 at most 10", p99(run) <= 10))
        server.plain.run(f"DELETE FROM events WHERE ts >= '{DAY + timedelta(days=1)}'; ALTER PROJECTION by_f1 REFRESH")


def repeat(port: int, sql: str) -> None:
    wire = Wire(port)
    while True:
        wire.run(sql)


@contextmanager
def meanwhile(server: Hopgate, statements: list[str]) -> Iterator[None]:
    others = [FORK.Process(target=repeat, args=(server.port, sql), daemon=True) for sql in statements]
    for other in others:
        other.start()
    time.sleep(0.2)
    yield
    if not all(other.is_alive() for other in others):
        raise SystemExit("the other work has failed")
    for other in others:
        other.kill()
    server.plain.run("ALTER PROJECTION by_f1 REFRESH")


def beside_long_work(server: Hopgate, count: int) -> None:
    print_heading("Prepared point query beside long work, ms", ["rows", "meanwhile", "median", "p99"])
    ask, quiet = server.rewritten.prepare("short", headline("$1", "$2")), None
    work = {
        "nothing": [],
        "two scans": [questions(rollup, 1)[0].plain, "SELECT COUNT(DISTINCT user_id) FROM events"],
        "a backfill": ["ALTER PROJECTION by_f1 REBUILD; ALTER PROJECTION by_f1 REFRESH"],
    }
    for name, statements in work.items():
        run = []
        with meanwhile(server, statements):
            for key, end in requests(count * 4):
                run.append(ask((key, f"{end}.000")))
                time.sleep(PAUSE)
        quiet = quiet or run
        check_alike(name, run, quiet)
        print_row(server.events, name, median(run), p99(run))
