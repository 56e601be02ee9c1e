"""What more rows, more projections and less memory cost."""

import statistics
import time

from measuring import check_alike, median, p99, print_heading, print_row, race, times, verdict
from peers import embedded, open_duckdb
from server import Hopgate
from workload import DASHBOARD, HOP, point, projection, questions, rollup, top10

AGGREGATE = "CREATE OR REPLACE TABLE slices AS SELECT f1, epoch_ms(ts) // 300000, sum(f2) FROM events GROUP BY ALL"
# With the least --memory-limit, the cache has a quarter of it, less a thirty-second for plans.
LEAST_MEGABYTES, ITS_CACHE_MEGABYTES = 64, 14
# A start, a key and a sum of 128 bits.
SLICE_ROW_BYTES = 8 + 4 + 16


def backfill(servers: list[Hopgate], _count: int) -> None:
    columns = ["rows", "Hopgate", "DuckDB", "DuckDB / Hopgate", "target", "peak MB", "DuckDB's", "time", "memory"]
    print_heading("Backfill, s", [*columns, "target"])
    smallest = None
    for server in servers:
        ours, theirs, peaks = [], [], []
        with embedded(open_duckdb, server.events) as duck:
            for _ in range(5):
                server.plain.run("DROP PROJECTION by_f1")
                server.restart()
                ours.append(server.plain.run(projection("by_f1", "SUM(f2)")))
                peaks.append(server.peak_megabytes())
                theirs.append(duck.run(AGGREGATE))
            their_peak = duck.peak_megabytes()
            check = questions(rollup, 1)[0]
            check_alike("backfill", [server.rewritten.run(check.hopgate)], [duck.run(check.duckdb)])
        took, peak, ratio = median(ours), statistics.median(peaks), median(theirs) / median(ours)
        growth = ["", "", ""]
        if smallest:
            slower, larger = took / smallest[0], peak / smallest[1]
            growth = [times(slower), times(larger), verdict("at most 11× and 1.5×", slower <= 11 and larger <= 1.5)]
        smallest = smallest or (took, peak)
        beside = took / 1000, median(theirs) / 1000, times(ratio), verdict("1×", ratio >= 1)
        print_row(server.events, *beside, peak, their_peak, *growth)


def growth(servers: list[Hopgate], count: int) -> None:
    print_heading("Ten times the rows, ms", ["query", *(str(it.events) for it in servers), "slowest / first", "target"])
    for ask in (point, top10):
        asked = [[it.hopgate for it in questions(ask, count * 4, server.events.days)] for server in servers]
        runs = race(count * 4, *(server.rewritten.asking(own) for server, own in zip(servers, asked, strict=True)))
        for server, run in zip(servers, runs, strict=True):
            with embedded(open_duckdb, server.events) as duck:
                check_alike(
                    ask.__name__, run[:10], [duck.run(it.duckdb) for it in questions(ask, 10, server.events.days)]
                )
        ratio = max(map(median, runs[1:])) / median(runs[0])
        print_row(ask.__name__, *map(median, runs), times(ratio), verdict("at most 1.2×", ratio <= 1.2))


def from_disk(server: Hopgate, count: int) -> None:
    """Swaps the projection for one with slices half as wide, and gives the server the least memory."""
    asked = [questions(ask, count if ask in (point, top10) else 10, server.events.days) for ask in DASHBOARD]
    expected = [[server.rewritten.run(it.hopgate) for it in some] for some in asked]
    server.plain.run("DROP PROJECTION by_f1")
    server.restart(f"--memory-limit={LEAST_MEGABYTES}MB")
    server.plain.run(projection("fine", "SUM(f2)", HOP.replace("'5' MINUTES", "'150' SECONDS")))
    detail = server.rewritten.run("EXPLAIN REWRITE " + asked[-1][0].hopgate).rows[0][2]
    megabytes = int(detail.split("about ")[1].split()[0]) * SLICE_ROW_BYTES / 2**20
    title = f"A projection of {megabytes:.0f} MB in a cache of {ITS_CACHE_MEGABYTES} MB, ms"
    print_heading(title, ["rows", "query", "Hopgate", "p99"])
    for ask, some, answers in zip(DASHBOARD, asked, expected, strict=True):
        (run,) = race(len(some), server.rewritten.asking([it.hopgate for it in some]))
        check_alike(ask.__name__, run, answers)
        print_row(server.events, ask.__name__, median(run), p99(run))
    print_row(server.events, "peak MB, with its backfill", server.peak_megabytes(), "")
    server.restart()
    server.plain.run("DROP PROJECTION fine; " + projection("by_f1", "SUM(f2)"))


def start_up(server: Hopgate, _count: int) -> None:
    others = [f"other_{number}" for number in range(1, 100)]
    for number, name in enumerate(others):
        server.plain.run(projection(name, f"MAX(f2 + {number})"))
    question = questions(point, 1)[0].hopgate
    expected, took = server.rewritten.run(question), []
    for _ in range(5):
        server.stop()
        start = time.perf_counter()
        server.start()
        answer = server.rewritten.run(question)
        took.append((time.perf_counter() - start) * 1000)
        check_alike("start-up", [answer], [expected])
    print_heading("From start to first answer, ms", ["rows", "projections", "median", "slowest", "target"])
    print_row(server.events, 100, statistics.median(took), max(took), verdict("under 1 s", max(took) < 1000))
    server.plain.run("DROP PROJECTION " + ", ".join(others))
