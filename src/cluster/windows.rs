//! Window functions in a form that arrives whole. DataFusion's encoding of them drops `IGNORE NULLS`, `FILTER`, and the
//! mark of one that it has reversed to save a sort.

use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef};
use datafusion::{
    common::{Result, tree_node::Transformed},
    logical_expr::{
        Expr, PartitionEvaluator, ReversedUDAF, ReversedUDWF, Signature, WindowFunctionDefinition, WindowUDF,
        WindowUDFImpl,
        expr::NullTreatment,
        function::{ExpressionArgs, PartitionEvaluatorArgs, WindowUDFFieldArgs},
    },
    physical_expr::window::{PlainAggregateWindowExpr, SlidingAggregateWindowExpr},
    physical_plan::{
        ExecutionPlan, PhysicalExpr,
        windows::{BoundedWindowAggExec, WindowAggExec},
    },
};

use super::{failure::external, prepare::refusal};

/// A function that is never reversed, and knows by itself how it treats NULLs.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Forward {
    pub function: Arc<WindowUDF>,
    pub ignores_nulls: bool,
}

impl WindowUDFImpl for Forward {
    fn name(&self) -> &str {
        self.function.name()
    }

    fn signature(&self) -> &Signature {
        self.function.signature()
    }

    fn expressions(&self, arguments: ExpressionArgs) -> Vec<Arc<dyn PhysicalExpr>> {
        self.function.expressions(arguments)
    }

    fn partition_evaluator(&self, call: PartitionEvaluatorArgs) -> Result<Box<dyn PartitionEvaluator>> {
        let call = PartitionEvaluatorArgs::new(call.input_exprs(), call.input_fields(), false, self.ignores_nulls);
        self.function.partition_evaluator_factory(call)
    }

    fn field(&self, call: WindowUDFFieldArgs) -> Result<FieldRef> {
        self.function.field(call)
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>> {
        self.function.coerce_types(given)
    }
}

pub fn make_sendable(expression: Expr) -> Result<Transformed<Expr>> {
    let Expr::WindowFunction(mut call) = expression else { return Ok(Transformed::no(expression)) };
    if call.params.filter.is_some() {
        return Err(external(refusal("a window function with FILTER").hint("put a CASE in its argument instead")));
    }
    let ignores_nulls = call.params.null_treatment == Some(NullTreatment::IgnoreNulls);
    if let WindowFunctionDefinition::WindowUDF(function) = &mut call.fun
        && (ignores_nulls || !matches!(function.reverse_expr(), ReversedUDWF::NotSupported))
    {
        *function = Arc::new(Forward { function: Arc::clone(function), ignores_nulls }.into());
    }
    Ok(Transformed::yes(Expr::WindowFunction(call)))
}

/// Refuses an aggregate such as `ARRAY_AGG` that would run backwards unawares.
pub fn check_direction(plan: &Arc<dyn ExecutionPlan>) -> freshet_api::Result<()> {
    let bounded = plan.downcast_ref::<BoundedWindowAggExec>().map(BoundedWindowAggExec::window_expr);
    let calls = bounded.or(plan.downcast_ref::<WindowAggExec>().map(WindowAggExec::window_expr)).unwrap_or_default();
    for call in calls.iter().map(|call| call.as_any()) {
        let plain = call.downcast_ref::<PlainAggregateWindowExpr>().map(|call| call.get_aggregate_expr());
        let own = plain.or(call.downcast_ref::<SlidingAggregateWindowExpr>().map(|call| call.get_aggregate_expr()));
        if let Some(own) =
            own.filter(|own| own.is_reversed() && !matches!(own.fun().reverse_udf(), ReversedUDAF::Identical))
        {
            return Err(refusal(format_args!("`{}` over the reverse of another window's order", own.fun().name())));
        }
    }
    Ok(())
}
