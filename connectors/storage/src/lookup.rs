//! Whether something is on the disk. `Path::exists` and its kin take a failing disk for an empty one.

use std::{fs, io, path::Path};

/// `None` if the path leads to nothing that we may see, and an error if the disk could not tell.
pub fn found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    use io::ErrorKind::*;
    match result {
        Err(cause)
            if matches!(cause.kind(), NotFound | NotADirectory | InvalidFilename | InvalidInput | PermissionDenied) =>
        {
            Ok(None)
        }
        result => result.map(Some),
    }
}

/// For skipping work on what is not there. In doubt the work is tried, and says what is wrong.
pub fn may_exist(path: &Path) -> bool {
    !matches!(found(fs::metadata(path)), Ok(None))
}
