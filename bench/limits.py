"""Peak memory under a small memory limit, with input that is as large as each of the other limits allows."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import polars

from bench import inputs, report
from bench.context import Context
from bench.engines import freshet
from bench.job import OUTPUT, Job, expect
from bench.job import run as run_jobs

_LIMIT_MIB = 256
_LIMIT = ["--memory-limit", f"{_LIMIT_MIB}MiB"]
# Each leaves room for the text around it.
_RECORD_BYTES, _STATEMENT_BYTES = 2**24 - 100, 2**20 - 100
_DEPTH, _COLUMNS = 64, 2000

Record = dict[str, object]


def _nested(depth: int) -> Record:
    return {"a": _nested(depth - 1) if depth > 1 else 1}


@dataclass(frozen=True)
class Extreme:
    name: str
    rows: int
    # A row's members besides its id.
    members: Callable[[int], Record]


_EXTREMES = [
    Extreme("Strings of 16 MiB", 20, lambda row: {"a": f"{row:04}" * (_RECORD_BYTES // 4)}),
    Extreme("Arrays of 16 MiB, of one-digit numbers", 8, lambda row: {"a": [row] * (_RECORD_BYTES // 2)}),
    Extreme("Nesting of 64", 100_000, lambda _: _nested(_DEPTH)),
    Extreme("2,000 columns", 5000, lambda row: {f"c{column}": row + column for column in range(1, _COLUMNS)}),
    Extreme("2,000 columns, two in each row", 100_000, lambda row: {f"c{row % (_COLUMNS - 1)}": row}),
]


def _lines(extreme: Extreme) -> Iterator[str]:
    for row in range(extreme.rows):
        yield json.dumps({"id": row} | extreme.members(row), separators=(",", ":")) + "\n"


def _write(extreme: Extreme, catalog: Path) -> None:
    (catalog / "web").mkdir()
    with (catalog / "web" / "clicks.jsonl").open("w", encoding="utf-8") as out:
        out.writelines(_lines(extreme))


def _ids(table: Path) -> list[int]:
    return sorted(polars.scan_parquet(table / "*.parquet").select("id").collect()["id"])


def _job(name: str, command: list[str], rows: int) -> Job:
    return Job(name, [*command, *_LIMIT], expect(list(range(rows)), _ids, OUTPUT / "default" / "clicks"))


def _from_files(binary: Path, number: int, extreme: Extreme) -> Job:
    catalog = inputs.cached(f"limits-{number}", __file__, partial(_write, extreme))
    return _job(extreme.name, freshet.copy(binary, catalog), extreme.rows)


def _from_values(binary: Path) -> Job:
    rows = _STATEMENT_BYTES // len("(99999,'x'),")
    values = ",".join(f"({row},'x')" for row in range(rows))

    def write(folder: Path) -> None:
        (folder / "a.sql").write_text(f"CREATE TABLE clicks (id INT, a STRING); INSERT INTO clicks VALUES {values}")

    script = inputs.cached("limits-values", __file__, write) / "a.sql"
    return _job("1 MiB of `VALUES`", [str(binary), "sql", "--warehouse", str(OUTPUT), "-f", str(script)], rows)


def run(context: Context) -> str:
    jobs = [_from_files(context.binary, number, extreme) for number, extreme in enumerate(_EXTREMES)]
    jobs.append(_from_values(context.binary))
    usages = dict(zip((job.label for job in jobs), run_jobs(jobs, context.repeat), strict=True))
    peak = max(usage.peak_mib for usage in usages.values())
    return f"Freshet alone, with a memory limit of {_LIMIT_MIB} MiB.\n\n{report.steps(usages)}\n\n" + report.under(
        1, "The highest peak RSS over the limit", peak, _LIMIT_MIB
    )
