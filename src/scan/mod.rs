//! The DataFusion view of tables and sources.

mod any_case;
mod keys;
mod lookup;
mod netted;
mod pages;
mod pruning;
mod source;
mod stored;

pub use self::{
    keys::{Keys, canonical},
    lookup::Lookup,
    netted::netted_table,
    pages::PageFilter,
    pruning::candidates,
    source::source_table,
    stored::StoredScan,
};
