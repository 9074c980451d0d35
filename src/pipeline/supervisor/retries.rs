//! What becomes of a pipeline when a run of it is cut short, and the state that people see of that.

use std::{
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use freshet_api::{Error, Result};
use tokio_util::sync::CancellationToken;

use super::{
    Activity, Goal, count,
    presence::{FAILED, RETRYING, RUNNING, STOPPED},
};
use crate::{catalog::warehouse::Warehouse, pipeline::flow::Break};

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

pub struct Retries {
    warehouse: Arc<Warehouse>,
    name: String,
    activity: Arc<Activity>,
    started: Instant,
    run_started: Instant,
    /// Set from a transient failure until the next commit.
    outage: Option<Backoff>,
    is_retrying: bool,
}

impl Retries {
    pub fn new(warehouse: &Arc<Warehouse>, name: &str, activity: &Arc<Activity>) -> Self {
        let (warehouse, name, activity, now) =
            (Arc::clone(warehouse), name.into(), Arc::clone(activity), Instant::now());
        Self { warehouse, name, activity, started: now, run_started: now, outage: None, is_retrying: false }
    }

    pub fn has_committed(&mut self) {
        self.outage = None;
    }

    pub fn has_recovered(&mut self) {
        if std::mem::take(&mut self.is_retrying) {
            self.set_state(RUNNING, None);
        }
    }

    /// The state is only for people, so failing to store it stops nothing.
    pub(super) fn set_state(&self, state: &str, error: Option<&Error>) {
        let error = error.map(Error::to_string);
        if let Err(error) = self.warehouse.store.set_pipeline_state(&self.name, state, error.as_deref()) {
            tracing::warn!("{}: {}", self.name, error.message());
        }
    }

    /// The pipeline's result, or `None` once it is time for another run.
    pub async fn after(
        &mut self,
        outcome: Result<(), Break>,
        goal: Goal,
        stop: &CancellationToken,
    ) -> Option<Result<()>> {
        match outcome {
            Ok(()) => return Some(Ok(())),
            Err(Break::Fenced) if stop.is_cancelled() => return Some(Ok(())),
            Err(Break::Fenced) => tracing::debug!("{}: another writer committed first", self.name),
            Err(Break::Failed(error)) if error.is_transient() && goal == Goal::Follow && !stop.is_cancelled() => {
                tracing::warn!("{}: {}; trying again", self.name, error.message());
                self.set_state(RETRYING, Some(&error));
                self.is_retrying = true;
                self.activity.retries.fetch_add(1, Ordering::Relaxed);
                self.outage.take_if(|_| self.run_started.elapsed() > Duration::from_secs(60));
                if !self.outage.get_or_insert_with(|| Backoff::up_to(Duration::from_secs(10))).wait(stop).await {
                    return Some(Ok(()));
                }
            }
            Err(Break::Failed(error)) => return Some(Err(error)),
        }
        self.run_started = Instant::now();
        None
    }

    /// Reports how it has ended. `noun` is what it commits.
    pub fn end(&self, result: Result<()>, noun: &str) -> Result<()> {
        self.set_state(if result.is_ok() { STOPPED } else { FAILED }, result.as_ref().err());
        let rows = count(self.activity.rows_committed.load(Ordering::Relaxed), noun);
        tracing::info!("{}: {rows} committed in {:.1} s", self.name, self.started.elapsed().as_secs_f64());
        result.map_err(|error| error.context(format_args!("pipeline `{}`", self.name)))
    }
}
