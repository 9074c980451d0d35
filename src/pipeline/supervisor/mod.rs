//! Starts and stops the pipelines of this process, and the work that goes on beside them.

mod activity;
pub mod presence;
mod retries;
mod run;
mod standby;

use std::{
    collections::HashMap,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
};

use freshet_api::{Error, Result};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub use self::{
    activity::{Activity, Tally},
    retries::{Backoff, Retries},
    run::{Basis, Goal, Pipeline, Run, count},
    standby::{Candidacy, Role},
};
use super::memory::Memory;
use crate::catalog::{pipelines::PipelineEntry, warehouse::Warehouse};

/// Under which name and for what a pipeline is to run.
pub struct Ticket {
    pub entry: PipelineEntry,
    pub goal: Goal,
    /// Whether it runs by its entry in the catalog, and not by a new statement.
    pub is_resumed: bool,
    pub basis: Basis,
    pub activity: Arc<Activity>,
    pub role: Role,
}

/// A pipeline that has been started here, and may have ended since.
#[derive(Clone)]
pub struct Started {
    pub entry: PipelineEntry,
    pub goal: Goal,
    pub basis: Basis,
    pub activity: Arc<Activity>,
    pub stop: CancellationToken,
    done: CancellationToken,
    /// Whether a daemon has looked into why it has ended.
    pub is_examined: Arc<AtomicBool>,
}

impl Started {
    pub fn is_done(&self) -> bool {
        self.done.is_cancelled()
    }

    pub fn is_going_on(&self) -> bool {
        !self.is_done() && !self.stop.is_cancelled()
    }
}

/// Work in the background on behalf of an entry of the catalog.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Errand {
    /// Tries to start the pipeline that has this name in lower case.
    Start(String),
    /// Sees whether it has failed for lack of its source.
    Examine(String),
    /// Looks for the new tables of the mirror with this key.
    Mirror(String),
}

pub struct Supervisor {
    pub memory: Arc<Memory>,
    pub stop: CancellationToken,
    /// Where its work runs, if not on the caller's threads.
    pub home: OnceLock<Handle>,
    tasks: TaskTracker,
    started: Mutex<HashMap<String, Started>>,
    /// Each with the epoch of its entry, if it has one, and a token that is cancelled when it is to end or has ended.
    errands: Mutex<HashMap<Errand, (Option<i64>, CancellationToken)>>,
    failures: Arc<AtomicUsize>,
    /// Set when another daemon has taken a pipeline over, for which this one should then stand by.
    pub has_yielded: Arc<AtomicBool>,
}

impl Supervisor {
    pub fn new(memory_limit: usize) -> Self {
        let (memory, tasks) = (Arc::new(Memory::new(memory_limit)), TaskTracker::new());
        tasks.close();
        let (stop, home, started, errands, failures, has_yielded) = Default::default();
        Self { memory, stop, home, tasks, started, errands, failures, has_yielded }
    }

    pub fn threads(&self) -> Handle {
        self.home.get().cloned().unwrap_or_else(Handle::current)
    }

    pub async fn start_pipeline(&self, ticket: Ticket, pipeline: Pipeline) -> Result<()> {
        let (warehouse, activity) = (Arc::clone(&pipeline.warehouse), Arc::clone(&ticket.activity));
        self.start(&warehouse, ticket, |stop| Run::new(pipeline, self.memory.share(), stop, activity).complete()).await
    }

    /// Starts a pipeline in place of any of its name. One that follows its source is left running, and any other
    /// is waited for. `run` is given what stops it.
    pub async fn start<Work: Future<Output = Result<()>> + Send + 'static>(
        &self,
        warehouse: &Arc<Warehouse>,
        Ticket { entry, goal, is_resumed, basis, activity, role }: Ticket,
        run: impl FnOnce(CancellationToken) -> Work,
    ) -> Result<()> {
        let (name, store) = (entry.name.clone(), &warehouse.store);
        let lock = presence::hold_lock(warehouse, &name)?;
        match self.stop_pipeline(&name).await {
            Some(earlier) if earlier.source != entry.source => {
                tracing::warn!("{name}: this statement replaces the running pipeline; set 'pipeline.name' to run both");
            }
            _ => {}
        }
        if is_resumed {
            store.update_pipeline(&entry)?
        } else {
            store.put_pipeline(&entry)?
        }
        let (stop, done) = (self.stop.child_token(), CancellationToken::new());
        let run = Box::pin(run(stop.clone()));
        if goal == Goal::Follow && matches!(role, Role::Independent) {
            tracing::info!("{name}: running");
        }
        let (warehouse, has_yielded) = (Arc::clone(warehouse), Arc::clone(&self.has_yielded));
        let rival = self.started.lock().insert(
            name.to_lowercase(),
            Started {
                entry,
                goal,
                basis,
                activity: Arc::clone(&activity),
                stop: stop.clone(),
                done: done.clone(),
                is_examined: Arc::default(),
            },
        );
        let work = async move {
            let _held = (lock, done.drop_guard());
            // Two statements may have started it at once.
            if let Some(rival) = rival {
                rival.stop.cancel();
                rival.done.cancelled().await;
            }
            let duty = standby::Duty { warehouse: &warehouse, name: &name, activity: &activity, stop: &stop };
            duty.perform(role, run).await.unwrap_or_else(|| {
                tracing::warn!("{name}: another daemon has taken over");
                stop.cancel();
                has_yielded.store(true, Ordering::Relaxed);
                Ok(())
            })
        };
        if goal == Goal::Follow {
            self.in_background(work);
            return Ok(());
        }
        self.tasks.spawn(work).await?
    }

    /// Runs work whose failure is reported, and stops nothing else.
    pub fn in_background(&self, work: impl Future<Output = Result<()>> + Send + 'static) {
        let (threads, failures) = (self.threads(), Arc::clone(&self.failures));
        let work = threads.spawn(work);
        let report = async move {
            if let Err(error) = work.await.map_err(Error::from).flatten() {
                tracing::error!("{error}");
                failures.fetch_add(1, Ordering::Relaxed);
            }
        };
        self.tasks.spawn_on(report, &threads);
    }

    /// Runs it in place of the same errand, until it ends or is called off.
    pub fn send_on(&self, errand: Errand, epoch: Option<i64>, work: impl Future<Output = Result<()>> + Send + 'static) {
        let stop = self.stop.child_token();
        self.errands.lock().insert(errand, (epoch, stop.clone())).into_iter().for_each(|(_, earlier)| earlier.cancel());
        self.in_background(async move {
            let _ended = stop.clone().drop_guard();
            stop.run_until_cancelled(work).await.unwrap_or(Ok(()))
        });
    }

    pub fn call_off(&self, errand: &Errand) {
        self.errands.lock().remove(errand).into_iter().for_each(|(_, stop)| stop.cancel());
    }

    /// Those that are under way.
    pub fn errands(&self) -> HashMap<Errand, (Option<i64>, CancellationToken)> {
        let mut errands = self.errands.lock();
        errands.retain(|_, (_, stop)| !stop.is_cancelled());
        errands.clone()
    }

    /// Has a pipeline commit what it holds. Returns its entry if it was running.
    pub async fn stop_pipeline(&self, name: &str) -> Option<PipelineEntry> {
        let running = self.started(name).filter(|started| !started.is_done())?;
        running.stop.cancel();
        running.done.cancelled().await;
        Some(running.entry)
    }

    /// Waits until nothing runs, and fails if anything in the background did.
    pub async fn wait(&self) -> Result<()> {
        self.tasks.wait().await;
        match self.failures.load(Ordering::Relaxed) {
            0 => Ok(()),
            failures => Err(Error::new(format!("{} failed", count(failures as u64, "pipeline")))),
        }
    }

    pub fn started(&self, name: &str) -> Option<Started> {
        self.started.lock().get(&name.to_lowercase()).cloned()
    }

    /// By their names in lower case.
    pub fn all_started(&self) -> HashMap<String, Started> {
        self.started.lock().clone()
    }

    /// Unless it is running.
    pub fn forget(&self, name: &str) {
        self.started.lock().retain(|key, started| key != name || !started.is_done());
    }

    pub fn activity(&self) -> Vec<(String, Arc<Activity>)> {
        let started = self.started.lock();
        let running = started.values().filter(|started| !started.is_done());
        running.map(|running| (running.entry.name.clone(), Arc::clone(&running.activity))).collect()
    }
}
