//! The Flink and Hive functions that DataFusion lacks, or has with another meaning.

pub mod extremes;
mod java_pattern;
mod json;
mod text;
mod time;

use std::{
    hash::{Hash, Hasher},
    sync::Arc,
};

use arrow::{
    array::ArrayRef,
    datatypes::{DataType, TimeUnit},
};
use datafusion::{
    common::{Result, exec_datafusion_err, plan_err},
    logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility},
};
use freshet_api::types::{self, Zone};

pub use self::time::{instant, local_time};

/// `each_chunk` makes the clock functions tick, where a single query sees one moment.
pub fn all(zone: &Zone, each_chunk: bool) -> Vec<ScalarUDF> {
    [time::functions(zone), time::clocks(zone, each_chunk), text::functions(), json::functions()].concat()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Parameter {
    Text,
    Integer,
    /// An integer, or else a `DOUBLE`.
    Number,
    /// A date, a timestamp, an instant, or text that spells one.
    Time,
}

impl Parameter {
    fn takes(self, given: &DataType) -> Option<DataType> {
        use DataType::*;
        Some(match (self, given) {
            (Self::Text | Self::Time, Null | Utf8 | LargeUtf8 | Utf8View) => Utf8,
            (Self::Integer | Self::Number, _) if given.is_integer() || given.is_null() => Int64,
            (Self::Number, _) if given.is_numeric() => Float64,
            (Self::Time, Timestamp(_, zone)) => Timestamp(TimeUnit::Microsecond, zone.clone()),
            (Self::Time, Date32 | Date64) => types::TIMESTAMP,
            _ => return None,
        })
    }
}

/// Takes the arguments, and the number of rows for a function that has none.
type Body = Arc<dyn Fn(&[ArrayRef], usize) -> Result<ArrayRef, String> + Send + Sync>;

struct Function {
    name: &'static str,
    /// Each list of parameters that it can be called with.
    forms: &'static [&'static [Parameter]],
    returns: DataType,
    signature: Signature,
    body: Body,
}

impl Function {
    fn new(
        name: &'static str,
        forms: &'static [&'static [Parameter]],
        returns: DataType,
        body: impl Fn(&[ArrayRef], usize) -> Result<ArrayRef, String> + Send + Sync + 'static,
    ) -> Self {
        Self { name, forms, returns, signature: Signature::user_defined(Volatility::Immutable), body: Arc::new(body) }
    }
}

impl ScalarUDFImpl for Function {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.returns.clone())
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>> {
        let fitting = self.forms.iter().filter(|form| form.len() == given.len());
        let mut coerced =
            fitting.map(|form| form.iter().zip(given).map(|(parameter, given)| parameter.takes(given)).collect());
        match coerced.find_map(|coerced: Option<Vec<_>>| coerced) {
            Some(coerced) => Ok(coerced),
            None => {
                let form = |form: &&[Parameter]| format!("{form:?}").to_lowercase().replace('[', "(").replace(']', ")");
                plan_err!("it takes {}", self.forms.iter().map(form).collect::<Vec<_>>().join(" or "))
            }
        }
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let arguments =
            call.args.iter().map(|argument| argument.to_array(call.number_rows)).collect::<Result<Vec<_>>>()?;
        let result = (self.body)(&arguments, call.number_rows);
        result.map(ColumnarValue::Array).map_err(|why| exec_datafusion_err!("{}: {why}", self.name.to_uppercase()))
    }
}

impl std::fmt::Debug for Function {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(self.name)
    }
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Function {}

impl Hash for Function {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

/// Compiles a pattern argument anew only when it differs from the row before, as it seldom does.
struct Compiled<'a, T> {
    compile: fn(&str) -> Result<T, String>,
    last: Option<(&'a str, T)>,
}

impl<'a, T> Compiled<'a, T> {
    fn new(compile: fn(&str) -> Result<T, String>) -> Self {
        Self { compile, last: None }
    }

    fn get(&mut self, pattern: &'a str) -> Result<&T, String> {
        let entry = match self.last.take().filter(|(last, _)| *last == pattern) {
            Some(entry) => entry,
            None => (pattern, (self.compile)(pattern)?),
        };
        Ok(&self.last.insert(entry).1)
    }
}
