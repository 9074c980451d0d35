"""Generated input, kept between runs."""

import shutil
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

from bench.common import WORK, progress


def cached(name: str, generator: str | Path, write: Callable[[Path], None]) -> Path:
    """The directory that `write` fills, once for each `name` and each text of the source file `generator`."""
    # Editing the generator must not leave stale input in use.
    directory = WORK / "input" / f"{name}-{zlib.crc32(Path(generator).read_bytes()):08x}"
    if not directory.exists():
        progress(f"generating {name}")
        partial = directory.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        write(partial)
        partial.rename(directory)
    return directory


def warm(files: Iterable[Path]) -> None:
    """Reads `files` into the page cache. Otherwise the engine that runs first would pay for the disk."""
    for path in files:
        with path.open("rb") as source:
            while source.read(1 << 20):
                pass
