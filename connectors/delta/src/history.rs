//! The changes between a table's versions, read from the adds, removes and deletion vectors in its log.

use std::{collections::BTreeMap, sync::Arc};

use arrow::datatypes::Fields;
use freshet_api::{Error, Result};
use freshet_storage::read::Pick;

use crate::{DataFile, Table};

/// Some rows of one file.
#[derive(Clone, Debug)]
pub struct Slice {
    pub file: DataFile,
    pub pick: Pick,
}

/// What one version changed. Files that were merely rearranged leave no trace.
pub struct Step {
    /// Those of the version before, which the removed rows have.
    pub old_columns: Fields,
    pub removed: Vec<Slice>,
    pub added: Vec<Slice>,
}

impl Table {
    /// The table as it was, or `None` if its log no longer reaches back that far.
    pub async fn at_version(&self, version: u64) -> Result<Option<Self>> {
        if version == self.version {
            return Ok(Some(self.clone()));
        }
        if self.stat(version).await?.is_none() {
            return Ok(None);
        }
        Ok(Self::open_at(&self.location, Some(version)).await?.filter(|table| table.id() == self.id()))
    }

    /// Moves on by one version, if there is a next one. Stepping from one version to another gives all the changes
    /// between the two, in their order.
    pub async fn step(&mut self) -> Result<Option<Step>> {
        let Some((lines, entry)) = self.next_entry().await? else { return Ok(None) };
        let mut changed = BTreeMap::<String, (Option<DataFile>, Option<DataFile>)>::new();
        let files = self.files_by_path().await?;
        for line in &lines {
            // An add can also stand in for an earlier one of the same file.
            let removed = line.remove.iter().filter(|file| file.data_change).map(|file| (&file.path, None));
            let added = line.add.iter().filter(|file| file.data_change).map(|file| (&file.path, Some(file)));
            for (path, added) in removed.chain(added) {
                let (_, after) = changed.entry(path.clone()).or_insert_with(|| (files.get(path).cloned(), None));
                *after = added.cloned().or(after.take());
            }
        }
        let mut step = Step { old_columns: self.columns().clone(), removed: Vec::new(), added: Vec::new() };
        for change in changed.into_values() {
            match change {
                (Some(before), Some(after)) => {
                    let (old, new) = (self.deleted_rows(&before).await?, self.deleted_rows(&after).await?);
                    for (slices, rows) in [(&mut step.removed, &*new - &*old), (&mut step.added, &*old - &*new)] {
                        slices.extend(
                            (!rows.is_empty()).then(|| Slice { file: after.clone(), pick: Pick::Only(Arc::new(rows)) }),
                        );
                    }
                    self.vectors.extend(after.deletion_vector.map(|vector| (after.path, (vector, new))));
                }
                (Some(before), None) => step.removed.push(self.live(&before).await?),
                (None, Some(after)) => step.added.push(self.live(&after).await?),
                (None, None) => {}
            }
        }
        self.apply(lines, Some(entry))?;
        self.files_by_path().await?;
        let files = self.files.as_ref().ok_or_else(|| Error::internal("no files"))?;
        self.vectors.retain(|path, _| files.contains_key(path));
        Ok(Some(step))
    }
}
