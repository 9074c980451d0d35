//! The DataFusion view of tables and sources.

mod delta;
mod netted;
mod pruning;
mod source;

pub use self::{delta::DeltaScan, netted::netted_table, source::source_table};
