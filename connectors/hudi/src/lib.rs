//! Hudi tables of table version 6. Internal: nothing here is a stable API.
//!
//! Hudi's readers find files by listing, and merge logs by key. We know where each replaced row lies, so each commit
//! also records the files and row numbers that it changes, and our own reads go by those.

mod archive;
mod clean;
mod compact;
mod copy;
mod lease;
mod log_file;
mod plans;
mod properties;
mod publish;
mod rollback;
mod schema;
mod state;
mod style;
mod timeline;
mod writer;

use std::sync::Arc;

use async_trait::async_trait;
use freshet_api::{Error, OptionSpec, Options, Result, options::units, types::widen};
use freshet_storage::{Store, style::Style};
use freshet_table::{DataFile, Definition, Edit, Format, Head, Kind, Limits, Location, Table, Transaction};
use object_store::prefix::PrefixStore;
pub use style::check_partitions;

use self::{properties::Properties, state::State, timeline::Timeline, writer::Writer};

/// Marks a folder as a Hudi table.
pub const PROPERTIES: &str = ".hoodie/hoodie.properties";
/// Hudi's readers take any folder outside of `.hoodie` for a partition.
pub const OWN_FOLDER: &str = ".hoodie/.freshet";

const TABLE_TYPE: OptionSpec = OptionSpec::with_default(
    "table.type",
    "COPY_ON_WRITE",
    "`COPY_ON_WRITE` writes a file again when one of its rows changes. `MERGE_ON_READ` puts the change in a log file.",
);
const DELTA_COMMITS: OptionSpec = OptionSpec::with_default(
    "compaction.delta_commits",
    "50",
    "A file is compacted once it has this many log files, and sooner where that is cheap.",
);
pub const OPTIONS: &[&OptionSpec] = &[&TABLE_TYPE, &DELTA_COMMITS];

#[derive(Clone, Copy)]
pub struct Settings {
    pub merges_on_read: bool,
    most_logs: usize,
}

impl Settings {
    pub fn new(options: &Options) -> Result<Self> {
        if let Some(entry) = options.entry(freshet_table::WRITE_MODE.key) {
            return Err(Error::new(format!("a Hudi table takes no '{}'", entry.key))
                .hint(format!("write '{}'", TABLE_TYPE.key))
                .at(entry.span));
        }
        let types = [("COPY_ON_WRITE", false), ("MERGE_ON_READ", true)];
        let count = |text: &str| text.trim().parse().ok().filter(|count| *count > 0).ok_or("a positive number".into());
        Ok(Self {
            merges_on_read: options.required(&TABLE_TYPE, |text| units::choice(text, &types))?,
            most_logs: options.required(&DELTA_COMMITS, count)?,
        })
    }

    pub fn of(definition: &Definition) -> Result<Self> {
        Self::new(&definition.parsed_options())
    }
}

/// Refuses a table that Hudi cannot hold.
pub fn check(definition: &Definition) -> Result<()> {
    Settings::of(definition).and_then(|_| schema::of_table(&definition.columns)).map(drop)
}

pub async fn open(location: &Location) -> Result<Option<Table>> {
    let Some(timeline) = Timeline::list(&location.store).await? else { return Ok(None) };
    let about = |error: Error| error.context(format_args!("table `{}`", location.name));
    let Some(properties) = Properties::read(&location.store).await.map_err(about)? else { return Ok(None) };
    let (state, timeline) = State::load(&location.store, &properties, timeline).await.map_err(about)?;
    let writer = Arc::new(Writer::new(location, properties.merges_on_read));
    let hudi = Hudi { properties: Arc::new(properties), timeline: Arc::new(timeline), state: Arc::new(state), writer };
    Table::with_format(location, Box::new(hudi)).map(Some)
}

/// Returns `None` if someone else has created it first. `name` is the table's last name.
pub async fn create(location: &Location, name: &str, definition: &Definition) -> Result<Option<Table>> {
    if Properties::create(&location.store, name, definition).await? { open(location).await } else { Ok(None) }
}

#[derive(Clone)]
struct Hudi {
    properties: Arc<Properties>,
    /// As it was last listed.
    timeline: Arc<Timeline>,
    state: Arc<State>,
    /// Clones are one writer.
    writer: Arc<Writer>,
}

impl Hudi {
    fn store(&self) -> &Store {
        &self.writer.location.store
    }

    fn about(&self, error: Error) -> Error {
        error.context(format_args!("table `{}`", self.writer.location.name))
    }
}

#[async_trait]
impl Format for Hudi {
    fn boxed(&self) -> Box<dyn Format> {
        Box::new(self.clone())
    }

    fn head(&self) -> Result<Head> {
        let State { version, last_replacement, .. } = *self.state;
        let (id, definition) = (self.properties.id.clone(), self.state.definition.0.clone());
        Ok(Head { id, version, last_replacement, definition, is_ours: true, field_names: None })
    }

    async fn refresh(&mut self) -> Result<bool> {
        let Some(mut timeline) = Timeline::list(self.store()).await? else { return Ok(false) };
        if timeline.properties != self.timeline.properties {
            match Properties::read(self.store()).await.map_err(|error| self.about(error))? {
                Some(properties) if properties.id == self.properties.id => self.properties = Arc::new(properties),
                _ => return Ok(false),
            }
        }
        if timeline.last_commit() != self.state.instant {
            let mut state = State::clone(&self.state);
            if !state.follow(self.store(), &timeline).await.map_err(|error| self.about(error))? {
                let loaded = State::load(self.store(), &self.properties, timeline).await;
                (state, timeline) = loaded.map_err(|error| self.about(error))?;
            }
            self.state = Arc::new(state);
        }
        self.timeline = Arc::new(timeline);
        Ok(true)
    }

    async fn files(&mut self) -> Result<Vec<DataFile>> {
        Ok(self.state.groups.values().flat_map(state::Group::live_files).collect())
    }

    fn txn(&self, app_id: &str) -> Result<Option<i64>> {
        Ok(self.state.txns.get(app_id).copied())
    }

    fn style(&self) -> Arc<dyn Style> {
        Arc::new(style::HudiStyle::new(&self.writer, &self.state.definition.0))
    }

    fn side_store(&self) -> Store {
        Arc::new(PrefixStore::new(Arc::clone(self.store()), OWN_FOLDER))
    }

    fn check_writable(&self) -> Result<()> {
        match self.properties.obstacle.clone().or_else(|| self.timeline.obstacle()) {
            Some(what) => Err(Error::new(format!("it has {what}, which Freshet cannot keep up"))
                .hint("remove that with the engine that made it, or write to a new table")),
            None => Ok(()),
        }
    }

    async fn claim(&mut self) -> Result<()> {
        self.check_writable().map_err(|error| self.about(error))?;
        self.writer.start_over().await
    }

    /// Readers take a missing column for NULL. Not all of them widen a log's column, or fill in a nested field.
    fn keeps_files(&self, change: &Transaction<'_>) -> Result<bool> {
        if change.columns != change.based_on {
            schema::of_table(change.columns)?;
        }
        let is_nested = |change: &widen::Change| change.path.len() > 1;
        Ok(!change.alters_columns() && !widen::changes(change.based_on, change.columns).iter().any(is_nested))
    }

    async fn takes(&self, _: &Transaction<'_>, edit: &Edit) -> bool {
        self.writer.has_begun(&edit.added).await
    }

    async fn publish(&mut self, table: &Table, change: &Transaction<'_>, edit: &Edit) -> Result<bool> {
        self.publish_edit(table, change, edit).await
    }

    async fn compact(&mut self, table: &Table, is_thorough: bool) -> Result<Option<usize>> {
        Ok(Some(self.merge_logs(table, is_thorough).await? + self.cluster(table, is_thorough).await?))
    }

    async fn clean(&mut self, _: &Table, limits: Limits, removes_orphans: bool) -> Result<usize> {
        self.clean_and_archive(limits, removes_orphans).await
    }
}

const KIND: Kind = Kind::Hudi;
