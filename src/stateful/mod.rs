//! Pipelines whose query needs more than one record at a time.
//!
//! Each outside source is landed in an internal table by a pipeline of its own. At a checkpoint, the incremental engine
//! turns the changes of those tables, and of any others that the query reads, into the change of the result. That goes
//! into the sink in one commit with an [`Entry`], which names the versions that were read and the files of the state.

mod arrivals;
mod checkpoint;
mod compile;
mod decide;
mod entry;
mod input;
mod internal;
mod output;
mod processing_time;
mod run;
mod stage;

pub use self::{
    arrivals::Stamped,
    compile::{Blueprint, Compiled, Leaf, Outline},
    entry::Entry,
    input::{Input, Landing},
    internal::{Internal, Landed, whereabouts},
    output::Output,
    run::Stateful,
};

/// The way on for a pipeline that can neither go on from its rows in the sink nor take them back.
const START_ANEW: &str = "give the pipeline another 'pipeline.name', under which it writes its whole result again";

/// For a pipeline that shares its sink, and has no copy of its result.
pub fn unknown_rows() -> freshet_api::Error {
    freshet_api::Error::new("the result cannot be replaced, since nothing tells which rows of the sink belong to it")
        .hint(format!("remove those rows, and {START_ANEW}"))
}
