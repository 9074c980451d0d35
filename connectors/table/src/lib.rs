//! Lake tables. Internal: nothing here is a stable API.
//!
//! A [`Table`] does what is the same in every format: it reads rows, finds them by key, and runs the commit loop. Its
//! log is Delta's, unless it is given another [`Format`].

mod bookmark;
mod commit;
mod compact;
mod delta;
mod edit;
mod file;
mod format;
mod leases;
mod manifest;
mod merge;
mod policy;
mod post;
mod read;
mod removal;
mod rewrite;
mod sink;
mod stats;
mod table;
mod upkeep;

pub use commit::{Fence, Transaction, only_adds};
pub use compact::plan as plan_compaction;
pub use delta::{
    DeltaStyle,
    history::{Changes, Step},
    recent::Recent,
    source::TableSource,
    vacuum::{REFRESH_FOLDER, is_own_file},
};
pub use edit::{Edit, Thinned};
pub use file::{DataFile, Slice};
pub use format::{Format, Head, Kind, Limits, ORPHAN_AGE};
pub use leases::{Lease, Turn};
pub use manifest::{Layers, app_id};
pub use merge::Merger;
pub use policy::{OPTIONS, Policy, WRITE_MODE};
pub use post::{Post, Tenure};
pub use read::{Batches, completed};
pub use removal::{Doom, Doomed, Finder, Listed};
pub use sink::TableSink;
pub use stats::of_file as file_stats;
pub use table::{Definition, Location, Table};
pub use upkeep::{Upkeep, Vacuum};
