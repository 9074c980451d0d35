//! `SESSION_CONFIGS()['dt.args.x']`, which is planned as a call with the key for its argument.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use arrow::datatypes::DataType;
use datafusion::{
    common::ScalarValue,
    error::DataFusionError,
    logical_expr::{ColumnarValue, Expr, LogicalPlan, ScalarUDF, Volatility, create_udf},
};
use freshet_api::{Error, Result};

pub const FUNCTION: &str = "session_configs";
pub const PREFIX: &str = "dt.args.";

/// By their keys, which are in lower case.
pub type Arguments = BTreeMap<String, String>;

pub fn unset(key: &str) -> Error {
    Error::new(format!("the query reads the parameter '{key}', which is not set")).hint(format!("first SET {key} = .."))
}

pub fn function(arguments: Arguments) -> ScalarUDF {
    let value = move |given: &[ColumnarValue]| {
        let key = ScalarValue::try_from_array(&given[0].to_array(1)?, 0)?.to_string().to_lowercase();
        let value = arguments.get(&key).ok_or_else(|| DataFusionError::External(unset(&key).into()))?;
        Ok(ColumnarValue::Scalar(value.as_str().into()))
    };
    create_udf(FUNCTION, vec![DataType::Utf8], DataType::Utf8, Volatility::Immutable, Arc::new(value))
}

/// The key, if `value` reads a parameter. It is empty unless it is a literal.
pub fn key_of(value: &Expr) -> Option<String> {
    let Expr::ScalarFunction(call) = value else { return None };
    let key = || call.args.first()?.as_literal()?.try_as_str()?;
    (call.name() == FUNCTION).then(|| key().unwrap_or_default().to_lowercase())
}

/// The keys that a plan reads, before it is optimized.
pub fn read_by(plan: &LogicalPlan) -> Result<BTreeSet<String>> {
    let mut keys = BTreeSet::new();
    super::each_expression(plan, |value| keys.extend(key_of(value)))?;
    match keys.iter().find(|key| key.strip_prefix(PREFIX).is_none_or(str::is_empty)) {
        Some(key) => Err(Error::new(format!("SESSION_CONFIGS() has no key '{key}'"))
            .hint(format!("a key is a string that starts with '{PREFIX}', as in SESSION_CONFIGS()['{PREFIX}day']"))),
        None => Ok(keys),
    }
}
