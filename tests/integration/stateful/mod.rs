//! Pipelines whose query keeps state.

mod differential;
mod expiry;
mod guarantees;
mod lifecycle;

use crate::support::*;

/// Keeps `query` in `t`. Its sources are in `src.app`.
fn keep(query: &str) -> String {
    format!("{CATALOG} CREATE TABLE IF NOT EXISTS t WITH ('checkpoint.interval' = '50ms') AS {query};")
}

/// Adds a record with the columns `k` and `v` for each pair.
fn add(project: &Project, table: &str, rows: &[(i64, i64)]) {
    let lines: String = rows.iter().map(|(k, v)| format!("{{\"k\":{k},\"v\":{v}}}\n")).collect();
    project.append(&format!("src/app/{table}/a.json"), lines);
}

/// The Parquet files of all internal tables and all state.
fn internal_files(project: &Project) -> Vec<std::path::PathBuf> {
    let (mut pending, mut files) = (vec![project.path("warehouse/.internal")], Vec::new());
    while let Some(path) = pending.pop() {
        pending.extend(std::fs::read_dir(&path).into_iter().flatten().map(|entry| entry.unwrap().path()));
        files.extend(path.extension().is_some_and(|ending| ending == "parquet").then_some(path));
    }
    files
}
