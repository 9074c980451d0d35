//! The catalog's part for dynamic tables: their definitions, their computing resources and their history.

use freshet_api::{Options, Result};
use rusqlite::{Row, TransactionBehavior, params};
use serde::{Deserialize, Serialize};

use super::{
    TableRef,
    store::{HISTORY_MICROS, Store, json, to_json},
};
use crate::dynamic::{definition::DynamicTable, modes::Mode};

/// For each partition. A table that refreshes every second would otherwise have millions.
const RUNS_KEPT: u32 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Trigger {
    Manual,
    Create,
    Schedule,
    Upstream,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Succeeded,
    Failed,
    /// Its sources rest on different versions of one table.
    Waiting,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RefreshRun {
    #[serde(skip)]
    pub id: i64,
    pub name: String,
    pub partition: Option<String>,
    /// `None` until the refresh has been accepted.
    pub mode: Option<Mode>,
    pub reason: Option<String>,
    pub rows_inserted: u64,
    pub rows_deleted: u64,
    pub rows_read: u64,
    pub duration_ms: u64,
    pub computing_resource: String,
    pub trigger: Trigger,
    pub status: Status,
    pub error: Option<String>,
    pub started_at_micros: i64,
}

fn run_of(row: &Row) -> rusqlite::Result<RefreshRun> {
    Ok(RefreshRun { id: row.get(0)?, ..json(row, 1)? })
}

fn table_of(row: &Row) -> rusqlite::Result<DynamicTable> {
    Ok(DynamicTable { name: TableRef::from_stored(row.get(0)?, row.get(1)?), ..json(row, 2)? })
}

impl Store {
    pub fn dynamic_tables(&self) -> Result<Vec<DynamicTable>> {
        self.select("SELECT database, name, definition FROM dynamic_tables ORDER BY key", table_of)
    }

    pub fn dynamic_table(&self, name: &TableRef) -> Result<Option<DynamicTable>> {
        Ok(self
            .select_by("SELECT database, name, definition FROM dynamic_tables WHERE key = ?", [name.key()], table_of)?
            .pop())
    }

    pub fn put_dynamic_table(&self, table: &DynamicTable) -> Result<()> {
        let values = params![table.name.key(), table.name.parent().stored(), table.name.table, to_json(table)?];
        self.change("REPLACE INTO dynamic_tables VALUES (?, ?, ?, ?)", values)
    }

    pub fn remove_dynamic_table(&self, name: &TableRef) -> Result<()> {
        self.change("DELETE FROM dynamic_tables WHERE key = ?", [name.key()])
    }

    pub fn resources(&self) -> Result<Vec<(String, Options)>> {
        self.select("SELECT name, options FROM resources ORDER BY key", |row| Ok((row.get(0)?, json(row, 1)?)))
    }

    pub fn put_resource(&self, name: &str, options: &Options) -> Result<()> {
        self.change("REPLACE INTO resources VALUES (?, ?, ?)", params![name.to_lowercase(), name, to_json(options)?])
    }

    pub fn remove_resource(&self, name: &str) -> Result<()> {
        self.change("DELETE FROM resources WHERE key = ?", [name.to_lowercase()])
    }

    /// Also forgets the runs that are too old, and those beyond [`RUNS_KEPT`].
    pub fn add_refresh(&self, table_id: &str, run: &RefreshRun) -> Result<()> {
        let (text, started) = (to_json(run)?, run.started_at_micros);
        self.with(|connection| {
            let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let insert = "INSERT INTO refresh_history (table_id, partition_name, started_at, run) VALUES (?, ?, ?, ?)";
            transaction.execute(insert, params![table_id, run.partition, started, text])?;
            transaction.execute("DELETE FROM refresh_history WHERE started_at < ?", [started - HISTORY_MICROS])?;
            transaction.execute(
                "DELETE FROM refresh_history WHERE table_id = ?1 AND partition_name IS ?2 AND id <=
                 (SELECT id FROM refresh_history WHERE table_id = ?1 AND partition_name IS ?2 ORDER BY id DESC LIMIT 1 OFFSET ?3)",
                params![table_id, run.partition, RUNS_KEPT],
            )?;
            transaction.commit()
        })
    }

    /// Without the rows that only mark a round over all partitions.
    pub fn refreshes(&self) -> Result<Vec<RefreshRun>> {
        let mut runs = self.select("SELECT id, run FROM refresh_history ORDER BY id", run_of)?;
        runs.retain(|run| run.mode.is_some() || run.error.is_some());
        Ok(runs)
    }

    /// The last run of each partition of a table, oldest first.
    pub fn last_refreshes(&self, table_id: &str) -> Result<Vec<RefreshRun>> {
        let sql = "SELECT id, run FROM refresh_history
                   WHERE id IN (SELECT max(id) FROM refresh_history WHERE table_id = ? GROUP BY partition_name) ORDER BY id";
        self.select_by(sql, [table_id], run_of)
    }
}
