//! The DataFusion view of tables and sources.

mod keys;
mod lookup;
mod netted;
mod pruning;
mod source;
mod stored;

pub use self::{
    keys::{Keys, canonical},
    lookup::Lookup,
    netted::netted_table,
    pruning::candidates,
    source::source_table,
    stored::StoredScan,
};
