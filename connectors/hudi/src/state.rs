//! A table's file groups. Each commit records how it changes them, and a summary stands for the archived commits.

use std::{collections::BTreeMap, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD as BASE64};
use freshet_api::{Error, Result, sink::StagedFile};
use freshet_storage::{Store, fetch, save};
use freshet_table::{DataFile, Definition};
use futures::{StreamExt, TryStreamExt};
use roaring::RoaringBitmap;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::DeserializeOwned};
use serde_json::Value;

use crate::{
    KIND,
    properties::{FORMAT, Properties, check_format},
    style::Name,
    timeline::{self, Timeline},
};

/// The key of a [`Record`] in a commit's `extraMetadata`.
pub const RECORD: &str = "freshet";
const SUMMARY: &str = ".hoodie/.freshet/files.json";

#[derive(Clone, Default)]
pub struct Rows(pub Arc<RoaringBitmap>);

impl Serialize for Rows {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let mut bytes = Vec::new();
        self.0.serialize_into(&mut bytes).map_err(serde::ser::Error::custom)?;
        BASE64.encode(bytes).serialize(out)
    }
}

impl<'de> Deserialize<'de> for Rows {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let bytes = BASE64.decode(String::deserialize(input)?).map_err(serde::de::Error::custom)?;
        RoaringBitmap::deserialize_from(&bytes[..]).map(|rows| Self(rows.into())).map_err(serde::de::Error::custom)
    }
}

#[derive(Clone, Default)]
pub struct Defined(pub Definition);

impl Serialize for Defined {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        self.0.to_json().map_err(serde::ser::Error::custom)?.serialize(out)
    }
}

impl<'de> Deserialize<'de> for Defined {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Definition::from_json(KIND, &Value::deserialize(input)?).map(Self).map_err(serde::de::Error::custom)
    }
}

/// A base file, or the Parquet block of a log file. A log file that only deletes has no rows.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Part {
    pub path: String,
    pub offset: u64,
    pub size: u64,
    pub rows: u64,
    pub stats: Option<Arc<str>>,
    pub deleted: Rows,
}

impl Part {
    pub fn of(file: &StagedFile) -> Self {
        let stats = file.stats.as_deref().map(Arc::from);
        Self { path: file.path.clone(), size: file.size, rows: file.rows, stats, ..Self::default() }
    }

    pub fn live_rows(&self) -> u64 {
        self.rows.saturating_sub(self.deleted.0.len())
    }
}

/// The latest slice of a file group.
#[derive(Clone, Serialize, Deserialize)]
pub struct Group {
    pub partition: BTreeMap<String, Option<String>>,
    pub base: Part,
    pub logs: Vec<Part>,
}

impl Group {
    pub fn of(file: &StagedFile) -> Self {
        Self { partition: file.partition.clone(), base: Part::of(file), logs: Vec::new() }
    }

    pub fn name(&self) -> Result<Name<'_>> {
        Name::expect(&self.base.path)
    }

    pub fn parts(&self) -> impl Iterator<Item = &Part> {
        [&self.base].into_iter().chain(&self.logs)
    }

    pub fn part(&mut self, path: &str) -> Option<&mut Part> {
        [&mut self.base].into_iter().chain(&mut self.logs).find(|part| part.path == path)
    }

    pub fn live_rows(&self) -> u64 {
        self.parts().map(Part::live_rows).sum()
    }

    pub fn file(&self, part: &Part) -> DataFile {
        let mut file = DataFile::default();
        (file.path, file.offset, file.size) = (part.path.clone(), part.offset, part.size);
        (file.partition_values, file.stats) = (self.partition.clone(), part.stats.clone());
        file.modification_time = Name::of(&part.path).map_or(0, |name| timeline::millis(&name.instant()));
        file.deleted = Some(Arc::clone(&part.deleted.0));
        file
    }

    pub fn live_files(&self) -> impl Iterator<Item = DataFile> {
        self.parts().filter(|part| part.live_rows() > 0).map(|part| self.file(part))
    }
}

/// What a commit changes.
#[derive(Default, Serialize, Deserialize)]
pub struct Record {
    pub format: u32,
    pub version: u64,
    pub definition: Option<Defined>,
    /// An application, and the number that names its progress.
    pub txn: Option<(String, i64)>,
    /// New groups, and new slices of others.
    pub bases: Vec<Group>,
    pub logs: Vec<Part>,
    /// By path, the rows that those logs replace or delete.
    pub deleted: Vec<(String, Rows)>,
    /// The ids of the groups that end.
    pub replaced: Vec<String>,
    /// What the versions up to this one retired is gone.
    pub cleaned: u64,
}

/// Files that only the states before a commit need.
#[derive(Clone, Serialize, Deserialize)]
pub struct Retired {
    pub version: u64,
    pub instant: String,
    pub paths: Vec<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct State {
    format: u32,
    /// The number of commits so far.
    pub version: u64,
    /// That of the last one.
    pub instant: String,
    pub last_replacement: u64,
    pub definition: Defined,
    pub txns: BTreeMap<String, i64>,
    /// By file id.
    pub groups: BTreeMap<String, Group>,
    pub retired: Vec<Retired>,
}

fn parse<T: DeserializeOwned>(path: &str, text: &[u8]) -> Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u32,
    }
    let damaged = |cause| Error::new(format!("`{path}` is damaged: {cause}")).hint("restore it from a backup");
    check_format(&format!("`{path}`"), serde_json::from_slice::<Versioned>(text).map_err(damaged)?.format)?;
    serde_json::from_slice(text).map_err(damaged)
}

/// `None` if it has just been archived.
async fn read_record(store: &Store, path: &str) -> Result<Option<Record>> {
    let Some(bytes) = fetch(store, path).await? else { return Ok(None) };
    match serde_json::from_slice::<Value>(&bytes).unwrap_or_default()["extraMetadata"][RECORD].as_str() {
        Some(text) => parse(path, text.as_bytes()).map(Some),
        None => Err(Error::new(format!("another Hudi writer has committed `{path}`, or that file is damaged"))
            .hint("Freshet has to be a Hudi table's only writer; roll that commit back with the engine that made it")),
    }
}

impl State {
    /// Also returns the timeline that it is the state of, which may be a later one.
    pub async fn load(store: &Store, properties: &Properties, mut timeline: Timeline) -> Result<(Self, Timeline)> {
        for _ in 0..5 {
            let mut state = match fetch(store, SUMMARY).await? {
                Some(text) => parse(SUMMARY, &text)?,
                None => Self { format: FORMAT, definition: Defined(properties.definition.clone()), ..Self::default() },
            };
            if state.follow(store, &timeline).await? {
                return Ok((state, timeline));
            }
            // A writer may have archived meanwhile.
            timeline = Timeline::list(store).await?.unwrap_or(timeline);
        }
        Err(Error::new(format!("commits are missing from its timeline, or `{SUMMARY}` is"))
            .hint("restore `.hoodie` from a backup; only Freshet may roll back or archive its commits"))
    }

    /// Takes in the later commits. Returns `false` if they do not follow on this state.
    pub async fn follow(&mut self, store: &Store, timeline: &Timeline) -> Result<bool> {
        if !self.instant.is_empty() && !timeline.instants.get(&self.instant).is_some_and(|own| own.is_commit()) {
            return Ok(false);
        }
        let later: Vec<_> = timeline.commits().filter(|(time, _)| **time > self.instant).collect();
        let reads: Vec<_> = later.iter().map(|(_, path)| read_record(store, path)).collect();
        let records: Vec<_> = futures::stream::iter(reads).buffered(8).try_collect().await?;
        for ((time, _), record) in later.into_iter().zip(records) {
            match record.filter(|record| record.version == self.version + 1) {
                Some(record) => self.apply(time, record)?,
                None => return Ok(false),
            }
        }
        Ok(true)
    }

    /// For the next commit.
    pub fn record(&self) -> Record {
        let cleaned = self.retired.first().map_or(self.version, |first| first.version - 1);
        Record { format: FORMAT, version: self.version + 1, cleaned, ..Record::default() }
    }

    pub fn group_of(&mut self, path: &str) -> Result<&mut Group> {
        let group = self.groups.get_mut(Name::expect(path)?.group);
        group.ok_or_else(|| Error::new(format!("its commits name `{path}`, which has no base file")))
    }

    pub fn apply(&mut self, instant: &str, record: Record) -> Result<()> {
        let Record { version, definition, txn, bases, logs, deleted, replaced, cleaned, .. } = record;
        let mut ended: Vec<_> = replaced.iter().filter_map(|id| self.groups.remove(id)).collect();
        for group in bases {
            ended.extend(self.groups.insert(group.name()?.group.into(), group));
        }
        if !ended.is_empty() || !deleted.is_empty() {
            self.last_replacement = version;
        }
        for (path, rows) in deleted {
            let part = self.group_of(&path)?.part(&path);
            part.into_iter().for_each(|part| *Arc::make_mut(&mut part.deleted.0) |= &*rows.0);
        }
        for log in logs {
            self.group_of(&log.path)?.logs.push(log);
        }
        self.retired.retain(|retired| retired.version > cleaned);
        let paths: Vec<_> = ended.iter().flat_map(Group::parts).map(|part| part.path.clone()).collect();
        self.retired.extend((!paths.is_empty()).then(|| Retired { version, instant: instant.into(), paths }));
        self.txns.extend(txn);
        definition.into_iter().for_each(|definition| self.definition = definition);
        (self.version, self.instant) = (version, instant.into());
        Ok(())
    }

    pub async fn save_summary(&self, store: &Store) -> Result<()> {
        save(store, SUMMARY, serde_json::to_vec(self).map_err(Error::internal)?).await
    }
}
