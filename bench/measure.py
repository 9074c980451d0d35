"""What one command costs."""

import os
import signal
import statistics
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from bench.common import BENCH, WORK, BenchError


@dataclass(frozen=True)
class Usage:
    cpu_seconds: float
    wall_seconds: float
    peak_mib: float


def median(runs: Sequence[Usage]) -> Usage:
    return Usage(
        statistics.median(run.cpu_seconds for run in runs),
        statistics.median(run.wall_seconds for run in runs),
        statistics.median(run.peak_mib for run in runs),
    )


def measure(command: Sequence[str]) -> Usage:
    """Runs `command`, which must succeed."""
    log = WORK / "last-run.log"
    launch = [sys.executable, "-I", "-S", str(BENCH / "launcher.py"), *command]
    with (
        log.open("wb") as errors,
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
        raise BenchError(f"the launcher of {command[0]} exited with {launcher.returncode}; see {log}")
    status, cpu, wall, peak_bytes = printed.split()
    if int(status) != 0:
        tail = "\n".join(log.read_text(errors="replace").splitlines()[-20:])
        raise BenchError(f"{command[0]} exited with {int(status)}; {log} ends with:\n{tail}")
    return Usage(float(cpu), float(wall), int(peak_bytes) / 2**20)
