//! The place of one Delta or Hudi table, on a disk or in a bucket.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use freshet_api::{Error, Result};
use freshet_storage::{
    Store,
    address::Address,
    digest, durable, list_all,
    lookup::{found, may_exist},
    place::Place,
    remove_all, s3, save, store_error,
};
use freshet_table::{Definition, Kind, Location, Recent, Table, is_own_file};
use futures::{StreamExt, TryStreamExt};
use object_store::ObjectStoreExt;

use crate::catalog::{TableRef, warehouse::StorageLayer};

/// A bucket cannot rename a folder, so this file hides a table while its files are removed.
const DROPPED: &str = ".dropped";

/// What the warehouse gives each table.
pub struct Surroundings {
    /// Holds the key indexes and locks of tables that lie elsewhere. A rehearsal has none, and makes no folder.
    pub scratch: Option<PathBuf>,
    pub layer: Option<StorageLayer>,
    pub recent: Option<Arc<Recent>>,
}

impl Surroundings {
    pub fn layered(&self, store: Store) -> Store {
        self.layer.iter().fold(store, |store, layer| layer(store))
    }
}

pub fn scratch_folder(scratch: &Path, place: &Place) -> PathBuf {
    scratch.join(format!("{:016x}", digest::of_name(&place.to_string())))
}

pub fn kind_on_disk(folder: &Path) -> Result<Option<Kind>> {
    let look = || {
        for entry in found(fs::read_dir(folder.join("_delta_log")))?.into_iter().flatten() {
            if entry?.file_name().as_encoded_bytes().first().is_some_and(u8::is_ascii_digit) {
                return Ok(Some(Kind::Delta));
            }
        }
        Ok(found(fs::metadata(folder.join(freshet_hudi::PROPERTIES)))?.map(|_| Kind::Hudi))
    };
    look().map_err(|cause| Error::io(format_args!("look into `{}`", folder.display()), &cause))
}

pub struct Site {
    pub place: Place,
    pub store: Store,
    pub s3: s3::Settings,
}

impl Site {
    pub fn at(Address { place, s3 }: Address) -> Result<Self> {
        Ok(Self { store: place.open(&s3)?, place, s3 })
    }

    /// `own` is the folder of the table that takes our files, if the table is on this machine.
    pub fn location(&self, name: &TableRef, own: &str, around: &Surroundings) -> Location {
        let folder = match (self.place.folder(), &around.scratch) {
            (Some(folder), _) if own.is_empty() => folder.into(),
            (Some(folder), _) => folder.join(own),
            (None, Some(scratch)) => scratch_folder(scratch, &self.place),
            (None, None) => PathBuf::from("/dev/null"),
        };
        let (store, is_remote) = (around.layered(Arc::clone(&self.store)), self.place.folder().is_none());
        let recent = around.recent.clone().filter(|_| !is_remote || around.scratch.is_some());
        let address = Address { place: self.place.clone(), s3: self.s3.clone() };
        Location { store, address, folder, is_remote, name: name.to_string(), recent }
    }

    async fn has(&self, path: &str) -> Result<bool> {
        match self.store.head(&path.into()).await {
            Err(object_store::Error::NotFound { .. }) => Ok(false),
            found => {
                found.map(|_| true).map_err(|cause| store_error(format_args!("look into `{}`", self.place), &cause))
            }
        }
    }

    /// That of the table which lies here, if one does.
    pub async fn kind(&self) -> Result<Option<Kind>> {
        if let Some(folder) = self.place.folder() {
            return kind_on_disk(folder);
        }
        // Unlike a HEAD, a listing says why it fails.
        let first = self.store.list(Some(&"_delta_log".into())).take(1).try_collect::<Vec<_>>().await;
        let kind =
            match first.map_err(|cause| store_error(format_args!("look into `{}`", self.place), &cause))?.is_empty() {
                false => Some(Kind::Delta),
                true => self.has(freshet_hudi::PROPERTIES).await?.then_some(Kind::Hudi),
            };
        Ok(if kind.is_some() && self.has(DROPPED).await? { None } else { kind })
    }

    fn location_of(&self, name: &TableRef, kind: Kind, around: &Surroundings) -> Location {
        let location = self.location(name, if kind == Kind::Hudi { freshet_hudi::OWN_FOLDER } else { "" }, around);
        if location.is_remote && around.scratch.is_some() {
            let _ = fs::create_dir_all(&location.folder);
        }
        location
    }

    pub async fn open(&self, name: &TableRef, around: &Surroundings) -> Result<Option<Table>> {
        match self.kind().await? {
            Some(Kind::Hudi) => freshet_hudi::open(&self.location_of(name, Kind::Hudi, around)).await,
            Some(kind) => Table::open(&self.location_of(name, kind, around)).await,
            None => Ok(None),
        }
    }

    pub async fn create(
        &self,
        name: &TableRef,
        definition: &Definition,
        around: &Surroundings,
    ) -> Result<Option<Table>> {
        if self.place.folder().is_none() {
            s3::check_conditional_puts(&self.store).await?;
            if self.has(DROPPED).await? {
                self.remove(around).await?;
            }
        }
        let location = self.location_of(name, definition.kind, around);
        if definition.kind != Kind::Hudi {
            self.check_room_for_delta().await?;
            return Table::create(&location, definition).await;
        }
        self.check_room_for_hudi().await?;
        let created = freshet_hudi::create(&location, &name.table, definition).await?;
        let _ = fs::create_dir(&location.folder);
        Ok(created)
    }

    /// Hudi's readers take every file there for the table's, and dropping it would remove them.
    pub async fn check_room_for_hudi(&self) -> Result<()> {
        let files = list_all(&self.store, None).await?;
        let has = |path: &str| files.iter().any(|file| file.location.as_ref() == path);
        let is_foreign = |path: &str| !path.starts_with(".hoodie/") && !path.starts_with("_probe-");
        if has(freshet_hudi::PROPERTIES) || has(DROPPED) || !files.iter().any(|file| is_foreign(file.location.as_ref()))
        {
            return Ok(());
        }
        Err(self.is_taken())
    }

    /// Dropping the table would remove them. What the writers of a dropped one have left does not count.
    async fn check_room_for_delta(&self) -> Result<()> {
        let files = list_all(&self.store, None).await?;
        let is_foreign = |path: &str| {
            let is_bookkeeping = path.starts_with('_') && !path.contains('=');
            !is_bookkeeping && !path.split('/').any(|part| part.starts_with('.')) && !is_own_file(path)
        };
        match files.iter().any(|file| is_foreign(file.location.as_ref())) && self.kind().await?.is_none() {
            true => Err(self.is_taken()),
            false => Ok(()),
        }
    }

    fn is_taken(&self) -> Error {
        Error::new(format!("`{}` has files already", self.place)).hint("move them away, or choose another name")
    }

    /// A crash leaves the table whole or gone.
    pub async fn remove(&self, around: &Surroundings) -> Result<()> {
        let failed = |cause| Error::io(format_args!("remove `{}`", self.place), &cause);
        if let Some(folder) = self.place.folder() {
            let Some(parent) = folder.parent().filter(|_| may_exist(folder)) else { return Ok(()) };
            let doomed =
                parent.join(format!(".dropped-{}-{}", std::process::id(), chrono::Utc::now().timestamp_micros()));
            return fs::rename(folder, &doomed)
                .and_then(|()| durable::sync_folder(parent))
                .and_then(|()| fs::remove_dir_all(&doomed))
                .map_err(failed);
        }
        save(&self.store, DROPPED, "").await?;
        let files = list_all(&self.store, None).await?;
        remove_all(
            &self.store,
            files.iter().map(|file| file.location.as_ref()).filter(|path| *path != DROPPED).collect::<Vec<_>>(),
        )
        .await?;
        remove_all(&self.store, [DROPPED]).await?;
        around.scratch.iter().for_each(|scratch| drop(fs::remove_dir_all(scratch_folder(scratch, &self.place))));
        Ok(())
    }
}
