"""Writes Parquet files with types that Delta lacks into one folder, and a Delta table into another."""

import sys
from datetime import datetime, time
from pathlib import Path

import deltalake
import pyarrow as pa
import pyarrow.parquet as pq

files, table = map(Path, sys.argv[1:])
files.mkdir(parents=True)
ten = 1_741_514_400 * 10**9
first = {
    "id": pa.array([1, 2], pa.int32()),
    "big": pa.array([2**64 - 1, 0], pa.uint64()),
    "kind": pa.array(["a", "a"]).dictionary_encode(),
    "at": pa.array([ten, ten + 1], pa.timestamp("ns")),
    "clock": pa.array([time(10), None]),
    "pair": pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2)),
}
pq.write_table(pa.table(first), files / "a.parquet")
second = {
    "ID": [5_000_000_000],
    "big": [1],
    "kind": pa.array(["b"], pa.large_string()),
    "at": [datetime(9999, 12, 31)],
    "tags": pa.array([{"k": 1}], pa.map_(pa.string(), pa.int64())),
}
pq.write_table(pa.table(second), files / "b.parquet", use_deprecated_int96_timestamps=True, store_schema=False)

deltalake.write_deltalake(table, pa.table({"id": [1, 2], "p": ["x", "a/b %"]}), partition_by=["p"])
deltalake.DeltaTable(table).delete("id = 1")

converted = table.with_name("converted")
converted.mkdir()
pq.write_table(pa.table({"id": [1, 2, 3], "f": [1.0, 1.0, float("nan")]}), converted / "a (1)+b.parquet")
deltalake.convert_to_deltalake(converted)
