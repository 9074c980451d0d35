//! One pipeline's life in this process: its flows, one after another, with a wait after each outage.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use freshet_api::{
    Result,
    group::{Membership, Share},
    progress::Advance,
    sink::Sink,
};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::{Activity, Retries};
use crate::{
    catalog::{pipelines::PipelineEntry, warehouse::Warehouse},
    pipeline::{
        flow::{self, Break},
        memory::{self, Memory},
        note::{Definition, digest},
        recipe::Recipe,
    },
};

/// How long a finished pipeline waits to tell its source's monitors.
const LAST_ACKNOWLEDGEMENT: Duration = Duration::from_secs(3);

/// A pipeline that is planned and whose table exists.
pub struct Pipeline {
    pub entry: PipelineEntry,
    pub recipe: Arc<Recipe>,
    pub sink: Box<dyn Sink>,
    /// Whether the sink keeps anything, and so whether rejected records and history are kept.
    pub is_durable: bool,
    pub definition: Definition,
    pub checkpoint_interval: Duration,
    pub goal: Goal,
    pub warehouse: Arc<Warehouse>,
    pub after_checkpoint: Option<Box<dyn Fn() + Send + Sync>>,
}

/// What a pipeline was planned from. While that is the same, its statement need not restart it.
#[derive(Clone, Default, PartialEq)]
pub struct Basis {
    /// The catalog or declared table that it reads. `None` stands for any.
    pub holder: Option<String>,
    pub digest: String,
}

/// What a pipeline is run for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goal {
    /// To go on until it is stopped.
    Follow,
    CatchUp,
    /// To get just past the record that it is to skip.
    Skip,
    /// To try its rejected records again, in place of reading its source.
    Replay,
}

pub struct Run {
    pub pipeline: Pipeline,
    pub memory: memory::Share,
    pub stop: CancellationToken,
    pub activity: Arc<Activity>,
    unacknowledged: Advance,
    acknowledging: Option<JoinHandle<()>>,
    pub retries: Retries,
    /// It outlasts a flow, so that starting another moves no split.
    membership: Option<Box<dyn Membership>>,
}

impl Run {
    pub(super) fn new(
        pipeline: Pipeline,
        memory: memory::Share,
        stop: CancellationToken,
        activity: Arc<Activity>,
    ) -> Self {
        let retries = Retries::new(&pipeline.warehouse, &pipeline.entry.name, &activity);
        Self {
            pipeline,
            memory,
            stop,
            activity,
            unacknowledged: Advance::new(),
            acknowledging: None,
            retries,
            membership: None,
        }
    }

    /// Runs a pipeline on behalf of another, which has `whole` for its activity.
    pub fn as_part(
        pipeline: Pipeline,
        memory: memory::Share,
        stop: CancellationToken,
        whole: &Activity,
    ) -> impl Future<Output = Result<()>> + use<> {
        let activity = Arc::new(whole.part(&pipeline.entry.name));
        let mut run = Self::new(pipeline, memory, stop, activity);
        async move { run.until_settled().await }
    }

    /// Runs a pipeline that has an end, without a name that others see.
    pub async fn aside(pipeline: Pipeline, memory: &Arc<Memory>, stop: CancellationToken) -> Result<Arc<Activity>> {
        let activity = Arc::new(Activity::new(&pipeline.entry.name));
        let mut run = Self::new(pipeline, memory.share(), stop, activity);
        run.until_done().await.map(|()| run.activity)
    }

    /// What it is to read as a member of its group, which it joins if need be. `None` stands for the whole source.
    pub async fn share(&mut self) -> Result<Option<Share>> {
        let Pipeline { entry, recipe, sink, goal, .. } = &mut self.pipeline;
        let is_member = recipe.input.options.is_shared && *goal == Goal::Follow;
        let Some(member) = recipe.input.origin.members.first().filter(|_| is_member) else { return Ok(None) };
        if self.membership.is_none() {
            let mark = digest(&format!("{}/{}", sink.restore().await?.table_id, entry.progress_key));
            self.membership = Some(Arc::clone(&member.source).join(&entry.name, &mark[..12])?);
        }
        let share = self.membership.as_ref().map(|membership| membership.share()).transpose()?;
        let count = share.as_ref().map_or(0, |share| share.splits.len() as u64);
        if self.activity.partitions.lock().replace(count).unwrap_or_default() != count {
            tracing::info!("{}: its share is {}", entry.name, self::count(count, "partition"));
        }
        Ok(share)
    }

    pub fn committed(&mut self, advance: Advance, rows: u64, rejected: u64) {
        self.activity.rows_committed.fetch_add(rows, Ordering::Relaxed);
        self.activity.rows_rejected.fetch_add(rejected, Ordering::Relaxed);
        let entry = &self.pipeline.entry;
        if rejected > 0 && self.pipeline.is_durable {
            tracing::warn!(
                "{}: {} set aside in `{}`",
                entry.name,
                count(rejected, "bad record"),
                entry.sink.rejected()
            );
        }
        self.retries.has_committed();
        self.pipeline.after_checkpoint.iter().for_each(|listener| listener());
        self.kept(advance);
    }

    /// Tells the sources of positions that are durable.
    pub fn kept(&mut self, advance: Advance) {
        // A query that reads once has no name to report under.
        self.unacknowledged.extend(advance.into_iter().filter(|_| !self.pipeline.entry.progress_key.is_empty()));
        if self.acknowledging.as_ref().is_none_or(JoinHandle::is_finished) {
            self.acknowledge();
        }
    }

    fn acknowledge(&mut self) {
        let (advance, name) = (std::mem::take(&mut self.unacknowledged), self.pipeline.entry.name.clone());
        let (members, earlier) = (self.pipeline.recipe.input.origin.members.clone(), self.acknowledging.take());
        self.acknowledging = Some(tokio::spawn(async move {
            if let Some(earlier) = earlier {
                let _ = earlier.await;
            }
            for member in members.into_iter().filter(|_| !advance.is_empty()) {
                if let Err(error) = member.source.acknowledge(&name, &advance).await {
                    tracing::warn!("{name}: {}", error.message());
                }
            }
        }));
    }

    async fn until_done(&mut self) -> Result<()> {
        loop {
            let outcome = flow::run(self).await;
            // A member that cannot go on leaves its share to those who can.
            let is_over = self.stop.is_cancelled() || !matches!(outcome, Err(Break::Fenced));
            if let Some(membership) = self.membership.take_if(|_| is_over) {
                *self.activity.partitions.lock() = Some(0);
                membership.leave().await;
            }
            if let Some(result) = self.retries.after(outcome, self.pipeline.goal, &self.stop).await {
                return result;
            }
        }
    }

    async fn until_settled(&mut self) -> Result<()> {
        let result = self.until_done().await;
        if result.is_ok() {
            self.stop.clone().run_until_cancelled(self.pipeline.sink.settle()).await;
        }
        self.acknowledge();
        if let Some(acknowledging) = self.acknowledging.take() {
            let _ = tokio::time::timeout(LAST_ACKNOWLEDGEMENT, acknowledging).await;
        }
        result
    }

    pub(super) async fn complete(mut self) -> Result<()> {
        let result = self.until_settled().await;
        self.retries.end(result, if self.pipeline.recipe.merges() { "change" } else { "row" })
    }
}

pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
