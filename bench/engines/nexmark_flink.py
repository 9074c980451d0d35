"""Flink SQL on Nexmark. Its runs are long, so their results are kept."""

from dataclasses import astuple, dataclass
from datetime import date

from bench import digest, kept, nexmark_events, nexmark_sql, report
from bench.common import BENCH, progress
from bench.context import Context
from bench.digest import Digest
from bench.engines import flink
from bench.job import OUTPUT, Job, empty_output, run
from bench.measure import Usage, measure
from bench.nexmark_events import Events
from bench.nexmark_sql import CHECKPOINT_INTERVAL, Query, options
from bench.report import Result

# Enough that each kind of event reaches each reader.
HANDFUL = 200
HEAP_GIB = 8

# The throughput collector spends less CPU than G1, and huge pages spare the kernel most faults of so large a heap.
_JVM_OPTIONS = [
    f"-Xms{HEAP_GIB}g",
    f"-Xmx{HEAP_GIB}g",
    "-XX:+UseParallelGC",
    "-XX:+UseTransparentHugePages",
    "-Djava.net.preferIPv4Stack=true",
]

_SETTINGS = flink.SETTINGS | {
    # These are Nexmark's.
    "execution.checkpointing.interval": CHECKPOINT_INTERVAL,
    "execution.checkpointing.checkpoints-after-tasks-finish.enabled": "false",
    "table.exec.mini-batch.enabled": "true",
    "table.exec.mini-batch.allow-latency": "2s",
    "table.exec.mini-batch.size": "50000",
    "table.optimizer.distinct-agg.split.enabled": "true",
    # Otherwise the first checkpoint comes at a random time.
    "execution.checkpointing.min-pause": CHECKPOINT_INTERVAL,
    "state.backend.type": "hashmap",
    # Windows buffer their rows here.
    "taskmanager.memory.managed.size": "512m",
    # A long collection on a busy machine is no failure.
    "heartbeat.timeout": "10min",
    "table.local-time-zone": "UTC",
}


def _settings(query: Query) -> dict[str, str]:
    # Splitting spreads a hot key over a cluster, and on a few cores only adds work.
    unsplit = {"table.optimizer.distinct-agg.split.enabled": "false"} if "DISTINCT" in query.timed else {}
    return _SETTINGS | unsplit


@dataclass(frozen=True)
class Timing:
    result: Result
    runs: int
    day: str
    reused: bool


class Flink:
    def __init__(self, context: Context, events: Events) -> None:
        self._context = context
        self._events = events

    def _statements(self, address: str, events: Events, query: Query, into_sink: str) -> list[str]:
        # Only the legacy connector can look rows up in a file.
        file = {"connector.type": "filesystem", "connector.path": f"file://{events.side_input}", "format.type": "csv"}
        side = [f"CREATE TABLE side_input ({nexmark_sql.SIDE_COLUMNS}) {options(file)}"] if query.has_side_input else []
        return [*nexmark_sql.source(address, events.topic), *side, into_sink]

    def _command(self, events: Events, query: Query, into_sink: str) -> list[str]:
        statements = self._statements(events.load(self._context.broker), events, query, into_sink)
        return flink.command(_JVM_OPTIONS, _settings(query), statements)

    def _conditions(self, query: Query, into_sink: str) -> list[object]:
        statements = self._statements("", self._events, query, into_sink)
        return [flink.version(), _JVM_OPTIONS, _settings(query), self._events.folder.name, statements]

    def time(self, query: Query) -> Timing:
        into_sink = f"CREATE TABLE q {options({'connector': 'blackhole'})} AS {query.timed}"

        def compute() -> object:
            jobs = [
                Job(f"Flink, {query.name}, {each.count:,} events", self._command(each, query, into_sink), lambda: None)
                for each in (nexmark_events.generate(HANDFUL), self._events)
            ]
            start_up, usage = run(jobs, self._context.repeat)
            return astuple(usage), astuple(start_up), self._context.repeat, str(date.today())

        conditions = [*self._conditions(query, into_sink), HANDFUL, report.machine()]
        found, reused = kept.get(f"flink-{query.name}-time", conditions, compute, self._context.rerun_flink)
        usage, start_up, runs, day = found
        return Timing(Result("Flink", self._events.count, Usage(*usage), Usage(*start_up)), runs, day, reused)

    def digest(self, query: Query) -> Digest:
        into_sink = f"CREATE TABLE q {options({'connector': 'digest', 'path': str(OUTPUT)})} AS {query.compared}"

        def compute() -> object:
            with empty_output():
                measure(self._command(self._events, query, into_sink))
                found = digest.of_parts(OUTPUT)
            progress(f"Flink, {query.name}: {found}")
            return astuple(found)

        conditions = [*self._conditions(query, into_sink), (BENCH / "java" / "DigestSink.java").read_text()]
        return Digest(*kept.get(f"flink-{query.name}-digest", conditions, compute, self._context.rerun_flink)[0])
