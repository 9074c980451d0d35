"""The `orders` workload: Debezium events of a sharded table. The same sizes give the same bytes.

Each shard has a snapshot, then 70% updates, 20% inserts and 10% deletes on random keys. The first shard gains the
column `coupon` half-way through its changes.
"""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import polars

from bench import inputs

SHARDS = 4
SEED = 1
STATES = ["new", "paid", "packed", "shipped", "returned"]
COUNTRIES = ["AR", "AU", "CA", "EG", "ES", "GB", "ID", "KR", "PL", "US"]
START_MS = 1_767_225_600_000

_IMAGE = "ROW(id BIGINT, customer_id BIGINT, state STRING, cents BIGINT, country STRING, note STRING, coupon STRING)"
# The peers are told the types.
COLUMNS = {
    "before": _IMAGE,
    "after": _IMAGE,
    "source": 'ROW(db STRING, "table" STRING)',
    "op": "STRING",
    "ts_ms": "BIGINT",
}

_Row = dict[str, int | str]
_Event = tuple[str, _Row | None, _Row | None]


@dataclass(frozen=True)
class Workload:
    directory: Path
    events: int

    @property
    def catalog(self) -> Path:
        return self.directory / "catalog"

    @property
    def files(self) -> list[Path]:
        return sorted(self.catalog.glob("*/*/*.jsonl"))

    @property
    def final_rows(self) -> polars.LazyFrame:
        """What the merged table must hold."""
        return polars.scan_parquet(sorted(self.directory.glob("final-*.parquet")), glob=False)


def _new_order(key: int, rng: random.Random) -> _Row:
    return {
        "id": key,
        "customer_id": rng.randrange(100_000),
        "state": STATES[0],
        "cents": rng.randrange(100, 100_000),
        "country": rng.choice(COUNTRIES),
        "note": rng.randbytes(12).hex(),
    }


def _changes(live: list[_Row], count: int, coupons_from: int, rng: random.Random) -> Iterator[_Event]:
    """Applies each change to `live` as it yields it."""
    last_key = len(live)
    for number, op in enumerate(rng.choices("ucd", [7, 2, 1], k=count)):
        extra: _Row = {"coupon": f"C{rng.randrange(100)}"} if number >= coupons_from else {}
        if op == "c" or not live:
            last_key += 1
            live.append(_new_order(last_key, rng) | extra)
            yield "c", None, live[-1]
            continue
        # Taking from the end is cheap, and the order of `live` means nothing.
        index = rng.randrange(len(live))
        live[index], live[-1] = live[-1], live[index]
        before = live.pop()
        if op == "d":
            yield op, before, None
        else:
            live.append({**before, "state": rng.choice(STATES), "cents": rng.randrange(100, 100_000), **extra})
            yield op, before, live[-1]


def _write_shard(directory: Path, shard: int, rows: int, changes: int) -> None:
    rng = random.Random(f"{SEED}/{shard}")
    database, table = f"shop_{shard}", f"orders_{shard}"
    live = [_new_order(key, rng) for key in range(1, rows + 1)]
    events: list[_Event] = [("r", None, row) for row in live]
    events += _changes(live, changes, changes // 2 if shard == 0 else changes, rng)

    folder = directory / "catalog" / database / table
    folder.mkdir(parents=True)
    encode = json.JSONEncoder(separators=(",", ":")).encode
    source = {"db": database, "table": table}
    with (folder / "changes.jsonl").open("w", encoding="utf-8") as out:
        for at, (op, before, after) in enumerate(events, START_MS):
            out.write(encode({"before": before, "after": after, "source": source, "op": op, "ts_ms": at}) + "\n")

    numbers = dict.fromkeys(["id", "customer_id", "cents"], polars.Int64())
    texts = dict.fromkeys(["state", "country", "note", "coupon"], polars.String())
    final = polars.DataFrame(live, schema={**numbers, **texts})
    final = final.with_columns(_db_name=polars.lit(database), _table_name=polars.lit(table))
    final.write_parquet(directory / f"final-{shard}.parquet")


def generate(rows: int, changes: int) -> Workload:
    """Made once and left in the page cache."""

    def write(directory: Path) -> None:
        for shard in range(SHARDS):
            _write_shard(directory, shard, len(range(shard, rows, SHARDS)), len(range(shard, changes, SHARDS)))

    workload = Workload(inputs.cached(f"orders-{rows}-{changes}", __file__, write), rows + changes)
    inputs.warm(workload.files)
    return workload
