//! Rows on their way into a table, in one commit of one statement.

use arrow::{array::RecordBatch, datatypes::Fields};
use freshet_api::{
    Error, Result,
    sink::{Outcome, StagedFile, Writer},
    types::{Zone, convert},
};
use freshet_delta::{DataFile, Replaced, Table, Transaction, only_adds};
use freshet_storage::{Compression, write::FileWriter};

use super::{Session, resolve::Relation};

pub(super) struct Staging {
    pub table: Table,
    /// The table's columns and version when the statement began.
    columns: Fields,
    version: u64,
    zone: Zone,
    writer: FileWriter,
    files: Vec<StagedFile>,
}

/// `rows` with exactly `columns`, by name.
pub(super) fn conform(rows: &RecordBatch, columns: &Fields, zone: &Zone) -> Result<RecordBatch> {
    convert::batch(rows, columns, zone)
        .map_err(|why| Error::new(why).hint("nothing has changed; mend the value, or if it is to be rounded, CAST it"))
}

/// Whether a statement would read `table` at another version than the one whose rows it replaces.
pub(super) fn reads_other_version(relations: &[Relation], table: &Table) -> bool {
    let read = relations
        .iter()
        .filter_map(|relation| if let Relation::Stored(_, stored) = relation { stored.table.as_ref() } else { None });
    read.into_iter()
        .any(|other| other.name() == table.name() && (other.id(), other.version()) != (table.id(), table.version()))
}

impl Session {
    pub(super) fn staging(&self, table: Table, compression: Compression) -> Result<Staging> {
        table.check_writable()?;
        let writer = FileWriter::new(table.layout(compression), self.shared.supervisor.memory.per_writer());
        let (columns, version, zone) = (table.columns().clone(), table.version(), self.settings.zone()?);
        Ok(Staging { table, columns, version, zone, writer, files: Vec::new() })
    }
}

impl Staging {
    pub async fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        self.writer.write(conform(rows, &self.columns, &self.zone)?).await
    }

    /// The files of all that has been written.
    pub async fn files(&mut self) -> Result<&[StagedFile]> {
        self.files.extend(self.writer.finish().await?);
        Ok(&self.files)
    }

    /// Adds the rows and removes the `replaced` files. When fenced, the statement has to start again.
    pub async fn commit(mut self, operation: &'static str, replaced: Option<&[DataFile]>) -> Result<Outcome> {
        if self.files().await?.is_empty() && replaced.is_none_or(<[_]>::is_empty) {
            return Ok(Outcome::Committed);
        }
        let replaces = replaced.map(|files| Replaced { files, listed_at: self.version });
        loop {
            let transaction =
                Transaction { files: &self.files, replaces, ..Transaction::new(operation, &self.columns) };
            let outcome = self.table.commit(transaction).await?;
            let now = self.table.columns();
            match outcome {
                Outcome::Committed => return Ok(outcome),
                // Columns that were added meanwhile read NULL in these files.
                Outcome::Fenced if *now != self.columns && only_adds(&self.columns, now) => self.columns = now.clone(),
                Outcome::Fenced => {
                    self.table.discard(&self.files).await;
                    return Ok(outcome);
                }
            }
        }
    }
}
