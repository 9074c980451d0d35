//! A stateful pipeline's life in this process: the pipelines that land its inputs, and a checkpoint after each of theirs.

use std::{sync::Arc, time::Duration};

use freshet_api::{
    Error, Result,
    progress::Advance,
    sink::{Outcome, Sink},
    source::Identity,
};
use tokio::{sync::Notify, task::JoinSet};
use tokio_util::sync::CancellationToken;

use super::{Blueprint, Compiled, Entry, Input, Internal, Output, checkpoint::Committed};
use crate::{
    catalog::{pipelines::PipelineEntry, warehouse::Warehouse},
    pipeline::{
        flow::Break,
        memory::Memory,
        note::{self, Definition, Note, Resnapshot},
        resnapshot::Reset,
        supervisor::{Activity, Goal, Pipeline, Retries, Run, presence},
    },
};

/// The bounds of how often it looks for commits that it is not told of.
const PAUSES: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(1)];

pub struct Stateful {
    pub entry: PipelineEntry,
    pub warehouse: Arc<Warehouse>,
    pub sink: Box<dyn Sink>,
    pub output: Output,
    /// As [`Entry::is_guest`].
    pub is_guest: bool,
    pub definition: Definition,
    pub blueprint: Blueprint,
    pub inputs: Vec<Input>,
    pub internal: Internal,
    /// The name under which it pins its inputs.
    pub reader: String,
    pub lifetime: Option<Duration>,
    pub checkpoint_interval: Duration,
    pub goal: Goal,
    pub activity: Arc<Activity>,
    pub after_checkpoint: Option<Box<dyn Fn() + Send + Sync>>,
    pub identity: Identity,
    /// The inputs whose expired rows have left their files, each with the version that did it.
    pub owes_vacuum: Vec<(String, u64)>,
}

impl Stateful {
    pub async fn complete(mut self, memory: Arc<Memory>, stop: CancellationToken) -> Result<()> {
        let (mut retries, _share) = (Retries::new(&self.warehouse, &self.entry.name, &self.activity), memory.share());
        let result = loop {
            let outcome = self.attempt(&memory, &stop, &mut retries).await;
            if let Some(result) = retries.after(outcome, self.goal, &stop).await {
                break result;
            }
        };
        if result.is_ok() {
            stop.run_until_cancelled(self.sink.settle()).await;
        }
        let result = if self.output.is_blackhole { result.and(self.internal.remove_this_run()) } else { result };
        retries.end(result, "change")
    }

    /// The pipeline that lands each outside source.
    pub fn landings(&self, goal: Goal, after_checkpoint: &Arc<Notify>) -> Vec<Pipeline> {
        let pipeline = |input: &Input| {
            let (landing, listener) = (input.landing.as_ref()?, Arc::clone(after_checkpoint));
            Some(Pipeline {
                entry: self.entry.clone(),
                recipe: Arc::clone(&landing.recipe),
                sink: Box::new(input.sink()),
                is_durable: !self.output.is_blackhole,
                definition: landing.definition.clone(),
                checkpoint_interval: self.checkpoint_interval,
                goal,
                warehouse: Arc::clone(&self.warehouse),
                after_checkpoint: Some(Box::new(move || listener.notify_one())),
            })
        };
        self.inputs.iter().filter_map(pipeline).collect()
    }

    fn start_landings(
        &self,
        goal: Goal,
        landed: &Arc<Notify>,
        memory: &Arc<Memory>,
        stop: &CancellationToken,
    ) -> JoinSet<Result<()>> {
        let start = |pipeline| Run::as_part(pipeline, memory.share(), stop.clone(), &self.activity);
        self.landings(goal, landed).into_iter().map(start).collect()
    }

    async fn restore(&mut self) -> Result<(Compiled, Committed), Break> {
        self.sink.claim().await?;
        let restored = self.sink.restore().await?;
        let (entry, mut note) = (Entry::read(&restored.progress)?, Note::read(restored.note)?.unwrap_or_default());
        *self.activity.tally.lock() = Some((&note).into());
        for input in &mut self.inputs {
            input.table.catch_up().await?;
            entry.iter().filter(|_| note.resnapshot.is_none()).try_for_each(|entry| input.check_kept(entry))?;
            input.outline.columns = input.outline.columns_in(&input.table);
        }
        let compiled =
            self.blueprint.compile(&self.inputs.iter().map(|input| &input.outline).collect::<Vec<_>>()).await?;
        // The query's columns are fixed from now on, even if no record comes before a crash.
        let mut has_changed = std::mem::replace(&mut note.definition, self.definition.clone()) != self.definition;
        if let Some(request) = note.resnapshot.as_mut().filter(|request| !request.has_begun) {
            let is_lossy = entry.as_ref().is_some_and(|entry| entry.has_expired);
            self.pass_on(request.tables.as_deref().filter(|_| !is_lossy)).await?;
            (request.has_begun, has_changed) = (true, true);
        }
        if has_changed && note::commit(&mut *self.sink, restored.columns.clone(), &mut note).await? == Outcome::Fenced {
            return Err(Break::Fenced);
        }
        Ok((compiled, Committed { columns: restored.columns, progress: restored.progress, note, entry }))
    }

    /// Asks the landings that have one of `tables` to read it again.
    async fn pass_on(&self, tables: Option<&str>) -> Result<()> {
        for input in self.inputs.iter().filter(|input| input.landing.is_some()) {
            note::amend(&mut input.sink(), |note, restored| {
                if Reset::new(tables, &restored.progress, &note.definition, &restored.columns).is_ok() {
                    note.resnapshot = Some(Resnapshot { tables: tables.map(String::from), has_begun: false });
                }
                Ok(())
            })
            .await?;
        }
        Ok(())
    }

    async fn attempt(
        &mut self,
        memory: &Arc<Memory>,
        stop: &CancellationToken,
        retries: &mut Retries,
    ) -> Result<(), Break> {
        let (compiled, mut last) = self.restore().await?;
        let (landed, is_under_way) = (Arc::new(Notify::new()), self.current(&compiled, &last).is_some());
        retries.has_recovered();
        // A new result waits for all that the sources hold, and so for their snapshots.
        if self.goal != Goal::Follow || !is_under_way {
            let goal = if self.goal == Goal::Follow { Goal::CatchUp } else { self.goal };
            let failures = failures(self.start_landings(goal, &landed, memory, stop)).await;
            if is_under_way || (!stop.is_cancelled() && failures.len() <= self.halted_landings().await?) {
                while self.checkpoint(&compiled, &mut last, memory).await? && self.has_expired_rows() {}
            }
            failures.into_iter().next().map_or(Ok(()), Err)?;
        }
        if self.goal != Goal::Follow || stop.is_cancelled() {
            return Ok(());
        }
        let end = stop.child_token();
        let (mut landings, _ended) =
            (self.start_landings(Goal::Follow, &landed, memory, &end), end.clone().drop_guard());
        let followed = self.follow((&compiled, &mut last), &mut landings, &landed, memory, stop).await;
        end.cancel();
        let failures = failures(landings).await;
        let failure = followed?.or(failures.into_iter().next());
        self.checkpoint(&compiled, &mut last, memory).await?;
        failure.map_or(Ok(()), |error| Err(error.into()))
    }

    /// Their files go once a further checkpoint no longer pins them.
    fn has_expired_rows(&self) -> bool {
        !self.owes_vacuum.is_empty()
    }

    /// How many have stopped at a record, and so have all that came before it.
    async fn halted_landings(&self) -> Result<usize> {
        let mut count = 0;
        for input in self.inputs.iter().filter(|input| input.landing.is_some()) {
            count +=
                usize::from(Note::read(input.sink().restore().await?.note)?.is_some_and(|note| !note.halts.is_empty()));
        }
        Ok(count)
    }

    /// Goes on until it is stopped or a landing ends, and returns that one's failure.
    async fn follow(
        &mut self,
        (compiled, last): (&Compiled, &mut Committed),
        landings: &mut JoinSet<Result<()>>,
        landed: &Notify,
        memory: &Memory,
        stop: &CancellationToken,
    ) -> Result<Option<Error>, Break> {
        let is_told = self.inputs.iter().all(|input| input.landing.is_some());
        let pause = if is_told { PAUSES[1] } else { (self.checkpoint_interval / 2).clamp(PAUSES[0], PAUSES[1]) };
        let mut nudged_at = presence::last_nudge(&self.warehouse, &self.entry.name);
        loop {
            let began = tokio::time::Instant::now();
            let has_committed = self.checkpoint(compiled, last, memory).await?;
            // Whoever has left a request in the sink nudges.
            let nudge = presence::last_nudge(&self.warehouse, &self.entry.name);
            if std::mem::replace(&mut nudged_at, nudge) != nudge
                && self.sink.bookmark(&Advance::new()).await? == Outcome::Fenced
            {
                return Err(Break::Fenced);
            }
            let pause = if has_committed { pause.max(self.checkpoint_interval / 2) } else { pause };
            tokio::select! {
                () = stop.cancelled() => return Ok(None),
                Some(ended) = landings.join_next() => return Ok(ended.map_err(Error::from).flatten().err()),
                () = landed.notified() => {}
                () = tokio::time::sleep_until(began + pause) => {}
            }
        }
    }
}

async fn failures(mut landings: JoinSet<Result<()>>) -> Vec<Error> {
    let mut failures = Vec::new();
    while let Some(ended) = landings.join_next().await {
        failures.extend(ended.map_err(Error::from).flatten().err());
    }
    failures
}
