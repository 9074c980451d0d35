//! The entries of a table's schema history.

use std::fmt;

use arrow::datatypes::{DataType, Field};
use freshet_api::types;
use serde::{Deserialize, Serialize};

/// A change of one column, or the emptying of a source table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SchemaChange {
    pub kind: String,
    pub column: String,
    pub old_type: Option<String>,
    pub new_type: Option<String>,
    pub source: Option<String>,
    pub at_micros: i64,
}

impl SchemaChange {
    fn now(kind: String, column: String, old: Option<&DataType>, new: Option<&DataType>) -> Self {
        let (old_type, new_type) = (old.map(types::name), new.map(types::name));
        Self { kind, column, old_type, new_type, source: None, at_micros: chrono::Utc::now().timestamp_micros() }
    }

    pub fn new(change: &types::widen::Change, source: Option<String>) -> Self {
        let kind = if change.from.is_some() { "widen column" } else { "add column" };
        Self { source, ..Self::now(kind.into(), change.path.join("."), change.from.as_ref(), Some(&change.to)) }
    }

    pub fn added(column: &Field) -> Self {
        Self::now("add column".into(), column.name().clone(), None, Some(column.data_type()))
    }

    /// `verb` is "truncated" or "dropped".
    pub fn emptied(verb: &str) -> Self {
        let kind = match verb {
            "dropped" => "drop table",
            "truncated" => "truncate table",
            _ => "copy table again",
        };
        Self::now(kind.into(), String::new(), None, None)
    }

    /// Whether the table has no column of this name afterwards.
    pub fn removes(&self, column: &str) -> bool {
        types::same_name(&self.column, column)
            && ["drop column", "rename column"].iter().any(|kind| self.kind.starts_with(kind))
    }

    pub fn dropped(column: &Field) -> Self {
        Self::now("drop column".into(), column.name().clone(), Some(column.data_type()), None)
    }

    pub fn renamed(column: &Field, to: &str) -> Self {
        let data_type = Some(column.data_type());
        Self::now(format!("rename column to {to}"), column.name().clone(), data_type, data_type)
    }
}

impl fmt::Display for SchemaChange {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.kind.strip_prefix("rename column to "), &self.old_type, &self.new_type) {
            (Some(name), ..) => write!(out, "`{}` is renamed to `{name}`", self.column),
            (_, None, Some(new)) => write!(out, "new column `{}` {new}", self.column),
            (_, Some(old), Some(new)) => write!(out, "`{}` widens from {old} to {new}", self.column),
            (_, Some(_), None) => write!(out, "the column `{}` is dropped", self.column),
            (_, None, None) => {
                write!(out, "the rows of a source table are removed, after its {}", self.kind.to_uppercase())
            }
        }
    }
}
