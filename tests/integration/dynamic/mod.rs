mod differential;
mod guarantees;
mod plans;
mod queries;
mod schedules;
