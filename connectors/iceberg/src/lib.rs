//! Iceberg tables of format version 2, in a REST catalog. Internal: nothing here is a stable API.

mod auth;
mod bounds;
mod catalog;
mod deletes;
mod expire;
mod field_ids;
mod files;
mod manifest;
mod metadata;
mod options;
mod partitioning;
mod publish;
mod rest;
mod schema;
mod snapshot;
mod storage;
mod style;
mod summary;

use std::sync::Arc;

use async_trait::async_trait;
pub use catalog::{Catalog, check};
use freshet_api::{Error, Result};
use freshet_storage::{Store, address::Address, place::Place, style::Style};
use freshet_table::{DataFile, Edit, Format, Head, Limits, Location, Table, Transaction};
use object_store::prefix::PrefixStore;
pub use options::{DLF_OPTIONS, ICEBERG_OPTIONS, Signing};
use parking_lot::Mutex;

use self::{field_ids::FieldIds, files::Cache, metadata::Metadata, rest::Rest};

/// A table that a catalog has, before its files are opened.
pub struct Found {
    pub address: Address,
    pub store: Store,
    rest: Arc<Rest>,
    route: Vec<String>,
    metadata: Metadata,
}

impl Found {
    /// Where our own files go. A table that was renamed leaves its location to the next of its name, hence the id.
    pub fn own_folder(&self) -> String {
        self.metadata.own_folder()
    }

    pub fn into_table(self, location: &Location) -> Result<Table> {
        let Self { address: Address { place, .. }, rest, route, metadata, .. } = self;
        let home =
            Arc::new(Home { rest, route, place, store: Arc::clone(&location.store), name: location.name.clone() });
        let ids = Arc::new(Mutex::new(FieldIds::new(&metadata)));
        Table::with_format(
            location,
            Box::new(Iceberg { home, metadata: Arc::new(metadata), ids, cache: Cache::default() }),
        )
    }
}

/// Where a table is.
struct Home {
    rest: Arc<Rest>,
    route: Vec<String>,
    place: Place,
    store: Store,
    name: String,
}

impl Home {
    /// The path in the store of a file that the metadata names in full.
    fn relative(&self, location: &str) -> Result<String> {
        Place::parse(location).ok().and_then(|file| self.place.path_to(&file)).ok_or_else(|| {
            Error::new(format!(
                "table `{}`: files outside its own location are not supported, such as `{location}`",
                self.name
            ))
            .hint("rewrite its files with another engine, or use a new table")
        })
    }

    fn about(&self, error: Error) -> Error {
        error.context(format_args!("table `{}`", self.name))
    }
}

#[derive(Clone)]
struct Iceberg {
    home: Arc<Home>,
    metadata: Arc<Metadata>,
    /// Shared with the writers of data files, which come upon new columns first.
    ids: Arc<Mutex<FieldIds>>,
    cache: Cache,
}

impl Iceberg {
    fn take_on(&mut self, metadata: Metadata) {
        self.ids.lock().rebase(&metadata);
        self.metadata = Arc::new(metadata);
    }
}

#[async_trait]
impl Format for Iceberg {
    fn boxed(&self) -> Box<dyn Format> {
        Box::new(self.clone())
    }

    fn head(&self) -> Result<Head> {
        Ok(self.metadata.head())
    }

    async fn refresh(&mut self) -> Result<bool> {
        let Some(reply) = self.home.rest.get(&self.home.route).await? else { return Ok(false) };
        let metadata = Metadata::of(&reply).map_err(|error| self.home.about(error))?;
        if metadata.stored.table_uuid != self.metadata.stored.table_uuid {
            return Ok(false);
        }
        if metadata.stored.location != self.metadata.stored.location {
            return Err(self.home.about(Error::new("its location has changed")).hint("run the statement again"));
        }
        self.take_on(metadata);
        Ok(true)
    }

    async fn files(&mut self) -> Result<Vec<DataFile>> {
        self.data_files().await
    }

    fn txn(&self, app_id: &str) -> Result<Option<i64>> {
        self.metadata.txn(app_id).map_err(|error| self.home.about(error))
    }

    fn style(&self) -> Arc<dyn Style> {
        Arc::new(style::DataStyle::new(&self.metadata, &self.ids))
    }

    fn side_store(&self) -> Store {
        Arc::new(PrefixStore::new(Arc::clone(&self.home.store), self.metadata.own_folder()))
    }

    fn check_writable(&self) -> Result<()> {
        self.metadata.check_writable()
    }

    fn keeps_files(&self, change: &Transaction<'_>) -> Result<bool> {
        let keeps_files = field_ids::keeps_files(change);
        self.next_columns(change, keeps_files).map(|_| keeps_files)
    }

    async fn takes(&self, change: &Transaction<'_>, edit: &Edit) -> bool {
        let columns = self.next_columns(change, !edit.rewrites_all);
        columns.is_ok_and(|columns| style::have_ids_of(&edit.added, &columns))
    }

    async fn publish(&mut self, _: &Table, change: &Transaction<'_>, edit: &Edit) -> Result<bool> {
        self.publish_edit(change, edit).await
    }

    async fn clean(&mut self, _: &Table, limits: Limits, removes_orphans: bool) -> Result<usize> {
        if self.metadata.stored.properties.get("gc.enabled").is_some_and(|value| !value.eq_ignore_ascii_case("true")) {
            return Ok(0);
        }
        Ok(self.expire(limits).await? + if removes_orphans { self.remove_orphans().await? } else { 0 })
    }
}
