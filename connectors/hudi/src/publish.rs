//! Turns an edit into a commit.
//!
//! A group that loses rows gets a log file or a new base file. A log file also takes the new rows of the keys that it
//! removes, since a reader of base files alone would otherwise see both the old row and the new.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use arrow::array::RecordBatch;
use freshet_api::{Error, Result, sink::StagedFile, types};
use freshet_storage::read::Pick;
use freshet_table::{Edit, Slice, Table, Transaction};
use roaring::RoaringBitmap;
use serde_json::{Value, json};

use crate::{
    Hudi, Settings,
    copy::{Copier, live_slices},
    plans, schema,
    state::{Defined, Group, RECORD, Record, Rows},
    style::{Name, record_keys},
    timeline::REPLACE_COMMIT,
    writer::{Claim, second_writer},
};

/// What a commit's log files may take, which is held in memory. Groups beyond that get new base files.
const MOST_LOGGED_KEYS: u64 = 500_000;
const LARGEST_LOG: u64 = 64 << 20;

/// A group as it is without the rows that it loses, and those rows, with their keys where they are at hand.
struct Loss<'a> {
    group: Group,
    rows: Vec<(String, Arc<RoaringBitmap>, Option<&'a RecordBatch>)>,
}

impl Loss<'_> {
    fn count(&self) -> u64 {
        self.rows.iter().map(|(_, rows, _)| rows.len()).sum()
    }
}

/// A commit that is being put together.
pub struct Draft {
    pub record: Record,
    /// By partition.
    stats: BTreeMap<String, Vec<Value>>,
}

impl Draft {
    pub fn new(record: Record) -> Self {
        Self { record, stats: BTreeMap::new() }
    }

    fn note(&mut self, path: &str, size: u64, earlier: Option<&Group>, mut stat: Value) -> Result<()> {
        let name = Name::expect(path)?;
        stat["prevCommit"] = earlier.map(Group::name).transpose()?.map_or("null".into(), |name| name.instant()).into();
        (stat["fileId"], stat["path"], stat["partitionPath"]) = (name.group.into(), path.into(), name.partition.into());
        (stat["totalWriteBytes"], stat["fileSizeInBytes"], stat["totalWriteErrors"]) =
            (size.into(), size.into(), 0.into());
        self.stats.entry(name.partition.into()).or_default().push(stat);
        Ok(())
    }

    pub fn add_base(&mut self, group: Group, earlier: Option<&Group>, deletes: u64) -> Result<()> {
        let inserts = if earlier.is_none() { group.base.rows } else { 0 };
        let counts =
            json!({"numWrites": group.base.rows, "numInserts": inserts, "numUpdateWrites": 0, "numDeletes": deletes});
        self.note(&group.base.path, group.base.size, earlier, counts)?;
        self.record.bases.push(group);
        Ok(())
    }
}

/// The logs of a commit, and for each partition the log that each removed key belongs in.
#[derive(Default)]
struct Logs<'a> {
    losses: Vec<(Loss<'a>, Vec<Slice>)>,
    keys: HashMap<String, HashMap<String, usize>>,
}

impl<'a> Logs<'a> {
    async fn add(&mut self, loss: Loss<'a>, key: &[String], copier: &Copier<'_>) -> Result<()> {
        let (keys, number) = (self.keys.entry(loss.group.name()?.partition.into()).or_default(), self.losses.len());
        let is_key = |rows: &&RecordBatch| {
            types::same_names(
                key,
                &rows.schema_ref().fields().iter().map(|field| field.name().clone()).collect::<Vec<_>>(),
            )
        };
        for (path, rows, known) in &loss.rows {
            if let Some(known) = known.filter(is_key) {
                keys.extend(record_keys(known, key)?.iter().flatten().map(|key| (key.to_owned(), number)));
            } else if let Some(part) = loss.group.parts().find(|part| part.path == *path) {
                let slice = Slice { file: loss.group.file(part), pick: Pick::Only(Arc::clone(rows)) };
                copier.keys(&slice, |key| keys.extend([(key.into(), number)])).await?;
            }
        }
        self.losses.push((loss, Vec::new()));
        Ok(())
    }

    /// Takes the rows of a staged file that are updates, and adds them to `gone`.
    async fn take_updates(&mut self, staged: &Group, gone: &mut RoaringBitmap, copier: &Copier<'_>) -> Result<()> {
        let Some(keys) = self.keys.get_mut(staged.name()?.partition).filter(|keys| !keys.is_empty()) else {
            return Ok(());
        };
        let (file, mut row, mut updates) = (staged.file(&staged.base), 0, BTreeMap::<_, RoaringBitmap>::new());
        let route = |key: &str| {
            // Two values can share a folder, as NULL does with the text that stands for it.
            let is_beside = |number: &usize| self.losses[*number].0.group.partition == staged.partition;
            if let Some(number) = keys.get(key).copied().filter(|number| !gone.contains(row) && is_beside(number)) {
                keys.remove(key);
                updates.entry(number).or_default().insert(row);
            }
            row += 1;
        };
        copier.keys(&Slice { file: file.clone(), pick: Pick::all() }, route).await?;
        for (number, rows) in updates {
            *gone |= &rows;
            self.losses[number].1.push(Slice { file: file.clone(), pick: Pick::Only(Arc::new(rows)) });
        }
        Ok(())
    }

    async fn write(self, instant: &str, copier: &Copier<'_>, draft: &mut Draft) -> Result<()> {
        let mut deletes = vec![Vec::new(); self.losses.len()];
        self.keys.into_values().flatten().for_each(|(key, number)| deletes[number].push(key));
        for ((Loss { group, rows }, updates), deletes) in self.losses.into_iter().zip(deletes) {
            let (log, size) = copier.log(&group, instant, &updates, &deletes).await?;
            let stat = json!({
                "numWrites": log.rows, "numInserts": 0, "numUpdateWrites": log.rows, "numDeletes": deletes.len(),
                "logVersion": group.logs.len() + 1, "logOffset": 0,
                "baseFile": group.name()?.file, "logFiles": [Name::expect(&log.path)?.file],
            });
            draft.note(&log.path, size, Some(&group), stat)?;
            draft.record.logs.push(log);
            draft.record.deleted.extend(rows.into_iter().map(|(path, rows, _)| (path, Rows(rows))));
        }
        Ok(())
    }
}

impl Hudi {
    fn losses<'a>(&self, edit: &'a Edit) -> Result<Vec<Loss<'a>>> {
        let thinned = edit.thinned.iter().filter(|thinned| thinned.is_stored);
        let thinned = thinned.map(|thinned| (&thinned.file.path, Some(thinned.newly_deleted()), thinned.keys.as_ref()));
        let mut losses = BTreeMap::<&str, Loss>::new();
        for (path, rows, keys) in edit.dropped.iter().map(|file| (&file.path, None, None)).chain(thinned) {
            let (id, unknown) =
                (Name::expect(path)?.group, || Error::internal(format!("`{path}` is in no file group")));
            let group = self.state.groups.get(id).ok_or_else(unknown)?;
            let loss = losses.entry(id).or_insert_with(|| Loss { group: group.clone(), rows: Vec::new() });
            let part = loss.group.part(path).ok_or_else(unknown)?;
            let rows = rows.unwrap_or_else(|| Pick::Except(Arc::clone(&part.deleted.0)).rows(part.rows));
            *Arc::make_mut(&mut part.deleted.0) |= &rows;
            loss.rows.push((path.clone(), Arc::new(rows), keys));
        }
        Ok(losses.into_values().collect())
    }

    /// Whether nothing has been committed since this state. An instant that someone else has begun is an error.
    pub(crate) fn is_current(&self, claim: &Claim) -> Result<bool> {
        let own = claim.pending.as_ref().map(|pending| &pending.instant);
        let is_foreign =
            |time: &&String| **time > claim.last_inherited && **time > claim.last_commit && Some(*time) != own;
        match self.timeline.pending().map(|(time, _)| time).find(is_foreign) {
            Some(time) => Err(second_writer(&claim.name).context(format_args!("the instant {time} is not ours"))),
            None => Ok(claim.last_commit <= self.state.instant),
        }
    }

    pub(crate) async fn publish_edit(&mut self, table: &Table, change: &Transaction<'_>, edit: &Edit) -> Result<bool> {
        let writer = Arc::clone(&self.writer);
        let mut claim = writer.claim().await?;
        if !self.is_current(&claim)? {
            // If it was our own last commit that someone has taken away, only a new look at the timeline helps.
            claim.needs_recovery = true;
            return Ok(false);
        }
        let (mut draft, definition) =
            (Draft::new(self.state.record()), change.applied_to(self.state.definition.0.clone()));
        if change.options.is_some() && Settings::of(&definition)?.merges_on_read != self.properties.merges_on_read {
            return Err(self.about(Error::new("its 'table.type' cannot be changed")));
        }
        draft.record.txn = change.fence.map(|fence| (fence.app_id.into(), fence.to));
        draft.record.definition = (definition != self.state.definition.0).then(|| Defined(definition.clone()));

        let mut losses = self.losses(edit)?;
        let replaces = !losses.is_empty()
            && (edit.rewrites_all || edit.picks_files)
            && losses.iter().all(|loss| loss.group.live_rows() == 0);
        let operation = match (replaces, losses.is_empty() && definition.key.is_empty()) {
            (true, _) => "INSERT_OVERWRITE",
            (false, true) => "INSERT",
            (false, false) => "UPSERT",
        };
        claim.needs_recovery = true;
        let instant = match replaces || edit.rewrites_all {
            true => claim.begin(REPLACE_COMMIT, plans::replacement(operation, &[])?).await?,
            false => claim.begin(writer.action, Vec::new()).await?,
        };
        if edit.rewrites_all {
            // Groups without rows go too, since their files have the old columns.
            draft.record.replaced = self.state.groups.keys().cloned().collect();
            losses.clear();
        }
        let (copier, mut logs) = (Copier::new(self, table, change.columns, change.compression), Logs::default());
        let mut room = if self.properties.merges_on_read { MOST_LOGGED_KEYS } else { 0 };
        for loss in losses {
            let (name, count, base) = (loss.group.name()?, loss.count(), &loss.group.base);
            if replaces {
                draft.record.replaced.push(name.group.into());
            } else if count <= room && count * (base.size / base.rows.max(1)) <= LARGEST_LOG {
                room -= count;
                logs.add(loss, &definition.key, &copier).await?;
            } else {
                let (path, rest) = (claim.base_path(name.partition, Some(name.group)).await?, live_slices(&loss.group));
                draft.add_base(
                    copier.base(path, &loss.group, &rest.collect::<Vec<_>>()).await?,
                    Some(&loss.group),
                    count,
                )?;
            }
        }
        let superseded: HashMap<_, _> = edit.thinned.iter().map(|own| (&own.file.path, &*own.deleted)).collect();
        for file in &edit.added {
            let (staged, mut gone) =
                (Group::of(file), superseded.get(&file.path).copied().cloned().unwrap_or_default());
            if !definition.key.is_empty() {
                logs.take_updates(&staged, &mut gone, &copier).await?;
            }
            if let Some(group) = without(file, gone, &mut claim, &copier).await? {
                draft.add_base(group, None, 0)?;
            }
        }
        logs.write(&instant, &copier, &mut draft).await?;
        self.complete(&mut claim, operation, draft).await.map(|()| true)
    }

    pub(crate) async fn complete(&mut self, claim: &mut Claim, operation: &str, draft: Draft) -> Result<()> {
        let Draft { mut record, stats } = draft;
        record.cleaned = record.cleaned.max(claim.cleaned);
        let columns = &record.definition.as_ref().unwrap_or(&self.state.definition).0.columns;
        let own = serde_json::to_string(&record).map_err(Error::internal)?;
        let mut commit = json!({
            "partitionToWriteStats": stats,
            "compacted": operation == "COMPACT",
            "extraMetadata": {"schema": schema::of_table(columns)?, RECORD: own},
            "operationType": operation,
        });
        if claim.pending.as_ref().is_some_and(|pending| pending.action == REPLACE_COMMIT) {
            let mut replaced = BTreeMap::<_, Vec<_>>::new();
            for group in record.replaced.iter().filter_map(|id| self.state.groups.get(id)) {
                replaced.entry(group.name()?.partition).or_default().push(group.name()?.group);
            }
            commit["partitionToReplaceFileIds"] = json!(replaced);
        }
        let instant =
            claim.complete(commit.to_string(), record.bases.iter().map(|group| &*group.base.path).collect()).await?;
        Arc::make_mut(&mut self.state).apply(&instant, record)
    }
}

/// The new group that a staged file makes without some of its rows, if any are left.
async fn without(
    file: &StagedFile,
    gone: RoaringBitmap,
    claim: &mut Claim,
    copier: &Copier<'_>,
) -> Result<Option<Group>> {
    let staged = Group::of(file);
    if gone.is_empty() || gone.len() == file.rows {
        return Ok(gone.is_empty().then_some(staged));
    }
    let path = claim.base_path(staged.name()?.partition, None).await?;
    let rest = Slice { file: staged.file(&staged.base), pick: Pick::Except(Arc::new(gone)) };
    copier.base(path, &staged, &[rest]).await.map(Some)
}
