//! One pipeline's life in this process: its flows, one after another, with a wait after each outage.

use std::{
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use freshet_api::{Error, Result, progress::Advance, sink::Sink};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::{
    Activity,
    presence::{FAILED, RETRYING, RUNNING, STOPPED},
};
use crate::{
    catalog::{pipelines::PipelineEntry, warehouse::Warehouse},
    pipeline::{
        flow::{self, Break},
        memory::{Memory, Share},
        note::Definition,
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
    /// Whether it runs by its entry in the catalog, and not by a new statement.
    pub is_resumed: bool,
    pub basis: Basis,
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

/// Waits that double, from a quarter of a second up to a bound.
pub struct Backoff {
    next: Duration,
    longest: Duration,
}

impl Backoff {
    pub fn up_to(longest: Duration) -> Self {
        Self { next: Duration::from_millis(250), longest }
    }

    /// Returns `false` if `stop` ends the wait.
    pub async fn wait(&mut self, stop: &CancellationToken) -> bool {
        let wait = self.next;
        self.next = (wait * 2).min(self.longest);
        stop.run_until_cancelled(tokio::time::sleep(wait)).await.is_some()
    }
}

pub struct Run {
    pub pipeline: Pipeline,
    pub memory: Share,
    pub stop: CancellationToken,
    pub activity: Arc<Activity>,
    unacknowledged: Advance,
    acknowledging: Option<JoinHandle<()>>,
    /// Set from a transient failure until the next commit.
    outage: Option<Backoff>,
    is_retrying: bool,
}

impl Run {
    pub(super) fn new(pipeline: Pipeline, memory: Share, stop: CancellationToken) -> Self {
        let (activity, unacknowledged) = (Arc::new(Activity::new(&pipeline.entry.name)), Advance::new());
        Self { pipeline, memory, stop, activity, unacknowledged, acknowledging: None, outage: None, is_retrying: false }
    }

    /// Runs a pipeline that has an end, without a name that others see.
    pub async fn aside(pipeline: Pipeline, memory: &Arc<Memory>, stop: CancellationToken) -> Result<Arc<Activity>> {
        let mut run = Self::new(pipeline, memory.share(), stop);
        run.until_done().await.map(|()| run.activity)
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
        self.outage = None;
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

    pub fn source_answered(&mut self) {
        if std::mem::take(&mut self.is_retrying) {
            self.set_state(RUNNING, None);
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

    /// The state is only for people, so failing to store it stops nothing.
    fn set_state(&self, state: &str, error: Option<&Error>) {
        let (name, error) = (&self.pipeline.entry.name, error.map(Error::to_string));
        if let Err(error) = self.pipeline.warehouse.store.set_pipeline_state(name, state, error.as_deref()) {
            tracing::warn!("{name}: {}", error.message());
        }
    }

    async fn until_done(&mut self) -> Result<()> {
        loop {
            let (name, stop, started) = (self.pipeline.entry.name.clone(), self.stop.clone(), Instant::now());
            match flow::run(self).await {
                Ok(()) => return Ok(()),
                Err(Break::Fenced) if stop.is_cancelled() => return Ok(()),
                Err(Break::Fenced) => tracing::debug!("{name}: another writer committed first"),
                Err(Break::Failed(error))
                    if error.is_transient() && self.pipeline.goal == Goal::Follow && !stop.is_cancelled() =>
                {
                    tracing::warn!("{name}: {}; trying again", error.message());
                    self.set_state(RETRYING, Some(&error));
                    self.is_retrying = true;
                    self.activity.retries.fetch_add(1, Ordering::Relaxed);
                    self.outage.take_if(|_| started.elapsed() > Duration::from_secs(60));
                    if !self.outage.get_or_insert_with(|| Backoff::up_to(Duration::from_secs(10))).wait(&stop).await {
                        return Ok(());
                    }
                }
                Err(Break::Failed(error)) => return Err(error),
            }
        }
    }

    pub(super) async fn complete(mut self) -> Result<()> {
        let started = Instant::now();
        let result = self.until_done().await;
        if result.is_ok() {
            self.stop.clone().run_until_cancelled(self.pipeline.sink.settle()).await;
        }
        self.set_state(if result.is_ok() { STOPPED } else { FAILED }, result.as_ref().err());
        let (name, rows) = (self.pipeline.entry.name.clone(), self.activity.rows_committed.load(Ordering::Relaxed));
        tracing::info!(
            "{name}: {} committed in {:.1} s",
            count(rows, if self.pipeline.recipe.merges() { "change" } else { "row" }),
            started.elapsed().as_secs_f64()
        );
        self.acknowledge();
        if let Some(acknowledging) = self.acknowledging {
            let _ = tokio::time::timeout(LAST_ACKNOWLEDGEMENT, acknowledging).await;
        }
        result.map_err(|error| error.context(format_args!("pipeline `{name}`")))
    }
}

pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
