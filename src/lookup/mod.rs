//! `JOIN .. FOR SYSTEM_TIME AS OF` in a pipeline. The join becomes a function of each row, which asks a [`Cache`].

mod cache;
mod probe;

use std::sync::Arc;

use arrow::{
    array::ArrayRef,
    datatypes::{DataType, Fields},
};
use datafusion::{
    common::{Column, DFSchema, NullHandling, ScalarValue, UnnestOptions, plan_err, tree_node::Transformed},
    error::DataFusionError,
    execution::memory_pool::MemoryPool,
    functions::core::expr_fn::get_field,
    logical_expr::{
        BinaryExpr, Expr, ExprSchemable, Join, JoinType, LogicalPlan, LogicalPlanBuilder, Operator, Volatility, cast,
        lit,
        type_coercion::binary::comparison_coercion,
        utils::{conjunction, split_conjunction_owned},
    },
};
use freshet_api::{Result, types};
use freshet_table::Table;

pub use self::cache::Cache;
use self::probe::Probe;
use crate::{
    catalog::TableRef,
    query::{Planner, column, each_expression, explain, inline},
};

const FOUND: &str = "\u{0}found";

/// A table that a query looks up.
#[derive(Clone)]
pub struct Dimension {
    pub name: TableRef,
    /// `None` for one that `check` has only planned.
    pub table: Option<Table>,
    /// Those that the query sees.
    pub columns: Fields,
    pub key: Vec<String>,
    /// The keys under which its pipelines keep their progress in it.
    pub feeders: Vec<String>,
    pub memory: Arc<dyn MemoryPool>,
}

/// The lookups of one plan.
#[derive(Default)]
pub struct Lookups {
    /// Each with the name of its scan.
    dimensions: Vec<(String, Dimension)>,
    pub caches: Vec<Arc<Cache>>,
    /// Whether a result must stay with all the columns of its row, by which a change takes it back.
    keeps_whole_rows: bool,
}

/// A join's condition, taken apart.
#[derive(Default)]
struct Condition {
    /// A value of the row and one of the table, and the type in which they are compared.
    keys: Vec<(Expr, Expr, DataType)>,
    rest: Vec<Expr>,
}

impl Condition {
    fn of(join: &Join) -> datafusion::common::Result<Self> {
        let (left, right) = (join.left.schema(), join.right.schema());
        let is_of = |value: &Expr, side: &DFSchema| value.column_refs().iter().all(|column| side.has_column(column));
        let equalities = join.on.iter().map(|(own, other)| own.clone().eq(other.clone()));
        let mut condition = Self::default();
        for part in equalities.chain(join.filter.iter().cloned().flat_map(split_conjunction_owned)) {
            let sides = match &part {
                Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) => vec![(left, right), (right, left)],
                _ => Vec::new(),
            };
            let pair = sides
                .into_iter()
                .find(|(own, other)| is_of(own, left) && other.any_column_refs() && is_of(other, right));
            let common = match pair {
                Some((own, other)) => comparison_coercion(&own.get_type(left)?, &other.get_type(right)?),
                None => None,
            };
            match pair.zip(common) {
                Some(((own, other), common)) => condition.keys.push((Expr::clone(own), Expr::clone(other), common)),
                None => condition.rest.push(part),
            }
        }
        Ok(condition)
    }
}

impl Lookups {
    pub fn new(keeps_whole_rows: bool) -> Self {
        Self { keeps_whole_rows, ..Self::default() }
    }

    /// The plan that stands for a table in the query.
    pub async fn view(&mut self, planner: &mut Planner, dimension: &Dimension) -> Result<LogicalPlan> {
        let mut dimension = dimension.clone();
        if let Some(table) = &mut dimension.table {
            table.catch_up().await?;
            dimension.columns = types::present(&dimension.columns, table.columns());
        }
        let label = format!("{} #lookup{}", dimension.name, self.dimensions.len());
        let view = planner.scan(&label, Arc::new(inline::Placeholder(dimension.columns.clone())));
        self.dimensions.push((label, dimension));
        view
    }

    /// The table that `plan` gives as it is.
    fn dimension(&self, plan: &LogicalPlan) -> Option<&Dimension> {
        match plan {
            LogicalPlan::SubqueryAlias(alias) => self.dimension(&alias.input),
            LogicalPlan::Projection(projection) => self.dimension(&projection.input),
            LogicalPlan::TableScan(scan) => {
                self.dimensions.iter().find(|(label, _)| label == scan.table_name.table()).map(|(_, own)| own)
            }
            _ => None,
        }
    }

    /// Replaces each join with one of the views.
    pub fn rewrite(&mut self, plan: LogicalPlan, planner: &Planner) -> Result<LogicalPlan> {
        if self.dimensions.is_empty() {
            return Ok(plan);
        }
        let mut read = plan.schema().columns();
        each_expression(&plan, |part| {
            if let Expr::Column(column) | Expr::OuterReferenceColumn(_, column) = part {
                read.push(column.clone());
            }
        })?;
        let rewritten = plan.transform_up_with_subqueries(|node| match &node {
            LogicalPlan::Join(join) if let Some(dimension) = self.dimension(&join.right).cloned() => {
                self.plan_join(join, dimension, &read, planner).map(Transformed::yes)
            }
            _ => Ok(Transformed::no(node)),
        });
        Ok(rewritten.map_err(explain)?.data)
    }

    fn plan_join(
        &mut self,
        join: &Join,
        dimension: Dimension,
        read: &[Column],
        planner: &Planner,
    ) -> datafusion::common::Result<LogicalPlan> {
        let (Condition { keys, rest }, name) = (Condition::of(join)?, dimension.name.clone());
        if !matches!(join.join_type, JoinType::Inner | JoinType::Left) {
            return plan_err!("a lookup of `{name}` takes JOIN or LEFT JOIN");
        } else if keys.is_empty() {
            return plan_err!("a lookup of `{name}` needs an equality with one of its columns in ON");
        }
        let (left, right) = (join.left.schema(), join.right.schema());
        let is_read = |position: &usize| read.contains(&Column::from(right.qualified_field(*position)));
        let positions: Vec<_> = (0..right.fields().len()).filter(is_read).collect();
        let cached = part_of(right, positions.iter().copied())?;
        let names_key = |key: &String| {
            keys.iter().any(|(_, other, common)| {
                other.try_as_col().is_some_and(|column| types::same_name(&column.name, key))
                    && other
                        .get_type(right)
                        .is_ok_and(|own| own == *common || (own.is_integer() && common.is_integer()))
            })
        };
        let is_single = !dimension.key.is_empty() && dimension.key.iter().all(names_key);
        let rest = conjunction(rest);
        let is_passed = |position: &usize| {
            let own = Column::from(left.qualified_field(*position));
            self.keeps_whole_rows || rest.iter().any(|rest| rest.column_refs().contains(&own))
        };
        let passed = part_of(left, (0..left.fields().len()).filter(is_passed))?;
        let both = passed.join(&cached)?;
        let physical = |value, schema| planner.context.create_physical_expr(value, schema);
        let key_values = keys.iter().map(|(_, other, common)| physical(cast(other.clone(), common.clone()), &cached));
        let stored = positions.iter().map(|position| Arc::clone(&dimension.columns[*position])).collect();
        let key_types = keys.iter().map(|(.., common)| common.clone());
        let cache = Cache::new(
            dimension,
            stored,
            cached.fields().clone(),
            key_values
                .zip(key_types)
                .map(|(value, common)| Ok((value?, common)))
                .collect::<datafusion::common::Result<_>>()?,
        )?;
        let probe = Probe {
            cache: Arc::new(cache),
            key_count: keys.len(),
            rest: rest.map(|rest| physical(rest, &both)).transpose()?,
            both: both.fields().clone(),
            is_single,
        };
        self.caches.push(Arc::clone(&probe.cache));
        let found = DataType::Struct(cached.fields().clone());
        let arguments = keys.into_iter().map(|(own, _, common)| (cast(own, common.clone()), common));
        let further = passed.iter().map(|own| (Expr::Column(own.into()), own.1.data_type().clone()));
        let returns = if is_single { found } else { DataType::List(types::nullable("item", found)) };
        let body =
            move |values: &[ArrayRef]| probe.run(values).map_err(|error| DataFusionError::External(error.into()));
        let call = inline::call(
            &format!("look_up[{name}]"),
            arguments.chain(further).collect(),
            returns,
            Volatility::Volatile,
            body,
        );

        let kept: Vec<_> = left.columns().into_iter().map(Expr::Column).collect();
        let mut plan = LogicalPlanBuilder::from(Arc::clone(&join.left))
            .project(kept.iter().cloned().chain([call.alias(FOUND)]))?;
        let is_inner = join.join_type == JoinType::Inner;
        if !is_single {
            let unmatched = if is_inner { NullHandling::Drop } else { NullHandling::PreserveAndExpandEmpty };
            let options = UnnestOptions::new().with_null_handling(unmatched);
            plan = plan.unnest_column_with_options(Column::new_unqualified(FOUND), options)?;
        } else if is_inner {
            plan = plan.filter(column(FOUND).is_not_null())?;
        }
        let mut values = kept;
        for (position, (table, field)) in right.iter().enumerate() {
            let value = match positions.contains(&position) {
                true => get_field(column(FOUND), field.name().as_str()),
                false => lit(ScalarValue::try_from(field.data_type())?),
            };
            values.push(value.alias_qualified(table.cloned(), field.name()));
        }
        plan.project(values)?.build()
    }

    /// Brings each cache up to its table's last commit.
    pub async fn follow(caches: &[Arc<Cache>]) -> Result<()> {
        for cache in caches {
            cache.follow().await?;
        }
        Ok(())
    }
}

fn part_of(schema: &DFSchema, positions: impl Iterator<Item = usize>) -> datafusion::common::Result<DFSchema> {
    let fields = positions.map(|position| schema.qualified_field(position));
    let fields =
        fields.map(|(table, field)| (table.cloned(), types::nullable(field.name(), field.data_type().clone())));
    DFSchema::new_with_metadata(fields.collect(), Default::default())
}
