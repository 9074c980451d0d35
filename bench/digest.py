"""What stands for a result, whatever its order and whichever engine made it.

A row's text is its values between bars, with times as microseconds. Its hash is the first 64 bits of that text's MD5.
java/DigestSink.java does the same inside Flink.
"""

from dataclasses import dataclass
from pathlib import Path

import duckdb
import pyarrow  # type: ignore[import-untyped]
from deltalake import DeltaTable, QueryBuilder
from deltalake.exceptions import DeltaError

from bench.common import CORES, WORK, BenchError

_MODULUS = 2**64


@dataclass(frozen=True)
class Digest:
    rows: int
    hash_sum: int

    def __str__(self) -> str:
        return f"{self.rows:,} rows, {self.hash_sum:016x}"


def connect() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(
        config={
            "threads": CORES,
            "memory_limit": "4GiB",
            "temp_directory": str(WORK / "duckdb-spill"),
            "preserve_insertion_order": False,
            "autoinstall_known_extensions": False,
        }
    )


def of_relation(rows: duckdb.DuckDBPyRelation) -> Digest:
    values = [
        f'epoch_us("{name}")' if str(kind).startswith("TIMESTAMP") else f'"{name}"'
        for name, kind in zip(rows.columns, rows.types, strict=True)
    ]
    texts = ", ".join(f"coalesce({value}::VARCHAR, '<null>')" for value in values)
    row_hash = f"('0x' || md5(concat_ws('|', {texts}))[:16])::UBIGINT"
    [(count, hash_sum)] = rows.aggregate(f"count(*), coalesce(sum({row_hash}), 0)").fetchall()
    return Digest(count, hash_sum % _MODULUS)


def of_delta(directory: Path) -> Digest:
    """Through QueryBuilder, because it applies deletion vectors."""
    try:
        batches = QueryBuilder().register("t", DeltaTable(directory)).execute("SELECT * FROM t")
        with connect() as connection:
            return of_relation(connection.from_arrow(pyarrow.RecordBatchReader.from_stream(batches)))
    except DeltaError as error:
        raise BenchError(f"cannot read the Delta table {directory}: {error}") from error


def of_parts(directory: Path) -> Digest:
    """Adds up what the writers of a DigestSink left."""
    parts = [[int(number) for number in path.read_text().split()] for path in directory.glob("*.digest")]
    if not parts:
        raise BenchError(f"{directory} holds no digest")
    return Digest(sum(rows for rows, _ in parts), sum(hash_sum for _, hash_sum in parts) % _MODULUS)
