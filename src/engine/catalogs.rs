//! `CREATE CATALOG` and `CREATE DATABASE`.

use freshet_api::{Error, Options, Result, options::Entry};

use super::Session;
use crate::{
    catalog::{DatabaseRef, SYSTEM_DATABASE, WAREHOUSE, connectors, lakes, warehouse::pick},
    sql::ast::{Ident, IfExists, Name},
};

pub(super) enum Likeness {
    Same,
    /// Written alike, in a file that has since moved away together with what its relative paths name.
    Moved,
    Different,
}

impl Session {
    /// How stored options compare with those of a statement that is applied again.
    pub(super) fn compare(&self, stored: &Options, wanted: &Options) -> Likeness {
        if !stored.reads_like(wanted) {
            return Likeness::Different;
        }
        let is_relative = |entry: &&Entry| {
            let is_root =
                lakes::local_root(stored).is_some_and(|root| root.key == entry.key && root.value == entry.value);
            let names_file = is_root || entry.key == "path" || entry.key.ends_with(".location");
            (names_file && std::path::Path::new(&entry.value).is_relative()) || entry.value.contains("${file:")
        };
        let elsewhere = |entry: &&Entry| wanted.entry(&entry.key).is_some_and(|twin| twin.base_dir != entry.base_dir);
        match stored.iter().filter(is_relative).find(elsewhere) {
            None => Likeness::Same,
            Some(entry) if self.has_moved(entry, wanted) => Likeness::Moved,
            Some(_) => Likeness::Different,
        }
    }

    /// Either the old folder is gone, or the warehouse now lies under the new one instead, as in a copied project.
    fn has_moved(&self, stored: &Entry, wanted: &Options) -> bool {
        let holds_warehouse = |entry: &Entry| self.warehouse.own_folder().starts_with(&entry.base_dir);
        !stored.base_dir.is_dir()
            || (!holds_warehouse(stored)
                && wanted
                    .entry(&stored.key)
                    .is_some_and(|twin| holds_warehouse(twin) && twin.resolved_path().is_ok_and(|path| path.exists())))
    }

    pub(super) fn create_catalog(&self, name: &Ident, if_exists: IfExists, options: &Options) -> Result<()> {
        if name.is(WAREHOUSE) || name.is(SYSTEM_DATABASE) || name.text.is_empty() {
            return Err(Error::new(format!("`{name}` cannot name a new catalog"))
                .hint("choose another name")
                .at(name.span));
        }
        if lakes::is_lake(options) { lakes::check(options) } else { connectors::check_catalog(options) }?;
        if let Some(client) = &self.client {
            client.check_lake(options)?;
        }
        let stored = self.warehouse.store.catalogs()?.into_iter().find(|(other, _)| name.is(other));
        match (stored.map(|(_, stored)| self.compare(&stored, options)), if_exists) {
            (Some(_), IfExists::Fail) => Err(Error::new(format!("the catalog `{name}` already exists"))
                .hint("write CREATE CATALOG IF NOT EXISTS to keep it, or CREATE OR REPLACE CATALOG to change it")
                .at(name.span)),
            (Some(Likeness::Same), _) => Ok(()),
            (Some(Likeness::Different), IfExists::Keep) => {
                tracing::warn!(
                    "the catalog `{name}` exists with different options, which stay; CREATE OR REPLACE CATALOG would change them"
                );
                Ok(())
            }
            _ => self.warehouse.store.put_catalog(&name.text, options),
        }
    }

    /// The database that a statement is to create or drop, as it is written.
    pub(super) fn database_ref(&self, database: &Name) -> Result<DatabaseRef> {
        match self.catalog_of_database(database)? {
            catalog if !self.warehouse.is_writable(&catalog)? => {
                Err(Error::new(format!("the catalog `{catalog}` is read-only"))
                    .hint(format!("databases are kept in `{WAREHOUSE}`, or in a lake"))
                    .at(database.span()))
            }
            _ if database.last.is(SYSTEM_DATABASE) => {
                Err(Error::new("the database `system` is Freshet's own").at(database.span()))
            }
            catalog => Ok(DatabaseRef::new(&catalog, &database.last.text)),
        }
    }

    pub(super) fn create_database(&self, name: &Name, if_exists: IfExists) -> Result<()> {
        let wanted = self.database_ref(name)?;
        match (pick(&self.warehouse.databases(wanted.catalog())?, &wanted.name), if_exists) {
            (None, _) => self.warehouse.create_database(&wanted).map_err(|error| error.at(name.span())),
            (Some(_), IfExists::Keep) => Ok(()),
            (Some(database), _) => Err(Error::new(format!("the database `{database}` already exists"))
                .hint("write CREATE DATABASE IF NOT EXISTS to keep it")
                .at(name.span())),
        }
    }
}
