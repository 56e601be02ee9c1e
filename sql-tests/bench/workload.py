"""The dashboard workload: its rows, and its questions in each engine's best form."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

DAY = datetime.fromisoformat("2022-08-01")
HOUR = timedelta(hours=1)
HINT = "/*+ OPTIONS('table.optimizer.materialization-enabled'='true') */"
MARK = "/*+ OPTIONS('table.optimizer.materialization.sub-query'='true') */"
HOP = "TABLE(HOP(TABLE events, DESCRIPTOR(ts), INTERVAL '5' MINUTES, INTERVAL '60' MINUTES))"
CLICKHOUSE_SLICE = "toStartOfFiveMinutes(ts)"


def literal(path: Path) -> str:
    return "'" + str(path).replace("'", "''") + "'"


@dataclass(frozen=True)
class Events:
    """Rows in time order, with up to 4 s of disorder."""

    rows: int
    days: int
    directory: Path

    def __str__(self) -> str:
        return f"{self.rows / 1e6:g}M" + (f", {self.days} days" if self.days > 1 else "")

    @property
    def parquet(self) -> Path:
        return self.directory / "events.parquet"

    def generating(self) -> str:
        """The statement with which DuckDB writes them."""
        return f"""COPY (
            SELECT (1 + floor(1000 * pow(hash(4 * i) % 1000000000 / 1e9, 2)))::INT AS f1,
                   (1 + hash(4 * i + 1) % 1000)::BIGINT AS f2,
                   (hash(4 * i + 2) % 1000000)::BIGINT AS user_id,
                   epoch_ms(epoch_ms(TIMESTAMP '{DAY}') + i * {self.days * 86_400_000 - 4000} // {self.rows}
                            + (hash(4 * i + 3) % 4000)::BIGINT) AS ts
            FROM range({self.rows}) AS numbers(i)) TO {literal(self.parquet)}"""


@dataclass(frozen=True)
class Question:
    hopgate: str
    clickhouse: str
    duckdb: str = ""
    postgres: str = ""

    @property
    def plain(self) -> str:
        return self.hopgate.replace(HINT, "").replace(MARK, "")


Ask = Callable[[int, datetime], Question]


def headline(key: str, end: str) -> str:
    return f"""SELECT {HINT} window_end, f1, sum_f2 FROM (
          SELECT {MARK} CAST(window_end AS VARCHAR) AS window_end, f1, SUM(f2) AS sum_f2
          FROM {HOP} GROUP BY window_end, f1) c
        WHERE f1 = {key} AND window_end = {end}"""


def hour_before(end: datetime, time: str) -> str:
    return f"{time} >= '{end - HOUR}' AND {time} < '{end}'"


def point(key: int, end: datetime) -> Question:
    select = f"SELECT '{end}.000', f1, sum(f2) FROM events WHERE f1 = {key}"
    return Question(
        headline(str(key), f"'{end}.000'"),
        f"{select} AND {hour_before(end, CLICKHOUSE_SLICE)} GROUP BY f1",
        f"{select} AND {hour_before(end, 'ts')} GROUP BY f1",
        f"SELECT '{end}.000', f1, total FROM windows WHERE f1 = {key} AND window_end = '{end}'",
    )


def series(key: int, _end: datetime) -> Question:
    return Question(
        f"SELECT {HINT} window_end, SUM(f2) FROM {HOP} WHERE f1 = {key} GROUP BY window_end ORDER BY window_end",
        f"""SELECT slice + 300 * step AS window_end, sum(total)
            FROM (SELECT {CLICKHOUSE_SLICE} AS slice, sum(f2) AS total FROM events WHERE f1 = {key} GROUP BY slice)
            ARRAY JOIN range(1, 13) AS step GROUP BY window_end ORDER BY window_end""",
        f"""SELECT epoch_ms((slice + step) * 300000) AS window_end, sum(total)
            FROM (SELECT epoch_ms(ts) // 300000 AS slice, sum(f2) AS total FROM events WHERE f1 = {key} GROUP BY 1),
            range(1, 13) AS steps(step) GROUP BY 1 ORDER BY 1""",
        f"SELECT window_end, total FROM windows WHERE f1 = {key} ORDER BY window_end",
    )


def top10(_key: int, end: datetime) -> Question:
    select, order = "f1, sum(f2) AS total", "ORDER BY total DESC, f1 LIMIT 10"
    return Question(
        f"SELECT {HINT} {select} FROM {HOP} WHERE window_end = '{end}' GROUP BY window_end, f1 {order}",
        f"SELECT {select} FROM events WHERE {hour_before(end, CLICKHOUSE_SLICE)} GROUP BY f1 {order}",
        f"SELECT {select} FROM events WHERE {hour_before(end, 'ts')} GROUP BY f1 {order}",
        f"SELECT f1, total FROM windows WHERE window_end = '{end}' {order}",
    )


def rollup(_key: int, _end: datetime) -> Question:
    return Question(
        f"SELECT {HINT} FLOOR(ts TO HOUR), SUM(f2) FROM events GROUP BY 1 ORDER BY 1",
        f"SELECT toStartOfHour({CLICKHOUSE_SLICE}) AS hour, sum(f2) FROM events GROUP BY hour ORDER BY hour",
        "SELECT date_trunc('hour', ts), sum(f2) FROM events GROUP BY 1 ORDER BY 1",
        """SELECT window_end - interval '1 hour', sum(total) FROM windows
           WHERE date_trunc('hour', window_end) = window_end GROUP BY window_end ORDER BY window_end""",
    )


def distinct(_key: int, end: datetime) -> Question:
    return Question(
        f"SELECT {HINT} COUNT(DISTINCT user_id % 10000) FROM {HOP} WHERE window_end = '{end}' GROUP BY window_end",
        f"SELECT uniqExact(user_id % 10000) FROM events WHERE {hour_before(end, CLICKHOUSE_SLICE)}",
    )


DASHBOARD: list[Ask] = [point, series, top10, rollup]


def requests(count: int, days: int = 1) -> list[tuple[int, datetime]]:
    """A key and the end of a window for each request."""
    choose = random.Random(1)
    ends = (DAY + timedelta(minutes=5 * choose.randint(12, 288 * days)) for _ in range(count))
    return [(choose.randint(1, 1000), end) for end in ends]


def questions(ask: Ask, count: int, days: int = 1) -> list[Question]:
    return [ask(key, end) for key, end in requests(count, days)]


def projection(name: str, aggregate: str, windows: str = HOP) -> str:
    """Creates a projection by key and window, and waits for its backfill."""
    return f"""CREATE PROJECTION {name} AS SELECT window_end, f1, {aggregate} FROM {windows} GROUP BY window_end, f1;
               ALTER PROJECTION {name} REFRESH"""
