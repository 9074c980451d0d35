//! Rows by partition, and partition values as the text that logs and folder names hold.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use arrow::{
    array::{ArrayRef, Date32Array, RecordBatch, StringArray, TimestampMicrosecondArray, UInt32Array},
    compute::take_record_batch,
    datatypes::{DataType, Date32Type, Field, TimeUnit},
    row::{RowConverter, SortField},
    util::display::{ArrayFormatter, FormatOptions},
};
use chrono::NaiveDateTime;
pub use freshet_api::sink::{TIME_UNITS, by_time};
use freshet_api::{
    Error, Result,
    sink::StagedFile,
    types::{self, Zone, convert, render::Renderer},
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

/// One value for each partition column, in their order.
pub type Values = Vec<Option<String>>;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// Well below the 255 bytes that file systems allow. The log holds the whole value.
const LONGEST_NAME_PART: usize = 100;
const MANY_PARTITIONS: usize = 100;

pub fn can_partition_by(data_type: &DataType) -> bool {
    !data_type.is_nested() && *data_type != DataType::Binary
}

/// The column that a partition's values come from.
pub fn source_column(partition: &str) -> &str {
    by_time(partition).map_or(partition, |(_, column)| column)
}

/// Splits `rows` by `columns`, which the parts then lack.
pub fn split(rows: &RecordBatch, columns: &[String]) -> Result<Vec<(Values, RecordBatch)>> {
    if columns.is_empty() {
        return Ok(vec![(Values::new(), rows.clone())]);
    }
    let fields = rows.schema_ref().fields();
    let position = |name: &String| types::find(fields, name).map(|(index, _)| index);
    let key_columns: Vec<_> =
        columns.iter().map(position).collect::<Option<_>>().ok_or_else(|| Error::internal("no partition column"))?;
    let keys: Vec<ArrayRef> = key_columns.iter().map(|index| Arc::clone(rows.column(*index))).collect();
    let data = rows.project(&(0..fields.len()).filter(|index| !key_columns.contains(index)).collect::<Vec<_>>())?;
    split_by(&data, &keys)
}

/// Splits `data` by `keys`, which have a value for each of its rows.
pub fn split_by(data: &RecordBatch, keys: &[ArrayRef]) -> Result<Vec<(Values, RecordBatch)>> {
    if keys.is_empty() {
        return Ok(vec![(Values::new(), data.clone())]);
    }
    let converter = RowConverter::new(keys.iter().map(|key| SortField::new(key.data_type().clone())).collect())?;
    let encoded = converter.convert_columns(keys)?;
    let (mut numbers, mut groups) = (HashMap::new(), Vec::<Vec<u32>>::new());
    for (row, key) in encoded.iter().enumerate() {
        let group = *numbers.entry(key).or_insert(groups.len());
        groups.resize_with(groups.len().max(group + 1), Vec::new);
        groups[group].push(row as u32);
    }
    let part = |group: Vec<u32>| {
        let values = keys.iter().map(|key| text(key, group[0] as usize)).collect::<Result<_>>()?;
        let whole = group.len() == data.num_rows();
        Ok((values, if whole { data.clone() } else { take_record_batch(data, &UInt32Array::from(group))? }))
    };
    groups.into_iter().map(part).collect()
}

/// A value as logs hold it.
pub fn text(values: &ArrayRef, row: usize) -> Result<Option<String>> {
    let text = Renderer::new(values)?.text(row)?;
    Ok(match values.data_type() {
        DataType::Timestamp(..) if text.is_some() => {
            let formats = FormatOptions::new()
                .with_timestamp_format(Some("%Y-%m-%d %H:%M:%S%.6f"))
                .with_timestamp_tz_format(Some("%Y-%m-%dT%H:%M:%S%.6fZ"));
            Some(ArrayFormatter::try_new(values, &formats)?.value(row).try_to_string()?)
        }
        DataType::Float32 | DataType::Float64 => text.map(|text| text.replace("inf", "Infinity")),
        _ => text,
    })
}

/// A date or a time outside the years 0 to 9999, which arithmetic can give although no input may spell it.
fn with_signed_year(text: &str, data_type: &DataType, rows: usize) -> Option<ArrayRef> {
    match data_type {
        _ if !text.starts_with(['+', '-']) => None,
        DataType::Date32 => {
            Some(Arc::new(Date32Array::from_value(Date32Type::from_naive_date(text.parse().ok()?), rows)))
        }
        DataType::Timestamp(TimeUnit::Microsecond, zone) => {
            let at: NaiveDateTime = text.trim_end_matches('Z').replace(' ', "T").parse().ok()?;
            let values = TimestampMicrosecondArray::from_value(at.and_utc().timestamp_micros(), rows);
            Some(Arc::new(values.with_timezone_opt(zone.clone())))
        }
        _ => None,
    }
}

/// A partition value of a log as `rows` copies of its type.
pub fn parse(text: Option<&str>, data_type: &DataType, rows: usize) -> Result<ArrayRef> {
    let text = text.filter(|text| !text.is_empty() || *data_type == DataType::Utf8);
    if let Some(far) = text.and_then(|text| with_signed_year(text, data_type, rows)) {
        return Ok(far);
    }
    let texts: ArrayRef = Arc::new(std::iter::repeat_n(text, rows).collect::<StringArray>());
    let utc = Zone::utc()?;
    convert::array(&texts, data_type, &utc).map_err(|why| Error::new(format!("a partition value is damaged: {why}")))
}

/// A file's value for a partition column, as an array of one.
pub fn value_of(values: &BTreeMap<String, Option<String>>, column: &Field) -> Result<ArrayRef> {
    let entry = values.iter().find(|(name, _)| types::same_name(name, column.name()));
    parse(entry.and_then(|(_, text)| text.as_deref()), column.data_type(), 1)
}

/// The folders of a partition, ending in a slash unless there are none.
pub fn folder(columns: &[String], values: &Values) -> String {
    let escape = |text: &str| {
        let mut escaped = String::new();
        for character in text.chars() {
            if escaped.len() < LONGEST_NAME_PART {
                escaped.extend(utf8_percent_encode(character.encode_utf8(&mut [0; 4]), ESCAPED));
            }
        }
        escaped
    };
    let step = |(column, value): (&String, &Option<String>)| {
        format!("{}={}/", escape(column), value.as_deref().map_or("__HIVE_DEFAULT_PARTITION__".into(), escape))
    };
    columns.iter().zip(values).map(step).collect()
}

/// Says what is unwise about the files of one commit to the table `name`.
pub fn warn_about(name: &str, files: &[StagedFile]) {
    if files.iter().map(|file| &file.partition).collect::<HashSet<_>>().len() > MANY_PARTITIONS {
        tracing::warn!(
            "{name}: one commit writes to more than {MANY_PARTITIONS} partitions, which makes many small files; \
                 partition by something coarser, such as a day"
        );
    }
    if let Some((column, _)) =
        files.iter().flat_map(|file| &file.partition).find(|(_, value)| value.as_deref() == Some(""))
    {
        tracing::warn!(
            "{name}: the partition column `{column}` has an empty string, which Spark and some other readers take for NULL"
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_of_any_year_reads_back() {
        for days in [-800_000, 0, 2_932_897] {
            let at = TimestampMicrosecondArray::from(vec![i64::from(days) * 86_400_000_000 + 1]);
            let values: [ArrayRef; 3] =
                [Arc::new(Date32Array::from(vec![days])), Arc::new(at.clone()), Arc::new(at.with_timezone("UTC"))];
            for value in values {
                assert_eq!(&parse(text(&value, 0).unwrap().as_deref(), value.data_type(), 1).unwrap(), &value);
            }
        }
    }
}
