//! The DataFusion view of tables and sources.

mod delta;
mod source;

pub use self::{delta::DeltaScan, source::source_table};
