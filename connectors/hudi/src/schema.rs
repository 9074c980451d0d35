//! A table's columns in Avro and in Parquet, as both Hudi's Java and Rust readers take them.

use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef, Fields};
use freshet_api::{
    Error, Result,
    types::{self, widen::retyped},
};
use freshet_storage::avro::decimal_size;
use parquet::{
    arrow::ArrowSchemaConverter,
    basic::{LogicalType, Type as Physical},
    schema::types::{SchemaDescriptor, Type, TypePtr},
};
use serde_json::{Value, json};

pub const META: [&str; 5] =
    ["_hoodie_commit_time", "_hoodie_commit_seqno", RECORD_KEY, "_hoodie_partition_path", "_hoodie_file_name"];
pub const RECORD_KEY: &str = "_hoodie_record_key";

pub fn with_meta(columns: &Fields) -> Fields {
    META.iter().map(|name| types::nullable(*name, DataType::Utf8)).chain(columns.iter().cloned()).collect()
}

/// Named types are numbered, since hudi-rs cannot follow a reference to one.
#[derive(Default)]
struct Namer(usize);

impl Namer {
    fn next(&mut self, kind: &str) -> String {
        self.0 += 1;
        format!("{kind}{}", self.0)
    }

    fn record(&mut self, fields: &Fields) -> Result<Value> {
        let (name, mut all) = (self.next("record"), Vec::new());
        for field in fields {
            let is_part = |c: char| c.is_ascii_alphanumeric() || c == '_';
            if !field.name().chars().all(is_part) || !field.name().starts_with(|c: char| !c.is_ascii_digit()) {
                return Err(Error::new(format!("Hudi cannot take the column name `{}`", field.name())).hint(
                    "its names have only ASCII letters, digits and `_`, and no digit first; rename the column in a query",
                ));
            }
            let mut described = json!({"name": field.name(), "type": self.of(field)?});
            if field.is_nullable() {
                described["default"] = Value::Null;
            }
            all.push(described);
        }
        Ok(json!({"type": "record", "name": name, "namespace": "hoodie.freshet", "fields": all}))
    }

    fn of(&mut self, field: &FieldRef) -> Result<Value> {
        let unfit = |cure: &str| {
            let (name, own) = (field.name(), types::name(field.data_type()));
            Error::new(format!("Hudi cannot take the type {own} of `{name}`")).hint(cure)
        };
        let own = match field.data_type() {
            DataType::Boolean => json!("boolean"),
            DataType::Int8 | DataType::Int16 | DataType::Int32 => json!("int"),
            DataType::Int64 => json!("long"),
            DataType::Float32 => json!("float"),
            DataType::Float64 => json!("double"),
            DataType::Utf8 => json!("string"),
            DataType::Binary => json!("bytes"),
            DataType::Date32 => json!({"type": "int", "logicalType": "date"}),
            DataType::Timestamp(..) => json!({"type": "long", "logicalType": "timestamp-micros"}),
            DataType::Decimal128(precision, scale) => json!({
                "type": "fixed", "name": self.next("decimal"), "size": decimal_size(*precision),
                "logicalType": "decimal", "precision": precision, "scale": scale,
            }),
            DataType::Struct(fields) => self.record(fields)?,
            DataType::List(element) => json!({"type": "array", "items": self.of(element)?}),
            DataType::Map(entry, _) => match types::map_parts(entry) {
                Some((key, value)) if *key.data_type() == DataType::Utf8 => {
                    json!({"type": "map", "values": self.of(value)?})
                }
                _ => return Err(unfit("the keys of its maps are STRING")),
            },
            _ => return Err(unfit("cast the column in a query")),
        };
        Ok(if field.is_nullable() { json!(["null", own]) } else { own })
    }
}

/// For the columns of a file, which start with Hudi's own.
pub fn of_file(columns: &Fields) -> Result<String> {
    Ok(Namer::default().record(columns)?.to_string())
}

pub fn of_table(columns: &Fields) -> Result<String> {
    match columns.iter().find(|column| column.name().to_lowercase().starts_with("_hoodie_")) {
        Some(column) => Err(Error::new(format!("Hudi keeps the column name `{}` for itself", column.name()))
            .hint("rename the column in a query, or leave it out")),
        None => of_file(columns),
    }
}

/// Readers know neither small integers nor local times. The values stay as they are.
fn as_stored(field: &FieldRef) -> FieldRef {
    let stored = match field.data_type() {
        DataType::Int8 | DataType::Int16 => DataType::Int32,
        DataType::Timestamp(..) => types::timestamp_ltz(),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(as_stored).collect()),
        DataType::List(element) => DataType::List(as_stored(element)),
        DataType::Map(entry, is_sorted) => DataType::Map(as_stored(entry), *is_sorted),
        other => other.clone(),
    };
    retyped(field, stored)
}

/// Java reads a log's decimal only in the form that its Avro type has.
fn with_fixed_decimals(field: &TypePtr) -> parquet::errors::Result<TypePtr> {
    let info = field.get_basic_info();
    let built = match &**field {
        Type::PrimitiveType { precision, scale, .. }
            if matches!(info.logical_type_ref(), Some(LogicalType::Decimal { .. })) =>
        {
            Type::primitive_type_builder(info.name(), Physical::FIXED_LEN_BYTE_ARRAY)
                .with_repetition(info.repetition())
                .with_logical_type(info.logical_type_ref().cloned())
                .with_length(decimal_size(*precision as u8) as i32)
                .with_precision(*precision)
                .with_scale(*scale)
                .build()
        }
        Type::PrimitiveType { .. } => return Ok(Arc::clone(field)),
        Type::GroupType { fields, .. } => {
            let group = Type::group_type_builder(info.name())
                .with_logical_type(info.logical_type_ref().cloned())
                .with_fields(fields.iter().map(with_fixed_decimals).collect::<Result<_, _>>()?);
            if info.has_repetition() { group.with_repetition(info.repetition()) } else { group }.build()
        }
    };
    built.map(Arc::new)
}

pub fn in_parquet(columns: &Fields) -> parquet::errors::Result<SchemaDescriptor> {
    let plain = ArrowSchemaConverter::new().convert(&types::schema(&columns.iter().map(as_stored).collect()))?;
    with_fixed_decimals(&plain.root_schema_ptr()).map(SchemaDescriptor::new)
}
