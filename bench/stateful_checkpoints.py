"""The `stateful-checkpoints` case: whether a checkpoint of an aggregate costs more as its history grows."""

import os
from pathlib import Path

from bench import digest, duck_dialect, payments, report
from bench.common import BenchError, literal, progress
from bench.context import Context
from bench.job import OUTPUT, empty_output
from bench.measure import Usage, measure, median

_HISTORY, _GROWTH = 1_000_000, 10
_ADDED, _CHECKPOINTS = 10_000, 9
_SLOWDOWN_TARGET = 2

_TOTALS = "COUNT(*) AS payments, SUM(cents) AS total, MAX(cents) AS highest"


def _windowed(function: str, intervals: str) -> str:
    return (
        f"SELECT window_start, window_end, shop, {_TOTALS} "
        f"FROM TABLE({function}(TABLE payments, DESCRIPTOR(paid), {intervals})) GROUP BY window_start, window_end, shop"
    )


_QUERIES = {
    "GROUP BY": f"SELECT account, {_TOTALS} FROM payments GROUP BY account",
    "TUMBLE": _windowed("TUMBLE", "INTERVAL '10' SECOND"),
    "HOP": _windowed("HOP", "INTERVAL '5' SECOND, INTERVAL '20' SECOND"),
}


def _script(source: Path, query: str) -> str:
    return (
        f"CREATE TABLE IF NOT EXISTS payments ({payments.COLUMNS}, WATERMARK FOR paid AS paid - INTERVAL '2' SECOND) "
        f"WITH ('connector' = 'filesystem', 'path' = {literal(source)}, 'format' = 'json');\n"
        f"CREATE TABLE IF NOT EXISTS t AS {query};\n"
    )


class _Pipeline:
    """One query on one history, in a warehouse of its own."""

    def __init__(self, binary: Path, rows: int, query: str) -> None:
        self._binary = binary
        self._query = query
        self._source, self._warehouse = OUTPUT / f"source-{rows}", OUTPUT / f"warehouse-{rows}"
        self._script = OUTPUT / f"{rows}.sql"
        self._source.mkdir()
        self._script.write_text(_script(self._source, query))

    def take(self, file: Path) -> Usage:
        (self._source / file.name).hardlink_to(file)
        # Or the commit would wait for the disk to take what was written before.
        os.sync()
        return measure([str(self._binary), "run", "--once", "--warehouse", str(self._warehouse), str(self._script)])

    def verify(self) -> int:
        """Gives the table's number of rows."""
        with digest.connect() as connection:
            connection.execute(f"CREATE TABLE payments ({payments.COLUMNS})")
            connection.execute(f"COPY payments FROM {literal(self._source / '*.jsonl')} (FORMAT json)")
            expected = digest.of_relation(connection.sql(duck_dialect.translate(self._query)))
        table = self._warehouse / "default" / "t"
        if (found := digest.of_delta(table)) != expected:
            raise BenchError(f"wrong output in {table}: DuckDB has {expected}, and the table {found}")
        return found.rows


def _compare(context: Context, name: str) -> tuple[list[list[str]], str]:
    """The rows of the report for one query, and its verdict."""
    sizes = [context.scaled(_HISTORY) * factor for factor in (1, _GROWTH)]
    files = {rows: payments.generate(rows, _CHECKPOINTS, context.scaled(_ADDED)) for rows in sizes}
    with empty_output():
        pipelines = {rows: _Pipeline(context.binary, rows, _QUERIES[name]) for rows in sizes}
        loads = {rows: pipelines[rows].take(files[rows].history) for rows in sizes}
        runs: dict[int, list[Usage]] = {rows: [] for rows in sizes}
        # They take turns, so that a slow spell of the machine falls on both.
        for number in range(_CHECKPOINTS):
            for rows in sizes:
                runs[rows].append(pipelines[rows].take(files[rows].additions[number]))
                progress(f"Freshet, {name}, after {rows:,} rows: {runs[rows][-1]}")
        groups = {rows: pipelines[rows].verify() for rows in sizes}

    medians = {rows: median(runs[rows]) for rows in sizes}
    cells = [
        [
            name,
            f"{rows:,}",
            f"{groups[rows]:,}",
            report.number(loads[rows].wall_seconds),
            report.milliseconds(medians[rows].wall_seconds),
            report.milliseconds(max(usage.wall_seconds for usage in runs[rows])),
            report.milliseconds(medians[rows].cpu_seconds),
            report.whole(medians[rows].peak_mib),
        ]
        for rows in sizes
    ]
    small, large = (medians[rows].wall_seconds for rows in sizes)
    return cells, report.under(_SLOWDOWN_TARGET, f"{name}, with {_GROWTH} times the history", large, small)


def run(context: Context) -> str:
    cells, verdicts = zip(*(_compare(context, name) for name in _QUERIES), strict=True)
    table = report.table(
        ["Query", "History", "Groups", "Load s", "Checkpoint ms", "Slowest ms", "CPU ms", "Peak RSS MiB"],
        (row for rows in cells for row in rows),
    )
    return (
        f"Freshet alone. A checkpoint is a one-shot process that finds {context.scaled(_ADDED):,} new JSON rows, timed "
        f"from start to exit. The figures are medians of {_CHECKPOINTS}, after which the table equals DuckDB's result."
        f"\n\n{table}\n\n" + "\n".join(verdicts)
    )
