//! What a pipeline stores with each commit, besides its positions.

use std::collections::BTreeMap;

use arrow::datatypes::Fields;
use freshet_api::{
    Error, Result,
    progress::{Advance, SplitId},
    sink::{Checkpoint, ColumnEdits, Outcome, Restored, Sink},
    source::Lag,
    types,
};
use md5::{Digest, Md5};
use serde::{Deserialize, Serialize};

use super::outbox::Letters;
use crate::sql::ast::SqlType;

const VERSION: u32 = 2;
/// Partitions are read side by side, so runs can take turns in which bad record they meet first.
const HALTS_KEPT: usize = 16;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Note {
    version: u32,
    pub definition: Definition,
    pub rows_in: u64,
    pub rows_rejected: u64,
    pub lag: Option<Lag>,
    pub committed_at_micros: i64,
    pub outbox: Letters,
    /// The records at which it has stopped since it last caught up, the latest last.
    #[serde(default)]
    pub halts: Vec<Halted>,
    #[serde(default)]
    pub resnapshot: Option<Resnapshot>,
    /// What the members of a group have last said of their shares, each under its first split.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub shares: BTreeMap<SplitId, ShareNote>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hold: Option<Hold>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reread: Option<Reread>,
}

/// A member's request that the others put off their commits while it rewrites the table for a wider type.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    pub id: String,
    pub millis: u64,
}

/// The last resnapshot, which has met again all records that were rejected before it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reread {
    pub began_at_micros: i64,
    /// The id of the table of rejected records in the warehouse that did it.
    pub rejected_table: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ShareNote {
    pub lag: Option<Lag>,
    pub committed_at_micros: i64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Halted {
    pub position: String,
    /// The user wants it rejected.
    pub is_skipped: bool,
}

/// A request to read the source again, which stands until that has been done.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Resnapshot {
    /// A pattern for some of the source's tables.
    pub tables: Option<String>,
    /// The old rows and positions are gone.
    pub has_begun: bool,
}

/// The parts of a pipeline's definition that outlast the statement.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Definition {
    pub zone: String,
    pub source: String,
    /// The table that `source` stood for, unless it was a pattern or a declared source.
    pub literal: Option<String>,
    /// Whether `AS TABLE` named it without a database or catalog.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_bare: bool,
    /// A digest of its query or added columns.
    pub logic: String,
    /// The source's columns when its query was compiled.
    pub source_columns: Vec<(String, SqlType)>,
    /// The key of the source's tables, once a record has shown it.
    #[serde(default)]
    pub source_key: Option<Vec<String>>,
    /// By name, the columns that its query sees of each further table, and of each input if it is stateful.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub shown: BTreeMap<String, Vec<String>>,
}

impl Definition {
    pub fn frozen_columns(&self) -> Fields {
        self.source_columns.iter().map(|(name, SqlType(data_type))| types::nullable(name, data_type.clone())).collect()
    }

    pub fn freeze(&mut self, columns: &Fields) {
        self.source_columns =
            columns.iter().map(|column| (column.name().clone(), SqlType(column.data_type().clone()))).collect();
    }
}

/// A short, stable name for any text.
pub fn digest(text: &str) -> String {
    Md5::digest(text).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Commits just the note.
pub async fn commit(sink: &mut dyn Sink, columns: Fields, note: &mut Note) -> Result<Outcome> {
    let (edits, note) = (ColumnEdits::default(), note.stamped()?);
    sink.commit(Checkpoint { columns, edits, files: Vec::new(), advance: Advance::new(), note }).await
}

/// Commits a change of a pipeline's note, which fences whoever runs it.
pub async fn amend(sink: &mut dyn Sink, change: impl Fn(&mut Note, &Restored) -> Result<()>) -> Result<()> {
    loop {
        let mut restored = sink.restore().await?;
        let mut note = Note::read(restored.note.take())?.unwrap_or_default();
        change(&mut note, &restored)?;
        if commit(sink, restored.columns, &mut note).await? == Outcome::Committed {
            return Ok(());
        }
    }
}

impl Note {
    pub fn read(stored: Option<serde_json::Value>) -> Result<Option<Self>> {
        let Some(stored) = stored else { return Ok(None) };
        match stored["version"].as_u64().unwrap_or_default().try_into().unwrap_or(u32::MAX) {
            version if version > VERSION => Err(Error::newer_format("the pipeline's state", version, VERSION)),
            _ => serde_json::from_value(stored)
                .map_err(|cause| Error::new(format!("the pipeline's state is damaged: {cause}"))),
        }
    }

    /// Returns whether that is news.
    pub fn halt_at(&mut self, position: &str) -> bool {
        let is_new = self.halts.iter().all(|halt| halt.position != position);
        self.halts.extend(is_new.then(|| Halted { position: position.into(), is_skipped: false }));
        let old = self.halts.len().saturating_sub(HALTS_KEPT);
        self.halts.extract_if(..old, |halt| !halt.is_skipped).for_each(drop);
        is_new
    }

    /// Whether the record at `position` is to be rejected, which holds once.
    pub fn take_skip(&mut self, position: &str) -> bool {
        self.halts.extract_if(.., |halt| halt.is_skipped && halt.position == position).count() > 0
    }

    pub fn stamped(&mut self) -> Result<serde_json::Value> {
        (self.version, self.committed_at_micros) = (VERSION, chrono::Utc::now().timestamp_micros());
        serde_json::to_value(self).map_err(Error::internal)
    }
}
