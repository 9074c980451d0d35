//! Finds the rows of some keys, reading only the files and pages whose bounds allow one.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use arrow::{
    array::{ArrayRef, RecordBatch},
    compute::filter_record_batch,
    datatypes::Fields,
};
use freshet_api::{Result, types};
use freshet_storage::{
    Store,
    read::{Pick, Reader},
};
use freshet_table::{Batches, DataFile, Slice, Table};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use roaring::RoaringBitmap;
use tokio_util::task::AbortOnDropHandle;

use super::{
    keys::{Keys, Matcher, may_hold},
    pages::remove_runs,
    pruning::FileBounds,
};
use crate::incremental::weights::recast;

/// Fewer rows are not worth a task of their own, and more would hold too many matches at once.
const PIECE_ROWS: std::ops::RangeInclusive<u64> = 30_000..=1_000_000;

pub struct Lookup {
    matcher: Matcher,
    /// As [`Matcher::ordered`].
    ordered: Vec<(usize, ArrayRef)>,
    columns: Fields,
    parallelism: usize,
    decoded: Arc<AtomicU64>,
}

pub struct Found {
    /// The index of the file, among those given.
    pub file: usize,
    /// Where each row is in it.
    pub numbers: Vec<u32>,
    pub rows: RecordBatch,
}

/// Some rows of a file, which are yet to be read.
struct Piece {
    file: usize,
    numbers: Arc<RoaringBitmap>,
    batches: Batches,
}

/// Tells where in their file the rows of a piece are. A bitmap's own ways to skip ahead are slow.
struct Numbering<'a> {
    runs: roaring::bitmap::Iter<'a>,
    /// How many rows the runs so far have, and how many of the file lie between them.
    taken: u32,
    skipped: u32,
}

impl<'a> Numbering<'a> {
    fn new(numbers: &'a RoaringBitmap) -> Self {
        Self { runs: numbers.iter(), taken: 0, skipped: 0 }
    }

    /// Rows must be asked for in their order.
    fn of(&mut self, row: u32) -> Option<u32> {
        while row >= self.taken {
            let run = self.runs.next_range()?;
            self.skipped = run.start() - self.taken;
            self.taken += run.end() - run.start() + 1;
        }
        Some(row + self.skipped)
    }
}

impl Lookup {
    /// The rows that it finds have `columns`, among which the keys name theirs.
    pub fn new(keys: &Keys, columns: &Fields, parallelism: usize) -> Result<Self> {
        let matcher = Matcher::new(keys, columns)?;
        Ok(Self { ordered: matcher.ordered(), matcher, columns: columns.clone(), parallelism, decoded: Arc::default() })
    }

    /// Adds each row that is decoded to `counter`.
    pub fn counting(self, counter: &Arc<AtomicU64>) -> Self {
        Self { decoded: Arc::clone(counter), ..self }
    }

    /// Removes from `rows` the pages that hold none of the keys.
    pub fn rule_out(&self, reader: &Reader, stored: &Fields, rows: &mut RoaringBitmap) {
        for (index, values) in &self.ordered {
            let Some((bounds, lengths)) = reader.bounds(stored[*index].name()) else { continue };
            remove_runs(rows, &lengths, &may_hold(values, &bounds).unwrap_or_default());
        }
    }

    pub fn matches_among(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        Ok(filter_record_batch(rows, &self.matcher.matches(rows)?)?)
    }

    /// The rows of a file that are to be read, in pieces.
    fn narrow(&self, reader: &Reader, stored: &Fields, pick: &Pick) -> Vec<Arc<RoaringBitmap>> {
        let mut rows = pick.rows(reader.row_count());
        self.rule_out(reader, stored, &mut rows);
        let size = rows.len().div_ceil(self.parallelism as u64).clamp(*PIECE_ROWS.start(), *PIECE_ROWS.end());
        let mut pieces = Vec::new();
        while !rows.is_empty() {
            let mut piece = rows.clone();
            piece.remove_biggest(rows.len().saturating_sub(size));
            rows.remove_smallest(size);
            pieces.push(Arc::new(piece));
        }
        pieces
    }

    async fn read(self: Arc<Self>, Piece { file, numbers, mut batches }: Piece) -> Result<Vec<Found>> {
        let (mut found, mut numbering, mut before) = (Vec::new(), Numbering::new(&numbers), 0);
        while let Some(rows) = batches.try_next().await? {
            self.decoded.fetch_add(rows.num_rows() as u64, Ordering::Relaxed);
            let rows = recast(&rows, &self.columns)?;
            let matches = self.matcher.matches(&rows)?;
            let own: Vec<_> = matches.values().set_indices_u32().map_while(|row| numbering.of(before + row)).collect();
            before += rows.num_rows() as u32;
            if !own.is_empty() {
                found.push(Found { file, numbers: own, rows: filter_record_batch(&rows, &matches)? });
            }
        }
        Ok(found)
    }

    fn read_all(self, pieces: Vec<Piece>) -> BoxStream<'static, Result<Found>> {
        let (parallelism, this) = (self.parallelism, Arc::new(self));
        let tasks = futures::stream::iter(pieces).map(move |piece| {
            let task = AbortOnDropHandle::new(tokio::spawn(Arc::clone(&this).read(piece)));
            async { task.await? }
        });
        tasks.buffered(parallelism).map_ok(|found| futures::stream::iter(found).map(Ok)).try_flatten().boxed()
    }

    /// `stored` has the table's name for each of the lookup's columns.
    pub async fn in_table(
        self,
        table: Table,
        files: Vec<DataFile>,
        stored: &Fields,
    ) -> Result<BoxStream<'static, Result<Found>>> {
        let pieces = self.pieces(&table, &files, stored).await?;
        Ok(self.read_all(pieces))
    }

    /// How many rows [`Lookup::in_table`] would decode.
    pub async fn cost_in_table(&self, table: &Table, files: &[DataFile], stored: &Fields) -> Result<u64> {
        Ok(self.pieces(table, files, stored).await?.iter().map(|piece| piece.numbers.len()).sum())
    }

    /// For each file, whether the table's log allows that it holds one of the keys.
    pub fn candidates(&self, table: &Table, files: &[DataFile], stored: &Fields) -> Vec<bool> {
        let mut passes = vec![true; files.len()];
        let (columns, partition_by) = (types::relaxed(table.columns()), table.columns_in_log());
        let bounds = FileBounds::new(&columns, partition_by, files);
        for (index, values) in &self.ordered {
            let own = bounds.of(stored[*index].name()).and_then(|bounds| may_hold(values, &bounds));
            passes.iter_mut().zip(own.unwrap_or_default()).for_each(|(passes, own)| *passes &= own);
        }
        passes
    }

    async fn pieces(&self, table: &Table, files: &[DataFile], stored: &Fields) -> Result<Vec<Piece>> {
        let (passes, mut pieces) = (self.candidates(table, files, stored), Vec::new());
        for (index, file) in files.iter().enumerate() {
            if !passes[index] {
                continue;
            }
            let reader = Reader::open_indexed(table.stored_file(file)?).await?;
            for numbers in self.narrow(&reader, stored, &table.live(file).await?.pick) {
                let slice = Slice { file: file.clone(), pick: Pick::Only(Arc::clone(&numbers)) };
                pieces.push(Piece { file: index, numbers, batches: table.rows_in(reader.clone(), &slice, stored, 0)? });
            }
        }
        Ok(pieces)
    }

    /// In files, each a path and a size, that have exactly the lookup's columns.
    pub async fn in_files(self, store: &Store, files: Vec<(String, u64)>) -> Result<BoxStream<'static, Result<Found>>> {
        let mut pieces = Vec::new();
        for (file, (path, size)) in files.into_iter().enumerate() {
            let reader =
                Reader::open_indexed(freshet_storage::stored_file::StoredFile::new(store, &path, size)?).await?;
            for numbers in self.narrow(&reader, &self.columns, &Pick::all()) {
                let batches = reader.clone().rows(&self.columns, &Pick::Only(Arc::clone(&numbers)), 0)?.boxed();
                pieces.push(Piece { file, numbers, batches });
            }
        }
        Ok(self.read_all(pieces))
    }
}
