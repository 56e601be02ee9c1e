"""A connection over the Postgres protocol, with as little as possible between the clock and libpq."""

import time
from collections.abc import Callable, Sequence

from psycopg import pq
from psycopg.pq.abc import PGresult

from measuring import Contestant, Rows, Timed


class Wire:
    def __init__(self, port: int) -> None:
        self.connection = pq.PGconn.connect(f"host=127.0.0.1 port={port} user=bench dbname=postgres".encode())
        if self.connection.status != pq.ConnStatus.OK:
            raise ConnectionError(self.connection.get_error_message())

    def run(self, sql: str) -> Timed:
        text = sql.encode()
        return timed(lambda: self.connection.exec_(text))

    def asking(self, statements: Sequence[str]) -> Contestant:
        return lambda turn: [self.run(sql) for sql in statements[turn]]

    def prepare(self, name: str, sql: str) -> Callable[[Sequence[object]], Timed]:
        """Gives the function that runs it with some values."""
        named = name.encode()
        rows_of(self.connection.prepare(named, sql.encode()))

        def run(values: Sequence[object]) -> Timed:
            texts = [str(value).encode() for value in values]
            return timed(lambda: self.connection.exec_prepared(named, texts))

        return run

    def asking_prepared(self, sql: str, values: Sequence[Sequence[object]]) -> Contestant:
        run = self.prepare("asked", sql)
        return lambda turn: [run(it) for it in values[turn]]

    def copy(self, table: str, lines: bytes) -> Timed:
        def send() -> PGresult:
            rows_of(self.connection.exec_(f"COPY {table} FROM STDIN WITH (FORMAT csv)".encode()))
            self.connection.put_copy_data(lines)
            self.connection.put_copy_end()
            return list(iter(self.connection.get_result, None))[-1]

        return timed(send)


def timed(request: Callable[[], PGresult]) -> Timed:
    start = time.perf_counter()
    result = request()
    return Timed((time.perf_counter() - start) * 1000, rows_of(result))


def rows_of(result: PGresult) -> Rows:
    if result.status == pq.ExecStatus.FATAL_ERROR:
        raise RuntimeError(result.get_error_message())
    columns = range(result.nfields)
    return [tuple((result.get_value(row, it) or b"").decode() for it in columns) for row in range(result.ntuples)]
