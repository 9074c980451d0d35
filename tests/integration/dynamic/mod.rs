mod differential;
mod guarantees;
mod partitions;
mod plans;
pub mod queries;
mod schedules;
