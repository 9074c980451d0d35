"""delta-rs, merging changes into a Delta table. It runs in this process, so it never pays for a start-up."""

import time
from importlib import metadata

import polars
from deltalake import DeltaTable, write_deltalake

from bench.job import OUTPUT

TABLE = OUTPUT / "delta-rs"


def version() -> str:
    return f"delta-rs {metadata.version('deltalake')}"


def load(rows: polars.DataFrame) -> None:
    write_deltalake(TABLE, rows)


def merge(rows: polars.DataFrame) -> float:
    """The wall seconds of one MERGE, with the table open and `rows` in memory."""
    table = DeltaTable(TABLE)
    began = time.monotonic()
    merger = table.merge(rows, "t.id = s.id", source_alias="s", target_alias="t")
    merger.when_matched_update_all().when_not_matched_insert_all().execute()
    return time.monotonic() - began
