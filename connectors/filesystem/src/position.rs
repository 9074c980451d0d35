//! A file's stored position, with enough of its content to know the file again.

use std::sync::Arc;

use freshet_api::{
    Result,
    progress::{Advance, Position},
};
use freshet_formats::Framer;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash64;

use crate::listing::{Identity, SourceFile, Stamp};

const VERSION: u32 = 1;

/// How many bytes a fingerprint covers at most.
pub const FINGERPRINTED: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Fingerprint {
    pub size: usize,
    hash: u64,
}

impl Fingerprint {
    pub fn of(bytes: &[u8]) -> Self {
        Self { size: bytes.len(), hash: XxHash64::oneshot(0, bytes) }
    }

    pub fn of_end(bytes: &[u8]) -> Self {
        Self::of(&bytes[bytes.len().saturating_sub(FINGERPRINTED)..])
    }

    pub fn leads(self, bytes: &[u8]) -> bool {
        bytes.get(..self.size).is_some_and(|start| Self::of(start) == self)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileState {
    pub name: String,
    pub identity: Identity,
    /// The file as it was when it was read to its end. `None` while more is left.
    pub finished: Option<Stamp>,
    pub place: Place,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Place {
    Text(TextPlace),
    Parquet { rows: u64, footer: Fingerprint },
}

/// The end of a record. Offsets count decompressed UTF-8.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TextPlace {
    pub offset: u64,
    /// The line feeds before `offset`.
    pub lines: u64,
    /// Whether the record was a last line without a line end.
    pub open_line: bool,
    pub framer: Framer,
    /// The file's first bytes, and those just before `offset`.
    pub head: Fingerprint,
    pub tail: Fingerprint,
}

impl Place {
    /// The fingerprint by which a file of another name can be looked up.
    pub fn known_by(&self) -> Fingerprint {
        match self {
            Self::Text(place) => place.head,
            Self::Parquet { footer, .. } => *footer,
        }
    }

    pub fn extent(&self) -> u64 {
        match self {
            Self::Text(place) => place.offset,
            Self::Parquet { rows, .. } => *rows,
        }
    }

    pub fn label(&self) -> String {
        match self {
            Self::Text(place) => format!("byte {}", place.offset),
            Self::Parquet { rows, .. } => format!("row {rows}"),
        }
    }
}

impl FileState {
    pub fn new(file: &SourceFile, place: Place, finished: bool) -> Self {
        Self { name: file.name.clone(), identity: file.identity, finished: finished.then_some(file.stamp), place }
    }

    pub fn read(position: &Position) -> Result<Self> {
        position.state(VERSION)
    }

    pub fn position(&self, file: &SourceFile) -> Result<Arc<Position>> {
        Position::new(file.table.to_string(), self.place.label(), VERSION, self)
    }

    pub fn advance(&self, file: &SourceFile) -> Result<Advance> {
        Ok([(file.split(), Some(self.position(file)?))].into())
    }
}
