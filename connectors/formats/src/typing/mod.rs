//! The types that a record's writer gave its columns.

pub mod connect;
pub mod ddl;
pub mod mysql;
mod spelling;
pub mod tokens;

use std::sync::Arc;

use arrow::datatypes::{DataType, Fields};
use freshet_api::{change::SourceColumn, types};

pub use self::spelling::{DecimalEncoding, Spelling};
use crate::json::outline;

#[derive(Clone)]
pub struct Typing {
    pub fields: Fields,
    /// Of a whole row.
    pub spelling: Spelling,
    pub columns: Arc<[SourceColumn]>,
    /// Whether it speaks of all the columns of a row.
    pub is_whole: bool,
}

impl Typing {
    /// A column whose type has no values is left out.
    pub fn new(columns: Vec<(SourceColumn, Spelling)>) -> Result<Arc<Self>, String> {
        if let Some(name) = types::repeated_name(columns.iter().map(|(column, _)| &*column.name)) {
            return Err(format!("the schema has two columns named `{name}` (names ignore case)"));
        }
        let spelling =
            Spelling::of_fields(columns.iter().map(|(column, spelling)| (column.name.clone(), spelling.clone())));
        let storable = |(column, _): (SourceColumn, _)| {
            Some(SourceColumn { data_type: types::storable(&column.data_type)?, ..column })
        };
        let columns: Arc<[_]> = columns.into_iter().filter_map(storable).collect();
        let fields = columns.iter().map(|column| types::nullable(&column.name, column.data_type.clone())).collect();
        Ok(Arc::new(Self { fields, spelling, columns, is_whole: true }))
    }
}

/// Wider decimals than a table can store keep their digits as text.
pub fn decimal(precision: Option<i64>, scale: i64) -> DataType {
    let stored_scale = scale.max(0);
    match precision.map_or(38, |precision| precision.saturating_sub(scale.min(0)).max(stored_scale)) {
        precision @ 1..=38 if stored_scale <= precision => DataType::Decimal128(precision as u8, stored_scale as i8),
        _ => DataType::Utf8,
    }
}

/// The text of a column's default, if it is a constant.
pub fn constant_default(value: &str, data_type: &DataType, spelling: &Spelling) -> Option<String> {
    let plain = spelling.respelled(value).ok().filter(|plain| plain != outline::NULL && !data_type.is_nested())?;
    let text = outline::string(&plain).map_or_else(|| plain.clone(), String::from);
    // Debezium states `CURRENT_TIMESTAMP` and its kin as the start of 1970.
    let is_epoch =
        text.strip_prefix("1970-01-01").is_some_and(|time| !time.contains(|c: char| ('1'..='9').contains(&c)));
    Some(text).filter(|_| !is_epoch)
}
