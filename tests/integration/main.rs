//! Freshet from outside. The tests that need a server or Python are ignored unless `scripts/test` runs them.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod campaign;
mod cluster;
mod command_line;
mod csv;
mod daemon;
mod databases;
mod delta_protocol;
mod dynamic;
mod exactly_once;
mod examples;
mod faults;
mod files;
mod flink_functions;
mod kafka;
mod lakes;
mod language;
mod limits;
mod logical_types;
mod manual;
mod model;
mod names;
mod readers;
mod releases;
mod services;
mod sink_conformance;
mod source_conformance;
mod stateful;
mod support;
mod upkeep;
