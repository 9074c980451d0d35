"""The `upsert` case: how long a small change to a large keyed table takes."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from bench import ledger, report
from bench.common import progress
from bench.context import Context
from bench.engines import delta_rs, mirror
from bench.job import empty_output
from bench.ledger import Change, Ledger
from bench.verify import require_rows

SMALL, LARGE, CHANGED = 1_000_000, 10_000_000, 10_000
INTERVAL = "10ms"
RUNNING, ONE_SHOT = "running", "one-shot"
_SPEED_UP_TARGETS = {RUNNING: 20, ONE_SHOT: 5}
GROWTH_TARGET = 2


@dataclass(frozen=True)
class _Seconds:
    """None for an engine that was left out."""

    freshet: float | None
    peer: float | None


class _Trial:
    """Gives each engine the same changes to the same rows, in turns, and checks its table after each."""

    def __init__(self, context: Context, rows: int) -> None:
        self._context = context
        self._rows = rows
        self._ledger = Ledger(rows)

    def run(self) -> dict[str, _Seconds]:
        if "delta-rs" in self._context.engines:
            delta_rs.load(self._ledger.first_rows)
        if "freshet" not in self._context.engines:
            return dict.fromkeys(_SPEED_UP_TARGETS, self._rounds("alone", None, self._context.repeat))

        pipeline = mirror.Mirror(self._context.binary, ledger.TABLE, "debezium-json", INTERVAL)
        pipeline.add(self._ledger.snapshot)
        progress(f"Freshet, loading {self._rows:,} rows: {pipeline.catch_up()}")

        def one_shot(change: Change) -> float:
            pipeline.add(pipeline.stage(change.events))
            seconds = pipeline.catch_up().wall_seconds
            require_rows(mirror.TABLE, self._ledger.fingerprint)
            return seconds

        def running(change: Change) -> float:
            file = pipeline.stage(change.events)
            began = time.monotonic()
            pipeline.add(file)
            live.wait_for(change.rows.height)
            seconds = time.monotonic() - began
            # Reading that very version shows that the clock did not stop early.
            require_rows(mirror.TABLE, self._ledger.fingerprint, live.version)
            return seconds

        cold = self._rounds(ONE_SHOT, one_shot, self._context.repeat)
        with pipeline.running(INTERVAL) as live:
            self._rounds("warm-up", running, 1)
            return {RUNNING: self._rounds(RUNNING, running, self._context.repeat), ONE_SHOT: cold}

    def _rounds(self, label: str, freshet: Callable[[Change], float] | None, count: int) -> _Seconds:
        ours, theirs = [], []
        for _ in range(count):
            change = self._ledger.update(self._context.scaled(CHANGED))
            if freshet:
                ours.append(freshet(change))
                progress(f"Freshet, {label}, {self._rows:,} rows: {ours[-1]:.3f} s")
            if "delta-rs" in self._context.engines:
                theirs.append(delta_rs.merge(change.rows))
                require_rows(delta_rs.TABLE, self._ledger.fingerprint)
                progress(f"delta-rs, {self._rows:,} rows: {theirs[-1]:.3f} s")
        return _Seconds(statistics.median(ours) if ours else None, statistics.median(theirs) if theirs else None)


def _trial(context: Context, rows: int) -> dict[str, _Seconds]:
    with empty_output():
        return _Trial(context, rows).run()


def run(context: Context) -> str:
    small_rows, large_rows = context.scaled(SMALL), context.scaled(LARGE)
    small, large = _trial(context, small_rows), _trial(context, large_rows)
    times = report.table(
        ["Freshet's process", "Rows", "Freshet ms", "delta-rs ms", "Speed-up"],
        (
            [
                way,
                f"{rows:,}",
                report.milliseconds(results[way].freshet),
                report.milliseconds(results[way].peer),
                report.ratio(results[way].peer, results[way].freshet),
            ]
            for way in _SPEED_UP_TARGETS
            for rows, results in ((small_rows, small), (large_rows, large))
        ),
    )
    targets = [
        report.at_least(target, f"Speed-up at {large_rows:,} rows, {way}", large[way].peer, large[way].freshet)
        for way, target in _SPEED_UP_TARGETS.items()
    ] + [
        report.under(GROWTH_TARGET, f"Larger table over smaller, {way}", large[way].freshet, small[way].freshet)
        for way in _SPEED_UP_TARGETS
    ]
    return (
        f"Wall time to update {context.scaled(CHANGED):,} random keys. A running pipeline ({INTERVAL} intervals) is "
        "timed from the change file's appearing to the commit that completes it, and a one-shot process from start to "
        "exit. delta-rs is timed for its MERGE alone, with the table open and the change in memory.\n\n"
        f"{times}\n\n" + "\n".join(targets)
    )
