//! Bytes to Arrow rows. Internal: nothing here is a stable API.
//!
//! A [`Framer`] cuts a byte stream into [`Records`], where the transport has not done so already. A [`Decoder`]
//! turns them into rows.

mod avro;
mod csv;
mod decoder;
mod driver;
mod envelope;
mod format;
mod framing;
mod json;
mod leaf;
mod options;
mod raw;
mod records;
mod typing;

pub use decoder::Decoder;
pub use format::{Format, FormatKind};
pub use framing::{Frame, Framer, Input, Skipper};
pub use options::{FORMAT, OPTIONS};
pub use records::{Labels, Records, Spans};
