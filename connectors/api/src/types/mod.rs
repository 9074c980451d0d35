//! Freshet's types: the subset of Arrow's that lake tables store, under Flink's names.

pub mod convert;
pub mod parse;
pub mod render;
pub mod widen;

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, RecordBatch, RecordBatchOptions},
    datatypes::{DataType, Field, FieldRef, Fields, Schema, SchemaRef, TimeUnit},
    error::ArrowError,
};

/// The names that lead to a nested field. Arrays and maps add no step.
pub type ColumnPath = Vec<String>;

/// How deep a column's type may nest. Delta's readers cannot parse a schema that is much deeper.
pub const MAX_TYPE_DEPTH: usize = 32;

pub const TIMESTAMP: DataType = DataType::Timestamp(TimeUnit::Microsecond, None);

pub fn timestamp_ltz() -> DataType {
    DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into()))
}

/// The time zone in which local times and instants convert into each other.
#[derive(Clone, Debug)]
pub struct Zone {
    pub name: Arc<str>,
    pub rules: arrow::array::timezone::Tz,
}

impl Zone {
    pub fn utc() -> crate::Result<Self> {
        Self::parse("UTC").map_err(crate::Error::internal)
    }

    pub fn parse(name: &str) -> Result<Self, String> {
        let offset = ["GMT", "UTC"].iter().find_map(|prefix| name.strip_prefix(prefix));
        let name = offset.filter(|offset| offset.starts_with(['+', '-'])).unwrap_or(name);
        let rules = name.parse().map_err(|_| "a time zone, such as 'UTC', 'Europe/Berlin' or '+08:00'")?;
        Ok(Self { name: name.into(), rules })
    }
}

pub fn nullable(name: impl Into<String>, data_type: DataType) -> FieldRef {
    Arc::new(Field::new(name, data_type, true))
}

pub fn array_of(element: DataType) -> DataType {
    DataType::List(nullable("element", element))
}

pub fn map_of(key: DataType, value: DataType) -> DataType {
    let entry = Fields::from(vec![Arc::new(Field::new("key", key, false)), nullable("value", value)]);
    DataType::Map(Arc::new(Field::new("key_value", DataType::Struct(entry), false)), false)
}

/// The key and value fields of a map's entry field.
pub fn map_parts(entry: &Field) -> Option<(&FieldRef, &FieldRef)> {
    match entry.data_type() {
        DataType::Struct(parts) if parts.len() == 2 => Some((&parts[0], &parts[1])),
        _ => None,
    }
}

pub fn schema(columns: &Fields) -> SchemaRef {
    Arc::new(Schema::new(columns.clone()))
}

/// A batch that keeps its row count even without columns.
pub fn batch(columns: &Fields, arrays: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch, ArrowError> {
    RecordBatch::try_new_with_options(schema(columns), arrays, &RecordBatchOptions::new().with_row_count(Some(rows)))
}

/// Names ignore case.
pub fn same_name(a: &str, b: &str) -> bool {
    if a.is_ascii() && b.is_ascii() { a.eq_ignore_ascii_case(b) } else { a.to_lowercase() == b.to_lowercase() }
}

pub fn find<'a>(fields: &'a Fields, name: &str) -> Option<(usize, &'a FieldRef)> {
    fields.iter().enumerate().find(|(_, field)| same_name(field.name(), name))
}

/// Those of `columns` that `table` has, with the types that they have there, and all nullable.
pub fn present(columns: &Fields, table: &Fields) -> Fields {
    relaxed(&columns.iter().filter_map(|column| Some(find(table, column.name())?.1.clone())).collect())
}

pub fn has_name(names: &[String], name: &str) -> bool {
    names.iter().any(|other| same_name(other, name))
}

/// Whether two lists hold the same names, in any order.
pub fn same_names(a: &[String], b: &[String]) -> bool {
    a.iter().all(|name| has_name(b, name)) && b.iter().all(|name| has_name(a, name))
}

/// For a message.
pub fn show_key(key: &[String]) -> String {
    if key.is_empty() { "no key".into() } else { format!("the key ({})", key.join(", ")) }
}

/// The first name that occurs twice.
pub fn repeated_name<'a>(names: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let mut seen = std::collections::HashSet::new();
    names.into_iter().find(|name| !seen.insert(name.to_lowercase()))
}

/// The number of fields at every level.
pub fn count_fields(fields: &Fields) -> usize {
    fields.iter().map(|field| 1 + count_nested(field.data_type())).sum()
}

pub fn count_nested(data_type: &DataType) -> usize {
    match data_type {
        DataType::Struct(fields) => count_fields(fields),
        DataType::List(element) => count_nested(element.data_type()),
        DataType::Map(entry, _) => map_parts(entry).map_or(0, |(_, value)| count_nested(value.data_type())),
        _ => 0,
    }
}

/// `fields` in their stored types and nullable at every level. Those whose type has no values are left out.
pub fn relaxed(fields: &Fields) -> Fields {
    fields.iter().filter_map(|field| Some(nullable(field.name(), storable(field.data_type())?))).collect()
}

/// The stored type for values of any Arrow type, or `None` for a type that has no values.
pub fn storable(data_type: &DataType) -> Option<DataType> {
    use DataType::*;
    Some(match data_type {
        Null => return None,
        Boolean | Int8 | Int16 | Int32 | Int64 | Float32 | Float64 => data_type.clone(),
        UInt8 => Int16,
        UInt16 => Int32,
        UInt32 => Int64,
        UInt64 => Decimal128(20, 0),
        Float16 => Float32,
        Decimal32(precision, scale)
        | Decimal64(precision, scale)
        | Decimal128(precision, scale)
        | Decimal256(precision, scale)
            if *precision <= 38 && *scale >= 0 =>
        {
            Decimal128(*precision, *scale)
        }
        Date32 | Date64 => Date32,
        Timestamp(_, None) => TIMESTAMP,
        Timestamp(_, Some(_)) => timestamp_ltz(),
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => Binary,
        Dictionary(_, values) => storable(values)?,
        RunEndEncoded(_, values) => storable(values.data_type())?,
        List(element) | LargeList(element) | ListView(element) | LargeListView(element) | FixedSizeList(element, _) => {
            array_of(storable(element.data_type())?)
        }
        Map(entry, _) => {
            let (key, value) = map_parts(entry)?;
            map_of(storable(key.data_type())?, storable(value.data_type()).unwrap_or(Utf8))
        }
        Struct(fields) => Struct(Some(relaxed(fields)).filter(|fields| !fields.is_empty())?),
        _ => Utf8,
    })
}

/// A type as it is written in SQL.
pub fn name(data_type: &DataType) -> String {
    use DataType::*;
    match data_type {
        Null => "NULL".into(),
        Boolean => "BOOLEAN".into(),
        Int8 => "TINYINT".into(),
        Int16 => "SMALLINT".into(),
        Int32 => "INT".into(),
        Int64 => "BIGINT".into(),
        Float32 => "FLOAT".into(),
        Float64 => "DOUBLE".into(),
        Decimal128(precision, scale) => format!("DECIMAL({precision}, {scale})"),
        Utf8 => "STRING".into(),
        Binary => "BYTES".into(),
        Date32 => "DATE".into(),
        Timestamp(_, None) => "TIMESTAMP".into(),
        Timestamp(_, Some(_)) => "TIMESTAMP_LTZ".into(),
        List(element) => format!("ARRAY<{}>", name(element.data_type())),
        Map(entry, _) => match map_parts(entry) {
            Some((key, value)) => format!("MAP<{}, {}>", name(key.data_type()), name(value.data_type())),
            None => "MAP".into(),
        },
        Struct(fields) => {
            let show = |field: &FieldRef| format!("{} {}", quote_name(field.name()), name(field.data_type()));
            format!("ROW<{}>", fields.iter().map(show).collect::<Vec<_>>().join(", "))
        }
        other => name(&storable(other).unwrap_or(Null)),
    }
}

/// A name as it is written in SQL: in backticks unless it is a plain word.
pub fn quote_name(name: &str) -> String {
    let plain = name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if plain { name.to_owned() } else { format!("`{}`", name.replace('`', "``")) }
}
