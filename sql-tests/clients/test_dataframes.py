"""pandas and polars write and read with their defaults, and get from Hopgate what they get from Postgres."""

import os
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pandas as pd
import polars as pl
import polars.testing
import sqlalchemy

from common import AWKWARD, run, same, urls

# Postgres may call its own default Etc/UTC, which polars takes for another type.
os.environ["PGTZ"] = "UTC"

COLUMNS = {
    "n": [1, 2, -(2**63)],
    "Mixed Case": [0.1, None, 1e300],
    "text": [AWKWARD, None, ""],
    "flag": [True, False, True],
    "day": [date(2024, 2, 29), None, date(1969, 12, 31)],
    "at": [datetime.fromisoformat("2024-01-01 10:00:00.123456"), None, datetime.fromisoformat("1969-12-31 23:59:59")],
    "instant": [datetime(2024, 1, 1, 10, tzinfo=UTC), None, datetime(1999, 1, 1, tzinfo=UTC)],
}


def engines(driver=""):
    return [sqlalchemy.create_engine(url) for url in urls(f"postgresql{driver}")]


def pandas_writes_and_reads():
    frame = pd.DataFrame(COLUMNS | {"clock": [time(1, 2), None, time(0)], "price": [Decimal("1.50"), None, 2]})
    frame["single"], frame["small"] = frame["n"].astype("float32"), pd.array([1, None, 3], dtype="Int16")
    frame["kind"] = pd.Categorical(["a", "b", "a"])
    for driver in ["+psycopg", "+psycopg2"]:
        results = []
        for engine in engines(driver):
            counts = [frame.to_sql("frame", engine, if_exists="replace") for _ in range(2)]
            frame.to_sql("frame", engine, if_exists="append", method="multi")
            table = pd.read_sql_table("frame", engine).sort_values("index", ignore_index=True)
            query = pd.read_sql(
                "SELECT kind, SUM(small) FROM frame WHERE n > %(n)s GROUP BY 1 ORDER BY 1", engine, params={"n": 0}
            )
            results.append((counts, table, query))
        ours, theirs = results
        same(ours[0], theirs[0])
        same(len(ours[1]), 6)
        pd.testing.assert_frame_equal(ours[1], theirs[1])
        pd.testing.assert_frame_equal(ours[2], theirs[2])


def a_failed_replace_leaves_the_old_table():
    engine = engines("+psycopg2")[0]
    pd.DataFrame({"x": [n / 2 for n in range(40_000)]}).to_sql("kept", engine)
    try:
        pd.DataFrame({"x": ["1", "two"]}).to_sql("kept", engine, if_exists="replace", dtype={"x": sqlalchemy.Integer})
    except (sqlalchemy.exc.DBAPIError, pd.errors.DatabaseError):
        same(pd.read_sql("SELECT COUNT(*), SUM(x) FROM kept", engine).to_numpy().tolist(), [[40_000, 399_990_000]])
    else:
        raise AssertionError("text was written as an integer")


def polars_writes_and_reads():
    frame = pl.DataFrame(COLUMNS)
    query = "SELECT * FROM polar ORDER BY n"
    for writer in ["sqlalchemy", "adbc"]:
        results = []
        for url, engine in zip(urls(), engines(), strict=True):
            for mode in ["replace", "replace", "append"]:
                frame.write_database("polar", url, if_table_exists=mode, engine=writer)
            readers = [pl.read_database_uri(query, url), pl.read_database_uri(query, url, engine="adbc")]
            results.append([pl.read_database(query, engine), *readers])
        for ours, theirs in zip(*results, strict=True):
            same(len(ours), 6)
            polars.testing.assert_frame_equal(ours, theirs)


run(pandas_writes_and_reads, a_failed_replace_leaves_the_old_table, polars_writes_and_reads)
