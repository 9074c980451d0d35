//! Bytes to Arrow rows. Internal: nothing here is a stable API.
//!
//! A [`Framer`] cuts a byte stream into [`Records`], where the transport has not done so already. A [`Decoder`]
//! turns them into rows.

mod csv;
mod driver;
mod format;
mod framing;
mod json;
mod leaf;
mod raw;
mod records;

pub use format::{Decoder, FORMAT, Format, FormatKind, OPTIONS};
pub use framing::{Frame, Framer, Input, Skipper};
pub use records::{Records, Spans};
