"""The `lake-appends` case: what appending to Hudi and Iceberg costs, next to Delta."""

import statistics
from functools import partial
from pathlib import Path

import polars

from bench import clicks, job, lake, lake_verify, report
from bench.context import Context
from bench.engines import freshet
from bench.lake import Format
from bench.verify import fingerprint

_OTHERS = (Format.HUDI_COPY_ON_WRITE, Format.ICEBERG)
_FORMATS = (Format.DELTA, *_OTHERS)
_CPU_TARGET = 1.3


def run(context: Context) -> str:
    catalog = clicks.generate(context.rows)
    expected = fingerprint(polars.scan_ndjson(clicks.files(catalog)))
    sizes: dict[Format, list[int]] = {each: [] for each in _FORMATS}

    def check(table: lake.Table) -> None:
        lake_verify.require_rows(table, expected)
        files = (path for path in Path(table.location).rglob("*") if path.is_file())
        sizes[table.format].append(sum(path.stat().st_size for path in files))
        table.unregister()

    tables = [lake.new_table(each, lake.DISK, context.servers) for each in _FORMATS]
    jobs = [freshet.into_lake(context.binary, catalog, table, partial(check, table)) for table in tables]
    usages = dict(zip(_FORMATS, job.run(jobs, context.repeat), strict=True))
    costs = report.table(
        ["Format", "CPU s", "Wall s", "Peak RSS MiB", "MB on disk"],
        (
            [
                each,
                f"{usage.cpu_seconds:.2f}",
                f"{usage.wall_seconds:.2f}",
                f"{usage.peak_mib:,.0f}",
                report.number(statistics.median(sizes[each]) / 1e6),
            ]
            for each, usage in usages.items()
        ),
    )
    delta = usages[Format.DELTA].cpu_seconds
    targets = [
        report.under(_CPU_TARGET, f"CPU time over Delta's, {each}", usages[each].cpu_seconds, delta) for each in _OTHERS
    ]
    return (
        f"Freshet alone. {context.rows:,} JSON rows in {clicks.PARTS} files, to a new table on the local disk. "
        f"The CPU of Iceberg's catalog is not counted.\n\n{costs}\n\n" + "\n".join(targets)
    )
