//! A prefix of a bucket whose `<database>/<table>` are tables.

use std::path::{Path, PathBuf};

use async_trait::async_trait;
use freshet_api::{Error, Result};
use freshet_storage::{address::Address, network::wait, place::Place, remove_all, s3, save, store_error};
use freshet_table::{Definition, Kind, Table};
use futures::{StreamExt, TryStreamExt};
use object_store::ListResult;

use super::{
    Lake, Surroundings,
    site::{Site, scratch_folder},
};
use crate::catalog::TableRef;

/// A bucket has no empty folders.
const DATABASE_MARK: &str = ".database";

pub struct Bucket {
    root: Place,
    settings: s3::Settings,
}

fn folders(listed: &ListResult) -> Vec<String> {
    listed.common_prefixes.iter().filter_map(|prefix| Some(prefix.filename()?.into())).collect()
}

impl Bucket {
    pub fn new(root: Place, settings: s3::Settings) -> Self {
        Self { root, settings }
    }

    fn site_at(&self, place: Place) -> Result<Site> {
        Site::at(Address { place, s3: self.settings.clone() })
    }

    fn site(&self, name: &TableRef) -> Result<Site> {
        self.site_at(self.root.join(&name.database).join(&name.table))
    }

    fn list(&self, place: Place) -> Result<ListResult> {
        let Site { place, store, .. } = self.site_at(place)?;
        wait(async move {
            store.list_with_delimiter(None).await.map_err(|cause| store_error(format_args!("list `{place}`"), &cause))
        })
    }
}

#[async_trait]
impl Lake for Bucket {
    fn kinds(&self) -> &'static [Kind] {
        &[Kind::Delta, Kind::Hudi]
    }

    fn databases(&self) -> Result<Vec<String>> {
        self.list(self.root.clone()).map(|listed| folders(&listed))
    }

    fn create_database(&self, name: &str) -> Result<()> {
        let store = self.root.join(name).open(&self.settings)?;
        wait(async move { save(&store, DATABASE_MARK, "").await })
    }

    fn drop_database(&self, name: &str) -> Result<()> {
        let (listed, store) = (self.list(self.root.join(name))?, self.root.join(name).open(&self.settings)?);
        if !listed.common_prefixes.is_empty()
            || listed.objects.iter().any(|file| file.location.as_ref() != DATABASE_MARK)
        {
            return Err(Error::new(format!(
                "cannot drop the database `{name}`: `{}` is not empty",
                self.root.join(name)
            ))
            .hint("move away the files that are not tables"));
        }
        wait(async move { remove_all(&store, [DATABASE_MARK]).await })
    }

    fn tables(&self, database: &str) -> Result<Vec<String>> {
        let (place, mut looks) = (self.root.join(database), Vec::new());
        for name in folders(&self.list(place.clone())?) {
            let site = self.site_at(place.join(&name))?;
            looks.push(async move { Ok(site.kind().await?.map(|_| name)) });
        }
        wait(futures::stream::iter(looks).buffered(16).try_filter_map(futures::future::ok).try_collect())
    }

    fn has_table(&self, name: &TableRef) -> Result<bool> {
        let site = self.site(name)?;
        wait(async move { Ok(site.kind().await?.is_some()) })
    }

    fn folder(&self, name: &TableRef, scratch: &Path) -> Result<PathBuf> {
        Ok(scratch_folder(scratch, &self.root.join(&name.database).join(&name.table)))
    }

    async fn open(&self, name: &TableRef, around: &Surroundings) -> Result<Option<Table>> {
        self.site(name)?.open(name, around).await
    }

    async fn create(&self, name: &TableRef, definition: &Definition, around: &Surroundings) -> Result<Option<Table>> {
        self.site(name)?.create(name, definition, around).await
    }

    async fn drop_table(&self, name: &TableRef, around: &Surroundings) -> Result<()> {
        self.site(name)?.remove(around).await
    }
}
