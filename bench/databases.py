"""The `snapshot`, `backlog` and `many-tables` cases, each on MySQL and on Postgres."""

import itertools
import re
import signal
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars
from deltalake import DeltaTable, QueryBuilder

from bench import database_server, report
from bench.common import BenchError, progress
from bench.context import Context
from bench.database_server import Server
from bench.engines import debezium
from bench.job import OUTPUT, empty_output
from bench.measure import LOG, Usage, measure, median
from bench.report import Result

_KINDS = {"mysql": "MySQL", "postgres": "Postgres"}
_SNAPSHOT_ROWS, _CHANGES, _TABLES = 5_000_000, 1_000_000, 500
_ROWS_PER_TRANSACTION = 100
_ROWS_PER_TABLE, _BUSY_SECONDS = 1_000, 30
_WAREHOUSE = OUTPUT / "warehouse"
_TOTALS = "SELECT count(*), count(DISTINCT id), sum(id), sum(total), sum(customer), min(note), max(placed) FROM {}"

_Usages = dict[str, list[Usage]]


def _freshet(context: Context, server: Server, statement: str) -> list[str]:
    return [str(context.binary), "sql", "--warehouse", str(_WAREHOUSE), "-e", f"{server.catalog()} {statement}"]


def _mirror(context: Context, server: Server, table: str) -> Usage:
    usage = measure(_freshet(context, server, f"CREATE TABLE IF NOT EXISTS {table} AS TABLE src.shop.{table}"))
    _require_same(server, table, _WAREHOUSE / "default" / table)
    return usage


def _require_same(server: Server, table: str, mirror: Path) -> None:
    query = QueryBuilder().register("t", DeltaTable(mirror)).execute(_TOTALS.format("t"))
    found, [wanted] = polars.DataFrame(query.read_all()).row(0), server.run(_TOTALS.format(f"shop.{table}"))
    if found != wanted:
        raise BenchError(f"the mirror of {table} has the totals {found}, and the source {wanted}")


def _compare(context: Context, rows: int, target: int, trial: Callable[[Server, _Usages], None]) -> str:
    sections = []
    for kind, name in _KINDS.items():
        usages: _Usages = defaultdict(list)
        with database_server.started(kind) as server:
            trial(server, usages)
        progress(f"{name}: {dict(usages)}")
        start_ups = {"Debezium": median(usages.pop("start-up"))} if "start-up" in usages else {}
        results = [Result(engine, rows, median(runs), start_ups.get(engine)) for engine, runs in usages.items()]
        rates = {result.engine: result.rate for result in results}
        verdict = report.at_least(
            target, "Rows per CPU second over Debezium's", *map(rates.get, ("Freshet", "Debezium"))
        )
        sections.append(f"{name}:\n\n{report.comparison(results)}\n\n{verdict}")
    return (
        "The server's CPU is not counted. Debezium's net figures leave out the same run on one row.\n\n"
        + "\n\n".join(sections)
    )


def snapshot(context: Context) -> str:
    rows = context.scaled(_SNAPSHOT_ROWS)

    def trial(server: Server, usages: _Usages) -> None:
        for table, count in (("orders", rows), ("one", 1)):
            server.create(table)
            server.insert(table, range(1, count + 1))
        for _ in range(context.repeat):
            with empty_output():
                if "freshet" in context.engines:
                    usages["Freshet"].append(_mirror(context, server, "orders"))
                if "debezium" in context.engines:
                    usages["Debezium"].append(measure(debezium.command(server, "orders", rows, {})))
                    usages["start-up"].append(measure(debezium.command(server, "one", 1, {})))

    return f"{rows:,} rows of eight columns. " + _compare(context, rows, 10, trial)


def _write_backlog(server: Server, table: str, changes: int) -> None:
    """Half are inserts, four tenths updates and the rest deletes."""
    server.insert(table, range(2, 2 + changes // 2), _ROWS_PER_TRANSACTION)
    updates = f"UPDATE shop.{table} SET total = total + 1, state = 'paid'"
    for statement, count in ((updates, changes * 4 // 10), (f"DELETE FROM shop.{table}", changes // 10)):
        for first in range(2, 2 + count, _ROWS_PER_TRANSACTION):
            server.run(f"{statement} WHERE id >= {first} AND id < {min(first + _ROWS_PER_TRANSACTION, 2 + count)}")


def _store_position(server: Server, table: str, settings: dict[str, str]) -> None:
    """Debezium stores one with its heartbeats, which it sends only while the log moves."""
    command = debezium.command(server, table, 20, settings | {"heartbeat.interval.ms": "100"})
    server.create(f"beside_{table}")
    with ThreadPoolExecutor() as threads:
        run = threads.submit(measure, command)
        for number in itertools.takewhile(lambda _: not run.done(), itertools.count(1)):
            server.insert(f"beside_{table}", range(number, number + 1))
            time.sleep(0.1)
        run.result()


def backlog(context: Context) -> str:
    changes = max(10, context.scaled(_CHANGES) // 10 * 10)
    from_the_log = {"snapshot.mode": "no_data"}

    def trial(server: Server, usages: _Usages) -> None:
        for number in range(context.repeat):
            table = f"orders_{number}"
            server.create(table)
            with empty_output():
                if "debezium" in context.engines:
                    _store_position(server, table, from_the_log)
                server.insert(table, range(1, 2))
                if "debezium" in context.engines:
                    usages["start-up"].append(measure(debezium.command(server, table, 1, from_the_log)))
                if "freshet" in context.engines:
                    _mirror(context, server, table)
                _write_backlog(server, table, changes)
                if "freshet" in context.engines:
                    usages["Freshet"].append(_mirror(context, server, table))
                if "debezium" in context.engines:
                    usages["Debezium"].append(measure(debezium.command(server, table, changes, from_the_log)))

    return f"{changes:,} changes in transactions of {_ROWS_PER_TRANSACTION}. " + _compare(context, changes, 3, trial)


def _commits(table: str) -> int:
    return len(list((_WAREHOUSE / "shop" / table / "_delta_log").glob("*.json")))


def _follow_while_writing(context: Context, server: Server, statement: str, busy: list[str]) -> tuple[float, int]:
    """The peak memory in MiB, and how many rows were changed."""
    script = OUTPUT / "mirror.sql"
    script.write_text(f"{server.catalog()} {statement}")
    command = [str(context.binary), "run", "--warehouse", str(_WAREHOUSE), str(script)]
    with LOG.open("wb") as log, subprocess.Popen(command, stderr=log) as process:
        try:
            until, changed = time.monotonic() + _BUSY_SECONDS, 0
            for table in itertools.takewhile(lambda _: time.monotonic() < until, itertools.cycle(busy)):
                server.run(f"UPDATE shop.{table} SET total = total + 1 WHERE id <= 10")
                changed += 10
                time.sleep(0.002)
            measure(_freshet(context, server, "".join(f"WAIT FOR PIPELINE shop.{table};" for table in busy)))
            peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        finally:
            process.send_signal(signal.SIGTERM)
    if process.returncode != 0:
        raise BenchError(f"Freshet exited with {process.returncode}; see {LOG}")
    return int(peak[0]) / 1024, changed


def many_tables(context: Context) -> str:
    tables = [f"orders_{number}" for number in range(max(10, context.scaled(_TABLES)))]
    busy, statement, rows = tables[::10], "CREATE DATABASE IF NOT EXISTS shop AS DATABASE src.shop", []
    for kind, name in _KINDS.items():
        with database_server.started(kind) as server, empty_output():
            for table in tables:
                server.create(table)
                server.insert(table, range(1, _ROWS_PER_TABLE + 1))
            first = measure(_freshet(context, server, statement))
            before = {table: _commits(table) for table in tables if table not in busy}
            peak, changed = _follow_while_writing(context, server, statement, busy)
            for table in tables[::5]:
                _require_same(server, table, _WAREHOUSE / "shop" / table)
            idle_commits = sum(_commits(table) - count for table, count in before.items())
            figures = [f"{first.wall_seconds:.1f}", f"{first.peak_mib:,.0f}", f"{changed:,}", f"{peak:,.0f}"]
            rows.append([name, *figures, str(idle_commits)])
    header = ["Server", "First copy, s", "Its peak RSS MiB", "Rows changed", "Peak RSS MiB", "Commits of idle tables"]
    return (
        f"{len(tables)} tables of {_ROWS_PER_TABLE:,} rows, through one AS DATABASE. After the first copy, "
        f"a new process follows them while a tenth are updated for {_BUSY_SECONDS} s. The targets are "
        f"under 1,024 MiB, and no commit of an idle table.\n\n{report.table(header, rows)}"
    )
