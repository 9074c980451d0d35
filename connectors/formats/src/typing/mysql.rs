//! MySQL's types.

use arrow::datatypes::DataType;
use freshet_api::types::TIMESTAMP;

use super::{Spelling, decimal};

/// What a type such as `int(10) unsigned` is stored as, and how Canal writes it.
pub fn column_type(text: &str) -> (DataType, Spelling) {
    let text = text.to_ascii_lowercase();
    let name = text.split(['(', ' ']).next().unwrap_or_default();
    let is_unsigned = text.contains("unsigned") || text.contains("zerofill");
    let sizes = text.split(['(', ')']).nth(1).into_iter().flat_map(|sizes| sizes.split(','));
    let sizes: Vec<i64> = sizes.filter_map(|size| size.trim().parse().ok()).collect();
    let plain = match (name, is_unsigned, &sizes[..]) {
        ("tinyint" | "bool" | "boolean", false, _) => DataType::Int8,
        ("tinyint", ..) | ("smallint", false, _) => DataType::Int16,
        ("smallint" | "mediumint" | "year", ..) | ("int" | "integer", false, _) => DataType::Int32,
        ("int" | "integer", ..) | ("bigint", false, _) | ("bit", _, [] | [..64]) => DataType::Int64,
        ("bigint" | "serial" | "bit", ..) => DataType::Decimal128(20, 0),
        ("float", _, [25..=53]) | ("double" | "real", ..) => DataType::Float64,
        ("float", ..) => DataType::Float32,
        ("decimal" | "numeric" | "dec", _, [precision, scale @ ..]) => {
            decimal(Some(*precision), scale.first().copied().unwrap_or(0))
        }
        ("date", ..) => return (DataType::Date32, Spelling::MaybeZeroDate),
        // Canal gives a TIMESTAMP in its own zone, without saying which.
        ("datetime" | "timestamp", ..) => return (TIMESTAMP, Spelling::MaybeZeroDate),
        _ if name.ends_with("blob") || name.ends_with("binary") => return (DataType::Binary, Spelling::Latin1),
        _ => DataType::Utf8,
    };
    (plain, Spelling::Plain)
}
