"""The `lake-upserts` case: `upsert`, for Hudi and Iceberg tables."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

from bench import lake, lake_verify, ledger, report
from bench.common import progress
from bench.context import Context
from bench.engines import mirror
from bench.job import empty_output
from bench.lake import Format
from bench.ledger import Ledger
from bench.upsert import CHANGED, GROWTH_TARGET, INTERVAL, LARGE, ONE_SHOT, RUNNING, SMALL

_FORMATS = (Format.HUDI_MERGE_ON_READ, Format.ICEBERG)
_WAYS = (RUNNING, ONE_SHOT)
_WARM_UP_ROWS, _WARM_UP_COMMITS = 100, 200


def _load(context: Context, table: lake.Table, orders: Ledger) -> mirror.Mirror:
    pipeline = mirror.Mirror(context.binary, ledger.TABLE, "debezium-json", INTERVAL, table)
    pipeline.add(orders.snapshot)
    progress(f"{table.format}, loading {orders.first_rows.height:,} rows: {pipeline.catch_up()}")
    return pipeline


def _warm_catalog(context: Context) -> None:
    """A cold JVM would slow the smaller table, which comes first, and so flatter the ratio."""
    orders = Ledger(_WARM_UP_ROWS)
    with empty_output():
        pipeline = _load(context, lake.new_table(Format.ICEBERG, lake.DISK, context.servers), orders)
        with pipeline.running(INTERVAL) as live:
            for _ in range(context.scaled(_WARM_UP_COMMITS)):
                pipeline.add(pipeline.stage(orders.update(1).events))
                live.wait_for(1)


def _trial(context: Context, table_format: Format, rows: int) -> dict[str, float]:
    """The median seconds of each way."""
    orders, changed = Ledger(rows), context.scaled(CHANGED)
    table = lake.new_table(table_format, lake.DISK, context.servers)

    def one_shot(file: Path) -> float:
        pipeline.add(file)
        return pipeline.catch_up().wall_seconds

    def running(file: Path) -> float:
        began = time.monotonic()
        pipeline.add(file)
        live.wait_for(changed)
        return time.monotonic() - began

    def rounds(label: str, apply: Callable[[Path], float], count: int) -> float:
        seconds = []
        for _ in range(count):
            seconds.append(apply(pipeline.stage(orders.update(changed).events)))
            progress(f"{table_format}, {label}, {rows:,} rows: {seconds[-1]:.3f} s")
        return statistics.median(seconds)

    with empty_output():
        pipeline = _load(context, table, orders)
        medians = {ONE_SHOT: rounds(ONE_SHOT, one_shot, context.repeat)}
        with pipeline.running(INTERVAL) as live:
            rounds("warm-up", running, 1)
            medians[RUNNING] = rounds(RUNNING, running, context.repeat)
        lake_verify.require_rows(table, orders.fingerprint)
    return medians


def run(context: Context) -> str:
    small, large = context.scaled(SMALL), context.scaled(LARGE)
    _warm_catalog(context)
    seconds = {(each, rows): _trial(context, each, rows) for each in _FORMATS for rows in (small, large)}
    pairs = [(each, way, seconds[each, small][way], seconds[each, large][way]) for each in _FORMATS for way in _WAYS]
    times = report.table(
        ["Format", "Freshet's process", f"{small:,} rows, ms", f"{large:,} rows, ms"],
        (
            [each, way, report.milliseconds(smaller), report.milliseconds(larger)]
            for each, way, smaller, larger in pairs
        ),
    )
    targets = [
        report.under(GROWTH_TARGET, f"Larger table over smaller, {each}, {way}", larger, smaller)
        for each, way, smaller, larger in pairs
    ]
    return (
        f"Freshet alone. Wall time to update {context.scaled(CHANGED):,} random keys of a table on the local disk. A "
        f"running pipeline ({INTERVAL} intervals) is timed from the change file's appearing to the commit that "
        "completes it, and a one-shot process from start to exit. A running pipeline's Iceberg commit counts once "
        f"the catalog shows it, which takes one more request.\n\n{times}\n\n" + "\n".join(targets)
    )
