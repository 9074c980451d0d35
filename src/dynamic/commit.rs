//! Puts the result of a refresh into its table.

use std::sync::Arc;

use arrow::{array::RecordBatch, datatypes::Fields};
use async_trait::async_trait;
use datafusion::common::HashMap;
use freshet_api::{
    Error, Result,
    sink::{Outcome, StagedFile},
    types,
};
use freshet_storage::{Compression, Store};
use freshet_table::{DataFile, Doom, Doomed, Finder, Table, Transaction};
use futures::TryStreamExt;
use roaring::RoaringBitmap;

use super::{
    ledger::{Entry, Kept, Ledger, PARTITION_LIST},
    scope::{self, Partitioning, state_store},
};
use crate::{
    incremental::{State, StateFiles, weights},
    scan::{Keys, Lookup},
};

/// A smaller file is written again when it loses rows, so that any engine can read a small table.
const ROWS_WORTH_A_VECTOR: u64 = 50_000;
const BYTES_WORTH_A_VECTOR: u64 = 2 << 20;
const COMMIT_LOCK: &str = "commit";

pub enum Removal {
    /// All rows of the scope.
    All,
    /// One stored row for each of these, which have the table's columns.
    Rows(RecordBatch),
    Nothing,
}

pub struct Update {
    /// The ledger's key for the entry.
    pub key: String,
    pub entry: Entry,
    pub kept: Kept,
    /// The entries that it rests on, as they were read.
    pub based_on: Vec<Entry>,
    pub removal: Removal,
    pub files: Vec<StagedFile>,
    /// Those of the files, which the table is to have.
    pub columns: Fields,
    pub compression: Compression,
    pub parallelism: usize,
}

pub struct Committed {
    pub ledger: Ledger,
    /// How many rows.
    pub removed: u64,
    /// The files of state that is of no more use.
    garbage: Vec<(Vec<String>, Store)>,
}

/// An entry whose rows and state still stand at later versions of its sources.
pub struct Idle {
    pub key: String,
    pub earlier: Entry,
    pub next: Entry,
}

/// Fences a commit unless the table is at this version.
pub(super) struct Unmoved(pub u64);

#[async_trait]
impl Finder for Unmoved {
    async fn find(&mut self, table: &mut Table, _: &mut Doomed) -> Result<bool> {
        Ok(table.version() == self.0)
    }
}

#[derive(Default)]
struct Found {
    rows: Vec<(String, Doom)>,
    count: u64,
    in_large_file: bool,
}

#[async_trait]
impl Finder for Found {
    async fn find(&mut self, _: &mut Table, doomed: &mut Doomed) -> Result<bool> {
        self.rows.iter().for_each(|(path, doom)| doomed.add(path, doom.clone()));
        Ok(true)
    }

    fn is_frequent(&self) -> bool {
        self.in_large_file
    }
}

impl Update {
    /// The entries whose change would make a refresh under `key` stale.
    pub fn basis(ledger: &Ledger, key: &str, scope: &scope::Scope) -> Vec<Entry> {
        match key {
            PARTITION_LIST => ledger.entry(key).cloned().into_iter().collect(),
            _ => ledger.overlapping(scope).cloned().collect(),
        }
    }

    async fn find(&self, table: &mut Table) -> Result<Found> {
        let (partitioning, mut files, mut found) =
            (Partitioning::of(&table.definition()), Vec::new(), Found::default());
        if matches!(self.removal, Removal::Nothing) {
            return Ok(found);
        }
        for file in table.files().await? {
            files.extend(
                self.entry.scope.contains(&partitioning.scope_of_file(&file.partition_values)?).then_some(file),
            );
        }
        if let Removal::Rows(rows) = &self.removal {
            return find_rows(table, files, rows, self.parallelism).await;
        }
        found.count = table.live_count(&files).await?;
        found.rows.extend(files.into_iter().map(|file| (file.path, Doom::WholeFile)));
        Ok(found)
    }

    /// `None` if the refresh has to start again.
    pub async fn commit(&self, table: &mut Table) -> Result<Option<Committed>> {
        let (based_on, _lock) = (table.columns().clone(), scope::lock(table, COMMIT_LOCK, false).await?);
        let mut fenced_at = None;
        loop {
            let mut ledger = Ledger::read(table).await?;
            let is_stale = Self::basis(&ledger, &self.key, &self.entry.scope) != self.based_on;
            if is_stale || *table.columns() != based_on || fenced_at == Some(table.version()) {
                table.discard(&self.files).await;
                return Ok(None);
            }
            let (mut found, mut unused) = (self.find(table).await?, Vec::new());
            ledger.kept = Some(self.kept.clone());
            match &*self.key {
                PARTITION_LIST => ledger.set(self.key.clone(), Some(self.entry.clone())),
                _ => unused = ledger.replace(self.entry.clone(), self.columns != based_on),
            }
            // Found before the commit, since what comes after it may be a successor's.
            let (own, mut garbage) = ((self.key.clone(), self.entry.state.clone()), Vec::new());
            for (key, files) in unused.into_iter().map(|key| (key, StateFiles::default())).chain([own]) {
                let store = state_store(table, &key);
                garbage.push((State::new(Arc::clone(&store), files).strays().await, store));
            }
            let (removed, version) = (found.count, table.version());
            let change = Transaction {
                columns: &self.columns,
                removes: vec![&mut found],
                files: &self.files,
                compression: self.compression,
                ..Transaction::new("REFRESH", &based_on)
            };
            let outcome = ledger.commit(table, change).await.map_err(|error| {
                match self.columns == based_on || error.is_transient() {
                    true => error,
                    false => error
                        .hint("the query's columns have changed; TRUNCATE the table, and refresh each partition again"),
                }
            });
            match outcome? {
                Outcome::Committed => return Ok(Some(Committed { ledger, removed, garbage })),
                Outcome::Fenced => fenced_at = Some(version),
            }
        }
    }
}

impl Committed {
    pub async fn remove_garbage(&self) {
        for (paths, store) in &self.garbage {
            let _ = freshet_storage::remove_all(store, paths).await;
        }
    }
}

async fn find_rows(table: &Table, files: Vec<DataFile>, rows: &RecordBatch, parallelism: usize) -> Result<Found> {
    let (columns, encoded) = (types::relaxed(table.columns()), weights::encode(rows.columns())?);
    let mut wanted = HashMap::<&[u8], u64>::new();
    encoded.iter().for_each(|row| *wanted.entry(row.data()).or_default() += 1);
    let names: Vec<_> = columns.iter().map(|column| column.name().clone()).collect();
    let keys = Keys::of(rows, &names)?.ok_or_else(|| Error::internal("a table without columns"))?;
    let mut matches =
        Lookup::new(&keys, &columns, parallelism)?.in_table(table.clone(), files.clone(), &columns).await?;
    let mut found = Found::default();
    while found.count < rows.num_rows() as u64
        && let Some(candidates) = matches.try_next().await?
    {
        let mut numbers = RoaringBitmap::new();
        for (row, number) in weights::encode(candidates.rows.columns())?.iter().zip(candidates.numbers) {
            if let Some(left @ 1..) = wanted.get_mut(row.data()) {
                *left -= 1;
                numbers.insert(number);
            }
        }
        let file = &files[candidates.file];
        found.count += numbers.len();
        found.in_large_file |=
            file.size >= BYTES_WORTH_A_VECTOR || file.row_count().is_some_and(|rows| rows >= ROWS_WORTH_A_VECTOR);
        found.rows.push((file.path.clone(), Doom::Rows(numbers)));
    }
    match found.count == rows.num_rows() as u64 {
        true => Ok(found),
        false => Err(Error::new("the table lacks rows that the change removes")),
    }
}

/// Commits the marks of rows that something other than a refresh has changed, which the log keeps only for a time.
pub async fn keep_marks(table: &mut Table) -> Result<()> {
    commit_ledger(table, "HOLD", &[]).await.map(drop)
}

/// Moves idle entries on, all in one commit, unless something has happened to them since. Returns the ledger.
pub async fn commit_ledger(table: &mut Table, operation: &'static str, idle: &[Idle]) -> Result<Ledger> {
    let _lock = scope::lock(table, COMMIT_LOCK, false).await?;
    loop {
        let (mut ledger, columns) = (Ledger::read(table).await?, table.columns().clone());
        for Idle { key, earlier, next } in idle {
            if ledger.entry(key) == Some(earlier) {
                ledger.set(key.clone(), Some(next.clone()));
            }
        }
        if !ledger.has_changes()
            || ledger.commit(table, Transaction::new(operation, &columns)).await? == Outcome::Committed
        {
            return Ok(ledger);
        }
    }
}
