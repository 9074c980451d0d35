//! What a table's log says about the values in each file, by which a filter rules files out unread.

use std::{collections::HashSet, sync::Arc};

use arrow::{
    array::{
        Array, ArrayRef, BooleanArray, Date32Array, Int64Array, StringArray, TimestampMicrosecondArray, UInt64Array,
    },
    compute::{cast, concat},
    datatypes::{DataType, Field, Fields},
};
use datafusion::{
    catalog::Session,
    common::{Column, DFSchema, ScalarValue, pruning::PruningStatistics},
    logical_expr::{Expr, utils::conjunction},
    physical_optimizer::pruning::PruningPredicateBuilder,
};
use freshet_api::types::{self, Zone, parse};
use freshet_storage::{partition, read::Bounds};
use freshet_table::{DataFile, Table};
use serde_json::Value;

/// For each of some files of a table, whether it may hold a row that passes `filters`.
pub fn candidates(session: &dyn Session, table: &Table, files: &[DataFile], filters: &[Expr]) -> Vec<bool> {
    let pruned = || {
        let filter = conjunction(filters.iter().filter(|filter| !filter.is_volatile()).cloned())?;
        let (columns, partition_by) = (types::relaxed(table.columns()), table.columns_in_log());
        let filter = session.create_physical_expr(filter, &DFSchema::try_from(types::schema(&columns)).ok()?).ok()?;
        let predicate = PruningPredicateBuilder::new().with_file_schema(types::schema(&columns)).try_build(filter);
        predicate.ok()?.prune(&FileBounds::new(&columns, partition_by, files)).ok()
    };
    pruned().unwrap_or_else(|| vec![true; files.len()])
}

pub struct FileBounds<'a> {
    columns: &'a Fields,
    partition_by: &'a [String],
    files: &'a [DataFile],
    stats: Vec<Value>,
}

impl<'a> FileBounds<'a> {
    pub fn new(columns: &'a Fields, partition_by: &'a [String], files: &'a [DataFile]) -> Self {
        let parsed = |file: &DataFile| {
            file.stats.as_ref().and_then(|stats| serde_json::from_str(stats).ok()).unwrap_or_default()
        };
        Self { columns, partition_by, files, stats: files.iter().map(parsed).collect() }
    }

    pub fn of(&self, name: &str) -> Option<Bounds> {
        let column = Column::new_unqualified(name);
        let nulls = self.null_counts(&column)?.as_any().downcast_ref::<UInt64Array>()?.clone();
        Some(Bounds { least: self.min_values(&column)?, greatest: self.max_values(&column)?, nulls })
    }

    fn field(&self, column: &Column) -> Option<&Field> {
        types::find(self.columns, &column.name).map(|(_, field)| &**field)
    }

    fn partition_values(&self, field: &Field) -> Option<ArrayRef> {
        let values = self.files.iter().map(|file| partition::value_of(&file.partition_values, field).ok());
        concat(&values.collect::<Option<Vec<_>>>()?.iter().map(AsRef::as_ref).collect::<Vec<_>>()).ok()
    }

    /// Floats have no bounds that cover NaN, and decimals may have been rounded.
    fn bounds(&self, column: &Column, is_upper: bool) -> Option<ArrayRef> {
        let field = self.field(column).filter(|field| !field.data_type().is_floating())?;
        if types::has_name(self.partition_by, field.name()) {
            return self.partition_values(field);
        }
        let values =
            self.stats.iter().map(|stats| &stats[if is_upper { "maxValues" } else { "minValues" }][field.name()]);
        let texts = values.clone().map(Value::as_str);
        // Writers may cut a string short, and a timestamp down to milliseconds.
        Some(match field.data_type() {
            integer if integer.is_integer() => {
                cast(&values.map(Value::as_i64).collect::<Int64Array>(), integer).ok()?
            }
            DataType::Date32 => Arc::new(texts.map(|text| parse::date(text?)).collect::<Date32Array>()),
            DataType::Utf8 => {
                let rest = if is_upper { char::MAX.to_string().repeat(2) } else { String::new() };
                Arc::new(texts.map(|text| Some(format!("{}{rest}", text?))).collect::<StringArray>())
            }
            DataType::Timestamp(..) => {
                let utc = Zone::utc().ok()?;
                let micros = texts.map(|text| Some(parse::instant(text?, &utc)? + if is_upper { 999 } else { 0 }));
                Arc::new(micros.collect::<TimestampMicrosecondArray>().with_data_type(field.data_type().clone()))
            }
            _ => return None,
        })
    }
}

impl PruningStatistics for FileBounds<'_> {
    fn min_values(&self, column: &Column) -> Option<ArrayRef> {
        self.bounds(column, false)
    }

    fn max_values(&self, column: &Column) -> Option<ArrayRef> {
        self.bounds(column, true)
    }

    fn num_containers(&self) -> usize {
        self.files.len()
    }

    /// Only none and all are still sure once rows have been deleted.
    fn null_counts(&self, column: &Column) -> Option<ArrayRef> {
        let field = self.field(column)?;
        let partitions = types::has_name(self.partition_by, field.name()).then(|| self.partition_values(field));
        let count = |(index, stats): (usize, &Value)| {
            let rows = stats["numRecords"].as_u64();
            match &partitions {
                Some(values) => {
                    if values.as_ref()?.is_null(index) {
                        rows
                    } else {
                        Some(0)
                    }
                }
                None => stats["nullCount"][field.name()].as_u64().filter(|count| *count == 0 || Some(*count) == rows),
            }
        };
        Some(Arc::new(self.stats.iter().enumerate().map(count).collect::<UInt64Array>()))
    }

    fn row_counts(&self) -> Option<ArrayRef> {
        Some(Arc::new(self.stats.iter().map(|stats| stats["numRecords"].as_u64()).collect::<UInt64Array>()))
    }

    fn contained(&self, _: &Column, _: &HashSet<ScalarValue>) -> Option<BooleanArray> {
        None
    }
}
