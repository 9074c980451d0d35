//! The API's lists of what the daemon runs.

use std::sync::atomic::Ordering::Relaxed;

use axum::{extract::State, response::Response};
use chrono::{DateTime, SecondsFormat, Utc};
use serde_json::{Value, json};

use super::{Refusal, Shared};
use crate::{
    dynamic::definition::FRESHNESS,
    engine::{DynamicOverview, PipelineOverview},
};

fn instant(micros: Option<i64>) -> Option<String> {
    Some(DateTime::from_timestamp_micros(micros?)?.to_rfc3339_opts(SecondsFormat::Micros, true))
}

pub fn staleness_millis(table: &DynamicOverview) -> Option<i64> {
    table.last_refresh_micros.map(|at| (Utc::now().timestamp_micros() - at).max(0) / 1000)
}

pub async fn pipelines(State(service): Shared) -> Result<Response, Refusal> {
    let row = |PipelineOverview { name, sink, source, state, error, tally, activity }| {
        let (lag, lag_unit) = tally.and_then(|tally| tally.lag_with_unit()).unzip();
        json!({
            "name": name,
            "sink": sink.to_string(),
            "source": source,
            "state": state,
            "error": error,
            "rows_in": tally.map(|tally| tally.rows_in),
            "rows_rejected": tally.map(|tally| tally.rows_rejected),
            "lag": lag,
            "lag_unit": lag_unit,
            "last_commit": instant(tally.and_then(|tally| tally.committed_at_micros)),
            "rows_read": activity.as_ref().map(|own| own.rows_read.load(Relaxed)),
            "bytes_read": activity.as_ref().map(|own| own.bytes_read.load(Relaxed)),
            "sink_catalog": sink.parent().catalog(),
            "sink_database": sink.database,
            "sink_table": sink.table,
        })
    };
    Ok(super::json(service.pipelines().await?.into_iter().map(row).collect::<Value>()))
}

pub async fn dynamic_tables(State(service): Shared) -> Result<Response, Refusal> {
    let row = |table: &DynamicOverview| {
        let definition = &table.definition;
        let sources: std::collections::BTreeSet<_> = table.sources.iter().map(ToString::to_string).collect();
        json!({
            "name": definition.name.to_string(),
            "catalog": definition.name.parent().catalog(),
            "database": definition.name.database,
            "table": definition.name.table,
            "refresh_mode": table.mode.name(),
            "reason": definition.reason,
            "freshness": definition.options.entry(FRESHNESS.key).map(|entry| &entry.value),
            "status": table.status,
            "error": table.error,
            "partitioned_by": table.partitioned_by,
            "parameters": definition.parameters,
            "computing_resource": definition.scheduled_resource().ok(),
            "last_refresh": instant(table.last_refresh_micros),
            "staleness_ms": staleness_millis(table),
            "sources": sources,
        })
    };
    Ok(super::json(service.dynamic_tables().await?.iter().map(row).collect::<Value>()))
}

pub async fn files(State(service): Shared) -> Response {
    let files = service.folder.iter().flat_map(|folder| folder.outcomes());
    super::json(
        files.map(|(path, error)| json!({"path": path.display().to_string(), "error": error})).collect::<Value>(),
    )
}
