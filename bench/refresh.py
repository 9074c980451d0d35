"""The `refresh` cases: what a dynamic table pays for a small change to TPC-H."""

import json
import math
import os
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import polars
from deltalake import DeltaTable, QueryBuilder

from bench import report, tpch
from bench.common import BenchError, literal, progress
from bench.context import Context
from bench.engines.daemon import Daemon, serving
from bench.job import OUTPUT, empty_output

_CHANGED_ORDERS = 1_500
_SINGLE_TABLE = [1, 6]
# They read neither orders nor their lines, so nothing changes for them.
_UNTOUCHED = [2, 11, 16]
_GROWTH = 10
# With less, a full refresh of Q18 spills, which would flatter the incremental one.
_MEMORY_LIMIT = "4GiB"
_WAREHOUSE = OUTPUT / "warehouse"
# The tables of each query, and their modes.
_MODES = {"auto": "auto", "full": "full", "served": "auto"}


@dataclass(frozen=True)
class _Timing:
    """In seconds. Each refresh is a new process, but for `served`: an incremental one in a running daemon."""

    is_incremental: bool
    rows_read: float
    incremental: float
    served: float
    full: float
    duckdb: float


def _median(timings: list[_Timing]) -> _Timing:
    fields = zip(*((t.rows_read, t.incremental, t.served, t.full, t.duckdb) for t in timings), strict=True)
    return _Timing(all(timing.is_incremental for timing in timings), *map(statistics.median, fields))


def _comparable(rows: Sequence[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    plain = [tuple(float(cell) if isinstance(cell, Decimal) else cell for cell in row) for row in rows]
    return sorted(plain, key=lambda row: [(cell is None, cell) for cell in row])


def require_same(table: str, expected: Sequence[tuple[Any, ...]]) -> None:
    """The engines round a quotient of decimals to different numbers of digits."""
    query = QueryBuilder().register("t", DeltaTable(_WAREHOUSE / "default" / table)).execute("SELECT * FROM t")
    found, wanted = _comparable(polars.DataFrame(query.read_all()).rows()), _comparable(expected)
    if len(found) != len(wanted) or not all(
        math.isclose(a, b, rel_tol=1e-11, abs_tol=2e-6) if isinstance(a, float) else a == b
        for ours, theirs in zip(found, wanted, strict=True)
        for a, b in zip(ours, theirs, strict=True)
    ):
        raise BenchError(f"{table} has {len(found)} rows, {found[:2]}.., and DuckDB {len(wanted)}, {wanted[:2]}..")


def execute(binary: Path, sql: str) -> list[dict[str, Any]]:
    command = [str(binary), "sql", "--warehouse", str(_WAREHOUSE), "--format", "json", "--memory-limit", _MEMORY_LIMIT]
    script = f"SET 'execution.runtime-mode' = 'batch'; {sql}"
    done = subprocess.run(command, input=script, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise BenchError(f"Freshet exited with {done.returncode}: {done.stderr}")
    return [json.loads(line) for line in done.stdout.splitlines()]


def load(binary: Path, workload: tpch.Workload) -> None:
    execute(binary, f"CREATE CATALOG source WITH (type = filesystem, format = parquet, path = {literal(tpch.CATALOG)})")
    for table in workload.tables:
        execute(binary, f"CREATE TABLE {table} WITH ('write.mode' = 'merge-on-read') AS TABLE source.base.{table}")


def create(binary: Path, workload: tpch.Workload, name: str, mode: str, query: str) -> None:
    columns = ", ".join(f"c{index}" for index, _ in enumerate(workload.duck.sql(query).columns))
    execute(binary, f"CREATE DYNAMIC TABLE {name} ({columns}) WITH (auto_refresh_mode = {mode}) AS {query}")


class _Trial:
    """Keeps three dynamic tables for each query, and checks them against DuckDB after each refresh."""

    def __init__(self, context: Context, scale: float, tables: list[str], numbers: list[int]) -> None:
        self._binary = context.binary
        self._workload = tpch.Workload(scale, tables, context.scaled(_CHANGED_ORDERS), context.repeat)
        self._queries = {number: query for number, query in tpch.queries().items() if number in numbers}

    def _freshet(self, sql: str) -> list[dict[str, Any]]:
        return execute(self._binary, sql)

    def _load(self) -> None:
        load(self._binary, self._workload)
        for number, query in self._queries.items():
            for name, mode in _MODES.items():
                create(self._binary, self._workload, f"{name}{number}", mode, query)
                [first] = self._freshet(f"REFRESH DYNAMIC TABLE {name}{number}")
                progress(f"Q{number}, {name}, first refresh: {first['duration_ms']} ms")

    def _time(self, daemon: Daemon, number: int) -> _Timing:
        [run], [full] = (self._freshet(f"REFRESH DYNAMIC TABLE {name}{number}") for name in ("auto", "full"))
        served = daemon.record(f"REFRESH DYNAMIC TABLE served{number}")
        result, began = literal(OUTPUT / "duckdb.parquet"), time.monotonic()
        self._workload.duck.execute(f"COPY ({self._queries[number]}) TO {result}")
        duckdb = time.monotonic() - began
        for name in _MODES:
            require_same(f"{name}{number}", self._workload.duck.sql(f"FROM {result}").fetchall())
        # A duration is given in whole milliseconds, rounded down.
        ours, warm, whole = ((each["duration_ms"] + 0.5) / 1000 for each in (run, served, full))
        timing = _Timing(run["mode"] == "incremental", run["rows_read"], ours, warm, whole, duckdb)
        progress(f"Q{number}: {timing} {run['reason'] or ''}")
        return timing

    def run(self) -> dict[tuple[bool, int], _Timing]:
        """By whether the change is scattered, and the query's number."""
        self._load()
        timings = defaultdict(list)
        with serving(self._binary, [], flags=["--memory-limit", _MEMORY_LIMIT]) as daemon:
            for change in self._workload.rounds:
                self._freshet(self._workload.apply(change))
                # Freshet's commits would wait for the disk to take what DuckDB has just written.
                os.sync()
                for number in self._queries:
                    timings[change.is_scattered, number].append(self._time(daemon, number))
        return {key: _median(own) for key, own in timings.items()}


def _trial(context: Context, scale: float, tables: list[str], numbers: list[int]) -> dict[tuple[bool, int], _Timing]:
    with empty_output():
        return _Trial(context, scale, tables, numbers).run()


def run(context: Context) -> str:
    numbers = list(range(1, 23))
    timings = _trial(context, context.scale, tpch.ALL_TABLES, numbers)
    rows = []
    for number in numbers:
        own, scattered = timings[False, number], timings[True, number]
        times = [f"{seconds * 1000:,.0f}" for seconds in (own.incremental, own.served, own.full, own.duckdb)]
        speed_ups = [report.ratio(each.full, each.incremental) for each in (own, scattered)]
        rows.append([f"Q{number}", f"{own.rows_read:,.0f}", *times, *speed_ups])
    header = ["Query", "Rows read", "Incremental ms", "In a daemon ms", "Full ms", "DuckDB ms", "Over full"]
    incremental, of_scattered = (sum(timings[how, n].is_incremental for n in numbers) for how in (False, True))
    targets = [
        f"- Equal to DuckDB after each refresh: all {len(numbers)}. Incremental each time: {incremental} (target: 18), "
        f"and {of_scattered} when the change is scattered"
    ]
    for number in _SINGLE_TABLE:
        own = timings[False, number]
        targets.append(report.at_least(10, f"Q{number} over full", own.full, own.incremental))
        targets.append(report.at_least(1, f"Q{number} over DuckDB", own.duckdb, own.incremental))
    for is_scattered, how in ((False, ""), (True, ", scattered")):
        joins = [timings[is_scattered, number] for number in numbers if number not in _SINGLE_TABLE + _UNTOUCHED]
        mean = statistics.geometric_mean(each.full / each.incremental for each in joins)
        targets.append(
            report.at_least(5, f"The {len(joins)} joins that change, over full{how}, geometric mean", mean, 1)
        )
    clustered = [timings[False, number] for number in numbers]
    for how, ratios in (
        ("", [own.duckdb / own.incremental for own in clustered]),
        (", in a daemon", [own.duckdb / own.served for own in clustered]),
    ):
        mean = statistics.geometric_mean(ratios)
        targets.append(report.at_least(5, f"All {len(numbers)} over DuckDB{how}, geometric mean", mean, 1))
    return (
        f"TPC-H at scale factor {context.scale:g}. Each round deletes the {context.scaled(_CHANGED_ORDERS):,} oldest "
        "orders with their lines and inserts as many new ones; a scattered round picks both at random.\n\n"
        f"{report.table([*header, 'Over full, scattered'], rows)}\n\n" + "\n".join(targets)
    )


def growth(context: Context) -> str:
    small, large = (_trial(context, context.scale * times, ["lineitem"], _SINGLE_TABLE) for times in (1, _GROWTH))
    return "\n".join(
        report.under(
            2,
            f"Q{number}{', scattered' if is_scattered else ''}, {report.milliseconds(own.incremental)} ms, "
            f"and on {_GROWTH} times the data {report.milliseconds(large[is_scattered, number].incremental)} ms",
            large[is_scattered, number].incremental,
            own.incremental,
        )
        for (is_scattered, number), own in small.items()
    )
