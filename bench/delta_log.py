"""Watches a Delta table's folder from outside while it is written."""

import json
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from deltalake import DeltaTable


def entry_name(version: int) -> str:
    return f"{version:020}.json"


def _entry(table: Path, version: int) -> Path:
    return table / "_delta_log" / entry_name(version)


def _new_files(commit: bytes) -> list[dict[str, Any]]:
    actions = [json.loads(line) for line in commit.splitlines() if line]
    # A file whose deletion vector changes is removed and added again, with all of its rows counted.
    removed = {action["remove"]["path"] for action in actions if "remove" in action}
    added = [action["add"] for action in actions if "add" in action]
    return [add for add in added if add["dataChange"] and add["path"] not in removed]


def rows_written(commit: bytes) -> int:
    """Compaction aside."""
    return sum(json.loads(add["stats"])["numRecords"] for add in _new_files(commit))


def added_files(table: Path, version: int) -> list[Path]:
    """The files of the rows that a commit wrote, compaction aside."""
    return [table / unquote(add["path"]) for add in _new_files(_entry(table, version).read_bytes())]


class Tail:
    """Reads the commits that follow the table's present version."""

    def __init__(self, table: Path) -> None:
        self._table = table
        self.version = DeltaTable(table).version()

    def next_commit(self) -> int | None:
        """The rows that the next commit wrote, compaction aside. None while there is no such commit."""
        try:
            commit = _entry(self._table, self.version + 1).read_bytes()
        except FileNotFoundError:
            return None
        self.version += 1
        return rows_written(commit)


class Watch:
    """Notes when each commit after the table's present version is first seen, without reading it."""

    def __init__(self, table: Path) -> None:
        self._table = table
        self._version = DeltaTable(table).version()
        self.seen: dict[int, float] = {}

    def poll(self) -> bool:
        """Whether there was a new one."""
        before = self._version
        while _entry(self._table, self._version + 1).exists():
            self._version += 1
            self.seen[self._version] = time.monotonic()
        return self._version > before


@dataclass(frozen=True)
class Census:
    version: int
    live_files: int
    # All but the log: live and replaced data files, deletion vectors and whatever else the writer keeps there.
    files_on_disk: int
    log_files: int
    log_bytes: int


def _sizes(directory: Path) -> dict[Path, int]:
    sizes = {}
    for path in directory.rglob("*"):
        # The writer may be cleaning up.
        with suppress(FileNotFoundError):
            if path.is_file():
                sizes[path] = path.stat().st_size
    return sizes


def census(table: Path) -> Census:
    sizes = _sizes(table)
    log = [size for path, size in sizes.items() if path.is_relative_to(table / "_delta_log")]
    snapshot = DeltaTable(table)
    return Census(snapshot.version(), len(snapshot.file_uris()), len(sizes) - len(log), len(log), sum(log))
