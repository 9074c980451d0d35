//! Where a stateful pipeline keeps its inputs and its state: a folder of the warehouse that no name can stand for.

use std::{fs, io, path::PathBuf, sync::Arc};

use freshet_api::{Error, Result, sink::Sink, source::Identity};
use freshet_storage::{Store, durable, lookup::may_exist};
use freshet_table::Table;

use super::Stamped;
use crate::{
    catalog::{DatabaseRef, TableRef, WAREHOUSE, connectors, warehouse::Warehouse},
    pipeline::{
        input::Origin,
        note::{Definition, Note, digest},
    },
};

const FOLDER: &str = ".internal";
const INPUT: &str = "input-";

fn short_digest(text: &str) -> String {
    digest(text)[..16].into()
}

/// An internal table, with the definition of the pipeline that last filled it.
pub struct Landed {
    pub name: TableRef,
    pub table: Table,
    pub definition: Definition,
}

impl Landed {
    fn take(all: &mut Vec<Self>, is_wanted: impl Fn(&Self) -> bool) -> Option<Self> {
        all.iter().position(is_wanted).map(|index| all.swap_remove(index))
    }
}

/// The same for a source under any name of its catalog.
pub fn whereabouts(origin: &Origin) -> String {
    let within = origin.holder().and_then(|holder| origin.name.strip_prefix(&holder)).unwrap_or(&origin.name);
    let mut options: Vec<_> = origin.options.iter().map(|entry| (&entry.key, entry.shown())).collect();
    options.sort();
    digest(&format!("{} {options:?}", within.to_lowercase()))
}

#[derive(Clone)]
pub struct Internal {
    warehouse: Arc<Warehouse>,
    /// The same for all runs of one pipeline.
    stem: String,
    name: String,
}

impl Internal {
    /// `owner` is the id of the pipeline's table, or the name of a sink that is none.
    pub fn new(warehouse: &Arc<Warehouse>, owner: &str, progress_key: &str) -> Self {
        let stem = short_digest(&format!("{owner}/{progress_key}"));
        Self { warehouse: Arc::clone(warehouse), name: stem.clone(), stem }
    }

    /// A folder that no other run shares.
    pub fn for_one_run(self) -> Self {
        Self { name: format!("{}-{}", self.stem, uuid::Uuid::new_v4().simple()), ..self }
    }

    fn database(&self) -> DatabaseRef {
        DatabaseRef::new(WAREHOUSE, &format!("{FOLDER}/{}", self.name))
    }

    fn folder(&self) -> PathBuf {
        self.warehouse.root().join(FOLDER).join(&self.name)
    }

    pub fn exists(&self) -> bool {
        may_exist(&self.folder())
    }

    pub fn create(&self) -> Result<()> {
        durable::create_folder(&self.folder()).map_err(|cause| self.failed("create", &cause))
    }

    fn failed(&self, verb: &str, cause: &io::Error) -> Error {
        Error::io(format_args!("{verb} `{}`", self.folder().display()), cause)
    }

    /// The table that the source with this name is landed in.
    pub fn input(&self, source: &str) -> TableRef {
        self.database().table(format!("{INPUT}{}", short_digest(&source.to_lowercase())))
    }

    /// Those that exist.
    pub async fn inputs(&self) -> Result<Vec<(TableRef, Table)>> {
        let mut inputs = Vec::new();
        for name in self.warehouse.tables(&self.database())?.into_iter().filter(|name| name.starts_with(INPUT)) {
            let name = self.database().table(name);
            inputs.extend(self.warehouse.open_table(&name).await?.and_then(|stored| Some((name, stored.table?))));
        }
        Ok(inputs)
    }

    /// For each named source, the name to give to [`Internal::input`], and the table that it has filled so far.
    /// An edit can move a source to another name, and a name to another source or to other options of the same.
    pub async fn share_out(&self, sources: &[(&str, &Origin)]) -> Result<Vec<(String, Option<Landed>)>> {
        let (mut left, mut found) = (self.landed().await?, sources.iter().map(|_| None).collect::<Vec<_>>());
        for needs_name in [true, false] {
            for ((name, origin), found) in sources.iter().zip(&mut found).filter(|(_, found)| found.is_none()) {
                let (own, logic) = (self.input(name), whereabouts(origin));
                *found = Landed::take(&mut left, |it| it.definition.logic == logic && (!needs_name || it.name == own));
            }
        }
        let taken: Vec<_> = found.iter().flatten().map(|landed| landed.name.clone()).collect();
        let share = |((name, _), found): (&(&str, &Origin), Option<Landed>)| {
            let mut name = name.to_string();
            while taken.contains(&self.input(&name)) {
                name.push('\'');
            }
            let found = found.or_else(|| Landed::take(&mut left, |it| it.name == self.input(&name)));
            (name, found)
        };
        Ok(sources.iter().zip(found).map(share).collect())
    }

    async fn landed(&self) -> Result<Vec<Landed>> {
        let mut landed = Vec::new();
        for (name, table) in self.inputs().await? {
            let definition =
                Note::read(Stamped::new(table.clone()).restore().await?.note)?.unwrap_or_default().definition;
            landed.push(Landed { name, table, definition });
        }
        Ok(landed)
    }

    /// It holds nothing else.
    pub fn state(&self) -> Result<Store> {
        self.warehouse.files(&self.database().table("state"))
    }

    /// Each input claims a database's log by itself.
    pub fn identity_of(pipeline: &Identity, input: &TableRef) -> Identity {
        Identity { name: format!("{} ({})", pipeline.name, input.table), ..pipeline.clone() }
    }

    /// Removes the tables that are not `kept`, with what servers hold for them and for the pipeline's stateless past.
    pub async fn release(&self, pipeline: &Identity, kept: &[TableRef]) -> Result<()> {
        connectors::release(pipeline).await?;
        for (name, _) in self.inputs().await?.into_iter().filter(|(name, _)| !kept.contains(name)) {
            connectors::release(&Self::identity_of(pipeline, &name)).await?;
            self.warehouse.drop_table(&name).await?;
        }
        Ok(())
    }

    /// Removes the folders of all runs.
    pub fn remove(&self) -> Result<()> {
        let all = self.warehouse.root().join(FOLDER);
        for folder in fs::read_dir(&all).into_iter().flatten().flatten() {
            if folder.file_name().to_string_lossy().starts_with(&self.stem) {
                // A crash must not leave half a table under its name.
                let doomed = all.join(format!("{}-{}", self.stem, uuid::Uuid::new_v4().simple()));
                match fs::rename(folder.path(), &doomed).and_then(|()| fs::remove_dir_all(&doomed)) {
                    Err(cause) if cause.kind() != io::ErrorKind::NotFound => return Err(self.failed("remove", &cause)),
                    _ => {}
                }
            }
        }
        let _ = fs::remove_dir(all);
        Ok(())
    }

    pub fn remove_this_run(&self) -> Result<()> {
        Self { stem: self.name.clone(), ..self.clone() }.remove()
    }
}
