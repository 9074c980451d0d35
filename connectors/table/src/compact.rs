//! Compaction: merges small files, and drops deleted rows.
//!
//! It can run beside a writer that goes on deleting rows. They keep their order, so a row that is deleted from an
//! original meanwhile is deleted from the copy in the same commit.

use std::{collections::BTreeMap, sync::Arc};

use async_trait::async_trait;
use freshet_api::{
    Result,
    sink::{Outcome, StagedFile, Writer},
    types::{Zone, convert},
};
use freshet_storage::{read::Pick, write::FileWriter};
use futures::TryStreamExt;
use roaring::RoaringBitmap;

use crate::{DataFile, Doom, Doomed, Finder, Slice, Table, Transaction};

/// This many files of about one size make one of the next size, so that a row is written only a few times.
const FILES_PER_MERGE: usize = 10;
const SMALLEST_CLASS: u64 = 64 << 10;
/// A larger file is left alone, unless it has too many deleted rows.
const LARGE_ENOUGH: u64 = 64 << 20;
const GROUP_SIZE: u64 = 256 << 20;
/// What one commit takes on.
const ROUND_SIZE: u64 = 1 << 30;
const ROUND_FILES: usize = 4096;
const MOST_DELETED_PERCENT: u64 = 30;
const WRITER_MEMORY: usize = 16 << 20;

fn live_size(file: &DataFile) -> u64 {
    match file.deleted_count() {
        0 => file.size,
        deleted => {
            file.size
                - (file.size as f64 * deleted as f64 / file.row_count().unwrap_or(deleted).max(deleted) as f64) as u64
        }
    }
}

fn is_hollow(file: &DataFile) -> bool {
    file.size > SMALLEST_CLASS && live_size(file) * 100 <= file.size * (100 - MOST_DELETED_PERCENT)
}

/// The files that are to become one each. With `is_thorough`, whatever can be merged or has a deleted row.
pub fn plan(files: Vec<DataFile>, is_thorough: bool) -> Vec<Vec<DataFile>> {
    let mut classes = BTreeMap::<_, Vec<DataFile>>::new();
    for file in files {
        let is_small = live_size(&file) < LARGE_ENOUGH;
        let class = match is_thorough {
            true if is_small || file.deleted_count() > 0 => None,
            false if is_hollow(&file) => None,
            false if is_small => Some((live_size(&file) / SMALLEST_CLASS).checked_ilog10()),
            _ => continue,
        };
        classes.entry((file.partition_values.clone(), class)).or_default().push(file);
    }
    let mut groups = Vec::<Vec<DataFile>>::new();
    for ((_, class), files) in classes {
        if class.is_some() && files.len() < FILES_PER_MERGE {
            continue;
        }
        let mut size = GROUP_SIZE;
        for file in files {
            if size >= GROUP_SIZE || groups.last().is_some_and(|group| group.len() >= ROUND_FILES) {
                groups.push(Vec::new());
                size = 0;
            }
            size += live_size(&file);
            groups.last_mut().into_iter().for_each(|group| group.push(file.clone()));
        }
    }
    groups.retain(|group| group.len() > 1 || group[0].deleted_count() > 0);
    let (mut size, mut count) = (0, 0);
    let has_room = |group: &Vec<DataFile>| {
        let has_room = size < ROUND_SIZE && count < ROUND_FILES;
        (size, count) = (size + group.iter().map(live_size).sum::<u64>(), count + group.len());
        has_room
    };
    groups.into_iter().take_while(has_room).collect()
}

struct Original {
    file: DataFile,
    /// When it was copied.
    deleted: Arc<RoaringBitmap>,
    /// Where its rows start, counted through all the copies.
    start: u64,
}

#[derive(Default)]
struct Copies {
    originals: Vec<Original>,
    files: Vec<StagedFile>,
}

#[async_trait]
impl Finder for Copies {
    async fn find(&mut self, table: &mut Table, doomed: &mut Doomed) -> Result<bool> {
        table.files_by_path().await?;
        let add = |end: &mut u64, file: &StagedFile| {
            *end += file.rows;
            Some(*end)
        };
        let ends: Vec<_> = self.files.iter().scan(0, add).collect();
        let mut deleted_from_copies = vec![RoaringBitmap::new(); self.files.len()];
        for Original { file, deleted, start } in &self.originals {
            let Some(now) = table.files.as_ref().and_then(|files| files.get(&file.path)) else { return Ok(false) };
            let deleted_now = table.deleted_rows(now).await?;
            if !deleted.is_subset(&deleted_now) {
                return Ok(false);
            }
            for row in &*deleted_now - &**deleted {
                let place = start + u64::from(row) - deleted.rank(row);
                let copy = ends.partition_point(|end| *end <= place);
                deleted_from_copies[copy].insert((place - (ends[copy] - self.files[copy].rows)) as u32);
            }
            doomed.add(&file.path, Doom::WholeFile);
        }
        self.files.iter().zip(deleted_from_copies).for_each(|(file, rows)| doomed.add(&file.path, Doom::Rows(rows)));
        Ok(true)
    }
}

impl Table {
    /// One round of compaction. Returns `None` if nothing is due, and otherwise how many files it took.
    pub async fn compact(&mut self, is_thorough: bool) -> Result<Option<(Outcome, usize)>> {
        let _lease = self.catch_up_leased().await?;
        self.check_writable()?;
        if let Some(mut format) = self.format.clone()
            && let Some(count) = format.compact(self, is_thorough).await?
        {
            return self.adopt(format).map(|()| (count > 0).then_some((Outcome::Committed, count)));
        }
        let mut files = self.files().await?;
        // The rows of an earlier partitioning would not keep their order among the partitions of today's.
        files.retain(|file| self.format.is_none() || self.is_partition(&file.partition_values));
        let groups = plan(files, is_thorough);
        if groups.is_empty() {
            return Ok(None);
        }
        let (columns, compression, utc) = (self.columns().clone(), self.policy()?.compression, Zone::utc()?);
        let (mut copies, mut start) = (Copies::default(), 0);
        for group in groups {
            let mut writer = FileWriter::new(self.layout(compression), WRITER_MEMORY);
            for file in group {
                let deleted = self.deleted_rows(&file).await?;
                let slice = Slice { file, pick: Pick::Except(Arc::clone(&deleted)) };
                let mut batches = self.rows(&slice, &columns, 0).await?;
                copies.originals.push(Original { file: slice.file, deleted, start });
                while let Some(rows) = batches.try_next().await? {
                    start += rows.num_rows() as u64;
                    writer.write(convert::batch(&rows, &columns, &utc).map_err(freshet_api::Error::new)?).await?;
                }
            }
            copies.files.extend(writer.finish().await?);
        }
        let (files, count) = (copies.files.clone(), copies.originals.len());
        let transaction = Transaction {
            removes: vec![&mut copies],
            files: &files,
            changes_rows: false,
            compression,
            ..Transaction::new("OPTIMIZE", &columns)
        };
        let outcome = self.commit(transaction).await?;
        if outcome == Outcome::Fenced {
            self.discard(&files).await;
        }
        Ok(Some((outcome, count)))
    }

    /// Compacts all that can be, and returns how many files it took.
    pub async fn optimize(&mut self) -> Result<usize> {
        let (mut taken, given_turn) = (0, self.turn.clone());
        let mut rounds = self.files().await?.iter().map(|file| file.size).sum::<u64>() / ROUND_SIZE + 1;
        rounds += (self.files_by_path().await?.len() / ROUND_FILES) as u64;
        // A writer beside it makes new work all the time, so the rounds are counted.
        while let Some((outcome, count)) = if rounds > 0 { self.compact(true).await? } else { None } {
            match outcome {
                Outcome::Committed => (taken, rounds, self.turn) = (taken + count, rounds - 1, given_turn.clone()),
                Outcome::Fenced => self.turn = self.take_turn().await,
            }
        }
        self.turn = given_turn;
        Ok(taken)
    }
}
