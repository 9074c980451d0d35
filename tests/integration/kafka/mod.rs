//! Kafka, on the real broker that `scripts/services` starts.

mod broker;
mod guarantees;
mod reading;
