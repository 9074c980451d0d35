//! Avro in Confluent's wire format: a zero byte, the id of the writer's schema, and one value.
//!
//! Each message is written out as JSON, so that a bad one fails alone, and so that types, limits and evolution are
//! those of every other format.

mod registry;
mod schema;
mod transcode;

pub use self::{registry::Registry, schema::Schema};
