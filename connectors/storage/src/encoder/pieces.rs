//! A column chunk as the headers and pages that it is made of, which spares copying them into one buffer.

use std::{
    collections::VecDeque,
    io::{self, Read, Write},
};

use bytes::{Buf, Bytes};
use parquet::{
    column::page::{CompressedPage, PageWriteSpec, PageWriter},
    errors::{ParquetError, Result},
    file::{
        reader::{ChunkReader, Length},
        writer::{SerializedPageWriter, TrackedWrite},
    },
};

/// More than a page's header takes without statistics.
const HEADER_BYTES: usize = 64;

#[derive(Clone, Default)]
pub struct Pieces {
    pieces: VecDeque<Bytes>,
    size: u64,
}

/// Keeps the first bytes that it is given. The library writes a header only together with its page.
struct Head(Vec<u8>);

impl Write for Head {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.extend_from_slice(&bytes[..bytes.len().min(HEADER_BYTES - self.0.len())]);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Pieces {
    pub fn push(&mut self, page: CompressedPage) -> Result<PageWriteSpec> {
        let (content, mut out) = (page.compressed_page().buffer().clone(), TrackedWrite::new(Head(Vec::new())));
        let written = PageWriteSpec { offset: self.size, ..SerializedPageWriter::new(&mut out).write_page(page)? };
        let (length, Head(head)) = (out.bytes_written() - content.len(), out.into_inner()?);
        let header = head.get(..length).ok_or_else(|| ParquetError::General("a page's header is too long".into()))?;
        self.size += (header.len() + content.len()) as u64;
        self.pieces.extend([Bytes::copy_from_slice(header), content]);
        Ok(written)
    }
}

impl Read for Pieces {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while self.pieces.pop_front_if(|piece| piece.is_empty()).is_some() {}
        self.pieces.front_mut().map_or(Ok(0), |piece| piece.reader().read(out))
    }
}

impl Length for Pieces {
    fn len(&self) -> u64 {
        self.size
    }
}

impl ChunkReader for Pieces {
    type T = Self;

    fn get_read(&self, start: u64) -> Result<Self> {
        let mut rest = self.clone();
        io::copy(&mut rest.by_ref().take(start), &mut io::sink())?;
        Ok(rest)
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes> {
        let mut bytes = vec![0; length];
        self.get_read(start)?.read_exact(&mut bytes)?;
        Ok(bytes.into())
    }
}
