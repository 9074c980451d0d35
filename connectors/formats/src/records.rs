//! Undecoded records that share one buffer.

use std::{collections::BTreeMap, ops::Range};

use bytes::Bytes;
use freshet_api::{options::units::show_size, shape::MAX_RECORD_SIZE, types::render::escape_bytes};

/// Where the records lie in a buffer that is still being filled.
pub struct Spans {
    ranges: Vec<Range<u32>>,
    flaws: BTreeMap<u32, String>,
    max_record_size: usize,
}

impl Spans {
    /// How much of an oversized record is kept as its payload.
    pub const KEPT_OF_OVERSIZED: usize = 64 << 10;

    pub fn new(max_record_size: usize) -> Self {
        Self { ranges: Vec::with_capacity(1024), flaws: BTreeMap::new(), max_record_size }
    }

    pub fn len(&self) -> usize {
        self.ranges.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    /// Adds a record of `size` bytes. Of an oversized one, the buffer need hold only the part that is kept.
    #[inline]
    pub fn push(&mut self, start: usize, size: usize) {
        if size <= self.max_record_size {
            return self.ranges.push(start as u32..(start + size) as u32);
        }
        let limit = show_size(self.max_record_size);
        let flaw = format!("the record has {size} bytes, and '{}' is {limit}", MAX_RECORD_SIZE.key);
        self.push_flawed(start, self.kept(size), flaw);
    }

    /// Adds a record that is bad whatever it holds.
    pub fn push_flawed(&mut self, start: usize, size: usize, flaw: String) {
        self.flaws.insert(self.ranges.len() as u32, flaw);
        self.ranges.push(start as u32..(start + size) as u32);
    }

    /// How many bytes of a record of `size` the buffer has to hold.
    pub fn kept(&self, size: usize) -> usize {
        if size <= self.max_record_size { size } else { self.max_record_size.min(Self::KEPT_OF_OVERSIZED) }
    }

    pub fn over(self, bytes: Bytes) -> Records {
        Records { bytes, spans: self }
    }
}

pub struct Records {
    bytes: Bytes,
    spans: Spans,
}

impl Records {
    pub fn count(&self) -> u32 {
        self.spans.len() as u32
    }

    pub fn buffer(&self) -> &[u8] {
        &self.bytes
    }

    pub fn range(&self, record: u32) -> Range<usize> {
        let range = &self.spans.ranges[record as usize];
        range.start as usize..range.end as usize
    }

    pub fn payload(&self, record: u32) -> String {
        escape_bytes(&self.bytes[self.range(record)])
    }

    pub(crate) fn bytes(&self, record: u32) -> Result<&[u8], String> {
        match self.spans.flaws.get(&record) {
            Some(flaw) => Err(flaw.clone()),
            None => Ok(&self.bytes[self.range(record)]),
        }
    }

    /// The whole buffer, if it is UTF-8. Checking it at once is faster than checking each record.
    pub(crate) fn as_text(&self) -> Option<&str> {
        simdutf8::basic::from_utf8(&self.bytes).ok().filter(|_| self.spans.flaws.is_empty())
    }

    pub(crate) fn text(&self, record: u32) -> Result<&str, String> {
        let text = simdutf8::compat::from_utf8(self.bytes(record)?).map_err(|cause| {
            format!(
                "byte {} is not valid UTF-8; for a file in another encoding, set 'encoding', as in 'windows-1252'",
                cause.valid_up_to() + 1
            )
        })?;
        Ok(text.strip_prefix('\u{feff}').unwrap_or(text))
    }
}
