//! What a disk has been made to keep. Nothing else is sure to outlast a loss of power.

use std::{
    collections::BTreeMap,
    fs, io,
    os::unix::fs::{DirEntryExt, MetadataExt},
    path::{Path, PathBuf},
};

/// A folder's names, each with its inode, or with `None` for a folder.
pub type Listing = BTreeMap<String, Option<u64>>;

/// Stands for the folder `disk`, and keeps its records beside it.
pub struct Platter {
    pub disk: PathBuf,
    pub records: PathBuf,
}

impl Platter {
    pub fn of(disk: PathBuf) -> Self {
        Self { records: disk.with_extension("records"), disk }
    }

    /// A link to the file, which keeps its number from being used again, and can bring it back.
    pub fn link(&self, inode: u64) -> PathBuf {
        self.records.join(format!("{inode}.link"))
    }

    /// What the file held when it was last synced.
    pub fn content(&self, inode: u64) -> PathBuf {
        self.records.join(format!("{inode}.content"))
    }

    /// A line for each name that the folder had when it was last synced.
    pub fn listing(&self, folder: &Path) -> PathBuf {
        let name = folder.strip_prefix(&self.disk).unwrap_or(folder).to_string_lossy().replace('/', "|");
        self.records.join(name + ".listing")
    }

    /// It says `full`, `failing` or `slow`, or nothing.
    pub fn condition(&self) -> PathBuf {
        self.records.join("condition")
    }

    /// It has a byte for each call that was failed or delayed.
    pub fn tally(&self) -> PathBuf {
        self.records.join("tally")
    }

    fn replace(&self, record: &Path, bytes: &[u8]) -> io::Result<()> {
        let draft = self.records.join("draft");
        fs::write(&draft, bytes).and_then(|()| fs::rename(draft, record))
    }

    /// Links to the file that is at `path` now, if any, and returns its inode.
    fn hold(&self, path: &Path, likely_inode: u64) -> io::Result<Option<u64>> {
        if self.link(likely_inode).exists() {
            return Ok(Some(likely_inode));
        }
        let draft = self.records.join("draft-link");
        let _ = fs::remove_file(&draft);
        match fs::hard_link(path, &draft) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
            linked => linked?,
        }
        let inode = fs::metadata(&draft)?.ino();
        fs::rename(&draft, self.link(inode)).map(|()| Some(inode))
    }

    pub fn keep_file(&self, path: &Path, inode: u64, bytes: &[u8]) -> io::Result<()> {
        if self.hold(path, inode)? == Some(inode) { self.replace(&self.content(inode), bytes) } else { Ok(()) }
    }

    pub fn list(&self, folder: &Path) -> io::Result<Listing> {
        let mut listing = Listing::new();
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                listing.insert(name, None);
            } else if let Some(inode) = self.hold(&entry.path(), entry.ino())? {
                listing.insert(name, Some(inode));
            }
        }
        Ok(listing)
    }

    pub fn keep_folder(&self, folder: &Path) -> io::Result<()> {
        let line = |(name, inode): (String, Option<u64>)| match inode {
            Some(inode) => format!("{inode} {name}\n"),
            None => format!("folder {name}\n"),
        };
        self.replace(&self.listing(folder), self.list(folder)?.into_iter().map(line).collect::<String>().as_bytes())
    }
}
