//! One run of a pipeline, from its last commit until its source ends, it is stopped, or it is fenced.

mod checkpoint;
mod idle;
mod records;
mod schema;
mod share;
mod start;

use std::{
    collections::HashSet,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use freshet_api::{
    Error, Result,
    group::{Ending, Share},
    progress::{Advance, SplitId},
    source::{Chunk, Event, Lag},
};
use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesOrdered};
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

pub use self::start::run;
use super::{
    input::{Events, is_inside_transaction},
    note::Note,
    outbox::Outbox,
    process::{Processed, process},
    recipe::Stage,
    rejected::Known,
    source_tables::SourceTables,
    supervisor::Run,
    writers::Writers,
};

/// How long a pipeline that is told to stop reads on, for the end of a transaction.
const GRACE: Duration = Duration::from_secs(2);

/// Why a run was cut short.
pub enum Break {
    /// Someone else committed first, the source took back what it sent, or the member of a group has another share or
    /// other columns now. The next run starts from the last commit.
    Fenced,
    Failed(Error),
}

impl From<Error> for Break {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// An event that is ready to be taken, in source order.
enum Ready {
    Records { member: usize, chunk: Arc<dyn Chunk>, under: Arc<Stage>, result: Option<Box<Result<Processed>>> },
    Progress(Advance),
    Idle(Advance),
    Lag(usize, Lag),
    SourceFailed(Error),
}

/// What a run does after an event.
enum Next {
    GoOn,
    /// It has done what it was started for.
    End,
    /// It fails, once all before the event is committed.
    Fail(Error),
}

/// What has been taken since the last commit.
#[derive(Default)]
struct Pending {
    /// It removes a source table's rows, which are to come again.
    is_reloading: bool,
    advance: Advance,
    rows_in: u64,
    rows_out: u64,
    rejected: u64,
    due: Option<Instant>,
    /// It replaces what the table holds, so it should be committed whole or not at all.
    is_snapshot: bool,
}

struct Flow<'a> {
    run: &'a mut Run,
    stage: Arc<Stage>,
    tables: SourceTables,
    writers: Writers,
    /// `None` for a sink that keeps nothing.
    outbox: Option<Outbox>,
    note: Note,
    known_splits: HashSet<SplitId>,
    /// While the source is read again: the records that were rejected the first time.
    rejected_before: Known,
    lags: Vec<Option<Lag>>,
    is_inside_transaction: bool,
    pending: Pending,
    idle: idle::Idle,
    /// `None` unless it is a member of a group.
    sharing: Option<share::Sharing>,
}

async fn until(moment: Option<Instant>) {
    match moment {
        Some(moment) => sleep_until(moment).await,
        None => std::future::pending().await,
    }
}

async fn end_of(share: &mut Option<Share>) -> Ending {
    match share {
        Some(share) => share.ended().await,
        None => std::future::pending().await,
    }
}

impl Flow<'_> {
    /// Returns whether the source has ended.
    async fn drive(&mut self, mut events: Events) -> Result<bool, Break> {
        let mut in_flight = FuturesOrdered::new();
        let (mut chunks, mut bytes, mut reading, mut has_ended) = (0, 0, true, false);
        // Chunks are taken in order, so with fewer, the other cores would idle whenever the first one is held up.
        let (most_chunks, stop) = (4 * self.run.memory.parallelism() - 3, self.run.stop.clone());
        let (mut has_read_half, mut give_up_at) = (false, None);
        let mut share = self.sharing.as_ref().map(|sharing| sharing.share.clone());
        loop {
            reading &= give_up_at.is_none() || has_read_half;
            if !reading && in_flight.is_empty() {
                break;
            }
            let look_at = self.idle.look_at.filter(|_| self.pending.due.is_none());
            // The next chunk is likely to be as large as these, and a huge one takes many times its size to decode.
            let with_next = bytes + bytes / chunks.max(1);
            let has_room = chunks < most_chunks && with_next <= self.run.memory.read_ahead() && in_flight.len() < 1024;
            let due = self.pending.due.filter(|_| !self.pending.is_snapshot && !self.is_inside_transaction);
            tokio::select! {
                biased;
                () = stop.cancelled(), if give_up_at.is_none() => give_up_at = Some(Instant::now() + GRACE),
                ending = end_of(&mut share), if give_up_at.is_none() => match ending {
                    Ending::Changed => give_up_at = Some(Instant::now()),
                    Ending::Lost => return Err(Break::Fenced),
                },
                () = until(give_up_at), if reading => reading = false,
                () = until(due) => self.checkpoint().await?,
                () = until(look_at) => self.look_after_idle().await?,
                event = events.next(), if reading && has_room => match event {
                    Some(event) => {
                        if let Ok((_, Event::Records(chunk))) = &event {
                            (chunks, bytes) = (chunks + 1, bytes + chunk.byte_size());
                            self.run.activity.bytes_read.fetch_add(chunk.byte_size() as u64, Ordering::Relaxed);
                        }
                        has_read_half = is_inside_transaction(&event).unwrap_or(has_read_half);
                        in_flight.push_back(self.prepare(event));
                    }
                    None => (reading, has_ended) = (false, true),
                },
                Some(ready) = in_flight.next() => {
                    if let Ready::Records { chunk, .. } = &ready {
                        (chunks, bytes) = (chunks - 1, bytes - chunk.byte_size());
                    }
                    match self.take(ready).await? {
                        Next::GoOn => {}
                        Next::End => return Ok(false),
                        Next::Fail(error) => {
                            self.checkpoint().await?;
                            return Err(error.into());
                        }
                    }
                }
            }
        }
        Ok(has_ended)
    }

    /// Starts processing a chunk under the current stage, on any core.
    fn prepare(&self, event: Result<(usize, Event)>) -> BoxFuture<'static, Ready> {
        let ready = match event {
            Ok((member, Event::Records(chunk))) if chunk.record_count() > self.most_records() => {
                Ready::Records { member, chunk, under: Arc::clone(&self.stage), result: None }
            }
            Ok((member, Event::Records(chunk))) => {
                let (recipe, under) = (Arc::clone(&self.run.pipeline.recipe), Arc::clone(&self.stage));
                let (stage, records) = (Arc::clone(&under), Arc::clone(&chunk));
                let work =
                    async move { process(&recipe, &stage, (member, &*records), 0..records.record_count()).await };
                let ready = move |result: Result<_, _>| Ready::Records {
                    member,
                    chunk,
                    under,
                    result: Some(Box::new(result.map_err(Error::from).flatten())),
                };
                return AbortOnDropHandle::new(tokio::spawn(work)).map(ready).boxed();
            }
            Ok((_, Event::Progress(advance))) => Ready::Progress(advance),
            Ok((_, Event::Idle(advance))) => Ready::Idle(advance),
            Ok((member, Event::Lag(lag))) => Ready::Lag(member, lag),
            Err(error) => Ready::SourceFailed(error),
        };
        std::future::ready(ready).boxed()
    }

    async fn take(&mut self, ready: Ready) -> Result<Next, Break> {
        match ready {
            Ready::Records { member, chunk, under, result } => {
                let result = result.map(|result| *result).filter(|_| Arc::ptr_eq(&under, &self.stage));
                return self.take_chunk(member, &*chunk, result).await;
            }
            Ready::Progress(advance) => {
                // Where a split starts may depend on when it was first seen, so that is committed at once.
                let is_first =
                    self.pending.rows_in == 0 && advance.keys().any(|split| !self.known_splits.contains(split));
                self.is_inside_transaction = false;
                self.advance(advance);
                if is_first && !self.pending.is_snapshot {
                    self.checkpoint().await?;
                }
            }
            Ready::Idle(advance) => self.take_idle(advance),
            Ready::Lag(member, lag) => {
                self.run.retries.has_recovered();
                self.lags[member] = Some(lag);
                self.run.activity.tally.lock().iter_mut().for_each(|tally| tally.lag = self.lag());
                // Catching up is worth a commit of its own, or the last one's lag would stand for ever.
                let is_zero = |lag| matches!(lag, Some(Lag::Records(0) | Lag::Bytes(0)));
                let stored_lag = self.sharing.as_ref().map_or(self.note.lag, share::Sharing::stored_lag);
                if is_zero(self.lag()) && !is_zero(stored_lag) && self.note.committed_at_micros > 0 {
                    self.touch();
                }
                // One member cannot tell whether the others have got past their bad records.
                let has_all = self.sharing.is_none() && self.lags.iter().all(|lag| is_zero(*lag));
                if has_all && !std::mem::take(&mut self.note.halts).is_empty() {
                    self.touch();
                }
            }
            Ready::SourceFailed(error)
                if self.pending.is_snapshot || (self.is_inside_transaction && error.is_transient()) =>
            {
                return Err(error.into());
            }
            Ready::SourceFailed(error) => {
                // What the source lacks may be what a rival has read already, which trying to commit shows.
                if !error.is_transient() && !self.known_splits.is_empty() {
                    self.touch();
                }
                return Ok(Next::Fail(error));
            }
        }
        Ok(Next::GoOn)
    }

    fn advance(&mut self, advance: Advance) {
        if !advance.is_empty() {
            self.known_splits.extend(advance.keys().cloned());
            self.pending.advance.extend(advance);
            self.touch();
        }
    }

    /// Notes that there is something to commit, which starts the timer.
    fn touch(&mut self) {
        self.pending.due.get_or_insert_with(|| Instant::now() + self.run.pipeline.checkpoint_interval);
    }

    fn lag(&self) -> Option<Lag> {
        total_lag(self.lags.iter().copied())
    }
}

pub fn total_lag(lags: impl Iterator<Item = Option<Lag>>) -> Option<Lag> {
    lags.flatten().reduce(|sum, lag| match (sum, lag) {
        (Lag::Records(a), Lag::Records(b)) => Lag::Records(a + b),
        (Lag::Bytes(a), Lag::Bytes(b)) => Lag::Bytes(a + b),
        (Lag::Records(0) | Lag::Bytes(0), other) | (other, _) => other,
    })
}
