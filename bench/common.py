"""Where the benchmarks keep things, and how they speak."""

import os
import sys
from pathlib import Path

BENCH = Path(__file__).resolve().parent
REPOSITORY = BENCH.parent
WORK = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "freshet" / "bench"

# The affinity mask counts, so that `taskset` limits every engine alike.
CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class BenchError(Exception):
    """A failure whose message says enough without a traceback."""


def progress(message: str) -> None:
    """Standard output is kept for the report."""
    print(message, file=sys.stderr, flush=True)


def literal(value: object) -> str:
    """`value` as an SQL string."""
    return "'" + str(value).replace("'", "''") + "'"
