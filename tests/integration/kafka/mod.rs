//! Kafka, on the real broker that `scripts/services` starts.

pub mod broker;
mod changes;
mod group;
mod guarantees;
mod reading;
mod writing;
