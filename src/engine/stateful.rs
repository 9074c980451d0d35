//! Plans a pipeline whose query keeps state, creates its sink and its internal tables, and starts it.

use std::sync::Arc;

use arrow::datatypes::Fields;
use freshet_api::{
    Error, Result,
    source::Identity,
    types::{self, Zone},
};
use freshet_kafka::Takes;
use freshet_table::{Definition as TableDefinition, Table};
use futures::FutureExt;
use tokio::sync::Notify;

use super::{
    Session,
    feeds::{Feeds, Followed, clock_columns, shown_columns},
    fill::{Attempt, Fill, Target},
    follow::{check_followable, reader},
    ingest::{check_same_meaning, inspect},
    keys::check_same_key,
    session::Report,
    settings::STATE_TTL,
    sinks::Earlier,
};
use crate::{
    catalog::{TableRef, connectors, pipelines::PipelineEntry},
    dynamic::resource::SERVERLESS,
    incremental::Indexing,
    pipeline::{
        note::{self, Definition, Resnapshot, digest},
        options::{Behavior, SinkKind},
        recipe::{Keys, Recipe},
        sample::{columns_for_query, source_key},
        supervisor::Goal,
    },
    sql::Query,
    stateful::{
        Blueprint, Compiled, Entry, Input, Internal, Landed, Landing, Leaf, Outline, Output, Stamped, Stateful,
        whereabouts,
    },
};

/// An input whose internal table may be yet to be created.
struct Planned {
    outline: Outline,
    /// The table's name, if it exists.
    table: Option<(TableRef, Option<Table>)>,
    landing: Option<PlannedLanding>,
}

struct PlannedLanding {
    recipe: Recipe,
    definition: Definition,
    /// Those that its table is to have, and those that it has.
    columns: Fields,
    stored: Fields,
}

impl Session {
    pub(super) async fn ingest_stateful(
        &self,
        (fill, query): (&Fill, &Query),
        mut target: Target,
        mut feeds: Feeds,
        (entry, earlier): (PipelineEntry, Earlier),
    ) -> Result<Attempt> {
        let (last, stored) = (Entry::read(&earlier.progress)?, earlier.note.map(|note| note.definition));
        let zone = self.pipeline_zone(stored.as_ref(), &entry.name)?;
        let logic = digest(&query.normalized());
        let mut definition =
            Definition { zone: zone.name.to_string(), source: feeds.names(), logic, ..Definition::default() };
        let mut dimensions = self.dimensions(&feeds, stored.as_ref(), &mut definition).into_iter();
        let leaf =
            |leaf: &Option<usize>| leaf.map(Leaf::Input).or_else(|| Some(Leaf::Lookup(Box::new(dimensions.next()?))));
        let (leaves, tables) = (feeds.leaves.iter().filter_map(leaf).collect(), feeds.tables());
        let planned = self.plan_inputs(&mut feeds, (&entry, &target, &zone), stored.as_ref(), &mut definition).await?;

        let lifetime = self.settings.state_lifetime()?;
        if lifetime.is_some() && !planned.iter().any(|input| input.outline.nature.only_grows) {
            tracing::warn!(
                "{}: '{}' has no effect, since any row of its sources can still change",
                entry.name,
                STATE_TTL.key
            );
        }
        let lifetime = lifetime.filter(|_| planned.iter().any(|input| input.outline.nature.only_grows));
        let has_floors = lifetime.is_some() || last.as_ref().is_some_and(|last| last.has_expired);
        let is_shared = !self.pipelines_beside(&entry)?.is_empty();
        let is_guest = match &last {
            Some(last) => last.is_guest,
            None => {
                target.write.sink == SinkKind::Kafka
                    || is_shared
                    || (earlier.progress.is_empty() && has_rows(&target).await?)
            }
        };
        let key = if fill.spec().is_some() { fill.declared_key() } else { target.key.clone() };
        check_same_key(fill, &target, &key)?;
        let is_blackhole = target.write.sink == SinkKind::Blackhole;
        let blueprint = Blueprint {
            query: query.clone(),
            zone: zone.clone(),
            leaves,
            targets: target.filled.clone(),
            declared: fill.declared(),
            key: target.matching_key(fill, &key, None)?,
            has_floors,
            keeps_result: is_guest && !has_floors && !is_blackhole,
            memory: Arc::clone(&self.resource_named(SERVERLESS)?.pool),
        };
        let compiled = blueprint.compile(&planned.iter().map(|input| &input.outline).collect::<Vec<_>>()).await?;
        target.matching_key(
            fill,
            &key,
            (!compiled.plan.only_grows()).then_some("a later record can change this query's rows"),
        )?;
        if let Some(name) = key.iter().find(|name| target.filled.is_some() && !types::has_name(&compiled.names, name)) {
            return Err(Error::new(format!("the INSERT does not fill the key column `{name}`")).at(fill.name.span()));
        }
        self.await_snapshots(fill, &tables, last.is_none()).await?;

        let columns = if target.filled.is_some() { target.columns.clone() } else { compiled.columns.clone() };
        let report = report(&entry, &target, &planned, &compiled, (&columns, &key))?;
        let Some(sink) = self.open_sink((fill, &mut target, &entry), &columns, &key, &zone).await? else {
            return Ok(Attempt::Raced);
        };
        if self.warehouse.is_rehearsal() {
            self.warehouse.store.put_pipeline(&entry)?;
            return Ok(Attempt::Done(Some(report.into_rows())));
        }
        let holder = match &planned[..] {
            [Planned { landing: Some(landing), .. }] => landing.recipe.input.origin.holder(),
            _ => None,
        };
        let Some(ticket) = self.ticket(fill, &entry, holder)? else { return Ok(Attempt::Done(None)) };
        let mut internal = self.internal(&entry, target.stored.as_ref().and_then(|stored| stored.table.as_ref()));
        if is_blackhole {
            self.shared.supervisor.stop_pipeline(&entry.name).await;
            internal = internal.remove().map(|()| internal.for_one_run())?;
        }
        let Some(inputs) = self.create_inputs(&entry, &internal, planned, &compiled).await? else {
            return Ok(Attempt::Raced);
        };
        let goal = ticket.goal;
        let stateful = Stateful {
            release_unused: self.releaser(&entry, &internal, &inputs),
            reader: reader(&entry.sink, &entry.progress_key),
            entry,
            warehouse: Arc::clone(&self.warehouse),
            sink,
            output: Output {
                takes_changes: target.topic()?.is_none_or(|topic| topic.takes() != Takes::Appends),
                is_blackhole,
            },
            is_guest,
            is_shared,
            definition,
            blueprint,
            inputs,
            internal,
            lifetime,
            indexing: Indexing::Auto,
            checkpoint_interval: target.write.checkpoint_interval,
            goal,
            activity: Arc::clone(&ticket.activity),
            after_checkpoint: (goal == Goal::Follow).then(|| self.checkpoint_listener(&fill.sink)),
            owes_vacuum: Vec::new(),
        };
        let supervisor = &self.shared.supervisor;
        let run = match goal {
            Goal::Replay => self.replay_inputs(stateful).await,
            _ => {
                supervisor
                    .start(&self.warehouse, ticket, |stop| stateful.complete(Arc::clone(&supervisor.memory), stop))
                    .await
            }
        };
        self.after_start(fill, goal, run).await
    }

    async fn plan_inputs(
        &self,
        feeds: &mut Feeds,
        (entry, target, zone): (&PipelineEntry, &Target, &Zone),
        earlier: Option<&Definition>,
        definition: &mut Definition,
    ) -> Result<Vec<Planned>> {
        let internal = self.internal(entry, target.stored.as_ref().and_then(|stored| stored.table.as_ref()));
        let names: Vec<_> = feeds.followed.iter().map(|(name, _)| internal.input(name)).collect();
        let (mut landed, mut planned) = (internal.landed().await?, Vec::new());
        let is_edited = earlier.is_none_or(|earlier| earlier.logic != definition.logic);
        for ((name, followed), own) in std::mem::take(&mut feeds.followed).into_iter().zip(&names) {
            planned.push(match followed {
                Followed::Stored(table, stored) => {
                    check_followable(&table, &stored)?;
                    let columns = shown_columns(&name, &stored.definition.columns, earlier, definition);
                    let outline = Outline::of_table(name, columns, stored.definition.key);
                    Planned { outline, table: Some((table, stored.table.map(Table::released))), landing: None }
                }
                Followed::Outside(origin) => {
                    let found = Landed::take(&mut landed, own, &origin, &names);
                    let (clocks, identity) = (
                        clock_columns(&origin),
                        self.input_identity(entry, found.as_ref().map_or(own, |found| &found.name)),
                    );
                    let mut input = self.input(origin, &target.options, &[], zone)?;
                    input.pipeline = Some(identity);
                    let landing = plan_landing(Arc::new(input), found.as_ref(), is_edited, &entry.name).await?;
                    let columns = shown_columns(&name, &landing.columns, earlier, definition);
                    let (key, only_grows) = (landing.recipe.keys.table.clone(), !landing.recipe.merges());
                    let outline = Outline::landed(name, columns, key, only_grows, clocks);
                    Planned {
                        outline,
                        table: found.map(|found| (found.name, Some(found.table))),
                        landing: Some(landing),
                    }
                }
            });
        }
        Ok(planned)
    }

    /// Each input claims a database's log by itself.
    fn input_identity(&self, entry: &PipelineEntry, table: &TableRef) -> Identity {
        Identity { name: format!("{} ({})", entry.name, table.table), ..self.identity(&entry.name) }
    }

    /// `None` if another process has just created one of them.
    async fn create_inputs(
        &self,
        entry: &PipelineEntry,
        internal: &Internal,
        planned: Vec<Planned>,
        compiled: &Compiled,
    ) -> Result<Option<Vec<Input>>> {
        internal.create()?;
        let mut inputs = Vec::new();
        for (number, Planned { outline, table, landing }) in planned.into_iter().enumerate() {
            let (name, mut table) = table.unwrap_or_else(|| (internal.input(&outline.name), None));
            let mut filled_by = None;
            if let Some(PlannedLanding { mut recipe, definition, columns, stored }) = landing {
                let read: Fields = compiled.plan.top.columns_read(number).into();
                // What the query reads keeps its type, as in a stateless one. The rest follows the source.
                recipe.declared =
                    columns.iter().filter(|column| types::find(&read, column.name()).is_some()).cloned().collect();
                if let Some(new) = recipe.declared.iter().find(|column| types::find(&stored, column.name()).is_none())
                    && table.is_some()
                    && (recipe.is_frozen || recipe.input.generated_names().any(|name| name == new.name()))
                {
                    let (name, column) = (&entry.name, new.name());
                    tracing::warn!(
                        "{name}: the records that it has read so far have NULL for `{column}`; RESNAPSHOT reads them again"
                    );
                }
                let wanted = TableDefinition {
                    columns: Stamped::columns(&columns),
                    key: recipe.keys.table.clone(),
                    ..TableDefinition::default()
                };
                table = match table {
                    Some(table) => Some(widened(table, &wanted.columns).await?),
                    None => self.warehouse.create_table(&name, &wanted).await?.and_then(|created| created.table),
                };
                filled_by = Some(Landing { recipe: Arc::new(recipe), definition });
            }
            let Some(table) = table else { return Ok(None) };
            inputs.push(Input { name, table, outline, landing: filled_by });
        }
        Ok(Some(inputs))
    }

    fn releaser(
        &self,
        entry: &PipelineEntry,
        internal: &Internal,
        inputs: &[Input],
    ) -> Box<dyn Fn() -> futures::future::BoxFuture<'static, Result<()>> + Send + Sync> {
        let kept: Vec<_> = inputs.iter().map(|input| input.name.clone()).collect();
        let held = (self.clone(), entry.clone(), internal.clone(), kept);
        Box::new(move || {
            let (session, entry, internal, kept) = held.clone();
            async move { session.release_inputs(&entry, &internal, &kept).await }.boxed()
        })
    }

    /// Removes the internal tables that are not `kept`, with what their sources hold for them and for a stateless run.
    async fn release_inputs(&self, entry: &PipelineEntry, internal: &Internal, kept: &[TableRef]) -> Result<()> {
        connectors::release(&self.identity(&entry.name)).await?;
        for (name, _) in internal.inputs().await?.into_iter().filter(|(name, _)| !kept.contains(name)) {
            connectors::release(&self.input_identity(entry, &name)).await?;
            self.warehouse.drop_table(&name).await?;
        }
        Ok(())
    }

    /// For a pipeline that is being dropped. If its statement is run again, that replaces the rows that it has written.
    pub(super) async fn drop_internal(&self, entry: &PipelineEntry) -> Result<()> {
        let table = self.warehouse.open_table(&entry.sink).await?.and_then(|stored| stored.table);
        let internal = self.internal(entry, table.as_ref());
        if internal.exists() {
            let mut sink = self.sink_of(entry).await?;
            let last = match &table {
                Some(_) => Entry::read(&sink.restore().await?.progress)?,
                None => None,
            };
            for read in last.iter().flat_map(|last| &last.inputs) {
                if let Ok(Some(source)) = self.open_same(&read.table.name, &read.table.id).await {
                    source.unpin(&reader(&entry.sink, &entry.progress_key)).await?;
                }
            }
            if last.is_some() {
                sink.claim().await?;
                note::amend(&mut *sink, |note, _| {
                    note.resnapshot = Some(Resnapshot { tables: None, has_begun: true });
                    Ok(())
                })
                .await?;
            }
            self.release_inputs(entry, &internal, &[]).await?;
        }
        internal.remove()
    }

    async fn replay_inputs(&self, stateful: Stateful) -> Result<()> {
        let (landings, mut seen) = (stateful.landings(Goal::Replay, &Arc::new(Notify::new())), Vec::new());
        for member in landings.iter().flat_map(|landing| &landing.recipe.input.origin.members) {
            let tables = member.source.tables().await?;
            if let Some(table) = tables.iter().find(|table| seen.contains(*table)) {
                return Err(Error::new(format!(
                    "two inputs of the pipeline read `{table}`, and their rejected records look the same"
                ))
                .hint("RESNAPSHOT reads its sources again"));
            }
            seen.extend(tables);
        }
        let (appending, others): (Vec<_>, Vec<_>) = landings.into_iter().partition(|landing| !landing.recipe.merges());
        for landing in if appending.is_empty() { others } else { appending } {
            self.replay(landing).await?;
        }
        let (supervisor, entry) = (&self.shared.supervisor, stateful.entry.clone());
        let is_running = self
            .warehouse
            .store
            .pipeline(&entry.name)?
            .is_some_and(|now| now.state == crate::pipeline::supervisor::presence::RUNNING);
        // With this goal it reads nothing, and takes in what has been landed.
        let stateful = Stateful { goal: Goal::Skip, ..stateful };
        if is_running {
            Ok(())
        } else {
            stateful.complete(Arc::clone(&supervisor.memory), supervisor.stop.child_token()).await
        }
    }
}

async fn has_rows(target: &Target) -> Result<bool> {
    let Some(mut table) = target.stored.as_ref().and_then(|stored| stored.table.clone()) else { return Ok(false) };
    let files = table.files().await?;
    Ok(table.live_count(&files).await? > 0)
}

/// An internal table with the columns that its source has gained, or that have been declared wider.
async fn widened(mut table: Table, columns: &Fields) -> Result<Table> {
    let based_on = table.columns().clone();
    if based_on != *columns {
        table
            .commit(freshet_table::Transaction { columns, ..freshet_table::Transaction::new("ADD COLUMNS", &based_on) })
            .await?;
    }
    Ok(table)
}

/// A source is landed whole, so that an edited query can be computed from what has been read.
async fn plan_landing(
    input: Arc<crate::pipeline::input::Input>,
    landed: Option<&Landed>,
    is_edited: bool,
    pipeline: &str,
) -> Result<PlannedLanding> {
    let origin = &input.origin;
    inspect(origin, pipeline).await?;
    landed.iter().try_for_each(|landed| check_same_meaning(&landed.definition, origin))?;
    let stored = landed.map(|landed| Stamped::own_columns(landed.table.columns())).unwrap_or_default();
    let is_physical = |column: &&arrow::datatypes::FieldRef| {
        !input.generated_names().any(|name| types::same_name(name, column.name()))
    };
    let known: Fields = stored.iter().filter(is_physical).cloned().collect();
    let source_columns = match input.declared_columns() {
        Some(declared) => declared,
        None if !is_edited && !known.is_empty() => known,
        None => types::relaxed(&columns_for_query(&input, &known).await?),
    };
    let is_stated = !origin.key.is_empty() || !input.is_change_stream();
    let source = match landed.and_then(|landed| landed.definition.source_key.clone()).filter(|_| !is_stated) {
        Some(key) => key,
        None => source_key(&input).await??,
    };
    let keys = Keys { table: input.with_origin_columns(&source), source, is_declared: is_stated };
    if let Some(key) =
        landed.map(|landed| landed.table.definition().key).filter(|key| !types::same_names(key, &keys.table))
    {
        let (was, is) = (types::show_key(&key), types::show_key(&keys.table));
        return Err(Error::new(format!("`{}` has been read with {was}, and now has {is}", origin.name))
            .hint("DROP PIPELINE, and run the statement again to compute the result anew"));
    }
    let definition = Definition {
        zone: input.zone.name.to_string(),
        source: origin.name.clone(),
        literal: origin.literal.clone(),
        logic: whereabouts(origin),
        source_key: Some(keys.source.clone()).filter(|_| !is_stated),
        ..Definition::default()
    };
    let mut recipe = Recipe { keys, source_columns, is_internal: true, ..Recipe::new(Arc::clone(&input)) };
    recipe.is_frozen |= input.options.behavior == Behavior::Exception;
    let columns = recipe.first_stage(&stored).await?.columns;
    Ok(PlannedLanding { recipe, definition, columns, stored })
}

fn report(
    entry: &PipelineEntry,
    target: &Target,
    inputs: &[Planned],
    compiled: &Compiled,
    (columns, key): (&Fields, &[String]),
) -> Result<Report> {
    let mut report = Report::default();
    report.add("pipeline", &entry.name);
    for Planned { outline, landing, .. } in inputs {
        report.add("source", &outline.name);
        if let Some(PlannedLanding { recipe, .. }) = landing {
            recipe.input.origin.matched.iter().for_each(|table| report.add("matched", table));
            let kept = match &recipe.keys.table[..] {
                _ if outline.nature.only_grows => "all rows".into(),
                [] => "the current rows".into(),
                key => format!("the last row of each ({})", key.join(", ")),
            };
            report.add("internal table", format!("{kept} of {}", outline.name));
        }
    }
    report.add("sink", format!("{} ({})", entry.sink, target.describe()?));
    report.add_columns(columns);
    if !key.is_empty() {
        report.add("key", key.join(", "));
    }
    let (write, interval) =
        (if compiled.plan.only_grows() { "append" } else { "add and remove rows" }, target.write.checkpoint_interval);
    report.add(
        "dataflow",
        format!("read > decode > internal tables > incremental query > {write} > commit every {interval:?}"),
    );
    let names: Vec<_> = inputs.iter().map(|input| input.outline.name.clone()).collect();
    report.add_plan(&compiled.plan.top.describe(&names));
    Ok(report)
}
