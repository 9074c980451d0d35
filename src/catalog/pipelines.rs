//! The catalog's register of pipelines and mirrored databases, which is what a daemon resumes.

use std::collections::BTreeSet;

use freshet_api::Result;
use rusqlite::{Params, params};

use super::{
    TableRef,
    store::{Store, StoredStatement, json, to_json},
};

#[derive(Clone, Debug)]
pub struct PipelineEntry {
    pub name: String,
    pub sink: TableRef,
    /// What its progress is stored under in the sink.
    pub progress_key: String,
    pub source: String,
    pub state: String,
    pub error: Option<String>,
    pub statement: Option<StoredStatement>,
    pub is_suspended: bool,
    /// Changes whenever a statement asks for it to run, which is when a daemon tries a failed one again.
    pub epoch: i64,
}

/// A `CREATE DATABASE .. AS DATABASE`.
#[derive(Clone)]
pub struct MirrorEntry {
    pub key: String,
    /// In lower case.
    /// As [`super::DatabaseRef::stored`], in lower case.
    pub database: String,
    pub statement: StoredStatement,
    pub epoch: i64,
    /// Those that it has taken, in lower case. One of them that has no pipeline has been dropped, and stays so.
    pub tables: BTreeSet<String>,
}

pub fn new_epoch() -> i64 {
    chrono::Utc::now().timestamp_micros()
}

impl Store {
    fn change_register(&self, sql: &str, values: impl Params) -> Result<()> {
        self.change_under("pipelines", sql, values)
    }

    pub fn pipelines(&self) -> Result<Vec<PipelineEntry>> {
        self.pipelines_where("true", [])
    }

    pub fn pipeline(&self, name: &str) -> Result<Option<PipelineEntry>> {
        Ok(self.pipelines_where("key = ?", [name.to_lowercase()])?.pop())
    }

    /// The others that feed the same table.
    pub fn pipelines_beside(&self, pipeline: &PipelineEntry) -> Result<Vec<PipelineEntry>> {
        let mut others = self.pipelines()?;
        others.retain(|other| other.sink.key() == pipeline.sink.key() && other.progress_key != pipeline.progress_key);
        Ok(others)
    }

    fn pipelines_where(&self, condition: &str, values: impl Params) -> Result<Vec<PipelineEntry>> {
        let sql = format!(
            "SELECT name, sink_database, sink_table, progress_key, source, state, error, statement, is_suspended, epoch
             FROM pipelines WHERE {condition} ORDER BY key"
        );
        self.select_by(&sql, values, |row| {
            Ok(PipelineEntry {
                name: row.get(0)?,
                sink: TableRef::from_stored(row.get(1)?, row.get(2)?),
                progress_key: row.get(3)?,
                source: row.get(4)?,
                state: row.get(5)?,
                error: row.get(6)?,
                statement: json(row, 7)?,
                is_suspended: row.get(8)?,
                epoch: row.get(9)?,
            })
        })
    }

    /// One that is suspended stays so.
    pub fn put_pipeline(&self, pipeline: &PipelineEntry) -> Result<()> {
        let PipelineEntry { name, sink, progress_key, source, state, error, statement, is_suspended, epoch } = pipeline;
        let (key, database, table, statement) =
            (name.to_lowercase(), sink.parent().stored(), &sink.table, to_json(statement)?);
        self.change_register(
            "REPLACE INTO pipelines
             VALUES (?1, ?, ?, ?, ?, ?, ?, ?, ?, coalesce((SELECT is_suspended FROM pipelines WHERE key = ?1), ?), ?)",
            params![key, name, database, table, progress_key, source, state, error, statement, is_suspended, epoch],
        )
    }

    /// Stores its state and its source, unless it has been dropped or defined anew meanwhile.
    pub fn update_pipeline(&self, pipeline: &PipelineEntry) -> Result<()> {
        let PipelineEntry { name, source, state, error, epoch, .. } = pipeline;
        self.change_register(
            "UPDATE pipelines SET source = ?, state = ?, error = ? WHERE key = ? AND epoch = ?",
            params![source, state, error, name.to_lowercase(), epoch],
        )
    }

    /// A pipeline that has been dropped meanwhile stays dropped.
    pub fn set_pipeline_state(&self, name: &str, state: &str, error: Option<&str>) -> Result<()> {
        self.change_register(
            "UPDATE pipelines SET state = ?1, error = ?2 WHERE key = ?3 AND (state, error) IS NOT (?1, ?2)",
            params![state, error, name.to_lowercase()],
        )
    }

    pub fn set_pipeline_suspended(&self, name: &str, is_suspended: bool) -> Result<()> {
        self.change_register(
            "UPDATE pipelines SET is_suspended = ?, epoch = ? WHERE key = ?",
            params![is_suspended, new_epoch(), name.to_lowercase()],
        )
    }

    pub fn remove_pipeline(&self, name: &str) -> Result<()> {
        self.change_register("DELETE FROM pipelines WHERE key = ?", [name.to_lowercase()])
    }

    pub fn mirrors(&self) -> Result<Vec<MirrorEntry>> {
        self.select("SELECT key, database, statement, epoch, tables FROM mirrors ORDER BY key", |row| {
            let (key, database, statement) = (row.get(0)?, row.get(1)?, json(row, 2)?);
            Ok(MirrorEntry { key, database, statement, epoch: row.get(3)?, tables: json(row, 4)? })
        })
    }

    pub fn put_mirror(&self, MirrorEntry { key, database, statement, epoch, tables }: &MirrorEntry) -> Result<()> {
        let values = params![key, database, to_json(statement)?, epoch, to_json(tables)?];
        self.change_register("REPLACE INTO mirrors VALUES (?, ?, ?, ?, ?)", values)
    }

    /// Stores its tables, unless it has been removed or defined anew meanwhile.
    pub fn update_mirror(&self, MirrorEntry { key, epoch, tables, .. }: &MirrorEntry) -> Result<()> {
        self.change_register(
            "UPDATE mirrors SET tables = ? WHERE key = ? AND epoch = ?",
            params![to_json(tables)?, key, epoch],
        )
    }

    pub fn remove_mirror(&self, key: &str) -> Result<()> {
        self.change_register("DELETE FROM mirrors WHERE key = ?", [key])
    }
}
