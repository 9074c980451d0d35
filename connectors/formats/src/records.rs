//! Undecoded records that share one buffer.

use std::{collections::BTreeMap, ops::Range};

use bytes::Bytes;
use freshet_api::{
    options::units::show_size,
    shape::MAX_RECORD_SIZE,
    types::render::{escape_bytes, has_escaped_bytes},
};

use crate::driver::Texts;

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

    /// The one record that a rejected payload stands for.
    pub fn revive(payload: &str, max_record_size: usize) -> Records {
        let mut spans = Self::new(max_record_size);
        if has_escaped_bytes(payload) {
            spans.push_flawed(0, payload.len(), "the payload has bytes that are not UTF-8; mend it with UPDATE".into());
        } else if payload.len() == spans.kept(usize::MAX) || payload.len() == Self::KEPT_OF_OVERSIZED {
            spans.push_flawed(
                0,
                payload.len(),
                "only the start of the record was kept; RESNAPSHOT reads it again".into(),
            );
        } else {
            spans.push(0, payload.len());
        }
        spans.over(Bytes::copy_from_slice(payload.as_bytes()))
    }

    pub fn over(self, bytes: Bytes) -> Records {
        Records { bytes, spans: self, labels: Labels::default() }
    }
}

/// What messages have besides their values.
#[derive(Default)]
pub struct Labels {
    keys: Vec<u8>,
    labels: Vec<Label>,
}

#[derive(Clone, Default)]
pub(crate) struct Label {
    key: Option<Range<usize>>,
    pub partition: i32,
    pub is_tombstone: bool,
}

impl Labels {
    pub fn push(&mut self, key: Option<&[u8]>, partition: i32, is_tombstone: bool) {
        let start = self.keys.len();
        self.keys.extend_from_slice(key.unwrap_or_default());
        self.labels.push(Label { key: key.map(|_| start..self.keys.len()), partition, is_tombstone });
    }

    pub fn byte_size(&self) -> usize {
        self.keys.len()
    }
}

pub struct Records {
    bytes: Bytes,
    spans: Spans,
    labels: Labels,
}

/// Records that have been checked for UTF-8 all at once, which is faster than one by one.
pub(crate) struct Checked<'a> {
    records: &'a Records,
    buffer: Option<&'a str>,
}

impl<'a> Checked<'a> {
    #[inline]
    pub fn text(&self, record: u32) -> Result<(&'a str, &'a [u8]), String> {
        let range = self.records.range(record);
        match self.buffer.and_then(|buffer| buffer.get(range.clone())).filter(|text| !text.starts_with('\u{feff}')) {
            Some(text) => Ok((text, &self.records.buffer()[range.start..])),
            None => self.records.text(record).map(|text| (text, text.as_bytes())),
        }
    }
}

impl Texts for Checked<'_> {
    #[inline]
    fn get(&self, record: u32) -> Result<(&str, &[u8]), String> {
        self.text(record)
    }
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

    pub fn with_labels(self, labels: Labels) -> Self {
        Self { labels, ..self }
    }

    pub(crate) fn label(&self, record: u32) -> Label {
        self.labels.labels.get(record as usize).cloned().unwrap_or_default()
    }

    pub(crate) fn key(&self, record: u32) -> Option<&[u8]> {
        Some(&self.labels.keys[self.label(record).key?])
    }

    /// A tombstone has only its key to show.
    pub fn payload(&self, record: u32) -> String {
        let key = self.key(record).filter(|_| self.label(record).is_tombstone);
        escape_bytes(key.unwrap_or(&self.bytes[self.range(record)]))
    }

    pub(crate) fn bytes(&self, record: u32) -> Result<&[u8], String> {
        match self.spans.flaws.get(&record) {
            Some(flaw) => Err(flaw.clone()),
            None => Ok(&self.bytes[self.range(record)]),
        }
    }

    pub(crate) fn checked(&self) -> Checked<'_> {
        let buffer = simdutf8::basic::from_utf8(&self.bytes).ok().filter(|_| self.spans.flaws.is_empty());
        Checked { records: self, buffer }
    }

    fn text(&self, record: u32) -> Result<&str, String> {
        let text = simdutf8::compat::from_utf8(self.bytes(record)?).map_err(|cause| {
            format!(
                "byte {} is not valid UTF-8; for a file in another encoding, set 'encoding', as in 'windows-1252'",
                cause.valid_up_to() + 1
            )
        })?;
        Ok(text.strip_prefix('\u{feff}').unwrap_or(text))
    }
}
