//! The DataFusion view of tables and sources.

mod delta;
mod keys;
mod lookup;
mod netted;
mod pruning;
mod source;

pub use self::{
    delta::DeltaScan, keys::Keys, lookup::Lookup, netted::netted_table, pruning::candidates, source::source_table,
};
