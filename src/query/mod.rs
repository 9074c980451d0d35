//! Queries, planned by DataFusion with Flink's names, types and functions.

mod blame;
mod conform;
pub mod equalities;
mod errors;
pub mod functions;
pub mod inline;
mod membership;
mod multisets;
pub mod parameters;
mod planners;
mod rewrite;
mod spelling;
mod unnest;
mod using;
mod windows;

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use arrow::datatypes::{DataType, Field, Fields};
use datafusion::{
    catalog::TableProvider,
    common::{
        Column, TableReference, plan_err,
        tree_node::{TreeNode, TreeNodeRecursion},
    },
    datasource::{MemTable, ViewTable, provider_as_source},
    execution::{
        FunctionRegistry, SessionStateBuilder, SessionStateDefaults, memory_pool::MemoryPool,
        runtime_env::RuntimeEnvBuilder,
    },
    logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, cast, lit},
    physical_plan::ExecutionPlan,
    prelude::{SessionConfig, SessionContext},
    sql::{parser::Statement, sqlparser::ast},
};
use freshet_api::{
    Error, Result,
    types::{self, Zone},
};

use parking_lot::Mutex;

use self::errors::explain_in;
pub use self::{
    blame::name_failures,
    conform::{as_stored, conform, relabel},
    errors::{explain, explain_borrowed},
    functions::extremes,
    windows::window_function,
};
use crate::sql::{Expression, Query, Spellings, View};

/// For each thread. Planning recurses through an expression, which may be thousands of operators deep.
pub const STACK_SIZE: usize = 256 << 20;

pub enum Purpose {
    /// A query that runs once, within this memory.
    Once(Arc<dyn MemoryPool>),
    /// A plan that runs again for each chunk of a pipeline.
    EachChunk,
    /// A plan that runs again at each checkpoint, within this memory.
    EachCheckpoint(Arc<dyn MemoryPool>),
}

pub struct Planner {
    pub context: SessionContext,
    spellings: Arc<Mutex<Spellings>>,
    zone: Zone,
    /// How many tables have been given a name.
    registered: AtomicUsize,
}

/// A plan, and its columns under the names that users should see.
pub struct Planned {
    pub plan: LogicalPlan,
    pub columns: Fields,
}

impl Planned {
    pub fn new(plan: LogicalPlan, aliases: &[&str]) -> Self {
        let schema = plan.schema();
        let column = |(qualifier, field): (Option<&TableReference>, &Arc<Field>)| {
            let is_shared = schema.fields().iter().filter(|other| other.name() == field.name()).count() > 1;
            let name = match (qualifier, aliases.iter().find(|alias| types::same_name(alias, field.name()))) {
                (Some(table), _) if is_shared => format!("{}.{}", table.table(), field.name()),
                (_, Some(alias)) => (*alias).to_owned(),
                _ => field.name().clone(),
            };
            types::nullable(name, field.data_type().clone())
        };
        Self { columns: schema.iter().map(column).collect(), plan }
    }
}

impl Planner {
    pub fn new(zone: &Zone, purpose: Purpose) -> Result<Self> {
        let mut config = SessionConfig::new();
        let options = config.options_mut();
        options.sql_parser.enable_ident_normalization = false;
        options.sql_parser.map_string_types_to_utf8view = false;
        options.execution.time_zone = Some(zone.name.to_string());
        // It mistakes a column for two when a row's field is taken through an alias.
        options.optimizer.enable_leaf_expression_pushdown = false;
        // Spreading a small scan over the cores would only shuffle its rows.
        options.optimizer.enable_round_robin_repartition = false;
        let (mut runtime, each_chunk) = (RuntimeEnvBuilder::new(), !matches!(purpose, Purpose::Once(_)));
        match purpose {
            Purpose::Once(memory) | Purpose::EachCheckpoint(memory) => runtime = runtime.with_memory_pool(memory),
            Purpose::EachChunk => options.execution.target_partitions = 1,
        }
        let mut expr_planners = SessionStateDefaults::default_expr_planners();
        expr_planners.insert(0, Arc::new(planners::FieldsIgnoringCase));
        expr_planners.push(Arc::new(planners::MultiplesOfIntervals));
        let spellings = Arc::<Mutex<Spellings>>::default();
        let mut state = SessionStateBuilder::new()
            .with_config(config)
            .with_runtime_env(runtime.build_arc().map_err(explain)?)
            .with_default_features()
            .with_expr_planners(expr_planners)
            .with_relation_planners(vec![
                Arc::new(unnest::JoinWithUnnest(Arc::clone(&spellings))),
                Arc::new(windows::Windows(Arc::clone(&spellings))),
            ])
            .with_type_planner(Arc::new(planners::Types(zone.clone())))
            .build();
        state.add_analyzer_rule(Arc::new(planners::CastsInZone(zone.clone())));
        for function in functions::all(zone, each_chunk).into_iter().chain(functions::mended(state.config_options())) {
            state.register_udf(Arc::new(function)).map_err(explain)?;
        }
        for function in [extremes::min(), extremes::max()] {
            state.register_udaf(Arc::new(function)).map_err(explain)?;
        }
        Ok(Self {
            context: SessionContext::new_with_state(state),
            spellings,
            zone: zone.clone(),
            registered: AtomicUsize::new(0),
        })
    }

    /// Lets queries read parameters.
    pub fn with_arguments(self, arguments: parameters::Arguments) -> Self {
        self.context.register_udf(parameters::function(arguments));
        self
    }

    pub fn with_parallelism(self, cores: usize) -> Self {
        self.context.state_ref().write().config_mut().options_mut().execution.target_partitions = cores;
        self
    }

    /// Has joins sort their sides, which is slower, but spills. Returns whether they did not already.
    pub fn join_by_sorting(&self) -> bool {
        let state = self.context.state_ref();
        let mut state = state.write();
        // A sort holds a few batches, and a reserve for merging them.
        *state.config_mut() = state.config().clone().with_batch_size(1024).with_sort_spill_reservation_bytes(4 << 20);
        let options = state.config_mut().options_mut();
        // DataFusion sorts only for joins that it can partition.
        options.execution.target_partitions = options.execution.target_partitions.max(2);
        std::mem::take(&mut options.optimizer.prefer_hash_join)
    }

    /// A table as queries see it: each name in the query's one spelling, and instants in the session's zone.
    pub fn scan(&mut self, name: &str, table: Arc<dyn TableProvider>) -> Result<LogicalPlan> {
        let present = |field: &Arc<Field>| {
            let (value, spelling) = (column(field.name()), self.spellings.lock().settle(field.name()));
            match planners::in_zone(field.data_type(), &self.zone) {
                local if local != *field.data_type() => cast(value, local).alias(spelling),
                _ => value.alias(spelling),
            }
        };
        let columns: Vec<_> = table.schema().fields().iter().map(present).collect();
        table.schema().fields().iter().for_each(|field| self.settle_nested(field.data_type()));
        let scan = LogicalPlanBuilder::scan(TableReference::bare(name), provider_as_source(table), None);
        scan.and_then(|scan| scan.project(columns)?.build()).map_err(explain)
    }

    /// `UNNEST` can make columns of these fields.
    fn settle_nested(&self, data_type: &DataType) {
        match data_type {
            DataType::List(element) => self.settle_nested(element.data_type()),
            DataType::Struct(fields) => fields.iter().for_each(|field| {
                self.spellings.lock().settle(field.name());
                self.settle_nested(field.data_type());
            }),
            _ => {}
        }
    }

    /// `plan` with one more column.
    pub fn compute(&mut self, plan: LogicalPlan, name: &str, expression: &Expression) -> Result<LogicalPlan> {
        let mut parsed = expression.parse(&mut self.spellings.lock())?;
        rewrite::expression(&mut parsed).map_err(|error| error.at(expression.span()))?;
        let parsed = ast::ExprWithAlias { expr: parsed, alias: None };
        let planned = self.context.state().create_logical_expr_from_sql_expr(parsed, plan.schema()).and_then(|value| {
            if value.exists(|part| {
                Ok(matches!(part, Expr::AggregateFunction(_) | Expr::WindowFunction(_) | Expr::Unnest(_)))
            })? {
                return plan_err!("it is computed from one row, so it cannot aggregate or unnest");
            }
            let columns = plan.schema().columns().into_iter().map(Expr::Column);
            let columns: Vec<_> = columns.chain([value.alias(self.spellings.lock().settle(name))]).collect();
            LogicalPlanBuilder::from(plan).project(columns)?.build()
        });
        planned.map_err(|cause| explain(cause).context(format_args!("column `{name}`")).at(expression.span()))
    }

    /// `plan` with just these columns, in this order.
    pub fn select(&mut self, plan: LogicalPlan, names: &[&str]) -> Result<LogicalPlan> {
        let columns: Vec<_> = names.iter().map(|name| column(&self.spellings.lock().settle(name))).collect();
        LogicalPlanBuilder::from(plan).project(columns).and_then(LogicalPlanBuilder::build).map_err(explain)
    }

    /// Plans `query` over `tables`, one for each of [`Query::leaves`]. `for_insert` says that its columns count by
    /// position.
    pub async fn plan(&self, query: &Query, tables: Vec<LogicalPlan>, for_insert: bool) -> Result<Planned> {
        if let Some(rows) = &query.literal_rows {
            let table = MemTable::try_new(rows.schema(), vec![vec![rows.clone()]]).map_err(explain)?;
            let scan = LogicalPlanBuilder::scan("VALUES", provider_as_source(Arc::new(table)), None);
            return Ok(Planned::new(scan.and_then(LogicalPlanBuilder::build).map_err(explain)?, &[]));
        }
        let (mut registered, mut tables) = (Vec::new(), tables.into_iter());
        for table in &query.tables {
            let plan = match &table.view {
                Some(view) => {
                    let own = tables.by_ref().take(view.query.leaves().len()).collect();
                    Box::pin(self.plan_view(view, own)).await.map_err(|error| view.blame(error, table.name.span()))?
                }
                None => tables.next().ok_or_else(|| Error::internal("a table without a plan"))?,
            };
            let name = format!("{} #{}", table.name, self.registered.fetch_add(1, Ordering::Relaxed) + 1);
            self.context
                .register_table(TableReference::bare(&*name), Arc::new(ViewTable::new(plan, None)))
                .map_err(explain)?;
            registered.push((table, name));
        }
        let mut parsed = query.respelled(&mut self.spellings.lock())?;
        rewrite::query(&mut parsed, &registered, for_insert).map_err(|error| error.at(query.span()))?;
        let statement = Statement::Statement(Box::new(ast::Statement::Query(parsed)));
        let state = self.context.state();
        let plan = state.statement_to_plan(statement).await.map_err(|cause| explain_in(query, cause))?;
        query.check_result_names(plan.schema().fields().iter().map(|field| field.name().as_str()))?;
        parameters::read_by(&plan).map_err(|error| error.at(query.find(parameters::FUNCTION)))?;
        let plan = multisets::count_copies(plan).and_then(membership::spell_out).map_err(explain)?;
        // Until then, a CASE or a UNION has the type of its first branch.
        let coerced = state.analyzer().execute_and_check(plan.clone(), state.config_options(), |_, _| {});
        let (coerced, planned) =
            (coerced.map_err(|cause| explain_in(query, cause))?, Planned::new(plan, &query.aliases()));
        let columns = planned.columns.iter().zip(coerced.schema().fields());
        let columns = columns.map(|(own, coerced)| types::nullable(own.name(), coerced.data_type().clone())).collect();
        Ok(Planned { columns, ..planned })
    }

    /// A view's result as a table, given a plan for each of its query's leaves.
    pub async fn plan_view(&self, view: &View, tables: Vec<LogicalPlan>) -> Result<LogicalPlan> {
        let Planned { plan, columns } = self.plan(&view.query, tables, !view.columns.is_empty()).await?;
        let names: Vec<_> = match &view.columns[..] {
            [] => columns.iter().map(|column| &**column.name()).collect(),
            given if given.len() == columns.len() => given.iter().map(|name| &*name.text).collect(),
            given => {
                return Err(Error::new(format!(
                    "it names {} columns, and its query gives {}",
                    given.len(),
                    columns.len()
                ))
                .hint("give a name for each, or none"));
            }
        };
        if let Some(name) = types::repeated_name(names.iter().copied()) {
            return Err(view.query.repeated_column(name));
        }
        let named = |(column, name)| Expr::Column(column).alias(self.spellings.lock().settle(name));
        let columns: Vec<_> = plan.schema().columns().into_iter().zip(names).map(named).collect();
        LogicalPlanBuilder::from(plan).project(columns).and_then(LogicalPlanBuilder::build).map_err(explain)
    }

    pub fn optimize(&self, plan: &LogicalPlan, query: &Query) -> Result<LogicalPlan> {
        self.context.state_ref().read().optimize(plan).map_err(|cause| explain_in(query, cause))
    }

    /// Whether a condition that reads no column is known to be false.
    pub fn is_false(&self, condition: Expr) -> bool {
        let plan = LogicalPlanBuilder::empty(true).project([condition]).and_then(LogicalPlanBuilder::build);
        let plan = plan.and_then(|plan| self.context.state_ref().read().optimize(&plan));
        plan.is_ok_and(|plan| plan.expressions().into_iter().any(|value| value.unalias() == lit(false)))
    }

    /// Optimizes `plan`, and returns that with its executable form. Errors point into `query` if there is one.
    pub async fn compile(
        &self,
        plan: &LogicalPlan,
        query: Option<&Query>,
    ) -> Result<(LogicalPlan, Arc<dyn ExecutionPlan>)> {
        let failed = |cause| match query {
            Some(query) => explain_in(query, cause),
            None => explain(cause),
        };
        let state = self.context.state();
        let plan = state.optimize(plan).map_err(failed)?;
        let physical = state.query_planner().create_physical_plan(&plan, &state).await.map_err(failed)?;
        Ok((plan, physical))
    }
}

/// A column by its exact name, which may hold dots.
pub fn column(name: &str) -> Expr {
    Expr::Column(Column::new_unqualified(name))
}

/// Visits each part of each expression, in subqueries too.
pub fn each_expression(plan: &LogicalPlan, mut visit: impl FnMut(&Expr)) -> Result<()> {
    let mut visit = |part: &Expr| {
        visit(part);
        Ok(TreeNodeRecursion::Continue)
    };
    plan.apply_with_subqueries(|node| node.apply_expressions(|value| value.apply(&mut visit)))
        .map(drop)
        .map_err(explain)
}
