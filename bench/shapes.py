"""JSON of other shapes than the clicks, to show what a decoder's speed depends on."""

import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import polars

from bench import clicks, inputs, report
from bench.common import BenchError
from bench.contest import Entrant, contest
from bench.context import Context
from bench.engines import duck, freshet
from bench.job import OUTPUT, Job
from bench.verify import Fingerprint, fingerprint, require_rows

_WIDTH, _DEPTH = 500, 16
_KINDS = ("BIGINT", "DOUBLE", "STRING", "BOOLEAN")

Record = dict[str, object]


@dataclass(frozen=True)
class Shape:
    name: str
    rows: int
    # As DuckDB is told them.
    columns: dict[str, str]
    records: Callable[[int, random.Random], Iterator[Record]]


def _value(kind: str, rng: random.Random) -> object:
    number = rng.getrandbits(20)
    return {"BIGINT": number, "DOUBLE": number / 100, "STRING": f"v{number % 1000}", "BOOLEAN": number % 2 == 0}[kind]


_WIDE = {f"field_{number:03}": _KINDS[number % len(_KINDS)] for number in range(_WIDTH)}


def _wide(rows: int, rng: random.Random) -> Iterator[Record]:
    return ({name: _value(kind, rng) for name, kind in _WIDE.items()} for _ in range(rows))


def _nested_type(depth: int) -> str:
    return f"STRUCT(size BIGINT, label STRING{f', child {_nested_type(depth - 1)}' if depth > 1 else ''})"


def _nested(rows: int, rng: random.Random) -> Iterator[Record]:
    def level(depth: int) -> Record:
        own = {"size": _value("BIGINT", rng), "label": _value("STRING", rng)}
        return own | {"child": level(depth - 1)} if depth > 1 else own

    return ({"id": number, "root": level(_DEPTH)} for number in range(rows))


def _shuffled(rows: int, rng: random.Random) -> Iterator[Record]:
    for line in clicks.lines(range(rows), rng):
        members = list(json.loads(line).items())
        rng.shuffle(members)
        yield dict(members)


_SHAPES = [
    Shape("wide", 50_000, _WIDE, _wide),
    Shape("nested", 500_000, {"id": "BIGINT", "root": _nested_type(_DEPTH)}, _nested),
    Shape("shuffled", 1_000_000, clicks.COLUMNS, _shuffled),
]


def _write(shape: Shape, rows: int, catalog: Path) -> None:
    table, records = catalog / "web" / "clicks", shape.records(rows, random.Random(clicks.SEED))
    table.mkdir(parents=True)
    for part in range(clicks.PARTS):
        with (table / f"part-{part:03}.jsonl").open("w", encoding="utf-8") as out:
            for _ in range(part, rows, clicks.PARTS):
                out.write(json.dumps(next(records), ensure_ascii=False, separators=(",", ":")) + "\n")


def _require_parquet(directory: Path, expected: Fingerprint) -> None:
    if fingerprint(polars.scan_parquet(directory / "*").select(expected.columns)) != expected:
        raise BenchError(f"wrong output in {directory}")


def _compare(context: Context, shape: Shape) -> str:
    rows = context.scaled(shape.rows)
    catalog = inputs.cached(f"{shape.name}-{rows}", __file__, partial(_write, shape, rows))
    files, entrants = clicks.files(catalog), []
    expected = fingerprint(polars.scan_ndjson(files))
    if "freshet" in context.engines:
        check = partial(require_rows, OUTPUT / "default" / "clicks", expected)
        entrants.append(Entrant("Freshet", Job(f"Freshet, {shape.name}", freshet.copy(context.binary, catalog), check)))
    if "duckdb" in context.engines:
        sink = OUTPUT / "clicks"
        command, check = duck.convert(files, shape.columns, sink), partial(_require_parquet, sink, expected)
        entrants.append(Entrant("DuckDB", Job(f"DuckDB, {shape.name}", command, check), duck.start_up()))
    size = sum(path.stat().st_size for path in files)
    table = report.comparison(contest(entrants, rows, context.repeat))
    return f"{shape.name.capitalize()}: {rows:,} rows ({size / 1e6:,.0f} MB).\n\n{table}"


def run(context: Context) -> str:
    return "\n\n".join(_compare(context, shape) for shape in _SHAPES)
