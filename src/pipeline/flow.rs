//! One run of a pipeline, from its last commit until its source ends, it is stopped, or it is fenced.

use std::{
    collections::HashSet,
    sync::{Arc, atomic::Ordering},
};

use arrow::datatypes::DataType;
use freshet_api::{
    Error, Result,
    progress::{Advance, SplitId},
    shape::Shape,
    sink::{Checkpoint, Outcome, StagedFile},
    source::{Chunk, Event, Fault, Lag, Start},
    types::{self, widen},
};
use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesOrdered};
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use super::{
    input::Events,
    note::Note,
    options::ERRORS_MODE,
    outbox::Outbox,
    process::{Processed, process},
    recipe::Stage,
    supervisor::Run,
    writers::Writers,
};
use crate::catalog::store::SchemaChange;

/// A commit comes early when it would otherwise list more files than this.
const MAX_FILES_PER_COMMIT: usize = 4096;
const MANY_PARTITIONS: usize = 100;
const REJECTS_WARNED_OF_PER_COMMIT: u64 = 5;

/// Why a run was cut short.
pub enum Break {
    /// Someone else committed first, or the source took back what it sent. The next run starts from the last commit.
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
    Records { member: usize, chunk: Arc<dyn Chunk>, under: Arc<Stage>, result: Result<Processed> },
    Progress(Advance),
    Lag(usize, Lag),
    SourceFailed(Error),
}

/// What has been taken since the last commit.
#[derive(Default)]
struct Pending {
    advance: Advance,
    rows_in: u64,
    rows_out: u64,
    rejected: u64,
    due: Option<Instant>,
}

struct Flow<'a> {
    run: &'a mut Run,
    stage: Arc<Stage>,
    writers: Writers,
    /// `None` for a sink that keeps nothing.
    outbox: Option<Outbox>,
    note: Note,
    known_splits: HashSet<SplitId>,
    lags: Vec<Option<Lag>>,
    pending: Pending,
}

pub async fn run(run: &mut Run) -> Result<(), Break> {
    let pipeline = &mut run.pipeline;
    let restored = pipeline.sink.restore().await?;
    let mut note = Note::read(restored.note)?.unwrap_or_default();
    let mut outbox = pipeline
        .is_durable
        .then(|| Outbox::new(&pipeline.warehouse, &pipeline.entry, &restored.table_id))
        .transpose()?;
    if let Some(outbox) = &mut outbox {
        outbox.deliver(&note.outbox).await?;
    }
    let is_new = restored.progress.is_empty() || note.definition.source != pipeline.definition.source;
    let is_redefined = std::mem::replace(&mut note.definition, pipeline.definition.clone()) != pipeline.definition;
    let (recipe, follow) = (Arc::clone(&pipeline.recipe), pipeline.follow);
    let first = recipe.first_stage(&restored.columns).await?;
    let mut flow = Flow {
        stage: Arc::new(first.with_columns(restored.columns)),
        writers: Writers::new(&*pipeline.sink, &run.memory),
        outbox,
        note,
        known_splits: restored.progress.keys().cloned().collect(),
        lags: vec![None; recipe.input.origin.members.len()],
        pending: Pending::default(),
        run,
    };
    let mut wanted = Arc::new(first);
    while !flow.adopt(&wanted, None).await? {
        wanted = Arc::new(recipe.stage(Arc::clone(&flow.stage.shape), &flow.stage.columns).await?);
    }
    // A query's columns are fixed from now on, even if no record comes before a crash.
    if is_redefined && recipe.query.is_some() {
        flow.touch();
        flow.checkpoint().await?;
    }
    let start = if is_new { Start::Configured } else { Start::Beginning };
    flow.drive(recipe.input.events(Arc::new(restored.progress), start, follow)).await
}

impl Flow<'_> {
    async fn drive(&mut self, mut events: Events) -> Result<(), Break> {
        let mut in_flight = FuturesOrdered::new();
        let (mut chunks, mut bytes, mut reading) = (0, 0, true);
        let (parallelism, stop) = (self.run.memory.parallelism(), self.run.stop.clone());
        while reading || !in_flight.is_empty() {
            let has_room =
                chunks < parallelism && bytes < self.run.memory.read_ahead().max(1) && in_flight.len() < 1024;
            tokio::select! {
                biased;
                () = stop.cancelled(), if reading => reading = false,
                () = sleep_until(self.pending.due.unwrap_or_else(Instant::now)), if self.pending.due.is_some() => self.checkpoint().await?,
                event = events.next(), if reading && has_room => match event {
                    Some(event) => {
                        if let Ok((_, Event::Records(chunk))) = &event {
                            (chunks, bytes) = (chunks + 1, bytes + chunk.byte_size());
                        }
                        in_flight.push_back(self.prepare(event));
                    }
                    None => reading = false,
                },
                Some(ready) = in_flight.next() => {
                    if let Ready::Records { chunk, .. } = &ready {
                        (chunks, bytes) = (chunks - 1, bytes - chunk.byte_size());
                    }
                    if let Some(error) = self.take(ready).await? {
                        self.checkpoint().await?;
                        return Err(error.into());
                    }
                }
            }
        }
        drop(events);
        self.checkpoint().await
    }

    /// Starts processing a chunk under the current stage, on any core.
    fn prepare(&self, event: Result<(usize, Event)>) -> BoxFuture<'static, Ready> {
        let ready = match event {
            Ok((member, Event::Records(chunk))) => {
                let (recipe, under) = (Arc::clone(&self.run.pipeline.recipe), Arc::clone(&self.stage));
                let (stage, records) = (Arc::clone(&under), Arc::clone(&chunk));
                let task =
                    AbortOnDropHandle::new(tokio::spawn(
                        async move { process(&recipe, &stage, member, &*records).await },
                    ));
                return task
                    .map(move |result| Ready::Records {
                        member,
                        chunk,
                        under,
                        result: result.map_err(Error::from).flatten(),
                    })
                    .boxed();
            }
            Ok((_, Event::Progress(advance))) => Ready::Progress(advance),
            Ok((member, Event::Lag(lag))) => Ready::Lag(member, lag),
            Err(error) => Ready::SourceFailed(error),
        };
        std::future::ready(ready).boxed()
    }

    /// Returns the error that ends the run, once all before it is committed.
    async fn take(&mut self, ready: Ready) -> Result<Option<Error>, Break> {
        match ready {
            Ready::Records { member, chunk, under, result } => {
                let (recipe, mut result) =
                    (Arc::clone(&self.run.pipeline.recipe), Some(result).filter(|_| Arc::ptr_eq(&under, &self.stage)));
                let source = format!("{}.{}", recipe.input.origin.members[member].catalog, chunk.origin());
                loop {
                    let processed = match result.take() {
                        Some(result) => result,
                        None => process(&recipe, &self.stage, member, &*chunk).await,
                    };
                    match processed {
                        Ok(processed) if !self.adopt(&processed.stage, Some(&source)).await? => {}
                        Ok(processed) => return self.take_rows(&source, &*chunk, processed).await,
                        Err(error) => return Ok(Some(error)),
                    }
                }
            }
            Ready::Progress(advance) => {
                // Where a split starts may depend on when it was first seen, so that is committed at once.
                let is_first =
                    self.pending.rows_in == 0 && advance.keys().any(|split| !self.known_splits.contains(split));
                self.advance(advance);
                if is_first {
                    self.checkpoint().await?;
                }
            }
            Ready::Lag(member, lag) => {
                self.run.source_answered();
                self.lags[member] = Some(lag);
                // Catching up is worth a commit of its own, or the last one's lag would stand for ever.
                let is_zero = |lag| matches!(lag, Some(Lag::Records(0) | Lag::Bytes(0)));
                if is_zero(self.lag()) && !is_zero(self.note.lag) && self.note.committed_at_micros > 0 {
                    self.touch();
                }
            }
            Ready::SourceFailed(error) => return Ok(Some(error)),
        }
        Ok(None)
    }

    /// Moves to the stage `next`, unless the table turns out to hold a value that rules it out. In that case the
    /// current stage has learned of the value, and must be tried again.
    async fn adopt(&mut self, next: &Arc<Stage>, source: Option<&str>) -> Result<bool, Break> {
        if Arc::ptr_eq(next, &self.stage) {
            return Ok(true);
        }
        let changes = widen::changes(&self.stage.columns, &next.columns);
        if changes.iter().any(|change| change.from.is_some()) {
            // Staged files have the old types, and only committed ones get rewritten.
            self.checkpoint().await?;
            for change in changes.iter().filter(|change| change.needs_exact_integers()) {
                if self.run.pipeline.sink.holds_wide_integers(&change.path).await? {
                    let mut shape = Shape::clone(&self.stage.shape);
                    if !shape.wide_integers.insert(change.path.clone()) {
                        return Err(Error::internal(format!("`{}` cannot become DOUBLE", change.path.join("."))).into());
                    }
                    self.stage = Arc::new(self.stage.with_shape(Arc::new(shape)));
                    return Ok(false);
                }
            }
        }
        for change in &changes {
            self.announce(change);
            self.outbox
                .iter_mut()
                .for_each(|outbox| outbox.changes.push(SchemaChange::new(change, source.map(String::from))));
            self.touch();
        }
        self.stage = Arc::clone(next);
        Ok(true)
    }

    fn announce(&self, change: &widen::Change) {
        let (name, column, to) = (&self.run.pipeline.entry.name, change.path.join("."), types::name(&change.to));
        match change.from.as_ref().map(types::name) {
            None => tracing::info!("{name}: new column `{column}` {to}"),
            Some(from) if change.to == DataType::Utf8 => {
                tracing::warn!(
                    "{name}: `{column}` widens from {from} to STRING, since no other type holds all its values"
                );
            }
            Some(from) => tracing::info!("{name}: `{column}` widens from {from} to {to}"),
        }
    }

    async fn take_rows(
        &mut self,
        source: &str,
        chunk: &dyn Chunk,
        processed: Processed,
    ) -> Result<Option<Error>, Break> {
        let Processed { rows, rows_in, rejected, halt, .. } = processed;
        let name = &self.run.pipeline.entry.name;
        for (record, fault) in
            rejected.iter().take(REJECTS_WARNED_OF_PER_COMMIT.saturating_sub(self.pending.rejected) as usize)
        {
            tracing::warn!("{name}: rejected {}: {}", chunk.position(*record), fault.reason);
        }
        if let Some(outbox) = self.outbox.as_mut().filter(|_| !rejected.is_empty()) {
            outbox.reject(source, chunk, &rejected).await?;
        }
        self.pending.rows_in += rows_in as u64;
        self.pending.rows_out += rows.num_rows() as u64;
        self.pending.rejected += rejected.len() as u64;
        self.run.activity.rows_read.fetch_add(rows_in as u64, Ordering::Relaxed);
        self.writers.write(rows).await?;
        self.advance(chunk.advance(halt.as_ref().map_or(chunk.record_count(), |(record, _)| *record))?);
        if self.writers.file_count() > MAX_FILES_PER_COMMIT {
            self.checkpoint().await?;
        }
        if halt.is_some() {
            // The source has reported how far its reader is, which is past this point.
            self.lags.fill(None);
        }
        Ok(halt.map(|(record, fault)| halted(chunk.position(record), &fault)))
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
        self.lags.iter().flatten().copied().reduce(|sum, lag| match (sum, lag) {
            (Lag::Records(a), Lag::Records(b)) => Lag::Records(a + b),
            (Lag::Bytes(a), Lag::Bytes(b)) => Lag::Bytes(a + b),
            (Lag::Records(0) | Lag::Bytes(0), other) | (other, _) => other,
        })
    }

    async fn checkpoint(&mut self) -> Result<(), Break> {
        let Pending { advance, rows_in, rows_out, rejected, due: Some(_) } = std::mem::take(&mut self.pending) else {
            return Ok(());
        };
        for member in &self.run.pipeline.recipe.input.origin.members {
            if Arc::clone(&member.source).disowns(&advance).await {
                return Err(Break::Fenced);
            }
        }
        let writers = std::mem::replace(&mut self.writers, Writers::new(&*self.run.pipeline.sink, &self.run.memory));
        let files = writers.finish().await?;
        self.warn_about_partitions(&files);
        if let Some(outbox) = &mut self.outbox {
            self.note.outbox = outbox.seal(&self.note.outbox).await?;
        }
        self.note.rows_in += rows_in;
        self.note.rows_rejected += rejected;
        self.note.lag = self.lag();
        let checkpoint = Checkpoint {
            columns: self.stage.columns.clone(),
            files,
            advance: advance.clone(),
            note: self.note.stamped()?,
        };
        if self.run.pipeline.sink.commit(checkpoint).await? == Outcome::Fenced {
            return Err(Break::Fenced);
        }
        self.run.committed(advance, rows_out, rejected);
        if let Some(outbox) = &mut self.outbox {
            outbox.deliver(&self.note.outbox).await?;
        }
        Ok(())
    }

    fn warn_about_partitions(&self, files: &[StagedFile]) {
        let name = &self.run.pipeline.entry.name;
        if files.iter().map(|file| &file.partition).collect::<HashSet<_>>().len() > MANY_PARTITIONS {
            tracing::warn!(
                "{name}: one commit writes to more than {MANY_PARTITIONS} partitions, which makes many small files; \
                 partition by something coarser, such as a day"
            );
        }
        if let Some((column, _)) =
            files.iter().flat_map(|file| &file.partition).find(|(_, value)| value.as_deref() == Some(""))
        {
            tracing::warn!(
                "{name}: the partition column `{column}` has an empty string, which Spark and some other readers take for NULL"
            );
        }
    }
}

fn halted(position: String, fault: &Fault) -> Error {
    Error::new(format!("bad record: {}", fault.reason)).place(position).hint(format!(
        "all before it is committed; mend the cause, or set '{}' = 'reject' to set such records aside",
        ERRORS_MODE.key
    ))
}
