"""Runs Hopgate and its peers on the same rows, checks that their answers agree, and prints the figures."""

import argparse
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import automatic
import business
import busy
import deployment
import kafka_tail
import latency
import memory
import nexmark
import product
import sharing
import size
import soak
import sources
import star
import upsert
from peers import embedded, open_duckdb
from server import Hopgate
from workload import Events, projection

# Each takes the servers for the usual size, for ten times that, and for ten times that over ten days.
SUITES: dict[str, Callable[[list[Hopgate], int], None]] = {
    "rewritten": lambda servers, count: latency.rewritten(servers[:2], count),
    "plain": lambda servers, count: latency.plain(servers[:2], count),
    "distinct": lambda servers, count: latency.count_distinct(servers[:2], count),
    "star": lambda servers, _: star.run(servers[0]),
    "product": lambda servers, _: product.run(servers[0]),
    "automatic": lambda servers, _: automatic.run(servers[0]),
    "upsert": lambda servers, _: upsert.run(servers[0]),
    "kafka": lambda servers, _: kafka_tail.run(servers[0]),
    "backfill": size.backfill,
    "growth": size.growth,
    "disk": lambda servers, count: size.from_disk(servers[-1], count),
    "ingest": lambda servers, count: busy.under_ingest(servers[:2], count),
    "busy": lambda servers, count: busy.beside_long_work(servers[:2][-1], count),
    "sharing": lambda servers, _: sharing.run(servers[:2]),
    "upkeep": lambda servers, _: sources.upkeep(servers[0]),
    "avro": lambda servers, _: sources.from_avro(servers[0]),
    "push-down": lambda servers, _: sources.push_down(servers[0]),
    "nexmark": lambda servers, _: nexmark.beside_flink(servers[0]),
    "optimizations": lambda servers, _: nexmark.optimizations(servers[0]),
    "delay-join": lambda servers, _: nexmark.delay_join(servers[0]),
    "zipper": lambda servers, _: business.zipper(servers[0]),
    "cdc": lambda servers, _: business.cdc(servers[0]),
    "remote-state": lambda servers, _: deployment.remote_state(servers[0]),
    "roles": lambda servers, count: deployment.roles(servers[0], count),
    "memory": lambda servers, _: memory.run(servers[0]),
    "soak": lambda servers, _: soak.run(servers[0]),
    "start": lambda servers, count: size.start_up(servers[0], count),
}


def serve(binary: Path, events: Events, stack: ExitStack) -> Hopgate:
    events.directory.mkdir()
    with embedded(open_duckdb, events) as duck:
        duck.run(events.generating())
    server = Hopgate(binary, events)
    stack.callback(server.stop)
    server.load()
    server.plain.run(projection("by_f1", "SUM(f2)"))
    return server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="a release build of hopgate")
    parser.add_argument("--rows", type=int, default=10_000_000, help="the usual size")
    parser.add_argument("--small", action="store_true", help="leave out ten times that size")
    parser.add_argument("--requests", type=int, default=500, help="for each short query")
    parser.add_argument("--only", nargs="+", choices=list(SUITES), default=list(SUITES))
    options = parser.parse_args()
    sizes = (
        [(options.rows, 1)] if options.small else [(options.rows, 1), (options.rows * 10, 1), (options.rows * 10, 10)]
    )
    model = next((it for it in Path("/proc/cpuinfo").read_text().splitlines() if it.startswith("model name")), ":")
    print(f"{len(os.sched_getaffinity(0))} cores,{model.split(':')[1]}")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = [
            serve(options.binary, Events(rows, days, directory / f"{rows}-{days}"), stack) for rows, days in sizes
        ]
        for name in options.only:
            if name != "growth" or not options.small:
                SUITES[name](servers, options.requests)


if __name__ == "__main__":
    main()
