//! Kafka Connect's schemas, and the logical types of Connect and Debezium.

use std::sync::Arc;

use arrow::datatypes::{DataType, Fields};
use freshet_api::{
    change::SourceColumn,
    types::{self, MAX_TYPE_DEPTH, TIMESTAMP},
};
use serde_json::Value;

use super::{Spelling, Typing, constant_default, decimal};

pub fn number(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| value.as_str()?.parse().ok())
}

/// What a logical type is stored as, where that is not simply what it is written as.
pub fn logical(name: &str, parameters: &Value) -> Option<(DataType, Spelling)> {
    let epoch = |digits| (TIMESTAMP, Spelling::Epoch { digits, is_instant: false });
    let time = |digits| (DataType::Utf8, Spelling::TimeOfDay { digits });
    let known_prefixes = ["org.apache.kafka.connect.data.", "io.debezium.time.", "io.debezium.data."];
    Some(match known_prefixes.iter().find_map(|prefix| name.strip_prefix(prefix))? {
        "Decimal" => {
            let scale = number(&parameters["scale"])?;
            (decimal(number(&parameters["connect.decimal.precision"]), scale), Spelling::Decimal { scale })
        }
        // No one scale holds all its values.
        "VariableScaleDecimal" => (DataType::Utf8, Spelling::Decimal { scale: i64::MAX }),
        "Date" => (DataType::Date32, Spelling::Days),
        "Time" => time(3),
        "MicroTime" => time(6),
        "NanoTime" => time(9),
        "Timestamp" => epoch(3),
        "MicroTimestamp" => epoch(6),
        "NanoTimestamp" => epoch(9),
        "ZonedTimestamp" => (types::timestamp_ltz(), Spelling::Plain),
        "IsoDate" => (DataType::Date32, Spelling::NeedlessZone),
        "IsoTime" => (DataType::Utf8, Spelling::NeedlessZone),
        "IsoTimestamp" => (TIMESTAMP, Spelling::NeedlessZone),
        _ => return None,
    })
}

fn column(field: &Value, depth: usize) -> Result<(SourceColumn, Spelling), String> {
    let name = field["field"].as_str().ok_or("the schema has a field without a name")?;
    let (data_type, spelling) = value_type(field, depth)?;
    let is_required = field["optional"] != true && field["default"].is_null();
    let default = constant_default(&field["default"].to_string(), &data_type, &spelling);
    Ok((SourceColumn { name: name.into(), data_type, is_required, default }, spelling))
}

fn row(schema: &Value, depth: usize) -> Result<Arc<Typing>, String> {
    let fields = schema["fields"].as_array().ok_or("the schema has a struct without fields")?;
    Typing::new(fields.iter().map(|field| column(field, depth)).collect::<Result<_, _>>()?)
}

fn value_type(schema: &Value, depth: usize) -> Result<(DataType, Spelling), String> {
    if let Some(logical) = schema["name"].as_str().and_then(|name| logical(name, &schema["parameters"])) {
        return Ok(logical);
    }
    let plain = match schema["type"].as_str().unwrap_or_default() {
        "boolean" => DataType::Boolean,
        "int8" => DataType::Int8,
        "int16" => DataType::Int16,
        "int32" => DataType::Int32,
        "int64" => DataType::Int64,
        "float" | "float32" => DataType::Float32,
        "double" | "float64" => DataType::Float64,
        "bytes" => DataType::Binary,
        "struct" if depth < MAX_TYPE_DEPTH => {
            let row = row(schema, depth + 1)?;
            return Ok((DataType::Struct(Fields::clone(&row.fields)), row.spelling.clone()));
        }
        "array" if depth < MAX_TYPE_DEPTH => {
            let (element, spelling) = value_type(&schema["items"], depth + 1)?;
            return Ok((types::array_of(element), spelling.within(Spelling::Items)));
        }
        // A map with other keys is written as an array of pairs, and is kept as that text.
        "map" if depth < MAX_TYPE_DEPTH && schema["keys"]["type"] == "string" => {
            let (value, spelling) = value_type(&schema["values"], depth + 1)?;
            return Ok((types::map_of(DataType::Utf8, value), spelling.within(Spelling::Values)));
        }
        "string" | "struct" | "array" | "map" => DataType::Utf8,
        other => return Err(format!("the schema has the unknown type `{other}`")),
    };
    Ok((plain, Spelling::Plain))
}

/// The typing of the rows in an envelope that has this schema.
pub fn of_envelope(schema: &str) -> Result<Option<Arc<Typing>>, String> {
    let schema: Value = serde_json::from_str(schema).map_err(|cause| format!("the schema is invalid JSON: {cause}"))?;
    let image = |side: &&str| schema["fields"].as_array()?.iter().find(|field| field["field"] == *side);
    ["after", "before"].iter().find_map(image).map(|image| row(image, 0)).transpose()
}
