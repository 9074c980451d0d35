//! A folder whose `<database>/<table>` are tables.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use async_trait::async_trait;
use freshet_api::{Error, Result};
use freshet_storage::{
    address::Address,
    durable,
    lookup::{found, may_exist},
    place::Place,
    s3,
};
use freshet_table::{Definition, Kind, Table};

use super::{
    Lake, Surroundings,
    site::{Site, kind_on_disk},
};
use crate::catalog::TableRef;

pub struct Disk {
    root: PathBuf,
    kinds: &'static [Kind],
}

fn folders(parent: &Path) -> Result<Vec<String>> {
    let entries = match fs::read_dir(parent) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.and_then(Iterator::collect::<io::Result<Vec<_>>>),
    };
    let entries = entries.map_err(|cause| Error::io(format_args!("list `{}`", parent.display()), &cause))?;
    Ok(entries
        .iter()
        .filter(|entry| {
            found(fs::metadata(entry.path())).map_or(true, |about| about.is_some_and(|about| about.is_dir()))
        })
        .filter_map(|entry| entry.file_name().into_string().ok())
        .collect())
}

impl Disk {
    pub fn new(root: PathBuf) -> Self {
        Self { root, kinds: &[Kind::Delta, Kind::Hudi] }
    }

    pub fn built_in(root: PathBuf) -> Self {
        Self { root, kinds: &[Kind::Delta] }
    }

    fn path(&self, name: &TableRef) -> PathBuf {
        self.root.join(&name.database).join(&name.table)
    }

    pub fn site(&self, name: &TableRef) -> Result<Site> {
        Site::at(Address { place: Place::Folder(self.path(name)), s3: s3::Settings::default() })
    }
}

#[async_trait]
impl Lake for Disk {
    fn kinds(&self) -> &'static [Kind] {
        self.kinds
    }

    fn is_remote(&self) -> bool {
        false
    }

    fn databases(&self) -> Result<Vec<String>> {
        folders(&self.root)
    }

    fn create_database(&self, name: &str) -> Result<()> {
        durable::create_folder(&self.root.join(name))
            .map_err(|cause| Error::io(format_args!("create the database `{name}`"), &cause))
    }

    fn drop_database(&self, name: &str) -> Result<()> {
        fs::remove_dir(self.root.join(name)).map_err(|cause| {
            Error::io(format_args!("drop the database `{name}`"), &cause)
                .hint("move away the files that are not tables")
        })
    }

    fn tables(&self, database: &str) -> Result<Vec<String>> {
        let folder = self.root.join(database);
        let table = |name: String| kind_on_disk(&folder.join(&name)).map(|kind| kind.map(|_| name)).transpose();
        folders(&folder)?.into_iter().filter_map(table).collect()
    }

    fn has_table(&self, name: &TableRef) -> Result<bool> {
        Ok(kind_on_disk(&self.path(name))?.is_some())
    }

    fn folder(&self, name: &TableRef, _: &Path) -> Result<PathBuf> {
        Ok(self.path(name))
    }

    async fn open(&self, name: &TableRef, around: &Surroundings) -> Result<Option<Table>> {
        if may_exist(&self.path(name)) { self.site(name)?.open(name, around).await } else { Ok(None) }
    }

    async fn create(&self, name: &TableRef, definition: &Definition, around: &Surroundings) -> Result<Option<Table>> {
        self.site(name)?.create(name, definition, around).await
    }

    async fn drop_table(&self, name: &TableRef, around: &Surroundings) -> Result<()> {
        self.site(name)?.remove(around).await
    }
}
