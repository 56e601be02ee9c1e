"""Statements that would take gigabytes, and the server's peak resident size beside its --memory-limit."""

import time

from measuring import print_heading, print_row, verdict
from server import Hopgate

SMALL, LARGE = 256, 1024
CHAIN = "".join(f", c{n + 1} AS (SELECT i FROM c{n} UNION ALL SELECT i FROM c{n})" for n in range(24))
CASES = "".join(f", c{n + 1} AS (SELECT CASE WHEN i > {n} THEN i ELSE 0 END AS i FROM c{n})" for n in range(26))
EIGHT = "(VALUES (1), (2), (3), (4), (5), (6), (7), (8)) v"
CURSORS = [f"DECLARE c{n} CURSOR WITH HOLD FOR SELECT * FROM texts; FETCH 1 FROM c{n}" for n in range(100)]

# The name, the limit in MB, the statements, and the rows of the last if it is to succeed.
STATEMENTS: list[tuple[str, int, list[str], list[tuple[str, ...]] | None]] = [
    ("sort 4M rows by text", SMALL, ["INSERT INTO hole SELECT k, s FROM texts ORDER BY s"], []),
    ("COUNT(DISTINCT) of those", SMALL, ["SELECT COUNT(DISTINCT s) FROM texts"], [("4000000",)]),
    (
        "join them with themselves",
        SMALL,
        ["SELECT COUNT(a.s || b.s) FROM texts a JOIN texts b USING (k)"],
        [("4000000",)],
    ),
    ("MEDIAN of 16M values", SMALL, ["SELECT MEDIAN(i) FROM many"], [("7999999.5",)]),
    (
        "SUM(i) OVER () of those",
        LARGE,
        ["SELECT MAX(i), MAX(total) FROM (SELECT i, SUM(i) OVER () AS total FROM many) u"],
        [("15999999", "127999992000000")],
    ),
    (
        "26 subqueries that each read a column twice",
        SMALL,
        [f"WITH c0 AS (SELECT i FROM few){CASES} SELECT MAX(i) FROM c26"],
        [("7999",)],
    ),
    ("100 idle cursors", SMALL, CURSORS, None),
    ("16 texts of 400 MB", SMALL, ["SELECT " + ", ".join(f"repeat('{n:x}', 400000000)" for n in range(16))], None),
    (
        "a `replace` that makes 10 GB",
        SMALL,
        ["SELECT length(replace(repeat('a', 100000), 'a', repeat('b', 100000)))"],
        None,
    ),
    (
        "24 subqueries that each read another twice",
        SMALL,
        [f"WITH c0 AS (SELECT i FROM few){CHAIN} SELECT * FROM c24 LIMIT 1"],
        None,
    ),
    (
        "CUBE of 24 keys",
        SMALL,
        ["SELECT COUNT(*) FROM few GROUP BY CUBE(" + ", ".join(f"i % {n + 2}" for n in range(24)) + ")"],
        None,
    ),
    ("VALUES of 15 MB", SMALL, ["SELECT COUNT(*) FROM (VALUES " + ",".join(["(1,2,3,4)"] * 1_500_000) + ") v"], None),
    (
        "OVER on a product of 512M rows",
        SMALL,
        [f"SELECT MAX(x), MAX(i) FROM (SELECT a.i, SUM(a.i + b.i) OVER () x FROM few a, few b, {EIGHT}) u"],
        None,
    ),
]


def sequence(name: str, rows: int) -> str:
    options = f"'fields.i.kind' = 'sequence', 'fields.i.start' = '0', 'fields.i.end' = '{rows - 1}'"
    return f"""CREATE TABLE to_{name} (i BIGINT) WITH ('connector' = 'datagen', {options});
        CREATE TABLE {name} (i BIGINT); INSERT INTO {name} SELECT * FROM to_{name}; DROP TABLE to_{name}"""


def run(server: Hopgate) -> None:
    server.plain.run(f"""{sequence("few", 8000)}; {sequence("many", 16_000_000)};
        CREATE TABLE hole (k BIGINT, s STRING) WITH ('connector' = 'blackhole'); CREATE TABLE texts (k BIGINT, s STRING);
        INSERT INTO texts SELECT i * 7919 % 4000000, md5(CAST(i AS STRING)) || repeat('-', 31) FROM many WHERE i < 4000000""")
    print_heading("Peak memory", ["statement", "limit, MB", "ends with", "s", "peak MB", "target"])
    for name, limit, statements, expected in STATEMENTS:
        server.restart("--memory-limit", f"{limit}MB")
        began, answers = time.perf_counter(), []
        for statement in statements:
            try:
                answers.append(server.plain.run(statement).rows)
            except RuntimeError as error:
                if expected is not None:
                    raise SystemExit(f"{name}: {error}") from error
        took, peak, bound = time.perf_counter() - began, server.peak_megabytes(), limit * 5 // 4 + 200
        if expected is not None and answers != [expected]:
            raise SystemExit(f"{name}: the answer is {answers}")
        outcome = "rows" if expected is not None else f"an error after {len(answers)}" if answers else "an error"
        print_row(name, limit, outcome, took, peak, verdict(f"at most {bound:,}", peak <= bound))
    server.plain.run("DROP TABLE few, many, texts, hole")
    server.restart()
