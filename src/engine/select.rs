//! Queries that run once.

use std::sync::Arc;

use arrow::datatypes::Fields;
use datafusion::{datasource::MemTable, logical_expr::LogicalPlan, physical_plan::execute_stream};
use freshet_api::{
    Options, Result,
    types::{self, Zone},
};
use futures::{StreamExt, TryStreamExt};

use super::{Rows, Session, resolve::Relation, session::Report};
use crate::{
    pipeline::{
        input::{Input, Origin},
        recipe::{Keys, Recipe},
        sample::{columns_for_query, source_key},
    },
    query::{Planned, Planner, Purpose, explain, relabel},
    scan::{StoredScan, netted_table, source_table},
    sql::{Query, ast::Column},
};

/// How a one-time read treats outside sources.
#[derive(Clone, Copy)]
pub(super) struct Reading<'a> {
    /// The statement's options.
    pub options: &'a Options,
    /// Whether a bad record fails the statement, as it must when the rows are to be stored.
    pub strict: bool,
    /// What a change stream's rows are matched by, in place of its own key.
    pub key: &'a [String],
}

impl<'a> Reading<'a> {
    pub fn lenient(options: &'a Options) -> Self {
        Self { options, strict: false, key: &[] }
    }

    pub fn strict(options: &'a Options) -> Self {
        Self { options, strict: true, key: &[] }
    }
}

impl Session {
    pub(super) fn planner(&self) -> Result<Planner> {
        let planner = Planner::new(&self.settings.zone()?, Purpose::Once(Arc::clone(&self.shared.query_memory)))?;
        Ok(planner.with_arguments(self.settings.arguments()))
    }

    pub(super) fn input(&self, origin: Origin, options: &Options, added: &[Column], zone: &Zone) -> Result<Input> {
        Input::new(origin, options, added, zone, self.shared.supervisor.memory.read_ahead())
    }

    /// The rows that a recipe would leave in a table with `columns`.
    pub(super) async fn netted(&self, planner: &mut Planner, recipe: Recipe, columns: &Fields) -> Result<LogicalPlan> {
        let memories = (Arc::clone(&self.shared.supervisor.memory), Arc::clone(&self.shared.query_memory));
        planner.scan(&recipe.input.origin.name.clone(), netted_table(recipe, columns, &self.warehouse, memories).await?)
    }

    pub(super) async fn resolve_tables(&self, query: &Query) -> Result<Vec<Relation>> {
        let mut relations = Vec::new();
        for table in query.leaves() {
            relations.push(self.resolve_use(table).await?);
        }
        Ok(relations)
    }

    /// A relation with `added` columns after its own.
    pub(super) async fn view(
        &self,
        planner: &mut Planner,
        relation: Relation,
        added: &[Column],
        reading: Reading<'_>,
    ) -> Result<LogicalPlan> {
        let mut plan = match relation {
            Relation::Outside(origin) => {
                let origin = origin.current_rows().unwrap_or(origin);
                let input = Arc::new(self.input(origin, reading.options, added, &self.settings.zone()?)?);
                if input.is_change_stream() || !input.origin.key.is_empty() {
                    let mut recipe = netting_recipe(input).await?;
                    if !reading.key.is_empty() {
                        (recipe.keys.source, recipe.keys.is_declared) = (reading.key.to_vec(), true);
                    }
                    recipe.keys.table = recipe.source_key();
                    return self.netted(planner, recipe, &Fields::empty()).await;
                }
                let columns = columns_for_query(&input, &Fields::empty()).await?;
                return input.view(planner, source_table(&input, &columns, reading.strict)?);
            }
            Relation::Stored(name, stored) => match stored.table {
                Some(table) => planner.scan(&name.to_string(), Arc::new(StoredScan::new(table, false).await?))?,
                None => {
                    let empty =
                        MemTable::try_new(types::schema(&types::relaxed(&stored.definition.columns)), vec![Vec::new()]);
                    planner.scan(&name.to_string(), Arc::new(empty.map_err(explain)?))?
                }
            },
            Relation::System(table) => {
                let rows = self.system_rows(table).await?;
                planner.scan(
                    table.name(),
                    Arc::new(MemTable::try_new(rows.schema(), vec![vec![rows]]).map_err(explain)?),
                )?
            }
        };
        for column in added {
            let crate::sql::ast::ColumnKind::Computed(expression) = &column.kind else {
                return Err(freshet_api::Error::new("a warehouse table has no metadata").at(column.name.span));
            };
            plan = planner.compute(plan, &column.name.text, expression)?;
        }
        Ok(plan)
    }

    pub(super) async fn views(
        &self,
        planner: &mut Planner,
        query: &Query,
        relations: Vec<Relation>,
        reading: Reading<'_>,
    ) -> Result<Vec<LogicalPlan>> {
        let mut views = Vec::new();
        for (relation, table) in relations.into_iter().zip(query.leaves()) {
            views.push(self.view(planner, relation, &[], reading).await.map_err(|error| table.blame(error))?);
        }
        Ok(views)
    }

    pub(super) async fn select(&self, query: &Query) -> Result<Rows> {
        let (mut planner, none) = (self.planner()?, Options::default());
        let views = self.views(&mut planner, query, self.resolve_tables(query).await?, Reading::lenient(&none)).await?;
        let (rows, plan) = start(&planner, planner.plan(query, views, false).await?, Some(query)).await?;
        if !self.warehouse.is_rehearsal() {
            return Ok(rows);
        }
        let mut report = Report::default();
        report.add("query", rows.columns().join(", "));
        report.add_plan(&plan);
        Ok(report.into_rows())
    }
}

/// A recipe for reading a change stream once, whose table has no key yet.
pub(super) async fn netting_recipe(input: Arc<Input>) -> Result<Recipe> {
    let source_columns = columns_for_query(&input, &Fields::empty()).await?;
    let (source, is_declared) = (source_key(&input).await?.unwrap_or_default(), !input.origin.key.is_empty());
    Ok(Recipe {
        keys: Keys { table: Vec::new(), source, is_declared },
        source_columns,
        is_frozen: true,
        ..Recipe::new(input)
    })
}

/// Returns the rows, of which none is computed until it is taken, and the plan for people.
pub(super) async fn start(planner: &Planner, planned: Planned, query: Option<&Query>) -> Result<(Rows, String)> {
    let (plan, physical) = planner.compile(&planned.plan, query).await?;
    let labels: Vec<_> = planned.columns.iter().map(|column| column.name().clone()).collect();
    let typed = |(name, own): (&String, &arrow::datatypes::FieldRef)| types::nullable(name, own.data_type().clone());
    let (fields, task) =
        (labels.iter().zip(physical.schema().fields()).map(typed).collect(), planner.context.task_ctx());
    let batches = futures::stream::once(async move { execute_stream(physical, task) }).try_flatten();
    let batches = batches.map(move |batch| relabel(&batch.map_err(explain)?, &labels));
    Ok((Rows::new(fields, batches.boxed()), plan.display_indent().to_string()))
}
