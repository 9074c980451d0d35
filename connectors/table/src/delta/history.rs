//! The changes between a table's versions, read from the adds, removes and deletion vectors in its log.

use std::{collections::BTreeMap, sync::Arc};

use arrow::datatypes::{FieldRef, Fields};
use freshet_api::{
    Error, Result,
    change::{SourceColumn, TableChange},
    types,
};
use freshet_storage::read::Pick;
use roaring::RoaringBitmap;

use super::actions::{Line, Metadata, Moves};
use crate::{DataFile, Slice, Table};

/// What one version changed. Files that were merely rearranged leave no trace.
pub struct Step {
    /// Those of the version before, which the removed rows have.
    pub old_columns: Fields,
    pub removed: Vec<Slice>,
    pub added: Vec<Slice>,
    /// If it changed only columns. Its files then count as rearranged.
    pub statements: Vec<TableChange>,
    /// How many rows are known to be among both the removed and the added.
    pub copied_rows: u64,
}

/// What several versions changed together. A row that came and went in the same file is left out.
#[derive(Default)]
pub struct Changes {
    pub removed: Vec<Slice>,
    pub added: Vec<Slice>,
    /// The columns that were dropped, renamed or retyped on the way, whose values the slices do not account for.
    pub altered: Vec<String>,
    copied_rows: u64,
}

impl Changes {
    pub fn row_count(&self) -> u64 {
        self.removed.iter().chain(&self.added).map(|slice| slice.pick.count(0)).sum()
    }

    /// At least this many did more than move to a copy of their file.
    pub fn without_copies(&self) -> u64 {
        self.row_count().saturating_sub(self.copied_rows.saturating_mul(2))
    }
}

/// `None` where the changes cannot be made one by one.
fn statements(old: &Fields, new: &Fields, moves: &Moves) -> Option<Vec<TableChange>> {
    let origin = |name: &String| match moves.iter().find(|(to, _)| types::same_name(to, name)) {
        Some((_, from)) => from.clone(),
        None => types::find(old, name).map(|(_, column)| column.name().clone()),
    };
    let kept: Vec<_> = new.iter().filter_map(|column| origin(column.name())).collect();
    let dropped = old.iter().filter(|column| !types::has_name(&kept, column.name()));
    let mut changes: Vec<_> = dropped.map(|column| TableChange::DropColumn(column.name().clone())).collect();
    for column in &types::relaxed(new) {
        changes.extend(match origin(column.name()) {
            None => Some(TableChange::AddColumn(SourceColumn::optional(column.name(), column.data_type().clone()))),
            Some(from) if types::same_name(&from, column.name()) => None,
            Some(from) => Some(TableChange::RenameColumn { from, to: column.name().clone() }),
        });
    }
    TableChange::one_by_one(changes)
}

impl Table {
    /// The table as it was, or `None` if its log no longer reaches back that far.
    pub async fn at_version(&self, version: u64) -> Result<Option<Self>> {
        if version == self.version {
            return Ok(Some(self.clone()));
        }
        if self.format.is_some() || self.stat(version).await?.is_none() {
            return Ok(None);
        }
        Ok(Self::open_at(&self.location, Some(version)).await?.filter(|table| table.id() == self.id()))
    }

    /// Moves on by one version, if there is a next one. Stepping from one version to another gives all the changes
    /// between the two, in their order.
    pub async fn step(&mut self) -> Result<Option<Step>> {
        let Some(step) = self.step_unsynced().await? else { return Ok(None) };
        self.sync_log().await.map(|()| Some(step))
    }

    async fn step_unsynced(&mut self) -> Result<Option<Step>> {
        let Some((lines, entry)) = self.next_entry().await? else { return Ok(None) };
        let old_columns = self.columns().clone();
        let moves = lines
            .iter()
            .find_map(Line::column_moves)
            .or_else(|| (!lines.iter().any(Line::changes_rows)).then(Moves::new));
        let new_columns = lines.iter().find_map(|line| line.meta_data.as_ref()).map(Metadata::columns).transpose()?;
        let statements = new_columns.zip(moves).and_then(|(new, moves)| statements(&old_columns, &new, &moves));
        let mut changed = BTreeMap::<String, (Option<DataFile>, Option<DataFile>)>::new();
        let files = self.files_by_path().await?;
        for line in lines.iter().filter(|_| statements.is_none()) {
            // An add can also stand in for an earlier one of the same file.
            let removed = line.remove.iter().filter(|file| file.data_change).map(|file| (&file.path, None));
            let added = line.add.iter().filter(|file| file.data_change).map(|file| (&file.path, Some(file)));
            for (path, added) in removed.chain(added) {
                let (_, after) = changed.entry(path.clone()).or_insert_with(|| (files.get(path).cloned(), None));
                *after = added.cloned().or(after.take());
            }
        }
        let (statements, copied_rows) = (statements.unwrap_or_default(), lines.iter().find_map(Line::copied_rows));
        let copied_rows = copied_rows.filter(|_| !changed.is_empty()).unwrap_or(0);
        let mut step = Step { old_columns, removed: Vec::new(), added: Vec::new(), statements, copied_rows };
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

    /// The changes from this version to a later one, or `None` if the log no longer has them.
    pub async fn changes_until(mut self, version: u64) -> Result<Option<Changes>> {
        let (mut changes, mut by_file) = (Changes::default(), BTreeMap::<_, (DataFile, [RoaringBitmap; 2])>::new());
        while self.version < version {
            let Some(step) = self.step_unsynced().await? else { return Ok(None) };
            changes.copied_rows = changes.copied_rows.saturating_add(step.copied_rows);
            for column in &step.old_columns {
                let is_kept = |(_, now): (_, &FieldRef)| now.data_type() == column.data_type();
                let is_moved = |statement: &TableChange| match statement {
                    TableChange::DropColumn(name) | TableChange::RenameColumn { from: name, .. } => {
                        types::same_name(name, column.name())
                    }
                    _ => false,
                };
                if !types::find(self.columns(), column.name()).is_some_and(is_kept)
                    || step.statements.iter().any(is_moved)
                {
                    changes.altered.push(column.name().clone());
                }
            }
            for (side, slices) in [step.removed, step.added].into_iter().enumerate() {
                for Slice { file, pick } in slices {
                    let rows = pick.rows(self.row_count(&file).await?);
                    let (_, sides) = by_file.entry(file.path.clone()).or_insert_with(|| (file, Default::default()));
                    sides[side] |= &rows - &sides[1 - side];
                    sides[1 - side] -= rows;
                }
            }
        }
        self.sync_log().await?;
        for (file, [removed, added]) in by_file.into_values() {
            for (slices, rows) in [(&mut changes.removed, removed), (&mut changes.added, added)] {
                slices
                    .extend((!rows.is_empty()).then(|| Slice { file: file.clone(), pick: Pick::Only(Arc::new(rows)) }));
            }
        }
        Ok(Some(changes))
    }

    /// The table at an earlier version, and the changes since. `None` if its log or its files no longer have them.
    pub async fn history_since(&self, version: u64) -> Result<Option<(Self, Changes)>> {
        let history = async {
            let Some(old) = self.at_version(version).await? else { return Ok(None) };
            Ok::<_, Error>(old.clone().changes_until(self.version).await?.map(|changes| (old, changes)))
        };
        match history.await {
            Err(error) if !error.is_transient() || error.is_missing_file() => Ok(None),
            history => history,
        }
    }

    /// The partition values of each file whose rows changed after `version`, or `None` if the log does not tell.
    pub async fn partitions_changed_after(
        &self,
        version: u64,
    ) -> Result<Option<Vec<BTreeMap<String, Option<String>>>>> {
        if self.format.is_some() {
            return Ok((version == self.version).then(Vec::new));
        }
        let mut partitions = Vec::new();
        for version in version + 1..=self.version.min(self.last_change) {
            let Some((lines, _)) = self.read_entry(version).await? else { return Ok(None) };
            for line in lines.into_iter().filter(Line::changes_rows) {
                match line.add.map(|file| file.partition_values).or(line.remove.and_then(|file| file.partition_values))
                {
                    Some(values) => partitions.push(values),
                    None => return Ok(None),
                }
            }
        }
        Ok(Some(partitions))
    }
}
