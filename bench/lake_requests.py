"""The `lake-requests` case: whether a commit on S3 takes more requests as its table ages."""

import time
from collections import Counter
from dataclasses import dataclass, replace

from bench import counting_proxy, lake, lake_verify, ledger, report
from bench.common import progress
from bench.context import Context
from bench.engines import mirror
from bench.job import empty_output
from bench.lake import Format
from bench.lake_servers import BUCKET
from bench.ledger import Ledger

_FORMATS = (Format.DELTA, Format.HUDI_MERGE_ON_READ, Format.ICEBERG)
_ROWS, _COMMITS, _CHANGED = 10_000, 600, 5
_WINDOW = 100
# The second is compared with the last.
_FEWEST_WINDOWS = 3
_INTERVAL = "1ms"
_GROWTH_TARGET = 1.2


@dataclass(frozen=True)
class _Window:
    s3: Counter[str]
    catalog: Counter[str]
    seconds: float

    @property
    def requests(self) -> int:
        return self.s3.total() + self.catalog.total()


def _drive(context: Context, table_format: Format, count: int, length: int) -> list[_Window]:
    """`count` windows of `length` commits each."""
    orders, servers, windows = Ledger(_ROWS), context.servers, []
    warm_up = orders.update(_CHANGED).events
    changes = [[orders.update(_CHANGED).events for _ in range(length)] for _ in range(count)]
    with empty_output(), counting_proxy.before(servers.s3) as s3, counting_proxy.before(servers.catalog) as catalog:
        table = lake.new_table(table_format, BUCKET, servers, replace(servers, s3=s3.url, catalog=catalog.url))
        pipeline = mirror.Mirror(context.binary, ledger.TABLE, "debezium-json", _INTERVAL, table)
        pipeline.add(orders.snapshot)
        pipeline.catch_up()
        file = pipeline.stage(warm_up)
        with pipeline.running(_INTERVAL) as live, pipeline.add(file).open("ab", buffering=0) as source:
            live.wait_for(_CHANGED)
            # Loading and starting are left out.
            s3.take()
            catalog.take()
            for window in changes:
                began = time.monotonic()
                for events in window:
                    source.write(events)
                    live.wait_for(_CHANGED)
                windows.append(_Window(s3.take(), catalog.take(), time.monotonic() - began))
                progress(f"{table_format}, {len(windows) * length:,} commits: {windows[-1].requests:,} more requests")
        lake_verify.require_rows(table, orders.fingerprint)
    return windows


def run(context: Context) -> str:
    commits = context.scaled(_COMMITS)
    length = max(1, min(_WINDOW, commits // _FEWEST_WINDOWS))
    count = max(_FEWEST_WINDOWS, commits // length)
    results = {each: _drive(context, each, count, length) for each in _FORMATS}
    everything = [window for windows in results.values() for window in windows]
    to_s3 = sorted({method for window in everything for method in window.s3})
    to_catalog = sorted({method for window in everything for method in window.catalog})
    table = report.table(
        ["Format", "Commits", *to_s3, *(f"Catalog {method}" for method in to_catalog), "All", "ms"],
        (
            [
                each,
                f"{number * length + 1:,} to {(number + 1) * length:,}",
                *(f"{window.s3[method] / length:.2f}" for method in to_s3),
                *(f"{window.catalog[method] / length:.2f}" for method in to_catalog),
                f"{window.requests / length:.2f}",
                report.milliseconds(window.seconds / length),
            ]
            for each, windows in results.items()
            for number, window in enumerate(windows)
        ),
    )
    targets = [
        report.under(_GROWTH_TARGET, f"The last window over the second, {each}", last.requests, second.requests)
        for each, (_, second, *_, last) in results.items()
    ]
    return (
        f"Freshet alone, in one run for each format with {_INTERVAL} intervals. {_CHANGED} updates to a table of "
        f"{_ROWS:,} rows on S3 are appended and their commit is awaited, {count * length:,} times. Figures are "
        "Freshet's mean requests per commit, upkeep included; those that Iceberg's catalog makes to S3 are not "
        "counted. LIST is a GET that lists. Times include the proxy and the polling. Upkeep starts to remove history "
        f"after 50 commits for Hudi and Iceberg, and after 1,000 for Delta.\n\n{table}\n\n" + "\n".join(targets)
    )
