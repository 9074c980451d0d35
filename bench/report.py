"""Results as Markdown."""

import os
import platform
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.common import CORES
from bench.measure import Usage

_NONE = "-"


@dataclass(frozen=True)
class Result:
    engine: str
    rows: int
    usage: Usage
    # Measured for peers only: Freshet's start-up counts against it.
    start_up: Usage | None = None

    @property
    def net_cpu_seconds(self) -> float:
        return self.usage.cpu_seconds - (self.start_up.cpu_seconds if self.start_up else 0)

    @property
    def net_wall_seconds(self) -> float:
        return self.usage.wall_seconds - (self.start_up.wall_seconds if self.start_up else 0)

    @property
    def rate(self) -> float | None:
        """Rows per CPU-second. None when the input is so small that the noise in start-up exceeds the work."""
        return self.rows / self.net_cpu_seconds if self.net_cpu_seconds > 0 else None


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---"] + ["---:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, rule, *rows])


def number(value: float | None) -> str:
    return _NONE if value is None else f"{value:,.1f}"


def whole(value: float | None) -> str:
    return _NONE if value is None else f"{value:,.0f}"


def milliseconds(seconds: float | None) -> str:
    return _NONE if seconds is None else f"{seconds * 1000:,.1f}"


def ratio(top: float | None, bottom: float | None) -> str:
    return f"{top / bottom:.2f}x" if top and bottom else _NONE


def _verdict(what: str, top: float | None, bottom: float | None, target: str, meets: Callable[[float], bool]) -> str:
    if not (top and bottom):
        return f"- {what}: not measured"
    return f"- {what}: {ratio(top, bottom)} (target: {target}; {'met' if meets(top / bottom) else 'MISSED'})"


def at_least(target: float, what: str, top: float | None, bottom: float | None) -> str:
    """A list item that holds `top / bottom` against `target`."""
    return _verdict(what, top, bottom, f"at least {target}x", lambda found: found >= target)


def under(target: float, what: str, top: float | None, bottom: float | None) -> str:
    """A list item that holds `top / bottom` against `target`."""
    return _verdict(what, top, bottom, f"under {target}x", lambda found: found < target)


def below(target: float, what: str, found: float, unit: str) -> str:
    """A list item that holds an amount against `target`."""
    return f"- {what}: {found:,.2f}{unit} (target: under {target}{unit}; {'met' if found < target else 'MISSED'})"


def comparison(results: Sequence[Result]) -> str:
    """Engines side by side. The peer is the one whose start-up was measured."""
    peer_rate = next((result.rate for result in results if result.start_up), None)
    return table(
        ["Engine", "CPU s", "Net CPU s", "Wall s", "Net wall s", "Peak RSS MiB", "Rows per CPU s", "Ratio to peer"],
        (
            [
                result.engine,
                f"{result.usage.cpu_seconds:.2f}",
                f"{result.net_cpu_seconds:.2f}",
                f"{result.usage.wall_seconds:.2f}",
                f"{result.net_wall_seconds:.2f}",
                f"{result.usage.peak_mib:,.0f}",
                f"{result.rate:,.0f}" if result.rate else _NONE,
                ratio(result.rate, peer_rate),
            ]
            for result in results
        ),
    )


def growth(series: dict[str, list[Result]]) -> str:
    """Peak memory by source and input size, against each source's first result."""
    return table(
        ["Source", "Rows", "CPU s", "Wall s", "Peak RSS MiB", "Rows per CPU s", "RSS growth"],
        (
            [
                source,
                f"{result.rows:,}",
                f"{result.usage.cpu_seconds:.2f}",
                f"{result.usage.wall_seconds:.2f}",
                f"{result.usage.peak_mib:,.0f}",
                f"{result.rate:,.0f}" if result.rate else _NONE,
                _NONE if result is results[0] else f"{result.usage.peak_mib / results[0].usage.peak_mib:.2f}x",
            ]
            for source, results in series.items()
            for result in results
        ),
    )


def steps(usages: dict[str, Usage]) -> str:
    return table(
        ["Step", "CPU s", "Wall s", "Peak RSS MiB"],
        (
            [step, f"{usage.cpu_seconds:.2f}", f"{usage.wall_seconds:.2f}", f"{usage.peak_mib:,.0f}"]
            for step, usage in usages.items()
        ),
    )


def _cpu_model() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    return next((line.split(":", 1)[1].strip() for line in lines if line.startswith("model name")), platform.machine())


def machine() -> str:
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return f"{_cpu_model()}, {CORES} cores, {memory_gib:.0f} GiB, {platform.system()} {platform.release()}"
