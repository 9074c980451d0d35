"""The cases. Each takes a Context and returns its section of the report."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from bench import clicks, kafka, report
from bench.engines import duck, flink, freshet
from bench.job import Job, run
from bench.report import Result
from bench.verify import Counts

_GROWTH = 10
# Two rows a partition: enough that every reader and writer of a job starts.
_HANDFUL = 2 * clicks.PARTS


@dataclass
class Context:
    binary: Path
    rows: int
    repeat: int
    engines: set[str]
    cleanup: ExitStack
    versions: list[str] = field(default_factory=list)

    @cached_property
    def broker(self) -> kafka.Broker:
        self.versions.append(kafka.version())
        return self.cleanup.enter_context(kafka.broker())


@dataclass(frozen=True)
class Entrant:
    engine: str
    job: Job
    start_up: Job | None = None


def _compare(context: Context, entrants: list[Entrant]) -> str:
    jobs = [job for entrant in entrants for job in (entrant.job, entrant.start_up) if job]
    usages = iter(run(jobs, context.repeat))
    return report.comparison(
        [Result(each.engine, context.rows, next(usages), next(usages) if each.start_up else None) for each in entrants]
    )


def _files(context: Context) -> str:
    catalog = clicks.generate(context.rows)
    counts = Counts(context.rows, context.rows)
    entrants = []
    if "freshet" in context.engines:
        entrants.append(Entrant("Freshet", freshet.from_files(context.binary, catalog, counts)))
    if "duckdb" in context.engines:
        entrants.append(Entrant("DuckDB", duck.from_files(catalog, counts), duck.start_up()))
    size = sum(path.stat().st_size for path in clicks.files(catalog))
    return (
        f"{context.rows:,} JSON rows ({size / 1e6:,.0f} MB) in {clicks.PARTS} files, to Snappy Parquet. "
        "DuckDB's net figures leave out starting Python and importing it.\n\n" + _compare(context, entrants)
    )


def _kafka(context: Context) -> str:
    topic = context.broker.topic(context.rows)
    entrants = []
    if "freshet" in context.engines:
        entrants.append(Entrant("Freshet", freshet.from_kafka(context.binary, topic)))
    if "flink" in context.engines:
        entrants.append(Entrant("Flink", flink.from_kafka(topic), flink.from_kafka(context.broker.topic(_HANDFUL))))
    return (
        f"{context.rows:,} JSON rows in {clicks.PARTS} partitions ({kafka.COMPRESSION} batches), to Snappy Parquet. "
        f"Flink's net figures leave out the same job on {_HANDFUL} rows. The broker's CPU is not counted.\n\n"
        + _compare(context, entrants)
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


@dataclass(frozen=True)
class Case:
    summary: str
    engines: set[str]
    run: Callable[[Context], str]
    by_default: bool = True


CASES = {
    "files": Case("JSON files to a table, against DuckDB", {"freshet", "duckdb"}, _files),
    "kafka": Case("a JSON topic to a table, against Flink SQL", {"freshet", "flink"}, _kafka),
    "memory": Case(f"peak RSS from files at N and {_GROWTH} x N rows, and from Kafka at N", {"freshet"}, _memory),
    "kafka-memory": Case(
        f"peak RSS from Kafka at N and {_GROWTH} x N rows (slow; only when named)", {"freshet"}, _kafka_memory, False
    ),
}
