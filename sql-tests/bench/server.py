"""A Hopgate server with the events in a managed table."""

import os
import subprocess
from pathlib import Path

from measuring import peak_megabytes
from wire import Wire
from workload import Events, literal

COLUMNS = "f1 INT, f2 BIGINT, user_id BIGINT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts - INTERVAL '5' SECOND"
# After this, a query that no projection answers is an error.
REQUIRED = "SET 'table.optimizer.materialization.required' = 'true'"


class Hopgate:
    def __init__(self, binary: Path, events: Events) -> None:
        self.binary, self.events = binary, events
        self.start()

    def start(self, *flags: str) -> None:
        places = ["--data-dir", str(self.events.directory / "hopgate"), "--listen=127.0.0.1:0", "--http=127.0.0.1:0"]
        quiet = os.environ | {"HOPGATE_LOG": "warn"}
        self.process = subprocess.Popen([self.binary, "serve", *places, *flags], stdout=subprocess.PIPE, env=quiet)
        assert self.process.stdout is not None
        self.port = int([self.process.stdout.readline() for _ in range(2)][1].split()[-1])
        self.plain, self.rewritten = Wire(self.port), Wire(self.port)
        self.rewritten.run(REQUIRED)

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()

    def restart(self, *flags: str) -> None:
        self.stop()
        self.start(*flags)

    def load(self) -> None:
        source = f"'connector' = 'filesystem', 'format' = 'parquet', 'path' = {literal(self.events.parquet)}"
        self.plain.run(f"CREATE TABLE arrivals ({COLUMNS}) WITH ({source}); CREATE TABLE events ({COLUMNS})")
        self.plain.run("INSERT INTO events SELECT * FROM arrivals")

    def peak_megabytes(self) -> float:
        return peak_megabytes(self.process.pid)
