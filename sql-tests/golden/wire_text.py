"""Turns Java's text for a value into Postgres's, as gateway/src/values/encode.rs writes it."""

import re
import struct
from decimal import Decimal

# What Flink.java gives for a value.
Value = str | list["Value"] | None

CLOCK = re.compile(r"(\d\d:\d\d)(:\d\d)?(\.\d+)?(Z|[+-].*)?")


class UnprintableError(Exception):
    """The case must read its value in another way, such as by a subscript or a cast to text."""


def cell(value: Value, flink_type: str) -> str:
    """A value as the runner of sqllogictest files shows it."""
    if value is None:
        return "NULL"
    text = wire_text(value, flink_type)
    if text != " ".join(re.findall(r"[^ \t\n\f\r]+", text)):
        raise UnprintableError(f"the runner would not see the white space in {text!r}")
    if re.search("[\0\ud800-\udfff]", text):
        raise UnprintableError(f"{text!r} is no text in Postgres")
    return text or "(empty)"


def wire_text(value: str | list[Value], flink_type: str) -> str:
    flink_type = flink_type.removesuffix(" NOT NULL")
    name = re.split(r"[(<]", flink_type)[0]
    if isinstance(value, list):
        item_type = flink_type.removeprefix("ARRAY<").removesuffix(">")
        if name != "ARRAY" or item_type.startswith("ARRAY"):
            raise UnprintableError(f"the wire has no type like {flink_type}")
        return "{" + ",".join("NULL" if it is None else quoted(wire_text(it, item_type)) for it in value) + "}"
    match name:
        case "CHAR" | "VARCHAR" | "STRING" | "TINYINT" | "SMALLINT" | "INT" | "BIGINT" | "DATE":
            return value
        case "BOOLEAN":
            return value[0]
        case "BINARY" | "VARBINARY" | "BYTES":
            return "\\x" + value
        case "DECIMAL":
            scale = int(flink_type.removesuffix(")").split(",")[1])
            return f"{Decimal(value):.{scale}f}"
        case "FLOAT":
            return float_text(shortest_single(float(value)), exponent_from=6)
        case "DOUBLE":
            return float_text(repr(float(value)), exponent_from=15)
        case "TIME":
            return clock_text(value)
        case "TIMESTAMP" | "TIMESTAMP_LTZ":
            date, clock = value.split("T")
            return f"{date} {clock_text(clock)}"
    raise UnprintableError(f"the wire has no type like {flink_type}")


def quoted(item: str) -> str:
    if item and item.lower() != "null" and not re.search(r'[\s{},"\\]', item, re.ASCII):
        return item
    return '"' + item.replace("\\", "\\\\").replace('"', '\\"') + '"'


def shortest_single(value: float) -> str:
    """The fewest digits that read back as the same 32-bit float. Java before 19 sometimes prints more."""
    for digits in range(8):
        text = f"{value:.{digits}e}"
        if struct.pack("f", float(text)) == struct.pack("f", value):
            return text
    return f"{value:.8e}"


def float_text(shortest: str, exponent_from: int) -> str:
    number = Decimal(shortest).normalize()
    if not number.is_finite() or -4 <= number.adjusted() < exponent_from:
        return f"{number:f}"
    return f"{number.scaleb(-number.adjusted()):f}e{number.adjusted():+03}"


def clock_text(java_text: str) -> str:
    parts = CLOCK.fullmatch(java_text)
    assert parts is not None, java_text
    minutes, seconds, fraction, offset = parts.groups("")
    fraction = fraction.rstrip("0").rstrip(".")
    if len(fraction) > len(".123456"):
        raise UnprintableError(f"the wire cuts {java_text} to microseconds")
    return minutes + (seconds or ":00") + fraction + offset.replace("Z", "+00").removesuffix(":00")
