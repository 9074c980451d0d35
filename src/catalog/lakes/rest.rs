//! An Iceberg REST catalog. It knows nothing of Hudi, so a Hudi table is a property of its namespace.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use freshet_api::{Error, Result};
use freshet_iceberg::{Catalog, Found};
use freshet_storage::{list_all, network::wait, remove_all};
use freshet_table::{Definition, Kind, Table};

use super::{Lake, Surroundings, site::Site};
use crate::catalog::TableRef;

/// With a table's name after it, the property that holds its location.
const HUDI_TABLE: &str = "freshet.hudi.";

pub struct Rest(Arc<Catalog>);

fn site_of(found: &Found) -> Site {
    Site { place: found.address.place.clone(), store: Arc::clone(&found.store), s3: found.address.s3.clone() }
}

fn table_of(found: Found, name: &TableRef, around: &Surroundings) -> Result<Table> {
    let location = site_of(&found).location(name, &found.own_folder(), around);
    if around.scratch.is_some() {
        let _ = fs::create_dir_all(&location.folder);
    }
    found.into_table(&location)
}

impl Rest {
    pub fn new(catalog: Catalog) -> Self {
        Self(Arc::new(catalog))
    }

    async fn site_at(&self, location: &str) -> Result<Site> {
        self.0.open_location(location).await.and_then(Site::at)
    }

    async fn hudi_site(&self, name: &TableRef) -> Result<Option<Site>> {
        let properties = self.0.properties(&name.database).await?.unwrap_or_default();
        let Some(location) = properties.get(&format!("{HUDI_TABLE}{}", name.table)) else { return Ok(None) };
        self.site_at(location).await.map(Some)
    }

    /// The property comes first, so that a catalog which cannot store it is left with no files.
    async fn create_hudi(
        &self,
        name: &TableRef,
        definition: &Definition,
        around: &Surroundings,
    ) -> Result<Option<Table>> {
        let Some(parent) = self.0.location(&name.database).await? else {
            return Err(Error::new(format!(
                "the namespace `{}` has no location to put a Hudi table under",
                name.database
            ))
            .hint("give it the property 'location', or use a catalog of the type `lake`"));
        };
        let location = format!("{}/{}", parent.trim_end_matches('/'), name.table);
        let site = self.site_at(&location).await?;
        site.check_room_for_hudi().await?;
        self.0.set_property(&name.database, &format!("{HUDI_TABLE}{}", name.table), Some(&location)).await?;
        site.create(name, definition, around).await
    }
}

#[async_trait]
impl Lake for Rest {
    fn kinds(&self) -> &'static [Kind] {
        &[Kind::Iceberg, Kind::Hudi]
    }

    fn databases(&self) -> Result<Vec<String>> {
        let catalog = Arc::clone(&self.0);
        wait(async move { catalog.namespaces().await })
    }

    fn create_database(&self, name: &str) -> Result<()> {
        let (catalog, name) = (Arc::clone(&self.0), name.to_owned());
        wait(async move { catalog.create_namespace(&name).await })
    }

    fn drop_database(&self, name: &str) -> Result<()> {
        let (catalog, name) = (Arc::clone(&self.0), name.to_owned());
        wait(async move { catalog.drop_namespace(&name).await })
    }

    fn tables(&self, database: &str) -> Result<Vec<String>> {
        let (catalog, database) = (Arc::clone(&self.0), database.to_owned());
        wait(async move {
            let Some(properties) = catalog.properties(&database).await? else { return Ok(Vec::new()) };
            let hudi = properties.keys().filter_map(|key| Some(key.strip_prefix(HUDI_TABLE)?.to_owned()));
            Ok(catalog.tables(&database).await?.into_iter().chain(hudi).collect())
        })
    }

    fn has_table(&self, name: &TableRef) -> Result<bool> {
        Ok(self.tables(&name.database)?.contains(&name.table))
    }

    fn folder(&self, name: &TableRef, _: &Path) -> Result<PathBuf> {
        Err(Error::new(format!("`{name}` is no Delta table")))
    }

    async fn open(&self, name: &TableRef, around: &Surroundings) -> Result<Option<Table>> {
        if let Some(found) = self.0.load(&name.database, &name.table).await? {
            return table_of(found, name, around).map(Some);
        }
        match self.hudi_site(name).await? {
            Some(site) => site.open(name, around).await,
            None => Ok(None),
        }
    }

    async fn create(&self, name: &TableRef, definition: &Definition, around: &Surroundings) -> Result<Option<Table>> {
        // Every catalog has the database `default`, which this one may not know yet.
        if self.0.properties(&name.database).await?.is_none() {
            self.0.create_namespace(&name.database).await?;
        }
        if definition.kind == Kind::Hudi {
            return self.create_hudi(name, definition, around).await;
        }
        let created = self.0.create(&name.database, &name.table, definition).await?;
        created.map(|found| table_of(found, name, around)).transpose()
    }

    async fn drop_table(&self, name: &TableRef, around: &Surroundings) -> Result<()> {
        if let Some(site) = self.hudi_site(name).await? {
            // A property can name any folder, and only a table's is ours to remove.
            if site.kind().await? == Some(Kind::Hudi) {
                site.remove(around).await?;
            }
            self.0.set_property(&name.database, &format!("{HUDI_TABLE}{}", name.table), None).await?;
        }
        // One that we cannot read can still be dropped, though not by a client, who may be barred from it.
        let found = match self.0.load(&name.database, &name.table).await {
            Err(error) if self.0.is_from_client() => return Err(error),
            found => found.ok().flatten(),
        };
        self.0.drop_table(&name.database, &name.table).await?;
        if let Some(found) = found {
            let own = list_all(&found.store, Some(&found.own_folder())).await.unwrap_or_default();
            let _ = remove_all(&found.store, own.into_iter().map(|file| file.location).collect::<Vec<_>>()).await;
            let _ = fs::remove_dir_all(site_of(&found).location(name, &found.own_folder(), around).folder);
        }
        Ok(())
    }
}
