//! From a query and what is known of its tables to a plan for the incremental engine. Nothing here reads a row.

use std::sync::{
    Arc,
    atomic::{AtomicI64, Ordering},
};

use arrow::{
    array::{ArrayRef, Int64Array},
    compute::kernels::cmp::gt,
    datatypes::{DataType, Fields},
};
use datafusion::{
    execution::memory_pool::MemoryPool,
    logical_expr::{LogicalPlan, Volatility},
    optimizer::{OptimizerRule, single_distinct_to_groupby::SingleDistinctToGroupBy},
};
use freshet_api::{
    Result,
    types::{self, Zone},
};
use freshet_table::Table;

use super::{
    arrivals::ARRIVAL,
    processing_time::{by_arrival, instant},
};
use crate::{
    incremental::{Keeping, Nature, Standing, plans, source_label},
    lookup::{Cache, Dimension, Lookups},
    pipeline::{
        note::digest,
        recipe::{check_targets, new_table_columns},
    },
    query::{Planned, Planner, Purpose, column, inline},
    sql::Query,
};

/// An input as the query sees it.
#[derive(Clone)]
pub struct Outline {
    /// For people.
    pub name: String,
    pub columns: Fields,
    pub nature: Nature,
    /// The columns that stand for `PROCTIME()`.
    pub clocks: Vec<String>,
}

impl Outline {
    pub fn of_table(name: String, columns: Fields, key: Vec<String>) -> Self {
        Self { name, columns, nature: Nature { key, ..Nature::default() }, clocks: Vec::new() }
    }

    /// Its columns as `table` has them.
    pub fn columns_in(&self, table: &Table) -> Fields {
        types::present(&self.columns, table.columns())
    }

    pub fn landed(name: String, columns: Fields, key: Vec<String>, only_grows: bool, clocks: Vec<String>) -> Self {
        Self { name, columns, nature: Nature { only_grows, key, rising: Some(ARRIVAL) }, clocks }
    }
}

/// What one of a query's leaves stands for.
#[derive(Clone)]
pub enum Leaf {
    Input(usize),
    Lookup(Box<Dimension>),
}

pub struct Blueprint {
    pub query: Query,
    pub zone: Zone,
    pub leaves: Vec<Leaf>,
    /// For `INSERT`, the sink's column for each of the query's.
    pub targets: Option<Vec<String>>,
    /// The columns that the statement declares.
    pub declared: Fields,
    /// That by which the sink replaces rows.
    pub key: Vec<String>,
    /// Whether rows can expire.
    pub has_floors: bool,
    pub keeps_result: bool,
    pub memory: Arc<dyn MemoryPool>,
}

pub struct Compiled {
    pub planner: Planner,
    pub plan: Standing,
    /// The sink's column for each of the result's.
    pub names: Vec<String>,
    /// Those of a table that is made for the result.
    pub columns: Fields,
    pub caches: Vec<Arc<Cache>>,
    /// For each input, the moment up to which its rows have expired.
    pub floors: Vec<Arc<AtomicI64>>,
    pub digest: String,
}

impl Blueprint {
    pub async fn compile(&self, inputs: &[&Outline]) -> Result<Compiled> {
        let mut planner = Planner::new(&self.zone, Purpose::EachCheckpoint(Arc::clone(&self.memory)))?;
        if self.has_floors {
            // It makes two aggregates of one, and a group's values would then expire before their count.
            planner.context.remove_optimizer_rule(SingleDistinctToGroupBy::new().name());
        }
        let (query, floors) = (&self.query, inputs.iter().map(|_| Arc::default()).collect::<Vec<_>>());
        let mut lookups = Lookups::new(inputs.iter().any(|input| !input.nature.only_grows));
        let mut views = Vec::new();
        for leaf in &self.leaves {
            views.push(match leaf {
                Leaf::Input(number) => self.view(&mut planner, inputs[*number], *number, &floors[*number])?,
                Leaf::Lookup(dimension) => lookups.view(&mut planner, dimension).await?,
            });
        }
        let Planned { plan, columns: output } = planner.plan(query, views, self.targets.is_some()).await?;
        let (names, columns) = match &self.targets {
            Some(targets) => {
                check_targets(targets, &output, Some(query)).map(|()| (targets.clone(), Fields::empty()))?
            }
            None => {
                let names = output.iter().map(|column| column.name().clone()).collect();
                (names, new_table_columns(&output, &self.declared, Some(query))?)
            }
        };
        let plan = lookups.rewrite(plan, &planner).and_then(|plan| by_arrival(plan, query, &self.zone));
        let optimized = planner.optimize(&plan.map_err(|error| error.at(query.span()))?, query)?;
        let storable = |own: &arrow::datatypes::FieldRef| {
            types::nullable(own.name(), types::storable(own.data_type()).unwrap_or(DataType::Utf8))
        };
        let position = |key: &String| names.iter().position(|name| types::same_name(name, key));
        let key = (!self.key.is_empty()).then(|| self.key.iter().filter_map(position).collect::<Vec<_>>());
        let (natures, stored) =
            (inputs.iter().map(|input| input.nature.clone()).collect(), output.iter().map(storable).collect());
        let keeping = Keeping { can_expire: self.has_floors, has_result: self.keeps_result };
        let plan = Standing::new(&optimized, natures, &stored, key.as_deref(), keeping).map_err(|why| {
            why.context("a pipeline cannot keep this query's result")
                .hint("a dynamic table recomputes any query; for a one-time result, first SET 'execution.runtime-mode' = 'batch'")
                .at(query.span())
        })?;
        let numbers: Vec<_> = (0..inputs.len()).map(|number| number.to_string()).collect();
        let digest = digest(&format!("{} {names:?}", plan.top.signature(&numbers)));
        Ok(Compiled { planner, plan, names, columns, caches: lookups.caches, floors, digest })
    }

    fn view(
        &self,
        planner: &mut Planner,
        input: &Outline,
        number: usize,
        floor: &Arc<AtomicI64>,
    ) -> Result<LogicalPlan> {
        let arrival = input.nature.rising.map(|name| types::nullable(name, DataType::Int64));
        let table = inline::Placeholder(input.columns.iter().cloned().chain(arrival).collect());
        let mut plan = planner.scan(&source_label(&input.name, number), Arc::new(table))?;
        if self.has_floors && input.nature.only_grows {
            let floor = Arc::clone(floor);
            let is_kept = move |arrivals: &[ArrayRef]| {
                Ok(Arc::new(gt(&arrivals[0], &Int64Array::new_scalar(floor.load(Ordering::Relaxed)))?) as ArrayRef)
            };
            let arrival = vec![(column(ARRIVAL), DataType::Int64)];
            plan = plans::filter(
                plan,
                inline::call("is_kept", arrival, DataType::Boolean, Volatility::Immutable, is_kept),
            )?;
        }
        let names: Vec<_> =
            plan.schema().fields().iter().take(input.columns.len()).map(|own| own.name().clone()).collect();
        let value = |name: &String| match types::has_name(&input.clocks, name) {
            true => instant(column(ARRIVAL), &self.zone).alias(name),
            false => column(name),
        };
        plans::project(plan, names.iter().map(value))
    }
}
