//! What a pipeline has done since it started in this process.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering},
};

use freshet_api::source::Lag;
use parking_lot::Mutex;

use crate::{pipeline::note::Note, timing::Timing};

pub struct Activity {
    pub rows_read: Arc<AtomicU64>,
    pub bytes_read: Arc<AtomicU64>,
    pub rows_committed: AtomicU64,
    pub rows_rejected: Arc<AtomicU64>,
    pub rows_still_bad: AtomicU64,
    pub retries: Arc<AtomicU64>,
    pub commits: Timing,
    /// Tries at a commit that another process was ahead of.
    pub conflicts: AtomicU64,
    /// Those of them whose rows were dropped.
    pub fenced: AtomicU64,
    /// How many are its share, if it is a member of a group.
    pub partitions: Mutex<Option<u64>>,
    pub is_standby: AtomicBool,
    /// That of its last commit, with the lag as it is now.
    pub tally: Mutex<Option<Tally>>,
}

/// What a pipeline has done in all its life.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub rows_in: u64,
    pub rows_rejected: u64,
    pub lag: Option<Lag>,
    pub committed_at_micros: Option<i64>,
}

impl From<&Note> for Tally {
    fn from(note: &Note) -> Self {
        let committed_at_micros = Some(note.committed_at_micros).filter(|at| *at > 0);
        Self { rows_in: note.rows_in, rows_rejected: note.rows_rejected, lag: note.lag, committed_at_micros }
    }
}

impl Tally {
    pub fn lag_with_unit(&self) -> Option<(u64, &'static str)> {
        self.lag.map(|lag| match lag {
            Lag::Records(count) => (count, "records"),
            Lag::Bytes(count) => (count, "bytes"),
        })
    }
}

impl Activity {
    pub fn new(pipeline: &str) -> Self {
        let (rows_read, bytes_read, rows_committed, rows_rejected, rows_still_bad, retries, tally) = Default::default();
        let commits =
            Timing::new("freshet_pipeline_commit_seconds", "How long its commits took.", ("pipeline", pipeline));
        let (conflicts, fenced, partitions, is_standby) = Default::default();
        Self {
            rows_read,
            bytes_read,
            rows_committed,
            rows_rejected,
            rows_still_bad,
            retries,
            commits,
            conflicts,
            fenced,
            partitions,
            is_standby,
            tally,
        }
    }

    pub fn count_fenced(&self) {
        self.conflicts.fetch_add(1, Ordering::Relaxed);
        self.fenced.fetch_add(1, Ordering::Relaxed);
    }

    /// For a part of the pipeline, whose reading counts as the whole's, and whose commits do not.
    pub fn part(&self, pipeline: &str) -> Self {
        let [rows_read, bytes_read, rows_rejected, retries] =
            [&self.rows_read, &self.bytes_read, &self.rows_rejected, &self.retries].map(Arc::clone);
        Self { rows_read, bytes_read, rows_rejected, retries, ..Self::new(pipeline) }
    }
}
