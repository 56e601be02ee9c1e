"""Timing engines against each other, checking their answers, and printing the figures."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

Rows = list[tuple[str, ...]]
ROUNDS = 10


@dataclass(frozen=True)
class Timed:
    """One request: how long it took until all rows had come, and those rows as text."""

    ms: float
    rows: Rows


# Runs those of its requests that the slice picks.
Contestant = Callable[[slice], list[Timed]]


def race(count: int, *contestants: Contestant) -> list[list[Timed]]:
    """Lets them take turns, so that a slow moment of the machine hits all. Each warms up first."""
    runs: list[list[Timed]] = [[] for _ in contestants]
    for contestant in contestants:
        contestant(slice(0, max(1, count // ROUNDS)))
    for turn in range(ROUNDS):
        for contestant, run in zip(contestants, runs, strict=True):
            run.extend(contestant(slice(turn * count // ROUNDS, (turn + 1) * count // ROUNDS)))
    return runs


def check_alike(what: str, first: list[Timed], *others: list[Timed]) -> None:
    for other in others:
        for index, (ours, theirs) in enumerate(zip(first, other, strict=True)):
            if ours.rows != theirs.rows or not ours.rows:
                raise SystemExit(f"{what}: the answers to request {index} differ\n{ours.rows[:3]}\n{theirs.rows[:3]}")


def median(run: list[Timed]) -> float:
    return statistics.median(it.ms for it in run)


def p99(run: list[Timed]) -> float:
    return statistics.quantiles((it.ms for it in run), n=100, method="inclusive")[98]


def peak_megabytes(pid: int) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM:")) / 1024


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}" if value >= 0.1 else f"{value:.3f}"


def times(ratio: float) -> str:
    return f"{figure(ratio)}×"


def verdict(target: str, is_met: bool) -> str:
    return f"{target}: {'met' if is_met else '**missed**'}"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(figure(it) if isinstance(it, float) else str(it) for it in cells) + " |", flush=True)


def print_heading(title: str, columns: Sequence[str]) -> None:
    print(f"\n### {title}\n")
    print_row(*columns)
    print("|" + "---|" * len(columns))
