"""Measures Freshet and its peers, and prints the medians as Markdown."""

import argparse
import fcntl
import math
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from bench import nexmark_sql, report
from bench.cases import CASES
from bench.common import REPOSITORY, WORK, BenchError, progress
from bench.context import Context
from bench.engines import debezium, delta_rs, duck, flink, freshet
from bench.measure import measure

ENGINES = ["freshet", "duckdb", "flink", "delta-rs", "debezium"]


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def factor(text: str) -> float:
    if not 0 < (number := float(text)) < math.inf:
        raise argparse.ArgumentTypeError("must be above 0")
    return number


def parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {name:<22}{case.summary}" for name, case in CASES.items())
    parser = argparse.ArgumentParser(
        prog="bench/run",
        description=__doc__,
        epilog=f"cases:\n{listing}\n\nInput and scratch data are kept in {WORK}.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    binary = REPOSITORY / "target" / "release" / "freshet"
    parser.add_argument("cases", nargs="*", metavar="CASE")
    parser.add_argument("--binary", type=Path, default=binary, metavar="PATH", help="default: target/release/freshet")
    parser.add_argument("--rows", type=positive, default=4_000_000, metavar="N", help="clicks; default: %(default)s")
    parser.add_argument(
        "--scale", type=factor, default=1.0, metavar="X", help="multiplies the sizes of all cases but the clicks"
    )
    parser.add_argument(
        "--seconds", type=positive, metavar="N", help="how long latency, idle and soak measure; default: 60, 60, 1200"
    )
    parser.add_argument("--repeat", type=positive, default=3, metavar="N", help="runs per job; default: %(default)s")
    parser.add_argument("--only", action="append", choices=ENGINES, help="run only this engine; may be repeated")
    nexmark = parser.add_argument_group("nexmark")
    nexmark.add_argument(
        "--query", action="extend", nargs="+", choices=nexmark_sql.QUERIES, metavar="qN", help="run only these"
    )
    nexmark.add_argument("--rerun-flink", action="store_true", help="do not reuse Flink's figures from an earlier run")
    nexmark.add_argument("--referee", action="store_true", help="hold results against DuckDB's, even if they agree")
    arguments = parser.parse_intermixed_args()

    engines = set(arguments.only or ENGINES)
    for name in arguments.cases:
        if name not in CASES:
            parser.error(f"unknown case '{name}'; there are: {', '.join(CASES)}")
        if not CASES[name].engines & engines:
            parser.error(f"--only leaves the case '{name}' no engine to run")
    if not arguments.cases:
        arguments.cases = [name for name, case in CASES.items() if case.by_default and case.engines & engines]
    arguments.engines = {engine for name in arguments.cases for engine in CASES[name].engines & engines}
    return arguments


def benchmark(arguments: argparse.Namespace) -> None:
    WORK.mkdir(parents=True, exist_ok=True)
    with (WORK / "lock").open("w") as lock, ExitStack() as cleanup:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BenchError(f"another benchmark is running in {WORK}") from None

        context = Context(
            arguments.binary.resolve(),
            arguments.rows,
            arguments.scale,
            arguments.seconds,
            arguments.repeat,
            arguments.engines,
            cleanup,
            arguments.query or [],
            arguments.rerun_flink,
            arguments.referee,
        )
        # Asking first finds a missing program before any long work.
        versions: dict[str, Callable[[], str]] = {
            "freshet": lambda: freshet.version(context.binary),
            "duckdb": duck.version,
            "flink": flink.version,
            "delta-rs": delta_rs.version,
            "debezium": debezium.version,
        }
        context.versions += [versions[engine]() for engine in ENGINES if engine in context.engines]

        for name in arguments.cases:
            print(f"### {name}\n\n{CASES[name].run(context)}\n", flush=True)
        print(f"- Runs per median: {context.repeat}. CPU is user plus system time. Freshet's start-up is counted.")
        print(f"- Lowest peak RSS that can be measured: {measure(['true']).peak_mib:.0f} MiB")
        print(f"- Versions: {', '.join(context.versions)}")
        print(f"- Machine: {report.machine()}")


def main() -> int:
    arguments = parse_arguments()
    # Unwinding is what stops the broker and the running engine.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        benchmark(arguments)
    except (BenchError, subprocess.SubprocessError) as error:
        progress(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
