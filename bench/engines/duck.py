"""DuckDB, copying JSON files to Snappy Parquet in a process of its own."""

import sys
from importlib import metadata
from pathlib import Path

from bench import clicks, orders
from bench.common import CORES, literal
from bench.job import OUTPUT, Job, expect
from bench.verify import Counts, count_parquet, count_parquet_rows

_PROGRAM = "import sys, duckdb; duckdb.connect().execute(sys.argv[1])"
_SETTINGS = (
    f"SET threads = {CORES}; SET preserve_insertion_order = false; SET enable_progress_bar = false; "
    "SET autoinstall_known_extensions = false;"
)


def version() -> str:
    return f"DuckDB {metadata.version('duckdb')}"


def _command(sql: str) -> list[str]:
    return [sys.executable, "-I", "-c", _PROGRAM, f"{_SETTINGS} {sql}"]


def start_up() -> Job:
    """The interpreter, the import and an open database."""
    return Job("DuckDB, start-up", _command("SELECT 1"), lambda: None)


def convert(files: list[Path], types: dict[str, str], sink: Path) -> list[str]:
    paths = ", ".join(literal(path) for path in files)
    columns = ", ".join(f"{literal(name)}: {literal(kind)}" for name, kind in types.items())
    # Declared columns spare it the sampling, and a file per thread spares it a shared writer.
    return _command(
        f"COPY (SELECT * FROM read_json([{paths}], format = 'newline_delimited', columns = {{{columns}}})) "
        f"TO {literal(sink)} (FORMAT parquet, COMPRESSION snappy, PER_THREAD_OUTPUT)"
    )


def from_files(catalog: Path, counts: Counts) -> Job:
    sink = OUTPUT / "clicks"
    command = convert(clicks.files(catalog), clicks.COLUMNS, sink)
    return Job(f"DuckDB, files, {counts.rows:,} rows", command, expect(counts, count_parquet, sink))


def from_orders(workload: orders.Workload) -> Job:
    """Stores the events as they are, and applies none of them."""
    sink = OUTPUT / "orders"
    command = convert(workload.files, orders.COLUMNS, sink)
    return Job(f"DuckDB, {workload.events:,} events", command, expect(workload.events, count_parquet_rows, sink))
