//! Iceberg's schemas as Arrow's fields, which carry their ids as Parquet's writer takes them.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use arrow::datatypes::{DataType, Field, FieldRef, Fields};
use freshet_api::{
    Error, Result,
    types::{self, widen::retyped},
};
use parquet::arrow::PARQUET_FIELD_ID_META_KEY as FIELD_ID;
use serde_json::{Value, json};

const COMMENT: &str = "comment";

pub fn id_of(field: &Field) -> i32 {
    field.metadata().get(FIELD_ID).and_then(|id| id.parse().ok()).unwrap_or(-1)
}

pub fn with_id(field: &Field, id: Option<i32>) -> FieldRef {
    let mut field = field.clone();
    match id {
        Some(id) => field.metadata_mut().insert(FIELD_ID.into(), id.to_string()),
        None => field.metadata_mut().remove(FIELD_ID),
    };
    Arc::new(field)
}

/// The fields that have ids, directly below a field of this type.
pub fn children(data_type: &DataType) -> Vec<FieldRef> {
    match data_type {
        DataType::Struct(fields) => fields.to_vec(),
        DataType::List(element) => vec![Arc::clone(element)],
        DataType::Map(entry, _) => children(entry.data_type()),
        _ => Vec::new(),
    }
}

/// `field` with each of its [`children`] changed.
pub fn map_children(field: &FieldRef, change: &mut dyn FnMut(&FieldRef) -> FieldRef) -> FieldRef {
    match field.data_type() {
        DataType::Struct(fields) => retyped(field, DataType::Struct(fields.iter().map(change).collect())),
        DataType::List(element) => retyped(field, DataType::List(change(element))),
        DataType::Map(entry, is_sorted) => retyped(field, DataType::Map(map_children(entry, change), *is_sorted)),
        _ => Arc::clone(field),
    }
}

/// Calls `visit` for each field at any depth, with its path in lower case.
pub fn walk(fields: &[FieldRef], parent: &str, visit: &mut dyn FnMut(&str, &FieldRef)) {
    for field in fields {
        let path = path_of(parent, field.name());
        visit(&path, field);
        walk(&children(field.data_type()), &below(&path, field), visit);
    }
}

pub fn path_of(parent: &str, name: &str) -> String {
    format!("{parent}{}", json!(name.to_lowercase()))
}

/// What the paths of a field's children start with. It tells a list's element from a field that is named so.
pub fn below(path: &str, field: &Field) -> String {
    match field.data_type() {
        DataType::List(_) => format!("{path}[]"),
        DataType::Map(..) => format!("{path}{{}}"),
        _ => format!("{path}."),
    }
}

/// The columns as the engine knows them: without ids, and with the small integers that `narrow` has by path.
pub fn plain(fields: &Fields, narrow: &HashMap<String, u8>) -> Fields {
    fn convert(field: &FieldRef, parent: &str, narrow: &HashMap<String, u8>) -> FieldRef {
        let path = path_of(parent, field.name());
        let field = match (field.data_type(), narrow.get(&path)) {
            (DataType::Int32, Some(8)) => retyped(field, DataType::Int8),
            (DataType::Int32, Some(16)) => retyped(field, DataType::Int16),
            _ => map_children(field, &mut |child| convert(child, &below(&path, field), narrow)),
        };
        with_id(&field, None)
    }
    fields.iter().map(|field| convert(field, "", narrow)).collect()
}

fn field_from(name: &str, id: &Value, kind: &Value, is_required: &Value) -> Result<FieldRef> {
    let unsupported = || {
        Error::new(format!("the type {kind} of its field `{name}` is not supported"))
            .hint("read the table with another engine")
    };
    let decimal = |text: &str| {
        let (precision, scale) = text.strip_prefix("decimal(")?.strip_suffix(')')?.split_once(',')?;
        let (precision, scale): (u8, i8) = (precision.trim().parse().ok()?, scale.trim().parse().ok()?);
        ((1..=38).contains(&precision) && (0..=precision as i8).contains(&scale))
            .then_some(DataType::Decimal128(precision, scale))
    };
    let data_type = match kind.as_str().or(kind["type"].as_str()).unwrap_or_default() {
        "boolean" => DataType::Boolean,
        "int" => DataType::Int32,
        "long" => DataType::Int64,
        "float" => DataType::Float32,
        "double" => DataType::Float64,
        "date" => DataType::Date32,
        "timestamp" => types::TIMESTAMP,
        "timestamptz" => types::timestamp_ltz(),
        "string" => DataType::Utf8,
        "binary" => DataType::Binary,
        "struct" => DataType::Struct(from_json(kind)?),
        "list" => {
            DataType::List(field_from("element", &kind["element-id"], &kind["element"], &kind["element-required"])?)
        }
        "map" => {
            let key = field_from("key", &kind["key-id"], &kind["key"], &true.into())?;
            let value = field_from("value", &kind["value-id"], &kind["value"], &kind["value-required"])?;
            DataType::Map(Arc::new(Field::new("key_value", DataType::Struct(vec![key, value].into()), false)), false)
        }
        other => decimal(other).ok_or_else(unsupported)?,
    };
    Ok(with_id(&Field::new(name, data_type, *is_required != true), id.as_i64().map(|id| id as i32)))
}

/// A schema's or a struct's fields.
pub fn from_json(kind: &Value) -> Result<Fields> {
    let field = |json: &Value| {
        let mut field = Arc::unwrap_or_clone(field_from(
            json["name"].as_str().unwrap_or_default(),
            &json["id"],
            &json["type"],
            &json["required"],
        )?);
        field.metadata_mut().extend(json["doc"].as_str().map(|doc| (COMMENT.into(), doc.into())));
        Ok(field)
    };
    let fields: Fields = kind["fields"].as_array().into_iter().flatten().map(field).collect::<Result<_>>()?;
    match types::repeated_name(fields.iter().map(|field| &**field.name())) {
        Some(name) => {
            Err(Error::new(format!("it has two fields named `{name}`, apart from case")).hint("rename one of them"))
        }
        None => Ok(fields),
    }
}

fn type_json(field: &Field) -> Result<Value> {
    let parts = children(field.data_type());
    Ok(match (field.data_type(), &parts[..]) {
        (DataType::Boolean, _) => "boolean".into(),
        (DataType::Int32, _) => "int".into(),
        (DataType::Int64, _) => "long".into(),
        (DataType::Float32, _) => "float".into(),
        (DataType::Float64, _) => "double".into(),
        (DataType::Date32, _) => "date".into(),
        (DataType::Timestamp(_, None), _) => "timestamp".into(),
        (DataType::Timestamp(..), _) => "timestamptz".into(),
        (DataType::Utf8, _) => "string".into(),
        (DataType::Binary, _) => "binary".into(),
        (DataType::Decimal128(precision, scale), _) => format!("decimal({precision}, {scale})").into(),
        (DataType::Struct(fields), _) => struct_json(fields)?,
        (DataType::List(_), [element]) => json!({
            "type": "list", "element-id": id_of(element), "element": type_json(element)?,
            "element-required": !element.is_nullable(),
        }),
        (DataType::Map(..), [key, value]) => json!({
            "type": "map", "key-id": id_of(key), "key": type_json(key)?,
            "value-id": id_of(value), "value": type_json(value)?, "value-required": !value.is_nullable(),
        }),
        (other, _) => {
            return Err(Error::new(format!(
                "Iceberg cannot take the type {} of `{}`",
                types::name(other),
                field.name()
            )));
        }
    })
}

fn struct_json(fields: &Fields) -> Result<Value> {
    let describe = |field: &FieldRef| {
        let mut json = json!({"id": id_of(field), "name": field.name(), "required": !field.is_nullable(), "type": type_json(field)?});
        field.metadata().get(COMMENT).into_iter().for_each(|doc| json["doc"] = doc.as_str().into());
        Ok(json)
    };
    Ok(json!({"type": "struct", "fields": fields.iter().map(describe).collect::<Result<Vec<_>>>()?}))
}

/// Iceberg takes a key for the rows' identifier only if it is of plain columns that are never NULL.
pub fn to_json(schema_id: i64, columns: &Fields, key: &[String]) -> Result<Value> {
    let identifier = |name: &String| {
        let (_, column) = types::find(columns, name)?;
        (!column.is_nullable() && freshet_storage::has_statistics(column.data_type())).then(|| id_of(column))
    };
    let mut json = struct_json(columns)?;
    json["schema-id"] = schema_id.into();
    json["identifier-field-ids"] = key.iter().map(identifier).collect::<Option<Vec<_>>>().unwrap_or_default().into();
    Ok(json)
}

pub fn identifiers(schema: &Value) -> BTreeSet<i64> {
    schema["identifier-field-ids"].as_array().into_iter().flatten().filter_map(Value::as_i64).collect()
}

/// Gives `new`, which has `columns`, the identifier fields of `old` that are no key of ours, such as nested ones.
pub fn keep_identifiers(old: &Value, columns: &Fields, new: &mut Value) {
    let mut required = BTreeSet::new();
    walk(columns, "", &mut |_, field| required.extend((!field.is_nullable()).then(|| i64::from(id_of(field)))));
    if identifiers(new).is_empty() && identifiers(old).is_subset(&required) {
        new["identifier-field-ids"] = json!(identifiers(old));
    }
}
