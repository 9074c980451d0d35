"""Freshet on Nexmark."""

from bench import digest, nexmark_sql
from bench.common import WORK, progress
from bench.context import Context
from bench.digest import Digest
from bench.engines.nexmark_flink import HEAP_GIB
from bench.job import OUTPUT, empty_output
from bench.measure import Usage, measure, median
from bench.nexmark_events import Events
from bench.nexmark_sql import CHECKPOINT_INTERVAL, Query, options
from bench.report import Result

# Outside OUTPUT, so that they can be read after the run.
SCRIPTS = WORK / "nexmark-sql"


class Freshet:
    def __init__(self, context: Context, events: Events) -> None:
        self._context = context
        self._events = events

    def _execute(self, name: str, statements: list[str]) -> Usage:
        SCRIPTS.mkdir(exist_ok=True)
        script = SCRIPTS / f"{name}.sql"
        script.write_text("".join(f"{statement};\n" for statement in statements))
        flags = ["--once", "--warehouse", str(OUTPUT), "--memory-limit", f"{HEAP_GIB}GiB"]
        return measure([str(self._context.binary), "run", *flags, str(script)])

    def _load_side_input(self) -> None:
        file = {"connector": "filesystem", "path": str(self._events.side_input), "format": "csv", "csv.header": "false"}
        statements = [
            f"CREATE TABLE side_file ({nexmark_sql.SIDE_COLUMNS}) {options(file)}",
            f"CREATE TABLE side_input ({nexmark_sql.SIDE_COLUMNS}, PRIMARY KEY (id) NOT ENFORCED)",
            "INSERT OVERWRITE side_input SELECT * FROM side_file",
        ]
        self._execute("side_input", statements)

    def _run(self, query: Query, connector: str, text: str) -> Usage:
        if query.has_side_input:
            self._load_side_input()
        source = nexmark_sql.source(self._events.load(self._context.broker), self._events.topic)
        sink = options({"connector": connector, "checkpoint.interval": CHECKPOINT_INTERVAL})
        return self._execute(f"{query.name}-{connector}", [*source, f"CREATE TABLE q {sink} AS\n{text}"])

    def time(self, query: Query) -> Result:
        runs = []
        for _ in range(self._context.repeat):
            with empty_output():
                runs.append(self._run(query, "blackhole", query.timed))
            progress(f"Freshet, {query.name}, {self._events.count:,} events: {runs[-1]}")
        return Result("Freshet", self._events.count, median(runs))

    def digest(self, query: Query) -> Digest:
        with empty_output():
            self._run(query, "delta", query.compared)
            found = digest.of_delta(OUTPUT / "default" / "q")
        progress(f"Freshet, {query.name}: {found}")
        return found
