//! What database sources share. Internal: nothing here is a stable API.
//!
//! A [`Dialect`] speaks to one kind of server. A follower keeps one pipeline at a position of the log, with the tables
//! that it has copied so far as they were at that position. The followers of one statement share a hub, which reads the
//! log once.

mod batch;
mod builder;
mod chunk;
mod claims;
mod connector;
mod dialect;
mod follower;
mod hub;
mod scan;
mod server;
pub mod settings;
mod state;

pub use self::{
    batch::{Collector, Happening, Subject},
    builder::{Cell, Layout, Rows, RowsBuilder},
    connector::Database,
    dialect::{Dialect, Listed, Log, LogPosition, Reader, Selection, Snapshot, TableInfo, Verdict},
};

/// What every message about data that the log no longer has ends with.
pub const RESNAPSHOT: &str = "ALTER PIPELINE .. RESNAPSHOT reads the source again";

pub fn digest(text: &str) -> String {
    use md5::Digest;
    hex(&md5::Md5::digest(text)[..8])
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
