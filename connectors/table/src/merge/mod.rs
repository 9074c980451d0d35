//! Applies changes to a table at a cost that follows the change: they are netted out, what is left of them goes into
//! new files, and the key index tells which stored rows those replace.

mod known_keys;
mod look_up;
mod new_keys;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use arrow::{array::RecordBatch, datatypes::Fields};
use async_trait::async_trait;
use freshet_api::{
    Error, Result,
    change::ChangeRows,
    sink::{Merging, StagedFile, Writer},
    types::{Zone, convert},
};
use freshet_storage::{
    Compression,
    collapse::{Buffer, Collapsed, Removal},
    digest::{Digest, Digester},
    index::KeyIndex,
    read::Pick,
    write::FileWriter,
};
use futures::TryStreamExt;
use roaring::RoaringBitmap;
use tokio::task::{JoinSet, block_in_place};

use self::{known_keys::KnownKeys, look_up::Among, new_keys::NewKeys};
use crate::{Doom, Doomed, Finder, Kind, Slice, Table};

/// Fewer rows are not worth a file of their own.
const ROWS_PER_WRITER: usize = 100_000;

/// About what it takes to remember where an unchanged value came from.
const DONOR_SIZE: usize = 200;

pub struct Merger {
    pub how: Merging,
    /// As [`Finder::is_frequent`].
    pub is_frequent: bool,
    compression: Compression,
    index: Option<KeyIndex>,
    /// The columns that the table is to have.
    columns: Fields,
    pending: Pending,
}

/// What the next commit will hold.
#[derive(Default)]
struct Pending {
    buffer: Buffer,
    staged: Vec<StagedFile>,
    /// The staged rows that later changes have replaced.
    superseded: Doomed,
    /// What is to go from the table, in the order of the digests.
    removals: Vec<Removal>,
    /// The staged rows that have no `removals`.
    new_keys: Option<NewKeys>,
    /// The commit removes all that the table holds.
    starts_empty: bool,
    /// The version from which unchanged values were first taken, the keys that were asked for, and their rows.
    read_at: Option<u64>,
    donor_keys: BTreeSet<Digest>,
    donors: BTreeSet<(String, u32)>,
    /// Someone has changed the columns under it.
    is_spoiled: bool,
    unmatched: u64,
    keys: KnownKeys,
}

impl Merger {
    pub fn new(how: Merging, compression: Compression) -> Self {
        Self { how, is_frequent: true, compression, index: None, columns: Fields::empty(), pending: Pending::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.pending.buffer.is_empty() && self.pending.staged.is_empty() && !self.reads_table()
    }

    /// After a flush: whether the commit needs it as a [`Finder`], and does more than append.
    pub fn reads_table(&self) -> bool {
        let Pending { removals, new_keys, superseded, is_spoiled, .. } = &self.pending;
        !removals.is_empty() || new_keys.is_some() || !superseded.is_empty() || *is_spoiled
    }

    /// Forgets the changes, once they are committed or given up.
    pub fn reset(&mut self) {
        self.pending = Pending::default();
    }

    /// The next commit removes all stored rows by other means, so none has to be looked for.
    pub fn start_empty(&mut self) {
        self.pending.starts_empty = true;
    }

    /// Someone else has changed the table's columns, so the commit will be fenced.
    pub fn spoil(&mut self) {
        self.pending.is_spoiled = true;
    }

    /// Takes changes for a table that is to have `columns`. Returns whether a commit is due.
    pub async fn apply(&mut self, table: &mut Table, changes: ChangeRows, columns: &Fields) -> Result<bool> {
        if table.kind == Kind::Hudi && self.how.matching.is_keyed() {
            self.pending.keys.note(&changes, &self.how.matching.columns(columns), self.how.memory / 16);
        }
        self.pending.buffer.push(changes);
        if self.pending.buffer.size() > self.how.memory / 2 {
            self.flush(table, columns).await?;
        }
        let keys = self.pending.removals.len() + self.pending.new_keys.as_ref().map_or(0, NewKeys::count);
        let held = keys * size_of::<Removal>() + self.pending.donors.len() * DONOR_SIZE;
        Ok(self.pending.is_spoiled || held > self.how.memory / 8)
    }

    /// Writes what waits, and returns all the files for the commit.
    pub async fn flush(&mut self, table: &mut Table, columns: &Fields) -> Result<Vec<StagedFile>> {
        self.columns = columns.clone();
        let based_on = table.columns().clone();
        let (buffer, digester) = (std::mem::take(&mut self.pending.buffer), self.digester(table));
        let first_new_key = self.first_new_key(table, &buffer).await?;
        let replaces = self.how.matching.is_keyed() && first_new_key.is_none();
        let mut collapsed = block_in_place(|| buffer.collapse(columns, &digester, replaces))?;
        let mut removals = std::mem::take(&mut collapsed.removals);
        let reads_table = (0..collapsed.batch_count()).any(|batch| !collapsed.wanted(batch).is_empty());
        let reads_staged = !removals.is_empty() && !self.pending.staged.is_empty();
        let _lease = if reads_table || reads_staged { Some(table.catch_up_leased().await?) } else { None };
        self.pending.is_spoiled |= *table.columns() != based_on;
        if self.pending.is_spoiled {
            return Ok(self.pending.staged.clone());
        }
        let files = self.write(table, collapsed, reads_table).await?;
        if reads_staged {
            let mut superseded = std::mem::take(&mut self.pending.superseded);
            self.remove(table, &mut removals, Among::Staged, &mut superseded).await?;
            self.pending.superseded = superseded;
        }
        first_new_key.into_iter().for_each(|least| self.note_new_keys(least, &files));
        self.pending.staged.extend(files);
        if !self.pending.starts_empty {
            add_up(&mut self.pending.removals, removals);
        }
        Ok(self.pending.staged.clone())
    }

    fn digester(&self, table: &Table) -> Digester {
        Digester::new(table.id(), self.how.matching.columns(&self.columns))
    }

    async fn write(&mut self, table: &mut Table, collapsed: Collapsed, reads_table: bool) -> Result<Vec<StagedFile>> {
        let (utc, name, columns) = (Zone::utc()?, table.name().to_owned(), self.columns.clone());
        let checked = move |rows: &RecordBatch| {
            let lost =
                |why| Error::new(format!("table `{name}`: a change keeps a value of a row that is not there: {why}"));
            convert::batch(rows, &columns, &utc).map_err(lost)
        };
        if reads_table {
            let mut writer = FileWriter::new(table.layout(self.compression), self.how.writer_memory);
            for batch in 0..collapsed.batch_count() {
                let earlier = self.earlier_rows(table, &collapsed.wanted(batch)).await?;
                writer.write(checked(&collapsed.rows(batch, &earlier)?)?).await?;
            }
            return writer.finish().await;
        }
        let writers = (collapsed.rows_left() / ROWS_PER_WRITER).clamp(1, self.how.parallelism);
        let (collapsed, mut writing) = (Arc::new(collapsed), JoinSet::new());
        for number in 0..writers {
            let mut writer = FileWriter::new(table.layout(self.compression), self.how.writer_memory);
            let (collapsed, checked) = (Arc::clone(&collapsed), checked.clone());
            writing.spawn(async move {
                let count = collapsed.batch_count();
                for batch in number * count / writers..(number + 1) * count / writers {
                    writer.write(checked(&collapsed.rows(batch, &HashMap::new())?)?).await?;
                }
                writer.finish().await
            });
        }
        let mut files = Vec::new();
        while let Some(written) = writing.join_next().await {
            files.extend(written??);
        }
        Ok(files)
    }

    /// The rows that `keys` had before the changes that are being written.
    async fn earlier_rows(&mut self, table: &mut Table, keys: &[Digest]) -> Result<HashMap<Digest, RecordBatch>> {
        let mut earlier = HashMap::new();
        let superseded = self.pending.superseded.clone();
        for among in [Among::Stored, Among::Staged].into_iter().filter(|_| !keys.is_empty()) {
            let found = self.look_up(table, keys.len(), &|index| keys[index], among, &superseded).await?;
            if among == Among::Stored {
                self.pending.donor_keys.extend(keys);
                self.pending.donors.extend(found.places());
            }
            let mut by_file = BTreeMap::<u32, BTreeMap<u32, Digest>>::new();
            for (key, file, row) in found.rows {
                by_file.entry(file).or_default().insert(row, keys[key as usize]);
            }
            for (file, wanted) in by_file {
                let pick = Pick::Only(Arc::new(wanted.keys().copied().collect()));
                let slice = Slice { file: found.files[file as usize].clone(), pick };
                let (mut batches, mut wanted) = (table.rows(&slice, &self.columns, 0).await?, wanted.into_values());
                while let Some(rows) = batches.try_next().await? {
                    earlier.extend((0..rows.num_rows()).zip(&mut wanted).map(|(row, key)| (key, rows.slice(row, 1))));
                }
            }
            self.pending.read_at.get_or_insert(table.version());
        }
        if earlier.len() < keys.len() {
            tracing::warn!(
                "{}: {} of the changes keep a large value of a row that the table does not have, so it is NULL; \
                 with REPLICA IDENTITY FULL, Postgres sends all values",
                table.name(),
                keys.len() - earlier.len()
            );
        }
        Ok(earlier)
    }

    /// Dooms the rows that `removals` ask for, and leaves those that are still owed.
    async fn remove(
        &mut self,
        table: &mut Table,
        removals: &mut Vec<Removal>,
        among: Among,
        doomed: &mut Doomed,
    ) -> Result<()> {
        let found = self.look_up(table, removals.len(), &|index| removals[index].digest, among, doomed).await?;
        let mut taken = vec![Vec::new(); found.files.len()];
        for (index, file, row) in found.rows {
            let count = &mut removals[index as usize].count;
            if *count > 0 {
                *count -= 1;
                taken[file as usize].push((row, index));
            }
        }
        let wants_keys = among == Among::Stored && taken.iter().any(|rows| !rows.is_empty());
        let keys = if wants_keys { self.pending.keys.by_digest(&self.digester(table))? } else { None };
        for (file, mut rows) in found.files.iter().zip(taken).filter(|(_, rows)| !rows.is_empty()) {
            rows.sort_unstable();
            let numbers = RoaringBitmap::from_sorted_iter(rows.iter().map(|(row, _)| *row)).map_err(Error::internal)?;
            doomed.add(&file.path, Doom::Rows(numbers));
            let digests = rows.iter().map(|(_, index)| removals[*index as usize].digest);
            doomed.keys.extend(keys.as_ref().and_then(|keys| Some((file.path.clone(), keys.take(digests)?))));
        }
        removals.retain(|removal| removal.count > 0);
        Ok(())
    }

    /// Says what the commit could not do, and forgets its changes.
    pub fn committed(&mut self, table: &Table) {
        if self.pending.unmatched > 0 {
            tracing::warn!(
                "{}: {} of the updates and deletes found no row equal to their old values; a PRIMARY KEY would match by key",
                table.name(),
                self.pending.unmatched
            );
        }
        self.reset();
    }
}

/// Both lists are in order, and so is the result.
fn add_up(all: &mut Vec<Removal>, more: Vec<Removal>) {
    if all.is_empty() {
        *all = more;
        return;
    }
    all.reserve_exact(more.len());
    all.extend(more);
    all.sort();
    all.dedup_by(|later, kept| {
        let is_same = later.digest == kept.digest;
        if is_same {
            kept.count = kept.count.saturating_add(later.count);
        }
        is_same
    });
}

#[async_trait]
impl Finder for Merger {
    async fn find(&mut self, table: &mut Table, doomed: &mut Doomed) -> Result<bool> {
        if self.pending.is_spoiled {
            return Ok(false);
        }
        if self.pending.read_at.is_some_and(|version| table.last_change > version) {
            let keys: Vec<_> = self.pending.donor_keys.iter().copied().collect();
            let now = self.look_up(table, keys.len(), &|index| keys[index], Among::Stored, &Doomed::default()).await?;
            if now.places().collect::<BTreeSet<_>>() != self.pending.donors {
                return Ok(false);
            }
        }
        self.pending.superseded.rows.iter().for_each(|(path, doom)| doomed.add(path, doom.clone()));
        self.doubt_new_keys(table).await?;
        let mut owed = self.pending.removals.clone();
        self.remove(table, &mut owed, Among::Stored, doomed).await?;
        if !self.how.matching.is_keyed() {
            self.pending.unmatched = owed.iter().map(|removal| u64::from(removal.count)).sum();
        }
        Ok(true)
    }

    fn is_frequent(&self) -> bool {
        self.is_frequent
    }
}
