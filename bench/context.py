"""What a case is given."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from bench import kafka, lake_servers


@dataclass
class Context:
    binary: Path
    rows: int
    scale: float
    # None leaves each timed case its own length.
    seconds: int | None
    repeat: int
    engines: set[str]
    cleanup: ExitStack
    # Nexmark's; none means all.
    queries: list[str]
    rerun_flink: bool
    referee: bool
    versions: list[str] = field(default_factory=list)

    def scaled(self, size: int) -> int:
        return max(1, round(size * self.scale))

    @cached_property
    def broker(self) -> kafka.Broker:
        self.versions.append(kafka.version())
        return self.cleanup.enter_context(kafka.broker())

    @cached_property
    def servers(self) -> lake_servers.Servers:
        return self.cleanup.enter_context(lake_servers.running())
