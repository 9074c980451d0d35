"""The `keys` workload: narrow Parquet rows under many scattered keys, and new values for some of them."""

from dataclasses import dataclass
from pathlib import Path

import duckdb
import polars

from bench import inputs
from bench.common import literal

TABLE = "store.items"

# An odd factor permutes the numbers below a power of two, so no key repeats.
_KEY = f"(n::HUGEINT * {0x9E3779B97F4A7C15} % {2**63})::BIGINT"


@dataclass(frozen=True)
class Workload:
    load: Path
    update: Path

    @property
    def loaded_rows(self) -> polars.LazyFrame:
        return polars.scan_parquet(self.load, glob=False)

    @property
    def updated_rows(self) -> polars.LazyFrame:
        update = polars.scan_parquet(self.update, glob=False)
        return polars.concat([self.loaded_rows.join(update, on="id", how="anti"), update])


def generate(keys: int, updates: int) -> Workload:
    """Made once and left in the page cache."""

    def write(directory: Path) -> None:
        with duckdb.connect() as database:
            database.execute(
                f"""
                SET enable_progress_bar = false;
                CREATE VIEW items AS SELECT {_KEY} AS id, n % 1000 AS amount FROM range({keys}) AS numbers(n);
                COPY items TO {literal(directory / "load.parquet")};
                COPY (SELECT id, amount + 1000 AS amount FROM items ORDER BY hash(id) LIMIT {updates})
                TO {literal(directory / "update.parquet")};
                """
            )

    directory = inputs.cached(f"keys-{keys}-{updates}", __file__, write)
    workload = Workload(directory / "load.parquet", directory / "update.parquet")
    inputs.warm([workload.load, workload.update])
    return workload
