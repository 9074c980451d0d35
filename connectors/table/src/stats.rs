//! A data file's statistics for the log, by which readers skip files.

use arrow::{
    array::{Array, ArrayRef, AsArray},
    compute::{SortOptions, sort_limit},
    datatypes::{DataType, SchemaRef, TimestampMicrosecondType},
};
use freshet_api::types::render::Renderer;
use freshet_storage::has_statistics;
use parquet::{arrow::arrow_reader::statistics::StatisticsConverter, file::metadata::ParquetMetaData};
use serde_json::{Map, Value, json};

use crate::delta::actions::LAST_MILLISECOND;

/// Delta's default for `delta.dataSkippingNumIndexedCols`.
const INDEXED_COLUMNS: usize = 32;

pub fn of_file(file: &ParquetMetaData, schema: &SchemaRef) -> Option<String> {
    let (mut least, mut greatest, mut nulls) = (Map::new(), Map::new(), Map::new());
    let groups = file.row_groups();
    for field in schema.fields().iter().take(INDEXED_COLUMNS).filter(|field| has_statistics(field.data_type())) {
        let column = StatisticsConverter::try_new(field.name(), schema, file.file_metadata().schema_descr()).ok()?;
        let null_counts = column.row_group_null_counts(groups).ok()?;
        nulls.insert(field.name().clone(), null_counts.values().iter().sum::<u64>().into());
        let bounds = (column.row_group_mins(groups).ok()?, column.row_group_maxes(groups).ok()?);
        if let (Some(min), Some(max)) = (bound(&bounds.0, false), bound(&bounds.1, true)) {
            least.insert(field.name().clone(), min);
            greatest.insert(field.name().clone(), max);
        }
    }
    let rows = file.file_metadata().num_rows();
    Some(json!({"numRecords": rows, "minValues": least, "maxValues": greatest, "nullCount": nulls}).to_string())
}

/// Decimals get no bounds, because some readers parse them as floats.
fn bound(per_group: &ArrayRef, upper: bool) -> Option<Value> {
    let extreme = sort_limit(per_group, Some(SortOptions { descending: upper, nulls_first: false }), Some(1)).ok()?;
    let text = Renderer::new(&extreme).ok().filter(|_| !extreme.is_empty())?.text(0).ok()??;
    let has_plain_year = text.starts_with(|first: char| first.is_ascii_digit());
    match extreme.data_type() {
        data_type if data_type.is_integer() => text.parse::<i64>().ok().map(Value::from),
        DataType::Utf8 => Some(text.into()),
        DataType::Date32 => has_plain_year.then(|| text.into()),
        // The log has milliseconds, so bounds are rounded outwards.
        DataType::Timestamp(_, zone) if has_plain_year => {
            let micros = extreme.as_primitive::<TimestampMicrosecondType>().value(0);
            let millis = (micros + if upper { 999 } else { 0 }).div_euclid(1000).min(LAST_MILLISECOND);
            let at = chrono::DateTime::from_timestamp_millis(millis)?.format("%Y-%m-%dT%H:%M:%S%.3f");
            Some(format!("{at}{}", if zone.is_some() { "Z" } else { "" }).into())
        }
        _ => None,
    }
}
