//! Plans a pipeline whose query keeps state, creates its sink and its internal tables, and starts it.

mod inputs;
mod requests;

use std::{sync::Arc, time::Duration};

use arrow::datatypes::Fields;
use freshet_api::{Error, Result, types};
use freshet_kafka::Takes;

use self::inputs::{Planned, PlannedLanding};
use super::{feeds::Feeds, follow::reader, sinks::Earlier};
use crate::{
    catalog::pipelines::PipelineEntry,
    dynamic::resource::SERVERLESS,
    engine::{
        Session,
        fill::{Attempt, Fill, Target},
        keys::check_same_key,
        session::Report,
        settings::STATE_TTL,
    },
    pipeline::{
        note::{Definition, digest},
        options::SinkKind,
        supervisor::Goal,
    },
    sql::Query,
    stateful::{Blueprint, Compiled, Entry, Leaf, Output, Stateful},
};

impl Session {
    pub(in crate::engine) async fn ingest_stateful(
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
        let mut dimensions = self.dimensions(&feeds, stored.as_ref(), &mut definition)?.into_iter();
        let leaf =
            |leaf: &Option<usize>| leaf.map(Leaf::Input).or_else(|| Some(Leaf::Lookup(Box::new(dimensions.next()?))));
        let (leaves, tables) = (feeds.leaves.iter().filter_map(leaf).collect(), feeds.tables());
        let reads_database = feeds.has_database();
        let past = (stored.as_ref(), !earlier.progress.is_empty());
        let planned = self.plan_inputs(&mut feeds, (&entry, &target, &zone), past, &mut definition).await?;

        let lifetime = self.lifetime(&entry.name, &planned)?;
        let has_floors = lifetime.is_some() || last.as_ref().is_some_and(|last| last.has_expired);
        let is_guest = match &last {
            Some(last) => last.is_guest,
            None => {
                target.write.sink == SinkKind::Kafka
                    || !self.warehouse.store.pipelines_beside(&entry)?.is_empty()
                    // A stateless past has left no word on whose the rows are, unless its statement made the table.
                    || ((earlier.progress.is_empty() || fill.spec().is_none()) && has_rows(&target).await?)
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
        self.await_snapshots(fill, &tables, last.is_none_or(|last| last.query != definition.logic)).await?;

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
        let role = self.candidacy((fill, &target, &entry), &definition, reads_database);
        let Some(ticket) = self.ticket(fill, &entry, holder, role)? else { return Ok(Attempt::Done(None)) };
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
            identity: self.identity(&entry.name),
            reader: reader(&entry.sink, &entry.progress_key),
            entry,
            warehouse: Arc::clone(&self.warehouse),
            sink,
            output: Output {
                takes_changes: target.topic()?.is_none_or(|topic| topic.takes() != Takes::Appends),
                is_topic: target.write.sink == SinkKind::Kafka,
                is_blackhole,
            },
            is_guest,
            definition,
            blueprint,
            inputs,
            internal,
            lifetime,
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

    /// How long it keeps what can expire.
    fn lifetime(&self, pipeline: &str, inputs: &[Planned]) -> Result<Option<Duration>> {
        let (lifetime, can_expire) =
            (self.settings.state_lifetime()?, inputs.iter().any(|input| input.outline.nature.only_grows));
        if lifetime.is_some() && !can_expire {
            tracing::warn!(
                "{pipeline}: '{}' has no effect, since any row of its sources can still change",
                STATE_TTL.key
            );
        }
        Ok(lifetime.filter(|_| can_expire))
    }
}

async fn has_rows(target: &Target) -> Result<bool> {
    let Some(mut table) = target.stored.as_ref().and_then(|stored| stored.table.clone()) else { return Ok(false) };
    let files = table.files().await?;
    Ok(table.live_count(&files).await? > 0)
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
