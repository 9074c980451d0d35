//! Reads a text file in blocks, and cuts those into chunks of records without copying them.

use std::{
    fs::File,
    sync::{Arc, OnceLock},
};

use arrow::array::ArrayRef;
use bytes::Bytes;
use encoding_rs::Encoding;
use freshet_api::{
    Result,
    shape::Shape,
    source::{CHUNK_BYTES, CHUNK_RECORDS, Decoded},
};
use freshet_formats::{Decoder, Format, Frame, Framer, Input, Records, Spans};

use crate::{
    chunk::Content,
    listing::SourceFile,
    position::{FINGERPRINTED, Fingerprint, Place, TextPlace},
    source::Visit,
    text::Text,
};

const BOM: &[u8] = b"\xef\xbb\xbf";

/// The file's text from `place` on, with its first bytes, unless it is no longer the file that was read.
pub fn resume<'a>(
    file: &'a SourceFile,
    handle: &File,
    encoding: Option<&'static Encoding>,
    place: Option<&TextPlace>,
) -> Result<Option<(Text<'a>, Vec<u8>)>> {
    let head = Text::open(file, handle, encoding, 0)?.take(FINGERPRINTED)?;
    let Some(place) = place else { return Ok(Some((Text::open(file, handle, encoding, 0)?, head))) };
    if !place.head.leads(&head) {
        return Ok(None);
    }
    let mut text = Text::open(file, handle, encoding, place.offset.saturating_sub(place.tail.size as u64))?;
    Ok(place.tail.leads(&text.take(place.tail.size)?).then_some((text, head)))
}

fn count_lines(bytes: &[u8]) -> u64 {
    memchr::memchr_iter(b'\n', bytes).count() as u64
}

/// Where a buffer lies in its file.
#[derive(Clone)]
struct Cursor {
    offset: u64,
    lines: u64,
    head: Arc<[u8]>,
}

impl Cursor {
    fn pass(&mut self, bytes: &[u8]) {
        self.offset += bytes.len() as u64;
        self.lines += count_lines(bytes);
    }

    /// The place of this cursor, which has just passed `bytes`.
    fn place(&self, bytes: &[u8], framer: &Framer) -> TextPlace {
        TextPlace {
            offset: self.offset,
            lines: self.lines,
            open_line: !bytes.ends_with(b"\n"),
            framer: framer.clone(),
            head: Fingerprint::of(&self.head[..self.head.len().min(self.offset as usize)]),
            tail: Fingerprint::of_end(bytes),
        }
    }
}

struct Lines {
    decoder: Decoder,
    records: Records,
    /// Where each record ends in the buffer, and the framer's state there.
    ends: Vec<(usize, Framer)>,
    start: Cursor,
    /// Where the buffer's lines end, found once a record's position is asked for.
    line_ends: OnceLock<Vec<usize>>,
}

impl Content for Lines {
    fn record_count(&self) -> u32 {
        self.records.count()
    }

    fn byte_size(&self) -> usize {
        self.records.buffer().len()
    }

    fn decode(&self, shape: &Arc<Shape>, records: &[u32]) -> Result<Decoded> {
        self.decoder.decode(shape, &self.records, records)
    }

    fn metadata(&self, key: &str, records: &[u32]) -> Result<ArrayRef> {
        self.decoder.metadata(key, &self.records, records)
    }

    fn position(&self, record: u32) -> String {
        let start = self.records.range(record).start;
        let line_ends = self.line_ends.get_or_init(|| memchr::memchr_iter(b'\n', self.records.buffer()).collect());
        let line = self.start.lines + line_ends.partition_point(|end| *end < start) as u64 + 1;
        match self.ends[record as usize].1.is_inside_array() {
            // A whole array may stand on one line.
            true => format!("line {line}, byte {}", self.start.offset + start as u64),
            false => format!("line {line}"),
        }
    }

    fn payload(&self, record: u32) -> String {
        self.records.payload(record)
    }

    fn place_after(&self, record: u32) -> Place {
        let (end, framer) = &self.ends[record as usize];
        let (bytes, mut cursor) = (&self.records.buffer()[..*end], self.start.clone());
        cursor.pass(bytes);
        Place::Text(cursor.place(bytes, framer))
    }
}

pub struct TextReader<'a, 'v> {
    visit: &'a mut Visit<'v>,
    format: &'a Format,
    text: Text<'a>,
    framer: Framer,
    /// The bytes from `cursor` on that have been read and not cut.
    buffer: Bytes,
    cursor: Cursor,
    input: Input,
    /// Whether the next bytes carry on a line that was already taken as a record.
    continues_line: bool,
}

impl<'a, 'v> TextReader<'a, 'v> {
    pub fn new(
        visit: &'a mut Visit<'v>,
        format: &'a Format,
        resumed: (Text<'a>, Vec<u8>),
        place: Option<TextPlace>,
    ) -> Self {
        let (text, head) = resumed;
        let (offset, lines, open_line, framer) =
            place.map(|place| (place.offset, place.lines, place.open_line, place.framer)).unwrap_or_default();
        let (cursor, input) = (Cursor { offset, lines, head: head.into() }, Input::Partial);
        let continues_line = open_line && !format.kind.is_json();
        Self { visit, format, text, framer, buffer: Bytes::new(), cursor, input, continues_line }
    }

    /// Sends the file's records, and returns what is wrong with its end if that could not be read.
    pub fn read(mut self) -> Result<Option<String>> {
        while self.input == Input::Partial && !self.visit.is_closed() {
            if self.buffer.len() > self.visit.request.max_record_size + 2 {
                if !self.reject_oversized()? {
                    break;
                }
            } else {
                self.fill()?;
            }
            while self.cut_chunk()? {}
        }
        Ok(self.unfinished_end())
    }

    fn unfinished_end(&self) -> Option<String> {
        let line = self.cursor.lines + 1;
        if self.text.cut_short {
            Some(format!("the gzip stream is cut short at line {line}"))
        } else if !self.buffer.is_empty() {
            Some(format!("the record at line {line} is not complete"))
        } else {
            self.framer.is_inside_array().then(|| "the array of records is not closed".into())
        }
    }

    fn fill(&mut self) -> Result<()> {
        // Doubling keeps a long record from being scanned often, but past the longest it would only take memory.
        let (left, longest) = (std::mem::take(&mut self.buffer), self.visit.request.max_record_size);
        let wanted = left.len().min(longest.saturating_sub(left.len())).max(CHUNK_BYTES);
        let mut block = Vec::with_capacity(if left.is_empty() { 0 } else { left.len() + wanted });
        block.extend_from_slice(&left);
        drop(left);
        let ended = self.text.fill(&mut block, wanted)?;
        self.buffer = block.into();
        self.input = match ended {
            false => Input::Partial,
            true if self.visit.request.follow || self.text.cut_short => Input::Growing,
            true => Input::Ended,
        };
        Ok(())
    }

    /// Sends the records at the start of the buffer, and says whether more may follow in it.
    fn cut_chunk(&mut self) -> Result<bool> {
        let (request, file) = (self.visit.request, Arc::clone(&self.visit.file));
        let (mut spans, mut ends) = (Spans::new(request.max_record_size), Vec::new());
        let mut at = if self.cursor.offset == 0 && self.buffer.starts_with(BOM) { BOM.len() } else { 0 };
        loop {
            let (rest, mut framer) = (&self.buffer[at..], self.framer.clone());
            let frame = match self.continues_line {
                true => Framer::line(rest, self.input),
                false => framer.next(self.format, &request.declared_columns, &file.name, rest, self.input)?,
            };
            match frame {
                Frame::Incomplete => break,
                Frame::Skip(size) => at += size,
                Frame::Record { .. } if spans.len() == CHUNK_RECORDS => break,
                Frame::Record { size, taken } => {
                    if self.continues_line {
                        let flaw = "this text was added to a last line that an earlier run had already taken";
                        spans.push_flawed(at, size, flaw.into());
                    } else {
                        spans.push(at, size);
                    }
                    at += taken;
                    ends.push((at, framer.clone()));
                }
            }
            (self.framer, self.continues_line) = (framer, false);
        }
        let (bytes, start) = (self.buffer.split_to(at), self.cursor.clone());
        let Some((end, framer)) = ends.last() else {
            self.cursor.pass(&bytes);
            return Ok(false);
        };
        self.cursor.pass(&bytes[..*end]);
        let place = self.cursor.place(&bytes[..*end], framer);
        self.cursor.pass(&bytes[*end..]);
        let is_full = spans.len() == CHUNK_RECORDS;
        self.send(spans.over(bytes), ends, start, place)?;
        Ok(is_full)
    }

    /// Passes over the record that fills the buffer. Returns `false` if its end has not been written.
    fn reject_oversized(&mut self) -> Result<bool> {
        let mut spans = Spans::new(self.visit.request.max_record_size);
        let kept = Bytes::copy_from_slice(&self.buffer[..spans.kept(usize::MAX)]);
        let (start, mut skipper) = (self.cursor.clone(), self.framer.skipper(self.format, &self.buffer));
        let last_part = loop {
            let end = skipper.feed(&self.buffer).or((self.input == Input::Ended).then_some(self.buffer.len()));
            if end.is_none() && self.input != Input::Partial {
                (self.cursor, self.buffer) = (start, kept);
                return Ok(false);
            }
            let part = self.buffer.split_to(end.unwrap_or(self.buffer.len()));
            self.cursor.pass(&part);
            match end {
                Some(_) => break part,
                None => self.fill()?,
            }
        };
        let size = (self.cursor.offset - start.offset) as usize;
        match size > self.visit.request.max_record_size {
            true => spans.push(0, size),
            false => spans.push_flawed(0, size.min(kept.len()), "the record has no proper end".into()),
        }
        self.continues_line = false;
        let place = self.cursor.place(&last_part, &self.framer);
        self.send(spans.over(kept), vec![(0, self.framer.clone())], start, place)?;
        Ok(true)
    }

    fn send(&mut self, records: Records, ends: Vec<(usize, Framer)>, start: Cursor, place: TextPlace) -> Result<()> {
        let decoder = self.format.decoder(&self.visit.request.declared_columns, &self.framer)?;
        let finished = self.input != Input::Partial && self.unfinished_end().is_none();
        let bytes_done = if self.text.is_plain { self.cursor.offset } else { 0 };
        self.visit.send(
            Lines { decoder, records, ends, start, line_ends: OnceLock::new() },
            Place::Text(place),
            finished,
            bytes_done,
        );
        Ok(())
    }
}
