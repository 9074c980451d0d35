//! The catalogs that hold tables: a folder, a prefix of a bucket, or an Iceberg REST catalog.

mod bucket;
mod disk;
mod rest;
mod site;

use std::{
    collections::{HashMap, HashSet},
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use freshet_api::{Error, OptionSpec, Options, Result, options::Entry};
use freshet_iceberg::Signing;
use freshet_storage::{place::Place, s3};
use freshet_table::{Definition, Kind, Table};
use parking_lot::Mutex;

pub use self::{disk::Disk, site::Surroundings};
use super::{TableRef, connectors::TYPE, warehouse::resolve};

pub const TYPES: [&str; 3] = ["lake", "iceberg", "dlf"];
pub const ROOT: OptionSpec = OptionSpec::new(
    "warehouse",
    "A folder, or `s3://bucket/prefix`. Each table lies at `<database>/<table>` below it.",
);

/// The methods that are not `async` block on the network if they have to.
#[async_trait]
pub trait Lake: Send + Sync {
    /// The formats that it holds. The first is the default.
    fn kinds(&self) -> &'static [Kind];

    fn is_remote(&self) -> bool {
        true
    }

    fn databases(&self) -> Result<Vec<String>>;

    fn create_database(&self, name: &str) -> Result<()>;

    fn drop_database(&self, name: &str) -> Result<()>;

    fn tables(&self, database: &str) -> Result<Vec<String>>;

    /// Whether it is known to have a table of exactly this name, where that is cheaper than a listing.
    fn has_table(&self, name: &TableRef) -> Result<bool>;

    /// A Delta table's folder on this machine. For one that lies elsewhere, that is under `scratch`.
    fn folder(&self, name: &TableRef, scratch: &Path) -> Result<PathBuf>;

    async fn open(&self, name: &TableRef, around: &Surroundings) -> Result<Option<Table>>;

    /// Returns `None` if someone else has just created it.
    async fn create(&self, name: &TableRef, definition: &Definition, around: &Surroundings) -> Result<Option<Table>>;

    /// It need not exist.
    async fn drop_table(&self, name: &TableRef, around: &Surroundings) -> Result<()>;
}

fn type_of(options: &Options) -> Option<&'static str> {
    let named = options.text(&TYPE).ok()??;
    TYPES.into_iter().find(|own| own.eq_ignore_ascii_case(named.trim()))
}

pub fn is_lake(options: &Options) -> bool {
    type_of(options).is_some()
}

fn signing(options: &Options) -> Option<Signing> {
    [("iceberg", Signing::None), ("dlf", Signing::SigV4)]
        .into_iter()
        .find(|(name, _)| type_of(options) == Some(name))
        .map(|(_, own)| own)
}

/// For a `lake` on a disk: its `warehouse` as a plain path, which may be relative.
pub fn local_root(options: &Options) -> Option<Entry> {
    let entry = options.entry(ROOT.key).filter(|_| type_of(options) == Some("lake"))?;
    let value = Place::parse(&entry.resolved().ok()?).ok()?.folder()?.to_str()?.into();
    Some(Entry { value, ..entry.clone() })
}

fn open(options: &Options) -> Result<Arc<dyn Lake>> {
    let options = s3::unaliased(options);
    if let Some(signing) = signing(&options) {
        return Ok(Arc::new(rest::Rest::new(freshet_iceberg::Catalog::new(&options, signing)?)));
    }
    match (options.required(&ROOT, Place::parse)?, options.entry(ROOT.key)) {
        (Place::Folder(path), entry) => {
            let path = entry.map_or(path.clone(), |entry| entry.base_dir.join(&path));
            let root = std::path::absolute(&path).and_then(|path| resolve(&path));
            Ok(Arc::new(Disk::new(root.map_err(|cause| Error::io(format_args!("open `{}`", path.display()), &cause))?)))
        }
        (place, _) => {
            let settings = s3::Settings::new(&options)?;
            Place::check_endpoint(&options.text(&ROOT)?.unwrap_or_default(), &settings)?;
            Ok(Arc::new(bucket::Bucket::new(place, settings)))
        }
    }
}

/// Checks all that can be checked without reaching it. References are resolved on use.
pub fn check(options: &Options) -> Result<()> {
    let own = signing(options).map_or(&[&ROOT][..], Signing::options);
    s3::unaliased(options).check_known(&[&[&TYPE], own, s3::OPTIONS])?;
    if options.iter().all(|entry| entry.resolved().is_ok()) { open(options).map(drop) } else { Ok(()) }
}

/// A lake, after what its options stood for.
type Configured = (String, Arc<dyn Lake>);

/// The lakes in use, which keep their connections and tokens.
#[derive(Default)]
pub struct Opened {
    lakes: Mutex<HashMap<String, Configured>>,
    /// The databases and tables that have been found in that spelling.
    seen: Mutex<HashSet<String>>,
}

impl Opened {
    pub fn get(&self, name: &str, options: &Options) -> Result<Arc<dyn Lake>> {
        let meaning =
            |entry: &Entry| Ok(format!("{:?}", (&entry.key, entry.resolved()?, &entry.base_dir, entry.is_from_client)));
        let meaning: String = options.iter().map(meaning).collect::<Result<_>>()?;
        if let Some((_, lake)) = self.lakes.lock().get(name).filter(|(known, _)| *known == meaning) {
            return Ok(Arc::clone(lake));
        }
        let lake = open(options).map_err(|error| error.context(format_args!("catalog `{name}`")))?;
        self.forget_names();
        self.lakes.lock().insert(name.into(), (meaning, Arc::clone(&lake)));
        Ok(lake)
    }

    pub fn has_seen(&self, name: &str) -> bool {
        self.seen.lock().contains(name)
    }

    pub fn note(&self, name: String) {
        self.seen.lock().insert(name);
    }

    pub fn forget_names(&self) {
        self.seen.lock().clear();
    }
}
