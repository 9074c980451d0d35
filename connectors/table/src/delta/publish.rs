//! Turns an edit into the next entry of a Delta log.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use freshet_api::{Error, Result, types::widen};
use serde_json::{
    Value, json,
    value::{RawValue, to_raw_value},
};

use super::{actions, protocol::DELETION_VECTORS, vectors::VectorFile};
use crate::{DataFile, Edit, Table, Transaction, policy::VECTORS_PROPERTY};

/// Statistics that were taken before rows were deleted still bound the rest. The bounds stay as text, since a
/// decimal's would be rounded on its way through a float.
fn loosened(stats: Option<&str>, rows: u64) -> serde_json::Result<Arc<str>> {
    let mut stats: BTreeMap<String, Box<RawValue>> =
        stats.and_then(|stats| serde_json::from_str(stats).ok()).unwrap_or_default();
    stats.extend([("numRecords".into(), to_raw_value(&rows)?), ("tightBounds".into(), to_raw_value(&false)?)]);
    serde_json::to_string(&stats).map(Arc::from)
}

fn column_moves<'a>(change: &Transaction<'a>) -> Option<&'a actions::Moves> {
    let keeps_types = widen::changes(change.based_on, change.columns).iter().all(|change| change.from.is_none());
    let keeps_rows = change.files.is_empty() && change.removes.is_empty() && change.edits.backfills.is_empty();
    (change.alters_columns() && keeps_types && keeps_rows).then_some(&change.edits.moves)
}

impl Table {
    /// Returns `false` if someone else has taken the next version.
    pub(crate) async fn publish_entry(&mut self, change: &Transaction<'_>, edit: &Edit) -> Result<bool> {
        let (mut vectors, mut marked) = (VectorFile::new(), Vec::new());
        for thinned in &edit.thinned {
            let (deletion_vector, stats) = (
                Some(vectors.push(&thinned.deleted)?),
                Some(loosened(thinned.file.stats.as_deref(), thinned.row_count).map_err(Error::internal)?),
            );
            marked.push(DataFile { deletion_vector, stats, ..thinned.file.clone() });
        }
        let vector_file = vectors.write(self.store()).await?;

        let info = actions::commit_info(change.operation, change.only_appends(), column_moves(change));
        let mut entry = vec![actions::with_copied_rows(info, edit.copied_rows)];
        entry.extend(change.fence.map(|fence| actions::txn(fence.app_id, fence.to)));
        entry.extend(self.definition_actions(change, vector_file.is_some())?);
        let superseded = edit.thinned.iter().filter(|thinned| thinned.is_stored).map(|thinned| &thinned.file);
        entry.extend(edit.dropped.iter().chain(superseded).map(|file| actions::remove(file, change.changes_rows)));
        let is_marked: HashSet<_> = marked.iter().map(|file| &file.path).collect();
        let whole = edit.added.iter().filter(|file| !is_marked.contains(&file.path)).map(DataFile::from);
        entry.extend(marked.iter().cloned().chain(whole).map(|file| actions::add(&file, change.changes_rows)));

        if !self.append_entry(&entry).await? {
            self.discard_paths(vector_file.as_slice()).await;
            return Ok(false);
        }
        // That spares reading them back.
        for (file, thinned) in marked.into_iter().zip(&edit.thinned) {
            self.vectors.extend(file.deletion_vector.map(|vector| (file.path, (vector, Arc::clone(&thinned.deleted)))));
        }
        Ok(true)
    }

    /// Deletion vectors are turned on with the first one, so that any engine reads a table that has needed none.
    fn definition_actions(&self, change: &Transaction, has_vectors: bool) -> Result<Vec<Value>> {
        let (mut metadata, mut protocol) = (self.metadata.clone(), self.protocol.allowing(change.columns));
        if change.columns != change.based_on {
            metadata.check_names(change.columns).map_err(|error| self.about(error))?;
            metadata.set_columns(change.columns, &change.edits.moves).map_err(|error| self.about(error))?;
        }
        change.options.into_iter().try_for_each(|options| metadata.set_options(options))?;
        change.comment.into_iter().for_each(|comment| metadata.description.clone_from(comment));
        if has_vectors {
            protocol = protocol.with_feature(DELETION_VECTORS);
            metadata.configuration.insert(VECTORS_PROPERTY.into(), "true".into());
        }
        let protocol = (protocol != self.protocol).then(|| json!({"protocol": protocol}));
        Ok(protocol.into_iter().chain((metadata != self.metadata).then(|| json!({"metaData": metadata}))).collect())
    }
}
