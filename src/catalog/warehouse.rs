//! The built-in catalog's folder: `<database>/<table>` is a Delta table.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use freshet_api::{Error, Result, types::same_name};
use freshet_delta::{Definition, Location, Recent, Table};
use freshet_storage::durable::{self, DurableStore};
use parking_lot::Mutex;

use super::{DEFAULT_DATABASE, SYSTEM_DATABASE, TableRef, store::Store};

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
}

/// A Delta table, or in a rehearsal one that is only planned.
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

fn folders(parent: &Path) -> Result<Vec<String>> {
    let entries = match fs::read_dir(parent) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.and_then(Iterator::collect::<io::Result<Vec<_>>>),
    };
    let entries = entries.map_err(|cause| Error::io(format_args!("list `{}`", parent.display()), &cause))?;
    let names =
        entries.iter().filter(|entry| entry.path().is_dir()).filter_map(|entry| entry.file_name().into_string().ok());
    Ok(names.filter(|name| check_name(name).is_ok()).collect())
}

fn has_log(table: &Path) -> bool {
    let mut entries = fs::read_dir(table.join("_delta_log")).into_iter().flatten().flatten();
    entries.any(|entry| entry.file_name().as_encoded_bytes().first().is_some_and(u8::is_ascii_digit))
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
        folders(&root)?;
        let store = Store::open(&root.join("_freshet"))?;
        Ok(Self { root, store, layer, recent: None, rehearsal: None })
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

    pub fn databases(&self) -> Result<Vec<String>> {
        let mut names = folders(&self.root)?;
        names.push(DEFAULT_DATABASE.into());
        names.retain(|name| !same_name(name, SYSTEM_DATABASE));
        for (name, exists) in self.rehearsal.iter().flat_map(|rehearsal| rehearsal.lock().databases.clone()) {
            names.retain(|other| *other != name);
            names.extend(exists.then_some(name));
        }
        names.sort();
        names.dedup();
        Ok(names)
    }

    pub fn create_database(&self, name: &str) -> Result<()> {
        check_name(name)?;
        match &self.rehearsal {
            Some(rehearsal) => drop(rehearsal.lock().databases.insert(name.into(), true)),
            None => durable::create_folder(&self.root.join(name))
                .map_err(|cause| Error::io(format_args!("create the database `{name}`"), &cause))?,
        }
        Ok(())
    }

    /// Removes the folder of a database whose tables are gone. Files that are not ours stay, and are an error.
    pub fn drop_database(&self, name: &str) -> Result<()> {
        match &self.rehearsal {
            Some(rehearsal) => drop(rehearsal.lock().databases.insert(name.into(), false)),
            None => fs::remove_dir(self.root.join(name)).map_err(|cause| {
                Error::io(format_args!("drop the database `{name}`"), &cause)
                    .hint("move away the files that are not tables")
            })?,
        }
        Ok(())
    }

    /// The Delta tables, the declared ones and the views.
    pub fn tables(&self, database: &str) -> Result<Vec<String>> {
        let folder = self.root.join(database);
        let mut names: Vec<_> = folders(&folder)?.into_iter().filter(|name| has_log(&folder.join(name))).collect();
        for (table, planned) in
            self.rehearsal.iter().flat_map(|rehearsal| rehearsal.lock().tables.clone().into_values())
        {
            if table.database == database {
                names.retain(|other| *other != table.table);
                names.extend(planned.map(|_| table.table));
            }
        }
        let declared = self.store.declared_tables()?.into_iter().map(|(name, _)| name);
        let views = self.store.views()?.into_iter().map(|(name, _)| name);
        names.extend(declared.chain(views).filter(|name| name.database == database).map(|name| name.table));
        names.sort();
        Ok(names)
    }

    /// `table` in the spelling that it has if it exists.
    pub fn table_ref(&self, database: &str, table: &str) -> Result<TableRef> {
        let written = TableRef { database: database.into(), table: table.into() };
        // Listing a database opens each of its tables' logs.
        if !self.is_rehearsal() && self.folder(&written).is_ok_and(|folder| has_log(&folder)) {
            return Ok(written);
        }
        let existing = self.tables(database)?;
        Ok(TableRef { database: database.into(), table: pick(&existing, table).map_or(table, String::as_str).into() })
    }

    pub fn folder(&self, name: &TableRef) -> Result<PathBuf> {
        check_name(&name.table).map(|()| self.root.join(&name.database).join(&name.table))
    }

    /// A table's files, whether or not it exists yet.
    pub fn files(&self, name: &TableRef) -> Result<freshet_storage::Store> {
        let store = DurableStore::new(&self.folder(name)?)
            .map_err(|cause| Error::new(format!("the path of the table `{name}` cannot be used: {cause}")))?;
        Ok(self.layer.iter().fold(Arc::new(store), |store, layer| layer(store)))
    }

    fn location(&self, name: &TableRef) -> Result<Location> {
        Ok(Location {
            store: self.files(name)?,
            folder: self.folder(name)?,
            name: name.to_string(),
            recent: self.recent.clone(),
        })
    }

    pub async fn open_table(&self, name: &TableRef) -> Result<Option<Stored>> {
        if let Some((_, planned)) = self.rehearsal.as_ref().and_then(|r| r.lock().tables.get(&name.key()).cloned()) {
            return Ok(planned.map(|definition| Stored { definition, table: None }));
        }
        if !self.folder(name).is_ok_and(|folder| folder.join("_delta_log").is_dir()) {
            return Ok(None);
        }
        Ok(Table::open(&self.location(name)?).await?.map(Stored::from))
    }

    /// Returns `None` if another process has just created it.
    pub async fn create_table(&self, name: &TableRef, definition: &Definition) -> Result<Option<Stored>> {
        let location = self.location(name)?;
        if self.rehearse_table(name, Some(definition)) {
            return Ok(Some(Stored { definition: definition.clone(), table: None }));
        }
        Ok(Table::create(&location, definition).await?.map(Stored::from))
    }

    /// Notes a table's new definition, and returns `true`, if this is a rehearsal.
    pub fn rehearse_table(&self, name: &TableRef, definition: Option<&Definition>) -> bool {
        let note = |rehearsal: &Mutex<Rehearsal>| {
            rehearsal.lock().tables.insert(name.key(), (name.clone(), definition.cloned()))
        };
        self.rehearsal.as_ref().map(note).is_some()
    }

    /// The folder is first renamed, so that a crash leaves the table whole or gone.
    pub fn drop_table(&self, name: &TableRef) -> Result<()> {
        if self.rehearse_table(name, None) {
            return Ok(());
        }
        let (folder, database) = (self.folder(name)?, self.root.join(&name.database));
        if !folder.exists() {
            return Ok(());
        }
        let doomed =
            database.join(format!(".dropped-{}-{}", std::process::id(), chrono::Utc::now().timestamp_micros()));
        fs::rename(&folder, &doomed)
            .and_then(|()| durable::sync_folder(&database))
            .and_then(|()| fs::remove_dir_all(&doomed))
            .map_err(|cause| Error::io(format_args!("drop the table `{name}`"), &cause))
    }
}
