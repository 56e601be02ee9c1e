"""Reads a list of cases. Each line of one is among these:

    # text                  a comment, which is copied to the golden file
    SET …, CREATE VIEW …    a statement that both engines run
    SELECT … ORDER BY …     a whole query, whose rows are compared in their order
    EACH SELECT k, ? FROM t the query in which the expressions that follow take the place of `?`; at first `SELECT ?`
    LEFT('abc', 2)          an expression
    ! CAST('x' AS INT)      an expression on which Flink throws, and which therefore gets a statement of its own

An expression stands for one case for each choice among its alternatives: `LEFT('abc', [[ -1 | 0 | 9 ]])` is three.

Flink folds constants by Calcite's rules, which are not always those of its runtime. An expression with marked literals,
such as `<<7>> / <<2>>`, is therefore also computed with those literals as the columns of a VALUES table. Only a bare
literal can be marked, since Flink would fold the whole of a VALUES table that held anything else.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

ALTERNATIVES = re.compile(r"\[\[ (.*?) \]\]")
MARKED = re.compile(r"<<((?:DATE |TIME |TIMESTAMP |X)?'(?:[^']|'')*'|-?[\d.]+(?:e-?\d+)?|TRUE|FALSE)>>")
NO_TABLE = "SELECT ?"


@dataclass(frozen=True)
class Comment:
    text: str


@dataclass(frozen=True)
class Statement:
    sql: str


@dataclass(frozen=True)
class Query:
    sql: str


@dataclass(frozen=True)
class Expression:
    sql: str
    template: str
    throws: bool

    def has_columns(self) -> bool:
        return MARKED.search(self.sql) is not None

    def over_constants(self) -> "Expression":
        return Expression(MARKED.sub(r"\1", self.sql), self.template, self.throws)


Case = Comment | Statement | Query | Expression


def select(expressions: Sequence[Expression]) -> str:
    """One query whose last columns are these expressions, which share a template."""
    literals: dict[str, str] = {}

    def column(marked: re.Match[str]) -> str:
        return literals.setdefault(marked[1], f"c{len(literals) + 1}")

    sql = expressions[0].template.replace("?", ", ".join(MARKED.sub(column, it.sql) for it in expressions))
    return f"{sql} FROM (VALUES ({', '.join(literals)})) AS v ({', '.join(literals.values())})" if literals else sql


def read_cases(path: Path) -> Iterator[Case]:
    template = NO_TABLE
    for line in filter(None, path.read_text(encoding="utf-8").splitlines()):
        if line.startswith("#"):
            yield Comment(line)
        elif line.startswith(("SET ", "CREATE ")):
            yield Statement(line)
        elif line.startswith("SELECT "):
            yield Query(line)
        elif line.startswith("EACH "):
            template = line.removeprefix("EACH ")
        else:
            for sql in choices(line.removeprefix("! ")):
                expression = Expression(sql, template, throws=line.startswith("! "))
                if "<<" in expression.over_constants().sql or (expression.has_columns() and template != NO_TABLE):
                    raise SystemExit(f"{path.name}: only a bare literal in a query with no table can be marked: {sql}")
                yield expression


def choices(line: str) -> Iterator[str]:
    # Splitting by a pattern with a group puts what the group matched at the odd places.
    parts = [part.split(" | ") if place % 2 else [part] for place, part in enumerate(ALTERNATIVES.split(line))]
    return map("".join, itertools.product(*parts))
