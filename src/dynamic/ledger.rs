//! What the last refresh of each scope rested on. It is stored like a pipeline's progress, in the commit of the rows.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use freshet_api::{
    Error, Result,
    progress::{Advance, Position},
    sink::Outcome,
};
use freshet_table::{Fence, Layers, Table, Transaction, app_id};
use serde::{Deserialize, Serialize};

use super::{
    definition::DynamicTable,
    modes::Mode,
    now_micros,
    origins::{Origins, SourceVersion},
    scope::{Partitioning, Scope},
};
use crate::{incremental::StateFiles, pipeline::note::digest, query::parameters::Arguments, sql::Query};

const FORMAT: u32 = 1;
const HELD: &str = "held";
const PROGRESS_KEY: &str = "(dynamic)";
/// The key of the entry whose result is the list of partitions that the query has rows for.
pub const PARTITION_LIST: &str = "partitions";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub scope: Scope,
    pub arguments: Arguments,
    /// A digest of the query's text and the definition's revision.
    pub query: String,
    /// As [`DynamicTable::digest`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub definition: Option<String>,
    /// A digest of the plan that the state is for. In full mode there is neither.
    pub plan: Option<String>,
    pub state: StateFiles,
    pub sources: Vec<SourceVersion>,
    pub origins: Origins,
    /// The mode that a statement named, with the definition's epoch then.
    pub fixed: Option<(Mode, u64)>,
    /// Whether something other than a refresh has changed its rows.
    pub is_held: bool,
    /// The partitions whose rows those are. It is held until it, or each of them, is refreshed. None stands for all.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub touched: BTreeSet<Scope>,
    /// What the refresh of another scope did to it, after which its own next one is full.
    pub spoiled: Option<String>,
    pub activated_at_micros: i64,
    /// `None` if its rows were only ever inserted.
    pub refreshed_at_micros: Option<i64>,
}

#[derive(Serialize, Deserialize)]
struct Note {
    /// The version that this ledger was committed as. Any later change of rows is not a refresh.
    table_version: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    kept: Option<Kept>,
}

/// What a table's statement does not say of its definition, so that its state outlasts the catalog.
#[derive(Clone, Serialize, Deserialize)]
pub struct Kept {
    /// As [`Entry::query`].
    pub query: String,
    pub revision: u64,
    pub epoch: u64,
    pub source_columns: BTreeMap<String, Vec<String>>,
}

pub fn query_digest(revision: u64, query: &Query) -> String {
    digest(&format!("{revision} {}", query.normalized()))
}

pub struct Ledger {
    /// As of the last refresh.
    pub kept: Option<Kept>,
    layers: Layers,
    entries: BTreeMap<String, Entry>,
    /// The keys of entries that differ from what is committed.
    changed: Vec<String>,
    /// The version of the table that it was read at.
    version: u64,
}

impl Entry {
    pub fn fixed_mode(&self, table: &DynamicTable) -> Option<Mode> {
        self.fixed.filter(|(_, epoch)| *epoch == table.epoch).map(|(mode, _)| mode)
    }
}

impl Ledger {
    /// Catches up with the table.
    pub async fn read(table: &mut Table) -> Result<Self> {
        let (layers, note) = Layers::latest(table, PROGRESS_KEY).await?;
        let entries = layers.progress().into_iter().map(|(key, stored)| Ok((key, stored.state(FORMAT)?)));
        let mut entries: BTreeMap<_, Entry> = entries.collect::<Result<_>>()?;
        for entry in entries.values_mut().filter(|entry| entry.is_held && entry.touched.is_empty()) {
            entry.touched.insert(entry.scope.clone());
        }
        let note = note.map(serde_json::from_value::<Note>).transpose().map_err(Error::internal)?;
        let (since, kept) = note.map_or((0, None), |note| (note.table_version, note.kept));
        let mut ledger = Self { kept, entries, layers, changed: Vec::new(), version: table.version() };
        let partitioning = Partitioning::of(&table.definition());
        match table.partitions_changed_after(since).await? {
            Some(files) => {
                files.iter().try_for_each(|file| partitioning.scope_of_file(file).map(|own| ledger.hold(own)))?
            }
            None => ledger
                .scopes()
                .map(|entry| entry.scope.clone())
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|scope| ledger.hold(scope)),
        }
        Ok(ledger)
    }

    fn hold(&mut self, touched: Scope) {
        let mut covering: Vec<_> = self.scopes().filter(|entry| entry.scope.contains(&touched)).cloned().collect();
        if covering.is_empty() {
            covering.push(Entry { scope: touched.clone(), activated_at_micros: now_micros(), ..Entry::default() });
        }
        for mut entry in covering {
            if entry.touched.insert(touched.clone()) {
                self.set(entry.scope.key(), Some(Entry { is_held: true, ..entry }));
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.layers.id().is_none()
    }

    pub fn has_changes(&self) -> bool {
        !self.changed.is_empty()
    }

    pub fn entry(&self, key: &str) -> Option<&Entry> {
        self.entries.get(key)
    }

    pub fn scopes(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|(key, _)| *key != PARTITION_LIST).map(|(_, entry)| entry)
    }

    pub fn overlapping<'a>(&'a self, scope: &'a Scope) -> impl Iterator<Item = &'a Entry> {
        self.scopes().filter(|entry| entry.scope.overlaps(scope))
    }

    /// The oldest version of each source that some entry goes on from.
    pub fn oldest_versions(&self) -> BTreeMap<String, SourceVersion> {
        let mut oldest = BTreeMap::<String, SourceVersion>::new();
        for source in self.entries.values().flat_map(|entry| &entry.sources) {
            let own = oldest.entry(source.id.clone()).or_insert_with(|| source.clone());
            own.version = own.version.min(source.version);
        }
        oldest
    }

    /// Where the table's rows come from. A partition that no schedule will come back to is finished, like a backfill,
    /// and counts only if it was the last to be refreshed.
    pub fn origins(&self, table: &DynamicTable) -> Origins {
        let is_kept_up = |entry: &&Entry| {
            let is_finished = || !matches!(self.why_unscheduled(&entry.scope, table), None | Some(HELD));
            entry.scope.0.is_empty() || (table.settings().is_ok_and(|own| own.freshness.is_some()) && !is_finished())
        };
        let latest = self.scopes().max_by_key(|entry| entry.refreshed_at_micros);
        let entries = self.scopes().filter(is_kept_up).chain(latest);
        let mut origins: Origins = entries.flat_map(|entry| entry.origins.0.values().cloned()).collect();
        for origin in origins.0.values_mut().filter(|origin| origin.oldest.version < origin.newest) {
            origin.met_in.get_or_insert_with(|| table.table_id.clone());
        }
        origins
    }

    /// Why schedules and cascades leave a scope alone. They do not overwrite a part that is to stay, either.
    pub fn why_unscheduled(&self, scope: &Scope, table: &DynamicTable) -> Option<&'static str> {
        let (own, within) = (self.entry(&scope.key()), || self.scopes().filter(|entry| scope.contains(&entry.scope)));
        let is_inactive = |entry: &Entry| {
            let age = Duration::from_micros((now_micros() - entry.activated_at_micros).max(0) as u64);
            !scope.0.is_empty()
                && table.settings().is_ok_and(|settings| settings.active_time.is_some_and(|limit| age >= limit))
        };
        if within().any(|entry| entry.is_held) {
            Some(HELD)
        } else if within().any(|entry| !entry.scope.0.is_empty() && entry.fixed_mode(table).is_some()) {
            Some("mode fixed")
        } else if !table.parameters.iter().all(|key| own.is_some_and(|own| own.arguments.contains_key(key))) {
            Some("needs parameters")
        } else if own.is_some_and(|own| within().any(|part| part.arguments != own.arguments)) {
            Some("split")
        } else {
            own.is_some_and(is_inactive).then_some("inactive")
        }
    }

    pub fn set(&mut self, key: String, entry: Option<Entry>) {
        match entry {
            Some(entry) => self.entries.insert(key.clone(), entry),
            None => self.entries.remove(&key),
        };
        self.changed.push(key);
    }

    /// Takes a scope's new entry in place of those within it, and returns the keys whose state is of no more use.
    pub fn replace(&mut self, entry: Entry, changes_columns: bool) -> Vec<String> {
        let is_affected =
            |other: &&Entry| other.scope != entry.scope && (changes_columns || other.scope.overlaps(&entry.scope));
        let mut gone = Vec::new();
        for mut other in self.scopes().filter(is_affected).cloned().collect::<Vec<_>>() {
            let (key, is_within) = (other.scope.key(), entry.scope.contains(&other.scope));
            let why = if changes_columns {
                "the table's columns have changed"
            } else {
                "a part of it was refreshed on its own"
            };
            gone.extend(is_within.then(|| key.clone()));
            if other.touched.extract_if(.., |touched| entry.scope.contains(touched)).count() > 0 {
                other.is_held = !other.touched.is_empty();
            }
            self.set(
                key,
                (!is_within).then(|| Entry { spoiled: Some(why.into()), state: StateFiles::default(), ..other }),
            );
        }
        self.set(entry.scope.key(), Some(entry));
        gone
    }

    /// Commits the changed entries with `change`. It is fenced unless the table is still as it was read.
    pub async fn commit(&mut self, table: &mut Table, change: Transaction<'_>) -> Result<Outcome> {
        let position = |entry: &Entry| Position::new(table.name().into(), String::new(), FORMAT, entry);
        let changed =
            self.changed.iter().map(|key| Ok((key.clone(), self.entries.get(key).map(position).transpose()?)));
        let note = Note { table_version: self.version + 1, kept: self.kept.clone() };
        let note = serde_json::to_value(note).map_err(Error::internal)?;
        let manifest =
            self.layers.write(table.store(), PROGRESS_KEY, changed.collect::<Result<Advance>>()?, &note).await?;
        let (app_id, mut unmoved) = (app_id(PROGRESS_KEY), super::commit::Unmoved(self.version));
        let fence = Some(Fence { app_id: &app_id, from: self.layers.id(), to: manifest.id });
        let mut removes = vec![&mut unmoved as &mut dyn freshet_table::Finder];
        removes.extend(change.removes.into_iter().map(|finder| finder as &mut dyn freshet_table::Finder));
        let outcome = table.commit(Transaction { fence, removes, ..change }).await?;
        match outcome {
            Outcome::Committed => self.layers.push(table.store(), manifest).await,
            Outcome::Fenced => manifest.discard(table.store()).await,
        }
        Ok(outcome)
    }
}
