//! A table's columns, to and from Delta's notation.

use arrow::datatypes::{Fields, Schema};
use deltalake_core::kernel::{
    StructType,
    engine::arrow_conversion::{TryIntoArrow, TryIntoKernel},
};
use freshet_api::{Error, Result, types};
use serde_json::Value;

use super::actions::{Metadata, Moves};
use crate::policy::CHANGE_FEED_PROPERTY;

pub fn columns_of(schema: &str) -> Result<Fields> {
    let unreadable = |cause: &dyn std::fmt::Display| Error::new(format!("its schema cannot be read: {cause}"));
    let schema: StructType = serde_json::from_str(schema).map_err(|cause| unreadable(&cause))?;
    let schema: Schema = (&schema).try_into_arrow().map_err(|cause| unreadable(&cause))?;
    Ok(schema.fields)
}

fn notation_of(columns: &Fields) -> Result<Value> {
    let schema: StructType = types::schema(columns)
        .as_ref()
        .try_into_kernel()
        .map_err(|cause| Error::new(format!("a Delta table cannot have these columns: {cause}")))?;
    serde_json::to_value(&schema).map_err(Error::internal)
}

/// Wherever `new` is still as we had `seen` it, puts back what was `written`.
fn restore(new: &mut Value, seen: &Value, written: &Value) {
    if *new == *seen {
        return new.clone_from(written);
    }
    match new {
        Value::Object(parts) => {
            for (key, part) in parts {
                if let Some((seen, written)) = seen.get(key).zip(written.get(key)) {
                    restore(part, seen, written);
                }
            }
        }
        Value::Array(fields) => restore_fields(fields, seen, written, &Moves::new()),
        _ => {}
    }
}

fn restore_fields(fields: &mut [Value], seen: &Value, written: &Value, moves: &Moves) {
    for field in fields {
        let name = field["name"].as_str().unwrap_or_default();
        let moved = moves.iter().find(|(to, _)| types::same_name(to, name));
        let origin = moved.map_or(Some(name), |(_, from)| from.as_deref());
        let is_origin = |old: &Value| origin.zip(old["name"].as_str()).is_some_and(|(a, b)| types::same_name(a, b));
        if let Some(index) = seen.as_array().and_then(|seen| seen.iter().position(is_origin)) {
            restore(field, &seen[index], &written[index]);
        }
    }
}

impl Metadata {
    pub fn columns(&self) -> Result<Fields> {
        columns_of(&self.schema_string)
    }

    /// The data files of a table with a change data feed may hold such columns already.
    pub fn check_names(&self, columns: &Fields) -> Result<()> {
        let reserved = ["_change_type", "_commit_version", "_commit_timestamp"];
        match reserved.into_iter().find(|name| types::find(columns, name).is_some()) {
            Some(name) if self.flag(CHANGE_FEED_PROPERTY) == Some(true) => {
                Err(Error::new(format!("its change data feed reserves the name `{name}`"))
                    .hint("give the column another name"))
            }
            _ => Ok(()),
        }
    }

    /// What does not change keeps its notation, which says more than Arrow can: that a struct is a variant, that a
    /// number is an interval, or that a value in a column's metadata is no string.
    pub fn set_columns(&mut self, columns: &Fields, moves: &Moves) -> Result<()> {
        let mut schema = notation_of(columns)?;
        if let Ok(written) = serde_json::from_str::<Value>(&self.schema_string)
            && let Some(fields) = schema["fields"].as_array_mut()
        {
            restore_fields(fields, &notation_of(&self.columns()?)?["fields"], &written["fields"], moves);
        }
        self.schema_string = schema.to_string();
        // A schema that no reader can parse would make the whole table unreadable.
        self.columns().map(drop).map_err(|error| error.hint("nest the column's type less deeply"))
    }
}
