//! Builds DataFusion plans that are to run as they are, without its logical optimizer.

use std::sync::Arc;

use arrow::{
    array::RecordBatch,
    datatypes::{DataType, Fields},
};
use datafusion::{
    catalog::TableProvider,
    common::{Column, DFSchema, TableReference},
    datasource::{MemTable, provider_as_source},
    logical_expr::{
        self, Aggregate, EmptyRelation, Expr, Filter, JoinConstraint, JoinType, LogicalPlan, LogicalPlanBuilder,
        Projection, Sort, Union, Unnest, Window, lit,
    },
};
use freshet_api::{Error, Result, types};

use super::{Join, Step};
pub use crate::query::column;
use crate::query::explain;

/// The last column of a change.
pub const WEIGHT: &str = "#weight";

pub fn each(columns: &Fields) -> impl Iterator<Item = Expr> {
    columns.iter().map(|field| column(field.name()))
}

pub fn named(names: &[String]) -> impl Iterator<Item = Expr> {
    names.iter().map(|name| column(name))
}

pub fn columns_of(plan: &LogicalPlan) -> Fields {
    plan.schema().fields().iter().map(|field| types::nullable(field.name(), field.data_type().clone())).collect()
}

pub fn with_weight(columns: &Fields) -> Fields {
    columns.iter().cloned().chain([types::nullable(WEIGHT, DataType::Int64)]).collect()
}

/// The weight column, if `plan` is a change.
pub fn weight_of(plan: &LogicalPlan) -> Option<Expr> {
    plan.schema().has_column_with_unqualified_name(WEIGHT).then(|| column(WEIGHT))
}

pub fn nothing(columns: &Fields) -> Result<LogicalPlan> {
    let schema = Arc::new(DFSchema::try_from(types::schema(columns)).map_err(explain)?);
    Ok(LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: false, schema }))
}

pub fn scan(table: Arc<dyn TableProvider>, projection: Option<Vec<usize>>, filters: Vec<Expr>) -> Result<LogicalPlan> {
    LogicalPlanBuilder::scan_with_filters(TableReference::bare("rows"), provider_as_source(table), projection, filters)
        .and_then(LogicalPlanBuilder::build)
        .map_err(explain)
}

pub fn of_rows(rows: &RecordBatch) -> Result<LogicalPlan> {
    scan(Arc::new(MemTable::try_new(rows.schema(), vec![vec![rows.clone()]]).map_err(explain)?), None, Vec::new())
}

pub fn project(plan: LogicalPlan, values: impl IntoIterator<Item = Expr>) -> Result<LogicalPlan> {
    Projection::try_new(values.into_iter().collect(), Arc::new(plan)).map(LogicalPlan::Projection).map_err(explain)
}

/// `plan` with its columns under the names and types of `columns`, by position.
pub fn recast(plan: LogicalPlan, columns: &Fields) -> Result<LogicalPlan> {
    let values: Vec<_> = (plan.schema().iter().zip(columns))
        .map(|((table, from), to)| {
            let value = Expr::Column(Column::new(table.cloned(), from.name()));
            let is_alike = from.data_type() == to.data_type();
            if is_alike { value } else { logical_expr::cast(value, to.data_type().clone()) }.alias(to.name())
        })
        .collect();
    project(plan, values)
}

pub fn weigh(plan: LogicalPlan, weight: i64) -> Result<LogicalPlan> {
    let columns = plan.schema().columns().into_iter().map(Expr::Column);
    project(plan, columns.chain([lit(weight).alias(WEIGHT)]))
}

pub fn filter(plan: LogicalPlan, condition: Expr) -> Result<LogicalPlan> {
    Filter::try_new(condition, Arc::new(plan)).map(LogicalPlan::Filter).map_err(explain)
}

pub fn limit(plan: LogicalPlan, rows: usize) -> Result<LogicalPlan> {
    LogicalPlanBuilder::from(plan).limit(0, Some(rows)).and_then(LogicalPlanBuilder::build).map_err(explain)
}

pub fn aggregate(plan: LogicalPlan, keys: Vec<Expr>, values: Vec<Expr>) -> Result<LogicalPlan> {
    Aggregate::try_new(Arc::new(plan), keys, values).map(LogicalPlan::Aggregate).map_err(explain)
}

pub fn union(mut plans: Vec<LogicalPlan>) -> Result<LogicalPlan> {
    if plans.len() < 2 {
        return plans.pop().ok_or_else(|| Error::internal("a union of nothing"));
    }
    Union::try_new_with_loose_types(plans.into_iter().map(Arc::new).collect()).map(LogicalPlan::Union).map_err(explain)
}

impl Step {
    pub fn apply(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        match self {
            Self::Filter(condition) => filter(plan, condition.clone()),
            Self::Project(values) => {
                let weight = weight_of(&plan);
                project(plan, values.iter().cloned().chain(weight))
            }
            Self::Unnest(names, options) => {
                let columns = names.iter().map(Column::new_unqualified).collect();
                Unnest::try_new(Arc::new(plan), columns, options.clone()).map(LogicalPlan::Unnest).map_err(explain)
            }
            Self::Aggregate(keys, values) => aggregate(plan, keys.clone(), values.clone()),
            Self::Window(values) => {
                Window::try_new(values.clone(), Arc::new(plan)).map(LogicalPlan::Window).map_err(explain)
            }
            Self::Limit(order, skip, count) => {
                let (fetch, input) = (count.map(|count| count.saturating_add(*skip)), Arc::new(plan));
                let sorted =
                    (!order.is_empty()).then(|| Sort { expr: order.clone(), input: Arc::clone(&input), fetch });
                let plan = LogicalPlanBuilder::from(sorted.map_or(input, |sorted| Arc::new(LogicalPlan::Sort(sorted))));
                plan.limit(*skip, *count).and_then(LogicalPlanBuilder::build).map_err(explain)
            }
        }
    }
}

impl Join {
    /// Joins by this join's conditions. One side at most is a change, and its weights are those of the result.
    pub fn apply(&self, kind: JoinType, left: LogicalPlan, right: LogicalPlan, output: &Fields) -> Result<LogicalPlan> {
        let on = self.on.iter().map(|(left, right)| (column(left), column(right))).collect();
        let (left, right, filter) = (Arc::new(left), Arc::new(right), self.filter.clone());
        let joined = logical_expr::Join::try_new(left, right, on, filter, kind, JoinConstraint::On, self.nulls, false);
        let joined = LogicalPlan::Join(joined.map_err(explain)?);
        let mut values: Vec<_> = each(output).chain(weight_of(&joined)).collect();
        if let (JoinType::LeftMark | JoinType::RightMark, Some(mark), Some(name)) =
            (kind, joined.schema().columns().pop(), output.last())
        {
            values[output.len() - 1] = Expr::Column(mark).alias(name.name());
        }
        project(joined, values)
    }
}
