"""`freshet serve`, with its default settings, seen from outside."""

import json
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from bench.common import WORK, BenchError
from bench.job import OUTPUT
from bench.measure import LOG, failure
from bench.process import Process

_WAREHOUSE = OUTPUT / "warehouse"
_PIPELINES = OUTPUT / "pipelines"
_LISTENING = re.compile(r"listening: SQL on postgres://127\.0\.0\.1:(\d+), HTTP on http://127\.0\.0\.1:(\d+)")
_PATIENCE_SECONDS = 300


def table(name: str) -> Path:
    return _WAREHOUSE / "default" / name


class Daemon:
    def __init__(self, child: subprocess.Popen[bytes], log: Path) -> None:
        self._log = log
        self._child = child
        self.process = Process(child.pid)
        self.wait_until("it listens", lambda: _LISTENING.search(log.read_text(errors="replace")))
        [(self.sql_port, self._http_port)] = [
            (int(sql), int(http)) for sql, http in _LISTENING.findall(log.read_text(errors="replace"))
        ]
        self.wait_until("it is ready", lambda: self._request("/readyz")[0] == HTTPStatus.OK)

    def require_alive(self) -> None:
        if (status := self._child.poll()) is not None:
            raise failure("freshet serve", status, self._log)

    def wait_until(self, what: str, holds: Callable[[], object], pause: float = 0.1) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not holds():
            self.require_alive()
            if time.monotonic() > deadline:
                raise BenchError(f"waited {_PATIENCE_SECONDS} s for freshet serve until {what}; see {self._log}")
            time.sleep(pause)

    def _request(self, path: str, body: str | None = None) -> tuple[int, str]:
        try:
            with closing(HTTPConnection("127.0.0.1", self._http_port, timeout=_PATIENCE_SECONDS)) as connection:
                connection.request("POST" if body else "GET", path, body, {"Content-Type": "application/json"})
                response = connection.getresponse()
                return response.status, response.read().decode()
        except (OSError, HTTPException) as error:
            self.require_alive()
            raise BenchError(f"freshet serve did not answer {path}: {error}; see {self._log}") from error

    def _answer(self, path: str, body: str | None = None) -> str:
        status, text = self._request(path, body)
        if status != HTTPStatus.OK:
            raise BenchError(f"freshet serve answered {body or path} with {status}: {text}")
        return text

    def _execute(self, statement: str) -> dict[str, Any]:
        return dict(json.loads(self._answer("/api/v1/sql", json.dumps({"sql": statement}))))

    def sql(self, statement: str) -> list[list[Any]]:
        return list(self._execute(statement)["rows"])

    def record(self, statement: str) -> dict[str, Any]:
        """Its one row, by the columns' names."""
        answer = self._execute(statement)
        [row] = answer["rows"]
        return dict(zip(answer["columns"], row, strict=True))

    def metrics(self) -> dict[str, float]:
        """By name and labels, as they are printed."""
        lines = (line.rpartition(" ") for line in self._answer("/metrics").splitlines() if not line.startswith("#"))
        return {series: float(value) for series, _, value in lines if series}

    def require_running(self, pipelines: int) -> None:
        """A pipeline that has failed would cost nothing."""
        states = [pipeline["state"] for pipeline in json.loads(self._answer("/api/v1/pipelines"))]
        if states != ["running"] * pipelines:
            raise BenchError(f"{states.count('running')} of {pipelines} pipelines are running; see {self._log}")

    def verify(self, name: str) -> None:
        if (rows := self.sql(f"VERIFY TABLE {name}"))[0][0] != "ok":
            raise BenchError(f"{name} differs from its query: {rows}")


@contextmanager
def serving(binary: Path, statements: list[str], suffix: str = "", flags: Sequence[str] = ()) -> Iterator[Daemon]:
    """A ready daemon with `statements` as its one file. It must drain cleanly on the way out.

    A `suffix` gives it a warehouse, files and a log of its own.
    """
    warehouse, pipelines, log = (path.with_stem(path.stem + suffix) for path in (_WAREHOUSE, _PIPELINES, LOG))
    pipelines.mkdir()
    (pipelines / "bench.sql").write_text("".join(f"{statement};\n" for statement in statements), encoding="utf-8")
    command = [str(binary), "serve", "--warehouse", str(warehouse), "--pipelines", str(pipelines)]
    command += ["--pg-listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0", *flags]
    environment = {name: value for name, value in os.environ.items() if name != "FRESHET_PASSWORD"}
    with (
        log.open("wb") as out,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=out, stderr=out, cwd=WORK, env=environment) as child,
    ):
        try:
            yield Daemon(child, log)
            child.terminate()
            if (status := child.wait(_PATIENCE_SECONDS)) != 0:
                raise failure("freshet serve", status, log)
        finally:
            child.kill()
