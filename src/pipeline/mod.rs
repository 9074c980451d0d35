//! Pipelines: from a source's events to a sink's commits.
//!
//! A [`recipe::Recipe`] says what happens to records. For each schema it compiles to a stage, under which
//! [`process`] turns chunks into rows on every core. The [`flow`] takes the results in source order, adopts any
//! change of schema, hands rows to writers, and commits. The [`supervisor`] restarts flows and stops them.

pub mod blackhole;
mod changes;
pub mod collect;
mod evolve;
pub mod flow;
pub mod input;
pub mod lineage;
pub mod memory;
pub mod note;
pub mod options;
pub mod outbox;
pub mod pattern;
mod process;
pub mod recipe;
pub mod rejected;
pub mod resnapshot;
mod route;
pub mod sample;
pub mod source_tables;
pub mod supervisor;
pub mod transform;
pub mod writers;
