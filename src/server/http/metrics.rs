//! `/metrics`. All is gathered anew for each scrape, so what has been dropped leaves no series behind.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use axum::{
    extract::State,
    http::header::CONTENT_TYPE,
    response::{IntoResponse, Response},
};
use freshet_api::Error;
use prometheus::{Counter, Gauge, Opts, Registry, TEXT_FORMAT, TextEncoder};

use super::{Refusal, Shared, monitor::staleness_millis};
use crate::{
    engine::{DynamicOverview, PipelineOverview},
    pipeline::supervisor::presence::STATES,
    server::service::Service,
    timing::Timing,
};

const STATUSES: [&str; 6] = ["scheduled", "manual", "suspended", "failing", "held", "waiting"];

#[derive(Default)]
struct Scrape(Registry);

impl Scrape {
    /// A name that ends in `_total` is a counter's. A value that is not known is left out.
    fn add(
        &self,
        name: &str,
        help: &str,
        labels: &[(&str, &str)],
        value: impl Into<Option<f64>>,
    ) -> prometheus::Result<()> {
        let Some(value) = value.into() else { return Ok(()) };
        let options = labels
            .iter()
            .fold(Opts::new(format!("freshet_{name}"), help), |own, (label, text)| own.const_label(*label, *text));
        if name.ends_with("_total") {
            self.0.register(Box::new(Counter::with_opts(options).inspect(|own| own.inc_by(value))?))
        } else {
            self.0.register(Box::new(Gauge::with_opts(options).inspect(|own| own.set(value))?))
        }
    }

    fn add_timing(&self, timing: &Timing) -> prometheus::Result<()> {
        timing.0.iter().try_for_each(|histogram| self.0.register(Box::new(histogram.clone())))
    }

    fn add_pipeline(&self, pipeline: &PipelineOverview) -> prometheus::Result<()> {
        let name = ("pipeline", pipeline.name.as_str());
        for state in STATES {
            self.add(
                "pipeline_state",
                "1 for the state that it is in.",
                &[name, ("state", state)],
                f64::from(state == pipeline.state),
            )?;
        }
        if let Some((lag, unit)) = pipeline.tally.and_then(|tally| tally.lag_with_unit()) {
            self.add(
                "pipeline_lag",
                "What its source holds and it has not read.",
                &[name, ("unit", unit)],
                lag as f64,
            )?;
        }
        let tally = pipeline.tally.unwrap_or_default();
        let last_commit = tally.committed_at_micros.map(|at| at as f64 / 1e6);
        self.add("pipeline_last_commit_timestamp_seconds", "When it last committed.", &[name], last_commit)?;
        let Some(activity) = &pipeline.activity else { return Ok(()) };
        let counters: [(_, _, &AtomicU64); 7] = [
            ("pipeline_rows_read_total", "Rows that it has read.", &activity.rows_read),
            ("pipeline_bytes_read_total", "Bytes that it has read.", &activity.bytes_read),
            ("pipeline_rows_committed_total", "Rows or changes that it has committed.", &activity.rows_committed),
            ("pipeline_rows_rejected_total", "Bad records that it has set aside.", &activity.rows_rejected),
            ("pipeline_retries_total", "Restarts after an outage.", &activity.retries),
            (
                "pipeline_commit_conflicts_total",
                "Tries at a commit that another process was ahead of.",
                &activity.conflicts,
            ),
            (
                "pipeline_commits_fenced_total",
                "Those of them whose rows were dropped, to be read again.",
                &activity.fenced,
            ),
        ];
        let partitions = activity.partitions.lock().map(|count| count as f64);
        self.add("pipeline_assigned_partitions", "Its share of its consumer group's partitions.", &[name], partitions)?;
        counters
            .into_iter()
            .try_for_each(|(metric, help, count)| self.add(metric, help, &[name], count.load(Relaxed) as f64))?;
        self.add_timing(&activity.commits)
    }

    fn add_table(&self, table: &DynamicOverview) -> prometheus::Result<()> {
        let (text, counts) = (table.definition.name.to_string(), &table.counts);
        let name = ("table", text.as_str());
        for status in STATUSES {
            self.add(
                "dynamic_table_status",
                "1 for its status.",
                &[name, ("status", status)],
                f64::from(status == table.status),
            )?;
        }
        let staleness = staleness_millis(table).map(|millis| millis as f64 / 1000.0);
        self.add(
            "dynamic_table_staleness_seconds",
            "The time since it was last found to match its sources.",
            &[name],
            staleness,
        )?;
        self.add("refresh_failures_total", "Refreshes that have failed.", &[name], counts.failures as f64)?;
        self.add(
            "refresh_rows_inserted_total",
            "Rows that refreshes have inserted.",
            &[name],
            counts.rows_inserted as f64,
        )?;
        self.add(
            "refresh_rows_deleted_total",
            "Rows that refreshes have deleted.",
            &[name],
            counts.rows_deleted as f64,
        )?;
        self.add_timing(&counts.timing)
    }

    fn add_process(&self, service: &Service) -> prometheus::Result<()> {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let resident =
            status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next()?.parse::<f64>().ok());
        let broken = service.folder.iter().flat_map(|folder| folder.outcomes().into_values().flatten()).count();
        let taken = service.max_connections - service.sql_seats.available_permits();
        self.add("build_info", "Its version.", &[("version", env!("CARGO_PKG_VERSION"))], 1.0)?;
        self.add(
            "memory_resident_bytes",
            "The memory of the process.",
            &[],
            resident.map(|kibibytes| kibibytes * 1024.0),
        )?;
        self.add(
            "memory_queries_bytes",
            "What queries hold of their pool.",
            &[],
            service.engine.query_memory() as f64,
        )?;
        self.add(
            "open_files",
            "Its open files and sockets.",
            &[],
            std::fs::read_dir("/dev/fd").ok().map(|all| all.count() as f64),
        )?;
        self.add("broken_files", "Pipeline files that failed when they were last applied.", &[], broken as f64)?;
        self.add("sql_connections", "Open connections of the Postgres protocol.", &[], taken as f64)?;
        self.add(
            "statements_total",
            "Statements that clients have run.",
            &[],
            service.statements.load(Relaxed) as f64,
        )?;
        self.add(
            "statement_failures_total",
            "Those of them that failed.",
            &[],
            service.failed_statements.load(Relaxed) as f64,
        )
    }
}

pub async fn scrape(State(service): Shared) -> Result<Response, Refusal> {
    let (pipelines, tables) = (service.pipelines().await?, service.dynamic_tables().await?);
    let encode = || {
        let scrape = Scrape::default();
        pipelines.iter().try_for_each(|pipeline| scrape.add_pipeline(pipeline))?;
        // `default`.`a.b` and `a`.`b` are shown alike, and the second must not fail the scrape.
        tables.iter().for_each(|table| drop(scrape.add_table(table)));
        scrape.add_process(&service)?;
        TextEncoder::new().encode_to_string(&scrape.0.gather())
    };
    Ok(([(CONTENT_TYPE, TEXT_FORMAT)], encode().map_err(Error::internal)?).into_response())
}
