//! Bytes to Arrow rows, and back. Internal: nothing here is a stable API.
//!
//! A [`Framer`] cuts a byte stream into [`Records`], where the transport has not done so already. A [`Decoder`]
//! turns them into rows. An [`Encoder`] turns rows into messages.

mod avro;
mod csv;
mod decoder;
mod driver;
mod encoder;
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
pub use encoder::{Encoder, RowEncoder};
pub use format::{Format, FormatKind};
pub use framing::{Frame, Framer, Input, Skipper};
pub use options::{FORMAT, OPTIONS};
pub use records::{Labels, Records, Spans};

/// What reading MySQL's statements takes, in an envelope as in its log.
pub mod mysql {
    pub use crate::typing::{
        ddl::{MOVING_ROWS, NOT_COLUMNS, literal, type_of},
        tokens::{Tokens, tokenize},
    };

    /// What a type such as `int(10) unsigned` is stored as.
    pub fn stored_type(text: &str) -> arrow::datatypes::DataType {
        crate::typing::mysql::column_type(text).0
    }
}
