//! The Kafka sink on a real broker, as a `read_committed` reader sees it.
#![allow(clippy::unwrap_used, clippy::expect_used)]

mod messages;
mod options;
mod progress;
mod support;
mod transactions;
