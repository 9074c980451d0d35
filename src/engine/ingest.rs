//! Plans a pipeline, creates its table, and starts it.

use std::sync::Arc;

use freshet_api::{
    Error, Result,
    sink::Sink,
    source::{Identity, Problem},
    types::{self, Zone},
};
use freshet_table::{Kind, TableSink};

use super::{
    Session,
    create_table::definition,
    fill::{Attempt, Fill, Target},
    keys::settle_keys,
    session::Report,
    show::spec_of,
};
use crate::{
    catalog::pipelines::{PipelineEntry, new_epoch},
    pipeline::{
        blackhole::Blackhole,
        input::{Origin, timestamp_digits},
        note::{self, Note, digest},
        options::{NAME, SinkKind},
        recipe::{Recipe, Stage},
        sample::{columns_for_query, stage_for_following},
        supervisor::{
            Errand, Goal, Pipeline,
            presence::{RUNNING, STOPPED},
        },
    },
};

impl Session {
    pub(super) async fn ingest(&self, fill: &Fill, mut target: Target, origin: Origin) -> Result<Attempt> {
        let entry = self.pipeline_entry(fill, &target, origin.name.clone())?;
        let holder = origin.holder();
        let (mut sink, mut note) = (None, None);
        if let Some(table) = target.stored.as_mut().and_then(|stored| stored.table.take()) {
            table.check_writable()?;
            let sink = sink.insert(TableSink::new(table, &entry.progress_key, target.write.compression));
            let restored = sink.restore().await?;
            (target.columns, note) = (restored.columns, Note::read(restored.note)?);
        }
        let (recipe, stage, stored_definition) =
            self.plan_pipeline(fill, &target, origin, note.map(|note| note.definition), &entry).await?;
        let table_definition =
            fill.spec().map(|spec| definition(spec, stage.columns.clone(), &recipe.keys.table)).transpose()?;
        match (&table_definition, &mut sink) {
            (Some(wanted), Some(sink)) if !self.warehouse.is_rehearsal() => {
                // Changed options apply, and `SHOW CREATE TABLE` should say so.
                sink.set_options(&wanted.options).await?
            }
            (Some(wanted), None) if target.stored.is_none() && target.write.sink != SinkKind::Blackhole => {
                let Some(created) = self.warehouse.create_table(&fill.sink, wanted).await? else {
                    return Ok(Attempt::Raced);
                };
                sink = created.table.map(|table| TableSink::new(table, &entry.progress_key, target.write.compression));
            }
            (Some(wanted), _) if target.stored.is_some() => {
                self.warehouse.rehearse_table(&fill.sink, Some(wanted));
            }
            (Some(wanted), _) => self.warehouse.store.put_declared_table(&fill.sink, &spec_of(wanted))?,
            (None, _) => {}
        }
        if self.warehouse.is_rehearsal() {
            self.warehouse.store.put_pipeline(&entry)?;
            return Ok(Attempt::Done(Some(report(fill, &entry, &target, &recipe, &stage).into_rows())));
        }
        let goal = fill.goal.unwrap_or(if self.shared.live { Goal::Follow } else { Goal::CatchUp });
        if goal != Goal::Replay && self.warns_of_suspension(&entry.name)? {
            let entry = PipelineEntry { state: STOPPED.into(), ..entry };
            fill.epoch.map_or_else(|| self.warehouse.store.put_pipeline(&entry), |_| Ok(()))?;
            return Ok(Attempt::Done(None));
        }
        if goal == Goal::Follow {
            self.keep_watch();
        }
        if self.shared.is_daemon && goal == Goal::Follow && fill.epoch.is_none() {
            self.shared.supervisor.call_off(&Errand::Start(entry.name.to_lowercase()));
        }
        let pipeline = Pipeline {
            is_resumed: fill.epoch.is_some(),
            basis: if goal == Goal::Follow { self.basis(fill, holder)? } else { Default::default() },
            entry,
            recipe: Arc::new(recipe),
            is_durable: sink.is_some(),
            sink: match sink {
                Some(sink) => Box::new(sink),
                None => Box::new(Blackhole::new(stage.columns)),
            },
            definition: stored_definition,
            checkpoint_interval: target.write.checkpoint_interval,
            goal,
            after_checkpoint: (goal == Goal::Follow).then(|| self.checkpoint_listener(&fill.sink)),
            warehouse: Arc::clone(&self.warehouse),
        };
        let run = if pipeline.goal == Goal::Replay {
            self.replay(pipeline).await
        } else {
            self.shared.supervisor.start(pipeline).await
        };
        run.map_err(Error::permanent)?;
        if goal != Goal::Follow {
            Box::pin(self.pipeline_ended(&fill.sink)).await.map_err(Error::permanent)?;
        }
        Ok(Attempt::Done(None))
    }

    pub(super) fn pipeline_entry(&self, fill: &Fill, target: &Target, source: String) -> Result<PipelineEntry> {
        let (sink, (name, progress_key)) = (fill.sink.clone(), target.pipeline_names(&fill.sink));
        if let Some(other) = self.warehouse.store.pipeline(&name)?.filter(|other| other.sink.key() != sink.key()) {
            return Err(Error::new(format!("the pipeline `{name}` already feeds the table `{}`", other.sink))
                .hint(format!(
                    "give this one another '{}', or first DROP PIPELINE {}",
                    NAME.key,
                    types::quote_name(&name)
                ))
                .at(target.options.span_of(&NAME)));
        }
        let (statement, epoch) = (Some(fill.statement.clone()), fill.epoch.unwrap_or_else(new_epoch));
        Ok(PipelineEntry {
            name,
            sink,
            progress_key,
            source,
            state: RUNNING.into(),
            error: None,
            statement,
            is_suspended: false,
            epoch,
        })
    }

    pub(super) fn identity(&self, pipeline: &str) -> Identity {
        let group = self.group.as_deref().unwrap_or(pipeline).to_lowercase();
        Identity { name: pipeline.into(), group, folder: self.warehouse.own_folder().join("claims") }
    }

    /// The other pipelines that feed the same table.
    pub(super) fn pipelines_beside(&self, pipeline: &PipelineEntry) -> Result<Vec<PipelineEntry>> {
        let mut others = self.warehouse.store.pipelines()?;
        others.retain(|other| other.sink.key() == pipeline.sink.key() && other.progress_key != pipeline.progress_key);
        Ok(others)
    }

    async fn plan_pipeline(
        &self,
        fill: &Fill,
        target: &Target,
        origin: Origin,
        earlier: Option<note::Definition>,
        entry: &PipelineEntry,
    ) -> Result<(Recipe, Stage, note::Definition)> {
        let name = &entry.name;
        let zone = self.pipeline_zone(earlier.as_ref(), name)?;
        earlier.iter().try_for_each(|earlier| check_same_meaning(earlier, &origin))?;
        let (source, literal) = (origin.name.clone(), origin.literal.clone());
        let mut input = self.input(origin, &target.options, fill.added(), &zone)?;
        input.pipeline = Some(self.identity(name));
        let input = Arc::new(input);
        inspect(&input.origin, name).await?;
        let logic = match fill.query() {
            Some(query) => query.normalized(),
            None => fill.added().iter().map(ToString::to_string).collect(),
        };
        let mut definition = note::Definition {
            zone: zone.name.to_string(),
            source,
            literal,
            logic: digest(&logic),
            source_columns: Vec::new(),
            source_key: None,
        };
        let same_source = earlier.as_ref().filter(|earlier| earlier.source == definition.source);
        definition.source_key = same_source.and_then(|earlier| earlier.source_key.clone());
        let is_edited = earlier.as_ref().is_some_and(|earlier| earlier.logic != definition.logic);
        if is_edited {
            tracing::warn!(
                "{name}: its query or added columns have changed; that affects later records, and stored rows stay as they are"
            );
        }
        let mut partition_by = partitions(fill, target);
        if target.kind() == Some(Kind::Iceberg) {
            partition_by =
                partition_by.iter().map(|name| freshet_storage::partition::source_column(name).into()).collect();
        }
        let (query, targets, declared) = (fill.query().cloned(), target.filled.clone(), fill.declared());
        let mut recipe = Recipe {
            source_columns: declared.clone(),
            declared,
            query,
            targets,
            partition_by,
            ..Recipe::new(Arc::clone(&input))
        };
        (recipe.shares_table, recipe.is_frozen) =
            (!self.pipelines_beside(entry)?.is_empty(), recipe.is_frozen || recipe.query.is_some());
        recipe.timestamp_digits.extend(fill.spec().map(|spec| timestamp_digits(&spec.columns)).unwrap_or_default());
        if recipe.is_frozen {
            let frozen = earlier.map(|earlier| earlier.frozen_columns()).unwrap_or_default();
            recipe.source_columns = match input.declared_columns() {
                Some(declared) => declared,
                None if !is_edited && !frozen.is_empty() => frozen,
                None => columns_for_query(&input, &frozen).await?,
            };
            definition.freeze(&types::relaxed(&recipe.source_columns));
        }
        settle_keys(&mut recipe, fill, target, &mut definition.source_key).await?;
        let stage = match recipe.is_frozen {
            true => recipe.first_stage(&target.columns).await?,
            false => stage_for_following(&mut recipe, &target.columns, self.warehouse.is_rehearsal()).await?,
        };
        Ok((recipe, stage, definition))
    }

    fn pipeline_zone(&self, earlier: Option<&note::Definition>, name: &str) -> Result<Zone> {
        let session = self.settings.zone()?;
        let Some(earlier) = earlier.filter(|earlier| earlier.zone != *session.name) else { return Ok(session) };
        tracing::warn!("{name}: it keeps the time zone that it was created with, {}", earlier.zone);
        Zone::parse(&earlier.zone)
            .map_err(|_| Error::new(format!("the pipeline's time zone `{}` is unknown", earlier.zone)))
    }
}

/// Refuses a server that is not set up to be followed, with what would mend that.
async fn inspect(origin: &Origin, pipeline: &str) -> Result<()> {
    let mut problems = Vec::new();
    for member in &origin.members {
        problems.extend(member.source.problems().await?);
    }
    for Problem { what, fix, .. } in problems.iter().filter(|problem| !problem.is_fatal) {
        tracing::warn!("{pipeline}: {what}; {fix}");
    }
    Problem::refuse(problems)
}

/// What a name means depends on which tables exist, and must not change under a pipeline.
fn check_same_meaning(earlier: &note::Definition, origin: &Origin) -> Result<()> {
    if earlier.source != origin.name || earlier.literal == origin.literal {
        return Ok(());
    }
    let meaning =
        |literal: &Option<String>| literal.as_ref().map_or("a pattern".into(), |table| format!("the table `{table}`"));
    Err(Error::new(format!(
        "`{}` used to stand for {}, and would now stand for {}",
        origin.name,
        meaning(&earlier.literal),
        meaning(&origin.literal)
    ))
    .hint("write the source's name in another way that says which is meant, such as in its own case or in brackets"))
}

fn partitions(fill: &Fill, target: &Target) -> Vec<String> {
    match (&target.stored, fill.spec()) {
        (Some(stored), _) => stored.definition.partition_by.clone(),
        (None, spec) => spec.iter().flat_map(|spec| &spec.partition_by).map(|column| column.text.clone()).collect(),
    }
}

fn report(fill: &Fill, entry: &PipelineEntry, target: &Target, recipe: &Recipe, stage: &Stage) -> Report {
    let mut report = Report::default();
    report.add("pipeline", &entry.name);
    report.add("source", &entry.source);
    recipe.input.origin.matched.iter().for_each(|table| report.add("matched", table));
    let age = if target.stored.is_some() { "existing" } else { "new" };
    let sink = target.kind().map_or("blackhole".into(), |kind| format!("{age} {kind} table"));
    report.add("sink", format!("{} ({sink})", entry.sink));
    report.add_columns(&stage.columns);
    if !recipe.keys.table.is_empty() {
        report.add("key", recipe.keys.table.join(", "));
    }
    if !recipe.partition_by.is_empty() {
        report.add("partitioned by", partitions(fill, target).join(", "));
    }
    let schema = if recipe.evolves() { "evolve" } else { "fixed schema" };
    let write = match (recipe.merges(), recipe.keys.table.is_empty()) {
        (false, _) => "append",
        (true, false) => "upsert by key",
        (true, true) => "add and remove whole rows",
    };
    let transform = if stage.transform.is_some() { " > transform" } else { "" };
    report.add(
        "dataflow",
        format!("read > decode > {schema}{transform} > {write} > commit every {:?}", target.write.checkpoint_interval),
    );
    stage.transform.iter().for_each(|transform| report.add_plan(&transform.description));
    report
}
