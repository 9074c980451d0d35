//! A topic as a sink. Rows go into a Kafka transaction as they come, and a commit adds the pipeline's progress to it,
//! in a compacted topic.

mod blocking;
mod claim;
mod columns;
mod ledger;
mod messages;
mod producer;
mod scan;
mod session;
mod settings;
mod topics;

use std::sync::Arc;

use arrow::{array::RecordBatch, datatypes::Fields};
use async_trait::async_trait;
use freshet_api::{
    Error, Result,
    change::ChangeRows,
    progress::Advance,
    sink::{Checkpoint, Merging, Outcome, Restored, RowFilter, Sink, StagedFile, Writer},
    types::{self, ColumnPath, Zone},
};
use uuid::Uuid;

pub use self::settings::{SinkSettings, Takes, sink_options};
use self::{
    claim::Claimant,
    ledger::Ledger,
    messages::Layout,
    session::{Session, Share},
};

const START_OVER: &str = "DROP TABLE and create it again, which writes all rows from the beginning";

pub struct KafkaSink {
    claimant: Arc<Claimant>,
    declared: Fields,
    /// The columns that were last restored or committed, if any are stored.
    committed: Option<Fields>,
    /// Stands until the first commit stores it. A pipeline that is forgotten gets another.
    table_id: String,
    share: Share,
    stage: Stage,
    is_cleared: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Unclaimed,
    Claimed,
    /// The session may hold rows, or have failed.
    Used,
}

impl KafkaSink {
    pub fn new(settings: SinkSettings, columns: Fields, key: Vec<String>, pipeline: &str, zone: Zone) -> Self {
        Self {
            claimant: Arc::new(Claimant::new(Layout { settings, key, zone }, pipeline)),
            declared: columns,
            committed: None,
            table_id: Uuid::new_v4().to_string(),
            share: Share::default(),
            stage: Stage::Unclaimed,
            is_cleared: false,
        }
    }

    /// Removes the pipeline's progress, and fences whoever still runs it. The topic and its rows stay.
    pub async fn forget(&mut self) -> Result<()> {
        let (claimant, old) = (Arc::clone(&self.claimant), std::mem::take(&mut self.share));
        (self.stage, self.committed, self.table_id) = (Stage::Unclaimed, None, Uuid::new_v4().to_string());
        blocking::run(move |caller| {
            old.end();
            claimant.forget(caller)
        })
        .await
    }

    /// Refuses a checkpoint that would change messages that are already written.
    fn check_checkpoint(&self, checkpoint: &Checkpoint) -> Result<()> {
        let topic = self.claimant.settings().topic();
        if self.is_cleared {
            return Err(Error::new(format!(
                "the source was truncated or is read again, and rows cannot be removed from the topic `{topic}`"
            ))
            .hint(format!("delete the topic, then {START_OVER}")));
        }
        if !checkpoint.edits.is_empty() && self.committed.is_some() {
            return Err(Error::new(format!(
                "a column was renamed or given a value in old rows, and the messages in the topic `{topic}` cannot change"
            ))
            .hint(format!("leave the column out of the query, or else {START_OVER}")));
        }
        self.check_columns(&checkpoint.columns)
    }
}

#[async_trait]
impl Sink for KafkaSink {
    async fn claim(&mut self) -> Result<()> {
        let (claimant, old) = (Arc::clone(&self.claimant), std::mem::take(&mut self.share));
        let table_id = self.table_id.clone();
        (self.stage, self.is_cleared) = (Stage::Used, false);
        self.share = blocking::run(move |caller| {
            old.end();
            Session::open(caller, claimant, table_id).map(Share::new)
        })
        .await?;
        self.stage = Stage::Claimed;
        Ok(())
    }

    async fn restore(&mut self) -> Result<Restored> {
        // Only a new claim drops the rows in an open transaction, and settles a commit whose outcome is unknown.
        if self.stage == Stage::Used {
            self.claim().await?;
        }
        let (claimant, share, is_claimed) =
            (Arc::clone(&self.claimant), self.share.clone(), self.stage == Stage::Claimed);
        if is_claimed {
            self.stage = Stage::Used;
        }
        let (head, columns, progress, note) = blocking::run(move |caller| {
            let read = |ledger: &Ledger| Ok((ledger.head()?, ledger.columns()?, ledger.progress()?, ledger.note()?));
            if is_claimed { share.session()?.with_ledger(read) } else { read(&claimant.look(caller)?) }
        })
        .await?;
        self.committed.clone_from(&columns);
        let table_id = head.map_or_else(|| self.table_id.clone(), |head| head.table_id);
        Ok(Restored { table_id, columns: columns.unwrap_or_else(|| self.declared.clone()), progress, note })
    }

    fn keeps_order(&self) -> bool {
        true
    }

    fn writer(&self, _: usize) -> Box<dyn Writer> {
        Box::new(self.share.clone())
    }

    fn check_columns(&self, columns: &Fields) -> Result<()> {
        let Layout { settings, key, .. } = &self.claimant.layout;
        settings.check(columns, key)?;
        // A key that is spelled in another way is another key, and would not replace or follow its old messages.
        let (Some(committed), false) = (&self.committed, settings.takes() == Takes::Appends) else { return Ok(()) };
        for name in settings.message_key(key) {
            let [old, new] = [committed, columns].map(|columns| Some(types::find(columns, name)?.1.data_type()));
            if let Some((old, new)) = old.zip(new).filter(|(old, new)| !(old.is_integer() && new.is_integer()))
                && let (old, new) = (types::name(old), types::name(new))
                && old != new
            {
                return Err(Error::new(format!(
                    "the key column `{name}` cannot change from {old} to {new} in a topic"
                ))
                .hint(format!("cast it to {old} in the query")));
            }
        }
        Ok(())
    }

    /// Messages that are written keep their digits, whatever becomes of the column.
    async fn holds_wide_integers(&mut self, _: &ColumnPath) -> Result<bool> {
        Ok(false)
    }

    async fn apply(&mut self, changes: ChangeRows, _: &Fields, how: &Merging) -> Result<bool> {
        let (share, checked) = (self.share.clone(), self.claimant.layout.check(&changes, &how.matching));
        let age = blocking::run(move |caller| {
            let session = share.session()?;
            checked.map_err(|error| session.fail(error))?;
            session.send(caller, &changes)
        });
        Ok(age.await? > self.claimant.settings().transaction_timeout() / 2)
    }

    fn clear(&mut self, _: RowFilter) {
        self.is_cleared = true;
    }

    async fn commit(&mut self, checkpoint: Checkpoint) -> Result<Outcome> {
        let (share, checked) = (self.share.clone(), self.check_checkpoint(&checkpoint));
        let columns = blocking::run(move |caller| {
            let (session, Checkpoint { columns, advance, note, .. }) = (share.session()?, checkpoint);
            checked.map_err(|error| session.fail(error))?;
            session.commit(caller, &advance, Some((&columns, &note))).map(|()| columns)
        });
        self.committed = Some(columns.await?);
        Ok(Outcome::Committed)
    }

    async fn bookmark(&mut self, advance: &Advance) -> Result<Outcome> {
        if !advance.is_empty() {
            let (share, advance) = (self.share.clone(), advance.clone());
            blocking::run(move |caller| share.session()?.commit(caller, &advance, None)).await?;
        }
        Ok(Outcome::Committed)
    }
}

/// Rows are staged in the open transaction, and so in no file.
#[async_trait]
impl Writer for Share {
    async fn write(&mut self, rows: RecordBatch) -> Result<()> {
        let share = self.clone();
        blocking::run(move |caller| share.session()?.send(caller, &ChangeRows::inserting(rows)).map(drop)).await
    }

    fn file_count(&self) -> usize {
        0
    }

    async fn finish(&mut self) -> Result<Vec<StagedFile>> {
        Ok(Vec::new())
    }
}
