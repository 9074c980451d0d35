"""The cases. Each takes a Context and returns its section of the report."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass

from bench import (
    clicks,
    cluster,
    commits,
    databases,
    group,
    idle,
    kafka,
    keys,
    lake_appends,
    lake_requests,
    lake_upserts,
    latency,
    limits,
    nexmark_case,
    orders,
    refresh,
    report,
    shapes,
    soak,
    stateful_checkpoints,
    upsert,
)
from bench.common import CORES, progress
from bench.contest import Entrant, contest
from bench.context import Context
from bench.engines import duck, flink, freshet, mirror
from bench.job import Job, empty_output, run
from bench.measure import Usage, median
from bench.report import Result
from bench.verify import Counts, fingerprint, require_rows

_GROWTH = 10
# Two rows a partition: enough that every reader and writer of a job starts.
_HANDFUL = 2 * clicks.PARTS
_ORDERS = 1_000_000
_KEYS, _KEYS_UPDATED, _KEYS_LIMIT_MIB = 50_000_000, 1_000_000, 1024


def _on_cores(count: int, job: Job) -> Job:
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:count]))
    return Job(f"{job.label}, on cores {cores}", ["taskset", "-c", cores, *job.command], job.check)


def _files(context: Context) -> str:
    catalog = clicks.generate(context.rows)
    counts = Counts(context.rows, context.rows)
    entrants = []
    if "freshet" in context.engines:
        job = freshet.from_files(context.binary, catalog, counts)
        entrants.append(Entrant("Freshet", job))
        if CORES > 1 and shutil.which("taskset"):
            entrants.append(Entrant("Freshet, one core", _on_cores(1, job)))
    if "duckdb" in context.engines:
        entrants.append(Entrant("DuckDB", duck.from_files(catalog, counts), duck.start_up()))
    results = contest(entrants, context.rows, context.repeat)
    rates, walls = {own.engine: own.rate for own in results}, {own.engine: own.net_wall_seconds for own in results}
    size = sum(path.stat().st_size for path in clicks.files(catalog))
    targets = [
        report.at_least(2, "Rows per CPU second over DuckDB's", rates.get("Freshet"), rates.get("DuckDB")),
        report.at_least(1.7, f"{CORES} cores over one", walls.get("Freshet, one core"), walls.get("Freshet")),
    ]
    return (
        f"{context.rows:,} JSON rows ({size / 1e6:,.0f} MB) in {clicks.PARTS} files, to Snappy Parquet. DuckDB's net "
        f"figures leave out starting Python and importing it.\n\n{report.comparison(results)}\n\n" + "\n".join(targets)
    )


def _kafka(context: Context) -> str:
    topic = context.broker.topic(context.rows)
    entrants = []
    if "freshet" in context.engines:
        entrants.append(Entrant("Freshet", freshet.from_kafka(context.binary, topic)))
    if "flink" in context.engines:
        handful = context.broker.topic(_HANDFUL)
        entrants.append(Entrant("Flink", flink.from_kafka(topic), flink.from_kafka(handful)))
        entrants.append(Entrant("Flink, blackhole", flink.into_blackhole(topic), flink.into_blackhole(handful)))
    results = contest(entrants, context.rows, context.repeat)
    rates, peaks = {own.engine: own.rate for own in results}, {own.engine: own.usage.peak_mib for own in results}
    targets = [
        report.at_least(5, "Rows per CPU second over Flink's", rates.get("Freshet"), rates.get("Flink")),
        report.at_least(3, "Over Flink's into its blackhole", rates.get("Freshet"), rates.get("Flink, blackhole")),
        report.under(0.25, "Peak RSS over Flink's", peaks.get("Freshet"), peaks.get("Flink")),
    ]
    return (
        f"{context.rows:,} JSON rows in {clicks.PARTS} partitions ({kafka.COMPRESSION} batches), to Snappy Parquet. "
        f"Flink's net figures leave out the same job on {_HANDFUL} rows. The broker's CPU is not counted.\n\n"
        f"{report.comparison(results)}\n\n" + "\n".join(targets)
    )


def _series(context: Context, jobs: dict[int, Job]) -> list[Result]:
    """Freshet's results for jobs keyed by their row counts."""
    usages = run(list(jobs.values()), context.repeat)
    return [Result("Freshet", rows, usage) for rows, usage in zip(jobs, usages, strict=True)]


def _kafka_series(context: Context, sizes: list[int]) -> list[Result]:
    topics = [context.broker.topic(context.rows, copies) for copies in sizes]
    return _series(context, {topic.counts.rows: freshet.from_kafka(context.binary, topic) for topic in topics})


def _memory(context: Context) -> str:
    rows = context.rows
    catalog = clicks.generate(rows)
    with clicks.repeated(catalog, _GROWTH) as larger:
        inputs = {rows: catalog, rows * _GROWTH: larger}
        jobs = {total: freshet.from_files(context.binary, path, Counts(total, rows)) for total, path in inputs.items()}
        from_files = _series(context, jobs)
    table = report.growth({"files": from_files, "Kafka": _kafka_series(context, [1])})
    return f"Freshet alone. The larger input is the same files, linked {_GROWTH} times.\n\n{table}"


def _kafka_memory(context: Context) -> str:
    table = report.growth({"Kafka": _kafka_series(context, [1, _GROWTH])})
    return f"Freshet alone. The larger topic is the same rows, produced {_GROWTH} times.\n\n{table}"


def _orders(context: Context) -> str:
    rows = context.scaled(_ORDERS)
    workload = orders.generate(rows, rows)
    entrants = []
    if "freshet" in context.engines:
        entrants.append(Entrant("Freshet", freshet.from_orders(context.binary, workload)))
    if "duckdb" in context.engines:
        entrants.append(Entrant("DuckDB", duck.from_orders(workload), duck.start_up()))
    results = contest(entrants, workload.events, context.repeat)
    rates = {result.engine: result.rate for result in results}
    size = sum(path.stat().st_size for path in workload.files)
    return (
        f"{rows:,} rows and {rows:,} changes as Debezium JSON ({size / 1e6:,.0f} MB) in {orders.SHARDS} shards. "
        "Freshet mirrors them into one keyed table. DuckDB only converts the events to Parquet, and its net figures "
        f"leave out starting Python and importing it.\n\n{report.comparison(results)}\n\n"
        + report.at_least(1, "Rows per CPU second over DuckDB's", rates.get("Freshet"), rates.get("DuckDB"))
    )


def _keys(context: Context) -> str:
    loaded, updated = context.scaled(_KEYS), context.scaled(_KEYS_UPDATED)
    workload = keys.generate(loaded, updated)
    steps = {
        f"load {loaded:,} keys": (workload.load, fingerprint(workload.loaded_rows)),
        f"update {updated:,} of them": (workload.update, fingerprint(workload.updated_rows)),
    }
    runs: dict[str, list[Usage]] = {step: [] for step in steps}
    for _ in range(context.repeat):
        with empty_output():
            pipeline = mirror.Mirror(context.binary, keys.TABLE, "parquet")
            for step, (file, expected) in steps.items():
                pipeline.add(file)
                runs[step].append(pipeline.catch_up("--memory-limit", f"{_KEYS_LIMIT_MIB}MiB"))
                progress(f"Freshet, {step}: {runs[step][-1]}")
                require_rows(mirror.TABLE, expected)
    peak = max(usage.peak_mib for usages in runs.values() for usage in usages)
    return (
        f"Freshet alone, with a memory limit of {_KEYS_LIMIT_MIB:,} MiB. Parquet rows of a scattered 63-bit key and a "
        "number. Each step is a one-shot process.\n\n"
        f"{report.steps({step: median(usages) for step, usages in runs.items()})}\n\n"
        + report.under(1, "The highest peak RSS over the limit", peak, _KEYS_LIMIT_MIB)
    )


@dataclass(frozen=True)
class Case:
    summary: str
    engines: set[str]
    run: Callable[[Context], str]
    by_default: bool = True


CASES = {
    "files": Case("JSON files to a table, against DuckDB", {"freshet", "duckdb"}, _files),
    "shapes": Case("wide, nested and shuffled JSON, against DuckDB", {"freshet", "duckdb"}, shapes.run),
    "kafka": Case("a JSON topic to a table, against Flink SQL", {"freshet", "flink"}, _kafka),
    "memory": Case(f"peak RSS from files at N and {_GROWTH} x N rows, and from Kafka at N", {"freshet"}, _memory),
    "kafka-memory": Case(
        f"peak RSS from Kafka at N and {_GROWTH} x N rows (slow; only when named)", {"freshet"}, _kafka_memory, False
    ),
    "upsert": Case("a small change to a large keyed table, against delta-rs", {"freshet", "delta-rs"}, upsert.run),
    "orders": Case("sharded Debezium files to a keyed table, against DuckDB", {"freshet", "duckdb"}, _orders),
    "keys": Case("peak RSS with 50 million keys (slow; only when named)", {"freshet"}, _keys, False),
    "limits": Case("peak RSS with the largest input allowed (only when named)", {"freshet"}, limits.run, False),
    "commits": Case("time and files over 5,000 small commits (slow; only when named)", {"freshet"}, commits.run, False),
    "lake-appends": Case(
        "JSON files to Delta, Hudi and Iceberg (only when named)", {"freshet"}, lake_appends.run, False
    ),
    "lake-upserts": Case(
        "a small change to large Hudi and Iceberg tables (slow; only when named)", {"freshet"}, lake_upserts.run, False
    ),
    "lake-requests": Case(
        "requests per commit on S3 as a table ages (slow; only when named)", {"freshet"}, lake_requests.run, False
    ),
    "snapshot": Case(
        "a large table of a database, against Debezium (slow; only when named)",
        {"freshet", "debezium"},
        databases.snapshot,
        False,
    ),
    "backlog": Case(
        "a database's log, against Debezium (slow; only when named)", {"freshet", "debezium"}, databases.backlog, False
    ),
    "many-tables": Case("500 tables of one server (slow; only when named)", {"freshet"}, databases.many_tables, False),
    "refresh": Case("TPC-H as dynamic tables, against full refreshes and DuckDB", {"freshet"}, refresh.run),
    "refresh-growth": Case(
        "one change on 10 x the TPC-H data (slow; only when named)", {"freshet"}, refresh.growth, False
    ),
    "cluster": Case("TPC-H joins on one and on two executors (slow; only when named)", {"freshet"}, cluster.run, False),
    "nexmark": Case(
        "Nexmark's queries from Kafka, against Flink SQL (slow; only when named)",
        {"freshet", "flink"},
        nexmark_case.run,
        False,
    ),
    "stateful-checkpoints": Case(
        "checkpoints of aggregates and windows on 10 x the history (slow; only when named)",
        {"freshet"},
        stateful_checkpoints.run,
        False,
    ),
    "latency": Case(
        "from Kafka's producer to a table and its aggregate (slow; only when named)", {"freshet"}, latency.run, False
    ),
    "group": Case("three daemons on one topic, against one (slow; only when named)", {"freshet"}, group.run, False),
    "idle": Case("200 pipelines and 200 dynamic tables at rest (slow; only when named)", {"freshet"}, idle.run, False),
    "soak": Case("20 minutes of ingestion and queries (slow; only when named)", {"freshet"}, soak.run, False),
}
