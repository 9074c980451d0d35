//! Cuts a stream of bytes into records.

use memchr::memchr;
use serde::{Deserialize, Serialize};

use freshet_api::Result;

use crate::{Format, FormatKind, csv, json::frame::Place};

/// What may follow the bytes at hand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    /// More can be read at once.
    Partial,
    /// Nothing for now, but a writer may append.
    Growing,
    /// Nothing in this run, so a complete last record counts even without a line end.
    Ended,
}

/// What the bytes at hand start with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame {
    /// A record of `size` bytes, which with its terminator takes up `taken`.
    Record {
        size: usize,
        taken: usize,
    },
    /// This many bytes of no record.
    Skip(usize),
    Incomplete,
}

impl Frame {
    pub(crate) fn whole(size: usize) -> Self {
        Self::Record { size, taken: size }
    }

    /// The line that ends with the line feed at `end`.
    pub(crate) fn line(bytes: &[u8], end: usize) -> Self {
        match bytes[..end].strip_suffix(b"\r").map_or(end, <[u8]>::len) {
            0 => Self::Skip(end + 1),
            size => Self::Record { size, taken: end + 1 },
        }
    }
}

/// What has to be known to go on cutting a file at some offset. It is stored with the file's position.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Framer {
    #[serde(default)]
    json: Place,
    /// Known once the head of a CSV file has been read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) csv: Option<std::sync::Arc<csv::Layout>>,
}

impl Framer {
    /// `declared` are the declared column names, and `file` names the stream in warnings.
    pub fn next(
        &mut self,
        format: &Format,
        declared: &[String],
        file: &str,
        bytes: &[u8],
        input: Input,
    ) -> Result<Frame> {
        Ok(match (format.kind, &self.csv) {
            (kind, _) if kind.is_json() => self.json.next(bytes, input),
            (FormatKind::Csv, Some(layout)) => layout.next(&format.csv, bytes, input),
            (FormatKind::Csv, None) => match csv::Layout::detect(&format.csv, declared, file, bytes, input)? {
                Some((layout, head)) => {
                    self.csv = Some(layout.into());
                    Frame::Skip(head)
                }
                None => Frame::Incomplete,
            },
            _ => Self::line(bytes, input),
        })
    }

    /// The first line, whatever it holds.
    pub fn line(bytes: &[u8], input: Input) -> Frame {
        match memchr(b'\n', bytes) {
            Some(end) => Frame::line(bytes, end),
            None if input == Input::Ended && !bytes.is_empty() => Frame::whole(bytes.len()),
            None => Frame::Incomplete,
        }
    }

    /// Finds the end of the incomplete record that `bytes` start with, when that is too large to hold.
    pub fn skipper(&self, format: &Format, bytes: &[u8]) -> Skipper {
        match (format.kind, format.csv.quote) {
            (kind, _) if kind.is_json() => self.json.skipper(bytes),
            (FormatKind::Csv, Some(quote)) if memchr(b'\n', bytes).is_some() => {
                Skipper::Quoted { quote, inside: false }
            }
            _ => Skipper::Line,
        }
    }

    /// Whether the file stops inside an array of records.
    pub fn is_inside_array(&self) -> bool {
        self.json == Place::InArray
    }
}

/// Finds the end of a record without holding it or checking it.
pub enum Skipper {
    Line,
    Quoted { quote: u8, inside: bool },
    Value { depth: usize, in_string: bool, escaped: bool, begun: bool },
}

impl Skipper {
    pub(crate) fn value() -> Self {
        Self::Value { depth: 0, in_string: false, escaped: false, begun: false }
    }

    /// How many of `bytes` belong to the record, if it ends within them.
    pub fn feed(&mut self, bytes: &[u8]) -> Option<usize> {
        match self {
            Self::Line => memchr(b'\n', bytes).map(|end| end + 1),
            Self::Quoted { quote, inside } => {
                let ends = |byte: &u8| {
                    *inside ^= byte == quote;
                    *byte == b'\n' && !*inside
                };
                bytes.iter().position(ends).map(|end| end + 1)
            }
            Self::Value { depth, in_string, escaped, begun } => {
                for (at, byte) in bytes.iter().enumerate() {
                    let first = !std::mem::replace(begun, true);
                    match byte {
                        _ if std::mem::take(escaped) => {}
                        b'\\' => *escaped = *in_string,
                        b'"' => *in_string ^= true,
                        // No string holds a raw line feed, so a lost quote spoils one line at most.
                        b'\n' => *in_string = false,
                        _ if *in_string => {}
                        b'{' | b'[' => *depth += 1,
                        b',' | b']' if *depth == 0 && !first => return Some(at),
                        b'}' | b']' if *depth <= 1 => return Some(at + 1),
                        b'}' | b']' => *depth -= 1,
                        _ => {}
                    }
                }
                None
            }
        }
    }
}
