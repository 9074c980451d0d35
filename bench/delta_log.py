"""Watches a Delta table's folder from outside while it is written."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from deltalake import DeltaTable


def _new_rows(commit: bytes) -> int:
    actions = [json.loads(line) for line in commit.splitlines() if line]
    # A file whose deletion vector changes is removed and added again, with all of its rows counted.
    removed = {action["remove"]["path"] for action in actions if "remove" in action}
    added = [action["add"] for action in actions if "add" in action]
    return sum(
        json.loads(add["stats"])["numRecords"] for add in added if add["dataChange"] and add["path"] not in removed
    )


class Tail:
    """Reads the commits that follow the table's present version."""

    def __init__(self, table: Path) -> None:
        self._log = table / "_delta_log"
        self.version = DeltaTable(table).version()

    def next_commit(self) -> int | None:
        """The rows that the next commit wrote, compaction aside. None while there is no such commit."""
        try:
            commit = (self._log / f"{self.version + 1:020}.json").read_bytes()
        except FileNotFoundError:
            return None
        self.version += 1
        return _new_rows(commit)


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
