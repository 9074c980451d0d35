//! Delta tables. Internal: nothing here is a stable API.
//!
//! delta-rs replays the log and writes its checkpoints. Commits are our own: a [`Table`] follows the log's tail and
//! creates the next entry, so a commit costs the same however long the table's history is.

mod actions;
mod commit;
mod manifest;
mod protocol;
mod rewrite;
mod sink;
mod stats;
mod table;

pub use actions::DataFile;
pub use commit::{Fence, Replaced, Transaction, only_adds};
pub use sink::DeltaSink;
pub use stats::of_file as file_stats;
pub use table::{Definition, Table};
