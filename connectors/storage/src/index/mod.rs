//! The key index: from the digest of a key to the files and rows that hold it.
//!
//! An entry only states what a data file contains, and data files never change, so no entry is ever wrong. Whether its
//! row is still part of the table is for the caller to judge, by the table's log. The index therefore needs no
//! version, no deletes and no lock: catching up means reading the keys of the files that it does not cover yet.
//!
//! The newest entries stay in memory, and the rest are sorted runs on the local disk. Everything here blocks.

mod merge;
mod run;

use std::{collections::HashSet, fs, io, path::PathBuf, time::Duration};

use self::{
    merge::Merge,
    run::{Covered, Entry, Run},
};
use crate::digest::Digest;

/// Fewer entries are not worth a file: reading their keys again takes a few milliseconds.
const MOST_RECENT: usize = 1 << 17;
/// A draft this old was left by a process that died.
const ABANDONED: Duration = Duration::from_secs(3600);

pub struct KeyIndex {
    folder: PathBuf,
    signature: u64,
    /// How many entries may be sorted in memory at once.
    capacity: usize,
    runs: Vec<Run>,
    recent: Vec<Entry>,
    recent_files: Vec<Option<Covered>>,
}

/// The keys of some files, on their way into the index.
#[derive(Default)]
pub struct Additions {
    files: Vec<Option<Covered>>,
    entries: Vec<Entry>,
    spilled: Vec<Run>,
}

impl Additions {
    pub fn start_file(&mut self, path: &str) {
        self.files.push(Some(Covered { path: path.into(), rows: 0 }));
    }
}

fn sort(entries: &mut [Entry]) {
    entries.sort_unstable_by(|a, b| a.digest[0].cmp(&b.digest[0]).then_with(|| a.digest[1].cmp(&b.digest[1])));
}

fn capacity_of(memory: usize) -> usize {
    (memory / size_of::<Entry>()).max(1)
}

impl KeyIndex {
    /// Runs with another `signature` hold other digests, and are thrown away.
    pub fn new(folder: PathBuf, signature: u64, memory: usize) -> Self {
        let capacity = capacity_of(memory);
        Self { folder, signature, capacity, runs: Vec::new(), recent: Vec::new(), recent_files: Vec::new() }
    }

    pub fn set_memory(&mut self, memory: usize) {
        self.capacity = capacity_of(memory);
    }

    pub fn signature(&self) -> u64 {
        self.signature
    }

    /// Forgets all files but the `live` ones, and returns those of them that it does not cover.
    pub fn missing<'a>(&mut self, live: impl Iterator<Item = &'a str>) -> HashSet<&'a str> {
        let mut missing: HashSet<_> = live.collect();
        let mut claim = |files: &mut Vec<Option<Covered>>| {
            files.iter_mut().for_each(|file| drop(file.take_if(|file| !missing.remove(&*file.path))));
            files.iter().any(Option::is_some)
        };
        claim(&mut self.recent_files);
        self.runs.extract_if(.., |run| !claim(&mut run.files)).for_each(|run| run.unlink());
        if !missing.is_empty() {
            for mut run in self.stored_runs() {
                run.files.iter_mut().for_each(|file| drop(file.take_if(|file| !missing.remove(&*file.path))));
                if run.files.iter().any(Option::is_some) { self.runs.push(run) } else { run.unlink() }
            }
        }
        missing
    }

    /// The runs that other processes have left, largest first.
    fn stored_runs(&self) -> Vec<Run> {
        let (mut runs, prefix) = (Vec::new(), format!("{:016x}-", self.signature));
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let path = entry.path();
            let is_abandoned = || {
                let age =
                    entry.metadata().and_then(|about| about.modified()).map(|at| at.elapsed().unwrap_or_default());
                age.is_ok_and(|age| age > ABANDONED)
            };
            let is_draft = path.extension().is_none_or(|extension| extension != run::EXTENSION);
            if self.runs.iter().any(|run| run.path() == path) || (is_draft && !is_abandoned()) {
                continue;
            }
            let is_ours = !is_draft && entry.file_name().to_string_lossy().starts_with(&prefix);
            match is_ours.then(|| Run::open(&path)) {
                Some(Ok(run)) => runs.push(run),
                _ => drop(fs::remove_file(path)),
            }
        }
        runs.sort_by_key(|run| std::cmp::Reverse(run.len()));
        runs
    }

    /// Throws everything away, as after an error.
    pub fn reset(&mut self) {
        self.runs.drain(..).for_each(|run| run.unlink());
        (self.recent, self.recent_files) = Default::default();
    }

    fn write(&self, files: Vec<Covered>, entries: impl Iterator<Item = io::Result<Entry>>) -> io::Result<Run> {
        // Its parent is not made, so that a dropped table stays gone.
        fs::create_dir(&self.folder).or_else(|cause| if self.folder.is_dir() { Ok(()) } else { Err(cause) })?;
        let name = format!("{:016x}-{}.draft", self.signature, uuid::Uuid::new_v4().simple());
        Run::write(self.folder.join(name), files, entries)
    }

    /// With room for as many `rows` as it sorts at once. Growing would copy them.
    pub fn begin(&self, rows: u64) -> Additions {
        Additions { entries: Vec::with_capacity(self.capacity.min(rows as usize)), ..Additions::default() }
    }

    /// Adds the next rows of the file that was started last.
    pub fn add(&self, additions: &mut Additions, digests: &[Digest]) -> io::Result<()> {
        let file = additions.files.len() as u32 - 1;
        let Some(Some(Covered { rows, .. })) = additions.files.last_mut() else { return Ok(()) };
        let end =
            u32::try_from(*rows + digests.len() as u64).map_err(|_| io::Error::other("a file has too many rows"))?;
        if additions.entries.len() + digests.len() > self.capacity {
            sort(&mut additions.entries);
            let run = self.write(Vec::new(), additions.entries.drain(..).map(Ok))?;
            run.unlink();
            additions.spilled.push(run);
        }
        additions.entries.extend(digests.iter().zip(*rows as u32..).map(|(digest, row)| Entry {
            digest: *digest,
            file,
            row,
        }));
        *rows = end.into();
        Ok(())
    }

    /// Runs are merged like the digits of a binary counter, so there are few, and an entry is seldom written again.
    pub fn finish(&mut self, Additions { files, mut entries, spilled }: Additions) -> io::Result<()> {
        sort(&mut entries);
        let mut size = entries.len() + self.recent.len() + spilled.iter().map(Run::len).sum::<usize>();
        let stays_in_memory = size <= MOST_RECENT.min(self.capacity);
        let mut merged = Vec::new();
        if !stays_in_memory {
            self.runs.sort_by_key(|run| std::cmp::Reverse(run.live_len()));
            while let Some(run) = self.runs.pop_if(|run| run.live_len() <= 2 * size) {
                size += run.live_len();
                merged.push(run);
            }
            merged.extend(self.runs.extract_if(.., |run| run.live_len() < run.len() / 2));
        }
        let mut merge = Merge::default();
        let (new, recent) = (merge.number(&files), merge.number(&std::mem::take(&mut self.recent_files)));
        merge.add(std::iter::once(Ok(std::mem::take(&mut self.recent))), recent)?;
        spilled.iter().try_for_each(|run| merge.add(run.scan(), new.clone()))?;
        merge.add(std::iter::once(Ok(entries)), new)?;
        for run in &merged {
            let numbers = merge.number(&run.files);
            merge.add(run.scan(), numbers).inspect_err(|_| run.unlink())?;
        }
        let files = std::mem::take(&mut merge.files);
        if stays_in_memory {
            (self.recent, self.recent_files) =
                (merge.collect::<io::Result<_>>()?, files.into_iter().map(Some).collect());
            return Ok(());
        }
        let written = self.write(files, merge).map(|mut run| {
            run.publish();
            self.runs.push(run);
        });
        merged.iter().for_each(Run::unlink);
        written
    }

    /// Calls `found` with the index, file and row of each entry for one of `count` digests, which `wanted` gives in
    /// rising order. `file` says what a path stands for, or that its entries are to be passed over.
    pub fn find<F: Copy>(
        &self,
        count: usize,
        wanted: impl Fn(usize) -> Digest,
        file: impl Fn(&str) -> Option<F>,
        mut found: impl FnMut(usize, F, u32),
    ) -> io::Result<()> {
        let resolve = |files: &[Option<Covered>]| files.iter().map(|covered| file(&covered.as_ref()?.path)).collect();
        let mut report = |files: &Vec<Option<F>>, index: usize, entry: Entry| {
            if let Some(Some(file)) = files.get(entry.file as usize) {
                found(index, *file, entry.row);
            }
        };
        let files: Vec<_> = resolve(&self.recent_files);
        for index in (0..count).take_while(|_| !self.recent.is_empty()) {
            let digest = wanted(index);
            let equal = &self.recent[self.recent.partition_point(|entry| entry.digest < digest)..];
            equal.iter().take_while(|entry| entry.digest == digest).for_each(|entry| report(&files, index, *entry));
        }
        for run in &self.runs {
            let files: Vec<_> = resolve(&run.files);
            if files.iter().any(Option::is_some) {
                run.find(count, &wanted, &mut |index, entry| report(&files, index, entry))?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILES: [&str; 7] = ["0", "1", "2", "3", "4", "5", "6"];

    /// Key 0 fills several blocks, and pairs of keys share their first 64 bits.
    fn digest_at(file: usize, row: usize) -> Digest {
        let key = if row.is_multiple_of(3) { 0 } else { (file * 131 + row) as u64 };
        [(key / 2).wrapping_mul(0x9e37_79b9_7f4a_7c15), key]
    }

    fn catch_up(index: &mut KeyIndex, live: &[&str]) -> usize {
        let (missing, mut additions) = (index.missing(live.iter().copied()), Additions::default());
        for path in &missing {
            additions.start_file(path);
            let digests: Vec<_> = (0..700).map(|row| digest_at(path.parse().unwrap(), row)).collect();
            digests.chunks(100).for_each(|digests| index.add(&mut additions, digests).unwrap());
        }
        index.finish(additions).unwrap();
        missing.len()
    }

    fn check(index: &KeyIndex, live: &[&str]) -> io::Result<()> {
        let rows = live.iter().flat_map(|path| (0..700).map(|row| (path.parse::<usize>().unwrap(), row)));
        let mut expected: Vec<_> = rows.map(|(file, row)| (digest_at(file, row), file, row as u32)).collect();
        expected.sort();
        let mut wanted: Vec<_> = expected.iter().map(|entry| entry.0).chain([[1, 1], [u64::MAX; 2]]).collect();
        wanted.sort();
        wanted.dedup();
        let mut found = Vec::new();
        index.find(
            wanted.len(),
            |n| wanted[n],
            |path| path.parse().ok(),
            |n, file, row| found.push((wanted[n], file, row)),
        )?;
        found.sort();
        assert_eq!(found, expected);
        Ok(())
    }

    #[test]
    fn it_finds_every_row_of_the_live_files_with_any_memory() {
        for memory in [24 * 250, 24 * 1000, 1 << 20] {
            let folder = tempfile::tempdir().unwrap();
            let mut index = KeyIndex::new(folder.path().join("index"), 1, memory);
            for live in [&FILES[..1], &FILES[..2], &FILES[..5], &FILES[3..6], &FILES[..], &FILES[6..]] {
                catch_up(&mut index, live);
                check(&index, live).unwrap();
            }
        }
    }

    #[test]
    fn another_process_takes_over_the_runs_unless_its_digests_differ() {
        let folder = tempfile::tempdir().unwrap();
        let open = |signature| KeyIndex::new(folder.path().into(), signature, 24 * 250);
        assert_eq!(catch_up(&mut open(1), &FILES[..5]), 5);
        let mut second = open(1);
        assert_eq!(catch_up(&mut second, &FILES[1..]), 2);
        check(&second, &FILES[1..]).unwrap();
        assert_eq!(catch_up(&mut open(2), &FILES), 7);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[test]
    fn damage_anywhere_in_a_run_shows() {
        let folder = tempfile::tempdir().unwrap();
        let open = || KeyIndex::new(folder.path().into(), 1, 24 * 250);
        catch_up(&mut open(), &FILES[..1]);
        let path = fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path();
        let sound = fs::read(&path).unwrap();
        for at in (0..sound.len()).rev().step_by(97) {
            let mut bytes = sound.clone();
            bytes[at] ^= 1;
            fs::write(&path, bytes).unwrap();
            let mut index = open();
            assert!(!index.missing(["0"].into_iter()).is_empty() || check(&index, &["0"]).is_err(), "byte {at}");
        }
    }
}
