"""Clients that keep querying a daemon, each in a thread of its own."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import psycopg

from bench.common import BenchError
from bench.engines.daemon import Daemon

PAUSE_SECONDS = 1


def _connect(server: Daemon) -> psycopg.Connection[tuple[object, ...]]:
    return psycopg.connect(host="127.0.0.1", port=server.sql_port, user="bench", dbname="default", autocommit=True)


def _ask(connection: psycopg.Connection[tuple[object, ...]], query: str) -> object:
    return connection.execute(query.encode()).fetchall()


def _ask_anew(server: Daemon, query: str) -> object:
    with _connect(server) as connection:
        return _ask(connection, query)


class Clients:
    """One keeps its Postgres connection, one connects for each query, and one uses HTTP."""

    def __init__(self, server: Daemon, queries: Callable[[], list[str]]) -> None:
        self._server = server
        self._queries = queries
        self._stop = threading.Event()
        # When each query ended, and how long it took.
        self.timings: list[tuple[float, float]] = []

    def _keep_asking(self, ask: Callable[[str], object], turn: int) -> None:
        while not self._stop.wait(PAUSE_SECONDS):
            queries = self._queries()
            query, began = queries[turn % len(queries)], time.monotonic()
            if not ask(query):
                raise BenchError(f"no row from {query}")
            ended = time.monotonic()
            self.timings.append((ended, ended - began))
            turn += 1

    @contextmanager
    def running(self) -> Iterator[Callable[[], None]]:
        """Gives a check that raises the error of a client that has failed."""

        def check() -> None:
            for client in clients:
                if client.done():
                    client.result()

        try:
            with _connect(self._server) as connection, ThreadPoolExecutor() as threads:
                ways: list[Callable[[str], object]] = [
                    partial(_ask, connection),
                    partial(_ask_anew, self._server),
                    self._server.sql,
                ]
                clients = [threads.submit(self._keep_asking, ask, turn) for turn, ask in enumerate(ways)]
                try:
                    yield check
                finally:
                    self._stop.set()
            check()
        except psycopg.Error as error:
            raise BenchError(f"a Postgres client failed: {error}") from error
