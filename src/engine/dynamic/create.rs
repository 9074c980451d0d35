//! `CREATE DYNAMIC TABLE`.

use std::collections::{BTreeMap, HashSet};

use freshet_api::{Error, Options, Result, options::Entry};
use freshet_storage::COMPRESSION;
use freshet_table::Policy;

use super::{
    alter::check_new_columns,
    bind::{Bound, Cut},
};
use crate::{
    catalog::{TableRef, store::StoredStatement, warehouse::check_name},
    dynamic::{
        definition::{DynamicTable, MODE, RESOURCE, TABLE_OPTIONS},
        ledger::{Ledger, query_digest},
        modes::Mode,
        resource::SERVERLESS,
    },
    engine::{
        Rows, Session,
        resolve::Existing,
        session::{Place, Report},
        tables::create::{self, is_partitioned_by, names_of},
    },
    query::parameters::Arguments,
    sql::{
        Query,
        ast::{CreateDynamic, IfExists},
    },
};

/// The options of the refreshes, and those of the Delta table.
pub(super) fn split_options(options: &Options) -> Result<(Options, Options)> {
    options.check_known(&[TABLE_OPTIONS, freshet_table::OPTIONS, &[&COMPRESSION]])?;
    let is_own = |entry: &&Entry| TABLE_OPTIONS.iter().any(|spec| spec.key == entry.key);
    let delta = options.iter().filter(|entry| !is_own(entry)).cloned().collect();
    Policy::new(&delta).map(|_| (options.iter().filter(is_own).cloned().collect(), delta))
}

impl Session {
    /// Plans the query, and notes in `definition` what follows from it. Returns the plan for people too.
    pub(super) async fn settle(&self, definition: &mut DynamicTable, query: &Query) -> Result<(Bound, String)> {
        let (settings, resource) = (definition.settings()?, self.resource_named(SERVERLESS)?);
        if let Some(name) = &settings.resource {
            self.resource_named(name).map_err(|error| error.at(definition.options.span_of(&RESOURCE)))?;
        }
        let query = &if definition.column_names.is_empty() { query.clone().for_table()? } else { query.clone() };
        self.check_for_cycle(&definition.name, query)?;
        let bound = self.bind_dynamic(definition, query, &Arguments::new(), &resource, &mut Cut::default()).await?;
        let optimized = bound.planner.optimize(&bound.plan, query)?;
        let lowered = bound.lower(&optimized);
        (definition.mode, definition.reason) = match (settings.mode, &lowered) {
            (Some(Mode::Incremental), Err(reason)) => {
                return Err(Error::new(format!("the query cannot be refreshed incrementally: {}", reason.message()))
                    .hint("change the query, or set auto_refresh_mode to 'auto' or 'full'")
                    .at(definition.options.span_of(&MODE)));
            }
            (None, Err(reason)) => (Mode::Full, Some(reason.message())),
            (mode, _) => (mode.unwrap_or(Mode::Incremental), None),
        };
        if definition.source_columns.is_empty() {
            definition.source_columns.clone_from(&bound.source_columns);
        }
        definition.parameters.clone_from(&bound.parameters);
        let plan = match lowered.ok().filter(|_| definition.mode == Mode::Incremental) {
            Some(root) => root.describe(&bound.source_names()),
            None => optimized.display_indent().to_string(),
        };
        Ok((bound, plan))
    }

    /// Fails if a dynamic table would read itself once a view has this statement.
    pub(in crate::engine) fn check_view_for_cycle(&self, view: &TableRef, statement: &StoredStatement) -> Result<()> {
        let tables = self.warehouse.store.dynamic_tables()?;
        if tables.is_empty() {
            return Ok(());
        }
        let trial = self.rehearsal()?;
        trial.warehouse.store.put_view(view, statement)?;
        let check = |table: &DynamicTable| {
            trial.recall_query(table).map_or(Ok(()), |(session, query)| session.check_for_cycle(&table.name, &query))
        };
        tables.iter().try_for_each(check).map_err(Error::without_span)
    }

    fn check_for_cycle(&self, name: &TableRef, query: &Query) -> Result<()> {
        let (all, mut seen) = (self.warehouse.store.dynamic_tables()?, HashSet::new());
        let mut pending: Vec<_> = self.tables_read(query).into_iter().map(|first| (first.clone(), first)).collect();
        while let Some((first, table)) = pending.pop() {
            if table.key() == name.key() {
                let way = if first == table { String::new() } else { format!(" through `{first}`") };
                return Err(Error::new(format!("`{name}` would read itself{way}, which is a cycle"))
                    .hint("read its sources instead")
                    .at(query.span()));
            }
            let definition =
                all.iter().find(|other| other.name.key() == table.key()).filter(|_| seen.insert(table.key()));
            pending.extend(
                definition.into_iter().flat_map(|other| self.sources_of(other)).map(|next| (first.clone(), next)),
            );
        }
        Ok(())
    }

    pub(super) async fn create_dynamic(&self, statement: CreateDynamic, place: &Place) -> Result<Option<Rows>> {
        let CreateDynamic { name: written, if_exists, columns, table: mut spec, query } = statement;
        let (name, query, options) = (self.table_ref(&written)?, self.bind(*query)?, split_options(&spec.options)?);
        check_name(&name.table).map_err(|error| error.at(written.span()))?;
        self.warehouse.check_kind(&name, freshet_table::Kind::Delta).map_err(|error| error.at(written.span()))?;
        spec.options = options.1;
        let mut definition = DynamicTable {
            name: name.clone(),
            table_id: String::new(),
            statement: self.store_statement(place),
            column_names: names_of(&columns),
            source_columns: BTreeMap::new(),
            released_columns: Vec::new(),
            parameters: Default::default(),
            options: options.0,
            default_resource: self.resource.clone(),
            mode: Mode::Full,
            reason: None,
            epoch: 0,
            revision: 0,
            is_suspended: false,
        };
        let (mut bound, plan) = self.settle(&mut definition, &query).await?;
        let wanted = create::definition(&spec, bound.columns.clone(), &[])?;
        let (stored, earlier) = loop {
            let mut stored = match self.existing(&name).await? {
                None => match self.check_unclaimed(&name).map(|()| self.warehouse.create_table(&name, &wanted))?.await?
                {
                    Some(created) => break (created, None),
                    None => continue,
                },
                Some(Existing::Stored(stored)) => Some(*stored),
                Some(_) => None,
            };
            let earlier = self.dynamic_definition(&name, stored.as_ref().and_then(|stored| stored.table.as_ref()))?;
            // A creation that was cut short leaves such a table, and so does the loss of the catalog.
            let is_orphan = match stored.as_mut().and_then(|stored| stored.table.as_mut()).filter(|_| earlier.is_none())
            {
                Some(table) if table.version() == 0 => table.definition() == wanted,
                Some(table) => !Ledger::read(table).await?.is_empty(),
                None => false,
            };
            match stored.filter(|_| earlier.is_some() || is_orphan) {
                Some(stored) if if_exists != IfExists::Fail => break (stored, earlier),
                Some(_) => {
                    return Err(Error::new(format!("the table `{name}` already exists"))
                        .hint("write IF NOT EXISTS to keep it, or CREATE OR REPLACE DYNAMIC TABLE to change it")
                        .at(written.span()));
                }
                None => {
                    return Err(Error::new(format!("`{name}` already exists, and is not a dynamic table"))
                        .hint("choose another name, or drop it first")
                        .at(written.span()));
                }
            }
        };
        definition.table_id = stored.table.as_ref().map(|table| table.id().into()).unwrap_or_default();
        let (mut is_new, is_alike) = (true, is_partitioned_by(&stored.definition, &spec.partition_by));
        let is_same_table =
            (&stored.definition.options, &stored.definition.comment) == (&wanted.options, &wanted.comment);
        match earlier {
            Some(earlier) if is_alike && is_same_table && self.is_unchanged(&earlier, &definition, &query) => {
                (definition, is_new) = (earlier, false);
            }
            Some(earlier) if if_exists == IfExists::Keep => {
                tracing::warn!(
                    "the dynamic table `{name}` exists with another definition, which stays; CREATE OR REPLACE DYNAMIC TABLE would change it"
                );
                (definition, is_new) = (earlier, false);
            }
            _ if !is_alike => {
                return Err(Error::new(format!("the table `{name}` exists with other partition columns"))
                    .hint(format!("DROP DYNAMIC TABLE {name} first"))
                    .at(written.span()));
            }
            earlier => {
                if let Some(earlier) = earlier {
                    (definition.epoch, definition.revision) = (earlier.epoch + 1, earlier.revision + 1);
                    definition.is_suspended = earlier.is_suspended;
                } else if let Some(mut table) = stored.table.clone()
                    && let Some(kept) = Ledger::read(&mut table).await?.kept
                    && kept.query == query_digest(kept.revision, &query)
                {
                    (definition.epoch, definition.revision) = (kept.epoch, kept.revision);
                    definition.source_columns = kept.source_columns;
                    (bound, _) = self.settle(&mut definition, &query).await?;
                }
                definition.released_columns = check_new_columns(&name, &stored.definition, &bound.columns)?;
                self.redefine_table(stored, &spec).await?;
                self.warehouse.store.put_dynamic_table(&definition)?;
            }
        }
        if !self.warehouse.is_rehearsal() {
            return self.activate(definition, is_new).await.map(|()| None);
        }
        let mut report = Report::default();
        report.add("dynamic table", &name);
        report.add("refresh mode", definition.mode.name());
        definition.reason.iter().for_each(|reason| report.add("reason", reason));
        definition.parameters.iter().for_each(|key| report.add("parameter", key));
        report.add_columns(&bound.columns);
        report.add_plan(&plan);
        Ok(Some(report.into_rows()))
    }

    fn is_unchanged(&self, earlier: &DynamicTable, wanted: &DynamicTable, query: &Query) -> bool {
        let is_same_query = |(session, own): (Self, Query)| {
            own.normalized() == query.normalized() && session.tables_read(&own) == self.tables_read(query)
        };
        earlier.column_names == wanted.column_names
            && earlier.options.reads_like(&wanted.options)
            && self.recall_query(earlier).is_ok_and(is_same_query)
    }
}
