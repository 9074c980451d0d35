//! A local folder as an object store whose writes survive power loss. `object_store`'s own never syncs.

use std::{
    collections::BTreeMap,
    fmt,
    fs::{self, File},
    io::{self, Seek, SeekFrom, Write},
    ops::Range,
    path::{Path as LocalPath, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore, PutMode,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result, UploadPart, local::LocalFileSystem, path::Path,
    prefix::PrefixStore,
};
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use crate::{listing, local_read};

/// How many folders and files a process remembers to have synced.
pub const MOST_REMEMBERED: usize = 20_000;
const WORTH_A_SYNC: usize = 4 << 20;

#[derive(Debug)]
pub struct DurableStore {
    root: PathBuf,
    deletes: PrefixStore<LocalFileSystem>,
}

impl DurableStore {
    /// `root` is absolute, and is created by the first write.
    pub fn new(root: &LocalPath) -> Result<Self> {
        let prefix = Path::from_absolute_path(root)?;
        Ok(Self { root: root.to_owned(), deletes: PrefixStore::new(LocalFileSystem::new(), prefix) })
    }

    fn local(&self, location: &Path) -> PathBuf {
        self.root.join(location.as_ref())
    }
}

/// Creates a folder and its parents, each of them durably.
pub fn create_folder(folder: &LocalPath) -> io::Result<()> {
    settle_folder(folder, true)
}

/// A folder is made only once its parents are durable. So for one that is there, they need no sync but `with_parents`.
fn settle_folder(folder: &LocalPath, with_parents: bool) -> io::Result<()> {
    // One that is there may be new, and its maker may have failed before it could sync.
    static SYNCED: Mutex<BTreeMap<PathBuf, bool>> = Mutex::new(BTreeMap::new());
    let is_there = folder.is_dir();
    let is_settled = is_there && SYNCED.lock().get(folder).is_some_and(|had_parents| *had_parents || !with_parents);
    let Some(parent) = folder.parent().filter(|_| !is_settled) else { return Ok(()) };
    SYNCED.lock().remove(folder);
    let with_parents = with_parents || !is_there;
    if with_parents {
        create_folder(parent)?;
    }
    if is_there {
        sync_others_folder(parent)?;
    } else {
        match fs::create_dir(folder) {
            Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => return Err(cause),
            _ => sync_folder(parent)?,
        }
    }
    let mut synced = SYNCED.lock();
    if synced.len() >= MOST_REMEMBERED {
        synced.clear();
    }
    synced.insert(folder.into(), with_parents);
    Ok(())
}

pub fn sync_folder(folder: &LocalPath) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

/// For a folder that we need not be able to write, whose file system may then have nothing to sync.
pub fn sync_others_folder(folder: &LocalPath) -> io::Result<()> {
    use io::ErrorKind::*;
    sync_folder(folder).or_else(|cause| match cause.kind() {
        NotFound | PermissionDenied | ReadOnlyFilesystem | InvalidInput | Unsupported => Ok(()),
        _ => Err(cause),
    })
}

/// A file that is written under a hidden name, which is removed when this is dropped. It is open only during each
/// write, so that any number of uploads can be under way.
#[derive(Debug)]
struct Draft {
    path: PathBuf,
    destination: PathBuf,
}

impl Draft {
    fn create(destination: PathBuf) -> io::Result<Self> {
        let path = destination.with_file_name(format!(".{}.tmp", uuid::Uuid::new_v4().simple()));
        path.parent().map_or(Ok(()), |folder| settle_folder(folder, false))?;
        File::create_new(&path).map(|_| Self { path, destination })
    }

    fn open(&self) -> io::Result<File> {
        File::options().write(true).open(&self.path)
    }

    fn write_at(&self, offset: u64, payload: &PutPayload) -> io::Result<()> {
        let mut file = self.open()?;
        file.seek(SeekFrom::Start(offset))?;
        payload.iter().try_for_each(|bytes| file.write_all(bytes))
    }

    /// The content is durable before the name appears, and the name before this returns.
    fn publish(&self, overwrite: bool) -> io::Result<()> {
        self.open()?.sync_all()?;
        if overwrite {
            fs::rename(&self.path, &self.destination)
        } else {
            fs::hard_link(&self.path, &self.destination)
        }?;
        self.destination.parent().map_or(Ok(()), sync_folder)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

async fn blocking<T: Send + 'static>(
    location: Path,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await?.map_err(|cause| failure(&location, cause))
}

fn failure(location: &Path, cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::AlreadyExists => Error::AlreadyExists { path: location.to_string(), source: cause.into() },
        _ => Error::Generic { store: "local disk", source: cause.into() },
    }
}

const WRITTEN: PutResult = PutResult { e_tag: None, version: None };

fn unsupported(what: &str) -> Error {
    Error::NotSupported { source: format!("the local store cannot {what}").into() }
}

#[derive(Debug)]
struct Upload {
    location: Path,
    draft: Arc<Draft>,
    size: u64,
    /// Takes the parts so far to the disk while the next is made, so that the end has little to wait for.
    syncing: Arc<tokio::sync::Mutex<Option<JoinHandle<Result<()>>>>>,
}

/// A failed sync is reported only once, so each outcome counts.
async fn outcome_of(syncing: Option<JoinHandle<Result<()>>>) -> Result<()> {
    match syncing {
        Some(task) => task.await?,
        None => Ok(()),
    }
}

#[async_trait]
impl MultipartUpload for Upload {
    fn put_part(&mut self, payload: PutPayload) -> UploadPart {
        let (draft, offset) = (Arc::clone(&self.draft), self.size);
        self.size += payload.content_length() as u64;
        let (location, syncing) = (self.location.clone(), Arc::clone(&self.syncing));
        Box::pin(async move {
            let is_large = payload.content_length() >= WORTH_A_SYNC;
            let draft = blocking(location.clone(), move || draft.write_at(offset, &payload).map(|()| draft)).await?;
            if is_large {
                let mut syncing = syncing.lock().await;
                outcome_of(syncing.take()).await?;
                *syncing = Some(tokio::spawn(blocking(location, move || draft.open()?.sync_all())));
            }
            Ok(())
        })
    }

    async fn complete(&mut self) -> Result<PutResult> {
        outcome_of(self.syncing.lock().await.take()).await?;
        let draft = Arc::clone(&self.draft);
        blocking(self.location.clone(), move || draft.publish(true).map(|()| WRITTEN)).await
    }

    async fn abort(&mut self) -> Result<()> {
        Ok(())
    }
}

#[async_trait]
impl ObjectStore for DurableStore {
    async fn put_opts(&self, location: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        if matches!(options.mode, PutMode::Update(_)) {
            return Err(unsupported("update conditionally"));
        }
        let destination = self.local(location);
        blocking(location.clone(), move || {
            let draft = Draft::create(destination)?;
            draft.write_at(0, &payload)?;
            draft.publish(options.mode == PutMode::Overwrite).map(|()| WRITTEN)
        })
        .await
    }

    async fn put_multipart_opts(&self, location: &Path, _: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        let destination = self.local(location);
        let draft = blocking(location.clone(), move || Draft::create(destination)).await?;
        Ok(Box::new(Upload { location: location.clone(), draft: Arc::new(draft), size: 0, syncing: Arc::default() }))
    }

    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        local_read::get(&self.local(location), location, &options).await
    }

    async fn get_ranges(&self, location: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        local_read::get_ranges(&self.local(location), ranges).await
    }

    fn delete_stream(&self, locations: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        self.deletes.delete_stream(locations)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.list_with_offset(prefix, &Path::default())
    }

    fn list_with_offset(&self, prefix: Option<&Path>, offset: &Path) -> BoxStream<'static, Result<ObjectMeta>> {
        let (root, prefix, offset) = (self.root.clone(), prefix.cloned().unwrap_or_default(), offset.clone());
        let files = async move {
            let (location, is_short) = (prefix.clone(), listing::is_short(&root, &prefix));
            let list = move || listing::descendants(&root, prefix, &offset);
            if is_short { list().map_err(|cause| failure(&location, cause)) } else { blocking(location, list).await }
        };
        stream::once(files).map_ok(|files| stream::iter(files).map(Ok)).try_flatten().boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        let (root, prefix) = (self.root.clone(), prefix.cloned().unwrap_or_default());
        blocking(prefix.clone(), move || listing::children(&root, &prefix, &Path::default())).await
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> Result<()> {
        Err(unsupported("copy"))
    }
}

impl fmt::Display for DurableStore {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.root.display().fmt(out)
    }
}

#[cfg(test)]
mod tests {
    use object_store::ObjectStoreExt;

    use super::*;

    #[tokio::test]
    async fn only_the_first_creation_wins_and_no_draft_stays() {
        let folder = tempfile::tempdir().unwrap();
        let store = DurableStore::new(&folder.path().join("50% t")).unwrap();
        let path = Path::parse("p=a%2Fb/0.json").unwrap();
        store.put_opts(&path, "first".into(), PutMode::Create.into()).await.unwrap();
        let second = store.put_opts(&path, "second".into(), PutMode::Create.into()).await;
        assert!(matches!(second, Err(Error::AlreadyExists { .. })));

        let mut abandoned = store.put_multipart(&Path::parse("p=a%2Fb/big").unwrap()).await.unwrap();
        abandoned.put_part("part".into()).await.unwrap();
        drop(abandoned);

        assert_eq!(store.get(&path).await.unwrap().bytes().await.unwrap(), "first");
        assert_eq!(fs::read_dir(folder.path().join("50% t/p=a%2Fb")).unwrap().count(), 1);
    }

    #[tokio::test]
    async fn large_parts_arrive_whole_and_in_order() {
        let folder = tempfile::tempdir().unwrap();
        let store = DurableStore::new(folder.path()).unwrap();
        let parts = [vec![1; WORTH_A_SYNC], vec![2; 10], vec![3; WORTH_A_SYNC]];
        let mut upload = store.put_multipart(&Path::from("big")).await.unwrap();
        for part in &parts {
            upload.put_part(part.clone().into()).await.unwrap();
        }
        upload.complete().await.unwrap();
        assert!(fs::read(folder.path().join("big")).unwrap() == parts.concat());
    }
}
