//! The file actions of one try at a commit.

use std::sync::Arc;

use arrow::datatypes::Fields;
use freshet_api::{Result, sink::StagedFile};
use roaring::RoaringBitmap;
use serde_json::{Value, json};

use crate::{DataFile, Doom, Doomed, Table, actions, rewrite::Rewriter, vectors::VectorFile};

/// What is to be done to the files.
pub struct Plan<'a> {
    pub doomed: &'a Doomed,
    pub staged: &'a [StagedFile],
    /// Those of the staged files.
    pub columns: &'a Fields,
    pub rewrites_all: bool,
    pub uses_vectors: bool,
}

#[derive(Default)]
pub struct Edit {
    removed: Vec<DataFile>,
    pub added: Vec<DataFile>,
    /// The index and the deleted rows of each added file that has some.
    marked: Vec<(usize, Arc<RoaringBitmap>)>,
    pub vector_file: Option<String>,
}

/// Statistics that were taken before rows were deleted still bound the rest.
fn loosened(stats: Option<&str>, rows: u64) -> Arc<str> {
    let stats = stats.and_then(|stats| serde_json::from_str(stats).ok());
    let mut stats = stats.filter(Value::is_object).unwrap_or_else(|| json!({}));
    (stats["numRecords"], stats["tightBounds"]) = (rows.into(), false.into());
    stats.to_string().into()
}

impl Edit {
    /// Writes what the plan needs. `None` means that the commit is fenced.
    pub async fn new(table: &mut Table, plan: Plan<'_>, rewriter: &mut Rewriter<'_>) -> Result<Option<Self>> {
        let mut stored = Vec::new();
        if plan.rewrites_all || !plan.doomed.is_empty() {
            let is_touched = |file: &&DataFile| plan.rewrites_all || plan.doomed.0.contains_key(&file.path);
            stored.extend(table.files_by_path().await?.values().filter(is_touched).cloned());
            stored.sort_by_key(|file| file.modification_time);
        }
        let (mut edit, mut vectors) = (Self::default(), VectorFile::new());
        let staged = plan.staged.iter().map(|file| (DataFile::from(file), false));
        for (file, is_stored) in stored.into_iter().map(|file| (file, true)).chain(staged) {
            let must_copy = plan.rewrites_all && is_stored;
            let deleted = match plan.doomed.0.get(&file.path) {
                None if !is_stored => {
                    edit.added.push(file);
                    continue;
                }
                None => Some(table.deleted_rows(&file).await?),
                Some(Doom::Rows(rows)) => Some(Arc::new(rows | &*table.deleted_rows(&file).await?)),
                Some(Doom::WholeFile) => None,
            };
            if let Some(deleted) = deleted {
                let rows = table.row_count(&file).await?;
                if !must_copy && is_stored && deleted.len() == file.deleted_count() {
                    continue;
                }
                if deleted.len() < rows && (must_copy || !plan.uses_vectors) {
                    let columns = if is_stored { table.columns() } else { plan.columns };
                    let Some(copies) = rewriter.copy(table, &file, columns, deleted).await? else { return Ok(None) };
                    edit.added.extend(copies.iter().map(DataFile::from));
                } else if deleted.len() < rows {
                    let (deletion_vector, stats) =
                        (Some(vectors.push(&deleted)?), Some(loosened(file.stats.as_deref(), rows)));
                    edit.marked.push((edit.added.len(), deleted));
                    edit.added.push(DataFile { deletion_vector, stats, ..file.clone() });
                }
            }
            edit.removed.extend(is_stored.then_some(file));
        }
        edit.vector_file = vectors.write(table.store()).await?;
        Ok(Some(edit))
    }

    pub fn actions(&self, data_change: bool) -> impl Iterator<Item = Value> {
        let removes = self.removed.iter().map(move |file| actions::remove(file, data_change));
        removes.chain(self.added.iter().map(move |file| actions::add(file, data_change)))
    }

    /// Spares the table reading the vectors back.
    pub fn hand_over_vectors(&self, table: &mut Table) {
        for (index, rows) in &self.marked {
            let file = &self.added[*index];
            table
                .vectors
                .extend(file.deletion_vector.clone().map(|vector| (file.path.clone(), (vector, Arc::clone(rows)))));
        }
    }
}
