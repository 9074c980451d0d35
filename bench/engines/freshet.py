"""Freshet, with its default settings and no declared schema."""

import os
import subprocess
from collections.abc import Callable
from pathlib import Path

from bench import lake, orders
from bench.common import BenchError, literal
from bench.job import OUTPUT, Job, expect
from bench.kafka import Topic
from bench.verify import Counts, count_delta, fingerprint, require_rows


def version(binary: Path) -> str:
    if not (binary.is_file() and os.access(binary, os.X_OK)):
        raise BenchError(f"no program at {binary}; run `cargo build --release`, or pass --binary or --only")
    return subprocess.run([binary, "--version"], stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def _command(binary: Path, sql: str) -> list[str]:
    return [str(binary), "sql", "--warehouse", str(OUTPUT), "-e", sql]


def _job(binary: Path, source: str, sql: str, counts: Counts) -> Job:
    return Job(
        f"Freshet, {source}, {counts.rows:,} rows",
        _command(binary, sql),
        expect(counts, count_delta, OUTPUT / "default" / "clicks"),
    )


def _create_source(catalog: Path) -> str:
    return f"CREATE CATALOG src WITH (type=filesystem, path={literal(catalog)}, format='json')"


def _copy_sql(catalog: Path) -> str:
    return f"{_create_source(catalog)}; CREATE TABLE clicks AS TABLE src.web.clicks"


def copy(binary: Path, catalog: Path) -> list[str]:
    return _command(binary, _copy_sql(catalog))


def from_files(binary: Path, catalog: Path, counts: Counts) -> Job:
    return _job(binary, "files", _copy_sql(catalog), counts)


def into_lake(binary: Path, catalog: Path, table: lake.Table, check: Callable[[], None]) -> Job:
    sql = (
        f"{_create_source(catalog)}; {table.create_catalog}; "
        f"CREATE TABLE {table.name} WITH ({table.options}) AS TABLE src.web.clicks"
    )
    return Job(f"Freshet, {table.format}", _command(binary, sql), check)


def from_kafka(binary: Path, topic: Topic) -> Job:
    sql = (
        f"CREATE CATALOG k WITH (type=kafka, 'properties.bootstrap.servers'={literal(topic.address)}, format='json'); "
        f"CREATE TABLE clicks AS TABLE k.default.{topic.name}"
    )
    return _job(binary, "Kafka", sql, topic.counts)


def from_orders(binary: Path, workload: orders.Workload) -> Job:
    sql = (
        f"CREATE CATALOG src WITH (type=filesystem, path={literal(workload.catalog)}, format='debezium-json'); "
        "CREATE TABLE t (PRIMARY KEY (id) NOT ENFORCED) AS TABLE `src.shop_*.orders_*`"
    )
    expected = fingerprint(workload.final_rows)
    return Job(
        f"Freshet, {workload.events:,} events",
        _command(binary, sql),
        lambda: require_rows(OUTPUT / "default" / "t", expected),
    )
