//! What the table formats share: stores on disk and S3, Parquet data files, and finding rows by key. Internal: nothing
//! here is a stable API.

pub mod address;
pub mod avro;
mod codec;
pub mod collapse;
pub mod digest;
pub mod durable;
mod encoder;
mod failure;
mod footers;
pub mod index;
mod listing;
mod local_read;
pub mod lookup;
pub mod network;
mod open_file;
pub mod partition;
pub mod place;
pub mod read;
pub mod s3;
pub mod stored_file;
pub mod style;
pub mod write;

use std::sync::Arc;

use bytes::Bytes;
pub use codec::{COMPRESSION, compression};
pub use encoder::has_statistics;
pub use failure::{relayed_error, store_error};
use freshet_api::Error;
use futures::{StreamExt, TryStreamExt, future::BoxFuture};
use object_store::{ObjectStore, ObjectStoreExt, path::Path};
pub use parquet::basic::Compression;

/// The files of one table, with paths relative to it.
pub type Store = Arc<dyn ObjectStore>;

/// A path as it is, where `Path::from` would escape some characters again.
pub fn exact_path(path: &str) -> Result<Path, Error> {
    Path::parse(path).map_err(|cause| Error::new(format!("`{path}` is not a usable path: {cause}")))
}

/// A whole file, or `None` if it is not there.
pub async fn fetch(store: &Store, path: &str) -> Result<Option<Bytes>, Error> {
    let location = exact_path(path)?;
    match async { store.get(&location).await?.bytes().await }.await {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        bytes => bytes.map(Some).map_err(|cause| store_error(format_args!("read `{path}`"), &cause)),
    }
}

/// Writes a whole file, in place of any that is there.
pub async fn save(store: &Store, path: &str, bytes: impl Into<object_store::PutPayload>) -> Result<(), Error> {
    let written = store.put(&exact_path(path)?, bytes.into()).await;
    written.map(drop).map_err(|cause| store_error(format_args!("write `{path}`"), &cause))
}

/// Removes files in any order. One that is gone already is no error.
pub fn remove_all(
    store: &Store,
    paths: impl IntoIterator<Item = impl AsRef<str>>,
) -> BoxFuture<'static, Result<(), Error>> {
    let paths: Result<Vec<_>, _> = paths.into_iter().map(|path| exact_path(path.as_ref())).collect();
    let store = Arc::clone(store);
    Box::pin(async move {
        let mut outcomes = store.delete_stream(futures::stream::iter(paths?).map(Ok).boxed());
        while let Some(outcome) = outcomes.next().await {
            match outcome {
                Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
                Err(cause) => return Err(store_error("remove a file", &cause)),
            }
        }
        Ok(())
    })
}

/// All files under `folder`, or in the whole store.
pub async fn list_all(store: &Store, folder: Option<&str>) -> Result<Vec<object_store::ObjectMeta>, Error> {
    let listed = store.list(folder.map(exact_path).transpose()?.as_ref()).try_collect().await;
    listed.map_err(|cause| store_error("list a table's files", &cause))
}
