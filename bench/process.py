"""What a running process uses, from Linux's /proc."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

from bench.common import BenchError


@dataclass(frozen=True)
class Reading:
    at: float
    cpu_seconds: float
    resident_mib: float
    peak_mib: float
    threads: int
    open_files: int

    def cores_since(self, earlier: "Reading") -> float:
        return (self.cpu_seconds - earlier.cpu_seconds) / (self.at - earlier.at)


class Process:
    def __init__(self, pid: int) -> None:
        self._folder = Path(f"/proc/{pid}")

    def read(self) -> Reading:
        try:
            # The fields after the program's name, which may hold spaces.
            user, system = (self._folder / "stat").read_text().rpartition(")")[2].split()[11:13]
            lines = (line.partition(":") for line in (self._folder / "status").read_text().splitlines())
            status = {name: value.removesuffix("kB") for name, _, value in lines}
            return Reading(
                time.monotonic(),
                (int(user) + int(system)) / os.sysconf("SC_CLK_TCK"),
                int(status["VmRSS"]) / 1024,
                int(status["VmHWM"]) / 1024,
                int(status["Threads"]),
                len(list((self._folder / "fd").iterdir())),
            )
        except (OSError, KeyError) as error:
            raise BenchError(f"{self._folder} shows no running process: {error!r}") from error
