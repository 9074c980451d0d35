//! The contracts between Freshet's engine and its connectors. Internal: nothing here is a stable API.
//!
//! To add a source, implement the traits in [`source`]. To add a sink, implement those in [`sink`].

pub mod change;
pub mod error;
pub mod group;
pub mod options;
pub mod progress;
pub mod shape;
pub mod sink;
pub mod source;
pub mod types;
pub mod watch;

pub use error::{Error, Result, Span};
pub use options::{OptionSpec, Options};
