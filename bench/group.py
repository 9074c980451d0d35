"""The `group` case: what it costs to share a topic among daemons, and how often their commits collide."""

import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from bench import clicks, feed, lake, report
from bench.common import BenchError, progress
from bench.context import Context
from bench.engines import daemon
from bench.engines.daemon import Daemon
from bench.job import empty_output
from bench.lake_servers import BUCKET
from bench.verify import require_each_click_once

_DAEMONS, _PARTITIONS = 3, 12
_CPU_TARGET = 1.3
_INTERVAL, _SHORTEST_INTERVAL = "1s", "1ms"
_RATE, _SECONDS = 20_000, 8
_TICK_SECONDS, _POLL_SECONDS = 0.002, 0.25
_STORAGES = {"Disk": lake.DISK, "S3": BUCKET}


@dataclass(frozen=True)
class _Totals:
    """Those of all the daemons together."""

    at: float
    cpu_seconds: float
    commits: float
    commit_seconds: float
    conflicts: float
    fenced: float

    def since(self, earlier: "_Totals") -> "_Totals":
        return _Totals(*(now - then for now, then in zip(vars(self).values(), vars(earlier).values(), strict=True)))

    @property
    def conflict_rate(self) -> float:
        return self.conflicts / (self.commits + self.conflicts)


class _Group:
    def __init__(self, members: list[Daemon]) -> None:
        self._members = members

    def each(self, metric: str) -> list[float]:
        def own(member: Daemon) -> float:
            return sum(value for series, value in member.metrics().items() if series.startswith(f"freshet_{metric}{{"))

        return [own(member) for member in self._members]

    def totals(self) -> _Totals:
        cpu_seconds = sum(member.process.read().cpu_seconds for member in self._members)
        counts = ["commit_seconds_count", "commit_seconds_sum", "commit_conflicts_total", "commits_fenced_total"]
        return _Totals(time.monotonic(), cpu_seconds, *(sum(self.each(f"pipeline_{name}")) for name in counts))

    def wait_for_rows(self, rows: int) -> None:
        def has_all() -> bool:
            return sum(self.each("pipeline_rows_committed_total")) >= rows

        self._members[0].wait_until(f"{rows:,} rows are committed", has_all, _POLL_SECONDS)

    def wait_for_shares(self, partitions: int) -> None:
        def are_dealt() -> bool:
            shares = self.each("pipeline_assigned_partitions")
            return sum(shares) == partitions and max(shares) - min(shares) <= 1

        self._members[0].wait_until("the partitions are dealt out", are_dealt, _POLL_SECONDS)


@contextmanager
def _ingesting(context: Context, storage: str, size: int, topic: str, interval: str, rows: int) -> Iterator[_Group]:
    """Daemons with a warehouse each, which start one pipeline together. Its table must end with `rows` clicks."""
    table = lake.new_table(lake.Format.DELTA, storage, context.servers)
    catalogs = [table.create_catalog, context.broker.catalog("src")]
    pipeline = (
        f"CREATE TABLE IF NOT EXISTS {table.name} WITH ('scan.assignment' = 'group', "
        f"'checkpoint.interval' = '{interval}') AS TABLE src.default.{topic}"
    )
    with empty_output():
        with ExitStack() as running:
            members = [running.enter_context(daemon.serving(context.binary, catalogs, f"-{n}")) for n in range(size)]
            with ThreadPoolExecutor(size) as pool:
                list(pool.map(lambda member: member.sql(pipeline), members))
            yield _Group(members)
            for member in members:
                member.require_running(1)
        require_each_click_once(table.location, rows, table.storage_options)


def _load(context: Context) -> str:
    name = f"group_{context.rows}"
    progress(f"loading {name} into Kafka")
    context.broker.create([name], _PARTITIONS)
    writer = context.broker.bulk_writer()
    for number, line in enumerate(feed.lines(clicks.generate(context.rows))):
        writer.send(name, number * _PARTITIONS // context.rows, line[:-1])
    writer.flush()
    return name


def _backlog(context: Context) -> str:
    topic, sizes = _load(context), (1, _DAEMONS)
    runs: dict[int, list[tuple[_Totals, float]]] = {size: [] for size in sizes}
    # They take turns, so that a slow spell of the machine falls on both.
    for size in sizes * context.repeat:
        with _ingesting(context, lake.DISK, size, topic, _INTERVAL, context.rows) as group:
            group.wait_for_rows(context.rows)
            totals, least = group.totals(), min(group.each("pipeline_rows_committed_total"))
        if least == 0:
            raise BenchError("the topic was read before each daemon had a share; give more --rows")
        runs[size].append((totals, least / context.rows))
        progress(f"Freshet, {size} of {_DAEMONS} daemons: {totals.cpu_seconds:.2f} CPU s")
    cpu = {size: statistics.median(totals.cpu_seconds for totals, _ in runs[size]) for size in sizes}
    table = report.table(
        ["Daemons", "CPU s", "Rows per CPU s", "Smallest share of rows", "Conflict rate"],
        (
            [
                str(size),
                f"{cpu[size]:.2f}",
                report.whole(context.rows / cpu[size]),
                f"{statistics.median(least for _, least in runs[size]):.0%}",
                f"{statistics.median(totals.conflict_rate for totals, _ in runs[size]):.1%}",
            ]
            for size in sizes
        ),
    )
    return (
        f"Freshet alone. {context.rows:,} JSON rows wait in {_PARTITIONS} partitions, and go to a Delta table on the "
        f"disk with checkpoints of {_INTERVAL}. CPU is that of all daemons, with their start and their rebalances."
        f"\n\n{table}\n\n" + report.under(_CPU_TARGET, f"CPU of {_DAEMONS} daemons over one", cpu[_DAEMONS], cpu[1])
    )


def _steady_row(context: Context, storage: str, size: int, interval: str) -> list[str]:
    name = f"group_{storage}_{size}_{interval}"
    source = feed.Feed(context.broker, name, context.scaled(_RATE), context.seconds or _SECONDS)
    with _ingesting(context, _STORAGES[storage], size, source.topic, interval, source.rows) as group:
        group.wait_for_shares(clicks.PARTS)
        group.wait_for_rows(feed.FIRST_ROWS)
        before = group.totals()
        while source.send_due():
            time.sleep(_TICK_SECONDS)
        used = group.totals().since(before)
        group.wait_for_rows(source.rows)
    if used.commits == 0:
        raise BenchError("nothing was committed while the rows were sent; give more --seconds")
    progress(f"Freshet, {storage}, {size} of {_DAEMONS} daemons, every {interval}: {used.commits:,.0f} commits")
    return [
        storage,
        str(size),
        interval,
        report.number(used.commits / used.at),
        report.milliseconds(used.commit_seconds / used.commits),
        f"{used.conflict_rate:.1%}",
        report.whole(used.fenced),
        f"{used.cpu_seconds / used.at:.0%}",
    ]


def _steady(context: Context) -> str:
    table = report.table(
        ["Table on", "Daemons", "Interval", "Commits a second", "ms a commit", "Conflict rate", "Fenced", "Of a core"],
        (
            _steady_row(context, storage, size, interval)
            for storage in _STORAGES
            for interval in (_INTERVAL, _SHORTEST_INTERVAL)
            for size in (1, _DAEMONS)
        ),
    )
    return (
        f"{context.scaled(_RATE):,} rows a second arrive for {context.seconds or _SECONDS} s, in one run each. A "
        "commit is timed from closing its files, through any further tries. The conflict rate is the share of tries "
        f"that another daemon was ahead of. A fenced one drops its rows.\n\n{table}"
    )


def run(context: Context) -> str:
    return f"{_backlog(context)}\n\n{_steady(context)}"
