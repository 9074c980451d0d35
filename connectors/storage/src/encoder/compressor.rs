//! Compresses pages with Snappy.

use bytes::Bytes;
use parquet::{
    column::page::{CompressedPage, Page},
    errors::{ParquetError, Result},
};
use snap::raw::{Encoder, max_compress_len};

use super::{plan::PAGE_BYTES, runs};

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
        let end = middle + self.snappy.compress(tail, &mut self.compressed[middle..]).map_err(failed)?;
        let mut stream = Vec::with_capacity(end);
        runs::varint(size, &mut stream);
        stream.extend_from_slice(elements(&self.compressed[..middle]));
        stream.extend_from_slice(elements(&self.compressed[middle..end]));
        if size > 4 * PAGE_BYTES {
            (self.head, self.compressed) = Default::default();
        }
        Ok(CompressedPage::new(describe(stream.into()), size))
    }
}

fn elements(stream: &[u8]) -> &[u8] {
    &stream[stream.iter().take_while(|byte| **byte >= 0x80).count() + 1..]
}
