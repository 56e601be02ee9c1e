"""Avro and Kafka's keys, with records that confluent-kafka and fastavro write and read.

The arguments are the broker's address and a directory with certificates.
"""

import io
import json
import sys
import time
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import fastavro
import psycopg
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

import schema_registry
from common import run, same

BROKER, CERTIFICATES = sys.argv[1:]
URL, AUTHORITY = schema_registry.start(CERTIFICATES), f"{CERTIFICATES}/authority.pem"
REGISTRY = SchemaRegistryClient(
    {
        "url": URL,
        "ssl.ca.location": AUTHORITY,
        "basic.auth.user.info": schema_registry.LOGIN,
    }
)
PRODUCER = Producer({"bootstrap.servers": BROKER})
CONNECTION = psycopg.connect(autocommit=True, prepare_threshold=None)
REQUIRED = (
    "SET 'table.optimizer.materialization-enabled' = 'true'; SET 'table.optimizer.materialization.required' = 'true'"
)
NOON = datetime(2024, 3, 9, 12, 0, 0, 123000, UTC)


def sql(text):
    cursor = CONNECTION.execute(text)
    while cursor.nextset():
        pass
    return cursor.fetchall() if cursor.description else None


def refused(text, *words):
    try:
        sql(text)
    except psycopg.Error as error:
        assert all(word in str(error) for word in words) and "hush" not in str(error), error
    else:
        raise AssertionError(f"{text} succeeded")


def record(**fields):
    listed = [
        {"name": name, **(it if isinstance(it, dict) and "default" in it else {"type": it})}
        for name, it in fields.items()
    ]
    return {"type": "record", "name": "_".join(fields), "fields": listed}


def registered(name="avro-confluent", scope=""):
    options = {
        "url": URL,
        "ssl.truststore.location": AUTHORITY,
        "basic-auth.credentials-source": "USER_INFO",
        "basic-auth.user-info": schema_registry.LOGIN,
    }
    return ", ".join(
        [f"'{scope}format' = '{name}'", *(f"'{scope}{name}.{key}' = '{it}'" for key, it in options.items())]
    )


def declare(name, columns, options, topic=None, connector="kafka"):
    place = f"'connector' = '{connector}', 'properties.bootstrap.servers' = '{BROKER}', 'topic' = '{topic or name}'"
    sql(f"CREATE TABLE {name} ({columns}) WITH ({place}, {options})")


def framed(schema, value):
    serializer = AvroSerializer(REGISTRY, json.dumps(schema), conf={"subject.name.strategy.type": "TOPIC"})
    return serializer(value, SerializationContext("any", MessageField.VALUE))


def send(topic, *values, key=None):
    for value in values:
        PRODUCER.produce(topic, value, key, partition=0)
    same(PRODUCER.flush(60), 0)


def received(topic, count):
    consumer = Consumer({"bootstrap.servers": BROKER, "group.id": "test"})
    consumer.assign([TopicPartition(topic, partition, 0) for partition in range(4)])
    messages = consumer.consume(count, 60)
    consumer.close()
    same(len(messages), count)
    return messages


def until(query, expected):
    give_up = time.monotonic() + 120
    while sql(query) != expected and time.monotonic() < give_up:
        same(sql("SELECT error FROM sys.jobs WHERE state = 'failed'"), [])
        time.sleep(0.05)
    same(sql(query), expected)


KINDS = record(
    b="boolean",
    i="int",
    l=["null", "long"],
    f="double",
    s=["string", "null"],
    y="bytes",
    d={"type": "bytes", "logicalType": "decimal", "precision": 10, "scale": 2},
    day={"type": "int", "logicalType": "date"},
    ts={"type": "long", "logicalType": "timestamp-millis"},
    e={"type": "enum", "name": "colour", "symbols": ["red", "green"]},
    a={"type": "array", "items": "int"},
    m={"type": "map", "values": "long"},
    r=record(x="int"),
)
COLUMNS = """b BOOLEAN, i INT, l BIGINT, f DOUBLE, s STRING, y BYTES, d DECIMAL(10, 2), `day` DATE, ts TIMESTAMP(3),
    e STRING, a ARRAY<INT>, m MAP<STRING, BIGINT>, r ROW<x INT>"""
ROW = (
    True,
    -7,
    None,
    0.1,
    "é🙂",
    b"\x00\xff",
    Decimal("-12.30"),
    date(1969, 12, 31),
    NOON,
    "green",
    [1, 2],
    {"k": 5},
    {"x": 3},
)
VALUE = dict(zip([field["name"] for field in KINDS["fields"]], ROW, strict=True))
READ = (*ROW[:8], NOON.replace(tzinfo=None), *ROW[9:])


def every_type_is_read_and_written():
    send("kinds", framed(KINDS, VALUE))
    declare("kinds", COLUMNS, registered())
    same(sql("SELECT * FROM kinds"), [READ])
    same(sql("SELECT r.x, s FROM kinds"), [(3, "é🙂")])
    declare("copied", COLUMNS, registered())
    sql("SET 'execution.runtime-mode' = 'batch'; INSERT INTO copied SELECT * FROM kinds; RESET ALL")
    deserializer = AvroDeserializer(REGISTRY, conf={"subject.name.strategy.type": "TOPIC"})
    same(deserializer(received("copied", 1)[0].value(), SerializationContext("any", MessageField.VALUE)), VALUE)


def files_are_read_and_written():
    for folder in ["given", "written"]:
        Path(folder).mkdir()
        sql(
            f"""CREATE TABLE {folder} ({COLUMNS})
            WITH ('connector' = 'filesystem', 'format' = 'avro', 'path' = '{Path(folder).resolve()}')"""
        )
    for codec in ["null", "deflate"]:
        with open(f"given/{codec}.avro", "wb") as file:
            fastavro.writer(file, KINDS, [VALUE] * 3000, codec)
    same(sql("SELECT * FROM given"), [READ] * 6000)
    sql("ALTER TABLE written SET ('avro.codec' = 'deflate'); INSERT INTO written SELECT * FROM given")
    files = [io.BytesIO(path.read_bytes()) for path in Path("written").glob("[!._]*")]
    same([value for file in files for value in fastavro.reader(file)], [VALUE] * 6000)
    Path("given/cut.avro").write_bytes(Path("given/null.avro").read_bytes()[:-40])
    refused("SELECT SUM(i) FROM given", "cut.avro")


def records_with_no_registry_have_the_tables_schema():
    schema, datum = record(n=["null", "int"], s=["null", "string"]), io.BytesIO()
    fastavro.schemaless_writer(datum, schema, {"n": 4, "s": "x"})
    send("bare", datum.getvalue())
    declare("bare", "n INT, s STRING", "'format' = 'avro'")
    sql("INSERT INTO bare VALUES (4, 'x')")
    same(sql("SELECT * FROM bare"), [(4, "x")] * 2)
    same([message.value() for message in received("bare", 2)], [datum.getvalue()] * 2)


def a_projection_stays_exact_as_the_schema_evolves():
    query = "SELECT site, COUNT(*), SUM(n), COUNT(note) FROM visits GROUP BY site ORDER BY site"
    first = record(site="string", n="int", dropped={"type": "array", "items": "string"})
    second = record(note={"type": ["null", "string"], "default": None}, n="long", site="string")
    send("visits", *(framed(first, {"site": f"s{n % 2}", "n": n, "dropped": ["x"]}) for n in range(10)))
    declare("visits", "site STRING, n BIGINT, note STRING", registered())
    sql(f"CREATE PROJECTION by_site AS {query.split(' ORDER')[0]}; ALTER PROJECTION by_site REFRESH")
    send(
        "visits",
        framed(second, {"site": "s0", "n": 2**40, "note": "x"}),
        framed(first, {"site": "s1", "n": 1, "dropped": []}),
    )
    for before in ["RESET ALL", REQUIRED, "ALTER PROJECTION by_site REFRESH"]:
        same(sql(f"{before}; {query}"), [("s0", 6, 20 + 2**40, 1), ("s1", 6, 26, 0)])
    sql("RESET ALL")
    send("visits", framed(record(site="string", n="string"), {"site": "s0", "n": "many"}))
    refused(query, "partition 0, offset 12", '"n"')


def a_bad_record_is_named():
    whole = framed(record(n="int", s="string"), {"n": 1, "s": "a text"})
    faults = {
        "cut": (whole[:-2], "cut short"),
        "unknown": (b"\0\0\0\3\xe7" + whole[5:], "id 999"),
        "unframed": (b"{}", "schema id"),
    }
    for topic, (fault, words) in faults.items():
        send(topic, whole, fault, whole)
        declare(f"bad_{topic}", "n INT, s STRING", registered(), topic)
        for columns in ["*", "SUM(n)"]:
            refused(f"SELECT {columns} FROM bad_{topic}", f"topic {topic}, partition 0, offset 1", words)


def the_registry_needs_its_login_and_its_certificate():
    hinted = "SELECT * FROM kinds /*+ OPTIONS('avro-confluent.{}' = '{}') */"
    refused(hinted.format("basic-auth.user-info", "reader:wrong"), "401")
    refused(hinted.format("ssl.truststore.location", Path(CERTIFICATES, "other", "authority.pem")), "certificate")
    assert "hush" not in str(sql("SHOW CREATE TABLE kinds") + sql("SELECT * FROM sys.queries"))


def debeziums_changes_keep_a_table():
    row = record(id="int", name="string")
    envelope = record(before=["null", row], after=["null", row["name"]], op="string")
    ann, anna, bob = ({"id": number, "name": name} for number, name in [(1, "ann"), (1, "anna"), (2, "bob")])
    changes = [(None, ann, "r"), (None, bob, "c"), (ann, anna, "u"), (bob, None, "d")]
    send("people_log", *(framed(envelope, {"before": old, "after": new, "op": op}) for old, new, op in changes), None)
    columns = "id INT PRIMARY KEY NOT ENFORCED, name STRING"
    declare("people_log", columns, registered("debezium-avro-confluent"))
    sql(f"CREATE TABLE people ({columns})")
    sql("INSERT INTO people SELECT * FROM people_log")
    until("SELECT * FROM people", [(1, "anna")])


def keys_and_metadata_are_written_and_read():
    columns = "k_id STRING, n INT, at TIMESTAMP_LTZ(3) METADATA FROM 'timestamp', headers MAP<STRING, BYTES> METADATA"
    options = """'key.format' = 'json', 'key.fields' = 'k_id', 'key.fields-prefix' = 'k_', 'value.format' = 'json',
        'value.fields-include' = 'EXCEPT_KEY'"""
    declare("keyed", columns, options)
    rows = ", ".join(f"('u{n}', {n}, TO_TIMESTAMP_LTZ(1500, 3), MAP['h', X'01'])" for n in range(20))
    sql(f"INSERT INTO keyed VALUES {rows}")
    # librdkafka's murmur2 partitioner is Java's default one.
    javas, expected = Producer({"bootstrap.servers": BROKER, "partitioner": "murmur2"}), {}
    messages = received("keyed", 20)
    for message in messages:
        javas.produce("peer", b"", message.key(), on_delivery=lambda _, it: expected.update({it.key(): it.partition()}))
        same(json.loads(message.key()), {"id": f"u{json.loads(message.value())['n']}"})
        same(
            (list(json.loads(message.value())), message.timestamp()[1], message.headers()),
            (["n"], 1500, [("h", b"\x01")]),
        )
    same(javas.flush(60), 0)
    same({message.key(): message.partition() for message in messages}, expected)
    send("keyed", b'{"n": 20}')
    same(sql("SELECT k_id, n FROM keyed WHERE n > 18 ORDER BY n"), [("u19", 19), (None, 20)])
    for partitioner, used in [("fixed", 1), ("round-robin", 4)]:
        declare(f"by_{used}", "line STRING", f"'format' = 'raw', 'sink.partitioner' = '{partitioner}'")
        sql(f"INSERT INTO by_{used} SELECT 'é' || n FROM generate_series(1, 8) AS t (n)")
        messages = received(f"by_{used}", 8)
        same(len({message.partition() for message in messages}), used)
        same(sorted(message.value().decode() for message in messages), [f"é{n}" for n in range(1, 9)])
    send("numbers", (258).to_bytes(4, "big"), None)
    declare("numbers", "n INT", "'format' = 'raw'")
    same(sql("SELECT * FROM numbers ORDER BY n"), [(258,), (None,)])


def upserts_are_read_as_changes():
    for key, value in [
        (b"a", b'{"n": 1}'),
        (b"b", b'{"n": 2}'),
        (b"a", b'{"n": 5}'),
        (b"b", None),
        (b"c", b'{"n": 7}'),
    ]:
        send("latest", value, key=key)
    options = "'key.format' = 'raw', 'value.format' = 'json', 'value.fields-include' = 'EXCEPT_KEY'"
    declare("latest", "k STRING PRIMARY KEY NOT ENFORCED, n INT", options, connector="upsert-kafka")
    sql("CREATE TABLE total (one INT PRIMARY KEY NOT ENFORCED, keys BIGINT, n BIGINT)")
    sql("INSERT INTO total SELECT 1, COUNT(*), SUM(n) FROM latest")
    until("SELECT keys, n FROM total", [(2, 12)])


run(
    every_type_is_read_and_written,
    files_are_read_and_written,
    records_with_no_registry_have_the_tables_schema,
    a_projection_stays_exact_as_the_schema_evolves,
    a_bad_record_is_named,
    the_registry_needs_its_login_and_its_certificate,
    debeziums_changes_keep_a_table,
    keys_and_metadata_are_written_and_read,
    upserts_are_read_as_changes,
)
