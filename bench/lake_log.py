"""Watches the commits of a table in a lake from outside, never by Freshet's route."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from deltalake import DeltaTable
from pyarrow import fs  # type: ignore[import-untyped]

from bench import delta_log
from bench.lake import Format, Table
from bench.lake_servers import REGION

# Upkeep of a Hudi table that merges on read completes under other endings.
_COMPLETED = ".deltacommit"


class Tail(Protocol):
    """Reads the commits that follow the table's present one."""

    @property
    def version(self) -> int: ...

    def next_commit(self) -> int | None:
        """The rows that the next commit wrote, upkeep aside. None while there is no such commit."""


class _Disk:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)

    def names(self) -> list[str]:
        # Making a Path of each name would slow the polling.
        return os.listdir(self._folder)  # noqa: PTH208

    def read(self, name: str) -> bytes:
        return (self._folder / name).read_bytes()


class _S3:
    def __init__(self, table: Table, folder: str) -> None:
        servers = table.servers
        self._folder = folder.removeprefix("s3://")
        self._files = fs.S3FileSystem(
            access_key=servers.key, secret_key=servers.secret, region=REGION, endpoint_override=servers.s3
        )

    def names(self) -> list[str]:
        return [file.base_name for file in self._files.get_file_info(fs.FileSelector(self._folder))]

    def read(self, name: str) -> bytes:
        with self._files.open_input_stream(f"{self._folder}/{name}") as file:
            return bytes(file.read())


def _folder(table: Table, name: str) -> _Disk | _S3:
    folder = f"{table.location}/{name}"
    return _S3(table, folder) if table.is_on_s3 else _Disk(folder)


class _Delta:
    def __init__(self, table: Table) -> None:
        self._log = _folder(table, "_delta_log")
        self.version = DeltaTable(table.location, storage_options=table.storage_options).version()

    def next_commit(self) -> int | None:
        try:
            commit = self._log.read(delta_log.entry_name(self.version + 1))
        except FileNotFoundError:
            return None
        self.version += 1
        return delta_log.rows_written(commit)


class _Hudi:
    def __init__(self, table: Table) -> None:
        self._timeline = _folder(table, ".hoodie")
        self.version = max(self._instants(), default=0)

    def _instants(self) -> list[int]:
        return [int(name.removesuffix(_COMPLETED)) for name in self._timeline.names() if name.endswith(_COMPLETED)]

    def next_commit(self) -> int | None:
        if not (later := [instant for instant in self._instants() if instant > self.version]):
            return None
        self.version = min(later)
        partitions = json.loads(self._timeline.read(f"{self.version}{_COMPLETED}"))["partitionToWriteStats"].values()
        # `numWrites` would count the rows that a new base file only carries over.
        return sum(file["numInserts"] + file["numUpdateWrites"] for files in partitions for file in files)


class _Iceberg:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._files = _folder(table, "metadata")
        self._loaded = table.servers.ask_catalog("GET", table.rest_path)
        self.version: int = self._metadata()["last-sequence-number"]

    def _may_be_stale(self) -> bool:
        """Polling the catalog would take CPU from Freshet. It writes a file, numbered in order, before each commit."""
        if self._table.is_on_s3:
            # Listing costs as much there.
            return True
        latest = max(name for name in self._files.names() if name.endswith(".metadata.json"))
        return not self._loaded["metadata-location"].endswith(latest)

    def _metadata(self) -> Any:
        if self._may_be_stale():
            self._loaded = self._table.servers.ask_catalog("GET", self._table.rest_path)
        return self._loaded["metadata"]

    def next_commit(self) -> int | None:
        # The current snapshot alone would not do: upkeep may have followed the commit since the last look.
        summaries = {snapshot["sequence-number"]: snapshot["summary"] for snapshot in self._metadata()["snapshots"]}
        if not (later := [number for number in summaries if number > self.version]):
            return None
        self.version = min(later)
        summary = summaries[self.version]
        return 0 if summary["operation"] == "replace" else int(summary.get("added-records", 0))


_TAILS: dict[Format, Callable[[Table], Tail]] = {
    Format.DELTA: _Delta,
    Format.HUDI_MERGE_ON_READ: _Hudi,
    Format.ICEBERG: _Iceberg,
}


def tail(table: Table) -> Tail:
    return _TAILS[table.format](table)
