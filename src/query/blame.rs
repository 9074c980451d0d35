//! Has a plan's errors name the expression that failed. That slows it, so it is for a second try.

use arrow::array::{ArrayRef, RecordBatch};
use datafusion::{
    common::{
        Column, DFSchema, Result, ScalarValue,
        tree_node::{Transformed, TreeNode, TreeNodeRecursion},
    },
    error::DataFusionError,
    execution::SessionState,
    logical_expr::{Expr, ExprSchemable, LogicalPlan, Volatility, expr_rewriter::NamePreserver, utils::merge_schema},
};
use freshet_api::{error::excerpt, types};

use super::{column, explain, inline};

pub fn name_failures(plan: LogicalPlan, session: &SessionState) -> Result<LogicalPlan> {
    let wrapped = plan.transform_up(|node| {
        if node.inputs().is_empty() {
            return Ok(Transformed::no(node));
        }
        let (schema, names) = (merge_schema(&node.inputs()), NamePreserver::new(&node));
        node.map_expressions(|value| {
            let name = names.save(&value);
            Ok(value.transform_down(|part| wrap(part, &schema, session))?.update_data(|value| name.restore(value)))
        })
    });
    Ok(wrapped?.data)
}

fn wrap(value: Expr, schema: &DFSchema, session: &SessionState) -> Result<Transformed<Expr>> {
    let can_fail = match &value {
        Expr::BinaryExpr(both) => both.op.is_numerical_operators(),
        other => matches!(other, Expr::Cast(_) | Expr::ScalarFunction(_) | Expr::Negative(_) | Expr::Like(_)),
    };
    if !can_fail || !value.any_column_refs() {
        return Ok(Transformed::no(value));
    }
    let read: Vec<Column> = value.column_refs().into_iter().cloned().collect();
    let field =
        |column| schema.qualified_field_from_column(column).map(|(table, field)| (table.cloned(), field.clone()));
    let own = DFSchema::new_with_metadata(read.iter().map(field).collect::<Result<_>>()?, Default::default())?;
    let arguments = read.into_iter().map(Expr::Column).zip(own.fields().iter().map(|field| field.data_type().clone()));
    let (text, returns) = (as_written(value.clone())?, value.get_type(schema)?);
    let (physical, columns) =
        (session.create_physical_expr(value, &own)?, types::schema(&types::relaxed(own.fields())));
    let body = move |values: &[ArrayRef]| {
        let rows = RecordBatch::try_new(columns.clone(), values.to_vec())?;
        let blame = |cause| DataFusionError::External(explain(cause).context(format_args!("`{text}` fails")).into());
        physical.evaluate(&rows).map_err(blame)?.into_array(rows.num_rows())
    };
    let call = inline::call("named", arguments.collect(), returns, Volatility::Immutable, body);
    Ok(Transformed::new(call, true, TreeNodeRecursion::Jump))
}

/// Without the numbers that tell columns apart, and with Flink's types.
fn as_written(value: Expr) -> Result<String> {
    let shown = value.transform_up(|part| {
        let text = match &part {
            Expr::Column(own) => own.name.split('#').next().unwrap_or_default().to_owned(),
            Expr::Literal(ScalarValue::Utf8(Some(text)), _) => format!("'{}'", excerpt(text)),
            Expr::Literal(value, _) => value.to_string(),
            Expr::Cast(cast) => format!("CAST({} AS {})", cast.expr, types::name(cast.field.data_type())),
            _ => return Ok(Transformed::no(part)),
        };
        Ok(Transformed::yes(column(&text)))
    });
    Ok(shown?.data.to_string())
}
