"""Freshet, keeping one keyed table in step with a folder that grows."""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench import delta_log, lake, lake_log
from bench.common import WORK, BenchError, literal
from bench.job import OUTPUT
from bench.measure import LOG, Usage, failure, measure

_WAREHOUSE = OUTPUT / "warehouse"
_CATALOG = OUTPUT / "source"
TABLE = _WAREHOUSE / "default" / "t"

_POLL_SECONDS = 0.0002
# A server that is asked without a pause takes a core from Freshet.
_S3_POLL_SECONDS = 0.005
_PATIENCE_SECONDS = 300


class Running:
    """A live pipeline."""

    def __init__(self, process: subprocess.Popen[bytes], tail: lake_log.Tail, where: str, pause: float) -> None:
        self._process = process
        self._tail = tail
        self._where = where
        self._pause = pause

    @property
    def version(self) -> int:
        """That of the last commit that was seen."""
        return self._tail.version

    def wait_for(self, rows: int) -> None:
        """Returns once the log shows `rows` more rows, in however many commits."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        seen = 0
        while seen < rows:
            if (written := self._tail.next_commit()) is not None:
                seen += written
            elif (status := self._process.poll()) is not None:
                raise failure("freshet run", status)
            elif time.monotonic() > deadline:
                raise BenchError(
                    f"only {seen:,} of {rows:,} rows reached {self._where} in {_PATIENCE_SECONDS} s; see {LOG}"
                )
            else:
                time.sleep(self._pause)
        if seen > rows:
            raise BenchError(f"a change of {rows:,} rows wrote {seen:,} to {self._where}, by version {self.version}")


class Mirror:
    def __init__(
        self,
        binary: Path,
        source: str,
        source_format: str,
        poll_interval: str = "250ms",
        target: lake.Table | None = None,
    ) -> None:
        """Without a `target`, the table is TABLE."""
        self._target = target
        self._binary = binary
        self._source = source
        self._catalog_options = (
            f"type=filesystem, path={literal(_CATALOG)}, format={literal(source_format)}, "
            f"'source.monitor-interval'={literal(poll_interval)}"
        )
        self._folder = _CATALOG.joinpath(*source.split("."))
        self._folder.mkdir(parents=True)
        self._files = 0

    def stage(self, events: bytes) -> Path:
        """A file of `events` for the next `add`."""
        file = OUTPUT / f"change-{self._files}.jsonl"
        file.write_bytes(events)
        # delta-rs does not sync, and Freshet's commit would wait for the disk to take what it left.
        os.sync()
        return file

    def add(self, file: Path) -> Path:
        """Makes `file` appear, whole and at once, as the last of the source's files."""
        self._files += 1
        link = self._folder / f"{self._files:06}{file.suffix}"
        link.hardlink_to(file)
        return link

    def _command(self, table_options: list[str], *flags: str) -> list[str]:
        name, create_lake = "t", ""
        if target := self._target:
            name, create_lake = target.name, f"{target.create_catalog};\n"
            table_options = [target.options, *table_options]
        with_options = f"WITH ({', '.join(table_options)})" if table_options else ""
        script = OUTPUT / "pipeline.sql"
        script.write_text(
            f"CREATE CATALOG IF NOT EXISTS src WITH ({self._catalog_options});\n"
            f"{create_lake}CREATE TABLE IF NOT EXISTS {name} (PRIMARY KEY (id) NOT ENFORCED) {with_options} "
            f"AS TABLE src.{self._source};\n",
            encoding="utf-8",
        )
        return [str(self._binary), "run", "--warehouse", str(_WAREHOUSE), *flags, str(script)]

    def catch_up(self, *flags: str) -> Usage:
        """Runs a one-shot process, with the default checkpoint interval."""
        return measure(self._command([], "--once", *flags))

    @contextmanager
    def running(self, checkpoint_interval: str) -> Iterator[Running]:
        """Keeps the pipeline running. The table must exist."""
        command = self._command([f"'checkpoint.interval'={literal(checkpoint_interval)}"])
        target = self._target
        tail = lake_log.tail(target) if target else delta_log.Tail(TABLE)
        where = target.location if target else str(TABLE)
        pause = _S3_POLL_SECONDS if target and target.is_on_s3 else _POLL_SECONDS
        with (
            LOG.open("wb") as log,
            subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=WORK) as process,
        ):
            try:
                yield Running(process, tail, where, pause)
                process.terminate()
                if (status := process.wait(_PATIENCE_SECONDS)) != 0:
                    raise failure("freshet run", status)
            finally:
                process.kill()
