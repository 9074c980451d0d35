//! Definitions and history, in SQLite under `_freshet/`. Progress is not here: it lives with the tables.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use freshet_api::{Error, Options, Result};
use freshet_storage::lookup::may_exist;
use parking_lot::Mutex;
use rusqlite::{Connection, OpenFlags, Params, Row, TransactionBehavior, params};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{TableRef, history::SchemaChange};
use crate::sql::ast::TableSpec;

/// Each entry takes the format from one version to the next. Released entries never change.
const MIGRATIONS: [&str; 4] = [
    "
    CREATE TABLE catalogs (key TEXT PRIMARY KEY, name TEXT NOT NULL, options TEXT NOT NULL);
    CREATE TABLE declared_tables (key TEXT PRIMARY KEY, database TEXT NOT NULL, name TEXT NOT NULL, spec TEXT NOT NULL);
    CREATE TABLE pipelines (
        key TEXT PRIMARY KEY, name TEXT NOT NULL, sink_database TEXT NOT NULL, sink_table TEXT NOT NULL,
        progress_key TEXT NOT NULL, source TEXT NOT NULL, state TEXT NOT NULL, error TEXT
    );
    CREATE TABLE schema_history (
        id INTEGER PRIMARY KEY AUTOINCREMENT, delivery TEXT UNIQUE, table_name TEXT NOT NULL, pipeline TEXT,
        change TEXT NOT NULL
    );
",
    "
    CREATE TABLE views (key TEXT PRIMARY KEY, database TEXT NOT NULL, name TEXT NOT NULL, statement TEXT NOT NULL);
    ALTER TABLE pipelines ADD COLUMN statement TEXT NOT NULL DEFAULT 'null';
",
    "
    CREATE TABLE dynamic_tables (key TEXT PRIMARY KEY, database TEXT NOT NULL, name TEXT NOT NULL, definition TEXT NOT NULL);
    CREATE TABLE resources (key TEXT PRIMARY KEY, name TEXT NOT NULL, options TEXT NOT NULL);
    CREATE TABLE refresh_history (
        id INTEGER PRIMARY KEY AUTOINCREMENT, table_id TEXT NOT NULL, partition_name TEXT, started_at INTEGER NOT NULL,
        run TEXT NOT NULL
    );
    CREATE INDEX refreshes_by_table ON refresh_history (table_id, partition_name);
    CREATE INDEX refreshes_by_age ON refresh_history (started_at);
",
    "
    ALTER TABLE pipelines ADD COLUMN is_suspended INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE pipelines ADD COLUMN epoch INTEGER NOT NULL DEFAULT 0;
    CREATE TABLE mirrors (
        key TEXT PRIMARY KEY, database TEXT NOT NULL, statement TEXT NOT NULL, epoch INTEGER NOT NULL, tables TEXT NOT NULL
    );
    CREATE TABLE revisions (definitions INTEGER NOT NULL, pipelines INTEGER NOT NULL);
    INSERT INTO revisions VALUES (1, 1);
",
];

pub(super) const HISTORY_MICROS: i64 = 30 * 86_400 * 1_000_000;

/// A statement, with all that its meaning depends on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredStatement {
    pub text: String,
    pub base_dir: PathBuf,
    pub catalog: String,
    pub database: String,
    pub settings: Options,
    /// What names the pipelines that share their readers with it.
    #[serde(default)]
    pub group: Option<String>,
    #[serde(default)]
    pub is_from_client: bool,
}

impl StoredStatement {
    pub fn means_the_same(&self, other: &Self) -> bool {
        serde_json::to_value(self).ok() == serde_json::to_value(other).ok()
    }
}

/// Numbers that change with the catalog, by which a process sees what others have done.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Revisions {
    pub definitions: i64,
    pub pipelines: i64,
}

pub struct HistoryEntry {
    pub id: i64,
    pub table: String,
    pub pipeline: Option<String>,
    pub change: SchemaChange,
}

pub struct Store {
    path: PathBuf,
    /// Takes the file's place where nothing may be written.
    scratch: Option<Mutex<Connection>>,
    /// A connection that holds no lock, with the inode that it was opened on.
    idle: Mutex<Option<(u64, Connection)>>,
}

pub(super) fn json<T: DeserializeOwned>(row: &Row, index: usize) -> rusqlite::Result<T> {
    serde_json::from_str(&row.get::<_, String>(index)?)
        .map_err(|cause| rusqlite::Error::FromSqlConversionFailure(index, rusqlite::types::Type::Text, cause.into()))
}

pub(super) fn to_json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(Error::internal)
}

impl Store {
    /// The file appears with the first write.
    pub fn open(folder: &Path) -> Result<Self> {
        let store = Self { path: folder.join("catalog.db"), scratch: None, idle: Mutex::default() };
        store.catalogs().map(|_| store)
    }

    /// A copy of the definitions in memory.
    pub fn scratch_copy(&self) -> Result<Self> {
        let mut connection = Connection::open_in_memory().map_err(|cause| self.error(cause))?;
        self.migrate(&mut connection)?;
        let copy = Self { path: self.path.clone(), scratch: Some(Mutex::new(connection)), idle: Mutex::default() };
        self.catalogs()?.iter().try_for_each(|(name, options)| copy.put_catalog(name, options))?;
        self.declared_tables()?.iter().try_for_each(|(name, spec)| copy.put_declared_table(name, spec))?;
        self.views()?.iter().try_for_each(|(name, statement)| copy.put_view(name, statement))?;
        self.pipelines()?.iter().try_for_each(|pipeline| copy.put_pipeline(pipeline))?;
        self.dynamic_tables()?.iter().try_for_each(|table| copy.put_dynamic_table(table))?;
        self.resources()?.iter().try_for_each(|(name, options)| copy.put_resource(name, options))?;
        Ok(copy)
    }

    fn error(&self, cause: rusqlite::Error) -> Error {
        use rusqlite::ErrorCode::*;
        const START_ANEW: &str =
            "move it away and run the pipeline files again; rows and positions are kept with the tables";
        let message = format!("cannot use the catalog `{}`: {cause}", self.path.display());
        match cause.sqlite_error_code() {
            // On a full or failing disk, SQLite also finds that it cannot open the file, or only for reading.
            Some(DatabaseBusy | DiskFull | SystemIoFailure | CannotOpen | ReadOnly) => Error::transient(message),
            // It takes a read that fails for damage.
            Some(DatabaseCorrupt) => Error::transient(message).hint(format!("if the disk is sound, {START_ANEW}")),
            Some(NotADatabase) => Error::new(message).hint(START_ANEW),
            _ => Error::new(message),
        }
    }

    fn version(&self, connection: &Connection) -> Result<usize> {
        let version: u32 =
            connection.query_row("PRAGMA user_version", [], |row| row.get(0)).map_err(|e| self.error(e))?;
        if version as usize > MIGRATIONS.len() {
            let what = format!("the catalog `{}`", self.path.display());
            return Err(Error::newer_format(what, version, MIGRATIONS.len() as u32));
        }
        Ok(version as usize)
    }

    fn migrate(&self, connection: &mut Connection) -> Result<()> {
        if self.version(connection)? == MIGRATIONS.len() {
            return Ok(());
        }
        let failed = |cause| self.error(cause);
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate).map_err(failed)?;
        let steps = MIGRATIONS[self.version(&transaction)?..].concat();
        transaction.execute_batch(&format!("{steps} PRAGMA user_version = {}", MIGRATIONS.len())).map_err(failed)?;
        transaction.commit().map_err(failed)
    }

    /// A lock lasts one operation, so that other processes are never kept out for long.
    pub(super) fn with<T>(&self, work: impl FnOnce(&mut Connection) -> rusqlite::Result<T>) -> Result<T> {
        let failed = |cause| self.error(cause);
        if let Some(scratch) = &self.scratch {
            return work(&mut scratch.lock()).map_err(failed);
        }
        if !may_exist(&self.path) {
            self.create_file().map_err(|cause| Error::io(format_args!("create `{}`", self.path.display()), &cause))?;
        }
        let inode =
            fs::metadata(&self.path).map(|about| std::os::unix::fs::MetadataExt::ino(&about)).unwrap_or_default();
        let idle = self.idle.lock().take().filter(|(opened_on, _)| *opened_on == inode);
        let mut connection = idle.map_or_else(|| self.connect(), |(_, connection)| Ok(connection)).map_err(failed)?;
        self.migrate(&mut connection)?;
        let result = work(&mut connection).map_err(failed)?;
        *self.idle.lock() = Some((inode, connection));
        Ok(result)
    }

    fn connect(&self) -> rusqlite::Result<Connection> {
        let connection = Connection::open_with_flags(&self.path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        connection.busy_timeout(Duration::from_secs(30))?;
        connection.pragma_update(None, "synchronous", "EXTRA").map(|()| connection)
    }

    /// Only its owner may read it, since a definition may hold a password.
    fn create_file(&self) -> std::io::Result<()> {
        self.path.parent().map_or(Ok(()), freshet_storage::durable::create_folder)?;
        let mut options = fs::OpenOptions::new();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        options.write(true).create(true).truncate(false).open(&self.path).map(drop)
    }

    pub(super) fn select<T>(&self, sql: &str, read: impl Fn(&Row) -> rusqlite::Result<T>) -> Result<Vec<T>> {
        self.select_by(sql, [], read)
    }

    pub(super) fn select_by<T>(
        &self,
        sql: &str,
        values: impl Params,
        read: impl Fn(&Row) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        if self.scratch.is_none() && !may_exist(&self.path) {
            return Ok(Vec::new());
        }
        self.with(|connection| connection.prepare(sql)?.query_map(values, read)?.collect())
    }

    pub(super) fn change(&self, sql: &str, values: impl Params) -> Result<()> {
        self.change_under("definitions", sql, values)
    }

    /// `revision` names the one of [`Revisions`] that goes up, if any row changes.
    pub(super) fn change_under(&self, revision: &str, sql: &str, values: impl Params) -> Result<()> {
        self.with(|connection| {
            let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            if transaction.execute(sql, values)? > 0 {
                transaction.execute(&format!("UPDATE revisions SET {revision} = {revision} + 1"), [])?;
            }
            transaction.commit()
        })
    }

    pub fn revisions(&self) -> Result<Revisions> {
        let read = |row: &Row| Ok(Revisions { definitions: row.get(0)?, pipelines: row.get(1)? });
        Ok(self.select("SELECT definitions, pipelines FROM revisions", read)?.pop().unwrap_or_default())
    }

    pub fn catalogs(&self) -> Result<Vec<(String, Options)>> {
        self.select("SELECT name, options FROM catalogs ORDER BY key", |row| Ok((row.get(0)?, json(row, 1)?)))
    }

    pub fn put_catalog(&self, name: &str, options: &Options) -> Result<()> {
        self.change("REPLACE INTO catalogs VALUES (?, ?, ?)", params![name.to_lowercase(), name, to_json(options)?])
    }

    pub fn remove_catalog(&self, name: &str) -> Result<()> {
        self.change("DELETE FROM catalogs WHERE key = ?", [name.to_lowercase()])
    }

    /// The tables that are only a definition: declared sources and blackholes.
    pub fn declared_tables(&self) -> Result<Vec<(TableRef, TableSpec)>> {
        self.select("SELECT database, name, spec FROM declared_tables ORDER BY key", |row| {
            Ok((TableRef::from_stored(row.get(0)?, row.get(1)?), json(row, 2)?))
        })
    }

    pub fn declared_table(&self, name: &TableRef) -> Result<Option<TableSpec>> {
        Ok(self.declared_tables()?.into_iter().find(|(other, _)| other.key() == name.key()).map(|(_, spec)| spec))
    }

    pub fn put_declared_table(&self, name: &TableRef, spec: &TableSpec) -> Result<()> {
        let values = params![name.key(), name.parent().stored(), name.table, to_json(spec)?];
        self.change("REPLACE INTO declared_tables VALUES (?, ?, ?, ?)", values)
    }

    pub fn remove_declared_table(&self, name: &TableRef) -> Result<()> {
        self.change("DELETE FROM declared_tables WHERE key = ?", [name.key()])
    }

    pub fn views(&self) -> Result<Vec<(TableRef, StoredStatement)>> {
        self.select("SELECT database, name, statement FROM views ORDER BY key", |row| {
            Ok((TableRef::from_stored(row.get(0)?, row.get(1)?), json(row, 2)?))
        })
    }

    pub fn view(&self, name: &TableRef) -> Result<Option<StoredStatement>> {
        Ok(self.views()?.into_iter().find(|(other, _)| other.key() == name.key()).map(|(_, statement)| statement))
    }

    pub fn put_view(&self, name: &TableRef, statement: &StoredStatement) -> Result<()> {
        self.change(
            "REPLACE INTO views VALUES (?, ?, ?, ?)",
            params![name.key(), name.parent().stored(), name.table, to_json(statement)?],
        )
    }

    pub fn remove_view(&self, name: &TableRef) -> Result<()> {
        self.change("DELETE FROM views WHERE key = ?", [name.key()])
    }

    /// Records changes once, however often they come under the same `delivery`, and forgets those that are too old.
    pub fn add_history(
        &self,
        delivery: Option<&str>,
        table: &TableRef,
        pipeline: Option<&str>,
        changes: &[SchemaChange],
    ) -> Result<()> {
        let changes = changes.iter().map(to_json).collect::<Result<Vec<_>>>()?;
        self.with(|connection| {
            let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            for (index, change) in changes.iter().enumerate() {
                transaction.execute(
                    "INSERT INTO schema_history (delivery, table_name, pipeline, change) SELECT ?1, ?2, ?3, ?4
                     WHERE NOT EXISTS (SELECT 1 FROM schema_history WHERE delivery = ?1)",
                    params![
                        delivery.map(|delivery| format!("{delivery}:{index}")),
                        table.to_string(),
                        pipeline,
                        change
                    ],
                )?;
            }
            let oldest = chrono::Utc::now().timestamp_micros() - HISTORY_MICROS;
            transaction.execute("DELETE FROM schema_history WHERE change ->> 'at_micros' < ?", [oldest])?;
            transaction.commit()
        })
    }

    pub fn history(&self) -> Result<Vec<HistoryEntry>> {
        self.select("SELECT id, table_name, pipeline, change FROM schema_history ORDER BY id", |row| {
            Ok(HistoryEntry { id: row.get(0)?, table: row.get(1)?, pipeline: row.get(2)?, change: json(row, 3)? })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_catalog_of_the_first_version_opens_whole() {
        let folder = tempfile::tempdir().unwrap();
        let pipeline =
            "INSERT INTO pipelines VALUES ('t', 't', 'default', 't', '(default)', 'src.a.b', 'stopped', NULL)";
        let first = format!("{} {pipeline}; PRAGMA user_version = 1", MIGRATIONS[0]);
        Connection::open(folder.path().join("catalog.db")).unwrap().execute_batch(&first).unwrap();
        let store = Store::open(folder.path()).unwrap();
        let [pipeline] = &store.pipelines().unwrap()[..] else { panic!("not one pipeline") };
        assert!(pipeline.source == "src.a.b" && pipeline.statement.is_none() && store.views().unwrap().is_empty());
    }

    #[test]
    fn a_catalog_from_a_later_release_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        Connection::open(folder.path().join("catalog.db")).unwrap().pragma_update(None, "user_version", 99).unwrap();
        let error = Store::open(folder.path()).err().unwrap().to_string();
        assert!(error.contains("format version 99") && error.contains("upgrade Freshet"), "{error}");
    }
}
