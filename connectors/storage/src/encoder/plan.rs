//! Chooses how each column of a file is encoded, from its first rows.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayRef, AsArray, RecordBatch},
    datatypes::DataType,
    row::{RowConverter, SortField},
};
use freshet_api::source::CHUNK_RECORDS;
use hashbrown::HashSet;
use parquet::{
    basic::Compression,
    file::properties::{EnabledStatistics, WriterProperties, WriterPropertiesBuilder},
    schema::types::{ColumnDescPtr, SchemaDescriptor},
};

use super::{dictionary, values::Kind};
use crate::write::Layout;

pub const PAGE_BYTES: usize = 256 << 10;
/// An empty one of the library's takes 72 KiB, so those of a wide table would fill each row group before any row did.
const MOST_LIBRARY_DICTIONARIES: usize = 100;

pub enum FieldPlan {
    Own(Vec<Leaf>),
    /// With its number of leaves.
    Library(usize),
}

#[derive(Clone)]
pub struct Leaf {
    pub column: ColumnDescPtr,
    pub kind: Kind,
    pub with_bounds: bool,
    /// Until a row group finds its values seldom repeated.
    pub with_dictionary: bool,
}

/// Bounds cost two comparisons for each value, and readers seldom skip by those of nested fields. Those of floats
/// leave out NaN, so readers that skip by them miss rows.
pub fn has_statistics(column: &DataType) -> bool {
    !column.is_nested() && !column.is_floating()
}

/// For each field, and the settings for those that the library encodes.
pub fn plan(
    rows: &RecordBatch,
    stored: &SchemaDescriptor,
    layout: &Layout,
) -> (Vec<FieldPlan>, WriterPropertiesBuilder) {
    let mut properties = WriterProperties::builder()
        .set_compression(layout.compression)
        .set_statistics_enabled(EnabledStatistics::None)
        .set_dictionary_enabled(false)
        .set_data_page_row_count_limit(layout.page_rows)
        .set_data_page_size_limit(PAGE_BYTES)
        .set_write_batch_size(CHUNK_RECORDS.min(layout.page_rows));
    let mut columns_of = vec![Vec::new(); rows.num_columns()];
    for (number, column) in stored.columns().iter().enumerate() {
        if let Some(columns) = columns_of.get_mut(stored.get_column_root_idx(number)) {
            columns.push(column);
        }
    }
    let (mut plans, mut library_dictionaries) = (Vec::new(), 0);
    for ((field, values), columns) in rows.schema_ref().fields().iter().zip(rows.columns()).zip(columns_of) {
        let with_bounds = has_statistics(field.data_type()) && layout.style.needs_bounds(field.name());
        let mut samples = Vec::new();
        collect_leaves(values, &mut samples);
        let own_leaf = |(column, sample): (&&ColumnDescPtr, &&ArrayRef)| {
            let fits = layout.compression == Compression::SNAPPY && u8::try_from(column.max_def_level()).is_ok();
            let kind = Kind::of(sample.data_type(), column.physical_type()).filter(|_| fits)?;
            Some(Leaf { column: Arc::clone(column), kind, with_bounds, with_dictionary: kind != Kind::Boolean })
        };
        if let Some(leaves) = columns.iter().zip(&samples).map(own_leaf).collect() {
            plans.push(FieldPlan::Own(leaves));
            continue;
        }
        for (column, sample) in columns.iter().zip(samples) {
            if with_bounds {
                properties = properties.set_column_statistics_enabled(column.path().clone(), EnabledStatistics::Page);
            }
            if library_dictionaries < MOST_LIBRARY_DICTIONARIES && !starts_with_few_repeats(sample) {
                properties = properties.set_column_dictionary_enabled(column.path().clone(), true);
                library_dictionaries += 1;
            }
        }
        plans.push(FieldPlan::Library(columns.len()));
    }
    (plans, properties)
}

fn collect_leaves<'a>(values: &'a ArrayRef, leaves: &mut Vec<&'a ArrayRef>) {
    match values.data_type() {
        DataType::Struct(_) => values.as_struct().columns().iter().for_each(|field| collect_leaves(field, leaves)),
        DataType::List(_) => collect_leaves(values.as_list::<i32>().values(), leaves),
        DataType::Map(..) => values.as_map().entries().columns().iter().for_each(|part| collect_leaves(part, leaves)),
        _ => leaves.push(values),
    }
}

/// The library would give its dictionary up only when that is full.
fn starts_with_few_repeats(values: &ArrayRef) -> bool {
    let sample = values.slice(0, values.len().min(dictionary::SAMPLE));
    let converter = RowConverter::new(vec![SortField::new(sample.data_type().clone())]);
    let present = sample.len() - sample.null_count();
    converter
        .and_then(|converter| converter.convert_columns(&[sample]))
        .is_ok_and(|rows| dictionary::is_futile(rows.iter().collect::<HashSet<_>>().len(), present))
}
