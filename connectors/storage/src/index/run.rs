//! A run: entries in the order of their digests, in a file that never changes.
//!
//! The file is blocks of entries with a checksum each, the first 64 bits of each block's first digest, a footer in
//! JSON, and the size and checksum of those last two parts. It is never synced: a damaged run is built again.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use twox_hash::XxHash64;

use crate::digest::Digest;

pub const EXTENSION: &str = "keys";
const ENTRY_SIZE: usize = 24;
const BLOCK_ENTRIES: usize = 64;
const BLOCK_SIZE: usize = BLOCK_ENTRIES * ENTRY_SIZE + 8;
const BLOCKS_PER_READ: usize = 128;
/// Reading past this many unwanted blocks is cheaper than another call.
const BRIDGED_BLOCKS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    pub digest: Digest,
    /// An index into its run's files.
    pub file: u32,
    pub row: u32,
}

impl Entry {
    fn read(bytes: &[u8; ENTRY_SIZE]) -> Self {
        let [first, second, place] = [0, 1, 2].map(|index| u64::from_le_bytes(bytes.as_chunks().0[index]));
        Self { digest: [first, second], file: (place >> 32) as u32, row: place as u32 }
    }

    fn write(self, out: &mut Vec<u8>) {
        for word in [self.digest[0], self.digest[1], u64::from(self.file) << 32 | u64::from(self.row)] {
            out.extend_from_slice(&word.to_le_bytes());
        }
    }
}

/// A data file, of whose rows the run has all.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Covered {
    pub path: String,
    pub rows: u64,
}

#[derive(Serialize, Deserialize)]
struct Footer {
    entries: usize,
    files: Vec<Covered>,
}

pub struct Run {
    path: PathBuf,
    file: File,
    fences: Vec<u64>,
    entries: usize,
    /// `None` for those whose entries no longer count.
    pub files: Vec<Option<Covered>>,
}

fn damaged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "a checksum is wrong")
}

fn checksum(bytes: &[u8]) -> [u8; 8] {
    XxHash64::oneshot(0, bytes).to_le_bytes()
}

fn entries_of(block: &[u8]) -> io::Result<&[[u8; ENTRY_SIZE]]> {
    match block.split_last_chunk() {
        Some((entries, sum)) if *sum == checksum(entries) => Ok(entries.as_chunks().0),
        _ => Err(damaged()),
    }
}

fn blocks_size(entries: usize) -> usize {
    entries * ENTRY_SIZE + entries.div_ceil(BLOCK_ENTRIES) * 8
}

impl Run {
    /// Writes a run that no one else sees until it is published.
    pub fn write(
        path: PathBuf,
        files: Vec<Covered>,
        entries: impl Iterator<Item = io::Result<Entry>>,
    ) -> io::Result<Self> {
        let file = File::options().read(true).write(true).create_new(true).open(&path)?;
        let mut run = Self { path, file, fences: Vec::new(), entries: 0, files: Vec::new() };
        match run.fill(files, entries) {
            Ok(()) => Ok(run),
            Err(cause) => {
                run.unlink();
                Err(cause)
            }
        }
    }

    fn fill(&mut self, files: Vec<Covered>, mut entries: impl Iterator<Item = io::Result<Entry>>) -> io::Result<()> {
        let (mut out, mut block) = (BufWriter::with_capacity(256 << 10, &self.file), Vec::with_capacity(BLOCK_SIZE));
        while let Some(first) = entries.next().transpose()? {
            self.fences.push(first.digest[0]);
            block.clear();
            first.write(&mut block);
            for entry in entries.by_ref().take(BLOCK_ENTRIES - 1) {
                entry?.write(&mut block);
            }
            self.entries += block.len() / ENTRY_SIZE;
            out.write_all(&block)?;
            out.write_all(&checksum(&block))?;
        }
        let footer = Footer { entries: self.entries, files };
        let mut tail = (self.fences.len() as u64).to_le_bytes().to_vec();
        tail.extend(self.fences.iter().flat_map(|fence| fence.to_le_bytes()));
        serde_json::to_writer(&mut tail, &footer)?;
        [&tail[..], &(tail.len() as u64).to_le_bytes(), &checksum(&tail)]
            .iter()
            .try_for_each(|part| out.write_all(part))?;
        self.files = footer.files.into_iter().map(Some).collect();
        out.flush()
    }

    /// If this fails, the run still serves this process.
    pub fn publish(&mut self) {
        let path = self.path.with_extension(EXTENSION);
        if fs::rename(&self.path, &path).is_ok() {
            self.path = path;
        }
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let (end, mut trailer) = (file.metadata()?.len().checked_sub(16).ok_or_else(damaged)?, [[0; 8]; 2]);
        file.read_exact_at(trailer.as_flattened_mut(), end)?;
        let start = end.checked_sub(u64::from_le_bytes(trailer[0])).ok_or_else(damaged)?;
        let mut tail = vec![0; (end - start) as usize];
        file.read_exact_at(&mut tail, start)?;
        let (count, rest) = tail.split_first_chunk().filter(|_| checksum(&tail) == trailer[1]).ok_or_else(damaged)?;
        let (fences, footer) = rest.split_at_checked(u64::from_le_bytes(*count) as usize * 8).ok_or_else(damaged)?;
        let Footer { entries, files } = serde_json::from_slice(footer)?;
        let fences = fences.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        Ok(Self { path: path.into(), file, fences, entries, files: files.into_iter().map(Some).collect() })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whoever has it open can go on reading it.
    pub fn unlink(&self) {
        let _ = fs::remove_file(&self.path);
    }

    pub fn len(&self) -> usize {
        self.entries
    }

    pub fn live_len(&self) -> usize {
        self.files.iter().flatten().map(|file| file.rows as usize).sum()
    }

    fn read(&self, blocks: std::ops::Range<usize>, bytes: &mut Vec<u8>) -> io::Result<()> {
        let start = blocks.start * BLOCK_SIZE;
        bytes.resize((blocks.end * BLOCK_SIZE).min(blocks_size(self.entries)) - start, 0);
        self.file.read_exact_at(bytes, start as u64)
    }

    /// Calls `found` with each entry for one of the `count` digests that `wanted` gives in rising order.
    pub fn find(
        &self,
        count: usize,
        wanted: &impl Fn(usize) -> Digest,
        found: &mut impl FnMut(usize, Entry),
    ) -> io::Result<()> {
        // The entries of one digest can reach over several blocks.
        let mut first = 0;
        let mut blocks_of = |index: usize| {
            let fence = wanted(index)[0];
            let rest = &self.fences[first..];
            let reach = std::iter::successors(Some(1), |reach| Some(reach * 2))
                .find(|reach| rest.get(*reach).is_none_or(|other| *other >= fence));
            first += rest[..reach.unwrap_or(usize::MAX).min(rest.len())].partition_point(|other| *other < fence);
            first.saturating_sub(1)..first + self.fences[first..].iter().take_while(|other| **other == fence).count()
        };
        let mut visits = (0..count).flat_map(|index| blocks_of(index).map(move |block| (block, index))).peekable();
        let (mut bytes, mut together) = (Vec::new(), Vec::new());
        while let Some((first, index)) = visits.next() {
            let mut end = first + 1;
            together.clear();
            together.push((first, index));
            while let Some((block, index)) = visits.next_if(|(block, _)| {
                (first..first + BLOCKS_PER_READ).contains(block) && *block <= end + BRIDGED_BLOCKS
            }) {
                end = end.max(block + 1);
                together.push((block, index));
            }
            self.read(first..end, &mut bytes)?;
            for visits in together.chunk_by(|a, b| a.0 == b.0) {
                let block = &bytes[(visits[0].0 - first) * BLOCK_SIZE..];
                let entries = entries_of(&block[..block.len().min(BLOCK_SIZE)])?;
                for (_, index) in visits {
                    let digest = wanted(*index);
                    let start = entries.partition_point(|entry| Entry::read(entry).digest < digest);
                    let equal = entries[start..].iter().map(Entry::read).take_while(|entry| entry.digest == digest);
                    equal.for_each(|entry| found(*index, entry));
                }
            }
        }
        Ok(())
    }

    /// All its entries, a good many at a time.
    pub fn scan(&self) -> impl Iterator<Item = io::Result<Vec<Entry>>> {
        let mut bytes = Vec::new();
        (0..self.fences.len()).step_by(BLOCKS_PER_READ).map(move |first| {
            self.read(first..first + BLOCKS_PER_READ, &mut bytes)?;
            let mut entries = Vec::with_capacity(BLOCKS_PER_READ * BLOCK_ENTRIES);
            for block in bytes.chunks(BLOCK_SIZE) {
                entries.extend(entries_of(block)?.iter().map(Entry::read));
            }
            Ok(entries)
        })
    }
}
