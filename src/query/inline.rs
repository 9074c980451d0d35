//! What the engine puts into plans for its own use, and no query can name.

use std::sync::Arc;

use arrow::{
    array::ArrayRef,
    datatypes::{DataType, Fields, SchemaRef},
};
use async_trait::async_trait;
use datafusion::{
    catalog::{Session, TableProvider},
    common::{Result, ScalarValue, internal_err},
    logical_expr::{ColumnarValue, Expr, ScalarUDF, TableProviderFilterPushDown, TableType, Volatility, create_udf},
    physical_plan::ExecutionPlan,
};
use freshet_api::types;

/// A call of `body` on `arguments`, each with its type.
pub fn call(
    name: &str,
    arguments: Vec<(Expr, DataType)>,
    returns: DataType,
    volatility: Volatility,
    body: impl Fn(&[ArrayRef]) -> Result<ArrayRef> + Send + Sync + 'static,
) -> Expr {
    let (arguments, takes) = arguments.into_iter().unzip();
    function(name, takes, returns, volatility, body).call(arguments)
}

pub fn function(
    name: &str,
    takes: Vec<DataType>,
    returns: DataType,
    volatility: Volatility,
    body: impl Fn(&[ArrayRef]) -> Result<ArrayRef> + Send + Sync + 'static,
) -> ScalarUDF {
    let body = move |values: &[ColumnarValue]| {
        let result = body(&ColumnarValue::values_to_arrays(values)?)?;
        Ok(match values.iter().all(|value| matches!(value, ColumnarValue::Scalar(_))) {
            true => ColumnarValue::Scalar(ScalarValue::try_from_array(&result, 0)?),
            false => ColumnarValue::Array(result),
        })
    };
    create_udf(name, takes, returns, volatility, Arc::new(body))
}

/// A table to plan over, whose rows come another way.
#[derive(Debug)]
pub struct Placeholder(pub Fields);

#[async_trait]
impl TableProvider for Placeholder {
    fn schema(&self) -> SchemaRef {
        types::schema(&self.0)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        _: &dyn Session,
        _: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        internal_err!("a placeholder was scanned")
    }
}
