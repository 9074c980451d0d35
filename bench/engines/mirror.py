"""Freshet, keeping one keyed table in step with a folder that grows."""

import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.common import WORK, BenchError, literal
from bench.delta_log import Tail
from bench.job import OUTPUT
from bench.measure import LOG, Usage, failure, measure

_WAREHOUSE = OUTPUT / "warehouse"
_CATALOG = OUTPUT / "source"
TABLE = _WAREHOUSE / "default" / "t"

_POLL_SECONDS = 0.0002
_PATIENCE_SECONDS = 300


class Running:
    """A live pipeline."""

    def __init__(self, process: subprocess.Popen[bytes], tail: Tail) -> None:
        self._process = process
        self.tail = tail

    def wait_for(self, rows: int) -> None:
        """Returns once the log shows `rows` more rows, in however many commits."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        seen = 0
        while seen < rows:
            if (written := self.tail.next_commit()) is not None:
                seen += written
            elif (status := self._process.poll()) is not None:
                raise failure("freshet run", status)
            elif time.monotonic() > deadline:
                raise BenchError(f"only {seen:,} of {rows:,} rows reached {TABLE} in {_PATIENCE_SECONDS} s; see {LOG}")
            else:
                time.sleep(_POLL_SECONDS)
        if seen > rows:
            raise BenchError(f"a change of {rows:,} rows wrote {seen:,} to {TABLE}, by version {self.tail.version}")


class Mirror:
    def __init__(self, binary: Path, source: str, source_format: str, poll_interval: str = "250ms") -> None:
        self._binary = binary
        self._source = source
        self._catalog_options = (
            f"type=filesystem, path={literal(_CATALOG)}, format={literal(source_format)}, "
            f"'source.monitor-interval'={literal(poll_interval)}"
        )
        self._folder = _CATALOG.joinpath(*source.split("."))
        self._folder.mkdir(parents=True)
        self._files = 0

    def add(self, file: Path) -> Path:
        """Makes `file` appear, whole and at once, as the last of the source's files."""
        self._files += 1
        link = self._folder / f"{self._files:06}{file.suffix}"
        link.hardlink_to(file)
        return link

    def _command(self, table_options: str, *flags: str) -> list[str]:
        script = OUTPUT / "pipeline.sql"
        script.write_text(
            f"CREATE CATALOG IF NOT EXISTS src WITH ({self._catalog_options});\n"
            f"CREATE TABLE IF NOT EXISTS t (PRIMARY KEY (id) NOT ENFORCED) {table_options} "
            f"AS TABLE src.{self._source};\n",
            encoding="utf-8",
        )
        return [str(self._binary), "run", "--warehouse", str(_WAREHOUSE), *flags, str(script)]

    def catch_up(self, *flags: str) -> Usage:
        """Runs a one-shot process, with the default checkpoint interval."""
        return measure(self._command("", "--once", *flags))

    @contextmanager
    def running(self, checkpoint_interval: str) -> Iterator[Running]:
        """Keeps the pipeline running. The table must exist."""
        command = self._command(f"WITH ('checkpoint.interval'={literal(checkpoint_interval)})")
        tail = Tail(TABLE)
        with (
            LOG.open("wb") as log,
            subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=WORK) as process,
        ):
            try:
                yield Running(process, tail)
                process.terminate()
                if (status := process.wait(_PATIENCE_SECONDS)) != 0:
                    raise failure("freshet run", status)
            finally:
                process.kill()
