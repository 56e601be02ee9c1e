"""Asks Flink for the outcomes of queries and expressions, in few statements since each one starts a job."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from case_list import Expression, select
from flink import flink_process
from wire_text import Value

SETTINGS = {"execution.runtime-mode": "batch", "parallelism.default": "1"}
# Jobs this short gain nothing from the optimizing compiler. The machine's locale and zone must not show in an answer.
JAVA_OPTIONS = [
    "-Xmx3g",
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-Dfile.encoding=UTF-8",
    "-Duser.language=en",
    "-Duser.country=US",
    "-Duser.timezone=UTC",
]
BATCH_SIZE = 48


@dataclass(frozen=True)
class Result:
    types: list[str]
    rows: list[list[Value]]

    def columns(self, places: Sequence[int]) -> "Result":
        return Result([self.types[it] for it in places], [[row[it] for it in places] for row in self.rows])


@dataclass(frozen=True)
class Thrown:
    """Flink ran the query, and a value made it fail."""

    error: str


@dataclass(frozen=True)
class Refused:
    """Flink could not plan the query."""

    error: str


Outcome = Result | Thrown | Refused


@dataclass(frozen=True)
class Peer:
    ask: Callable[[str], Iterable[str]]

    def execute(self, sql: str) -> None:
        if setting := re.fullmatch(r"SET '(.*)' = '(.*)'", sql):
            list(self.ask(f"SET {setting[1]}={setting[2]}"))
        elif not isinstance(outcome := self.query(sql), Result):
            raise SystemExit(f"Flink failed on: {sql}\n{outcome.error}")

    def query(self, sql: str) -> Outcome:
        *_, line = self.ask(f"EXACT {sql}")
        answer = json.loads(line)
        if "rows" in answer:
            return Result(answer["types"], answer["rows"])
        return Thrown(answer["thrown"]) if "thrown" in answer else Refused(answer["refused"])

    def evaluate(self, expressions: Iterable[Expression]) -> dict[Expression, Outcome]:
        batches: dict[tuple[str, bool], list[Expression]] = {}
        outcomes: dict[Expression, Outcome] = {}
        for expression in dict.fromkeys(expressions):
            if expression.throws:
                outcomes |= self.evaluate_batch([expression])
            else:
                batches.setdefault((expression.template, expression.has_columns()), []).append(expression)
        for alike in batches.values():
            for start in range(0, len(alike), BATCH_SIZE):
                outcomes |= self.evaluate_batch(alike[start : start + BATCH_SIZE])
        return outcomes

    def evaluate_batch(self, batch: Sequence[Expression]) -> dict[Expression, Outcome]:
        """A batch that fails is halved until the expressions at fault stand alone."""
        outcome = self.query(select(batch))
        if isinstance(outcome, Result):
            keys = len(outcome.types) - len(batch)
            return {it: outcome.columns([*range(keys), keys + place]) for place, it in enumerate(batch)}
        if len(batch) == 1:
            return {batch[0]: outcome}
        half = len(batch) // 2
        return self.evaluate_batch(batch[:half]) | self.evaluate_batch(batch[half:])


@contextmanager
def start_peer() -> Iterator[Peer]:
    with flink_process(SETTINGS, JAVA_OPTIONS) as ask:
        yield Peer(ask)
