//! Which tables and files a folder holds.

use std::{
    fs::{self, Metadata},
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use freshet_api::{Error, Result, progress::SplitId, source::TableName};
use serde::{Deserialize, Serialize};

pub const SPLIT_PREFIX: &str = "file:";

/// Deeper than this, folders are taken for a loop of links.
const MAX_FOLDER_DEPTH: usize = 32;

pub struct Root {
    pub path: PathBuf,
    /// As the option spells it.
    pub written: String,
    /// Whether links must stay within it.
    pub is_confined: bool,
}

/// Changes whenever a file's content does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub size: u64,
    pub modified_ns: u64,
}

/// Stays with a file when it is renamed. The time of birth tells apart two files that got one inode in turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity {
    inode: u64,
    born_ns: u64,
}

impl Identity {
    pub fn of(metadata: &Metadata) -> Self {
        #[cfg(unix)]
        let inode = std::os::unix::fs::MetadataExt::ino(metadata);
        #[cfg(not(unix))]
        let inode = 0;
        Self { inode, born_ns: nanoseconds(metadata.created()) }
    }

    /// Without a time of birth, an inode may have passed to another file.
    pub fn is_conclusive(self) -> bool {
        self.born_ns != 0
    }
}

fn nanoseconds(time: io::Result<SystemTime>) -> u64 {
    time.ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok()).map_or(0, |since| since.as_nanos() as u64)
}

pub struct SourceFile {
    pub path: PathBuf,
    /// The path as the user would write it.
    pub name: String,
    pub table: TableName,
    /// From `key=value` folders between the table and the file.
    pub partition: Vec<(String, Option<String>)>,
    pub stamp: Stamp,
    pub identity: Identity,
}

impl SourceFile {
    pub fn split(&self) -> SplitId {
        format!("{SPLIT_PREFIX}{}", self.path.display())
    }

    pub fn file_name(&self) -> String {
        last_name(&self.path)
    }

    /// Opens the file, provided that its path still leads to what was listed.
    pub fn open(&self) -> Result<fs::File> {
        match fs::File::open(&self.path).and_then(|handle| Ok((Identity::of(&handle.metadata()?), handle))) {
            Ok((identity, handle)) if identity == self.identity => Ok(handle),
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(self.read_error(&cause)),
            _ => Err(self.changed_meanwhile()),
        }
    }

    pub fn changed_meanwhile(&self) -> Error {
        Error::transient(format!("`{}` was replaced or removed while it was being read", self.name)).hint("run again")
    }

    pub fn read_error(&self, cause: &io::Error) -> Error {
        Error::io(format_args!("read `{}`", self.name), cause)
    }
}

pub fn last_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// A table and the folder or file that holds it.
pub type Location = (TableName, PathBuf);

impl Root {
    /// Links are resolved here, so that every route to a file gives it the same split.
    fn resolved(&self) -> Result<PathBuf> {
        self.path.canonicalize().map_err(|cause| Error::io(format_args!("open `{}`", self.path.display()), &cause))
    }

    pub fn databases(&self) -> Result<Vec<String>> {
        let folders = self.entries(&self.resolved()?)?.into_iter().filter(|(_, is_folder)| *is_folder);
        Ok(folders.map(|(path, _)| last_name(&path)).collect())
    }

    pub fn tables(&self) -> Result<Vec<Location>> {
        let (root, mut tables) = (self.resolved()?, Vec::new());
        for database in self.databases()? {
            for (path, is_folder) in self.entries(&root.join(&database))? {
                tables.push((TableName { database: database.clone(), table: table_name(&path, is_folder) }, path));
            }
        }
        Ok(tables)
    }

    /// The root itself as one table.
    pub fn as_table(&self) -> Result<Location> {
        let path = self.resolved()?;
        let metadata = path.metadata().map_err(|cause| Error::io(format_args!("open `{}`", self.written), &cause))?;
        let database = path.parent().map(last_name).unwrap_or_default();
        Ok((TableName { database, table: table_name(&path, metadata.is_dir()) }, path))
    }

    /// The files of `tables`, each table's in name order, and the folders that were looked into.
    pub fn files(&self, tables: &[Location]) -> Result<(Vec<Arc<SourceFile>>, Vec<PathBuf>)> {
        let (root, mut files, mut folders) = (self.resolved()?, Vec::new(), Vec::new());
        for (table, top) in tables {
            let mut pending = vec![top.clone()];
            while let Some(path) = pending.pop() {
                let metadata = match path.metadata() {
                    Err(cause) if cause.kind() == io::ErrorKind::NotFound => continue,
                    found => found.map_err(|cause| Error::io(format_args!("open `{}`", path.display()), &cause))?,
                };
                let below_table = path.strip_prefix(top).unwrap_or(&path);
                if metadata.is_dir() {
                    check_plain_folder(&path, below_table)?;
                    pending.extend(self.entries(&path)?.into_iter().rev().map(|(path, _)| path));
                    folders.push(path);
                    continue;
                }
                let name = match path.strip_prefix(&root) {
                    Ok(relative) if path != root => Path::new(&self.written).join(relative).display().to_string(),
                    _ => self.written.clone(),
                };
                files.push(Arc::new(SourceFile {
                    name,
                    table: table.clone(),
                    partition: below_table.parent().into_iter().flatten().filter_map(partition_value).collect(),
                    stamp: Stamp { size: metadata.len(), modified_ns: nanoseconds(metadata.modified()) },
                    identity: Identity::of(&metadata),
                    path,
                }));
            }
        }
        Ok((files, folders))
    }

    fn entries(&self, folder: &Path) -> Result<Vec<(PathBuf, bool)>> {
        let found = entries(folder)?;
        for (link, _) in found.iter().filter(|(path, _)| self.is_confined && path.is_symlink()) {
            let root = self.resolved()?;
            let is_plain = |inside: &Path| !inside.iter().any(|part| is_hidden(&part.to_string_lossy()));
            if link.canonicalize().is_ok_and(|target| !target.strip_prefix(&root).is_ok_and(is_plain)) {
                return Err(Error::new(format!(
                    "the link `{}` leads out of the path that a client gave",
                    link.display()
                ))
                .hint("remove the link, or define the source in a pipeline file"));
            }
        }
        Ok(found)
    }
}

fn check_plain_folder(path: &Path, below_table: &Path) -> Result<()> {
    if path.join("_delta_log").is_dir() || path.join(".hoodie").is_dir() {
        return Err(Error::new(format!("`{}` is a lake table, whose files include deleted rows", path.display()))
            .hint("put a Delta table in the warehouse and query it there"));
    }
    if below_table.iter().count() > MAX_FOLDER_DEPTH {
        return Err(Error::new(format!("`{}` is nested too deeply", path.display())).hint("look for a loop of links"));
    }
    Ok(())
}

/// [`SourceFile::partition`] for the file of `table` that has this name.
pub fn folder_values(name: &str, table: &TableName) -> Vec<(String, Option<String>)> {
    let folders = Path::new(name).parent().into_iter().flatten().rev();
    let mut values: Vec<_> =
        folders.take_while(|folder| **folder != *table.table).filter_map(partition_value).collect();
    values.reverse();
    values
}

fn partition_value(folder: &std::ffi::OsStr) -> Option<(String, Option<String>)> {
    let decode = |text| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
    let (key, value) = folder.to_str()?.split_once('=').filter(|(key, _)| !key.is_empty())?;
    let is_null = matches!(value, "__HIVE_DEFAULT_PARTITION__" | "__DEFAULT_PARTITION__");
    Some((decode(key), (!is_null).then(|| decode(value))))
}

/// A file's table is its name without the extension, and without what compression or rotation put after that.
fn table_name(path: &Path, is_folder: bool) -> String {
    let name = last_name(path);
    if is_folder {
        return name;
    }
    let mut rest = name.as_str();
    while let Some((stem, extension)) = rest.rsplit_once('.') {
        rest = stem;
        if extension != "gz" && !extension.starts_with(|c: char| c.is_ascii_digit()) {
            break;
        }
    }
    rest.to_owned()
}

/// The names that tools give to bookkeeping and to files that are not finished.
fn is_hidden(name: &str) -> bool {
    name.starts_with(['.', '_'])
        || name.starts_with("~$")
        || [".tmp", ".crc", ".part", ".partial", ".inprogress", ".crdownload", "~"]
            .iter()
            .any(|end| name.ends_with(end))
}

/// A folder's files and folders in name order, each with whether it is a folder. What vanishes meanwhile is left out.
fn entries(folder: &Path) -> Result<Vec<(PathBuf, bool)>> {
    let list = || -> io::Result<Vec<_>> {
        let mut found = Vec::new();
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            if is_hidden(&entry.file_name().to_string_lossy()) {
                continue;
            }
            // The listing itself tells what an entry is, unless that is a link.
            let path = entry.path();
            match entry.file_type().and_then(|own| {
                if own.is_symlink() { path.metadata().map(|target| target.file_type()) } else { Ok(own) }
            }) {
                Ok(kind) if kind.is_dir() || kind.is_file() => found.push((path, kind.is_dir())),
                Err(cause) if cause.kind() != io::ErrorKind::NotFound => return Err(cause),
                _ => {}
            }
        }
        found.sort_by(|a, b| a.0.as_os_str().cmp(b.0.as_os_str()));
        Ok(found)
    };
    match list() {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        listed => listed.map_err(|cause| Error::io(format_args!("list `{}`", folder.display()), &cause)),
    }
}
