//! What `DROP PIPELINE` and `ALTER PIPELINE` mean for a pipeline with internal tables.

use std::sync::Arc;

use freshet_api::{Error, Result, sink::Restored};
use tokio::sync::Notify;

use crate::{
    catalog::pipelines::PipelineEntry,
    engine::{
        Session,
        pipelines::{
            alter::{ask_for_resnapshot, skip},
            follow::reader,
        },
    },
    pipeline::{
        note::{self, Note, Resnapshot},
        resnapshot::Reset,
        supervisor::Goal,
    },
    stateful::{Entry, Stateful, unknown_rows},
};

impl Session {
    /// For a pipeline that is being dropped. If its statement is run again, that replaces the rows that it has written.
    pub(in crate::engine) async fn drop_internal(&self, entry: &PipelineEntry) -> Result<()> {
        let table = self.warehouse.open_table(&entry.sink).await?.and_then(|stored| stored.table);
        let internal = self.internal(entry, table.as_ref());
        if internal.exists() {
            let mut sink = self.sink_of(entry).await?;
            let last = match &table {
                Some(_) => Entry::read(&sink.restore().await?.progress)?,
                None => None,
            };
            for read in last.iter().flat_map(|last| &last.inputs) {
                if let Ok(Some(source)) = self.open_same(&read.table.name, &read.table.id).await {
                    source.unpin(&reader(&entry.sink, &entry.progress_key)).await?;
                }
            }
            if last.is_some() {
                sink.claim().await?;
                note::amend(&mut *sink, |note, _| {
                    note.resnapshot = Some(Resnapshot { tables: None, has_begun: true });
                    Ok(())
                })
                .await?;
            }
            internal.release(&self.identity(&entry.name), &[]).await?;
        }
        internal.remove()
    }

    pub(super) async fn replay_inputs(&self, stateful: Stateful) -> Result<()> {
        let (landings, mut seen) = (stateful.landings(Goal::Replay, &Arc::new(Notify::new())), Vec::new());
        for member in landings.iter().flat_map(|landing| &landing.recipe.input.origin.members) {
            let tables = member.source.tables().await?;
            if let Some(table) = tables.iter().find(|table| seen.contains(*table)) {
                return Err(Error::new(format!(
                    "two inputs of the pipeline read `{table}`, and their rejected records look the same"
                ))
                .hint("RESNAPSHOT reads its sources again"));
            }
            seen.extend(tables);
        }
        let (appending, others): (Vec<_>, Vec<_>) = landings.into_iter().partition(|landing| !landing.recipe.merges());
        for landing in if appending.is_empty() { others } else { appending } {
            self.replay(landing).await?;
        }
        // With this goal it reads nothing, and takes in what has been landed.
        let (supervisor, stateful) = (&self.shared.supervisor, Stateful { goal: Goal::Skip, ..stateful });
        stateful.complete(Arc::clone(&supervisor.memory), supervisor.stop.child_token()).await
    }

    /// The request goes to the inputs that have stopped there.
    pub(in crate::engine) async fn skip_in_inputs(&self, entry: &PipelineEntry, position: &str) -> Result<()> {
        let (mut all, mut is_found) = (Note::default(), false);
        for mut input in self.position_keepers(entry).await? {
            let mut own = Note::read(input.restore().await?.note)?.unwrap_or_default();
            if skip(&mut own, position).is_ok() {
                is_found = note::amend(&mut *input, |note, _| skip(note, position)).await.map(|()| true)?;
            }
            all.halts.extend(own.halts);
        }
        if is_found { Ok(()) } else { skip(&mut all, position) }
    }

    /// The pipeline passes the request on to its inputs.
    pub(in crate::engine) async fn request_recomputing(
        &self,
        entry: &PipelineEntry,
        tables: Option<String>,
    ) -> Result<()> {
        let mut refusals = Vec::new();
        for mut input in self.position_keepers(entry).await? {
            let restored = input.restore().await?;
            refusals
                .push(Reset::new(tables.as_deref(), &restored.progress, &Default::default(), &restored.columns).err());
        }
        refusals.into_iter().collect::<Option<Vec<_>>>().and_then(|mut all| all.pop()).map_or(Ok(()), Err)?;
        let is_shared = !self.warehouse.store.pipelines_beside(entry)?.is_empty();
        let change = |note: &mut Note, restored: &Restored| {
            if Entry::read(&restored.progress)?
                .is_some_and(|last| last.written.is_none() && (last.is_guest || is_shared))
            {
                return Err(unknown_rows());
            }
            ask_for_resnapshot(note, tables.clone());
            Ok(())
        };
        self.request(entry, change).await
    }
}
