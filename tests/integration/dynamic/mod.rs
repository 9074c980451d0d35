mod differential;
mod guarantees;
mod plans;
pub mod queries;
mod schedules;
