"""The `clicks` workload: append-only JSON events of about 335 bytes. The same row count gives the same bytes."""

import json
import random
import shutil
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import lru_cache
from pathlib import Path

from bench import inputs
from bench.common import CORES, WORK

PARTS = 4
SEED = 1

# The types that Freshet infers, in Flink's spelling. The peers are told them.
COLUMNS = {
    "event_id": "BIGINT",
    "user_id": "BIGINT",
    "session": "STRING",
    "kind": "STRING",
    "at": "STRING",
    "url": "STRING",
    "search": "STRING",
    "price": "DOUBLE",
    "member": "BOOLEAN",
    "device": "ROW(agent STRING, width BIGINT)",
    "country": "STRING",
    "tags": "STRING ARRAY",
}


def _weighted(weights: dict[str | None, int]) -> list[str]:
    """Each value as JSON, repeated so that a uniform pick follows the weights."""
    return [json.dumps(value, ensure_ascii=False) for value, weight in weights.items() for _ in range(weight)]


_KINDS = _weighted({"view": 6, "click": 3, "cart": 1, "buy": 1})
# Mostly null; the rest bring escapes and multi-byte characters.
_SEARCHES = _weighted({None: 7, "pâte à choux": 1, '12" skillet': 1, "電子書": 1})
_MEMBERS = ["true"] * 3 + ["false"] * 7
_COUNTRIES = ["AR", "AU", "CA", "EG", "ES", "GB", "ID", "KR", "PL", "US"]
_TAGS = [f'"t{number}"' for number in range(40)]
_DEVICES = [
    f'{{"agent":"Mozilla/5.0 {agent}","width":{width}}}'
    for agent in (
        "(X11; Linux aarch64; rv:140.0) Gecko/20100101 Firefox/140.0",
        "(iPad; CPU OS 18_5 like Mac OS X) Version/18.5 Safari/604",
        "(Linux; Android 15; Pixel 9) Chrome/138.0.0.0",
    )
    for width in (412, 1024, 2560)
]


@lru_cache(maxsize=16)
def _clock(second: int) -> str:
    return str(datetime(2026, 1, 1) + timedelta(seconds=second))


def lines(ids: range, rng: random.Random) -> Iterator[str]:
    # Formatting text around random() is several times quicker than json.dumps and randrange.
    unit, bits = rng.random, rng.getrandbits
    for event_id in ids:
        # Fifty events a second, out of order by up to two seconds.
        second, milli = divmod(event_id * 20 + int(unit() * 2000), 1000)
        tags = ",".join([_TAGS[int(unit() * len(_TAGS))] for _ in range(bits(2))])
        yield (
            f'{{"event_id":{event_id},"user_id":{int(unit() * 2_000_000)},"session":"{bits(64):016x}",'
            f'"kind":{_KINDS[int(unit() * len(_KINDS))]},"at":"{_clock(second)}.{milli:03}",'
            f'"url":"https://shop.example/p/{int(unit() * 100_000)}?ref={int(unit() * 50)}",'
            f'"search":{_SEARCHES[int(unit() * len(_SEARCHES))]},"price":{int(100 + unit() * 99_900) / 100},'
            f'"member":{_MEMBERS[int(unit() * len(_MEMBERS))]},"device":{_DEVICES[int(unit() * len(_DEVICES))]},'
            f'"country":"{_COUNTRIES[int(unit() * len(_COUNTRIES))]}","tags":[{tags}]}}\n'
        )


def _table(catalog: Path) -> Path:
    return catalog / "web" / "clicks"


def _write_part(catalog: Path, rows: int, part: int) -> None:
    ids = range(rows * part // PARTS, rows * (part + 1) // PARTS)
    with (_table(catalog) / f"part-{part:03}.jsonl").open("w", encoding="utf-8") as out:
        out.writelines(lines(ids, random.Random(f"{SEED}/{part}")))


def files(catalog: Path) -> list[Path]:
    return sorted(_table(catalog).glob("*.jsonl"))


def generate(rows: int) -> Path:
    """A filesystem catalog whose table web.clicks has `rows` rows, made once and left in the page cache."""

    def write(catalog: Path) -> None:
        _table(catalog).mkdir(parents=True)
        with ProcessPoolExecutor(min(PARTS, CORES)) as pool:
            for written in [pool.submit(_write_part, catalog, rows, part) for part in range(PARTS)]:
                written.result()

    catalog = inputs.cached(f"clicks-{rows}", __file__, write)
    inputs.warm(files(catalog))
    return catalog


@contextmanager
def repeated(catalog: Path, copies: int) -> Iterator[Path]:
    """A catalog that holds each of `catalog`'s files `copies` times, as hard links."""
    larger = WORK / "input" / "repeated"
    shutil.rmtree(larger, ignore_errors=True)
    _table(larger).mkdir(parents=True)
    try:
        for copy in range(copies):
            for path in files(catalog):
                (_table(larger) / f"copy-{copy:03}-{path.name}").hardlink_to(path)
        yield larger
    finally:
        shutil.rmtree(larger)
