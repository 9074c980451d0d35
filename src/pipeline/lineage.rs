//! What a stateless plan does with the columns and rows of its one table.

use std::{collections::BTreeSet, sync::Arc};

use arrow::datatypes::DataType;
use datafusion::{
    common::{
        Column, DFSchema, Result,
        tree_node::{Transformed, TreeNode},
    },
    logical_expr::{Expr, ExprSchemable, LogicalPlan, Projection, Union, Volatility},
};

/// The hidden column that numbers the input's rows.
pub const ROW_NUMBER: &str = "\u{0}row";

/// What a value depends on. The names of input columns are in lower case.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    /// The input column whose value it simply is.
    pub carries: Option<String>,
    pub reads: BTreeSet<String>,
    /// The same row may give another value next time.
    pub is_volatile: bool,
}

impl Trace {
    pub fn of_column(name: &str) -> Self {
        Self { carries: Some(name.to_lowercase()), reads: [name.to_lowercase()].into(), is_volatile: false }
    }

    fn absorb(&mut self, other: &Self) {
        self.reads.extend(other.reads.iter().cloned());
        self.is_volatile |= other.is_volatile;
    }
}

#[derive(Clone, Debug, Default)]
pub struct Lineage {
    pub columns: Vec<Trace>,
    /// What decides which rows come out, unless each row gives exactly one.
    pub choice: Option<Trace>,
    /// Whether a row can give several.
    pub multiplies: bool,
}

impl Lineage {
    pub fn of(plan: &LogicalPlan) -> Self {
        let mut inputs = plan.inputs().into_iter().map(Self::of);
        let Some(mut lineage) = inputs.next() else {
            let columns = plan.schema().fields().iter().map(|field| Trace::of_column(field.name())).collect();
            return Self { columns, ..Self::default() };
        };
        match plan {
            LogicalPlan::Projection(Projection { expr, input, .. }) => {
                lineage.columns = expr.iter().map(|value| lineage.trace(value, input.schema())).collect();
            }
            LogicalPlan::Filter(filter) => {
                let condition = lineage.trace(&filter.predicate, filter.input.schema());
                lineage.choice.get_or_insert_default().absorb(&condition);
            }
            LogicalPlan::Unnest(unnest) => {
                let lists = unnest.list_type_columns.iter().map(|(index, _)| index);
                for index in lists.chain(&unnest.struct_type_columns) {
                    lineage.columns[*index].carries = None;
                    lineage.choice.get_or_insert_default().absorb(&lineage.columns[*index]);
                }
                lineage.columns =
                    unnest.dependency_indices.iter().map(|index| lineage.columns[*index].clone()).collect();
                lineage.multiplies = true;
            }
            _ => inputs.for_each(|branch| lineage.unite(&branch)),
        }
        lineage
    }

    fn unite(&mut self, branch: &Self) {
        for (column, other) in self.columns.iter_mut().zip(&branch.columns) {
            column.absorb(other);
            column.carries.take_if(|name| Some(&*name) != other.carries.as_ref());
        }
        self.choice.get_or_insert_default().absorb(&branch.choice.clone().unwrap_or_default());
        self.multiplies = true;
    }

    fn trace(&self, value: &Expr, input: &DFSchema) -> Trace {
        let of = |column: &Column| input.maybe_index_of_column(column).map(|index| &self.columns[index]);
        let is_instant = |value: &Expr| matches!(value.get_type(input), Ok(DataType::Timestamp(_, Some(_))));
        match value {
            Expr::Column(column) => of(column).cloned().unwrap_or_default(),
            Expr::Alias(alias) => self.trace(&alias.expr, input),
            // An instant that is only shown in another zone.
            Expr::Cast(cast) if is_instant(value) && is_instant(&cast.expr) => self.trace(&cast.expr, input),
            _ => {
                let is_volatile = |part: &Expr| {
                    Ok(
                        matches!(part, Expr::ScalarFunction(call) if call.func.signature().volatility != Volatility::Immutable),
                    )
                };
                let mut trace = Trace { is_volatile: value.exists(is_volatile).unwrap_or(true), ..Trace::default() };
                value.column_refs().into_iter().filter_map(of).for_each(|read| trace.absorb(read));
                trace
            }
        }
    }
}

/// `plan` with one more of its table's columns, as its last.
pub fn carrying(plan: LogicalPlan, name: &str) -> Result<LogicalPlan> {
    let is_carried = |column: &Column| column.name == name;
    let carry = |node| {
        Ok(Transformed::yes(match node {
            LogicalPlan::Projection(Projection { mut expr, input, schema, .. }) => {
                if !schema.columns().iter().any(is_carried) {
                    expr.extend(input.schema().columns().into_iter().find(is_carried).map(Expr::Column));
                }
                LogicalPlan::Projection(Projection::try_new(expr, input)?)
            }
            LogicalPlan::Union(union) => {
                LogicalPlan::Union(Union::try_new_with_loose_types(union.inputs.iter().map(Arc::clone).collect())?)
            }
            other => other.recompute_schema()?,
        }))
    };
    Ok(plan.transform_up(carry)?.data)
}
