//! A file as a stream of UTF-8, whatever its compression, encoding and line ends.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
};

use encoding_rs::{DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE};
use flate2::read::MultiGzDecoder;
use freshet_api::{Error, Result};

use crate::listing::SourceFile;

const SNIFFED: usize = 4096;

const FOREIGN_KINDS: [(&[u8], &str, &str); 8] = [
    (b"PAR1\x15", "a Parquet file", "set 'format' = 'parquet', and leave it unpacked"),
    (b"PK\x03\x04", "a ZIP archive or an Excel workbook", "unpack it, or save it as CSV"),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook", "save it as CSV"),
    (b"\x28\xb5\x2f\xfd", "compressed with Zstandard", "unpack it, or use gzip"),
    (b"\xfd7zXZ", "compressed with xz", "unpack it, or use gzip"),
    (b"BZh91AY", "compressed with bzip2", "unpack it, or use gzip"),
    (b"\xff\xfe\0\0", "in UTF-32", "save it as UTF-8"),
    (b"\0\0\xfe\xff", "in UTF-32", "save it as UTF-8"),
];

pub struct Text<'a> {
    file: &'a SourceFile,
    reader: Box<dyn Read>,
    lines_end_in_cr: bool,
    /// Whether offsets in the stream are offsets in the file.
    pub is_plain: bool,
    /// Set when a gzip stream stops before its end.
    pub cut_short: bool,
}

impl<'a> Text<'a> {
    /// Reads `handle` from `offset` of its text, up to the size that it was listed with.
    pub fn open(file: &'a SourceFile, handle: &File, named: Option<&'static Encoding>, offset: u64) -> Result<Self> {
        let raw = |from: u64| -> Result<Self> {
            let mut handle = handle.try_clone().map_err(|cause| file.read_error(&cause))?;
            handle.seek(SeekFrom::Start(from)).map_err(|cause| file.read_error(&cause))?;
            let reader = Box::new(handle.take(file.stamp.size.saturating_sub(from)));
            Ok(Self { file, reader, lines_end_in_cr: false, is_plain: true, cut_short: false })
        };
        let is_gzip = raw(0)?.take(2)? == [0x1f, 0x8b];
        let unpacked = || raw(0).map(|raw| if is_gzip { raw.through(MultiGzDecoder::new) } else { raw });
        let head = unpacked()?.take(SNIFFED)?;
        if let Some((_, kind, cure)) = FOREIGN_KINDS.iter().find(|(magic, ..)| head.starts_with(magic)) {
            return Err(Error::new(format!("`{}` is {kind}", file.name)).hint(*cure));
        }
        let mut text = match encoding_of(&head, named) {
            encoding if encoding != UTF_8 => unpacked()?.through(|bytes| Transcoder::new(bytes, encoding)),
            _ if is_gzip => unpacked()?,
            _ => raw(offset)?,
        };
        if !text.is_plain {
            let skipped = io::copy(&mut text.reader.by_ref().take(offset), &mut io::sink());
            text.check(skipped)?;
        }
        text.lines_end_in_cr = !head.contains(&b'\n') && head[..head.len().saturating_sub(2)].contains(&b'\r');
        Ok(text)
    }

    fn through<R: Read + 'static>(self, layer: impl FnOnce(Box<dyn Read>) -> R) -> Self {
        Self { reader: Box::new(layer(self.reader)), is_plain: false, ..self }
    }

    /// Appends up to `wanted` bytes, and says whether the text ended first.
    pub fn fill(&mut self, buffer: &mut Vec<u8>, wanted: usize) -> Result<bool> {
        let start = buffer.len();
        if !self.cut_short {
            buffer.reserve_exact(if self.is_plain { wanted.min(self.file.stamp.size as usize) } else { wanted });
            let read = self.reader.by_ref().take(wanted as u64).read_to_end(buffer);
            self.check(read)?;
        }
        if self.lines_end_in_cr {
            buffer[start..].iter_mut().filter(|byte| **byte == b'\r').for_each(|byte| *byte = b'\n');
        }
        Ok(buffer.len() - start < wanted)
    }

    /// A gzip stream's checksum comes last, when its rows would be committed already, so it is read twice.
    pub fn verify(mut self) -> Result<()> {
        let read = if self.is_plain { Ok(0) } else { io::copy(&mut self.reader, &mut io::sink()) };
        self.check(read)
    }

    pub fn take(&mut self, wanted: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.fill(&mut bytes, wanted)?;
        Ok(bytes)
    }

    fn check<T>(&mut self, result: io::Result<T>) -> Result<()> {
        match result {
            Ok(_) => {}
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => self.cut_short = true,
            Err(cause) if matches!(cause.kind(), io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput) => {
                return Err(self
                    .file
                    .read_error(&cause)
                    .hint("the gzip file is damaged; replace it with a sound copy"));
            }
            Err(cause) => return Err(self.file.read_error(&cause)),
        }
        Ok(())
    }
}

fn encoding_of(head: &[u8], named: Option<&'static Encoding>) -> &'static Encoding {
    // Text starts with ASCII often enough that UTF-16 without a mark shows by its zero bytes.
    let by_zeros = match head {
        [1..=255, 0, 1..=255, 0, ..] => UTF_16LE,
        [0, 1..=255, 0, 1..=255, ..] => UTF_16BE,
        _ => UTF_8,
    };
    Encoding::for_bom(head).map(|(marked, _)| marked).or(named).unwrap_or(by_zeros)
}

struct Transcoder {
    bytes: io::BufReader<Box<dyn Read>>,
    decoder: encoding_rs::Decoder,
    ready: io::Cursor<Vec<u8>>,
}

impl Transcoder {
    fn new(bytes: Box<dyn Read>, encoding: &'static Encoding) -> Self {
        let decoder = encoding.new_decoder_with_bom_removal();
        Self { bytes: io::BufReader::new(bytes), decoder, ready: io::Cursor::default() }
    }
}

impl Read for Transcoder {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        use io::BufRead;
        while self.ready.fill_buf()?.is_empty() {
            let input = self.bytes.fill_buf()?;
            if input.is_empty() {
                return Ok(0);
            }
            let mut text = vec![0; 3 * input.len() + 16];
            let (result, read, written) = self.decoder.decode_to_utf8_without_replacement(input, &mut text, false);
            text.truncate(written);
            if let DecoderResult::Malformed(..) = result {
                // A replacement character would alter the record in silence. A byte that is not UTF-8 rejects it.
                text.push(0xff);
            }
            self.bytes.consume(read);
            self.ready = io::Cursor::new(text);
        }
        self.ready.read(out)
    }
}
