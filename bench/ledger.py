"""One table of orders that is updated at random: its Debezium events, and the rows that they should leave."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import polars

from bench import inputs
from bench.common import literal
from bench.orders import COUNTRIES, SEED, START_MS, STATES
from bench.verify import Fingerprint, fingerprint

TABLE = "shop.orders"

_SOURCE = {"db": "shop", "table": "orders"}


@dataclass(frozen=True)
class Change:
    rows: polars.DataFrame
    events: bytes


def _write(directory: Path, rows: int) -> None:
    parquet = literal(directory / "rows.parquet")
    with duckdb.connect() as database:
        database.execute(
            f"""
            SET enable_progress_bar = false;
            COPY (
                SELECT id, (hash(-id) % 100000)::BIGINT AS customer_id, {literal(STATES[0])} AS state,
                    (100 + hash(id) % 99900)::BIGINT AS cents,
                    {COUNTRIES}[1 + (hash(id::STRING) % {len(COUNTRIES)})::BIGINT] AS country,
                    left(md5(id::STRING), 24) AS note
                FROM range(1, {rows + 1}) AS ids(id)
            ) TO {parquet};
            COPY (
                SELECT NULL AS before, image AS after, {_SOURCE} AS source, 'r' AS op, {START_MS} AS ts_ms
                FROM read_parquet({parquet}) AS image
            ) TO {literal(directory / "snapshot.jsonl")} (FORMAT json);
            """
        )


class Ledger:
    """The same size gives the same snapshot and the same sequence of changes."""

    def __init__(self, rows: int) -> None:
        directory = inputs.cached(f"ledger-{rows}", __file__, lambda partial: _write(partial, rows))
        self.snapshot = directory / "snapshot.jsonl"
        self.first_rows = polars.read_parquet(directory / "rows.parquet", glob=False).rechunk()
        self.fingerprint: Fingerprint = fingerprint(self.first_rows.lazy())
        self._updated: dict[int, dict[str, Any]] = {}
        self._rng = random.Random(SEED)

    def update(self, count: int) -> Change:
        """Updates `count` different rows."""
        rng, schema = self._rng, self.first_rows.schema
        picked = self.first_rows[rng.sample(range(self.first_rows.height), count)]
        old = [self._updated.get(row["id"], row) for row in picked.to_dicts()]
        # The price always moves, so that no engine can skip an update as a no-op.
        new: list[dict[str, Any]] = [
            row | {"state": rng.choice(STATES), "cents": row["cents"] + rng.randrange(1, 1000)} for row in old
        ]
        self._updated.update((row["id"], row) for row in new)

        before, after = polars.DataFrame(old, schema), polars.DataFrame(new, schema)
        self.fingerprint += fingerprint(after.lazy()) - fingerprint(before.lazy())
        events = polars.select(
            before=before.to_struct(),
            after=after.to_struct(),
            source=polars.lit(_SOURCE),
            op=polars.lit("u"),
            ts_ms=polars.lit(START_MS),
        )
        return Change(after, events.write_ndjson().encode())
