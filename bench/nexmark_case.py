"""The `nexmark` case: Nexmark's queries on one topic, timed beside Flink SQL and with their results compared."""

import statistics
from dataclasses import dataclass, field

from bench import nexmark_events, nexmark_sql, report
from bench.common import BenchError, progress
from bench.context import Context
from bench.digest import Digest
from bench.engines.nexmark_duck import referee
from bench.engines.nexmark_flink import HANDFUL, HEAP_GIB, Flink, Timing
from bench.engines.nexmark_freshet import SCRIPTS, Freshet
from bench.nexmark_events import Events
from bench.nexmark_sql import Query
from bench.report import Result

_EVENTS = 5_000_000
_QUERIES_TARGET, _SPEED_TARGET = 16, 2
_COLUMNS = [
    "Query",
    "Freshet CPU s",
    "Flink net CPU s",
    "Flink start-up CPU s",
    "Freshet events per CPU s",
    "Flink events per CPU s",
    "Ratio",
    "Rows",
    "Results",
]


@dataclass
class Outcome:
    query: Query
    freshet: Result | None = None
    flink: Timing | None = None
    digests: dict[str, Digest] = field(default_factory=dict)
    failed: bool = False

    @property
    def agrees(self) -> bool:
        return len(set(self.digests.values())) <= 1

    @property
    def rates(self) -> tuple[float | None, float | None]:
        return self.freshet.rate if self.freshet else None, self.flink.result.rate if self.flink else None

    @property
    def verdict(self) -> str:
        if self.failed:
            return "Freshet FAILED"
        if not self.agrees:
            return "DIFFERENT: " + "; ".join(f"{engine} {found}" for engine, found in self.digests.items())
        return f"equal: {', '.join(self.digests)}" if len(self.digests) > 1 else "not compared"


def _measure(context: Context, events: Events, query: Query) -> Outcome:
    outcome = Outcome(query)
    if "freshet" in context.engines:
        freshet = Freshet(context, events)
        try:
            outcome.freshet, outcome.digests["Freshet"] = freshet.time(query), freshet.digest(query)
        except BenchError as error:
            # The report lists it, and the other queries still run.
            progress(f"Freshet, {query.name}: {error}")
            outcome.failed = True
    if "flink" in context.engines:
        flink = Flink(context, events)
        outcome.flink, outcome.digests["Flink"] = flink.time(query), flink.digest(query)
    if context.referee or not outcome.agrees:
        outcome.digests["DuckDB"] = referee(events, query)
    return outcome


def _cells(outcome: Outcome) -> list[str]:
    flink = outcome.flink.result if outcome.flink else None
    seconds = [
        outcome.freshet.net_cpu_seconds if outcome.freshet else None,
        flink.net_cpu_seconds if flink else None,
        flink.start_up.cpu_seconds if flink and flink.start_up else None,
    ]
    return [
        f"{outcome.query.name}: {outcome.query.title}",
        *map(report.number, seconds),
        *map(report.whole, outcome.rates),
        report.ratio(*outcome.rates),
        report.whole(next((found.rows for found in reversed(outcome.digests.values())), None)),
        outcome.verdict,
    ]


def _table(outcomes: list[Outcome]) -> str:
    rows = {outcome.query.name: _cells(outcome) for outcome in outcomes}
    for name, reason in nexmark_sql.NOT_RUN.items():
        rows[name] = [name, *[report.number(None)] * (len(_COLUMNS) - 2), f"not run: {reason}"]
    return report.table(_COLUMNS, (rows[name] for name in nexmark_sql.NAMES if name in rows))


def _summary(outcomes: list[Outcome]) -> list[str]:
    pairs = [(ours, theirs) for ours, theirs in (each.rates for each in outcomes if each.agrees) if ours and theirs]
    if not pairs:
        return []
    ours, theirs = (statistics.geometric_mean(rates) for rates in zip(*pairs, strict=True))
    met = "met" if len(pairs) >= _QUERIES_TARGET else "MISSED"
    return [
        f"- Queries with equal results: {len(pairs)} (target: at least {_QUERIES_TARGET}; {met})",
        f"- Their geometric mean of events per CPU second: Freshet {ours:,.0f}, Flink {theirs:,.0f}",
        report.at_least(_SPEED_TARGET, "Freshet's over Flink's", ours, theirs),
    ]


def _reuse(outcomes: list[Outcome]) -> list[str]:
    names: dict[tuple[str, int], list[str]] = {}
    for outcome in outcomes:
        if outcome.flink and outcome.flink.reused:
            names.setdefault((outcome.flink.day, outcome.flink.runs), []).append(outcome.query.name)
    return [
        f"- Flink's figures reused from {day} (runs per median: {runs}): {', '.join(queries)}"
        for (day, runs), queries in names.items()
    ]


def run(context: Context) -> str:
    events = nexmark_events.generate(context.scaled(_EVENTS))
    queries = [query for name, query in nexmark_sql.QUERIES.items() if name in context.queries or not context.queries]
    outcomes = [_measure(context, events, query) for query in queries]
    size = sum(path.stat().st_size for path in events.files)
    return (
        f"{events.count:,} JSON events ({size / 1e6:,.0f} MB) in {nexmark_events.PARTITIONS} partitions, into a "
        f"blackhole, with {HEAP_GIB} GiB and a checkpoint interval of {nexmark_sql.CHECKPOINT_INTERVAL}. Flink's net "
        f"figures leave out the same query on {HANDFUL} events. The broker's CPU is not counted. Results are compared "
        f"in runs of their own. Freshet's SQL is in {SCRIPTS}.\n\n{_table(outcomes)}\n\n"
        + "\n".join(_summary(outcomes) + _reuse(outcomes))
    )
