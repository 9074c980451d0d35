"""The `soak` case: whether a daemon under a steady load grows, or slows down."""

import itertools
import random
import statistics
import time
from dataclasses import dataclass
from functools import partial

import polars

from bench import clicks, report
from bench.clients import PAUSE_SECONDS, Clients
from bench.common import progress
from bench.context import Context
from bench.engines import daemon
from bench.engines.daemon import Daemon
from bench.feed import FIRST_ROWS, Feed
from bench.job import empty_output
from bench.process import Reading
from bench.verify import fingerprint, require_each_click_once, require_rows, total_clicks

_RATE, _SECONDS, _KEYS = 5_000, 1_200, 100_000
_TICK_SECONDS, _SAMPLE_SECONDS = 0.01, 0.25
_RECENT_SECONDS = 60
_PIPELINES = ("clicks", "visitors")
_AGGREGATES = {"totals": "clicks", "visitor_totals": "visitors"}
_USERS = _KEYS // clicks.PARTS


@dataclass(frozen=True)
class _Mark:
    """The counters where one quarter ends and the next begins."""

    reading: Reading
    metrics: dict[str, float]


def _statements(context: Context, topic: str) -> list[str]:
    interval = "WITH ('checkpoint.interval' = '1s')"
    return [
        context.broker.catalog("src"),
        f"CREATE TABLE clicks {interval} AS TABLE src.default.{topic}",
        # Keys come at random, and each always in the same partition, so that its last row is certain.
        f"CREATE TABLE visitors (PRIMARY KEY (visitor) NOT ENFORCED) {interval} AS "
        f"SELECT user_id % {_USERS} * {clicks.PARTS} + event_id % {clicks.PARTS} AS visitor, "
        f"event_id, country, kind, url, price FROM src.default.{topic}",
        *(
            f"CREATE DYNAMIC TABLE {name} WITH (freshness = 'upstream') AS "
            f"SELECT country, kind, count(*) AS clicks, sum(price) AS price FROM {source} GROUP BY country, kind"
            for name, source in _AGGREGATES.items()
        ),
    ]


def _last_visits(feed: Feed) -> polars.LazyFrame:
    event, user = polars.col("event_id"), polars.col("user_id")
    rows = polars.scan_ndjson(clicks.files(feed.catalog))
    return rows.group_by(visitor=user % _USERS * clicks.PARTS + event % clicks.PARTS).agg(event.max())


def _queries(feed: Feed, rate: int) -> list[str]:
    """None reads more as the run goes on."""
    recent = feed.sent - _RECENT_SECONDS * rate
    return [
        "SELECT country, sum(clicks) FROM totals GROUP BY country",
        f"SELECT count(*), max(url) FROM visitors WHERE visitor = {random.randrange(_KEYS)}",
        "SELECT kind, count(*), avg(price) FROM visitors GROUP BY kind",
        f"SELECT count(*), avg(price) FROM clicks WHERE event_id >= {recent}",
    ]


def _drive(server: Daemon, feed: Feed, clients: Clients, seconds: int) -> tuple[list[_Mark], list[Reading]]:
    marks = [_Mark(server.process.read(), server.metrics())]
    samples = [marks[0].reading]
    with clients.running() as check_clients:
        for quarter in range(1, 5):
            while (now := time.monotonic()) < marks[0].reading.at + seconds * quarter / 4:
                feed.send_due()
                if now >= samples[-1].at + _SAMPLE_SECONDS:
                    server.require_alive()
                    check_clients()
                    samples.append(server.process.read())
                time.sleep(_TICK_SECONDS)
            samples.append(server.process.read())
            marks.append(_Mark(samples[-1], server.metrics()))
            progress(f"Freshet, quarter {quarter}: {feed.sent:,} rows, {samples[-1].resident_mib:.0f} MiB")
    while feed.send_due():
        time.sleep(_TICK_SECONDS)
    return marks, samples


def _quarter(start: _Mark, end: _Mark, samples: list[Reading], clients: Clients) -> dict[str, float | None]:
    def growth(series: str) -> float:
        # A series appears with its first event.
        return end.metrics.get(series, 0) - start.metrics.get(series, 0)

    def mean_ms(metric: str, labels: str) -> float | None:
        count = growth(f"{metric}_count{{{labels}}}")
        return 1000 * growth(f"{metric}_sum{{{labels}}}") / count if count else None

    began, ended = start.reading.at, end.reading.at
    readings = [sample for sample in samples if began < sample.at <= ended]
    queries = [took for at, took in clients.timings if began < at <= ended]
    committed = growth('freshet_pipeline_rows_committed_total{pipeline="clicks"}')
    return {
        "Rows committed to `clicks` a second": committed / (ended - began),
        "CPU, % of a core": 100 * end.reading.cores_since(start.reading),
        "Mean RSS MiB": statistics.fmean(reading.resident_mib for reading in readings),
        "Highest RSS MiB": max(reading.resident_mib for reading in readings),
        "Mean open files": statistics.fmean(reading.open_files for reading in readings),
        "Mean threads": statistics.fmean(reading.threads for reading in readings),
        **{
            f"Mean commit of `{name}`, ms": mean_ms("freshet_pipeline_commit_seconds", f'pipeline="{name}"')
            for name in _PIPELINES
        },
        **{
            f"Mean refresh of `{name}`, ms": mean_ms("freshet_refresh_seconds", f'table="{name}"')
            for name in _AGGREGATES
        },
        "Mean query, ms": 1000 * statistics.fmean(queries) if queries else None,
    }


def run(context: Context) -> str:
    rate, seconds = context.scaled(_RATE), context.seconds or _SECONDS
    feed = Feed(context.broker, "soak", rate, seconds)
    with empty_output():
        with daemon.serving(context.binary, _statements(context, feed.topic)) as server:
            server.wait_until("the first rows are counted", lambda: total_clicks(daemon.table("totals")) == FIRST_ROWS)
            server.wait_until("the first keys are counted", lambda: total_clicks(daemon.table("visitor_totals")))
            clients = Clients(server, partial(_queries, feed, rate))
            marks, samples = _drive(server, feed, clients, seconds)
            server.require_running(len(_PIPELINES))
            for name in _PIPELINES:
                server.sql(f"WAIT FOR PIPELINE {name}")
            server.wait_until("all rows are counted", lambda: total_clicks(daemon.table("totals")) >= feed.rows)
            for name in _AGGREGATES:
                server.verify(name)
        require_each_click_once(daemon.table("clicks"), feed.rows)
        require_rows(daemon.table("visitors"), fingerprint(_last_visits(feed)))

    quarters = [_quarter(start, end, samples, clients) for start, end in itertools.pairwise(marks)]
    rows = []
    for measure in quarters[0]:
        first, second, _, last = values = [quarter[measure] for quarter in quarters]
        rows.append([measure, *map(report.number, values), report.ratio(last, first), report.ratio(last, second)])
    return (
        f"Freshet alone, in one run of {seconds:,} s. {rate:,} JSON rows a second go from Kafka to `clicks`, which "
        f"appends them, and to `visitors`, which has {_KEYS:,} keys. Each has checkpoints of 1 s and an upstream "
        f"aggregate. Three clients, pausing {PAUSE_SECONDS} s after each, ran {len(clients.timings):,} queries.\n\n"
        + report.table(["Quarter", "1st", "2nd", "3rd", "4th", "4th over 1st", "4th over 2nd"], rows)
    )
