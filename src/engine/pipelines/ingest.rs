//! Plans a pipeline, creates its table, and starts it.

use std::sync::Arc;

use freshet_api::{
    Error, Result,
    change::Matching,
    source::{Identity, Problem},
    types::{self, Zone},
};
use freshet_table::Kind;

use super::{
    feeds::Feeds,
    follow::origin_of,
    roles::{check_shareable, check_unshared},
    sinks::Earlier,
};
use crate::{
    catalog::pipelines::{PipelineEntry, new_epoch},
    engine::{
        Session,
        fill::{Attempt, Feed, Fill, Target},
        keys::settle_keys,
        session::Report,
    },
    pipeline::{
        input::{Origin, timestamp_digits},
        note::{self, digest},
        options::{NAME, SinkKind},
        recipe::{Recipe, Stage},
        sample::{columns_for_query, stage_for_following},
        supervisor::{
            Activity, Errand, Goal, Pipeline, Role, Ticket,
            presence::{RUNNING, STOPPED},
        },
        transform::Transform,
    },
    stateful::Entry,
};

/// A pipeline that works on each record alone.
struct Stateless {
    recipe: Recipe,
    stage: Stage,
    definition: note::Definition,
    /// That of the sink, which need not replace rows by it.
    key: Vec<String>,
}

impl Session {
    /// A pipeline that has kept state goes on doing so, whatever its query becomes, so that an edit replaces its rows.
    pub(in crate::engine) async fn start_pipeline(
        &self,
        fill: &Fill,
        mut target: Target,
        feeds: Feeds,
    ) -> Result<Attempt> {
        let entry = self.pipeline_entry(fill, &target, feeds.names())?;
        let earlier = self.earlier_runs(&mut target, &entry).await?;
        let table = target.stored.as_ref().and_then(|stored| stored.table.as_ref());
        let was_stateful = Entry::read(&earlier.progress)?.is_some() || self.internal(&entry, table).exists();
        feeds.check_lookup_times(fill);
        if let ([(_, followed)], false) = (&feeds.followed[..], was_stateful) {
            let (origin, stored) =
                (origin_of(fill, &target, followed)?, earlier.note.as_ref().map(|note| &note.definition));
            if let Some(planned) = self.plan_pipeline((fill, &target, &entry), origin, &feeds, stored).await? {
                return self.ingest(fill, target, &feeds, (entry, earlier), planned).await;
            }
        }
        let query = fill.query().ok_or_else(|| {
            Error::new(format!(
                "the pipeline `{}` has kept the result of a query, which AS TABLE cannot go on from",
                entry.name
            ))
            .hint("write AS SELECT * FROM, or DROP TABLE it to start anew")
            .at(fill.name.span())
        })?;
        check_unshared(fill, &target, &feeds)?;
        Box::pin(self.ingest_stateful((fill, query), target, feeds, (entry, earlier))).await
    }

    async fn ingest(
        &self,
        fill: &Fill,
        mut target: Target,
        feeds: &Feeds,
        (entry, earlier): (PipelineEntry, Earlier),
        planned: Stateless,
    ) -> Result<Attempt> {
        let (looked_up, report) =
            (feeds.looked_up.iter().map(|(name, _)| name.clone()), report(fill, &entry, &target, &planned)?);
        self.await_snapshots(fill, &looked_up.collect::<Vec<_>>(), earlier.progress.is_empty()).await?;
        let Stateless { recipe, stage, definition, key } = planned;
        let Some(sink) = self.open_sink((fill, &mut target, &entry), &stage.columns, &key, &recipe.input.zone).await?
        else {
            return Ok(Attempt::Raced);
        };
        if self.warehouse.is_rehearsal() {
            self.warehouse.store.put_pipeline(&entry)?;
            return Ok(Attempt::Done(Some(report.into_rows())));
        }
        let role = match recipe.input.options.is_shared {
            true => Role::Peer,
            false => self.candidacy((fill, &target, &entry), &definition, feeds.has_database()),
        };
        let Some(ticket) = self.ticket(fill, &entry, recipe.input.origin.holder(), role)? else {
            return Ok(Attempt::Done(None));
        };
        let goal = ticket.goal;
        let pipeline = Pipeline {
            entry,
            recipe: Arc::new(recipe),
            is_durable: target.write.sink != SinkKind::Blackhole,
            sink,
            definition,
            checkpoint_interval: target.write.checkpoint_interval,
            goal,
            after_checkpoint: (goal == Goal::Follow).then(|| self.checkpoint_listener(&fill.sink)),
            warehouse: Arc::clone(&self.warehouse),
        };
        let run = match goal {
            Goal::Replay => self.replay(pipeline).await,
            _ => self.shared.supervisor.start_pipeline(ticket, pipeline).await,
        };
        self.after_start(fill, goal, run).await
    }

    /// `None` for a pipeline that stays suspended. `holder` is that of its basis, and `role` is for a daemon.
    pub(in crate::engine) fn ticket(
        &self,
        fill: &Fill,
        entry: &PipelineEntry,
        holder: Option<String>,
        role: Role,
    ) -> Result<Option<Ticket>> {
        let goal = fill.goal.unwrap_or(if self.shared.live { Goal::Follow } else { Goal::CatchUp });
        if goal != Goal::Replay && self.warns_of_suspension(&entry.name)? {
            let entry = PipelineEntry { state: STOPPED.into(), ..entry.clone() };
            return fill.epoch.map_or_else(|| self.warehouse.store.put_pipeline(&entry), |_| Ok(())).map(|()| None);
        }
        if goal == Goal::Follow {
            self.keep_watch();
        }
        if self.shared.is_daemon && goal == Goal::Follow && fill.epoch.is_none() {
            self.shared.supervisor.call_off(&Errand::Start(entry.name.to_lowercase()));
        }
        Ok(Some(Ticket {
            entry: entry.clone(),
            goal,
            is_resumed: fill.epoch.is_some(),
            basis: if goal == Goal::Follow { self.basis(fill, holder)? } else { Default::default() },
            activity: Arc::new(Activity::new(&entry.name)),
            role: if self.shared.is_daemon && goal == Goal::Follow { role } else { Role::Independent },
        }))
    }

    pub(in crate::engine) async fn after_start(&self, fill: &Fill, goal: Goal, run: Result<()>) -> Result<Attempt> {
        run.map_err(Error::permanent)?;
        if goal != Goal::Follow {
            Box::pin(self.pipeline_ended(&fill.sink)).await.map_err(Error::permanent)?;
        }
        Ok(Attempt::Done(None))
    }

    pub(in crate::engine) fn pipeline_entry(
        &self,
        fill: &Fill,
        target: &Target,
        source: String,
    ) -> Result<PipelineEntry> {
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

    pub(in crate::engine) fn identity(&self, pipeline: &str) -> Identity {
        let group = self.group.as_deref().unwrap_or(pipeline).to_lowercase();
        Identity { name: pipeline.into(), group, folder: self.warehouse.own_folder().join("claims") }
    }

    /// `None` if its query keeps state.
    async fn plan_pipeline(
        &self,
        (fill, target, entry): (&Fill, &Target, &PipelineEntry),
        origin: Origin,
        feeds: &Feeds,
        earlier: Option<&note::Definition>,
    ) -> Result<Option<Stateless>> {
        let name = &entry.name;
        let zone = self.pipeline_zone(earlier, name)?;
        earlier.iter().try_for_each(|earlier| check_same_meaning(earlier, &origin))?;
        let (source, literal) = (origin.name.clone(), origin.literal.clone());
        let mut input = self.input(origin, &target.options, fill.added(), &zone)?;
        input.pipeline = Some(self.identity(name));
        let input = Arc::new(input);
        let logic = match fill.query() {
            Some(query) => query.normalized(),
            None => fill.added().iter().map(ToString::to_string).collect(),
        };
        let mut definition = note::Definition {
            zone: zone.name.to_string(),
            source,
            literal,
            is_bare: matches!(&fill.from, Feed::Table { name, .. } if name.qualifiers.is_empty()),
            logic: digest(&logic),
            ..note::Definition::default()
        };
        let same_source = earlier.filter(|earlier| earlier.source == definition.source);
        definition.source_key = same_source.and_then(|earlier| earlier.source_key.clone());
        let is_edited = earlier.is_some_and(|earlier| earlier.logic != definition.logic);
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
            is_hudi: target.kind() == Some(Kind::Hudi),
            dimensions: self.dimensions(feeds, earlier, &mut definition)?,
            ..Recipe::new(Arc::clone(&input))
        };
        (recipe.shares_table, recipe.is_frozen) =
            (!self.warehouse.store.pipelines_beside(entry)?.is_empty(), recipe.is_frozen || recipe.query.is_some());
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
        if let Some(selection) = recipe.selection()
            && !Transform::can_run(&input, &input.raw_columns(&recipe.source_columns), selection).await?
        {
            return Ok(None);
        }
        // Before the source is asked for its key, which may take a record that has yet to come.
        check_shareable(fill, target, &recipe)?;
        inspect(&input.origin, name).await?;
        settle_keys(&mut recipe, fill, target, &mut definition.source_key).await?;
        check_shareable(fill, target, &recipe)?;
        let (key, changing) = (recipe.keys.table.clone(), format!("the rows of `{}` can change", input.origin.name));
        recipe.keys.table = target.matching_key(fill, &key, recipe.is_change_stream().then_some(&*changing))?;
        // Where the source cannot tell which rows of the sink a change replaces, internal tables keep them.
        let has_changes = recipe.query.is_some() && recipe.is_change_stream();
        let (needs_old_rows, is_enriched) =
            (has_changes && target.needs_old_rows()?, has_changes && !recipe.dimensions.is_empty());
        if needs_old_rows && (recipe.has_only_upserts() || input.origin.sends_upserts()) {
            return Ok(None);
        }
        let stage = match recipe.is_frozen {
            true => recipe.first_stage(&target.columns).await,
            false => stage_for_following(&mut recipe, &target.columns, self.warehouse.is_rehearsal()).await,
        };
        if is_enriched && (stage.is_err() || recipe.keys.table.is_empty()) {
            return Ok(None);
        }
        let stage = stage?;
        if needs_old_rows && stage.matching(&recipe)? != (Matching::Row { ignored: Vec::new() }) {
            return Ok(None);
        }
        let is_new = |column: &&&str| earlier.is_some() && types::find(&target.columns, column).is_none();
        if let Some(column) = input.origin_columns().iter().find(is_new).filter(|_| recipe.query.is_none()) {
            tracing::warn!("{name}: stored rows read NULL in `{column}`, until ALTER PIPELINE .. RESNAPSHOT");
        }
        if is_edited {
            tracing::warn!(
                "{name}: its query or added columns have changed; that affects later records, and stored rows stay as they are"
            );
        }
        Ok(Some(Stateless { recipe, stage, definition, key }))
    }

    pub(in crate::engine) fn pipeline_zone(&self, earlier: Option<&note::Definition>, name: &str) -> Result<Zone> {
        let session = self.settings.zone()?;
        let Some(earlier) = earlier.filter(|earlier| earlier.zone != *session.name) else { return Ok(session) };
        tracing::warn!("{name}: it keeps the time zone that it was created with, {}", earlier.zone);
        Zone::parse(&earlier.zone)
            .map_err(|_| Error::new(format!("the pipeline's time zone `{}` is unknown", earlier.zone)))
    }
}

/// Refuses a server that is not set up to be followed, with what would mend that.
pub(in crate::engine) async fn inspect(origin: &Origin, pipeline: &str) -> Result<()> {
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
pub(in crate::engine) fn check_same_meaning(earlier: &note::Definition, origin: &Origin) -> Result<()> {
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

fn report(fill: &Fill, entry: &PipelineEntry, target: &Target, planned: &Stateless) -> Result<Report> {
    let Stateless { recipe, stage, key, .. } = planned;
    let mut report = Report::default();
    report.add("pipeline", &entry.name);
    report.add("source", &entry.source);
    recipe.input.origin.matched.iter().for_each(|table| report.add("matched", table));
    recipe.dimensions.iter().for_each(|table| report.add("looks up", &table.name));
    report.add("sink", format!("{} ({})", entry.sink, target.describe()?));
    report.add_columns(&stage.columns);
    if !key.is_empty() {
        report.add("key", key.join(", "));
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
    if recipe.input.options.is_shared {
        report.add("assignment", "partitions are shared through a consumer group");
    }
    let transform = if stage.transform.is_some() { " > transform" } else { "" };
    report.add(
        "dataflow",
        format!("read > decode > {schema}{transform} > {write} > commit every {:?}", target.write.checkpoint_interval),
    );
    stage.transform.iter().for_each(|transform| report.add_plan(&transform.description));
    Ok(report)
}
