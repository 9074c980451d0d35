"""The `commits` case: whether a running pipeline slows down, or litters, as its table's history grows."""

import time

from bench import ledger, report
from bench.common import progress
from bench.context import Context
from bench.delta_log import Census, census
from bench.engines import mirror
from bench.job import OUTPUT, empty_output
from bench.ledger import Ledger
from bench.verify import require_rows

_ROWS, _COMMITS, _CHANGED = 100_000, 5_000, 5
_WINDOW = 100
_STOPS = 5
_INTERVAL = "1ms"
_SLOWDOWN_TARGET = 2


def _drive(context: Context, commits: int, stops: set[int]) -> tuple[list[float], dict[int, Census]]:
    """The seconds that each commit took, and the table's files at each of `stops`."""
    orders = Ledger(_ROWS)
    # Made beforehand, so that the pipeline gets no idle time in which to hide its upkeep.
    warm_up, *changes = [orders.update(_CHANGED).events for _ in range(1 + commits)]
    pipeline = mirror.Mirror(context.binary, ledger.TABLE, "debezium-json", _INTERVAL)
    pipeline.add(orders.snapshot)
    pipeline.catch_up()

    seconds, censuses = [], {}
    file = OUTPUT / "changes.jsonl"
    file.write_bytes(warm_up)
    with pipeline.running(_INTERVAL) as live, pipeline.add(file).open("ab", buffering=0) as source:
        live.wait_for(_CHANGED)
        for number, events in enumerate(changes, 1):
            began = time.monotonic()
            source.write(events)
            live.wait_for(_CHANGED)
            seconds.append(time.monotonic() - began)
            if number in stops:
                censuses[number] = census(mirror.TABLE)
                progress(f"Freshet, {number:,} commits: {sum(seconds):.1f} s")
    require_rows(mirror.TABLE, orders.fingerprint)
    return seconds, censuses


def run(context: Context) -> str:
    commits = context.scaled(_COMMITS)
    window = max(1, min(_WINDOW, commits // _STOPS))
    stops = {window} | {commits * stop // _STOPS for stop in range(1, _STOPS + 1)}
    with empty_output():
        seconds, censuses = _drive(context, commits, stops)
    table = report.table(
        [
            "Commits",
            f"Last {window} ms",
            "Slowest ms",
            "Version",
            "Live files",
            "Files on disk",
            "Log files",
            "Log KiB",
        ],
        (
            [
                f"{number:,}",
                report.milliseconds(sum(seconds[number - window : number])),
                report.milliseconds(max(seconds[:number])),
                f"{files.version:,}",
                f"{files.live_files:,}",
                f"{files.files_on_disk:,}",
                f"{files.log_files:,}",
                f"{files.log_bytes / 1024:,.0f}",
            ]
            for number, files in censuses.items()
        ),
    )
    first, last = sum(seconds[:window]), sum(seconds[-window:])
    return (
        f"Freshet alone, in one run with {_INTERVAL} intervals. {_CHANGED} updates to a table of {_ROWS:,} rows are "
        f"appended and their commit is awaited, {commits:,} times. Files on disk leave out the log.\n\n{table}\n\n"
        + report.under(_SLOWDOWN_TARGET, f"The last {window} commits over the first {window}", last, first)
    )
