//! Takes a pipeline up where its last commit left it.

use std::sync::Arc;

use freshet_api::{
    Result,
    progress::{self, Progress},
    source::{ReadRequest, Start},
};

use super::{Break, Flow, Pending, share::Sharing};
use crate::pipeline::{
    note::{Note, Reread},
    outbox::Outbox,
    rejected::{self, Known},
    resnapshot::Reset,
    source_tables::SourceTables,
    supervisor::{Goal, Run},
    writers::Writers,
};

pub async fn run(run: &mut Run) -> Result<(), Break> {
    // The share comes first, so that the positions have the last commit of whoever had it before.
    let share = run.share().await?;
    let pipeline = &mut run.pipeline;
    pipeline.sink.claim().await?;
    let restored = pipeline.sink.restore().await?;
    let mut note = Note::read(restored.note)?.unwrap_or_default();
    // A resnapshot replaces all rows in one commit, so whoever does it reads every split.
    let sharing = share.filter(|_| note.resnapshot.is_none()).map(|share| Sharing {
        share,
        progress: restored.progress.clone(),
        columns: restored.columns.clone(),
        note: note.clone(),
    });
    *run.activity.tally.lock() = Some((&note).into());
    let mut outbox = pipeline
        .is_durable
        .then(|| Outbox::new(&pipeline.warehouse, &pipeline.entry, &restored.table_id))
        .transpose()?;
    if let Some(outbox) = &mut outbox {
        outbox.deliver(&note.outbox).await?;
    }
    let (recipe, goal, mut progress) = (Arc::clone(&pipeline.recipe), pipeline.goal, restored.progress);
    if goal == Goal::Skip && !note.halts.iter().any(|halt| halt.is_skipped) {
        return Ok(());
    }
    let is_new = progress.is_empty() || note.definition.source != pipeline.definition.source;
    let is_redefined = std::mem::replace(&mut note.definition, pipeline.definition.clone()) != pipeline.definition;
    let first = recipe.first_stage(&restored.columns).await?;
    let mut flow = Flow {
        stage: Arc::new(first.with_columns(restored.columns)),
        tables: SourceTables::default(),
        writers: Writers::new(&*pipeline.sink, &run.memory),
        outbox,
        note,
        known_splits: progress.keys().cloned().collect(),
        rejected_before: Known::default(),
        lags: vec![None; recipe.input.origin.members.len()],
        is_inside_transaction: false,
        pending: Pending::default(),
        idle: Default::default(),
        sharing,
        run,
    };
    let mut wanted = Arc::new(first);
    while !flow.adopt(&wanted, None).await? {
        wanted = Arc::new(recipe.stage_after(&flow.stage, Arc::clone(&flow.stage.shape)).await?);
    }
    // A query's columns are fixed from now on, even if no record comes before a crash.
    if is_redefined && (recipe.query.is_some() || recipe.is_internal) {
        flow.touch();
        flow.checkpoint().await?;
    }

    let rereads = goal != Goal::Replay && flow.note.resnapshot.is_some();
    if rereads {
        flow.reread(&mut progress).await?;
    } else if recipe.has_past && progress.is_empty() && goal != Goal::Replay {
        let pipeline = &flow.run.pipeline;
        flow.rejected_before = Known::read(&pipeline.warehouse, &pipeline.entry.sink).await?;
    }
    flow.tables = SourceTables::read(&progress)?;
    flow.stage = Arc::new(flow.stage.with_lore(&flow.tables));
    let (pipeline, progress) = (&flow.run.pipeline, Arc::new(progress));
    let events = match goal {
        Goal::Replay => {
            if let Some(reread) = &flow.note.reread {
                rejected::check_current(&pipeline.warehouse, &pipeline.entry.sink, reread).await?;
            }
            rejected::replay(pipeline, progress).await?
        }
        _ if rereads => recipe.input.events(progress, Start::Beginning, false),
        _ => {
            let start = if is_new && !recipe.has_past { Start::Configured } else { Start::Beginning };
            let share = flow.sharing.as_ref().map(|sharing| Arc::clone(&sharing.share.splits));
            recipe.input.read(&ReadRequest { share, ..recipe.input.request(progress, start, goal == Goal::Follow) })
        }
    };
    let has_ended = flow.drive(events).await?;
    if rereads && has_ended {
        flow.note.resnapshot = None;
        flow.touch();
    } else if flow.pending.is_snapshot || (flow.is_inside_transaction && goal != Goal::Skip) {
        return Ok(());
    }
    flow.checkpoint().await?;
    if !flow.idle.advance.is_empty() {
        flow.bookmark().await?;
    }
    let goes_on = if rereads { has_ended && goal == Goal::Follow } else { flow.sharing.is_some() };
    if goes_on { Err(Break::Fenced) } else { Ok(()) }
}

impl Flow<'_> {
    /// Drops all that a resnapshot has taken, and leaves the request standing.
    pub(super) async fn give_up_snapshot(&mut self) -> Result<()> {
        let pipeline = &mut self.run.pipeline;
        let restored = pipeline.sink.restore().await?;
        let outbox = self.outbox.insert(Outbox::new(&pipeline.warehouse, &pipeline.entry, &restored.table_id)?);
        self.writers = Writers::new(&*pipeline.sink, &self.run.memory);
        (self.note, self.pending) = (Note::read(restored.note)?.unwrap_or_default(), Pending::default());
        self.stage = Arc::new(self.stage.with_columns(restored.columns));
        outbox.deliver(&self.note.outbox).await
    }

    /// Forgets what a resnapshot reads again, and has the next commit remove its rows.
    async fn reread(&mut self, progress: &mut Progress) -> Result<()> {
        let pipeline = &mut self.run.pipeline;
        self.rejected_before = Known::read(&pipeline.warehouse, &pipeline.entry.sink).await?;
        let rejected_table = rejected::table_id(&pipeline.warehouse, &pipeline.entry.sink).await?;
        self.note.reread = Some(Reread { began_at_micros: crate::dynamic::now_micros(), rejected_table });
        let Some(request) = self.note.resnapshot.as_mut().filter(|request| !request.has_begun) else { return Ok(()) };
        let reset = Reset::new(request.tables.as_deref(), progress, &self.note.definition, &self.stage.columns)?;
        request.has_begun = true;
        progress::apply(progress, &reset.forgotten);
        pipeline.sink.clear(reset.rows);
        self.advance(reset.forgotten);
        self.pending.is_snapshot = true;
        Ok(())
    }
}
