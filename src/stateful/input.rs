//! A table whose changes a stateful query follows.

use std::sync::Arc;

use arrow::datatypes::Fields;
use freshet_api::{Error, Result, progress::unfinished_snapshot, types};
use freshet_table::{Doom, Doomed, Layers, Listed, Table, Transaction, Vacuum};

use super::{
    Entry, Outline, START_ANEW, Stamped,
    arrivals::{Arrivals, PROGRESS_KEY, arrived_after, arrived_since},
    entry::Read,
};
use crate::{
    catalog::TableRef,
    dynamic::origins::SourceVersion,
    incremental::Source,
    pipeline::{
        note::{Definition, Note},
        recipe::Recipe,
    },
};

/// What fills an internal table.
pub struct Landing {
    pub recipe: Arc<Recipe>,
    pub definition: Definition,
}

pub struct Input {
    pub name: TableRef,
    pub table: Table,
    pub outline: Outline,
    /// `None` for a table of the user's.
    pub landing: Option<Landing>,
}

/// An input at one version.
pub struct Pinned {
    pub table: Table,
    pub read: Read,
    /// That of the pipeline which lands it.
    pub note: Note,
    /// Whether it holds what its source did at some moment.
    pub is_whole: bool,
}

impl Input {
    pub fn sink(&self) -> Stamped {
        Stamped::new(self.table.clone())
    }

    /// Its latest version, whose files stay for as long as the result lives.
    pub async fn pin(&mut self, earlier: Option<&Read>) -> Result<Pinned> {
        self.table.catch_up().await?;
        // Listed once, and then kept up by the commits.
        self.table.files().await?;
        let mut table = self.table.clone();
        table.hold().await?;
        let (layers, note) = match self.landing {
            Some(_) => Layers::latest(&mut table, PROGRESS_KEY).await?,
            None => Default::default(),
        };
        let (arrivals, floor) = (Arrivals::of(note.as_ref())?, earlier.map_or(0, |read| read.floor));
        let note = Note::read(note)?.unwrap_or_default();
        let is_whole = note.resnapshot.is_none() && unfinished_snapshot(&layers.progress()).is_none();
        Ok(Pinned {
            read: Read { table: SourceVersion::of(&self.name, &table), arrivals, floor },
            table,
            note,
            is_whole,
        })
    }

    /// Gives `source` its changes since `earlier`, or returns why they are not known.
    pub async fn find_changes(
        &self,
        source: &mut Source,
        now: &Read,
        earlier: &Read,
        read: &Fields,
    ) -> Result<Option<String>> {
        let (name, version) = (&self.outline.name, earlier.table.version);
        if version == now.table.version {
            return Ok(None);
        } else if self.outline.nature.only_grows && now.arrivals.resets != earlier.arrivals.resets {
            return Ok(Some(format!("`{name}` was read again")));
        }
        let Some((old, mut changes)) = source.table.history_since(version).await? else {
            return Ok(Some(format!("the history of `{name}` no longer reaches back to version {version}")));
        };
        if let Some(column) = read.iter().find(|column| types::has_name(&changes.altered, column.name())) {
            return Ok(Some(format!("the column `{}` of `{name}` was retyped or replaced", column.name())));
        }
        // Its rows go only when they expire, or to come back in a file with wider columns.
        if self.outline.nature.only_grows && !std::mem::take(&mut changes.removed).is_empty() {
            changes.added = arrived_since(&mut source.table, old.clone(), earlier.arrivals.last).await?;
        }
        source.earlier = Some((old, changes));
        Ok(None)
    }

    /// Removes the rows that arrived up to `floor`. No query sees them any more, so a removal that is overtaken can
    /// wait for the next.
    pub async fn remove_expired(&mut self, floor: i64) -> Result<()> {
        let (_lease, mut rows) = (self.table.catch_up_leased().await?, Doomed::default());
        for file in self.table.files().await? {
            let live = self.table.live(&file).await?.pick.rows(self.table.row_count(&file).await?);
            let expired = &live - arrived_after(&self.table, &file, floor).await?;
            rows.add(&file.path, if expired == live { Doom::WholeFile } else { Doom::Rows(expired) });
        }
        if rows.is_empty() {
            return Ok(());
        }
        let (mut listed, columns) = (Listed { rows, listed_at: self.table.version() }, self.table.columns().clone());
        self.table
            .commit(Transaction { removes: vec![&mut listed], ..Transaction::new("DELETE", &columns) })
            .await
            .map(drop)
    }

    /// No one else reads an internal table, so its files need no grace.
    pub async fn vacuum(&mut self) -> Result<()> {
        self.table.vacuum(&mut Vacuum { at_once: true, ..Vacuum::default() }).await.map(drop)
    }

    /// Refuses an internal table that is not the one which the last checkpoint read, or an older copy of it.
    pub fn check_kept(&self, last: &Entry) -> Result<()> {
        let is_lost = |read: &Read| read.table.id != self.table.id() || read.table.version > self.table.version();
        if self.landing.is_none() || !last.inputs.iter().any(|read| read.table.name == self.name && is_lost(read)) {
            return Ok(());
        }
        let (name, instead) = (
            &self.outline.name,
            if last.is_guest { START_ANEW } else { "have ALTER PIPELINE .. RESNAPSHOT read the sources anew" },
        );
        Err(Error::new(format!("the internal table that held the rows of `{name}` is gone, or is an older copy"))
            .hint(format!("restore the warehouse's folder `.internal`, or {instead}")))
    }
}
