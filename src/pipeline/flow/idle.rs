//! Keeps the positions of a pipeline whose source moves on with nothing for it, without committing to its table.

use std::time::{Duration, SystemTime};

use freshet_api::{progress::Advance, sink::Outcome};
use tokio::time::Instant;

use super::{Break, Flow};
use crate::pipeline::supervisor::presence::last_nudge;

/// How often an idle pipeline sees whether someone has nudged it.
const LOOK_EVERY: Duration = Duration::from_millis(250);
/// So many pipelines each write a bookmark in one checkpoint interval, and more take turns.
const PIPELINES_PER_INTERVAL: usize = 20;

#[derive(Default)]
pub(super) struct Idle {
    /// What is neither committed nor bookmarked.
    pub advance: Advance,
    /// `None` until the source has been idle.
    pub look_at: Option<Instant>,
    since: Option<Instant>,
    nudged_at: Option<SystemTime>,
}

impl Flow<'_> {
    pub(super) fn take_idle(&mut self, advance: Advance) {
        self.idle.look_at.get_or_insert_with(|| Instant::now() + LOOK_EVERY);
        if self.pending.due.is_some() {
            self.advance(advance);
        } else if advance.keys().all(|split| self.known_splits.contains(split)) {
            self.idle.advance.extend(advance);
            self.idle.since.get_or_insert_with(Instant::now);
        }
    }

    pub(super) async fn look_after_idle(&mut self) -> Result<(), Break> {
        let (pipeline, crowd) = (&self.run.pipeline, 1 + self.run.memory.pipelines() / PIPELINES_PER_INTERVAL);
        self.idle.look_at = Some(Instant::now() + LOOK_EVERY * crowd.min(4) as u32);
        let is_due =
            self.idle.since.is_some_and(|since| since.elapsed() >= pipeline.checkpoint_interval * crowd as u32);
        let nudged_at = last_nudge(&pipeline.warehouse, &pipeline.entry.name);
        let is_nudged =
            std::mem::replace(&mut self.idle.nudged_at, nudged_at).is_some_and(|last| Some(last) != nudged_at);
        if is_due || is_nudged { self.bookmark().await } else { Ok(()) }
    }

    pub(super) async fn bookmark(&mut self) -> Result<(), Break> {
        let advance = std::mem::take(&mut self.idle.advance);
        self.idle.since = None;
        if self.run.pipeline.sink.bookmark(&advance).await? == Outcome::Fenced {
            return Err(Break::Fenced);
        }
        self.run.kept(advance);
        Ok(())
    }
}
