//! What users and monitors are told of the warehouse.

pub(super) mod outline;
pub(super) mod overview;
pub(super) mod reference;
pub(super) mod show;
pub(super) mod system;
