"""Reads an engine's output back, with a reader that is none of the engines measured."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import polars
from deltalake import DeltaTable, QueryBuilder
from deltalake.exceptions import DeltaError

from bench.clicks import COLUMNS
from bench.common import BenchError


@dataclass(frozen=True)
class Counts:
    rows: int
    distinct_ids: int


def _require_columns(where: Path, found: Iterable[str]) -> None:
    if missing := COLUMNS.keys() - set(found):
        raise BenchError(f"{where} lacks the columns {', '.join(sorted(missing))}")


def count_delta(directory: Path) -> Counts:
    try:
        table = DeltaTable(directory)
        _require_columns(directory, (field.name for field in table.schema().fields))
        query = QueryBuilder().register("t", table).execute("SELECT count(*), count(DISTINCT event_id) FROM t")
        return Counts(*polars.DataFrame(query.read_all()).row(0))
    except DeltaError as error:
        raise BenchError(f"cannot read the Delta table {directory}: {error}") from error


def count_parquet(directory: Path) -> Counts:
    # Flink hides a file until a checkpoint commits it.
    committed = [path for path in directory.glob("*") if not path.name.startswith((".", "_"))]
    if not committed:
        raise BenchError(f"{directory} holds no committed file")
    frame = polars.scan_parquet(committed, glob=False)
    _require_columns(directory, frame.collect_schema().names())
    return Counts(*frame.select(polars.len(), polars.col("event_id").drop_nulls().n_unique()).collect().row(0))
