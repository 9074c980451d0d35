//! Our functions by their names. A plan names a function, and adds a few bytes where DataFusion has another of that
//! name, or the session's time zone matters.

use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef};
use datafusion::{
    common::{Result, config::ConfigOptions, not_impl_datafusion_err},
    functions::all_default_functions,
    functions_window::all_default_window_functions,
    logical_expr::{
        AggregateUDF, ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
        WindowUDF,
    },
};
use freshet_api::types::Zone;

use super::windows::Forward;
use crate::{
    incremental::float_sum,
    query::{extremes, functions, window_function},
};

const OURS: u8 = b'f';
const BUILT_IN: u8 = b'd';

/// A function that remembers how it was described, since the scheduler has to describe it again.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Received {
    function: ScalarUDF,
    description: Vec<u8>,
}

impl ScalarUDFImpl for Received {
    fn name(&self) -> &str {
        self.function.name()
    }

    fn signature(&self) -> &Signature {
        self.function.signature()
    }

    fn return_type(&self, given: &[DataType]) -> Result<DataType> {
        self.function.return_type(given)
    }

    fn return_field_from_args(&self, call: ReturnFieldArgs) -> Result<FieldRef> {
        self.function.return_field_from_args(call)
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>> {
        self.function.coerce_types(given)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        self.function.invoke_with_args(call)
    }
}

fn unknown(name: &str) -> datafusion::error::DataFusionError {
    not_impl_datafusion_err!("the function `{name}`")
}

pub fn describe_scalar(function: &ScalarUDF, zone: &str) -> Vec<u8> {
    let in_zone = |family: u8| [&[family], zone.as_bytes()].concat();
    match function.inner().downcast_ref::<Received>() {
        Some(received) => received.description.clone(),
        None if functions::is_ours(function) => in_zone(OURS),
        None if function.inner().with_updated_config(&ConfigOptions::new()).is_some() => in_zone(BUILT_IN),
        None => Vec::new(),
    }
}

pub fn scalar(name: &str, description: &[u8]) -> Result<Arc<ScalarUDF>> {
    let Some((family, zone)) = description.split_first() else {
        let function = window_function(name).unwrap_or_else(float_sum::rounding);
        return if function.name() == name { Ok(Arc::new(function)) } else { Err(unknown(name)) };
    };
    let zone = Zone::parse(&String::from_utf8_lossy(zone)).map_err(|_| unknown(name))?;
    let function = if *family == OURS {
        functions::all(&zone, false).into_iter().find(|function| function.name() == name)
    } else {
        let mut options = ConfigOptions::new();
        options.execution.time_zone = Some(zone.name.to_string());
        let mut all = functions::mended(&options).map(Arc::new).into_iter().chain(all_default_functions());
        let function = all.find(|function| function.name() == name);
        function.and_then(|function| function.inner().with_updated_config(&options))
    };
    Ok(Arc::new(Received { function: function.ok_or_else(|| unknown(name))?, description: description.into() }.into()))
}

pub fn describe_aggregate(function: &AggregateUDF) -> Vec<u8> {
    if [extremes::min(), extremes::max()].contains(function) { vec![OURS] } else { Vec::new() }
}

pub fn aggregate(name: &str) -> Result<Arc<AggregateUDF>> {
    let mut all = [extremes::min(), extremes::max()].into_iter().chain(float_sum::aggregates());
    all.find(|function| function.name() == name).map(Arc::new).ok_or_else(|| unknown(name))
}

pub fn describe_window(function: &WindowUDF) -> Vec<u8> {
    function.inner().downcast_ref::<Forward>().map(|own| u8::from(own.ignores_nulls)).into_iter().collect()
}

pub fn window(name: &str, description: &[u8]) -> Result<Arc<WindowUDF>> {
    let function = all_default_window_functions().into_iter().find(|function| function.name() == name);
    Ok(Arc::new(Forward { function: function.ok_or_else(|| unknown(name))?, ignores_nulls: description == [1] }.into()))
}
