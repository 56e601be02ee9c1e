"""Apache Flink as a peer: a mini cluster in a process of its own, with a task for each core."""

import os
import subprocess
import sysconfig
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from measuring import Timed

SETTINGS = {
    "parallelism.default": len(os.sched_getaffinity(0)),
    "pipeline.object-reuse": "true",
    "table.optimizer.agg-phase-strategy": "TWO_PHASE",
    "table.local-time-zone": "UTC",
    "taskmanager.memory.managed.size": "2g",
    "jobmanager.bind-host": "localhost",
    "taskmanager.bind-host": "localhost",
    "taskmanager.host": "localhost",
    "rest.bind-address": "localhost",
}


@contextmanager
def flink_process(settings: dict[str, str], java_options: Sequence[str]) -> Iterator[Callable[[str], Iterator[str]]]:
    """Sends a line to Flink.java, and gives the lines of its answer, all of which must be read."""
    jars = Path(sysconfig.get_path("purelib")) / "pyflink" / "lib" / "*"
    command = ["java", *java_options, "-cp", str(jars), str(Path(__file__).with_name("Flink.java"))]
    command += [f"{key}={value}" for key, value in (SETTINGS | settings).items()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8") as process:

        def ask(request: str) -> Iterator[str]:
            assert process.stdin is not None and process.stdout is not None
            print(request, file=process.stdin, flush=True)
            for line in iter(process.stdout.readline, "done\n"):
                if not line:
                    raise SystemExit(f"Flink failed on: {request}")
                yield line.rstrip("\n")

        yield ask


@contextmanager
def flink(settings: dict[str, str] | None = None) -> Iterator[Callable[[str], Timed]]:
    """A SELECT gives the rows that its changelog leaves, in no order."""
    with flink_process(settings or {}, ["-Xmx8g", "-XX:+UseParallelGC"]) as ask:

        def run(sql: str) -> Timed:
            start, rows = time.perf_counter(), Counter[tuple[str, ...]]()
            for line in ask(" ".join(sql.split())):
                kind, *values = line.split("\t")
                rows[tuple(values)] += 1 if kind.startswith("+") else -1
            return Timed((time.perf_counter() - start) * 1000, list(rows.elements()))

        yield run
