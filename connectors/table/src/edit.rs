//! What one try at a commit does to a table's files.

use std::sync::Arc;

use arrow::{array::RecordBatch, datatypes::Fields};
use freshet_api::{Result, sink::StagedFile};
use roaring::RoaringBitmap;

use crate::{DataFile, Doom, Doomed, Table, rewrite::Rewriter};

/// What is to be done to the files.
pub struct Plan<'a> {
    pub doomed: &'a Doomed,
    pub staged: &'a [StagedFile],
    /// Those of the staged files.
    pub columns: &'a Fields,
    pub rewrites_all: bool,
    /// Whether removed rows are marked, and not left out of a copy.
    pub marks_rows: bool,
}

#[derive(Default)]
pub struct Edit {
    /// The stored files of which nothing stays.
    pub dropped: Vec<DataFile>,
    /// The files that lose some rows. They are stored, or among the added ones.
    pub thinned: Vec<Thinned>,
    pub added: Vec<StagedFile>,
    /// Whether the added files were written for the new columns, in place of all stored ones.
    pub rewrites_all: bool,
    /// Whether files were picked as such, and not by their rows.
    pub picks_files: bool,
    /// How many stored rows the added files merely carry over.
    pub copied_rows: u64,
}

pub struct Thinned {
    pub file: DataFile,
    pub is_stored: bool,
    /// With the deleted ones.
    pub row_count: u64,
    /// All that are deleted from now on.
    pub deleted: Arc<RoaringBitmap>,
    /// The keys of the rows that go with this commit, in their order, if they are at hand.
    pub keys: Option<RecordBatch>,
}

impl Thinned {
    /// The rows that go with this commit, in a format that has no deletion vectors.
    pub fn newly_deleted(&self) -> RoaringBitmap {
        self.file.deleted.as_ref().map_or_else(|| (*self.deleted).clone(), |earlier| &*self.deleted - &**earlier)
    }
}

impl Edit {
    /// Writes the copies that the plan needs. `None` means that the commit is fenced.
    pub(crate) async fn new(table: &mut Table, plan: Plan<'_>, rewriter: &mut Rewriter<'_>) -> Result<Option<Self>> {
        let mut stored = Vec::new();
        if plan.rewrites_all || !plan.doomed.is_empty() {
            let is_touched = |file: &&DataFile| plan.rewrites_all || plan.doomed.rows.contains_key(&file.path);
            stored.extend(table.files_by_path().await?.values().filter(is_touched).cloned());
            stored.sort_by_key(|file| file.modification_time);
        }
        let picks_files = plan.doomed.rows.values().any(|doom| matches!(doom, Doom::WholeFile));
        let mut edit = Self { rewrites_all: plan.rewrites_all, picks_files, ..Self::default() };
        let staged = plan.staged.iter().map(|file| (DataFile::from(file), Some(file)));
        for (file, staged) in stored.into_iter().map(|file| (file, None)).chain(staged) {
            let is_stored = staged.is_none();
            let must_copy = plan.rewrites_all && is_stored;
            let deleted = match plan.doomed.rows.get(&file.path) {
                None if !is_stored => {
                    edit.added.extend(staged.cloned());
                    continue;
                }
                None => Some(table.deleted_rows(&file).await?),
                Some(Doom::Rows(rows)) => Some(Arc::new(rows | &*table.deleted_rows(&file).await?)),
                Some(Doom::WholeFile) => None,
            };
            if let Some(deleted) = deleted {
                let row_count = table.row_count(&file).await?;
                if !must_copy && is_stored && deleted.len() == file.deleted_count() {
                    continue;
                }
                if deleted.len() < row_count && (must_copy || !plan.marks_rows) {
                    edit.copied_rows += if is_stored && !must_copy { row_count - deleted.len() } else { 0 };
                    let columns = if is_stored { table.columns() } else { plan.columns };
                    let Some(copies) = rewriter.copy(table, &file, columns, deleted).await? else { return Ok(None) };
                    edit.added.extend(copies);
                } else if deleted.len() < row_count {
                    let is_whole = |keys: &&RecordBatch| keys.num_rows() as u64 == deleted.len() - file.deleted_count();
                    let keys = plan.doomed.keys.get(&file.path).filter(is_whole).cloned();
                    edit.added.extend(staged.cloned());
                    edit.thinned.push(Thinned { file, is_stored, row_count, deleted, keys });
                    continue;
                }
            }
            edit.dropped.extend(is_stored.then_some(file));
        }
        Ok(Some(edit))
    }
}
