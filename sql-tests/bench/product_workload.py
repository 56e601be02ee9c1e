"""Product analytics: events of users on items over 60 days, and the panels that show 30 of those days."""

import random
from dataclasses import dataclass
from datetime import datetime, timedelta

from star_workload import draw
from workload import DAY, HOUR

DAYS, SHOWN = 60, 30
DATE = "CAST(ts AS DATE)"
SLIDING_WEEK = "TABLE(HOP(TABLE events, DESCRIPTOR(ts), INTERVAL '1' DAY, INTERVAL '7' DAYS))"
WITH_ITEMS, WITH_USERS = "events JOIN items ON item_id = items.id", "events JOIN users ON user_id = users.id"
P95 = "percentile_cont(0.95) WITHIN GROUP (ORDER BY latency)"


@dataclass(frozen=True)
class ProductTable:
    name: str
    columns: str
    # DuckDB's query for its rows.
    rows: str


def skewed(salt: int, count: int) -> str:
    """DuckDB's SQL for a number below `count`, which is more often small than large."""
    return f"floor({count} * pow({draw(salt, 10**9)} / 1e9, 2))::INT"


def tables(events: int) -> list[ProductTable]:
    """There is a user for 20 events, and an item for 400. No two events have the same time."""
    users, items = max(1, events // 20), max(1, events // 400)
    return [
        ProductTable(
            "users",
            "id INT, country TEXT, email TEXT, PRIMARY KEY (id) NOT ENFORCED",
            f"""SELECT i::INT AS id, 'country ' || {skewed(1, 50)} AS country, i || '@example.com' AS email
                FROM range({users}) numbers(i)""",
        ),
        ProductTable(
            "items",
            "id INT, category TEXT, title TEXT, PRIMARY KEY (id) NOT ENFORCED",
            f"""SELECT i::INT AS id, 'category ' || {draw(2, 30)} AS category, md5(i::TEXT) AS title
                FROM range({items}) numbers(i)""",
        ),
        ProductTable(
            "events",
            "user_id INT, user_key TEXT, kind TEXT, item_id INT, amount BIGINT, latency INT, ts TIMESTAMP(3)",
            f"""SELECT {draw(3, users)} AS user_id, printf('%016x', hash(user_id)) AS user_key,
                    'kind ' || {skewed(4, 20)} AS kind, {skewed(5, items)} AS item_id,
                    1 + {draw(6, 1000)}::BIGINT AS amount, 1 + {skewed(7, 2000)} AS latency,
                    epoch_ms(epoch_ms(TIMESTAMP '{DAY}') + i * {DAYS * 86_400_000} // {events}) AS ts
                FROM range({events}) numbers(i)""",
        ),
    ]


BITMAPS = "distinct_ids"
PROJECTIONS = {
    "daily": f"SELECT {DATE} AS dt, kind, SUM(amount) FROM events GROUP BY 1, 2",
    "hourly": "SELECT date_trunc('hour', ts) AS hr, kind, SUM(amount) FROM events GROUP BY 1, 2",
    "by_category": f"SELECT {DATE} AS dt, category, SUM(amount) FROM {WITH_ITEMS} GROUP BY 1, 2",
    "by_country": f"SELECT {DATE} AS dt, country, SUM(amount) FROM {WITH_USERS} GROUP BY 1, 2",
    BITMAPS: f"SELECT {DATE} AS dt, COUNT(DISTINCT user_id) FROM events GROUP BY 1",
    "distinct_keys": f"SELECT {DATE} AS dt, COUNT(DISTINCT user_key) FROM events GROUP BY 1",
    "latencies": f"SELECT {DATE} AS dt, {P95} FROM events GROUP BY 1",
    "latest": f"SELECT {DATE} AS dt, kind, MAX_BY(amount, ts) FROM events GROUP BY 1, 2",
}


def clickhouse_states(file: str) -> list[str]:
    """The statements with which ClickHouse keeps what the projection BITMAPS does."""
    return [
        """CREATE TABLE states (dt Date, users AggregateFunction(groupBitmap, UInt32))
           ENGINE = AggregatingMergeTree ORDER BY dt""",
        f"""INSERT INTO states SELECT toDate(assumeNotNull(ts)) AS dt,
            groupBitmapState(toUInt32(assumeNotNull(user_id))) FROM file({file}, Parquet) GROUP BY dt""",
        "OPTIMIZE TABLE states FINAL",
    ]


@dataclass(frozen=True)
class Panel:
    hopgate: str
    # DuckDB's form, where it has a better one or lacks Hopgate's.
    duckdb: str = ""
    # The form for ClickHouse's states, where they are a peer.
    clickhouse: str = ""
    # How often the engines that read the events are asked.
    repeats: int = 3


def days(count: int) -> timedelta:
    return timedelta(days=count)


def between(start: datetime, end: datetime) -> str:
    return f"ts >= TIMESTAMP '{start}' AND ts < TIMESTAMP '{end}'"


def panels(start: datetime, choose: random.Random) -> dict[str, Panel]:
    """The panels for the 30 days from `start`."""
    end = start + days(SHOWN)
    shown, dates = between(start, end), f"dt >= '{start.date()}' AND dt < '{end.date()}'"
    ragged = between(start + choose.randint(1, 23) * HOUR, end - choose.randint(1, 23) * HOUR)
    first, second = (f"'kind {it}'" for it in choose.sample(range(20), 2))

    def by(key: str, aggregate: str, source: str = "events", condition: str = shown) -> str:
        return f"SELECT {key}, {aggregate} FROM {source} WHERE {condition} GROUP BY 1 ORDER BY 1"

    def sums_where(*conditions: str) -> str:
        return ", ".join(f"SUM(CASE WHEN {it} THEN amount ELSE 0 END)" for it in conditions)

    def top_five(rows: str, top: str) -> str:
        return f"""SELECT dt, e.kind, SUM(amount) FROM {rows} e
            JOIN (SELECT kind FROM {top} GROUP BY kind ORDER BY SUM(amount) DESC, kind LIMIT 5) best
            ON e.kind = best.kind GROUP BY 1, 2 ORDER BY 1, 2"""

    weekly = Panel(
        f"""SELECT CAST(window_end AS DATE), COUNT(DISTINCT user_id) FROM {SLIDING_WEEK}
            WHERE window_end > TIMESTAMP '{start}' AND window_end <= TIMESTAMP '{end}'
            GROUP BY window_end ORDER BY window_end""",
        # A user has a bit for each window that they are in, which spares DuckDB seven copies of each event.
        f"""SELECT DATE '{start.date()}' + step::INT, SUM(windows >> (step + 5) & 1)
            FROM (SELECT bit_or(127::BIGINT << ({DATE} - DATE '{(start - days(6)).date()}')) AS windows
                  FROM events WHERE {between(start - days(6), end)} GROUP BY user_id),
            range(1, {SHOWN + 1}) steps(step) GROUP BY step ORDER BY step""",
        f"""SELECT dt + step AS window_end, groupBitmapMerge(users) FROM states ARRAY JOIN range(1, 8) AS step
            WHERE dt >= '{(start - days(6)).date()}' AND dt < '{end.date()}'
            AND window_end > '{start.date()}' AND window_end <= '{end.date()}'
            GROUP BY window_end ORDER BY window_end""",
        repeats=1,
    )
    moving = between(end - days(1), end), between(end - days(7), end), between(end - days(14), end - days(7))
    return {
        "a sum by day": Panel(by(DATE, "SUM(amount)")),
        "by an attribute of items": Panel(by("category", "SUM(amount)", WITH_ITEMS)),
        "by an attribute of users": Panel(by("country", "SUM(amount)", WITH_USERS)),
        "a ragged range": Panel(by("kind", "SUM(amount)", condition=ragged)),
        "daily users by integer": Panel(
            by(DATE, "COUNT(DISTINCT user_id)"), clickhouse=by("dt", "groupBitmapMerge(users)", "states", dates)
        ),
        "weekly users by integer": weekly,
        "monthly users by integer": Panel(
            f"SELECT COUNT(DISTINCT user_id) FROM events WHERE {shown}",
            clickhouse=f"SELECT groupBitmapMerge(users) FROM states WHERE {dates}",
        ),
        "daily users by text": Panel(by(DATE, "COUNT(DISTINCT user_key)"), repeats=2),
        "monthly users by text": Panel(f"SELECT COUNT(DISTINCT user_key) FROM events WHERE {shown}", repeats=2),
        # In hundredths it is a whole number, which all engines print alike.
        "p95 by day": Panel(by(DATE, f"CAST(ROUND(100 * {P95}) AS BIGINT)")),
        "change against last week": Panel(
            f"""SELECT * FROM (SELECT dt, total, total - LAG(total, 7) OVER (ORDER BY dt) AS gained
                    FROM (SELECT {DATE} AS dt, SUM(amount) AS total FROM events
                          WHERE {between(start - days(7), end)} GROUP BY 1) sums) compared
                WHERE dt >= DATE '{start.date()}' ORDER BY dt"""
        ),
        "top five over time": Panel(
            top_five(f"(SELECT {DATE} AS dt, kind, amount FROM events WHERE {shown})", f"events WHERE {shown}"),
            f"""WITH sums AS MATERIALIZED (SELECT {DATE} AS dt, kind, SUM(amount) AS amount FROM events
                WHERE {shown} GROUP BY 1, 2) {top_five("sums", "sums")}""",
        ),
        "sums of CASE over a key": Panel(by(DATE, sums_where(f"kind = {first}", f"kind = {second}"))),
        "sums of CASE over dates": Panel(by("kind", f"{sums_where(*moving)}, SUM(amount)")),
        "the latest value of each key": Panel(by("kind", "MAX_BY(amount, ts)"), by("kind", "arg_max(amount, ts)")),
    }


def variants() -> list[dict[str, Panel]]:
    """The panels for each first day that has a week before it, in a shuffled order."""
    choose, starts = random.Random(1), range(7, DAYS - SHOWN + 1)
    return [panels(DAY + days(it), choose) for it in choose.sample(starts, len(starts))]
