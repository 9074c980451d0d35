//! DataFusion's `TO_TIMESTAMP_SECONDS` and its kin, which leave the zone off what they make of a column of text.

use std::sync::Arc;

use arrow::{array::make_array, datatypes::DataType};
use datafusion::{
    common::{Result, config::ConfigOptions},
    functions::datetime::{to_timestamp_micros, to_timestamp_millis, to_timestamp_nanos, to_timestamp_seconds},
    logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature},
};

#[derive(Debug, PartialEq, Eq, Hash)]
struct Zoned(ScalarUDF);

pub fn mended(options: &ConfigOptions) -> [ScalarUDF; 4] {
    let all = [to_timestamp_seconds, to_timestamp_millis, to_timestamp_micros, to_timestamp_nanos];
    all.map(|function| Zoned(Arc::unwrap_or_clone(function(options))).into())
}

impl ScalarUDFImpl for Zoned {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn return_type(&self, given: &[DataType]) -> Result<DataType> {
        self.0.return_type(given)
    }

    fn with_updated_config(&self, options: &ConfigOptions) -> Option<ScalarUDF> {
        self.0.inner().with_updated_config(options).map(|function| Self(function).into())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let promised = call.return_type().clone();
        Ok(match self.0.inner().invoke_with_args(call)? {
            // The values are instants already, and a cast would take them for local times.
            ColumnarValue::Array(values) => {
                ColumnarValue::Array(make_array(values.to_data().into_builder().data_type(promised).build()?))
            }
            scalar => scalar,
        })
    }
}
