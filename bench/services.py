"""The benchmarks' own servers."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from bench.common import REPOSITORY, WORK


def _call(command: str, name: str) -> str:
    # A state directory of its own leaves the tests' servers alone.
    environment = os.environ | {"FRESHET_SERVICES_DIR": str(WORK / "services")}
    script = REPOSITORY / "scripts" / "services"
    return subprocess.run(
        [script, command, name], env=environment, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


@contextmanager
def running(name: str) -> Iterator[dict[str, str]]:
    """An empty server, stopped on the way out. Gives the variables that say where it is."""
    # A killed run may have left one behind, with half its data.
    _call("stop", name)
    try:
        _call("start", name)
        yield dict(line.removeprefix("export ").split("=", 1) for line in _call("env", name).splitlines())
    finally:
        _call("stop", name)
