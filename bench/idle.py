"""The `idle` case: what hundreds of pipelines and dynamic tables cost while nothing happens."""

import statistics
import time
from dataclasses import astuple, dataclass
from functools import partial
from typing import Protocol

from bench import clicks, feed, report
from bench.common import literal, progress
from bench.context import Context
from bench.delta_log import Watch
from bench.engines import daemon
from bench.engines.daemon import Daemon
from bench.job import OUTPUT, empty_output
from bench.verify import require_each_click_once, total_clicks

_PIPELINES, _ROWS = 200, 1_000
_SETTLE_SECONDS, _SECONDS = 45, 60
_FRESHNESS = ("upstream", "10 seconds")
_CPU_TARGET_PERCENT, _MEMORY_TARGET_MIB = 2, 300
_POLL_SECONDS = 0.002


class _Sources(Protocol):
    """Tables in the database `default` of a catalog `src`."""

    catalog: str

    def __init__(self, context: Context, names: list[str]) -> None: ...

    def append(self, name: str, lines: list[bytes]) -> None: ...


class _Folders:
    def __init__(self, context: Context, names: list[str]) -> None:
        self._root = OUTPUT / "source"
        self.catalog = f"CREATE CATALOG src WITH (type=filesystem, path={literal(self._root)}, format='json')"
        for name in names:
            (self._root / "default" / name).mkdir(parents=True)

    def append(self, name: str, lines: list[bytes]) -> None:
        with (self._root / "default" / name / "clicks.jsonl").open("ab") as file:
            file.writelines(lines)


class _Topics:
    def __init__(self, context: Context, names: list[str]) -> None:
        self.catalog = context.broker.catalog("src")
        context.broker.create(names, 1)
        self._writer = context.broker.writer()

    def append(self, name: str, lines: list[bytes]) -> None:
        for line in lines:
            self._writer.send(name, 0, line[:-1])
        self._writer.flush()


_KINDS: dict[str, type[_Sources]] = {"Files": _Folders, "Kafka": _Topics}


@dataclass(frozen=True)
class _Run:
    cpu_percent: float
    resident_mib: float
    peak_mib: float
    threads: float
    open_files: float
    commits: float
    to_table: float
    to_upstream: float
    to_scheduled: float


def _totals(name: str) -> str:
    return f"{name}_totals"


def _statements(names: list[str]) -> list[str]:
    return [f"CREATE TABLE {name} AS TABLE src.default.{name}" for name in names] + [
        f"CREATE DYNAMIC TABLE {_totals(name)} WITH (freshness = '{_FRESHNESS[number % 2]}') AS "
        f"SELECT country, count(*) AS clicks FROM {name} GROUP BY country"
        for number, name in enumerate(names)
    ]


def _has_counted(name: str, rows: int) -> bool:
    return total_clicks(daemon.table(_totals(name))) >= rows


def _wake(server: Daemon, sources: _Sources, name: str, line: bytes) -> tuple[float, float]:
    """The seconds that one more record takes to reach a table, and its dynamic table."""
    table, totals = Watch(daemon.table(name)), Watch(daemon.table(_totals(name)))
    began = time.monotonic()
    sources.append(name, [line])

    def has_arrived() -> bool:
        refreshed = totals.poll()
        table.poll()
        return refreshed and _has_counted(name, _ROWS + 1)

    server.wait_until(f"a new record of {name} is counted", has_arrived, _POLL_SECONDS)
    return max(table.seen.values()) - began, max(totals.seen.values()) - began


def _run_once(context: Context, kind: type[_Sources], names: list[str], seconds: int) -> _Run:
    *lines, late = feed.lines(clicks.generate(_ROWS + 1))
    sources = kind(context, names)
    for name in names:
        sources.append(name, lines)
    with daemon.serving(context.binary, [sources.catalog, *_statements(names)]) as server:
        # Read from outside, so that no query adds to the daemon's memory.
        for name in names:
            server.wait_until(f"{name} is counted", partial(_has_counted, name, _ROWS))
        time.sleep(min(_SETTLE_SECONDS, seconds))
        logs = [Watch(daemon.table(table)) for name in names for table in (name, _totals(name))]
        before = server.process.read()
        time.sleep(seconds)
        after = server.process.read()
        commits = sum(len(log.seen) for log in logs if log.poll())

        server.require_running(len(names))
        to_table, to_upstream = _wake(server, sources, names[0], late)
        _, to_scheduled = _wake(server, sources, names[1], late)
        for name in names:
            server.verify(_totals(name))
    for name in names:
        require_each_click_once(daemon.table(name), _ROWS + 1 if name in names[:2] else _ROWS)
    return _Run(
        100 * after.cores_since(before),
        after.resident_mib,
        after.peak_mib,
        after.threads,
        after.open_files,
        commits,
        to_table,
        to_upstream,
        to_scheduled,
    )


def run(context: Context) -> str:
    count, seconds = max(2, context.scaled(_PIPELINES)), context.seconds or _SECONDS
    costs, delays, verdicts = [], [], []
    for label, kind in _KINDS.items():
        runs = []
        for number in range(context.repeat):
            with empty_output():
                runs.append(_run_once(context, kind, [f"idle_{number}_{each}" for each in range(count)], seconds))
            progress(f"Freshet, {label}: {runs[-1].cpu_percent:.2f}% of a core, {runs[-1].resident_mib:.0f} MiB")
        middle = _Run(*map(statistics.median, zip(*map(astuple, runs), strict=True)))
        sizes = (middle.resident_mib, middle.peak_mib, middle.threads, middle.open_files, middle.commits)
        costs.append([label, f"{middle.cpu_percent:.2f}", *(f"{size:,.0f}" for size in sizes)])
        delays.append([label, *map(report.milliseconds, (middle.to_table, middle.to_upstream, middle.to_scheduled))])
        verdicts += [
            report.below(_CPU_TARGET_PERCENT, f"{label}, CPU", middle.cpu_percent, "% of a core"),
            report.below(_MEMORY_TARGET_MIB, f"{label}, RSS", middle.resident_mib, " MiB"),
            report.below(_MEMORY_TARGET_MIB, f"{label}, peak RSS", middle.peak_mib, " MiB"),
        ]
    cost_header = ["Sources", "CPU, % of a core", "RSS MiB", "Peak RSS MiB", "Threads", "Open files", "Commits"]
    delay_header = ["A new record in", "To its table, ms", "To an upstream table, ms", "To a scheduled table, ms"]
    return (
        f"Freshet alone, with its default intervals. {count} pipelines have read {_ROWS:,} rows each, and each has a "
        f"dynamic table: half `{_FRESHNESS[0]}`, and half `{_FRESHNESS[1]}`. After {min(_SETTLE_SECONDS, seconds)} s "
        f"of rest, the daemon is measured for {seconds} s. Its peak includes starting and catching up.\n\n"
        f"{report.table(cost_header, costs)}\n\n{report.table(delay_header, delays)}\n\n" + "\n".join(verdicts)
    )
