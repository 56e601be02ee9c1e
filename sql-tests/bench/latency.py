"""How quickly queries are answered, beside the peers, with and without a projection."""

from contextlib import ExitStack

from measuring import check_alike, median, p99, print_heading, print_row, race, times, verdict
from peers import clickhouse, embedded, open_duckdb, postgres
from server import Hopgate
from workload import DASHBOARD, distinct, headline, projection, questions, requests, rollup, series

LOOKUP = "SELECT $2::text, f1, total FROM windows WHERE f1 = $1 AND window_end = $3"


def rewritten(servers: list[Hopgate], count: int) -> None:
    with ExitStack() as stack:
        peers = [
            (stack.enter_context(clickhouse(it.events, "sum(f2)")), stack.enter_context(postgres(it.events)))
            for it in servers
        ]
        columns = ["rows", "query", "Hopgate", "p99", "ClickHouse", "p99", "Postgres", "ClickHouse / Hopgate", "target"]
        print_heading("From a projection, ms", columns)
        for server, (house, lookups) in zip(servers, peers, strict=True):
            server.restart()
            for ask in DASHBOARD:
                asked = questions(ask, count)
                ours, theirs, looked_up = race(
                    count,
                    server.rewritten.asking([it.hopgate for it in asked]),
                    house.asking([it.clickhouse for it in asked]),
                    lookups.asking([it.postgres for it in asked]),
                )
                check_alike(ask.__name__, ours, theirs, looked_up)
                ratio, least = median(theirs) / median(ours), 2 if ask is rollup else 4
                figures = median(ours), p99(ours), median(theirs), p99(theirs), median(looked_up)
                print_row(server.events, ask.__name__, *figures, times(ratio), verdict(f"{least}×", ratio >= least))
            print_row(server.events, "peak MB", server.peak_megabytes(), "", house.peak_megabytes(), *[""] * 4)

        print_heading("Prepared point query, ms", ["rows", "Hopgate", "p99", "Postgres", "p99", "ratio", "target"])
        values = [(key, f"{end}.000") for key, end in requests(count * 10)]
        for server, (_, lookups) in zip(servers, peers, strict=True):
            ours, theirs = race(
                len(values),
                server.rewritten.asking_prepared(headline("$1", "$2"), values),
                lookups.asking_prepared(LOOKUP, [(key, end, end) for key, end in values]),
            )
            check_alike("prepared", ours, theirs)
            ratio = median(ours) / median(theirs)
            figures_of_both = median(ours), p99(ours), median(theirs), p99(theirs)
            print_row(server.events, *figures_of_both, times(ratio), verdict("at most 2×", ratio <= 2))


def plain(servers: list[Hopgate], count: int) -> None:
    print_heading("With no projection, ms", ["rows", "query", "Hopgate", "DuckDB", "DuckDB / Hopgate", "target"])
    for server in servers:
        server.restart()
        with embedded(open_duckdb, server.events) as duck:
            for ask in DASHBOARD:
                asked = questions(ask, max(10, count // 25))
                # One that reads everything brings both engines' files into the system's cache.
                whole = questions(series, 1)[0]
                check_alike("series", [server.plain.run(whole.plain)], [duck.run(whole.duckdb)])
                ours, theirs = race(
                    len(asked),
                    server.plain.asking([it.plain for it in asked]),
                    duck.asking([it.duckdb for it in asked]),
                )
                check_alike(ask.__name__, ours, theirs)
                ratio = median(theirs) / median(ours)
                figures = median(ours), median(theirs)
                print_row(server.events, ask.__name__, *figures, times(ratio), verdict("1×", ratio >= 1))
            print_row(server.events, "peak MB", server.peak_megabytes(), duck.peak_megabytes(), "", "")


def count_distinct(servers: list[Hopgate], count: int) -> None:
    columns = [
        "rows",
        "Hopgate",
        "ClickHouse's projection",
        "ClickHouse without it",
        "Hopgate's backfill, s",
        "peak MB",
    ]
    print_heading("COUNT(DISTINCT) over all keys, ms", columns)
    asked = questions(distinct, max(10, count // 50))
    for server in servers:
        server.restart()
        backfill = server.plain.run(projection("users", "COUNT(DISTINCT user_id % 10000)"))
        with clickhouse(server.events, "uniqExact(user_id % 10000)") as house:
            unaided = " SETTINGS optimize_use_projections = 0, force_optimize_projection = 0"
            runs = race(
                len(asked),
                server.rewritten.asking([it.hopgate for it in asked]),
                house.asking([it.clickhouse for it in asked]),
                house.asking([it.clickhouse + unaided for it in asked]),
            )
        check_alike("distinct", *runs)
        print_row(server.events, *map(median, runs), backfill.ms / 1000, server.peak_megabytes())
        server.plain.run("DROP PROJECTION users")
