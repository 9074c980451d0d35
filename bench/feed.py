"""Produces `clicks` at a steady rate, in the order of their ids, and notes when each was sent."""

import itertools
import time
from collections.abc import Iterator
from pathlib import Path

import polars

from bench import clicks, kafka

# They give the table its columns before the clock starts.
FIRST_ROWS = 1_000


def lines(catalog: Path) -> Iterator[bytes]:
    for path in clicks.files(catalog):
        with path.open("rb") as file:
            yield from file


class Feed:
    """A row's partition is its id modulo their number."""

    def __init__(self, broker: kafka.Broker, name: str, rate: int, seconds: float) -> None:
        self.topic = name
        self.rows = FIRST_ROWS + round(rate * seconds)
        self.catalog = clicks.generate(self.rows)
        self.sent = 0
        # The furthest that a row was sent behind its schedule, in seconds.
        self.worst_delay = 0.0
        self._rate = rate
        self._began: float | None = None
        self._batches: list[tuple[int, float]] = []
        self._lines = lines(self.catalog)
        broker.create([name], clicks.PARTS)
        self._writer = broker.writer()
        self._send(FIRST_ROWS, time.monotonic())
        self._writer.flush()

    def _send(self, until: int, now: float) -> None:
        self._batches.append((self.sent, now))
        for number, line in enumerate(itertools.islice(self._lines, until - self.sent), self.sent):
            self._writer.send(self.topic, number % clicks.PARTS, line[:-1])
        self.sent = until

    def send_due(self) -> bool:
        """Sends the rows whose time has come, counted from the first call. False once all are with the broker."""
        now = time.monotonic()
        if self._began is None:
            self._began = now
        elapsed = now - self._began
        if (due := min(self.rows, FIRST_ROWS + int(elapsed * self._rate))) > self.sent:
            self.worst_delay = max(self.worst_delay, elapsed - (self.sent + 1 - FIRST_ROWS) / self._rate)
            self._send(due, now)
        if self.sent == self.rows:
            self._writer.flush()
        return self.sent < self.rows

    def send_times(self) -> polars.DataFrame:
        """Each `event_id`, and the moment `sent` just before its batch was handed to the client."""
        batches = polars.DataFrame(self._batches, schema=["event_id", "sent"], orient="row")
        ids = polars.select(event_id=polars.int_range(self.sent))
        return ids.join_asof(batches, on="event_id")
