"""Apache Flink as a peer: a mini cluster in a process of its own, with a task for each core."""

import os
import subprocess
import sysconfig
import time
from collections import Counter
from collections.abc import Callable, Iterator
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
def flink(settings: dict[str, str] | None = None) -> Iterator[Callable[[str], Timed]]:
    """A SELECT gives the rows that its changelog leaves, in no order."""
    jars = Path(sysconfig.get_path("purelib")) / "pyflink" / "lib" / "*"
    command = ["java", "-Xmx8g", "-XX:+UseParallelGC", "-cp", str(jars), str(Path(__file__).with_name("Flink.java"))]
    command += [f"{key}={value}" for key, value in (SETTINGS | (settings or {})).items()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def run(sql: str) -> Timed:
            assert process.stdin is not None and process.stdout is not None
            start, rows = time.perf_counter(), Counter[tuple[str, ...]]()
            print(" ".join(sql.split()), file=process.stdin, flush=True)
            for line in iter(process.stdout.readline, "done\n"):
                if not line:
                    raise SystemExit(f"Flink failed on: {sql}")
                kind, *values = line.rstrip("\n").split("\t")
                rows[tuple(values)] += 1 if kind.startswith("+") else -1
            return Timed((time.perf_counter() - start) * 1000, list(rows.elements()))

        yield run
