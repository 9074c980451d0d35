//! Reads local files. A small read is made on the caller's thread: the page cache answers it in less time than
//! another thread takes to wake.

use std::{
    fs::{File, Metadata},
    io,
    ops::Range,
    os::unix::fs::{FileExt, MetadataExt},
    path::Path as LocalPath,
};

use bytes::Bytes;
use futures::StreamExt;
use object_store::{Error, GetOptions, GetResult, GetResultPayload, ObjectMeta, Result, path::Path};

/// Decoding this much takes the caller longer than a disk takes to read it.
const SMALL: u64 = 4 << 20;
const TRIFLING: u64 = 64 << 10;

fn failure(file: &LocalPath, cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::NotFound => Error::NotFound { path: file.display().to_string(), source: cause.into() },
        _ => Error::Generic { store: "local disk", source: cause.into() },
    }
}

fn describe(location: &Path, about: &Metadata) -> io::Result<ObjectMeta> {
    if about.is_dir() {
        return Err(io::ErrorKind::NotFound.into());
    }
    let e_tag = format!("{:x}-{:x}.{:x}-{:x}", about.ino(), about.mtime(), about.mtime_nsec(), about.len());
    let (location, last_modified) = (location.clone(), about.modified()?.into());
    Ok(ObjectMeta { location, last_modified, size: about.len(), e_tag: Some(e_tag), version: None })
}

/// Ranges that follow on each other are one read.
fn read_ranges(file: &File, size: u64, ranges: &[Range<u64>]) -> io::Result<Vec<Bytes>> {
    if ranges.iter().any(|range| range.start > range.end || range.end > size) {
        return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "a file is shorter than it should be"));
    }
    let mut parts = Vec::with_capacity(ranges.len());
    for adjacent in ranges.chunk_by(|one, next| one.end == next.start) {
        let (start, end) = (adjacent[0].start, adjacent[adjacent.len() - 1].end);
        let mut bytes = vec![0; (end - start) as usize];
        file.read_exact_at(&mut bytes, start)?;
        let (bytes, place) = (Bytes::from(bytes), |offset: u64| (offset - start) as usize);
        parts.extend(adjacent.iter().map(|range| bytes.slice(place(range.start)..place(range.end))));
    }
    Ok(parts)
}

/// Reading here is no wait, so a caller that reads on and on must be made to let other tasks run.
async fn give_way(bytes: u64) {
    if bytes > TRIFLING { tokio::task::yield_now().await } else { tokio::task::coop::consume_budget().await }
}

pub async fn get(path: &LocalPath, location: &Path, options: &GetOptions) -> Result<GetResult> {
    let failed = |cause| failure(path, cause);
    let file = File::open(path).map_err(failed)?;
    let meta = file.metadata().and_then(|about| describe(location, &about)).map_err(failed)?;
    options.check_preconditions(&meta)?;
    let range = options.range.as_ref().map_or(Ok(0..meta.size), |range| range.as_range(meta.size));
    let range = range.map_err(|cause| Error::Generic { store: "local disk", source: cause.into() })?;
    give_way(if options.head { 0 } else { meta.size }).await;
    let payload = if options.head || range.end - range.start > SMALL {
        GetResultPayload::File(file, path.into())
    } else {
        let parts = read_ranges(&file, meta.size, std::slice::from_ref(&range)).map_err(failed)?;
        GetResultPayload::Stream(futures::stream::iter(parts).map(Ok).boxed())
    };
    Ok(GetResult { payload, meta, range, attributes: Default::default() })
}

pub async fn get_ranges(path: &LocalPath, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
    let read = |path: &LocalPath, ranges: &[Range<u64>]| {
        let file = File::open(path)?;
        read_ranges(&file, file.metadata()?.len(), ranges)
    };
    let bytes = ranges.iter().map(|range| range.end.saturating_sub(range.start)).fold(0, u64::saturating_add);
    let parts = if bytes <= SMALL {
        give_way(bytes).await;
        read(path, ranges)
    } else {
        let (path, ranges) = (path.to_owned(), ranges.to_vec());
        tokio::task::spawn_blocking(move || read(&path, &ranges)).await?
    };
    parts.map_err(|cause| failure(path, cause))
}

#[cfg(test)]
mod tests {
    use object_store::{ObjectStore, ObjectStoreExt, local::LocalFileSystem};

    use super::*;
    use crate::durable::DurableStore;

    #[tokio::test]
    async fn it_reads_what_the_librarys_store_reads() {
        let folder = tempfile::tempdir().unwrap();
        let (ours, theirs) =
            (DurableStore::new(folder.path()).unwrap(), LocalFileSystem::new_with_prefix(folder.path()).unwrap());
        for size in [0, 100, SMALL + 100] {
            let path = Path::from(format!("inner/{size}"));
            ours.put(&path, (0..size).map(|at| (at % 251) as u8).collect::<Vec<_>>().into()).await.unwrap();
            let (own, other) = (ours.get(&path).await.unwrap(), theirs.get(&path).await.unwrap());
            assert_eq!(own.meta, ours.head(&path).await.unwrap());
            assert_eq!((own.meta.size, own.meta.last_modified), (other.meta.size, other.meta.last_modified));
            assert!(own.bytes().await.unwrap() == other.bytes().await.unwrap());
            for ranges in [[1..5, 5..9], [50..size.max(60), 2..3], [50..size + 60, 2..3], [0..1, size..size + 1]] {
                assert!(ours.get_ranges(&path, &ranges).await.ok() == theirs.get_ranges(&path, &ranges).await.ok());
            }
            assert_eq!(ours.get_range(&path, 7..20).await.ok(), theirs.get_range(&path, 7..20).await.ok());
        }
        for missing in ["inner", "none"] {
            assert!(matches!(ours.head(&missing.into()).await, Err(Error::NotFound { .. })));
        }
    }
}
