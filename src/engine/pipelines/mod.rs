//! Statements that start, steer and check pipelines.

pub(super) mod alter;
mod bare_source;
pub(super) mod feeds;
pub(super) mod file;
pub(super) mod follow;
pub(super) mod ingest;
pub(super) mod keeper;
pub(super) mod launch;
pub(super) mod mirror_database;
pub(super) mod roles;
pub(super) mod sinks;
pub(super) mod stateful;
pub(super) mod statement_set;
pub(super) mod verify_mirror;
pub(super) mod wait;
