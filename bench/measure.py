"""What one command costs."""

import os
import signal
import statistics
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.common import BENCH, WORK, BenchError

# What the latest command printed.
LOG = WORK / "last-run.log"


@dataclass(frozen=True)
class Usage:
    cpu_seconds: float
    wall_seconds: float
    peak_mib: float

    def __str__(self) -> str:
        return f"{self.cpu_seconds:.2f} CPU s, {self.wall_seconds:.2f} s, {self.peak_mib:.0f} MiB"


def median(runs: Sequence[Usage]) -> Usage:
    return Usage(
        statistics.median(run.cpu_seconds for run in runs),
        statistics.median(run.wall_seconds for run in runs),
        statistics.median(run.peak_mib for run in runs),
    )


def failure(program: str, status: int, log: Path = LOG) -> BenchError:
    tail = "\n".join(log.read_text(errors="replace").splitlines()[-20:])
    return BenchError(f"{program} exited with {status}; {log} ends with:\n{tail}")


def measure(command: Sequence[str]) -> Usage:
    """Runs `command`, which must succeed."""
    launch = [sys.executable, "-I", "-S", str(BENCH / "launcher.py"), *command]
    with (
        LOG.open("wb") as errors,
        subprocess.Popen(
            launch, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors, cwd=WORK, start_new_session=True
        ) as launcher,
    ):
        try:
            printed, _ = launcher.communicate()
        except BaseException:
            os.killpg(launcher.pid, signal.SIGKILL)
            raise
    if launcher.returncode != 0:
        raise BenchError(f"the launcher of {command[0]} exited with {launcher.returncode}; see {LOG}")
    status, cpu, wall, peak_bytes = printed.split()
    if int(status) != 0:
        raise failure(command[0], int(status))
    return Usage(float(cpu), float(wall), int(peak_bytes) / 2**20)
