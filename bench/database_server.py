"""MySQL or Postgres, with tables of orders in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
import pymysql

from bench import services

_COLUMNS = (
    "id BIGINT PRIMARY KEY, customer INT, total DECIMAL(12, 2), ratio DOUBLE PRECISION, state VARCHAR(16), "
    "note VARCHAR(64), day DATE, placed {moment}"
)
_ROW = (
    "n, n * 7919 % 100000, n * 31 % 1000000 / 100.0, n / 7e0, CONCAT('state_', n % 5), MD5(CONCAT(n, '')), "
    "DATE '2025-01-01' + {days}, TIMESTAMP '2025-01-01 00:00:00' + {seconds}"
)


class Server:
    """All tables are in `shop`, which is a schema in Postgres."""

    def __init__(self, kind: str, variables: dict[str, str]) -> None:
        self.kind = kind
        self.port = int(variables[f"FRESHET_TEST_{kind.upper()}_PORT"])
        self.password = variables[f"FRESHET_TEST_{kind.upper()}_PASSWORD"]
        self._connection: Any
        if kind == "mysql":
            self._connection = pymysql.connect(
                host="127.0.0.1", port=self.port, user="freshet", password=self.password, autocommit=True
            )
            self.run("SET cte_max_recursion_depth = 1000000")
        else:
            self._connection = psycopg.connect(
                f"postgres://freshet:{self.password}@127.0.0.1:{self.port}/postgres", autocommit=True
            )
            # Debezium reads only the usual style.
            self.run("ALTER DATABASE postgres SET datestyle = ISO")
        self.run("CREATE SCHEMA shop")

    def run(self, sql: str) -> list[tuple[Any, ...]]:
        with self._connection.cursor() as cursor:
            cursor.execute(sql)
            return list(cursor.fetchall()) if cursor.description else []

    def catalog(self) -> str:
        """Neither engine pays for TLS."""
        return (
            f"CREATE CATALOG IF NOT EXISTS src WITH (type = {self.kind}, hostname = '127.0.0.1', port = {self.port}, "
            f"username = freshet, password = '{self.password}', 'ssl.mode' = disable);"
        )

    def create(self, table: str) -> None:
        columns = _COLUMNS.format(moment="DATETIME(6)" if self.kind == "mysql" else "TIMESTAMP")
        self.run(f"CREATE TABLE shop.{table} ({columns})")

    def insert(self, table: str, ids: range, per_transaction: int = 100_000) -> None:
        for first in ids[::per_transaction]:
            last = min(first + per_transaction, ids.stop) - 1
            if self.kind == "mysql":
                row = _ROW.format(days="INTERVAL n % 365 DAY", seconds="INTERVAL n SECOND")
                numbers = f"WITH RECURSIVE s (n) AS (SELECT {first} UNION ALL SELECT n + 1 FROM s WHERE n < {last})"
                self.run(f"INSERT INTO shop.{table} {numbers} SELECT {row} FROM s")
            else:
                row = _ROW.format(days="(n % 365)::int", seconds="n * INTERVAL '1 second'")
                self.run(f"INSERT INTO shop.{table} SELECT {row} FROM generate_series({first}::bigint, {last}) n")


@contextmanager
def started(kind: str) -> Iterator[Server]:
    with services.running(kind) as variables:
        yield Server(kind, variables)
