"""Has Flink write the rows in exchange/ in each format, and read the files that Hopgate is tested to write for them.

A file there holds the name of its partition's directory, and then its records.
"""

import sys
import tempfile
from pathlib import Path

from peer import Peer, Result, start_peer

EXCHANGE = Path(__file__).with_name("exchange")
COLUMNS, ROWS = ((EXCHANGE / f"{name}.sql").read_text(encoding="utf-8").strip() for name in ("columns", "rows"))


def declare(peer: Peer, table: Path, options: str) -> None:
    place = f"'connector' = 'filesystem', 'path' = '{table}', 'format' = {options}"
    peer.execute(f"CREATE TABLE {table.name} {COLUMNS} PARTITIONED BY (homeTown) WITH ({place})")


def reads_the_same(peer: Peer, name: str, options: str, scratch: Path) -> bool:
    flinks, ours = scratch / f"flink_{name}", scratch / f"hopgate_{name}"
    declare(peer, flinks, options)
    list(peer.ask(f"INSERT INTO {flinks.name} {ROWS}"))
    (written,) = flinks.glob("*/part-*")
    (EXCHANGE / f"{name}.flink").write_bytes(f"{written.parent.name}\n".encode() + written.read_bytes())

    directory, records = (EXCHANGE / f"{name}.hopgate").read_bytes().split(b"\n", 1)
    (ours / directory.decode()).mkdir(parents=True)
    (ours / directory.decode() / "part").write_bytes(records)
    declare(peer, ours, options)
    expected, found = (peer.query(f"SELECT * FROM {table.name} ORDER BY userId") for table in (flinks, ours))
    is_same = isinstance(found, Result) and len(found.rows) > 0 and found == expected
    print(f"{name}: the same" if is_same else f"{name}:\n  its own {expected}\n  ours    {found}")
    return is_same


def main() -> None:
    formats = [line.split(" ", 1) for line in (EXCHANGE / "formats.txt").read_text(encoding="utf-8").splitlines()]
    with start_peer() as peer, tempfile.TemporaryDirectory() as scratch:
        outcomes = [reads_the_same(peer, name, options, Path(scratch)) for name, options in formats]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
