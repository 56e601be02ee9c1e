"""Writes a sqllogictest file for each list in cases/, with Flink's answers. See case_list.py for the lists' form."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from case_list import Case, Comment, Expression, Query, Statement, read_cases, select
from peer import Outcome, Peer, Refused, Result, Thrown, start_peer
from wire_text import UnprintableError, cell

GOLDEN = Path(__file__).parent
HEADER = """\
# Apache Flink 2.3.0 computed these rows, by `sql-tests/golden/run {name}`. To change them, edit cases/{name}.txt.

statement ok
SET 'table.sql-dialect' = 'flink'"""
# One Flink serves all lists, so each list begins by setting the zone.
FIRST_STATEMENT = Statement("SET 'table.local-time-zone' = 'UTC'")


class CaseError(Exception):
    """A case that cannot be in a golden file as it is written."""


def expectation(sql: str, outcome: Outcome, is_ordered: bool = False) -> list[str] | None:
    """The lines that the runner is to see, or None for an error."""
    if isinstance(outcome, Refused):
        raise CaseError(f"{sql}\n    {outcome.error.splitlines()[0]}")
    if isinstance(outcome, Thrown):
        return None
    try:
        rows = [list(map(cell, row, outcome.types)) for row in outcome.rows]
    except UnprintableError as error:
        raise CaseError(f"{sql}\n    {error}") from error
    return [" ".join(row) for row in (rows if is_ordered else sorted(rows))]


def record(sql: str, outcome: Outcome, is_ordered: bool = False) -> str:
    lines = expectation(sql, outcome, is_ordered)
    if not isinstance(outcome, Result) or lines is None:
        return f"statement error\n{sql}"
    order = " rowsort" if len(lines) > 1 and not is_ordered else ""
    return "\n".join([f"query {'T' * len(outcome.types)}{order}", sql, "----", *lines])


def forms(expression: Expression) -> list[Expression]:
    if expression.has_columns() and not expression.throws:
        return [expression.over_constants(), expression]
    return [expression]


def expression_records(expression: Expression, outcomes: dict[Expression, Outcome]) -> Iterator[str]:
    sql, outcome = select([expression]), outcomes[expression]
    expected = expectation(sql, outcome)
    if expression.throws != (expected is None):
        raise CaseError(f"{sql}\n    the mark ! belongs on exactly the cases that throw, and this gives {outcome}")
    for constant in forms(expression)[:-1]:
        folded = outcomes[constant]
        lines = expectation(select([constant]), folded) if isinstance(folded, Result) else None
        if lines == expected:
            yield record(select([constant]), folded)
        else:
            # An answer must not depend on whether its operands are constants, and the runtime's is the one that counts.
            yield f"# Over constants Flink gives {lines[0] if lines else 'an error'}, which is not asserted."
    yield record(sql, outcome)


def section_records(peer: Peer, cases: Sequence[Case], faults: list[str]) -> Iterator[str]:
    """No statement stands between the expressions of a section, so they can be computed together."""
    outcomes = peer.evaluate(form for case in cases if isinstance(case, Expression) for form in forms(case))
    for case in cases:
        try:
            match case:
                case Comment(text):
                    yield text
                case Statement(sql):
                    peer.execute(sql)
                    yield f"statement ok\n{sql}"
                case Query(sql):
                    yield record(sql, peer.query(sql), is_ordered=True)
                case Expression():
                    yield from expression_records(case, outcomes)
        except CaseError as fault:
            faults.append(str(fault))


def golden_text(peer: Peer, name: str, faults: list[str]) -> str:
    cases = [FIRST_STATEMENT, *read_cases(GOLDEN / "cases" / f"{name}.txt")]
    records = [HEADER.format(name=name)]
    for _, section in itertools.groupby(cases, key=lambda case: isinstance(case, Statement)):
        records += section_records(peer, list(section), faults)
    # A comment stands directly above what it is about.
    return "".join(it + ("\n" if it.startswith("#") and "\n" not in it else "\n\n") for it in records).rstrip() + "\n"


def main(names: Sequence[str]) -> None:
    has_faults = False
    with start_peer() as peer:
        for name in names or sorted(it.stem for it in (GOLDEN / "cases").glob("*.txt")):
            faults: list[str] = []
            text = golden_text(peer, name, faults)
            if faults:
                has_faults = True
                print(f"{name}.slt is unchanged, since its list has faults:", *faults, sep="\n  ", flush=True)
            else:
                (GOLDEN / f"{name}.slt").write_text(text, encoding="utf-8")
                print(f"{name}.slt is written", flush=True)
    sys.exit(has_faults)


if __name__ == "__main__":
    main(sys.argv[1:])
