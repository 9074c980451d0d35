//! What the table formats share: a durable store, Parquet data files, and finding rows by key. Internal: nothing
//! here is a stable API.

pub mod collapse;
pub mod digest;
pub mod durable;
mod encoding;
pub mod index;
pub mod partition;
pub mod read;
pub mod write;

use std::sync::Arc;

pub use encoding::{COMPRESSION, compression, has_statistics};
use freshet_api::Error;
use object_store::{ObjectStore, path::Path};
pub use parquet::basic::Compression;

/// The files of one table, with paths relative to it.
pub type Store = Arc<dyn ObjectStore>;

/// A failed store operation. `action` reads like "write a data file".
pub fn store_error(action: impl std::fmt::Display, cause: &object_store::Error) -> Error {
    let mut causes = std::iter::successors(Some(cause as &dyn std::error::Error), |cause| cause.source());
    match (cause, causes.find_map(|cause| cause.downcast_ref::<std::io::Error>())) {
        (object_store::Error::NotFound { path, .. }, _) => {
            Error::missing_file(format!("cannot {action}: `{path}` is missing"))
        }
        (_, Some(cause)) => Error::io(action, cause),
        _ => Error::transient(format!("cannot {action}: {cause}")),
    }
}

/// A path as it is, where `Path::from` would escape some characters again.
pub fn exact_path(path: &str) -> Result<Path, Error> {
    Path::parse(path).map_err(|cause| Error::new(format!("`{path}` is not a usable path: {cause}")))
}
