//! Matches the files in a folder with the stored positions, through renames, rotation and moves.
//!
//! A position passes to another name only if the content agrees and something else does too, because two files
//! may well hold the same records.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    ops::Bound,
    path::Path,
    sync::Arc,
};

use freshet_api::{
    Error, Result,
    progress::{Advance, SplitId},
    source::ON_DATA_LOSS,
};
use freshet_storage::lookup::found;

use crate::{
    Settings,
    listing::{Location, SPLIT_PREFIX, SourceFile, last_name},
    parquet_file,
    position::{FINGERPRINTED, FileState, Fingerprint, Place},
    text::Text,
    text_file,
};

pub type States = BTreeMap<SplitId, FileState>;

pub struct Reconciled {
    /// The positions that changed their split. They must be committed together.
    pub moved: Advance,
    /// Copies of a file that is still there, as rotation makes them. They wait to take over its position.
    pub waiting: HashSet<SplitId>,
}

pub fn reconcile(
    settings: &Settings,
    tables: &[Location],
    files: &[Arc<SourceFile>],
    states: &mut States,
) -> Result<Reconciled> {
    let listed: HashMap<SplitId, &SourceFile> = files.iter().map(|file| (file.split(), &**file)).collect();
    let mut matching = Matching { settings, states, listed: &listed, owners: HashMap::new(), taken: HashSet::new() };
    matching.same_file_same_name(files)?;
    matching.same_file_other_name(files)?;
    matching.other_file_same_name(files)?;
    matching.copied_or_moved(files)?;
    let waiting = matching.copies_in_waiting(files)?;
    let lost = matching.lost(tables)?;

    let renames: Vec<_> = matching.owners.into_iter().filter(|(split, stored)| split != stored).collect();
    let mut moved = Advance::new();
    let carried: Vec<_> = renames.iter().filter_map(|(split, stored)| Some((split, states.remove(stored)?))).collect();
    for gone in lost.iter().chain(renames.iter().map(|(_, stored)| stored)) {
        states.remove(gone);
        moved.insert(gone.clone(), None);
    }
    for (split, state) in carried {
        let file = listed[split];
        let state = FileState::new(file, state.place, state.finished == Some(file.stamp));
        moved.insert(split.clone(), Some(state.position(file)?));
        states.insert(split.clone(), state);
    }
    Ok(Reconciled { moved, waiting })
}

fn path_of(split: &str) -> &Path {
    Path::new(split.strip_prefix(SPLIT_PREFIX).unwrap_or(split))
}

fn is_gzip_name(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "gz")
}

/// Whether the names say that `file` is the one that was read at `old`.
fn is_kin(old: &Path, state: &FileState, file: &SourceFile) -> Result<bool> {
    let (old_name, name) = (last_name(old), file.file_name());
    let stem = old_name.split('.').next().unwrap_or_default();
    let compressed = is_gzip_name(&file.path) && !is_gzip_name(old) && name.starts_with(stem);
    let suffixed = old.extension().is_some() && name.starts_with(&old_name);
    let rotated = old.parent() == file.path.parent() && (compressed || suffixed);
    let moved = old.iter().rev().take(3).eq(file.path.iter().rev().take(3));
    let look =
        || found(old.metadata()).map_err(|cause| Error::io(format_args!("look for `{}`", old.display()), &cause));
    Ok(state.name == file.name || ((rotated || moved) && look()?.is_none()))
}

struct Matching<'a> {
    settings: &'a Settings,
    states: &'a States,
    listed: &'a HashMap<SplitId, &'a SourceFile>,
    /// For each matched file, the split that its position is stored under.
    owners: HashMap<SplitId, SplitId>,
    taken: HashSet<SplitId>,
}

impl<'a> Matching<'a> {
    fn unmatched<'f>(&self, files: &'f [Arc<SourceFile>]) -> Vec<&'f SourceFile> {
        files.iter().map(|file| &**file).filter(|file| !self.owners.contains_key(&file.split())).collect()
    }

    fn free_states(&self) -> Vec<(&'a SplitId, &'a FileState)> {
        self.states.iter().filter(|(split, _)| !self.taken.contains(*split)).collect()
    }

    /// Gives `file` the position under `stored`, if that is free and the content agrees.
    fn offer(&mut self, file: &SourceFile, stored: &SplitId) -> Result<bool> {
        let Some(state) = self.states.get(stored).filter(|_| !self.taken.contains(stored)) else { return Ok(false) };
        let untouched = state.identity == file.identity && state.finished == Some(file.stamp);
        if !untouched && !self.continues(file, &state.place)? {
            return Ok(false);
        }
        self.owners.insert(file.split(), stored.clone());
        self.taken.insert(stored.clone());
        Ok(true)
    }

    fn continues(&self, file: &SourceFile, place: &Place) -> Result<bool> {
        let handle = file.open()?;
        Ok(match place {
            Place::Text(place) => text_file::resume(file, &handle, self.settings.encoding, Some(place))?.is_some(),
            Place::Parquet { footer, .. } => parquet_file::footer(file, &handle)? == Some(*footer),
        })
    }

    fn same_file_same_name(&mut self, files: &[Arc<SourceFile>]) -> Result<()> {
        for file in files {
            if self.states.get(&file.split()).is_some_and(|state| state.identity == file.identity) {
                self.offer(file, &file.split())?;
            }
        }
        Ok(())
    }

    fn same_file_other_name(&mut self, files: &[Arc<SourceFile>]) -> Result<()> {
        let free: HashMap<_, _> =
            self.free_states().into_iter().map(|(split, state)| (state.identity, split)).collect();
        for file in self.unmatched(files) {
            let Some(stored) = free.get(&file.identity) else { continue };
            let was_replaced = self.listed.contains_key(*stored);
            if file.identity.is_conclusive() || was_replaced || self.states[*stored].finished == Some(file.stamp) {
                self.offer(file, stored)?;
            }
        }
        Ok(())
    }

    /// An editor or a sync tool writes a new file and renames it over the old one.
    fn other_file_same_name(&mut self, files: &[Arc<SourceFile>]) -> Result<()> {
        for file in self.unmatched(files) {
            self.offer(file, &file.split())?;
        }
        Ok(())
    }

    /// Rotation by copying or compressing, and a whole source that has been moved or copied.
    fn copied_or_moved(&mut self, files: &[Arc<SourceFile>]) -> Result<()> {
        let unmatched = self.unmatched(files);
        if unmatched.is_empty() {
            return Ok(());
        }
        let (replaced, absent): (Vec<_>, Vec<_>) =
            self.free_states().into_iter().partition(|(split, _)| self.listed.contains_key(*split));
        let mut by_head = HashMap::<_, Vec<_>>::new();
        absent.into_iter().for_each(|stored| by_head.entry(stored.1.place.known_by()).or_default().push(stored));
        let sizes: BTreeSet<_> = by_head.keys().map(|head| head.size).collect();
        for file in unmatched {
            let beside = replaced.iter().filter(|(split, _)| path_of(split).parent() == file.path.parent());
            let heads = if by_head.is_empty() { Vec::new() } else { self.fingerprints(file, &sizes)? };
            let alike = heads.iter().filter_map(|head| by_head.get(head)).flatten();
            let (mut kin, mut strangers) = (Vec::new(), Vec::new());
            for stored @ (split, state) in alike {
                if is_kin(path_of(split), state, file)? { kin.push(stored) } else { strangers.push(stored) }
            }
            for (stored, _) in beside.chain(kin) {
                if self.offer(file, stored)? {
                    break;
                }
            }
            for (split, state) in strangers {
                if !self.owners.contains_key(&file.split())
                    && !path_of(split).exists()
                    && self.continues(file, &state.place)?
                {
                    tracing::warn!(
                        "`{}` starts like `{}`, which was read and is gone; it is read as a new file",
                        file.name,
                        state.name
                    );
                    break;
                }
            }
        }
        Ok(())
    }

    /// What [`Place::known_by`] could be for `file`, given the sizes that stored fingerprints have.
    fn fingerprints(&self, file: &SourceFile, sizes: &BTreeSet<usize>) -> Result<Vec<Fingerprint>> {
        if let Some(footer) = parquet_file::footer(file, &file.open()?)? {
            return Ok(vec![footer]);
        }
        // A file that is no text will say so when its turn comes.
        let head = self.head(file).unwrap_or_default();
        Ok(sizes.iter().filter_map(|size| head.get(..*size)).map(Fingerprint::of).collect())
    }

    fn head(&self, file: &SourceFile) -> Result<Vec<u8>> {
        Text::open(file, &file.open()?, self.settings.encoding, 0)?.take(FINGERPRINTED)
    }

    fn copies_in_waiting(&self, files: &[Arc<SourceFile>]) -> Result<HashSet<SplitId>> {
        let mut waiting = HashSet::new();
        for file in self.unmatched(files) {
            let split = file.split();
            let suffixes = split.rmatch_indices(['.', '-']).take_while(|(at, _)| !split[*at..].contains('/'));
            for name in suffixes.map(|(at, _)| &split[..at]).filter(|name| path_of(name).extension().is_some()) {
                let Some(Place::Text(place)) = self.owners.get(name).map(|stored| &self.states[stored].place) else {
                    continue;
                };
                let could_be_copy = is_gzip_name(&file.path) || file.stamp.size <= self.listed[name].stamp.size;
                if could_be_copy && place.head.leads(&self.head(file)?) {
                    waiting.insert(split.clone());
                }
            }
        }
        Ok(waiting)
    }

    /// The positions whose data is gone, if the options accept that.
    fn lost(&self, tables: &[Location]) -> Result<Vec<SplitId>> {
        let mut lost = Vec::new();
        for (_, top) in tables {
            let prefix = format!("{SPLIT_PREFIX}{}", top.display());
            let states = self.states.range::<str, _>((Bound::Included(prefix.as_str()), Bound::Unbounded));
            for (split, state) in states.take_while(|(split, _)| split.starts_with(&prefix)) {
                let place = state.place.label();
                let (what, effect) = match self.listed.get(split) {
                    _ if self.taken.contains(split) || !path_of(split).starts_with(top) => continue,
                    // The oldest of a set of rotated files gives up its name once it has been read.
                    Some(_) if self.owners.contains_key(split) && state.finished.is_some() => continue,
                    None if state.finished.is_some() => continue,
                    Some(file) => (
                        format!(
                            "was truncated or replaced: it had been read up to {place}, and now has {} bytes",
                            file.stamp.size
                        ),
                        "read it again from its start",
                    ),
                    None => (format!("was removed before it was read to its end, after {place}"), "go on without it"),
                };
                let message = format!("`{}` {what}", state.name);
                if !self.settings.accepts_data_loss {
                    let hint = format!("restore the file, or set '{}' = 'continue' to {effect}", ON_DATA_LOSS.key);
                    return Err(Error::new(message).hint(hint));
                }
                tracing::warn!("{message}; will {effect}");
                lost.push(split.clone());
            }
        }
        Ok(lost)
    }
}
