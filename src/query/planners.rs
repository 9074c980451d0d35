//! Small hooks into DataFusion's planning.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, TimeUnit};
use datafusion::{
    common::{Column, DFSchema, Result, ScalarValue, TableReference, config::ConfigOptions, tree_node::Transformed},
    functions::core::expr_fn::get_field,
    logical_expr::{
        Expr, ExprSchemable, GetFieldAccess, cast,
        expr_rewriter::FunctionRewrite,
        planner::{ExprPlanner, PlannerResult, RawFieldAccessExpr, TypePlanner},
    },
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
        let in_zone = |data_type| match data_type {
            DataType::Timestamp(unit, Some(_)) => DataType::Timestamp(unit, Some(Arc::clone(&self.0.name))),
            other => other,
        };
        Ok(data_type.map(|data_type| types::nullable("", in_zone(data_type))))
    }
}

/// `CAST(instant AS TIMESTAMP)` is the time in the session's zone. Arrow's cast would give the time in UTC.
#[derive(Debug)]
pub struct InstantToLocalTime(pub Zone);

impl FunctionRewrite for InstantToLocalTime {
    fn name(&self) -> &str {
        "instant_to_local_time"
    }

    fn rewrite(&self, expr: Expr, schema: &DFSchema, _: &ConfigOptions) -> Result<Transformed<Expr>> {
        let (value, to) = match &expr {
            Expr::Cast(cast) => (&cast.expr, cast.field.data_type()),
            Expr::TryCast(cast) => (&cast.expr, cast.field.data_type()),
            _ => return Ok(Transformed::no(expr)),
        };
        Ok(match (value.get_type(schema), to) {
            (Ok(DataType::Timestamp(_, Some(_))), DataType::Timestamp(TimeUnit::Microsecond, None)) => {
                Transformed::yes(cast(functions::local_time(&self.0).call(vec![Expr::clone(value)]), to.clone()))
            }
            _ => Transformed::no(expr),
        })
    }
}
