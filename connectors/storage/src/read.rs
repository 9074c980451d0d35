//! Reads a table's own data file back, outside of any query.

use std::{ops::Range, sync::Arc};

use arrow::{array::RecordBatch, datatypes::Fields};
use bytes::Bytes;
use freshet_api::{Error, Result, source::CHUNK_RECORDS, types};
use futures::{FutureExt, Stream, TryFutureExt, TryStreamExt, future::BoxFuture};
use object_store::{ObjectStoreExt, path::Path};
use parquet::{
    arrow::{
        ParquetRecordBatchStreamBuilder, ProjectionMask,
        arrow_reader::{ArrowReaderOptions, RowSelection, RowSelector},
        async_reader::AsyncFileReader,
    },
    errors::{self, ParquetError},
    file::metadata::{ParquetMetaData, ParquetMetaDataReader},
};
use roaring::RoaringBitmap;

use crate::{Store, exact_path, store_error};

const BATCH_BYTES: usize = 1 << 20;

/// Some of a file's rows, by their numbers.
#[derive(Clone, Debug)]
pub enum Pick {
    Only(Arc<RoaringBitmap>),
    Except(Arc<RoaringBitmap>),
}

impl Pick {
    pub fn all() -> Self {
        Self::Except(Arc::default())
    }

    /// How many it takes of a file with `total` rows.
    pub fn count(&self, total: u64) -> u64 {
        match self {
            Self::Only(rows) => rows.len(),
            Self::Except(rows) => total.saturating_sub(rows.len()),
        }
    }

    /// `None` if it names a row that the file does not have.
    pub fn selection(&self, total: u64) -> Option<RowSelection> {
        let (named, takes_named) = match self {
            Self::Only(rows) => (rows, true),
            Self::Except(rows) => (rows, false),
        };
        let selector = |is_named: bool, row_count: usize| RowSelector { row_count, skip: is_named != takes_named };
        let (mut selectors, mut next, mut runs) = (Vec::new(), 0, named.iter());
        while let Some(run) = runs.next_range() {
            let (start, end) = (*run.start() as usize, *run.end() as usize + 1);
            selectors.extend([selector(false, start - next), selector(true, end - start)]);
            next = end;
        }
        selectors.push(selector(false, (total as usize).checked_sub(next)?));
        Some(selectors.into())
    }
}

/// A file whose footer has been read.
pub struct Reader {
    path: String,
    builder: ParquetRecordBatchStreamBuilder<StoredFile>,
}

fn read_error(path: &str, cause: &ParquetError) -> Error {
    match cause {
        ParquetError::External(inner) if let Some(cause) = inner.downcast_ref() => {
            store_error("read a data file", cause)
        }
        _ => damaged(path, cause),
    }
}

pub fn damaged(path: &str, cause: impl std::fmt::Display) -> Error {
    Error::new(format!("the data file `{path}` is damaged: {cause}")).hint("restore it from a backup")
}

impl Reader {
    pub async fn open(store: &Store, path: &str, size: u64) -> Result<Self> {
        let file = StoredFile { store: Arc::clone(store), path: exact_path(path)?, size };
        let builder = ParquetRecordBatchStreamBuilder::new(file).await.map_err(|cause| read_error(path, &cause))?;
        Ok(Self { path: path.into(), builder })
    }

    pub fn row_count(&self) -> u64 {
        self.builder.metadata().file_metadata().num_rows() as u64
    }

    /// The picked rows after the first `skipped` of them, with those of `columns` that the file has.
    pub fn rows(
        self,
        columns: &Fields,
        pick: &Pick,
        skipped: u64,
    ) -> Result<impl Stream<Item = Result<RecordBatch>> + use<>> {
        let selection = pick.selection(self.row_count());
        let Self { path, builder } = self;
        let selection = selection.ok_or_else(|| damaged(&path, "it has fewer rows than its deletion vector"))?;
        let present =
            columns.iter().filter_map(|column| Some(types::find(builder.schema().fields(), column.name())?.0));
        let mask = ProjectionMask::roots(builder.parquet_schema(), present);
        let groups = builder.metadata().row_groups().iter();
        let widest_row = groups.map(|group| group.total_byte_size() / group.num_rows().max(1)).max();
        let batch_size = (BATCH_BYTES / widest_row.unwrap_or(1).max(1) as usize).clamp(1, CHUNK_RECORDS);
        let builder = builder.with_projection(mask).with_row_selection(selection).with_offset(skipped as usize);
        let batches = builder.with_batch_size(batch_size).build().map_err(|cause| read_error(&path, &cause))?;
        Ok(batches.map_err(move |cause| read_error(&path, &cause)))
    }
}

struct StoredFile {
    store: Store,
    path: Path,
    size: u64,
}

impl AsyncFileReader for StoredFile {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, errors::Result<Bytes>> {
        self.store.get_range(&self.path, range).map_err(|cause| ParquetError::External(cause.into())).boxed()
    }

    fn get_metadata<'a>(
        &'a mut self,
        _: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, errors::Result<Arc<ParquetMetaData>>> {
        let size = self.size;
        ParquetMetaDataReader::new().load_and_finish(self, size).map_ok(Arc::new).boxed()
    }
}
