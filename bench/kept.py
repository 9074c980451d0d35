"""Results that are dear to get, kept between runs under everything that they depend on."""

import hashlib
import json
from collections.abc import Callable
from typing import Any

from bench.common import WORK

_FOLDER = WORK / "kept"


def get(name: str, depends_on: object, compute: Callable[[], Any], anew: bool = False) -> tuple[Any, bool]:
    """The result, as JSON gives it back, and whether an earlier run left it."""
    key = hashlib.sha256(json.dumps(depends_on, sort_keys=True).encode()).hexdigest()[:16]
    file = _FOLDER / f"{name}-{key}.json"
    reused = file.exists() and not anew
    if not reused:
        _FOLDER.mkdir(exist_ok=True)
        partial = file.with_suffix(".partial")
        partial.write_text(json.dumps({"result": compute(), "depends_on": depends_on}, indent=1))
        partial.replace(file)
    return json.loads(file.read_text())["result"], reused
