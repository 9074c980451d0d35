//! Records on their way from a source, and what decoding makes of them.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};

use super::TableName;
use crate::{Result, change::Changes, progress::Advance, shape::Shape};

/// A chunk should close at about this many bytes, so that it is decoded within a core's cache, and the allocator
/// recycles its buffer.
pub const CHUNK_BYTES: usize = 480 << 10;
/// And at this many records, which bounds the rows of NULLs that tiny records make in a wide table.
pub const CHUNK_RECORDS: usize = 4096;

/// A run of records from one source table, numbered from zero.
pub trait Chunk: Send + Sync {
    fn origin(&self) -> &TableName;

    fn record_count(&self) -> u32;

    fn byte_size(&self) -> usize;

    /// Decodes `records`, which rise, into `shape` or the least widening of it that its rules allow.
    /// This is pure: the engine may call it again with another shape or fewer records.
    fn decode(&self, shape: &Arc<Shape>, records: &[u32]) -> Result<Decoded>;

    /// A metadata value for each of `records`.
    fn metadata(&self, key: &str, records: &[u32]) -> Result<ArrayRef>;

    /// Where a record is, such as a file and line.
    fn position(&self, record: u32) -> String;

    /// A record as text, for the table of rejected records.
    fn payload(&self, record: u32) -> String;

    /// The positions once the first `taken` records are done with.
    fn advance(&self, taken: u32) -> Result<Advance>;

    /// Whether the next chunk carries on the same transaction. If so, a commit waits for a later chunk or an
    /// [`Event::Progress`](super::Event::Progress), where it can.
    fn is_inside_transaction(&self) -> bool {
        false
    }

    /// Whether that commit waits even when the changes outgrow their memory.
    fn insists_on_transaction(&self) -> bool {
        false
    }
}

pub struct Decoded {
    /// The same `Arc` as was given, unless the shape changed.
    pub shape: Arc<Shape>,
    pub rows: RecordBatch,
    /// The record that each row came from. A record may give any number of rows.
    pub records: Vec<u32>,
    pub rejected: Vec<(u32, Fault)>,
    /// `None` for plain rows, which say nothing about themselves.
    pub changes: Option<Changes>,
}

/// Why a record cannot be stored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    pub reason: String,
    /// By default the pipeline stops at it, as when the table is full and later records would fail too.
    pub stops: bool,
}

impl From<String> for Fault {
    fn from(reason: String) -> Self {
        Self { reason, stops: false }
    }
}
