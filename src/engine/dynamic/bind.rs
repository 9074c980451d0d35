//! Plans a dynamic table's query over one version of each source.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use arrow::datatypes::Fields;
use datafusion::logical_expr::{Expr, LogicalPlan};
use freshet_api::{
    Error, Options, Result,
    types::{self, Zone},
};
use freshet_storage::lookup::may_exist;
use freshet_table::{Kind, Table};

use crate::{
    catalog::TableRef,
    dynamic::{
        definition::DynamicTable,
        ledger::Ledger,
        origins::{Origins, SourceVersion},
        resource::Resource,
    },
    engine::{Session, resolve::Relation, select::Reading, settings::Settings},
    incremental::{self, Node, plans, source_label},
    pipeline::recipe::new_table_columns,
    query::{
        Planned, Planner, Purpose,
        parameters::{self, Arguments},
    },
    scan::StoredScan,
    sql::{
        Query, TableUse,
        ast::{DynamicAction, DynamicStatement, Statement},
    },
};

/// A source at the version that it is read at.
#[derive(Clone)]
pub(super) struct Pinned {
    pub name: TableRef,
    pub table: Table,
    /// Where its rows come from, if it is a dynamic table.
    pub origins: Origins,
}

impl Pinned {
    /// Whether it is, or rests on, another table of that name, and not on this one.
    pub fn has_namesake_of(&self, origin: &SourceVersion) -> bool {
        let mut names = self.origins.0.values().map(|own| &own.oldest.name).chain([&self.name]);
        !self.origins.0.contains_key(&origin.id) && names.any(|name| name.key() == origin.name.key())
    }
}

/// The version of each table, by its key, that all refreshes of one cascade read.
#[derive(Clone, Default)]
pub(super) struct Cut(pub HashMap<String, Pinned>);

pub(super) struct Bound {
    pub planner: Planner,
    /// Not optimized, with the table's names for its columns.
    pub plan: LogicalPlan,
    /// Those that the table is to have.
    pub columns: Fields,
    pub sources: Vec<Pinned>,
    /// The columns that each source shows, by its key.
    pub source_columns: BTreeMap<String, Vec<String>>,
    pub parameters: BTreeSet<String>,
    /// Why the changes of a source are not known.
    untracked: Option<String>,
}

/// That of its creation.
pub(super) fn zone_of(definition: &DynamicTable) -> Result<Zone> {
    Settings(definition.statement.settings.clone()).zone()
}

fn unfollowed(name: &TableRef, kind: Kind) -> Option<String> {
    (kind != Kind::Delta).then(|| format!("the format of `{name}` is {kind}"))
}

impl Bound {
    /// The incremental form of a plan over these sources. The inner error is why there is none.
    pub fn lower(&self, optimized: &LogicalPlan) -> Result<Arc<Node>> {
        if let Some(why) = &self.untracked {
            return Err(Error::new(format!("{why}, so its changes are not known")));
        }
        incremental::check_repeatable(&self.plan)?;
        incremental::lower(optimized)
    }

    pub fn source_names(&self) -> Vec<String> {
        self.sources.iter().map(|source| source.name.to_string()).collect()
    }

    pub fn versions(&self) -> Vec<SourceVersion> {
        self.sources.iter().map(|source| SourceVersion::of(&source.name, &source.table)).collect()
    }
}

impl Session {
    /// A table's query, with a session like the one that gave it.
    pub(super) fn recall_query(&self, definition: &DynamicTable) -> Result<(Self, Query)> {
        let (session, statement, _) =
            self.recall(&definition.statement, &format!("dynamic table {}", definition.name))?;
        let query = match statement {
            Statement::Dynamic(statement) => match *statement {
                DynamicStatement::Create(statement) => Some(*statement.query),
                DynamicStatement::Alter(_, DynamicAction::Redefine(query)) => Some(*query),
                _ => None,
            },
            _ => None,
        };
        let query = session.bind(query.ok_or_else(|| Error::internal("a dynamic table without a query"))?);
        Ok((session, query.map_err(Error::without_span)?))
    }

    /// The tables of the warehouse that a query names, through any views.
    pub(super) fn tables_read(&self, query: &Query) -> Vec<TableRef> {
        query.leaves().into_iter().filter_map(|table| self.table_ref_of_use(table).ok()).collect()
    }

    pub(super) async fn pin(&self, name: TableRef, mut table: Table) -> Result<Pinned> {
        let mut origins = Origins::default();
        if (table.is_remote() || may_exist(&table.folder().join(freshet_table::REFRESH_FOLDER)))
            && let Some(definition) = self.dynamic_definition(&name, Some(&table))?
        {
            origins = Ledger::read(&mut table).await?.origins(&definition);
        }
        // Listed once, for all clones.
        table.files().await?;
        Ok(Pinned { name, table, origins })
    }

    /// A source from the cut, to which it is added if it is not there yet.
    pub(super) async fn source(&self, used: &TableUse, cut: &mut Cut) -> Result<Result<Pinned, Relation>> {
        let known = self.table_ref_of_use(used).ok().filter(|_| used.hint.is_empty());
        if let Some(pinned) = known.and_then(|name| cut.0.get(&name.key())) {
            return Ok(Ok(pinned.clone()));
        }
        match self.resolve_use(used).await? {
            Relation::Stored(name, stored) if let Some(table) = stored.table.clone() => {
                let pinned = self.pin(name, table).await?;
                Ok(Ok(cut.0.entry(pinned.name.key()).or_insert(pinned).clone()))
            }
            other => Ok(Err(other)),
        }
    }

    /// The sources show only the columns that they had when the query was given, unless one of those is gone, or
    /// a view now needs another.
    pub(super) async fn bind_dynamic(
        &self,
        definition: &DynamicTable,
        query: &Query,
        arguments: &Arguments,
        resource: &Resource,
        cut: &mut Cut,
    ) -> Result<Bound> {
        match self.bind_over(definition, query, arguments, resource, cut).await {
            Err(error) if !definition.source_columns.is_empty() && !error.is_transient() => {
                let unfrozen = DynamicTable { source_columns: BTreeMap::new(), ..definition.clone() };
                self.bind_over(&unfrozen, query, arguments, resource, cut).await
            }
            bound => bound,
        }
    }

    async fn bind_over(
        &self,
        definition: &DynamicTable,
        query: &Query,
        arguments: &Arguments,
        resource: &Resource,
        cut: &mut Cut,
    ) -> Result<Bound> {
        let planner = Planner::new(&self.settings.zone()?, Purpose::Once(Arc::clone(&resource.pool)))?;
        let mut planner = planner.with_arguments(arguments.clone()).with_parallelism(resource.parallelism);
        let (mut views, mut sources, mut source_columns, mut untracked) =
            (Vec::new(), Vec::new(), BTreeMap::new(), None);
        let mut show = |planner: &mut Planner, all: LogicalPlan, key: String, names: Vec<String>| {
            let is_whole = |frozen: &&Vec<String>| frozen.iter().all(|name| types::has_name(&names, name));
            let shown = definition.source_columns.get(&key).filter(is_whole).unwrap_or(&names).clone();
            let view = planner.select(all, &shown.iter().map(String::as_str).collect::<Vec<_>>());
            source_columns.insert(key, shown);
            view
        };
        for used in query.leaves() {
            let pinned = match self.source(used, cut).await? {
                Ok(pinned) => pinned,
                Err(relation) => {
                    untracked = untracked.or(match &relation {
                        Relation::Stored(name, stored) => unfollowed(name, stored.definition.kind),
                        _ => Some(format!("`{}` is not a table of the warehouse", used.name)),
                    });
                    let key = relation.source_name().to_lowercase();
                    let all = self.view(&mut planner, relation, &[], Reading::strict(&Options::default())).await;
                    let all = all.map_err(|error| used.blame(error))?;
                    let names = all.schema().fields().iter().map(|column| column.name().clone()).collect();
                    views.push(show(&mut planner, all, key, names)?);
                    continue;
                }
            };
            untracked = untracked.or(unfollowed(&pinned.name, pinned.table.kind()));
            let (key, columns) = (pinned.name.key(), pinned.table.columns());
            let number = sources.iter().position(|other: &Pinned| other.name.key() == key).unwrap_or(sources.len());
            let label = source_label(&pinned.name.to_string(), number);
            let all = planner.scan(&label, Arc::new(StoredScan::new(pinned.table.clone(), false).await?))?;
            views.push(show(&mut planner, all, key, columns.iter().map(|column| column.name().clone()).collect())?);
            sources.extend((number == sources.len()).then_some(pinned));
        }
        let Planned { plan, mut columns } = planner.plan(query, views, !definition.column_names.is_empty()).await?;
        match &definition.column_names[..] {
            [] => {}
            names if names.len() == columns.len() => {
                let renamed =
                    names.iter().zip(&columns).map(|(name, own)| types::nullable(name, own.data_type().clone()));
                columns = renamed.collect();
            }
            names => {
                let message = format!("the table names {} columns, and its query gives {}", names.len(), columns.len());
                return Err(Error::new(message).hint("give a name for each, or none").at(query.span()));
            }
        }
        let (parameters, columns) =
            (parameters::read_by(&plan)?, new_table_columns(&columns, &Fields::empty(), Some(query))?);
        let named = plan
            .schema()
            .columns()
            .into_iter()
            .zip(&columns)
            .map(|(own, column)| Expr::Column(own).alias(column.name()));
        let plan = plans::project(plan, named)?;
        Ok(Bound { planner, plan, columns, sources, source_columns, parameters, untracked })
    }
}
