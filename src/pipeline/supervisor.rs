//! Runs pipelines: restarts them where that can help, stops them, and keeps their state where others can see it.

use std::{
    collections::HashMap,
    fs::{self, File},
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
    time::{Duration, Instant, SystemTime},
};

use freshet_api::{Error, Result, progress::Advance, sink::Sink};
use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    flow::{self, Break},
    memory::{Memory, Share},
    note::{Definition, digest},
    recipe::Recipe,
};
use crate::catalog::{store::PipelineEntry, warehouse::Warehouse};

pub const RUNNING: &str = "running";
const RETRYING: &str = "retrying";
const STOPPED: &str = "stopped";
const FAILED: &str = "failed";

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

/// What a pipeline has done in this process.
#[derive(Default)]
pub struct Activity {
    pub rows_read: AtomicU64,
    pub rows_committed: AtomicU64,
    pub rows_rejected: AtomicU64,
    pub rows_still_bad: AtomicU64,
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
    fn new(pipeline: Pipeline, memory: Share, stop: CancellationToken) -> Self {
        let (activity, unacknowledged) = Default::default();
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
                    self.outage.take_if(|_| started.elapsed() > Duration::from_secs(60));
                    if !self.outage.get_or_insert_with(|| Backoff::up_to(Duration::from_secs(10))).wait(&stop).await {
                        return Ok(());
                    }
                }
                Err(Break::Failed(error)) => return Err(error),
            }
        }
    }

    async fn complete(mut self) -> Result<()> {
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

struct Running {
    name: String,
    stop: CancellationToken,
    done: CancellationToken,
    activity: Arc<Activity>,
}

pub struct Supervisor {
    pub memory: Arc<Memory>,
    pub stop: CancellationToken,
    tasks: TaskTracker,
    running: Mutex<HashMap<String, Running>>,
    failures: Arc<AtomicUsize>,
}

impl Supervisor {
    pub fn new(memory_limit: usize) -> Self {
        let tasks = TaskTracker::new();
        tasks.close();
        let (running, failures) = (Mutex::default(), Arc::default());
        Self { memory: Arc::new(Memory::new(memory_limit)), stop: CancellationToken::new(), tasks, running, failures }
    }

    /// Starts a pipeline in place of any of its name. One that follows its source is left running, and any other
    /// is waited for.
    pub async fn start(&self, pipeline: Pipeline) -> Result<()> {
        let (name, follow) = (pipeline.entry.name.clone(), pipeline.goal == Goal::Follow);
        if self.stop_pipeline(&name).await {
            tracing::warn!("{name}: this statement replaces the running pipeline; set 'pipeline.name' to run both");
        }
        let lock = hold_lock(&pipeline.warehouse, &name)?;
        pipeline.warehouse.store.put_pipeline(&pipeline.entry)?;
        let (run, done) = (Run::new(pipeline, self.memory.share(), self.stop.child_token()), CancellationToken::new());
        let running = Running {
            name: name.clone(),
            stop: run.stop.clone(),
            done: done.clone(),
            activity: Arc::clone(&run.activity),
        };
        self.running.lock().insert(name.to_lowercase(), running);
        let work = async move {
            let _held = (done.drop_guard(), lock);
            run.complete().await
        };
        if follow {
            tracing::info!("{name}: running");
            self.in_background(work);
            return Ok(());
        }
        self.tasks.spawn(work).await?
    }

    /// Runs work whose failure is reported, and stops nothing else.
    pub fn in_background(&self, work: impl Future<Output = Result<()>> + Send + 'static) {
        let (work, failures) = (tokio::spawn(work), Arc::clone(&self.failures));
        self.tasks.spawn(async move {
            if let Err(error) = work.await.map_err(Error::from).flatten() {
                tracing::error!("{error}");
                failures.fetch_add(1, Ordering::Relaxed);
            }
        });
    }

    /// Has a pipeline commit what it holds, and returns whether it was running.
    pub async fn stop_pipeline(&self, name: &str) -> bool {
        let running = self.running.lock().remove(&name.to_lowercase());
        let Some(running) = running.filter(|running| !running.done.is_cancelled()) else { return false };
        running.stop.cancel();
        running.done.cancelled().await;
        true
    }

    /// Waits until nothing runs, and fails if anything in the background did.
    pub async fn wait(&self) -> Result<()> {
        self.tasks.wait().await;
        match self.failures.load(Ordering::Relaxed) {
            0 => Ok(()),
            failures => Err(Error::new(format!("{} failed", count(failures as u64, "pipeline")))),
        }
    }

    pub fn activity(&self) -> Vec<(String, Arc<Activity>)> {
        let running = self.running.lock();
        let active = running.values().filter(|running| !running.done.is_cancelled());
        active.map(|running| (running.name.clone(), Arc::clone(&running.activity))).collect()
    }
}

fn lock_path(warehouse: &Warehouse, name: &str) -> PathBuf {
    warehouse.own_folder().join("running").join(digest(&name.to_lowercase()))
}

/// A shared lock shows other processes that the pipeline runs, and goes away with a killed one.
fn hold_lock(warehouse: &Warehouse, name: &str) -> Result<File> {
    let path = lock_path(warehouse, name);
    let lock = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| File::create(&path));
    lock.and_then(|lock| lock.lock_shared().map(|()| lock))
        .map_err(|cause| Error::io(format_args!("lock `{}`", path.display()), &cause))
}

/// Has an idle pipeline, in any process of this machine, store its positions and look for requests.
pub fn nudge(warehouse: &Warehouse, name: &str) {
    let _ =
        File::options().append(true).open(lock_path(warehouse, name)).map(|lock| lock.set_modified(SystemTime::now()));
}

pub fn last_nudge(warehouse: &Warehouse, name: &str) -> Option<SystemTime> {
    fs::metadata(lock_path(warehouse, name)).and_then(|lock| lock.modified()).ok()
}

pub fn is_running(warehouse: &Warehouse, pipeline: &PipelineEntry) -> bool {
    matches!(state(warehouse, pipeline).0, RUNNING | RETRYING)
}

/// A pipeline's state in any process of this machine, with its error.
pub fn state<'a>(warehouse: &Warehouse, pipeline: &'a PipelineEntry) -> (&'static str, Option<&'a str>) {
    let is_running = File::open(lock_path(warehouse, &pipeline.name)).is_ok_and(|lock| lock.try_lock().is_err());
    match (is_running, pipeline.state.as_str()) {
        (true, RETRYING) => (RETRYING, pipeline.error.as_deref()),
        (true, _) => (RUNNING, None),
        (false, FAILED) => (FAILED, pipeline.error.as_deref()),
        (false, _) => (STOPPED, None),
    }
}
