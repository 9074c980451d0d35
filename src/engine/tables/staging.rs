//! Rows on their way into a table, in one commit of one statement.

use arrow::{array::RecordBatch, datatypes::Fields};
use freshet_api::{
    Error, Result,
    change::{ChangeRows, Matching, check_key},
    sink::{Outcome, StagedFile, Writer},
    types::Zone,
};
use freshet_storage::{Compression, write::FileWriter};
use freshet_table::{DataFile, Doom, Doomed, Finder, Listed, Merger, Table, Transaction, Upkeep, only_adds};

use crate::{
    catalog::TableRef,
    engine::{Session, resolve::Relation},
    query::conform,
};

pub(in crate::engine) struct Staging {
    table: Table,
    /// The table as it was when the statement began.
    columns: Fields,
    version: u64,
    zone: Zone,
    compression: Compression,
    writer: FileWriter,
    /// Takes the writer's place where rows replace those of their key.
    merger: Option<Merger>,
    files: Vec<StagedFile>,
    upkeep: Upkeep,
}

pub(in crate::engine) fn whole_files(files: &[DataFile]) -> Doomed {
    let mut doomed = Doomed::default();
    files.iter().for_each(|file| doomed.add(&file.path, Doom::WholeFile));
    doomed
}

/// Whether a statement would read `table` at another version than the one whose rows it replaces.
pub(in crate::engine) fn reads_other_version(relations: &[Relation], table: &Table) -> bool {
    let read = relations
        .iter()
        .filter_map(|relation| if let Relation::Stored(_, stored) = relation { stored.table.as_ref() } else { None });
    read.into_iter()
        .any(|other| other.name() == table.name() && (other.id(), other.version()) != (table.id(), table.version()))
}

impl Session {
    pub(in crate::engine) fn staging(
        &self,
        name: &TableRef,
        table: Table,
        compression: Compression,
    ) -> Result<Staging> {
        table.check_writable()?;
        let writer = FileWriter::new(table.layout(compression), self.shared.supervisor.memory.per_writer());
        let (columns, version, zone) = (table.columns().clone(), table.version(), self.settings.zone()?);
        let upkeep = Upkeep::new(version, name.holds_rejected_rows());
        Ok(Staging { table, columns, version, zone, compression, writer, merger: None, files: Vec::new(), upkeep })
    }

    /// Has each row replace the stored one of its key, if the table has one.
    pub(in crate::engine) fn upserting(&self, staging: Staging) -> Staging {
        let key = Some(staging.table.definition().key).filter(|key| !key.is_empty());
        let merger = |key| Merger::new(self.shared.supervisor.memory.merging(Matching::Key(key)), staging.compression);
        Staging { merger: key.map(merger), ..staging }
    }
}

impl Staging {
    pub async fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        let rows = conform(rows, &self.columns, &self.zone)?;
        let Some(merger) = &mut self.merger else { return self.writer.write(rows).await };
        if let Matching::Key(key) = &merger.how.matching {
            check_key(&rows, key).map_err(|why| Error::new(why).hint("nothing has changed; give every row a key"))?;
        }
        merger.apply(&mut self.table, ChangeRows::inserting(rows), &self.columns).await.map(drop)
    }

    pub async fn stored_files(&mut self) -> Result<Vec<DataFile>> {
        self.table.files().await
    }

    /// The files of all that has been written.
    pub async fn files(&mut self) -> Result<&[StagedFile]> {
        match &mut self.merger {
            Some(merger) => self.files = merger.flush(&mut self.table, &self.columns).await?,
            None => self.files.extend(self.writer.finish().await?),
        }
        Ok(&self.files)
    }

    /// Adds the rows and removes the `replaced` ones. When fenced, the statement has to start again.
    pub async fn commit(mut self, operation: &'static str, replaced: Option<Doomed>) -> Result<Outcome> {
        let is_merging = self.merger.as_ref().is_some_and(|merger| !merger.is_empty());
        if self.files().await?.is_empty() && !is_merging && replaced.as_ref().is_none_or(Doomed::is_empty) {
            return Ok(Outcome::Committed);
        }
        let mut listed = replaced.map(|rows| Listed { rows, listed_at: self.version });
        loop {
            let listed = listed.iter_mut().map(|listed| listed as &mut dyn Finder);
            let removes = listed.chain(self.merger.iter_mut().map(|merger| merger as &mut dyn Finder)).collect();
            let transaction = Transaction {
                files: &self.files,
                removes,
                compression: self.compression,
                ..Transaction::new(operation, &self.columns)
            };
            let outcome = self.table.commit(transaction).await?;
            let now = self.table.columns();
            match outcome {
                Outcome::Committed => break,
                // Columns that were added meanwhile read NULL in these files.
                Outcome::Fenced if *now != self.columns && only_adds(&self.columns, now) => self.columns = now.clone(),
                Outcome::Fenced => {
                    self.table.discard(&self.files).await;
                    return Ok(outcome);
                }
            }
        }
        self.upkeep.after_commit(&mut self.table).await;
        self.upkeep.wait().await;
        Ok(Outcome::Committed)
    }
}
