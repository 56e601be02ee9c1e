"""What an exact query costs when each partition of a topic has one new record. The broker is librdkafka's mock."""

import ctypes
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import confluent_kafka

from measuring import Timed, check_alike, median, print_heading, print_row, times, verdict
from server import Hopgate
from star import ENABLED

PARTITIONS, REQUESTS = (8, 200), 9
POINTER, TEXT = ctypes.c_void_p, ctypes.c_char_p


def start_broker(stack: ExitStack) -> str:
    """Gives its address. The package has no interface to the mock's topics, so its library is called directly."""
    libraries = Path(confluent_kafka.__file__).parent.with_suffix(".libs")
    kafka = ctypes.CDLL(str(next(libraries.glob("librdkafka-*"))))
    kafka.rd_kafka_new.restype = kafka.rd_kafka_mock_cluster_new.restype = POINTER
    kafka.rd_kafka_mock_cluster_bootstraps.restype = TEXT
    cluster = POINTER(kafka.rd_kafka_mock_cluster_new(POINTER(kafka.rd_kafka_new(0, None, None, 0)), 1))
    stack.callback(kafka.rd_kafka_mock_cluster_destroy, cluster)
    for partitions in PARTITIONS:
        kafka.rd_kafka_mock_topic_create(cluster, f"events_{partitions}".encode(), partitions, 1)
    return str(kafka.rd_kafka_mock_cluster_bootstraps(cluster).decode())


def tail_ms(server: Hopgate, broker: str, partitions: int) -> float:
    name, producer = f"events_{partitions}", confluent_kafka.Producer({"bootstrap.servers": broker})
    query = f"SELECT COUNT(*), SUM(n) FROM {name}"
    server.plain.run(f"""CREATE TABLE {name} (n INT) WITH ('connector' = 'kafka', 'topic' = '{name}', 'format' = 'json',
            'properties.bootstrap.servers' = '{broker}', 'scan.startup.mode' = 'earliest-offset');
        CREATE PROJECTION of_{name} AS {query}; ALTER PROJECTION of_{name} SUSPEND""")
    runs = []
    for turn in range(1, REQUESTS + 1):
        server.plain.run(f"ALTER PROJECTION of_{name} REFRESH")
        for partition in range(partitions):
            producer.produce(name, b'{"n": 2}', partition=partition)
        producer.flush()
        runs.append(server.rewritten.run(query))
        check_alike(name, runs[-1:], [Timed(0, [(str(turn * partitions), str(2 * turn * partitions))])])
    return median(runs)


def run(like: Hopgate) -> None:
    events = replace(like.events, directory=like.events.directory / "kafka")
    events.directory.mkdir()
    with ExitStack() as stack:
        broker, server = start_broker(stack), Hopgate(like.binary, events)
        stack.callback(server.stop)
        server.rewritten.run(ENABLED)
        few, many = (tail_ms(server, broker, it) for it in PARTITIONS)
    print_heading("An exact query with a new record in each partition, ms", [*map(str, PARTITIONS), "ratio", "target"])
    print_row(few, many, times(many / few), verdict("at most 3×", many <= 3 * few))
