"""The `cluster` case: full refreshes of TPC-H joins on one and on two executors of one core each."""

import os
import re
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bench import refresh, report, tpch
from bench.common import BenchError, literal, progress
from bench.context import Context
from bench.job import OUTPUT, empty_output

_SCALE = 3
_QUERIES = [3, 5, 10]
_TABLES = ["customer", "lineitem", "nation", "orders", "region", "supplier"]
_EXECUTOR_MEMORY = "4GiB"
_TARGET = 1.5


def _wait_for(log: Path, pattern: str) -> re.Match[str]:
    deadline = time.monotonic() + 30
    while not (found := re.search(pattern, log.read_text())):
        if time.monotonic() > deadline:
            raise BenchError(f"the scheduler has not said `{pattern}`:\n{log.read_text()}")
        time.sleep(0.05)
    return found


@contextmanager
def _cluster(binary: Path, cores: list[int]) -> Iterator[str]:
    """Binds an executor to each of `cores`, and yields the scheduler's address."""
    log = OUTPUT / f"cluster-{len(cores)}.log"
    with ExitStack() as cleanup, log.open("w") as output:

        def start(*command: object) -> None:
            cleanup.callback(cleanup.enter_context(subprocess.Popen(list(map(str, command)), stderr=output)).terminate)

        start(binary, "cluster", "scheduler", "--listen", "127.0.0.1:0")
        address = _wait_for(log, r"(df://\S+)\n")[1]
        for core in cores:
            flags = ["--scheduler", address, "--work-dir", OUTPUT, "--memory-limit", _EXECUTOR_MEMORY]
            start("taskset", "-c", core, binary, "cluster", "executor", *flags)
        _wait_for(log, f"the cluster has {len(cores)}")
        yield address


def run(context: Context) -> str:
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        raise BenchError("two executors need two cores")
    places = {"one": "One executor", "two": "Two executors", "serverless": "No cluster"}
    seconds: dict[tuple[int, str], list[float]] = defaultdict(list)
    with empty_output(), _cluster(context.binary, cores[:1]) as one, _cluster(context.binary, cores) as two:
        workload = tpch.Workload(_SCALE * context.scale, _TABLES, 1, 1)
        refresh.load(context.binary, workload)
        for name, address in (("one", one), ("two", two)):
            refresh.execute(context.binary, f"CREATE WAREHOUSE {name} WITH (scheduler = {literal(address)})")
        for number in _QUERIES:
            query = tpch.queries()[number]
            refresh.create(context.binary, workload, f"q{number}", "full", query)
            expected = workload.duck.sql(query).fetchall()
            os.sync()
            for place in list(places) * context.repeat:
                statement = f"REFRESH DYNAMIC TABLE q{number} WITH (computing_resource = {place})"
                [done] = refresh.execute(context.binary, statement)
                refresh.require_same(f"q{number}", expected)
                seconds[number, place].append(done["duration_ms"] / 1000)
                progress(f"Q{number}, {places[place].lower()}: {done['duration_ms']} ms")
    median = {key: statistics.median(own) for key, own in seconds.items()}
    table = report.table(
        ["Query", *(f"{title} ms" for title in places.values()), "One over two"],
        (
            [
                f"Q{number}",
                *(report.milliseconds(median[number, place]) for place in places),
                report.ratio(median[number, "one"], median[number, "two"]),
            ]
            for number in _QUERIES
        ),
    )
    alone, together = (sum(median[number, place] for number in _QUERIES) for place in ("one", "two"))
    return (
        f"Full refreshes at scale factor {_SCALE * context.scale:g}, each checked against DuckDB. An executor is bound "
        "to one core. The scheduler and the caller are not bound, and without a cluster a refresh has every core.\n\n"
        f"{table}\n\n" + report.at_least(_TARGET, "One executor's time over that of two", alone, together)
    )
