//! Lists a local folder. `object_store`'s own listing leaves out a file that the disk fails to describe.

use std::{fs, io, path::Path as LocalPath};

use object_store::{ListResult, ObjectMeta, path::Path};

/// `None` for what has vanished meanwhile, or is a link to nothing.
fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(cause) if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(None),
        result => result.map(Some),
    }
}

/// The folders that lie right in `root`'s folder `prefix`, and its files that sort `after` a path.
pub fn children(root: &LocalPath, prefix: &Path, after: &Path) -> io::Result<ListResult> {
    let (mut common_prefixes, mut objects) = (Vec::new(), Vec::new());
    for entry in unless_gone(fs::read_dir(root.join(prefix.as_ref())))?.into_iter().flatten() {
        let entry = entry?;
        let location = Path::parse(format!("{prefix}/{}", entry.file_name().to_string_lossy()));
        let location = location.map_err(|cause| io::Error::new(io::ErrorKind::InvalidFilename, cause))?;
        if location <= *after && entry.file_type().is_ok_and(|kind| kind.is_file()) {
            continue;
        }
        match unless_gone(fs::metadata(entry.path()))? {
            Some(about) if about.is_dir() => common_prefixes.push(location),
            Some(about) if about.is_file() && location > *after => {
                let (last_modified, size) = (about.modified()?.into(), about.len());
                objects.push(ObjectMeta { location, last_modified, size, e_tag: None, version: None });
            }
            _ => {}
        }
    }
    common_prefixes.sort();
    Ok(ListResult { common_prefixes, objects })
}

/// Whether a folder holds just a few files, which take less time to list than another thread takes to wake.
pub fn is_short(root: &LocalPath, prefix: &Path) -> bool {
    const FEW: usize = 32;
    let is_file =
        |entry: io::Result<fs::DirEntry>| entry.and_then(|own| own.file_type()).is_ok_and(|own| own.is_file());
    let entries = fs::read_dir(root.join(prefix.as_ref()));
    entries.is_ok_and(|entries| entries.enumerate().all(|(count, entry)| count < FEW && is_file(entry)))
}

/// The files at any depth, in order.
pub fn descendants(root: &LocalPath, prefix: Path, after: &Path) -> io::Result<Vec<ObjectMeta>> {
    let (mut folders, mut files) = (vec![prefix], Vec::new());
    while let Some(folder) = folders.pop() {
        let found = children(root, &folder, after)?;
        folders.extend(found.common_prefixes);
        files.extend(found.objects);
    }
    files.sort_by(|a, b| a.location.cmp(&b.location));
    Ok(files)
}

#[cfg(all(test, unix))]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_file_that_cannot_be_described_fails_the_listing() {
        let folder = tempfile::tempdir().unwrap();
        let (root, all) = (folder.path(), Path::default());
        fs::create_dir(root.join("p=50%2F")).unwrap();
        ["z", "a", "p=50%2F/b"].iter().for_each(|name| fs::write(root.join(name), name).unwrap());
        symlink("nothing", root.join("dangling")).unwrap();
        let names = |prefix: &str, after: &str| -> Vec<_> {
            let files = descendants(root, Path::parse(prefix).unwrap(), &after.into()).unwrap();
            files.iter().map(|file| file.location.to_string()).collect()
        };
        assert_eq!(names("", ""), ["a", "p=50%2F/b", "z"]);
        assert_eq!(names("", "a"), ["p=50%2F/b", "z"]);
        assert_eq!(names("p=50%2F", ""), ["p=50%2F/b"]);
        assert_eq!([names("a", ""), names("none", "")].concat(), [""; 0]);

        symlink("loop", root.join("loop")).unwrap();
        assert!(descendants(root, all.clone(), &all).is_err());
    }
}
