//! The databases and tables that can be written: those of the built-in catalog's folder, and those of lakes.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use freshet_api::{Error, Options, Result, types::same_name};
use freshet_table::{Definition, Kind, Recent, Table};
use parking_lot::Mutex;

use super::{
    DEFAULT_DATABASE, DatabaseRef, SYSTEM_DATABASE, TableRef, WAREHOUSE,
    lakes::{self, Disk, Lake, Opened, Surroundings},
    store::Store,
};

/// Stands between the engine and each table's files. Tests use it to make storage fail.
pub type StorageLayer = Arc<dyn Fn(freshet_storage::Store) -> freshet_storage::Store + Send + Sync>;

/// What `check` would have created (`true`, `Some`) or dropped.
#[derive(Clone, Default)]
struct Rehearsal {
    databases: BTreeMap<String, bool>,
    tables: BTreeMap<String, (TableRef, Option<Definition>)>,
}

pub struct Warehouse {
    root: PathBuf,
    pub store: Store,
    layer: Option<StorageLayer>,
    /// A daemon has these.
    pub recent: Option<Arc<Recent>>,
    rehearsal: Option<Mutex<Rehearsal>>,
    built_in: Arc<Disk>,
    lakes: Arc<Opened>,
}

/// A table, or in a rehearsal one that is only planned.
pub struct Stored {
    pub definition: Definition,
    pub table: Option<Table>,
}

impl From<Table> for Stored {
    fn from(table: Table) -> Self {
        Self { definition: table.definition(), table: Some(table) }
    }
}

/// A name becomes a folder's name as it is, so it must be a safe one.
pub fn check_name(name: &str) -> Result<()> {
    let reason = if name.is_empty() || name.len() > 200 {
        "it must have 1 to 200 bytes"
    } else if name.contains(['/', '\\', '#']) || name.contains(char::is_control) {
        "it has a slash, a `#` or a control character"
    } else if name.starts_with('.') || name.eq_ignore_ascii_case("_freshet") {
        "it starts with a dot, or is Freshet's own folder"
    } else {
        return Ok(());
    };
    Err(Error::new(format!("`{}` cannot name a table or database: {reason}", name.escape_debug()))
        .hint("choose another name"))
}

/// Resolves links and `..` in the part of `path` that exists.
pub fn resolve(path: &Path) -> io::Result<PathBuf> {
    match (path.canonicalize(), path.parent(), path.file_name()) {
        (Err(cause), Some(parent), Some(name)) if cause.kind() == io::ErrorKind::NotFound => {
            Ok(resolve(parent)?.join(name))
        }
        (resolved, ..) => resolved,
    }
}

/// The one of `names` that `wanted` means: itself, or else one that differs in case.
pub fn pick<'a>(names: impl IntoIterator<Item = &'a String>, wanted: &str) -> Option<&'a String> {
    names.into_iter().filter(|name| same_name(name, wanted)).min_by_key(|name| (*name != wanted, *name))
}

impl Warehouse {
    pub fn open(root: &Path, layer: Option<StorageLayer>) -> Result<Self> {
        if root.to_string_lossy().contains("://") {
            return Err(Error::new(format!("the warehouse `{}` is not a local folder", root.display())));
        }
        let failed = |cause| Error::io(format_args!("open the warehouse `{}`", root.display()), &cause);
        let root = std::path::absolute(root).and_then(|root| resolve(&root)).map_err(failed)?;
        let built_in = Arc::new(Disk::built_in(root.clone()));
        built_in.databases()?;
        let store = Store::open(&root.join("_freshet"))?;
        Ok(Self { root, store, layer, recent: None, rehearsal: None, built_in, lakes: Arc::default() })
    }

    /// A view of this warehouse that writes nothing, and remembers in memory what it would have written.
    pub fn rehearsal(&self) -> Result<Self> {
        let so_far = self.rehearsal.as_ref().map(|rehearsal| rehearsal.lock().clone()).unwrap_or_default();
        let (root, layer) = (self.root.clone(), self.layer.clone());
        Ok(Self {
            root,
            store: self.store.scratch_copy()?,
            layer,
            recent: self.recent.clone(),
            rehearsal: Some(Mutex::new(so_far)),
            built_in: Arc::clone(&self.built_in),
            lakes: Arc::clone(&self.lakes),
        })
    }

    pub fn is_rehearsal(&self) -> bool {
        self.rehearsal.is_some()
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn own_folder(&self) -> PathBuf {
        self.root.join("_freshet")
    }

    /// The catalogs that are read and never written.
    pub fn source_catalogs(&self) -> Result<Vec<(String, Options)>> {
        Ok(self.store.catalogs()?.into_iter().filter(|(_, options)| !lakes::is_lake(options)).collect())
    }

    /// The built-in catalog, and the lakes.
    pub fn writable_catalogs(&self) -> Result<Vec<String>> {
        let lakes = self.store.catalogs()?.into_iter().filter(|(_, options)| lakes::is_lake(options));
        Ok([WAREHOUSE.into()].into_iter().chain(lakes.map(|(name, _)| name)).collect())
    }

    pub fn is_writable(&self, catalog: &str) -> Result<bool> {
        Ok(catalog == WAREHOUSE || self.writable_catalogs()?.iter().any(|name| name == catalog))
    }

    pub fn lake(&self, catalog: &str) -> Result<Arc<dyn Lake>> {
        if catalog == WAREHOUSE {
            return Ok(self.built_in.clone());
        }
        match self
            .store
            .catalogs()?
            .into_iter()
            .find(|(name, options)| same_name(name, catalog) && lakes::is_lake(options))
        {
            Some((_, options)) => self.lakes.get(catalog, &options).map_err(Error::without_span),
            None => Err(Error::new(format!("the lake `{catalog}` has been dropped")).hint("create the catalog again")),
        }
    }

    fn lake_of(&self, table: &TableRef) -> Result<Arc<dyn Lake>> {
        self.lake(table.parent().catalog())
    }

    fn surroundings(&self) -> Surroundings {
        let scratch = (!self.is_rehearsal()).then(|| self.own_folder().join("lakes"));
        Surroundings { scratch, layer: self.layer.clone(), recent: self.recent.clone() }
    }

    pub fn databases(&self, catalog: &str) -> Result<Vec<String>> {
        let mut names = self.lake(catalog)?.databases()?;
        names.push(DEFAULT_DATABASE.into());
        names.retain(|name| !same_name(name, SYSTEM_DATABASE) && check_name(name).is_ok());
        for (stored, exists) in self.rehearsal.iter().flat_map(|rehearsal| rehearsal.lock().databases.clone()) {
            let database = DatabaseRef::from_stored(&stored);
            if database.catalog() == catalog {
                names.retain(|other| *other != database.name);
                names.extend(exists.then_some(database.name));
            }
        }
        names.sort();
        names.dedup();
        Ok(names)
    }

    /// The database in the spelling that it has, if it exists.
    pub fn database(&self, catalog: &str, name: &str) -> Result<Option<DatabaseRef>> {
        let written = DatabaseRef::new(catalog, name);
        if name == DEFAULT_DATABASE || self.lakes.has_seen(&written.stored()) {
            return Ok(Some(written));
        }
        let found = pick(&self.databases(catalog)?, name).map(|name| DatabaseRef::new(catalog, name));
        if let Some(found) = found.as_ref().filter(|_| self.remembers(catalog)) {
            self.lakes.note(found.stored());
        }
        Ok(found)
    }

    /// Names are looked up many times for each statement, which must not each be a request.
    fn remembers(&self, catalog: &str) -> bool {
        !self.is_rehearsal() && self.lake(catalog).is_ok_and(|lake| lake.is_remote())
    }

    pub fn create_database(&self, database: &DatabaseRef) -> Result<()> {
        check_name(&database.name)?;
        match &self.rehearsal {
            Some(rehearsal) => drop(rehearsal.lock().databases.insert(database.stored(), true)),
            None => self.lake(database.catalog())?.create_database(&database.name)?,
        }
        Ok(())
    }

    /// Removes a database whose tables are gone. Files that are not ours stay, and are an error.
    pub fn drop_database(&self, database: &DatabaseRef) -> Result<()> {
        self.lakes.forget_names();
        match &self.rehearsal {
            Some(rehearsal) => drop(rehearsal.lock().databases.insert(database.stored(), false)),
            None => self.lake(database.catalog())?.drop_database(&database.name)?,
        }
        Ok(())
    }

    /// The stored tables, the declared ones and the views.
    pub fn tables(&self, database: &DatabaseRef) -> Result<Vec<String>> {
        let mut names = self.lake(database.catalog())?.tables(&database.name)?;
        names.retain(|name| check_name(name).is_ok());
        for (table, planned) in
            self.rehearsal.iter().flat_map(|rehearsal| rehearsal.lock().tables.clone().into_values())
        {
            if table.parent() == *database {
                names.retain(|other| *other != table.table);
                names.extend(planned.map(|_| table.table));
            }
        }
        let declared = self.store.declared_tables()?.into_iter().map(|(name, _)| name);
        let views = self.store.views()?.into_iter().map(|(name, _)| name);
        names.extend(declared.chain(views).filter(|name| name.parent() == *database).map(|name| name.table));
        names.sort();
        Ok(names)
    }

    /// `table` in the spelling that it has if it exists.
    pub fn table_ref(&self, database: &DatabaseRef, table: &str) -> Result<TableRef> {
        let (written, seen) = (database.table(table), format!("{}#{table}", database.stored()));
        if self.lakes.has_seen(&seen) || check_name(table).is_err() {
            return Ok(written);
        }
        // Listing a database looks into each of its tables.
        if !self.is_rehearsal() && self.lake_of(&written)?.has_table(&written)? {
            self.remembers(database.catalog()).then(|| self.lakes.note(seen));
            return Ok(written);
        }
        let existing = self.tables(database)?;
        if let Some(found) = pick(&existing, table) {
            return Ok(database.table(found));
        }
        let Some(sink) = written.rejected_from() else { return Ok(written) };
        if sink.catalog.is_some() {
            return Ok(self.table_ref(database, &sink.table)?.rejected());
        }
        // The rejected rows of a lake's table also go by their last name, where only one has it.
        let namesakes: Vec<_> = existing.iter().filter(|name| name.ends_with(&format!(".{table}"))).collect();
        Ok(match namesakes[..] {
            [only] if pick(&existing, &sink.table).is_none() => database.table(only),
            _ => written,
        })
    }

    /// Where a Delta table has its locks, and on a disk also its files.
    pub fn folder(&self, name: &TableRef) -> Result<PathBuf> {
        check_name(&name.table)?;
        self.lake_of(name)?.folder(name, &self.own_folder().join("lakes"))
    }

    /// The files of a table of the built-in catalog, whether or not it exists yet.
    pub fn files(&self, name: &TableRef) -> Result<freshet_storage::Store> {
        check_name(&name.table)?;
        Ok(self.surroundings().layered(self.built_in.site(name)?.store))
    }

    pub async fn open_table(&self, name: &TableRef) -> Result<Option<Stored>> {
        if let Some((_, planned)) = self.rehearsal.as_ref().and_then(|r| r.lock().tables.get(&name.key()).cloned()) {
            return Ok(planned.map(|definition| Stored { definition, table: None }));
        }
        if check_name(&name.table).is_err() {
            return Ok(None);
        }
        Ok(self.lake_of(name)?.open(name, &self.surroundings()).await?.map(Stored::from))
    }

    /// Refuses a format that the table's catalog cannot hold.
    pub fn check_kind(&self, name: &TableRef, kind: Kind) -> Result<()> {
        if self.lake_of(name)?.kinds().contains(&kind) {
            return Ok(());
        }
        let cure = match kind {
            Kind::Delta => {
                "a Delta table, as every dynamic table is, goes in `warehouse` or in a catalog of the type `lake`"
            }
            Kind::Hudi => "create it in a catalog of the type `lake`, `iceberg` or `dlf`",
            Kind::Iceberg => "create it in a catalog of the type `iceberg` or `dlf`",
        };
        Err(Error::new(format!("the catalog `{}` cannot hold {kind} tables", name.parent().catalog())).hint(cure))
    }

    /// Returns `None` if another process has just created it.
    pub async fn create_table(&self, name: &TableRef, definition: &Definition) -> Result<Option<Stored>> {
        check_name(&name.table)?;
        self.check_kind(name, definition.kind)?;
        match definition.kind {
            Kind::Delta => {}
            Kind::Hudi => freshet_hudi::check(definition)?,
            Kind::Iceberg => freshet_iceberg::check(definition)?,
        }
        if self.rehearse_table(name, Some(definition)) {
            return Ok(Some(Stored { definition: definition.clone(), table: None }));
        }
        Ok(self.lake_of(name)?.create(name, definition, &self.surroundings()).await?.map(Stored::from))
    }

    /// Notes a table's new definition, and returns `true`, if this is a rehearsal.
    pub fn rehearse_table(&self, name: &TableRef, definition: Option<&Definition>) -> bool {
        let note = |rehearsal: &Mutex<Rehearsal>| {
            rehearsal.lock().tables.insert(name.key(), (name.clone(), definition.cloned()))
        };
        self.rehearsal.as_ref().map(note).is_some()
    }

    /// A crash leaves the table whole or gone.
    pub async fn drop_table(&self, name: &TableRef) -> Result<()> {
        check_name(&name.table)?;
        if self.rehearse_table(name, None) {
            return Ok(());
        }
        self.lakes.forget_names();
        self.lake_of(name)?.drop_table(name, &self.surroundings()).await
    }
}
