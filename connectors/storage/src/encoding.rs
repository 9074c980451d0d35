//! How a Parquet file is encoded.

use std::collections::HashSet;

use arrow::{
    array::{Array, ArrayRef, AsArray, RecordBatch},
    datatypes::DataType,
    row::{RowConverter, SortField},
};
use freshet_api::{OptionSpec, Options, Result, options::units, source::CHUNK_RECORDS};
use parquet::{
    arrow::arrow_writer::ArrowWriterOptions,
    basic::Compression,
    file::properties::{EnabledStatistics, WriterProperties},
};

use crate::write::Layout;

/// An empty one takes 72 KiB, so those of a wide table would fill each row group before any row did.
const MOST_DICTIONARIES: usize = 100;

pub const COMPRESSION: OptionSpec = OptionSpec::with_default(
    "parquet.compression",
    "snappy",
    "The codec of data files: `snappy`, `zstd`, `gzip`, `lz4` or `uncompressed`.",
);

pub fn compression(options: &Options) -> Result<Compression> {
    let codecs = [
        ("snappy", Compression::SNAPPY),
        ("zstd", Compression::ZSTD(Default::default())),
        ("gzip", Compression::GZIP(Default::default())),
        ("lz4", Compression::LZ4_RAW),
        ("uncompressed", Compression::UNCOMPRESSED),
        ("none", Compression::UNCOMPRESSED),
    ];
    options.required(&COMPRESSION, |text| units::choice(text, &codecs))
}

/// Bounds cost two comparisons for each value, and readers seldom skip by those of nested fields. Those of floats
/// leave out NaN, so readers that skip by them miss rows.
pub fn has_statistics(column: &DataType) -> bool {
    !column.is_nested() && !column.is_floating()
}

/// Options for a file that starts with `rows`.
pub fn writer_options(rows: &RecordBatch, layout: &Layout) -> parquet::errors::Result<ArrowWriterOptions> {
    let mut properties = WriterProperties::builder()
        .set_compression(layout.compression)
        .set_statistics_enabled(EnabledStatistics::Page)
        .set_data_page_row_count_limit(layout.page_rows)
        .set_max_row_group_row_count(None)
        .set_data_page_size_limit(256 << 10)
        .set_write_batch_size(CHUNK_RECORDS.min(layout.page_rows));
    let mut leaves = Vec::new();
    rows.columns().iter().for_each(|column| collect_leaves(column, &mut leaves));
    let (schema, footer) = layout.style.describe(rows.schema_ref())?;
    properties = properties.set_key_value_metadata(Some(footer).filter(|footer| !footer.is_empty()));
    let with_dictionary = worth_a_dictionary(&leaves);
    for (number, (column, values)) in schema.columns().iter().zip(leaves).enumerate() {
        if column.path().parts().len() > 1
            || !has_statistics(values.data_type())
            || !layout.style.needs_bounds(column.name())
        {
            properties = properties.set_column_statistics_enabled(column.path().clone(), EnabledStatistics::None);
        }
        if !with_dictionary.contains(&number) {
            properties = properties.set_column_dictionary_enabled(column.path().clone(), false);
        }
    }
    // The table's log has the schema, so a copy in each file would only cost space.
    Ok(ArrowWriterOptions::new()
        .with_properties(properties.build())
        .with_skip_arrow_metadata(true)
        .with_parquet_schema(schema))
}

fn collect_leaves<'a>(values: &'a ArrayRef, leaves: &mut Vec<&'a ArrayRef>) {
    match values.data_type() {
        DataType::Struct(_) => values.as_struct().columns().iter().for_each(|field| collect_leaves(field, leaves)),
        DataType::List(_) => collect_leaves(values.as_list::<i32>().values(), leaves),
        DataType::Map(..) => values.as_map().entries().columns().iter().for_each(|part| collect_leaves(part, leaves)),
        _ => leaves.push(values),
    }
}

/// Text gains the most from one, so it comes first.
fn worth_a_dictionary(leaves: &[&ArrayRef]) -> HashSet<usize> {
    let mut numbers: Vec<_> = (0..leaves.len()).collect();
    numbers.sort_by_key(|number| leaves[*number].data_type().is_primitive());
    numbers.into_iter().filter(|number| !rarely_repeats(leaves[*number])).take(MOST_DICTIONARIES).collect()
}

/// A dictionary costs a hash per value, and is given up anyway once it fills with values that seldom repeat.
fn rarely_repeats(values: &ArrayRef) -> bool {
    let sample = values.slice(0, values.len().min(1024));
    let present = sample.len() - sample.null_count();
    let converter = RowConverter::new(vec![SortField::new(sample.data_type().clone())]);
    present >= 256
        && converter
            .and_then(|converter| converter.convert_columns(&[sample]))
            .is_ok_and(|rows| rows.iter().collect::<HashSet<_>>().len() * 10 > present * 9)
}
