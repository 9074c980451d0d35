"""Reads an engine's output back, with readers that are independent of Freshet."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import polars
from deltalake import DeltaTable, QueryBuilder
from deltalake.exceptions import DeltaError

from bench.clicks import COLUMNS
from bench.common import BenchError


@dataclass(frozen=True)
class Counts:
    rows: int
    distinct_ids: int


def _require_columns(where: Path | str, found: Iterable[str], wanted: Iterable[str] = COLUMNS) -> None:
    if missing := set(wanted) - set(found):
        raise BenchError(f"{where} lacks the columns {', '.join(sorted(missing))}")


def count_delta(directory: Path | str, storage_options: dict[str, str] | None = None) -> Counts:
    try:
        table = DeltaTable(directory, storage_options=storage_options)
        _require_columns(directory, (field.name for field in table.schema().fields))
        query = QueryBuilder().register("t", table).execute("SELECT count(*), count(DISTINCT event_id) FROM t")
        return Counts(*polars.DataFrame(query.read_all()).row(0))
    except DeltaError as error:
        raise BenchError(f"cannot read the Delta table {directory}: {error}") from error


def require_each_click_once(directory: Path | str, rows: int, storage_options: dict[str, str] | None = None) -> None:
    if (found := count_delta(directory, storage_options)) != Counts(rows, rows):
        raise BenchError(f"wrong output in {directory}: expected {rows:,} distinct rows, found {found}")


def total_clicks(directory: Path, version: int | None = None) -> int:
    """The sum of an aggregate's column `clicks`, which is 0 until the table exists."""
    if not any(directory.glob("_delta_log/*.json")):
        return 0
    try:
        query = QueryBuilder().register("t", DeltaTable(directory, version=version))
        return int(polars.DataFrame(query.execute("SELECT sum(clicks) FROM t").read_all()).item() or 0)
    except DeltaError as error:
        raise BenchError(f"cannot read the Delta table {directory}: {error}") from error


def _scan_parquet(directory: Path) -> polars.LazyFrame:
    # Flink hides a file until a checkpoint commits it.
    committed = [path for path in directory.glob("*") if not path.name.startswith((".", "_"))]
    if not committed:
        raise BenchError(f"{directory} holds no committed file")
    return polars.scan_parquet(committed, glob=False)


def count_parquet_rows(directory: Path) -> int:
    return int(_scan_parquet(directory).select(polars.len()).collect().item())


def count_parquet(directory: Path) -> Counts:
    frame = _scan_parquet(directory)
    _require_columns(directory, frame.collect_schema().names())
    return Counts(*frame.select(polars.len(), polars.col("event_id").drop_nulls().n_unique()).collect().row(0))


@dataclass(frozen=True)
class Fingerprint:
    """Stands for every value of a set of rows, in any order. Those of two sets add up to that of both."""

    columns: tuple[str, ...]
    rows: int
    hash_sum: int

    def __add__(self, other: "Fingerprint") -> "Fingerprint":
        return replace(self, rows=self.rows + other.rows, hash_sum=self.hash_sum + other.hash_sum)

    def __sub__(self, other: "Fingerprint") -> "Fingerprint":
        return replace(self, rows=self.rows - other.rows, hash_sum=self.hash_sum - other.hash_sum)


def fingerprint(rows: polars.LazyFrame) -> Fingerprint:
    columns = tuple(rows.collect_schema().names())
    # Half of each hash leaves the sum room.
    totals = rows.select(polars.len(), (polars.struct(columns).hash() // 2**32).sum())
    return Fingerprint(columns, *totals.collect(engine="streaming").row(0))


def require_batches(where: Path | str, batches: Iterable[Any], expected: Fingerprint) -> None:
    """Checks the rows of Arrow batches, which may have further columns."""
    found = Fingerprint(expected.columns, 0, 0)
    for batch in batches:
        rows = polars.DataFrame(batch)
        _require_columns(where, rows.columns, expected.columns)
        found += fingerprint(rows.lazy().select(expected.columns))
    if found.rows != expected.rows:
        raise BenchError(f"wrong output in {where}: expected {expected.rows:,} rows, found {found.rows:,}")
    if found != expected:
        raise BenchError(f"wrong output in {where}: the right number of rows, but other values or types")


def require_rows(
    directory: Path | str,
    expected: Fingerprint,
    version: int | None = None,
    storage_options: dict[str, str] | None = None,
) -> None:
    """Checks a Delta table's rows, through QueryBuilder because it applies deletion vectors."""
    try:
        table = DeltaTable(directory, version=version, storage_options=storage_options)
        _require_columns(directory, (field.name for field in table.schema().fields), expected.columns)
        query = QueryBuilder().register("t", table).execute(f"SELECT {', '.join(expected.columns)} FROM t")
        require_batches(directory, query, expected)
    except DeltaError as error:
        raise BenchError(f"cannot read the Delta table {directory}: {error}") from error
