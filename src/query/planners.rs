//! Small hooks into DataFusion's planning.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::{
    common::{
        Column, DFSchema, Result, ScalarValue, TableReference,
        config::ConfigOptions,
        tree_node::{Transformed, TreeNode},
    },
    functions::core::expr_fn::get_field,
    logical_expr::{
        BinaryExpr, Cast, Expr, ExprSchemable, GetFieldAccess, LogicalPlan, Operator, TryCast, cast,
        expr_rewriter::NamePreserver,
        planner::{ExprPlanner, PlannerResult, RawBinaryExpr, RawFieldAccessExpr, TypePlanner},
        utils::merge_schema,
    },
    optimizer::AnalyzerRule,
    sql::sqlparser::ast,
};
use freshet_api::types::{self, Zone};

use super::functions;
use crate::sql::from_placeholder;

/// Finds `geo.CITY` in a row whose field is `city`.
#[derive(Debug)]
pub struct FieldsIgnoringCase;

fn field_named<'a>(data_type: &'a DataType, name: &str) -> Option<&'a FieldRef> {
    let DataType::Struct(fields) = data_type else { return None };
    types::find(fields, name).map(|(_, field)| field)
}

impl ExprPlanner for FieldsIgnoringCase {
    fn plan_field_access(
        &self,
        mut raw: RawFieldAccessExpr,
        schema: &DFSchema,
    ) -> Result<PlannerResult<RawFieldAccessExpr>> {
        if let GetFieldAccess::NamedStructField { name: ScalarValue::Utf8(Some(name)) } = &mut raw.field_access
            && let Ok(data_type) = raw.expr.get_type(schema)
            && let Some(field) = field_named(&data_type, name)
        {
            name.clone_from(field.name());
        }
        Ok(PlannerResult::Original(raw))
    }

    fn plan_compound_identifier(
        &self,
        column: &Field,
        qualifier: Option<&TableReference>,
        names: &[String],
    ) -> Result<PlannerResult<Vec<Expr>>> {
        let mut value = Expr::Column(Column::new(qualifier.cloned(), column.name()));
        let mut data_type = Some(column.data_type());
        for name in names {
            let field = data_type.and_then(|data_type| field_named(data_type, name));
            value = get_field(value, field.map_or(name, |field| field.name()).as_str());
            data_type = field.map(|field| field.data_type());
        }
        Ok(PlannerResult::Planned(value))
    }
}

/// `n * INTERVAL '1' MINUTE`, either way round.
#[derive(Debug)]
pub struct MultiplesOfIntervals;

impl ExprPlanner for MultiplesOfIntervals {
    fn plan_binary_op(&self, raw: RawBinaryExpr, schema: &DFSchema) -> Result<PlannerResult<RawBinaryExpr>> {
        let is_interval = |side: &Expr| matches!(side.get_type(schema), Ok(DataType::Interval(_)));
        let arguments = match raw.op {
            ast::BinaryOperator::Multiply if is_interval(&raw.left) => vec![raw.left, raw.right],
            ast::BinaryOperator::Multiply if is_interval(&raw.right) => vec![raw.right, raw.left],
            _ => return Ok(PlannerResult::Original(raw)),
        };
        Ok(PlannerResult::Planned(functions::multiply_interval().call(arguments)))
    }
}

/// Flink's types in casts, and microseconds for every timestamp, as tables have them.
#[derive(Debug)]
pub struct Types(pub Zone);

impl TypePlanner for Types {
    fn plan_type_field(&self, sql_type: &ast::DataType) -> Result<Option<FieldRef>> {
        let data_type = match sql_type {
            ast::DataType::Custom(name, _) => name.0.first().and_then(|part| from_placeholder(&part.as_ident()?.value)),
            ast::DataType::Timestamp(_, ast::TimezoneInfo::None | ast::TimezoneInfo::WithoutTimeZone) => {
                Some(types::TIMESTAMP)
            }
            ast::DataType::Timestamp(..) => Some(types::timestamp_ltz()),
            _ => None,
        };
        Ok(data_type.map(|data_type| types::nullable("", in_zone(&data_type, &self.0))))
    }
}

/// The type with its instants, at any depth, shown in `zone`.
pub fn in_zone(data_type: &DataType, zone: &Zone) -> DataType {
    let part = |field: &FieldRef| types::widen::retyped(field, in_zone(field.data_type(), zone));
    match data_type {
        DataType::Timestamp(unit, Some(_)) => DataType::Timestamp(*unit, Some(Arc::clone(&zone.name))),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(part).collect()),
        DataType::List(element) => DataType::List(part(element)),
        DataType::Map(entry, is_sorted) => DataType::Map(part(entry), *is_sorted),
        other => other.clone(),
    }
}

/// Converts between instants and local times in the session's zone, in the casts that users write and in those that
/// coercion adds. Arrow's own casts give the time in UTC one way, and fail on the hour that autumn repeats the other.
#[derive(Debug)]
pub struct CastsInZone(pub Zone);

impl CastsInZone {
    fn rewrite(&self, expr: Expr, schema: &DFSchema) -> Transformed<Expr> {
        use DataType::{Date32, Timestamp, Utf8};
        let local =
            |value: &Expr| functions::local_time(&self.0).call(vec![cast(value.clone(), types::timestamp_ltz())]);
        let instant = |value: &Expr, from: DataType| functions::instant(&self.0).call(vec![cast(value.clone(), from)]);
        let rewritten = match &expr {
            Expr::Cast(Cast { expr: value, field }) | Expr::TryCast(TryCast { expr: value, field }) => {
                match (value.get_type(schema), field.data_type(), matches!(expr, Expr::Cast(_))) {
                    (Ok(Timestamp(_, Some(_))), to @ Timestamp(_, None), _) => Some(cast(local(value), to.clone())),
                    (Ok(Timestamp(_, None) | Date32), to @ Timestamp(_, Some(_)), true) => {
                        Some(cast(instant(value, types::TIMESTAMP), to.clone()))
                    }
                    (Ok(Utf8), to @ Timestamp(_, Some(_)), true) => Some(cast(instant(value, Utf8), to.clone())),
                    _ => None,
                }
            }
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::Minus, right }) => {
                match (left.get_type(schema), right.get_type(schema)) {
                    (Ok(Timestamp(_, Some(_))), Ok(to @ Timestamp(_, None))) => {
                        Some(cast(local(left), to) - Expr::clone(right))
                    }
                    (Ok(to @ Timestamp(_, None)), Ok(Timestamp(_, Some(_)))) => {
                        Some(Expr::clone(left) - cast(local(right), to))
                    }
                    _ => None,
                }
            }
            _ => None,
        };
        rewritten.map_or(Transformed::no(expr), Transformed::yes)
    }
}

impl AnalyzerRule for CastsInZone {
    fn name(&self) -> &str {
        "casts_in_zone"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        // In UTC Arrow's casts are right, and a filter that has only those can skip files.
        if &*self.0.name == "UTC" {
            return Ok(plan);
        }
        let rewritten = plan.transform_up_with_subqueries(|node| {
            let (schema, names) = (merge_schema(&node.inputs()), NamePreserver::new(&node));
            node.map_expressions(|expr| {
                let name = names.save(&expr);
                Ok(expr.transform_up(|part| Ok(self.rewrite(part, &schema)))?.update_data(|expr| name.restore(expr)))
            })
        });
        Ok(rewritten?.data)
    }
}
