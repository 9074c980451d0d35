//! Text functions.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayRef, AsArray, StringArray},
    datatypes::{DataType, Int64Type},
};
use datafusion::logical_expr::ScalarUDF;
use regex::Regex;

use super::{Compiled, Function, Parameter::*};

pub fn functions() -> Vec<ScalarUDF> {
    vec![
        Function::new("regexp_extract", &[&[Text, Text], &[Text, Text, Integer]], DataType::Utf8, regexp_extract)
            .into(),
        Function::new("split_index", &[&[Text, Text, Integer]], DataType::Utf8, split_index).into(),
    ]
}

/// Each row's two texts and index, unless one is NULL. A missing index is 0.
fn rows(arguments: &[ArrayRef]) -> impl Iterator<Item = Option<(&str, &str, i64)>> {
    let pairs = arguments[0].as_string::<i32>().iter().zip(arguments[1].as_string::<i32>());
    pairs.enumerate().map(|(row, (text, other))| {
        let index = match arguments.get(2) {
            Some(indexes) => indexes.is_valid(row).then(|| indexes.as_primitive::<Int64Type>().value(row))?,
            None => 0,
        };
        Some((text?, other?, index))
    })
}

fn regexp_extract(arguments: &[ArrayRef], _: usize) -> Result<ArrayRef, String> {
    let mut compiled = Compiled::new(|pattern| Regex::new(pattern).map_err(|cause| cause.to_string()));
    let mut extracted = Vec::new();
    for row in rows(arguments) {
        extracted.push(match row {
            Some((text, pattern, index)) => {
                let groups = compiled.get(pattern)?.captures(text);
                groups.and_then(|groups| Some(groups.get(index.try_into().ok()?)?.as_str()))
            }
            None => None,
        });
    }
    Ok(Arc::new(StringArray::from(extracted)))
}

fn split_index(arguments: &[ArrayRef], _: usize) -> Result<ArrayRef, String> {
    let parts = rows(arguments).map(|row| match row? {
        ("", ..) => None,
        (text, "", index) => text.split_whitespace().nth(index.try_into().ok()?),
        (text, delimiter, index) => text.split(delimiter).nth(index.try_into().ok()?),
    });
    Ok(Arc::new(parts.collect::<StringArray>()))
}
