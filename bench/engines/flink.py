"""Flink SQL on a mini cluster, streaming a topic into checkpointed Snappy Parquet files."""

import subprocess
from functools import cache
from importlib import metadata

from bench import clicks
from bench.common import BENCH, CORES, WORK, literal
from bench.job import OUTPUT, Job, expect
from bench.kafka import Topic
from bench.verify import count_parquet

_DISTRIBUTION = "apache-flink-libraries"

# The throughput collector spends less CPU than the default, G1.
_JVM_OPTIONS = ["-Xms2g", "-Xmx2g", "-XX:+UseParallelGC", "-Djava.net.preferIPv4Stack=true"]

SETTINGS = {
    "execution.runtime-mode": "streaming",
    "execution.checkpointing.interval": "5s",
    "execution.checkpointing.mode": "EXACTLY_ONCE",
    "execution.checkpointing.dir": f"file://{OUTPUT}/checkpoints",
    "io.tmp.dirs": str(OUTPUT),
    "parallelism.default": str(CORES),
    "pipeline.object-reuse": "true",
    # A failure must end the run, not inflate it.
    "restart-strategy.type": "none",
    "jobmanager.bind-host": "127.0.0.1",
    "jobmanager.rpc.address": "127.0.0.1",
    "taskmanager.bind-host": "127.0.0.1",
    "taskmanager.host": "127.0.0.1",
    "rest.address": "127.0.0.1",
    "rest.bind-address": "127.0.0.1",
    "rest.bind-port": "0",
}


@cache
def _java() -> tuple[str, str]:
    """The java program and the class path. Compiling here keeps javac out of the measurement."""
    lib = str(metadata.distribution(_DISTRIBUTION).locate_file("pyflink/lib"))
    classes = WORK / "flink-classes"
    prepared = subprocess.run([BENCH / "java" / "prepare", lib, classes], stdout=subprocess.PIPE, text=True, check=True)
    java, jars = prepared.stdout.splitlines()
    return java, f"{classes}:{lib}/*:{jars}/*"


@cache
def version() -> str:
    java = subprocess.run([_java()[0], "--version"], stdout=subprocess.PIPE, text=True, check=True).stdout
    return f"Flink {metadata.version(_DISTRIBUTION)} on {' '.join(java.split()[:2])}"


def command(jvm_options: list[str], settings: dict[str, str], statements: list[str]) -> list[str]:
    java, class_path = _java()
    pairs = [f"{key}={value}" for key, value in settings.items()]
    return [java, *jvm_options, "-cp", class_path, "RunSql", *pairs, "--", *statements]


def _create_table(name: str, options: dict[str, str]) -> str:
    columns = ", ".join(f"`{column}` {kind}" for column, kind in clicks.COLUMNS.items())
    pairs = ", ".join(f"{literal(key)} = {literal(value)}" for key, value in options.items())
    return f"CREATE TABLE {name} ({columns}) WITH ({pairs})"


def _copy(topic: Topic, sink_options: dict[str, str]) -> list[str]:
    source_options = {
        "connector": "kafka",
        "topic": topic.name,
        "properties.bootstrap.servers": topic.address,
        "properties.group.id": "flink",
        "scan.startup.mode": "earliest-offset",
        "scan.bounded.mode": "latest-offset",
        "format": "json",
    }
    statements = [
        _create_table("events", source_options),
        _create_table("clicks", sink_options),
        "INSERT INTO clicks SELECT * FROM events",
    ]
    return command(_JVM_OPTIONS, SETTINGS, statements)


def from_kafka(topic: Topic) -> Job:
    sink = OUTPUT / "clicks"
    options = {
        "connector": "filesystem",
        "path": f"file://{sink}",
        "format": "parquet",
        "parquet.compression": "SNAPPY",
    }
    check = expect(topic.counts, count_parquet, sink)
    return Job(f"Flink, Kafka, {topic.counts.rows:,} rows", _copy(topic, options), check)


def into_blackhole(topic: Topic) -> Job:
    """Leaves nothing to check. It ends well only once it has read to the topic's end."""
    return Job(f"Flink, blackhole, {topic.counts.rows:,} rows", _copy(topic, {"connector": "blackhole"}), lambda: None)
