//! Statements that create a table or change it once.

pub(super) mod alter;
pub(super) mod copy;
pub(super) mod create;
pub(super) mod like;
pub(super) mod modify;
pub(super) mod overwrite;
pub(super) mod staging;
pub(super) mod upkeep;
