//! A column's bounds, as the bytes that a manifest has for each field id.

use std::collections::HashMap;

use arrow::datatypes::{DataType, Field};
use freshet_storage::avro::{Record, Value};
use parquet::{basic::Type as Physical, file::statistics::Statistics};

pub fn id_map(entries: impl Iterator<Item = (i32, Value)>) -> Value {
    Value::Array(entries.map(|(id, value)| Record::default().with("key", id).with("value", value).into()).collect())
}

/// The opposite of [`id_map`], for a field of a manifest's entry.
pub fn by_id(file: &Record, name: &str) -> HashMap<i64, Value> {
    let Some(Value::Array(pairs)) = file.0.get(name) else { return HashMap::new() };
    let pair = |pair: &Value| {
        let mut pair = Record::of(pair.clone());
        Some((pair.number("key")?, pair.0.remove("value")?))
    };
    pairs.iter().filter_map(pair).collect()
}

/// Its length tells its type, since a column that has become a `long` keeps the bounds that it had as an `int`.
fn number(bytes: &[u8]) -> Option<i64> {
    bytes.try_into().map(i64::from_le_bytes).or(bytes.try_into().map(|own| i32::from_le_bytes(own).into())).ok()
}

/// For integers and byte arrays, whose plain form in Parquet is Iceberg's form too.
pub fn of_row_groups<'a>(groups: &[Option<&'a Statistics>], physical: Physical) -> Option<[&'a [u8]; 2]> {
    let order =
        |a: &&[u8], b: &&[u8]| if physical == Physical::BYTE_ARRAY { a.cmp(b) } else { number(a).cmp(&number(b)) };
    // A row group of only NULL has none.
    let groups = groups.iter().copied().collect::<Option<Vec<_>>>()?;
    let least = groups.iter().copied().filter_map(Statistics::min_bytes_opt).min_by(order)?;
    Some([least, groups.into_iter().filter_map(Statistics::max_bytes_opt).max_by(order)?])
}

/// As Delta's statistics have it, by which scans rule files out.
pub fn to_json(column: &Field, bound: &Value) -> Option<serde_json::Value> {
    let Value::Bytes(bytes) = bound else { return None };
    let time = |micros: i64| {
        chrono::DateTime::from_timestamp_micros(micros).filter(|at| (1..=9999).contains(&chrono::Datelike::year(at)))
    };
    Some(match column.data_type() {
        DataType::Int32 | DataType::Int64 => number(bytes)?.into(),
        DataType::Utf8 => std::str::from_utf8(bytes).ok()?.into(),
        DataType::Date32 => time(number(bytes)?.checked_mul(86_400_000_000)?)?.format("%Y-%m-%d").to_string().into(),
        DataType::Timestamp(..) => time(number(bytes)?)?.format("%Y-%m-%dT%H:%M:%S%.6fZ").to_string().into(),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bounds_keep_their_sign_when_a_column_is_widened() {
        let groups = [(Some(-2), Some(1)), (None, None), (Some(3), Some(256))]
            .map(|(least, greatest)| Statistics::int32(least, greatest, None, None, false));
        let bounds = of_row_groups(&groups.each_ref().map(Some), Physical::INT32).unwrap();
        let column = Field::new("n", DataType::Int64, true);
        assert_eq!(bounds.map(|bytes| to_json(&column, &Value::Bytes(bytes.to_vec())).unwrap()), [-2, 256]);
    }
}
