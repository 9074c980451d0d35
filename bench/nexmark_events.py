"""Nexmark's input: events from the program in nexmark/, and q13's side table."""

import subprocess
import zlib
from dataclasses import dataclass
from pathlib import Path

from bench import inputs
from bench.common import BENCH, WORK
from bench.kafka import Broker

PARTITIONS = 4
SIDE_ROWS = 10_000

_CRATE = BENCH / "nexmark"


@dataclass(frozen=True)
class Events:
    count: int
    # Its name changes with the generator.
    folder: Path

    @property
    def files(self) -> list[Path]:
        return [self.folder / f"part-{part}.jsonl" for part in range(PARTITIONS)]

    @property
    def side_input(self) -> Path:
        return self.folder / "side_input.csv"

    @property
    def topic(self) -> str:
        return f"nexmark_{self.count}"

    def load(self, broker: Broker) -> str:
        """Gives the address at which the topic now is."""
        broker.load(self.topic, self.files)
        return broker.address


def generate(count: int) -> Events:
    def write(folder: Path) -> None:
        events = Events(count, folder)
        build = ["--quiet", "--release", "--locked", "--target-dir", str(WORK / "nexmark-target")]
        subprocess.run(["cargo", "run", *build, "--", str(count), *events.files], cwd=_CRATE, check=True)
        events.side_input.write_text("".join(f"{key},{key}\n" for key in range(SIDE_ROWS)))

    locked = zlib.crc32((_CRATE / "Cargo.lock").read_bytes())
    return Events(count, inputs.cached(f"nexmark-{count}-{locked:08x}", _CRATE / "src" / "main.rs", write))
