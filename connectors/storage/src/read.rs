//! Reads a table's own data file back, outside of any query.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, RecordBatch, UInt64Array},
    datatypes::{DataType, FieldRef, Fields, Schema, TimeUnit},
};
use freshet_api::{
    Error, Result,
    source::CHUNK_RECORDS,
    types::{self, widen::retyped},
};
use futures::{Stream, TryStreamExt};
use parquet::{
    arrow::{
        ParquetRecordBatchStreamBuilder, ProjectionMask,
        arrow_reader::{
            ArrowReaderMetadata, ArrowReaderOptions, RowSelection, RowSelector, statistics::StatisticsConverter,
        },
    },
    basic::Type,
    errors::ParquetError,
    file::{metadata::PageIndexPolicy, page_index::column_index::ColumnIndexMetaData},
    schema::types::SchemaDescriptor,
};
use roaring::RoaringBitmap;

use crate::{has_statistics, relayed_error, stored_file::StoredFile};

const BATCH_BYTES: usize = 1 << 20;
/// A file this small is fetched in one piece when it is opened for lookups.
const SMALL_FILE: u64 = 256 << 10;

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

    /// The numbers of the rows that it takes of a file with `total` rows.
    pub fn rows(&self, total: u64) -> RoaringBitmap {
        match self {
            Self::Only(rows) => RoaringBitmap::clone(rows),
            Self::Except(rows) => {
                let mut all = RoaringBitmap::new();
                all.insert_range(0..total as u32);
                all - &**rows
            }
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
#[derive(Clone)]
pub struct Reader {
    path: String,
    file: StoredFile,
    metadata: ArrowReaderMetadata,
}

/// What is known of a column's values in each of some runs of rows. An unknown bound or count is NULL.
pub struct Bounds {
    pub least: ArrayRef,
    pub greatest: ArrayRef,
    pub nulls: UInt64Array,
}

fn read_error(path: &str, cause: &ParquetError) -> Error {
    relayed_error("read a data file", cause).unwrap_or_else(|| damaged(path, cause))
}

pub fn damaged(path: &str, cause: impl std::fmt::Display) -> Error {
    Error::new(format!("the data file `{path}` is damaged: {cause}")).hint("restore it from a backup")
}

/// The leaves of the `stored` columns that are `wanted`. Of a row, just its wanted fields, unless it has none of them.
fn projection(schema: &SchemaDescriptor, stored: &Fields, wanted: &Fields) -> ProjectionMask {
    let is_wanted = |leaf: &usize| {
        let root = &stored[schema.get_column_root_idx(*leaf)];
        types::find(wanted, root.name()).is_some_and(|(_, column)| match (root.data_type(), column.data_type()) {
            (DataType::Struct(stored), DataType::Struct(wanted)) => {
                let is_named = |name: &String| types::find(wanted, name).is_some();
                schema.column(*leaf).path().parts().get(1).is_none_or(is_named)
                    || !stored.iter().any(|field| is_named(field.name()))
            }
            _ => true,
        })
    };
    ProjectionMask::leaves(schema, (0..schema.num_columns()).filter(is_wanted))
}

/// Read as nanoseconds, which is the default, an INT96 timestamp after the year 2262 would wrap around.
pub fn with_int96_as_micros(metadata: ArrowReaderMetadata) -> Result<ArrowReaderMetadata, ParquetError> {
    fn visit(field: &FieldRef, leaves: &mut impl Iterator<Item = Type>) -> FieldRef {
        let data_type = match field.data_type() {
            DataType::Struct(fields) => DataType::Struct(fields.iter().map(|field| visit(field, leaves)).collect()),
            DataType::List(element) => DataType::List(visit(element, leaves)),
            DataType::LargeList(element) => DataType::LargeList(visit(element, leaves)),
            DataType::FixedSizeList(element, size) => DataType::FixedSizeList(visit(element, leaves), *size),
            DataType::Map(entry, sorted) => DataType::Map(visit(entry, leaves), *sorted),
            leaf => match (leaves.next(), leaf) {
                (Some(Type::INT96), DataType::Timestamp(_, zone)) => {
                    DataType::Timestamp(TimeUnit::Microsecond, zone.clone())
                }
                _ => leaf.clone(),
            },
        };
        retyped(field, data_type)
    }
    let leaves = || metadata.parquet_schema().columns().iter().map(|column| column.physical_type());
    if !leaves().any(|physical| physical == Type::INT96) {
        return Ok(metadata);
    }
    let mut leaves = leaves();
    let fields: Vec<_> = metadata.schema().fields().iter().map(|field| visit(field, &mut leaves)).collect();
    let options = ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(fields)));
    ArrowReaderMetadata::try_new(Arc::clone(metadata.metadata()), options)
}

impl Reader {
    pub async fn open(file: StoredFile) -> Result<Self> {
        Self::load(file, PageIndexPolicy::Skip).await
    }

    /// Also reads where the file's pages are and what they hold, so that a few rows cost only their pages.
    pub async fn open_indexed(file: StoredFile) -> Result<Self> {
        Self::load(file, PageIndexPolicy::Optional).await
    }

    async fn load(mut file: StoredFile, index: PageIndexPolicy) -> Result<Self> {
        let path = file.path().to_string();
        let load = async {
            if index != PageIndexPolicy::Skip {
                file.fetch_if_within(SMALL_FILE).await?;
            }
            with_int96_as_micros(ArrowReaderMetadata::try_new(file.footer(index).await?, ArrowReaderOptions::new())?)
        };
        let metadata = load.await.map_err(|cause| read_error(&path, &cause))?;
        Ok(Self { path, file, metadata })
    }

    pub fn row_count(&self) -> u64 {
        self.metadata.metadata().file_metadata().num_rows() as u64
    }

    /// A column's bounds for each page, or failing that for each row group, with the number of rows in each.
    pub fn bounds(&self, column: &str) -> Option<(Bounds, Vec<u64>)> {
        let (schema, footer) = (self.metadata.schema(), self.metadata.metadata());
        let (_, field) = types::find(schema.fields(), column).filter(|(_, field)| has_statistics(field.data_type()))?;
        let column = StatisticsConverter::try_new(field.name(), schema, self.metadata.parquet_schema()).ok()?;
        let (column, groups) = (column.with_missing_null_counts_as_zero(false), footer.row_groups());
        let of_pages = || {
            let (values, places) = (footer.column_index()?, footer.offset_index()?);
            let (leaf, all) = (column.parquet_column_index()?, (0..groups.len()).collect::<Vec<_>>());
            let has_pages = |group: &usize| {
                let pages = places.get(*group).and_then(|places| places.get(leaf)).map(|at| at.page_locations.len());
                let index = values.get(*group).and_then(|values| values.get(leaf));
                let described =
                    index.filter(|index| **index != ColumnIndexMetaData::NONE).map(|index| index.num_pages());
                pages.is_some_and(|pages| pages > 0 && described == Some(pages as u64))
            };
            all.iter().all(has_pages).then_some(())?;
            let bounds = Bounds {
                least: column.data_page_mins(values, places, &all).ok()?,
                greatest: column.data_page_maxes(values, places, &all).ok()?,
                nulls: column.data_page_null_counts(values, places, &all).ok()?,
            };
            Some((bounds, column.data_page_row_counts(places, groups, &all).ok()??.values().to_vec()))
        };
        of_pages().or_else(|| {
            let bounds = Bounds {
                least: column.row_group_mins(groups).ok()?,
                greatest: column.row_group_maxes(groups).ok()?,
                nulls: column.row_group_null_counts(groups).ok()?,
            };
            Some((bounds, groups.iter().map(|group| group.num_rows() as u64).collect()))
        })
    }

    /// The picked rows after the first `skipped` of them, with those of `columns` that the file has.
    pub fn rows(
        self,
        columns: &Fields,
        pick: &Pick,
        skipped: u64,
    ) -> Result<impl Stream<Item = Result<RecordBatch>> + use<>> {
        let selection = pick.selection(self.row_count());
        let Self { path, file, metadata } = self;
        let builder = ParquetRecordBatchStreamBuilder::new_with_metadata(file, metadata);
        let selection = selection.ok_or_else(|| damaged(&path, "it has fewer rows than its deletion vector"))?;
        let mask = projection(builder.parquet_schema(), builder.schema().fields(), columns);
        let groups = builder.metadata().row_groups().iter();
        let widest_row = groups.map(|group| group.total_byte_size() / group.num_rows().max(1)).max();
        let batch_size = (BATCH_BYTES / widest_row.unwrap_or(1).max(1) as usize).clamp(1, CHUNK_RECORDS);
        let builder = builder.with_projection(mask).with_row_selection(selection).with_offset(skipped as usize);
        let batches = builder.with_batch_size(batch_size).build().map_err(|cause| read_error(&path, &cause))?;
        Ok(batches.map_err(move |cause| read_error(&path, &cause)))
    }
}
