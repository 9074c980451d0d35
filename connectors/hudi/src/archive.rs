//! Moves old instants off the timeline, which every reader lists.

use freshet_api::Result;
use freshet_storage::{
    avro::{self, Record},
    fetch, remove_all, save,
};
use serde_json::Value;

use crate::{
    Hudi,
    log_file::LogFile,
    plans,
    state::RECORD,
    timeline::{CLEAN, Instant, REPLACE_COMMIT, ROLLBACK},
    writer::Claim,
};

const COMMITS_KEPT: usize = 30;
const COMMITS_PER_ARCHIVE: usize = 20;

fn entry(time: &str, instant: &Instant, path: &str, bytes: &[u8]) -> Result<Record> {
    let commit = || {
        let mut commit: Value = serde_json::from_slice(bytes).unwrap_or_default();
        commit.get_mut("extraMetadata").and_then(Value::as_object_mut).map(|extra| extra.remove(RECORD));
        avro::from_json(commit)
    };
    let record =
        || avro::records(path, bytes).map(|records| records.into_iter().next().map_or(avro::Value::Null, Into::into));
    let (field, metadata) = match &*instant.action {
        CLEAN => ("hoodieCleanMetadata", record()?),
        ROLLBACK => ("hoodieRollbackMetadata", record()?),
        REPLACE_COMMIT => ("hoodieReplaceCommitMetadata", commit()),
        _ => ("hoodieCommitMetadata", commit()),
    };
    let entry = Record::default().with(field, metadata).with("commitTime", time).with("stateTransitionTime", time);
    Ok(entry.with("actionType", &*instant.action).with("actionState", "COMPLETED"))
}

impl Hudi {
    /// The first instant that has to stay, if enough lie before it. A commit stays until what it retired is gone, or
    /// the groups that it replaced would come back.
    pub(crate) fn archivable(&self) -> Option<&String> {
        let commits: Vec<_> = self.timeline.commits().map(|(time, _)| time).collect();
        let is_free = |time: &&String| self.state.retired.first().is_none_or(|first| **time < first.instant);
        let count = commits.partition_point(is_free).min(commits.len().saturating_sub(COMMITS_KEPT));
        commits.get(count).copied().filter(|_| count >= COMMITS_PER_ARCHIVE)
    }

    pub(crate) async fn archive(&self, claim: &Claim) -> Result<()> {
        let Some(first_kept) = self.archivable() else { return Ok(()) };
        let completed =
            self.timeline.instants.range(..first_kept.clone()).filter(|(_, instant)| instant.completed.is_some());
        let (old, schema, mut entries) = (completed.collect::<Vec<_>>(), plans::archived()?, Vec::new());
        for (time, instant) in &old {
            let path = instant.completed.as_deref().unwrap_or_default();
            if let Some(bytes) = fetch(self.store(), path).await? {
                entries.push(schema.datum(entry(time, instant, path, &bytes)?.into())?);
            }
        }
        let mut file = LogFile::default();
        file.push_records(&schema.text, &entries);
        claim.confirm().await?;
        self.state.save_summary(self.store()).await?;
        save(self.store(), &format!(".hoodie/archived/.commits_.archive.{}_1-0-1", self.state.version), file).await?;
        let earlier_states: Vec<_> = old.iter().flat_map(|(_, instant)| &instant.earlier_states).collect();
        remove_all(self.store(), &earlier_states).await?;
        // One by one from the oldest, since readers take a commit that is missing in between for failed.
        for (_, instant) in old {
            remove_all(self.store(), &instant.completed).await?;
        }
        Ok(())
    }
}
