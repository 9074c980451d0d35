//! A table's columns as they are stored: each field followed by its children, so that deep types make no deep JSON.

use std::{collections::HashMap, sync::Arc};

use arrow::datatypes::{DataType, Field, FieldRef, Fields};
use freshet_api::types;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct StoredField {
    name: String,
    /// As in SQL, but a nested type is only `ROW`, `ARRAY` or `MAP`.
    r#type: String,
    nullable: bool,
    children: usize,
    #[serde(default, skip_serializing_if = "HashMap::is_empty")]
    metadata: HashMap<String, String>,
}

pub fn store(fields: &[FieldRef]) -> Vec<StoredField> {
    let with_children = |field: &FieldRef| {
        let (r#type, children) = match field.data_type() {
            DataType::Struct(fields) => ("ROW".into(), &fields[..]),
            DataType::List(element) => ("ARRAY".into(), std::slice::from_ref(element)),
            DataType::Map(entry, _) => ("MAP".into(), std::slice::from_ref(entry)),
            scalar => (types::name(scalar), &[][..]),
        };
        let (name, nullable, metadata) = (field.name().clone(), field.is_nullable(), field.metadata().clone());
        std::iter::once(StoredField { name, r#type, nullable, children: children.len(), metadata })
            .chain(store(children))
    };
    fields.iter().flat_map(with_children).collect()
}

/// `None` if they are damaged.
pub fn load(stored: Vec<StoredField>) -> Option<Fields> {
    let (mut rest, mut columns) = (stored.into_iter(), Vec::new());
    while rest.len() > 0 {
        columns.push(next_field(&mut rest)?);
    }
    Some(columns.into())
}

fn next_field(rest: &mut impl Iterator<Item = StoredField>) -> Option<FieldRef> {
    let stored = rest.next()?;
    let mut children: Vec<_> = (0..stored.children).map(|_| next_field(rest)).collect::<Option<_>>()?;
    let data_type = match stored.r#type.as_str() {
        "ROW" => DataType::Struct(children.into()),
        "ARRAY" => DataType::List(children.pop()?),
        "MAP" => DataType::Map(children.pop()?, false),
        name => scalar(name)?,
    };
    Some(Arc::new(Field::new(stored.name, data_type, stored.nullable).with_metadata(stored.metadata)))
}

fn scalar(name: &str) -> Option<DataType> {
    use DataType::*;
    if let Some(digits) = name.strip_prefix("DECIMAL(") {
        let (precision, scale) = digits.strip_suffix(')')?.split_once(", ")?;
        return Some(Decimal128(precision.parse().ok()?, scale.parse().ok()?));
    }
    let plain = [Null, Boolean, Int8, Int16, Int32, Int64, Float32, Float64, Utf8, Binary, Date32, types::TIMESTAMP];
    plain.into_iter().chain([types::timestamp_ltz()]).find(|data_type| types::name(data_type) == name)
}
