//! A post's terms on a disk: empty files, each locked by its holder, who beats by setting its time.

use std::{
    fs::{self, File},
    io,
    path::PathBuf,
    time::{SystemTime, UNIX_EPOCH},
};

use freshet_api::{Error, Result};

use super::Term;

#[derive(Clone)]
pub struct Folder(PathBuf);

/// Closing the file gives the post up, as the death of its process does.
pub struct HeldFile {
    folder: Folder,
    number: u64,
    file: File,
}

impl Folder {
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    fn path(&self, number: u64) -> PathBuf {
        self.0.join(number.to_string())
    }

    fn failed(&self, cause: &io::Error) -> Error {
        Error::io(format_args!("use `{}`", self.0.display()), cause)
    }

    fn numbers(&self) -> Result<Vec<u64>> {
        match fs::read_dir(&self.0) {
            Ok(entries) => Ok(entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            Err(cause) => Err(self.failed(&cause)),
        }
    }

    pub fn latest(&self) -> Result<Option<Term>> {
        let Some(number) = self.numbers()?.into_iter().max() else { return Ok(None) };
        let pulse = File::open(self.path(number)).and_then(|file| {
            let beaten_at = file.metadata()?.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default();
            Ok(file.try_lock_shared().is_err().then_some(beaten_at.as_nanos()))
        });
        match pulse {
            Ok(pulse) => Ok(Some(Term { number, pulse })),
            // A successor has just removed it.
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Some(Term { number, pulse: Some(0) })),
            Err(cause) => Err(self.failed(&cause)),
        }
    }

    pub fn begin(&self, number: u64) -> Result<Option<HeldFile>> {
        // The table's own folder is not made, so that a dropped table stays gone.
        self.0.parent().into_iter().chain([&*self.0]).for_each(|folder| drop(fs::create_dir(folder)));
        // It gets its name only once it is locked.
        let draft = self.0.join(format!(".{}.tmp", uuid::Uuid::new_v4().simple()));
        let created = File::create_new(&draft)
            .and_then(|file| file.lock().and_then(|()| fs::hard_link(&draft, self.path(number))).map(|()| file));
        let _ = fs::remove_file(&draft);
        let file = match created {
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => return Ok(None),
            created => created.map_err(|cause| self.failed(&cause))?,
        };
        let numbers = self.numbers()?;
        numbers.iter().filter(|other| **other < number).for_each(|other| drop(fs::remove_file(self.path(*other))));
        Ok(numbers.iter().all(|other| *other <= number).then(|| HeldFile { folder: self.clone(), number, file }))
    }
}

impl HeldFile {
    /// Returns `false` if a later term has begun.
    pub fn beat(&self) -> Result<bool> {
        // A successor removes the file.
        if self.file.set_modified(SystemTime::now()).is_ok() && self.folder.path(self.number).exists() {
            return Ok(true);
        }
        Ok(self.folder.numbers()?.iter().all(|other| *other <= self.number))
    }
}
