"""The `latency` case: how long a row takes from Kafka's producer to a table, and on to an aggregate of it."""

import statistics
import time
from dataclasses import dataclass

import polars

from bench import clicks, report
from bench.common import BenchError, progress
from bench.context import Context
from bench.delta_log import Watch, added_files
from bench.engines import daemon
from bench.feed import FIRST_ROWS, Feed
from bench.job import empty_output
from bench.verify import require_each_click_once, total_clicks

_RATE = 20_000
_INTERVAL_SECONDS = 1
_WARM_UP_SECONDS, _SECONDS = 10, 60
# The last measured rows must meet the same load as the others.
_RUN_OUT_SECONDS = 3
_TICK_SECONDS = 0.002
_TARGETS = {"The table": 1.5, "Its aggregate": 2}
_TABLE, _AGGREGATE = daemon.table("clicks"), daemon.table("totals")


@dataclass(frozen=True)
class _Run:
    # Every measured row's seconds, for each of _TARGETS.
    latencies: list[polars.Series]
    rate: float
    worst_delay: float
    cores: float


def _statements(context: Context, topic: str) -> list[str]:
    return [
        context.broker.catalog("src"),
        f"CREATE TABLE clicks WITH ('checkpoint.interval' = '{_INTERVAL_SECONDS}s') AS TABLE src.default.{topic}",
        "CREATE DYNAMIC TABLE totals WITH (freshness = 'upstream') AS "
        "SELECT country, kind, count(*) AS clicks, sum(price) AS price FROM clicks GROUP BY country, kind",
    ]


def _arrivals(table: Watch, aggregate: Watch) -> polars.DataFrame:
    """Each `event_id` that came while the two were watched, and when it was `in_table` and `in_aggregate`."""
    # The table only grows, so the rows that the aggregate has counted say which of its versions was read.
    counted = [(total_clicks(_AGGREGATE, version), at) for version, at in aggregate.seen.items()]
    held, sizes, frames = FIRST_ROWS, {FIRST_ROWS}, []
    for version, at in table.seen.items():
        if files := added_files(_TABLE, version):
            ids = polars.read_parquet(files, columns=["event_id"], glob=False)
            held += ids.height
            sizes.add(held)
            refreshed = min(when for rows, when in counted if rows >= held)
            frames.append(ids.with_columns(in_table=at, in_aggregate=refreshed))
    if strays := {rows for rows, _ in counted} - sizes:
        raise BenchError(f"{_AGGREGATE} once counted {min(strays):,} rows, which no version of {_TABLE} had")
    return polars.concat(frames)


def _run_once(context: Context, number: int, rate: int, seconds: int) -> _Run:
    warm_up = min(_WARM_UP_SECONDS, seconds)
    feed = Feed(context.broker, f"latency_{number}", rate, warm_up + seconds + _RUN_OUT_SECONDS)
    with daemon.serving(context.binary, _statements(context, feed.topic)) as server:
        server.wait_until("the first rows are counted", lambda: total_clicks(_AGGREGATE) == FIRST_ROWS)
        table, aggregate = Watch(_TABLE), Watch(_AGGREGATE)
        before = server.process.read()
        while feed.send_due():
            table.poll()
            aggregate.poll()
            server.require_alive()
            time.sleep(_TICK_SECONDS)
        cores = server.process.read().cores_since(before)

        def has_all() -> bool:
            table.poll()
            return aggregate.poll() and total_clicks(_AGGREGATE) >= feed.rows

        if total_clicks(_AGGREGATE) < feed.rows:
            server.wait_until("all rows are counted", has_all, _TICK_SECONDS)
        table.poll()
        aggregate.poll()
        server.require_running(1)
        server.verify("totals")
    require_each_click_once(_TABLE, feed.rows)

    first = FIRST_ROWS + warm_up * rate
    rows = feed.send_times().slice(first, seconds * rate).join(_arrivals(table, aggregate), on="event_id")
    if rows.height != seconds * rate:
        raise BenchError(f"the commits of {_TABLE} added {rows.height:,} of the {seconds * rate:,} measured rows")
    span = rows.select(polars.col("sent").max() - polars.col("sent").min()).item()
    latencies = [rows[column] - rows["sent"] for column in ("in_table", "in_aggregate")]
    return _Run(latencies, rows.height / span, feed.worst_delay, cores)


def _quantile(seconds: polars.Series, share: float) -> float:
    return float(seconds.to_frame().select(polars.first().quantile(share, "higher")).item())


def run(context: Context) -> str:
    rate, seconds, runs = context.scaled(_RATE), context.seconds or _SECONDS, []
    for number in range(context.repeat):
        with empty_output():
            runs.append(_run_once(context, number, rate, seconds))
        progress(f"Freshet, p99: {' and '.join(f'{_quantile(each, 0.99):.3f} s' for each in runs[-1].latencies)}")

    rows, verdicts = [], []
    for (stage, target), series in zip(
        _TARGETS.items(), zip(*(each.latencies for each in runs), strict=True), strict=True
    ):
        p50, p99 = (statistics.median(_quantile(each, share) for each in series) for share in (0.5, 0.99))
        slowest = max(_quantile(each, 1) for each in series)
        rows.append([stage, *map(report.milliseconds, (p50, p99, slowest))])
        verdicts.append(report.under(target, f"{stage}, p99 over the interval", p99, _INTERVAL_SECONDS))
    return (
        f"Freshet alone. {rate:,} JSON rows a second go to {clicks.PARTS} partitions, with a checkpoint interval of "
        f"{_INTERVAL_SECONDS} s. Each row of {seconds} s is timed from its producer to the log entry that holds it. "
        "The slowest row is that of all runs.\n\n"
        f"{report.table(['Visible in', 'p50 ms', 'p99 ms', 'Slowest ms'], rows)}\n\n"
        + "\n".join(verdicts)
        + f"\n- Rows sent a second, in the slowest run: {min(each.rate for each in runs):,.0f}, and none more than "
        f"{report.milliseconds(max(each.worst_delay for each in runs))} ms behind its schedule"
        f"\n- The daemon's CPU: {statistics.median(each.cores for each in runs):.0%} of a core"
    )
