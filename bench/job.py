"""One engine on one input, run repeatedly and checked each time."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench.common import WORK, BenchError, progress
from bench.measure import Usage, measure, median

# Every job writes here. It is emptied before a run, and kept after one that fails.
OUTPUT = WORK / "output"


@dataclass(frozen=True)
class Job:
    label: str
    command: Sequence[str]
    check: Callable[[], None]


def expect(expected: object, read: Callable[[Path], object], path: Path) -> Callable[[], None]:
    """A check that `read(path)` gives `expected`."""

    def check() -> None:
        if (found := read(path)) != expected:
            raise BenchError(f"wrong output in {path}: expected {expected}, found {found}")

    return check


@contextmanager
def empty_output() -> Iterator[None]:
    shutil.rmtree(OUTPUT, ignore_errors=True)
    OUTPUT.mkdir(parents=True)
    yield
    shutil.rmtree(OUTPUT)


def _run_once(job: Job) -> Usage:
    with empty_output():
        usage = measure(job.command)
        job.check()
    progress(f"{job.label}: {usage}")
    return usage


def run(jobs: Sequence[Job], repeat: int) -> list[Usage]:
    """Each job's medians. The jobs take turns, so that a slow spell of the machine falls on all of them."""
    rounds = [[_run_once(job) for job in jobs] for _ in range(repeat)]
    return [median(runs) for runs in zip(*rounds, strict=True)]
