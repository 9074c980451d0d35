//! Compresses pages with Snappy.

use bytes::Bytes;
use parquet::{
    column::page::{CompressedPage, Page},
    errors::{ParquetError, Result},
};
use snap::raw::{Encoder, max_compress_len};

use super::{plan::PAGE_BYTES, runs};

/// Snappy takes longest over values that it can hardly shorten, such as ids in hex. Where a page keeps more than this
/// share of its size, the column's next pages are not searched for repeats.
const POOR_RATIO: f64 = 0.8;
const PAGES_UNSEARCHED: u32 = 31;
/// A smaller page says little about the next.
const TELLING_SIZE: usize = 16 << 10;
/// Snappy's own encoders write no longer literal.
const LONGEST_LITERAL: usize = 1 << 16;

/// How many of a chunk's next pages are stored as they are.
#[derive(Default)]
pub struct Respite(u32);

/// What the chunks of a row group share.
pub struct Compressor {
    snappy: Encoder,
    head: Vec<u8>,
    compressed: Vec<u8>,
}

impl Default for Compressor {
    fn default() -> Self {
        Self { snappy: Encoder::new(), head: Vec::new(), compressed: Vec::new() }
    }
}

impl Compressor {
    pub fn memory(&self) -> usize {
        self.head.capacity() + self.compressed.capacity()
    }

    /// Compresses what `fill` writes and then what it returns, and has `describe` make a page of that.
    ///
    /// A Snappy stream is its length, and elements that refer only backwards. So two can be joined, and the values
    /// need no copy behind their levels.
    pub fn page<'a>(
        &mut self,
        respite: &mut Respite,
        fill: impl FnOnce(&mut Vec<u8>) -> &'a [u8],
        describe: impl FnOnce(Bytes) -> Page,
    ) -> Result<CompressedPage> {
        self.head.clear();
        let tail = fill(&mut self.head);
        let size = self.head.len() + tail.len();
        let room = max_compress_len(self.head.len()) + max_compress_len(tail.len());
        if self.compressed.len() < room {
            self.compressed = vec![0; room];
        }
        let failed = |cause: snap::Error| ParquetError::External(cause.into());
        let middle = self.snappy.compress(&self.head, &mut self.compressed).map_err(failed)?;
        let (searched, unsearched) = if respite.0 > 0 { (&[][..], tail) } else { (tail, &[][..]) };
        let end = middle + self.snappy.compress(searched, &mut self.compressed[middle..]).map_err(failed)?;
        let is_poor = searched.len() >= TELLING_SIZE && (end - middle) as f64 > POOR_RATIO * searched.len() as f64;
        respite.0 = if is_poor { PAGES_UNSEARCHED } else { respite.0.saturating_sub(1) };
        let mut stream =
            Vec::with_capacity(end + unsearched.len() + 3 * unsearched.len().div_ceil(LONGEST_LITERAL) + 4);
        runs::varint(size, &mut stream);
        stream.extend_from_slice(elements(&self.compressed[..middle]));
        stream.extend_from_slice(elements(&self.compressed[middle..end]));
        unsearched.chunks(LONGEST_LITERAL).for_each(|bytes| literal(bytes, &mut stream));
        if size > 4 * PAGE_BYTES {
            (self.head, self.compressed) = Default::default();
        }
        Ok(CompressedPage::new(describe(stream.into()), size))
    }
}

fn elements(stream: &[u8]) -> &[u8] {
    &stream[stream.iter().take_while(|byte| **byte >= 0x80).count() + 1..]
}

fn literal(bytes: &[u8], stream: &mut Vec<u8>) {
    const WITH_TWO_BYTES_OF_LENGTH: u8 = 61 << 2;
    stream.push(WITH_TWO_BYTES_OF_LENGTH);
    stream.extend(((bytes.len() - 1) as u16).to_le_bytes());
    stream.extend_from_slice(bytes);
}
