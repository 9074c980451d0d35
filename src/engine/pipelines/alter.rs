//! `ALTER PIPELINE`. A suspension is kept in the catalog. Any other request is committed to the table like progress, so
//! whichever process runs the pipeline next carries it out, and one that is running it is fenced.

use std::{
    sync::atomic::Ordering,
    time::{Duration, Instant},
};

use freshet_api::{Error, Result, error::some_of, sink::Restored};

use crate::{
    catalog::{pipelines::PipelineEntry, warehouse::pick},
    engine::{
        Session,
        fill::{Destination, Fill},
        session::Place,
    },
    pipeline::{
        note::{self, Note, Resnapshot},
        resnapshot::Reset,
        supervisor::{Errand, Goal, Pipeline, Run, count, presence},
    },
    sql::ast::{IfExists, Name, PipelineAction, Statement},
};

/// How long another process is given to stop a pipeline.
const PATIENCE: Duration = Duration::from_secs(30);

impl Session {
    pub(in crate::engine) fn pipeline_named(&self, name: &Name) -> Result<PipelineEntry> {
        let pipelines = self.warehouse.store.pipelines()?;
        let names = || pipelines.iter().map(|entry| &entry.name);
        let named =
            |name: String| pick(names(), &name).and_then(|own| pipelines.iter().find(|entry| entry.name == *own));
        // One that is named after its table is found as that table is, from the current database.
        let of_table = self
            .table_ref(name)
            .ok()
            .and_then(|table| named(table.to_string()).filter(|entry| entry.sink.key() == table.key()));
        let found = of_table.or_else(|| named(name.to_string()));
        // One that is named after a lake's table also goes by that table's last name, if no other does.
        let is_namesake = |entry: &&PipelineEntry| {
            entry.sink.catalog.is_some()
                && entry.name == entry.sink.to_string()
                && name.qualifiers.is_empty()
                && name.last.is(&entry.sink.table)
        };
        let namesakes: Vec<_> = pipelines.iter().filter(is_namesake).collect();
        found.or(if let [only] = namesakes[..] { Some(only) } else { None }).cloned().ok_or_else(|| {
            Error::new(format!("the pipeline `{name}` does not exist"))
                .hint(format!("the pipelines are {}", some_of(names())))
                .at(name.span())
        })
    }

    /// The statement that last started a pipeline, with a session like the one that ran it.
    pub(in crate::engine) fn recall_fill(&self, entry: &PipelineEntry) -> Result<(Self, Fill, Place)> {
        let stored = entry.statement.as_ref().ok_or_else(|| {
            Error::new(format!("the statement of the pipeline `{}` is not on record", entry.name))
                .hint("run it once first")
        })?;
        let (session, statement, place) = self.recall(stored, &format!("pipeline {}", entry.name))?;
        let fill = match statement {
            Statement::CreateTable(statement) => session.fill_of_new_table(*statement, &place),
            Statement::Insert(statement) => session.fill_of_insert(*statement, &place),
            _ => Err(Error::internal("a pipeline without a source")),
        };
        let mut fill = fill.map_err(|error| place.locate(error))?;
        if let Destination::NewTable { if_exists, .. } = &mut fill.into {
            *if_exists = IfExists::Keep;
        }
        Ok((session, fill, place))
    }

    pub(in crate::engine) async fn alter_pipeline(&self, name: &Name, action: PipelineAction) -> Result<()> {
        let entry = &self.pipeline_named(name)?;
        if self.warehouse.is_rehearsal() {
            return Ok(());
        }
        let goal = match action {
            PipelineAction::Suspend => return self.suspend(&entry.name).await,
            PipelineAction::Resume => return self.resume(entry).await,
            _ if presence::is_held(&self.warehouse, &entry.name) && self.has_one_writer(entry).await? => {
                self.suspend(&entry.name).await?;
                let outcome = match self.put_request(entry, action).await {
                    Ok(Some(Goal::Replay)) => self.run_again(entry, Some(Goal::Replay), false).await,
                    other => other.map(drop),
                };
                return outcome.and(self.resume(&self.pipeline_named(name)?).await);
            }
            action => self.put_request(entry, action).await?,
        };
        // The process that runs it holds its slot, and so has to carry the request out.
        if goal != Some(Goal::Replay)
            && !self.shared.live
            && (presence::is_running(&self.warehouse, entry)
                || (presence::has_daemon(&self.warehouse) && !entry.is_suspended))
            && self.reads_database(entry).await
        {
            return self.leave_to_others(entry).await;
        }
        self.run_again(entry, goal, true).await
    }

    async fn resume(&self, entry: &PipelineEntry) -> Result<()> {
        if presence::is_running(&self.warehouse, entry) {
            return Ok(());
        }
        // The daemon may hold the slot that it shares with others.
        if !self.shared.live && presence::has_daemon(&self.warehouse) {
            return self.leave_to_others(entry).await;
        }
        let _lock = presence::hold_lock(&self.warehouse, &entry.name)?;
        self.warehouse.store.set_pipeline_suspended(&entry.name, false)?;
        self.run_again(entry, None, false).await
    }

    /// Whether nothing can be committed beside the pipeline while it runs.
    async fn has_one_writer(&self, entry: &PipelineEntry) -> Result<bool> {
        let stored = self.warehouse.open_table(&entry.sink).await?;
        Ok(stored.is_some_and(|stored| stored.definition.kind == freshet_table::Kind::Hudi)
            || self.topic_of(entry).await?.is_some())
    }

    /// Returns the goal of the run that carries the action out.
    async fn put_request(&self, entry: &PipelineEntry, action: PipelineAction) -> Result<Option<Goal>> {
        match action {
            PipelineAction::Skip(position) => {
                match self.internal_of(entry).await?.exists() {
                    true => self.skip_in_inputs(entry, &position).await?,
                    false => self.request(entry, |note, _| skip(note, &position)).await?,
                }
                Ok(Some(Goal::Skip).filter(|_| !self.shared.live))
            }
            PipelineAction::Resnapshot(tables) if self.internal_of(entry).await?.exists() => {
                self.request_recomputing(entry, tables).await.map(|()| None)
            }
            PipelineAction::Resnapshot(_) if self.topic_of(entry).await?.is_some() => Err(Error::new(format!(
                "the pipeline `{}` writes to a topic, whose rows cannot be replaced",
                entry.name
            ))
            .hint("under another 'pipeline.name', its statement writes all rows again")),
            PipelineAction::Resnapshot(tables) => {
                if let Some(other) = self.warehouse.store.pipelines_beside(entry)?.first() {
                    return Err(Error::new(format!(
                        "the pipeline `{}` feeds `{}` too, and its rows would be removed",
                        other.name, entry.sink
                    ))
                    .hint("DROP TABLE it and run both statements again"));
                }
                self.warn_of_former_pipelines(entry).await?;
                self.request(entry, |note, restored| resnapshot(note, restored, tables.clone())).await.map(|()| None)
            }
            PipelineAction::ReplayRejected => Ok(Some(Goal::Replay)),
            PipelineAction::Suspend | PipelineAction::Resume => Ok(None),
        }
    }

    /// One that was dropped, or that the catalog has lost, would go on behind the rows that a resnapshot removes.
    async fn warn_of_former_pipelines(&self, entry: &PipelineEntry) -> Result<()> {
        let table = self.warehouse.open_table(&entry.sink).await?.and_then(|stored| stored.table);
        let Some(mut table) = table else { return Ok(()) };
        for other in table.progress_keys().await?.into_iter().filter(|other| *other != entry.progress_key) {
            tracing::warn!(
                "{}: the rows of the former pipeline `{other}` go too, and only under a new 'pipeline.name' would it write them again",
                entry.name
            );
        }
        Ok(())
    }

    /// Has a daemon start it unless it runs somewhere, and waits until it has caught up.
    async fn leave_to_others(&self, entry: &PipelineEntry) -> Result<()> {
        if !presence::is_running(&self.warehouse, entry) {
            self.warehouse.store.set_pipeline_state(&entry.name, presence::STOPPED, None)?;
            self.warehouse.store.set_pipeline_suspended(&entry.name, false)?;
        }
        if self.sink_if_any(entry).await?.is_some() { self.wait_for(entry).await } else { Ok(()) }
    }

    /// Returns once it has committed what it held, whichever process runs it.
    pub(in crate::engine) async fn suspend(&self, name: &str) -> Result<()> {
        let (supervisor, since) = (&self.shared.supervisor, Instant::now());
        self.warehouse.store.set_pipeline_suspended(name, true)?;
        supervisor.call_off(&Errand::Start(name.to_lowercase()));
        supervisor.stop_pipeline(name).await;
        while presence::is_held(&self.warehouse, name) {
            if since.elapsed() > PATIENCE {
                tracing::warn!("{name}: another process still runs it; a one-shot run goes on until it has caught up");
                break;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    }

    /// Commits a change of the pipeline's own state.
    pub(in crate::engine) async fn request(
        &self,
        entry: &PipelineEntry,
        change: impl Fn(&mut Note, &Restored) -> Result<()>,
    ) -> Result<()> {
        let mut sink = self.sink_of(entry).await?;
        if self.topic_of(entry).await?.is_some() {
            sink.claim().await?;
        }
        note::amend(&mut *sink, change).await
    }

    /// Runs a pipeline by the statement that last started it.
    async fn run_again(&self, entry: &PipelineEntry, goal: Option<Goal>, has_request: bool) -> Result<()> {
        if entry.statement.is_none() && goal != Some(Goal::Replay) {
            tracing::warn!(
                "the statement of the pipeline `{}` is not on record, so this takes effect when it next runs",
                entry.name
            );
            return Ok(());
        }
        let (session, fill, place) = self.recall_fill(entry)?;
        let _lock = presence::hold_lock(&self.warehouse, &entry.name)?;
        if goal != Some(Goal::Replay) {
            self.shared.supervisor.stop_pipeline(&entry.name).await;
        }
        session.fill(Fill { goal, has_request, ..fill }, &place).await.map(drop).map_err(|error| place.locate(error))
    }

    /// It runs beside the pipeline itself, if that is running: whichever commits second starts again.
    pub(in crate::engine) async fn replay(&self, pipeline: Pipeline) -> Result<()> {
        let (entry, input) = (pipeline.entry.clone(), &pipeline.recipe.input);
        let obstacle = if pipeline.recipe.merges() {
            Some("applies changes in their order, so an old one could undo a later one")
        } else if input.has_metadata() {
            Some("has METADATA columns, whose values are not kept with a rejected record")
        } else if self.warehouse.store.pipelines_beside(&entry)?.iter().any(|other| other.source == entry.source) {
            Some("shares its source and its table with another, whose rejected records look the same")
        } else {
            None
        };
        if let Some(obstacle) = obstacle {
            return Err(Error::new(format!("the pipeline `{}` {obstacle}", entry.name))
                .hint("RESNAPSHOT reads its whole source again"));
        }
        let supervisor = &self.shared.supervisor;
        let activity = Run::aside(pipeline, &supervisor.memory, supervisor.stop.child_token()).await?;
        let [rows, bad] =
            [&activity.rows_committed, &activity.rows_still_bad].map(|number| number.load(Ordering::Relaxed));
        tracing::info!(
            "{}: {} replayed, and {} left in `{}`",
            entry.name,
            count(rows, "row"),
            count(bad, "bad record"),
            entry.sink.rejected()
        );
        Ok(())
    }
}

pub(in crate::engine) fn skip(note: &mut Note, position: &str) -> Result<()> {
    let hint = match note.halts.last() {
        Some(halt) => format!("it stopped at '{}'", halt.position),
        None => "it has not stopped at any record".into(),
    };
    let halt = note.halts.iter_mut().find(|halt| halt.position == position.trim());
    halt.map(|halt| halt.is_skipped = true)
        .ok_or_else(|| Error::new(format!("the pipeline has not stopped at '{position}'")).hint(hint))
}

fn resnapshot(note: &mut Note, restored: &Restored, tables: Option<String>) -> Result<()> {
    Reset::new(tables.as_deref(), &restored.progress, &note.definition, &restored.columns)?;
    ask_for_resnapshot(note, tables);
    Ok(())
}

pub(in crate::engine) fn ask_for_resnapshot(note: &mut Note, mut tables: Option<String>) {
    // A request that still waits is not given up for this one.
    if note.resnapshot.as_ref().is_some_and(|earlier| !earlier.has_begun && earlier.tables != tables)
        && tables.take().is_some()
    {
        tracing::warn!("another RESNAPSHOT is still to be done, so all tables are read again");
    }
    note.resnapshot = Some(Resnapshot { tables, has_begun: false });
}
