//! When a table that is being written is compacted and vacuumed.

use std::time::{Duration, Instant};

use freshet_api::{Error, Result, sink::Outcome};
use tokio::task::{JoinError, JoinSet};

use crate::{Kind, Table};

const COMMITS_PER_ROUND: u64 = 10;
const COMMITS_PER_VACUUM: u64 = 100;
/// A table that gets few commits is looked after with the first one after this long.
const PAUSE: Duration = Duration::from_secs(600);
const ORPHAN_PAUSE: Duration = Duration::from_secs(6 * 3600);

#[derive(Clone, Copy, Default)]
pub struct Vacuum {
    /// Replaced data files go without their grace. Leases and pins still hold.
    pub at_once: bool,
    pub removes_orphans: bool,
    /// What the entries up to this version replaced is gone already.
    pub swept: Option<u64>,
}

/// Looks after a table in the background. Its failures stop nothing.
pub struct Upkeep {
    spares_orphans: bool,
    schedule: Option<Schedule>,
    running: JoinSet<Schedule>,
    /// The version and the time at which the last round began.
    last_round: (u64, Instant),
}

#[derive(Default)]
struct Schedule {
    spares_orphans: bool,
    vacuum: Vacuum,
    last_vacuum: Option<(u64, Instant)>,
    last_orphans: Option<Instant>,
    /// The writer's commits spoiled the last compaction, so it waits for the next.
    was_overtaken: bool,
}

impl Schedule {
    async fn look_after(mut self, mut table: Table) -> Self {
        if let Err(error) = self.round(&mut table).await {
            // Whoever dropped the table has no use for the news.
            if table.catch_up().await.is_ok() {
                tracing::warn!("{}: upkeep is put off: {}", table.name(), error.message());
            }
        }
        self
    }

    async fn round(&mut self, table: &mut Table) -> Result<()> {
        self.was_overtaken = table.compact(false).await?.is_some_and(|(outcome, _)| outcome == Outcome::Fenced);
        let commits = if table.kind == Kind::Delta { COMMITS_PER_VACUUM } else { COMMITS_PER_ROUND };
        let is_due = |(version, at): (u64, Instant)| table.version() >= version + commits || at.elapsed() > PAUSE;
        if table.metadata.is_cleaned_by_us() && self.last_vacuum.is_none_or(is_due) {
            // Listing all files is dear, so a short run leaves it to a later one more often than not.
            let is_time = |at: Instant| at.elapsed() > ORPHAN_PAUSE;
            let is_turn = self.last_vacuum.is_some() || table.version() % COMMITS_PER_VACUUM < COMMITS_PER_ROUND;
            self.vacuum.removes_orphans = !self.spares_orphans && self.last_orphans.map_or(is_turn, is_time);
            self.last_vacuum = Some((table.version(), Instant::now()));
            self.last_orphans = self.vacuum.removes_orphans.then(Instant::now).or(self.last_orphans);
            table.vacuum(&mut self.vacuum).await?;
        }
        Ok(())
    }
}

impl Upkeep {
    /// For the commits after `version`. With `spares_orphans`, files that no commit names are never removed.
    pub fn new(version: u64, spares_orphans: bool) -> Self {
        let schedule = Some(Schedule { spares_orphans, ..Schedule::default() });
        Self { spares_orphans, schedule, running: JoinSet::new(), last_round: (version, Instant::now()) }
    }

    /// Starts a round if one is due.
    pub async fn after_commit(&mut self, table: &mut Table) {
        let (version, at) = self.last_round;
        if table.version() / COMMITS_PER_ROUND == version / COMMITS_PER_ROUND && at.elapsed() < PAUSE {
            return;
        }
        if let Some(done) = self.running.try_join_next() {
            self.take_back(done);
        }
        if self.start(table).await {
            self.wait().await;
        }
    }

    fn take_back(&mut self, done: Result<Schedule, JoinError>) {
        self.schedule = Some(done.unwrap_or_else(|cause| {
            tracing::warn!("upkeep is put off: {}", Error::internal(cause).message());
            Schedule { spares_orphans: self.spares_orphans, ..Schedule::default() }
        }));
    }

    /// Returns whether the writer should wait for the round.
    async fn start(&mut self, table: &mut Table) -> bool {
        let Some(schedule) = self.schedule.take() else { return false };
        // Listed once here, and then kept up by the commits.
        let _ = table.files_by_path().await;
        // Hudi's commits take effect in the order in which they began, so they go one at a time.
        let (must_wait, mut own) = (schedule.was_overtaken || table.kind == Kind::Hudi, table.clone());
        (own.lease, self.last_round) = (None, (table.version(), Instant::now()));
        self.running.spawn(schedule.look_after(own));
        must_wait
    }

    pub async fn wait(&mut self) {
        if let Some(done) = self.running.join_next().await {
            self.take_back(done);
        }
    }

    /// Has a last round, if there have been commits since the one before.
    pub async fn settle(&mut self, table: &mut Table) {
        self.wait().await;
        if table.version() > self.last_round.0 {
            self.start(table).await;
            self.wait().await;
        }
    }
}
