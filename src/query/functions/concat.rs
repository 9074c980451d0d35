//! DataFusion's `CONCAT_WS`, which drops NULLs from its call even if that leaves it nothing to join.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::{
    common::Result,
    logical_expr::{
        ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
        simplify::{ExprSimplifyResult, SimplifyContext},
    },
};

#[derive(Debug, PartialEq, Eq, Hash)]
struct ConcatWs(Arc<ScalarUDF>);

pub fn concat_ws() -> ScalarUDF {
    ConcatWs(datafusion::functions::string::concat_ws()).into()
}

impl ScalarUDFImpl for ConcatWs {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>> {
        self.0.coerce_types(given)
    }

    fn return_type(&self, given: &[DataType]) -> Result<DataType> {
        self.0.return_type(given)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        self.0.invoke_with_args(call)
    }

    fn simplify(&self, arguments: Vec<Expr>, context: &SimplifyContext) -> Result<ExprSimplifyResult> {
        if arguments.iter().skip(1).all(|value| value.as_literal().is_some_and(|value| value.is_null())) {
            return Ok(ExprSimplifyResult::Original(arguments));
        }
        self.0.simplify(arguments, context)
    }
}
