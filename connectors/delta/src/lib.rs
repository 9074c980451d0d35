//! Delta tables. Internal: nothing here is a stable API.
//!
//! delta-rs and its kernel replay the log. Commits are our own: a [`Table`] follows the log's tail and
//! creates the next entry, so a commit costs the same however long the table's history is.

mod actions;
mod bookmark;
mod checkpoint;
mod commit;
mod compact;
mod edit;
mod history;
mod leases;
mod manifest;
mod merge;
mod policy;
mod protocol;
mod read;
mod recent;
mod removal;
mod replay;
mod rewrite;
mod sink;
mod source;
mod stats;
mod table;
mod upkeep;
mod vacuum;
mod vectors;

pub use actions::DataFile;
pub use commit::{Fence, Transaction, only_adds};
pub use history::{Changes, Slice, Step};
pub use leases::{Lease, Turn};
pub use manifest::{Layers, app_id};
pub use merge::Merger;
pub use policy::{OPTIONS, Policy};
pub use read::Batches;
pub use recent::Recent;
pub use removal::{Doom, Doomed, Finder, Listed};
pub use sink::DeltaSink;
pub use source::TableSource;
pub use stats::of_file as file_stats;
pub use table::{Definition, Location, Table};
pub use upkeep::Upkeep;
pub use vacuum::{REFRESH_FOLDER, Vacuum};
