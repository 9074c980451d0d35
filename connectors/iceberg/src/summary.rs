//! A snapshot's summary. Other engines work their totals out from its own, and plan by them.

use std::collections::BTreeMap;

use freshet_api::Result;
use freshet_table::{Edit, Transaction};

use crate::{
    Iceberg,
    manifest::{Content, Entry, Manifest},
    snapshot::Changes,
};

const TOTAL_SIZE: &str = "total-files-size";
const TOTAL_EQUALITY_DELETES: &str = "total-equality-deletes";

fn files(entries: &[Entry], content: Content) -> i64 {
    entries.iter().filter(|entry| entry.content == content).count() as i64
}

fn rows(entries: &[Entry], content: Content) -> i64 {
    entries.iter().filter(|entry| entry.content == content).map(|entry| entry.rows).sum()
}

fn size(entries: &[Entry]) -> i64 {
    entries.iter().map(|entry| entry.size).sum()
}

impl Iceberg {
    /// The size of all files and the number of equality deletes, which a manifest list does not have.
    async fn unlisted_totals(&self, changes: &Changes, manifests: &[Manifest]) -> Result<(i64, i64)> {
        let inherited = |key: &str| self.metadata.current()?.summary.get(key)?.parse::<i64>().ok();
        if let (Some(before), Some(deletes)) = (inherited(TOTAL_SIZE), inherited(TOTAL_EQUALITY_DELETES))
            && let Some(after @ 0..) = before.checked_add(size(&changes.added) - size(&changes.ended))
        {
            return Ok((after, deletes));
        }
        let all = self.entries(manifests.iter()).await?;
        Ok((all.iter().map(|own| size(own)).sum(), all.iter().map(|own| rows(own, Content::EqualityDeletes)).sum()))
    }

    /// For the next snapshot, which has `manifests`.
    pub(crate) async fn summary(
        &self,
        change: &Transaction<'_>,
        edit: &Edit,
        changes: &Changes,
        manifests: &[Manifest],
    ) -> Result<BTreeMap<String, String>> {
        let (total_size, equality_deletes) = self.unlisted_totals(changes, manifests).await?;
        let operation = match (edit.dropped.is_empty() && edit.thinned.is_empty(), edit.added.is_empty()) {
            (true, _) => "append",
            _ if !change.changes_rows => "replace",
            (false, true) => "delete",
            (false, false) => "overwrite",
        };
        let total = |has_deletes, count: fn(&Manifest) -> i64| -> i64 {
            manifests.iter().filter(|manifest| manifest.has_deletes() == has_deletes).map(count).sum()
        };
        let Changes { added, ended, .. } = changes;
        let counts = [
            ("added-data-files", files(added, Content::Data)),
            ("added-records", rows(added, Content::Data)),
            ("added-delete-files", files(added, Content::PositionDeletes)),
            ("added-position-deletes", rows(added, Content::PositionDeletes)),
            ("added-files-size", size(added)),
            ("deleted-data-files", files(ended, Content::Data)),
            ("deleted-records", rows(ended, Content::Data)),
            ("removed-delete-files", files(ended, Content::PositionDeletes)),
            ("removed-position-deletes", rows(ended, Content::PositionDeletes)),
            ("removed-files-size", size(ended)),
            ("total-data-files", total(false, Manifest::live_files)),
            ("total-records", total(false, Manifest::live_rows)),
            ("total-delete-files", total(true, Manifest::live_files)),
            ("total-position-deletes", total(true, Manifest::live_rows).saturating_sub(equality_deletes)),
            (TOTAL_EQUALITY_DELETES, equality_deletes),
            (TOTAL_SIZE, total_size),
        ];
        let texts =
            [("operation", operation), ("engine-name", "freshet"), ("engine-version", env!("CARGO_PKG_VERSION"))];
        let counts = counts.into_iter().chain(change.fence.map(|fence| (fence.app_id, fence.to)));
        let mut summary = self.metadata.txns();
        summary.extend(counts.map(|(key, count)| (key.into(), count.to_string())));
        summary.extend(texts.map(|(key, text)| (key.into(), text.into())));
        Ok(summary)
    }
}
