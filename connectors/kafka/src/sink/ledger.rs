//! A pipeline's records in the progress topic.
//!
//! A record's key is `[topic, pipeline, entry, part]`. An entry is JSON, cut into as many parts as it needs. Each
//! part is overwritten or tombstoned by name, so compaction changes nothing.
//!
//! | Entry | Holds | Written |
//! |---|---|---|
//! | `owner` | Who claimed the pipeline last | By each claim |
//! | `split:<id>` | A position | When it moves |
//! | `columns`, `note` | The checkpoint's | When they change |
//! | `head` | What ties the rest to one topic | Last in each commit and bookmark |

use std::collections::BTreeMap;

use arrow::datatypes::Fields;
use freshet_api::{
    Error, Result,
    progress::{Advance, Progress},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::columns;
use crate::position::TopicId;

const VERSION: u32 = 1;

const OWNER: &str = "owner";
const HEAD: &str = "head";
const COLUMNS: &str = "columns";
const NOTE: &str = "note";
const SPLIT: &str = "split:";

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Owner {
    /// The same in all claims of one sink.
    pub sink: String,
    pub claim: String,
    pub id_prefix: String,
}

#[derive(Serialize, Deserialize)]
pub struct Head {
    pub table_id: String,
    pub topic_id: Option<TopicId>,
    pub id_prefix: String,
    /// As [`super::messages::Layout::convention`] has it.
    pub convention: String,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    /// How many parts the pipeline has besides its owner and its head.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    parts: Option<usize>,
    #[serde(flatten)]
    body: T,
}

type Part = (String, usize);

/// A part's new bytes, or its tombstone.
pub type Edit = (Part, Option<Vec<u8>>);

pub struct Ledger {
    pipeline: String,
    /// What the keys of the pipeline's records start with.
    prefix: Vec<u8>,
    parts: BTreeMap<Part, Vec<u8>>,
    /// What has been read since the last head. A reader can be held up in the middle of a committed transaction.
    unsealed: Vec<Edit>,
}

impl Ledger {
    pub fn new(topic: &str, pipeline: &str) -> Self {
        let prefix = format!("[{},{},", Value::from(topic), Value::from(pipeline)).into_bytes();
        Self { pipeline: pipeline.into(), prefix, parts: BTreeMap::new(), unsealed: Vec::new() }
    }

    pub fn key(&self, (entry, part): &Part) -> Vec<u8> {
        [&self.prefix[..], format!("{},{part}]", Value::from(entry.as_str())).as_bytes()].concat()
    }

    /// Takes the next record of the topic, whoever's it is.
    pub fn read(&mut self, key: &[u8], value: Option<&[u8]>) {
        let rest = key.strip_prefix(&self.prefix[..]);
        if let Some(part) = rest.and_then(|rest| serde_json::from_slice(&[b"[", rest].concat()).ok()) {
            self.apply([(part, value.map(Vec::from))]);
        }
    }

    pub fn apply(&mut self, edits: impl IntoIterator<Item = Edit>) {
        for edit in edits {
            let seals = is_seal(&edit.0.0);
            self.unsealed.push(edit);
            for (part, bytes) in self.unsealed.drain(..if seals { self.unsealed.len() } else { 0 }) {
                match bytes {
                    Some(bytes) => self.parts.insert(part, bytes),
                    None => self.parts.remove(&part),
                };
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    pub fn owner(&self) -> Result<Option<Owner>> {
        Ok(self.versioned(OWNER)?.map(|owner| owner.body))
    }

    pub fn head(&self) -> Result<Option<Head>> {
        Ok(self.versioned(HEAD)?.map(|head| head.body))
    }

    pub fn note(&self) -> Result<Option<Value>> {
        self.entry(NOTE)
    }

    pub fn columns(&self) -> Result<Option<Fields>> {
        let load = |stored| columns::load(stored).ok_or_else(|| self.damaged("its columns cannot be read"));
        self.entry(COLUMNS)?.map(load).transpose()
    }

    pub fn progress(&self) -> Result<Progress> {
        let mut progress = Progress::new();
        for (entry, _) in self.parts.keys().filter(|(_, part)| *part == 0) {
            if let Some(split) = entry.strip_prefix(SPLIT) {
                progress.extend(self.entry(entry)?.map(|position| (split.to_owned(), position)));
            }
        }
        Ok(progress)
    }

    /// Retention or a deletion could take the position of a split that has not moved for long, and no other.
    pub fn check_whole(&self) -> Result<()> {
        let (written, found) = (self.versioned::<Head>(HEAD)?.and_then(|head| head.parts).unwrap_or(0), self.count());
        if written == found { Ok(()) } else { Err(self.damaged(format!("it has {found} of its {written} records"))) }
    }

    pub fn claim(owner: &Owner) -> Result<Edit> {
        Ok(((OWNER.into(), 0), Some(json(&Versioned { version: VERSION, parts: None, body: owner })?)))
    }

    /// The edits for a commit, or without a `state`, for a bookmark. No part is larger than `size`.
    pub fn commit(
        &self,
        head: &Head,
        advance: &Advance,
        state: Option<(&Fields, &Value)>,
        size: usize,
    ) -> Result<Vec<Edit>> {
        let mut edits = Vec::new();
        let mut put = |entry: &str, text: &[u8]| {
            let (mut old, mut new) = (self.parts_of(entry), text.chunks(size));
            for part in 0.. {
                match (old.next(), new.next()) {
                    (None, None) => break,
                    (old, new) if old == new => {}
                    (_, new) => edits.push(((entry.to_owned(), part), new.map(Vec::from))),
                }
            }
        };
        for (split, position) in advance {
            put(&format!("{SPLIT}{split}"), &position.as_ref().map(json).transpose()?.unwrap_or_default());
        }
        if let Some((columns, note)) = state {
            put(COLUMNS, &json(&columns::store(columns))?);
            put(NOTE, &json(note)?);
        }
        let added = edits.iter().filter(|(part, _)| !self.parts.contains_key(part)).count();
        let parts = Some(self.count() + added - edits.iter().filter(|(_, bytes)| bytes.is_none()).count());
        edits.push(((HEAD.into(), 0), Some(json(&Versioned { version: VERSION, parts, body: head })?)));
        Ok(edits)
    }

    /// The edits that leave nothing.
    pub fn forget(&self) -> Vec<Edit> {
        let (seals, others): (Vec<_>, Vec<_>) = self.parts.keys().partition(|(entry, _)| is_seal(entry));
        others.into_iter().chain(seals).map(|part| (part.clone(), None)).collect()
    }

    fn count(&self) -> usize {
        self.parts.len() - self.parts_of(HEAD).count() - self.parts_of(OWNER).count()
    }

    fn parts_of(&self, entry: &str) -> impl Iterator<Item = &[u8]> {
        self.parts.range((entry.to_owned(), 0)..(entry.to_owned(), usize::MAX)).map(|(_, bytes)| &bytes[..])
    }

    fn entry<T: DeserializeOwned>(&self, entry: &str) -> Result<Option<T>> {
        let text = self.parts_of(entry).collect::<Vec<_>>().concat();
        let parsed = (!text.is_empty()).then(|| serde_json::from_slice(&text));
        parsed.transpose().map_err(|cause| self.damaged(format!("`{entry}`: {cause}")))
    }

    fn versioned<T: DeserializeOwned>(&self, entry: &str) -> Result<Option<Versioned<T>>> {
        match self.entry::<Versioned<serde_json::Map<String, Value>>>(entry)? {
            Some(found) if found.version > VERSION => Err(Error::newer_format(self.title(), found.version, VERSION)),
            _ => self.entry(entry),
        }
    }

    fn title(&self) -> String {
        format!("the progress of `{}` in Kafka", self.pipeline)
    }

    fn damaged(&self, cause: impl std::fmt::Display) -> Error {
        Error::new(format!("{} is damaged: {cause}", self.title())).hint(super::START_OVER)
    }
}

/// Whether the entry is the last of its transaction.
fn is_seal(entry: &str) -> bool {
    entry == HEAD || entry == OWNER
}

fn json(value: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value).map_err(Error::internal)
}
