"""What the Python clients' tests share. They find their server, which holds the fixture, through the PG* variables."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, date, datetime, time
from decimal import Decimal

AWKWARD = 'it\'s "a", {b}\\\t\n; -- é🙂'

# The columns of `kinds`, and the object ids of their types.
COLUMNS = list("abcdefghijklmnopqr")
OIDS = [21, 21, 23, 20, 700, 701, 1700, 16, 25, 17, 1082, 1083, 1114, 1184, 1007, 1009, 114, 114]

FULL = (
    -128,
    32767,
    1,
    -(2**63),
    1.5,
    0.1,
    Decimal("-123456789.012"),
    True,
    AWKWARD,
    b"\x00\xff\\'",
    date(2022, 8, 1),
    time(23, 59, 58),
    datetime.fromisoformat("2022-08-01 11:00:00.123"),
    datetime(2022, 8, 1, 11, 0, 0, 123456, UTC),
    [1, None, -3],
    [AWKWARD, None, "NULL", "", " "],
    {"x": 1, "y": AWKWARD},
    {"k": 1.5, 'a "b"': None},
)
SPARSE = (
    0,
    0,
    2,
    0,
    float("-inf"),
    1e300,
    Decimal("0.000"),
    False,
    "",
    b"",
    date(1969, 12, 31),
    time(0, 0),
    datetime.fromisoformat("1969-12-31 23:59:59.999"),
    datetime(1999, 12, 31, 23, 59, 59, 999999, UTC),
    [],
    [],
    {"x": None, "y": None},
    {},
)
NULLS = (None, None, 3) + (None,) * 15
ROWS = [FULL, SPARSE, NULLS]

READ_KINDS = "SELECT * FROM kinds ORDER BY c"
READ_NUMBERS = "SELECT n FROM numbers ORDER BY n"
THOUSAND = "SELECT i FROM (SELECT unnest(range(1000)) AS i) t ORDER BY i"
ENDLESS = "WITH n AS (SELECT unnest(range(10000)) AS i) SELECT MAX(a.i + d.i) FROM n a, (SELECT b.i + c.i AS i FROM n b, n c) d"
RUNNING = "SELECT COUNT(*) FROM pg_stat_activity WHERE state = 'active' AND query LIKE 'WITH n AS%'"


def servers():
    """The role and the port of Hopgate, and then of the Postgres whose port is the program's argument."""
    return [("test", os.environ["PGPORT"]), ("tester", sys.argv[1])]


def urls(scheme="postgresql"):
    return [f"{scheme}://{role}@127.0.0.1:{port}/hopgate" for role, port in servers()]


def same(actual, expected):
    assert actual == expected, f"\n     got {actual!r}\nexpected {expected!r}"


def with_json(row, wrap):
    """A row of `kinds` with its ROW and MAP passed through `wrap`."""
    return (*row[:16], *(None if value is None else wrap(value) for value in row[16:]))


@contextmanager
def fails(sqlstate):
    """Expects the block to raise a driver's error with this code."""
    try:
        yield
    except Exception as error:
        cause = getattr(error, "orig", error)
        if (getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)) != sqlstate:
            raise
    else:
        raise AssertionError(f"expected the error {sqlstate}")


@contextmanager
def refuses_password():
    """Expects a failed login. libpq keeps only the message of one, not its code."""
    try:
        yield
    except Exception as error:
        if "password authentication failed" not in str(error):
            raise
    else:
        raise AssertionError("a wrong password was let in")


def cancel_endless(execute, count, cancel):
    """Starts the endless query by `execute`, cancels it once `count` sees it run, and expects it to end so."""
    with ThreadPoolExecutor(1) as thread:
        query = thread.submit(execute, ENDLESS)
        try:
            while not query.done() and count(RUNNING) == 0:
                pass
        finally:
            cancel()
        with fails("57014"):
            query.result()


def run(*checks):
    for check in checks:
        print(check.__name__, file=sys.stderr)
        check()
