//! Kafka, on the real broker that `scripts/services` starts.

mod broker;
mod changes;
mod guarantees;
mod reading;
