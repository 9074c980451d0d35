//! What a table format other than Delta implements: its log.

use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use async_trait::async_trait;
use freshet_api::Result;
use freshet_storage::{Store, stored_file::FieldNames, style::Style};

use crate::{DataFile, Definition, Edit, Table, Transaction, Vacuum};

/// A file that no commit names may be on its way into one, until it is this old.
pub const ORPHAN_AGE: Duration = Duration::from_secs(7 * 86_400);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    Delta,
    Hudi,
    Iceberg,
}

impl fmt::Display for Kind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, out)
    }
}

/// A table's latest state, without its files.
pub struct Head {
    pub id: String,
    /// Rises with each commit that changes the files. A table that was never written to is at 0.
    pub version: u64,
    /// No later version has replaced or moved any row.
    pub last_replacement: u64,
    pub definition: Definition,
    /// Whether Freshet created it, and so may remove its history unasked.
    pub is_ours: bool,
    /// For a format whose files are read by field id.
    pub field_names: Option<FieldNames>,
}

/// What has to stay of a table's history.
#[derive(Clone, Copy)]
pub struct Limits {
    latest: u64,
    leased: Option<u64>,
    grace: Duration,
    versions_in_grace: u64,
}

impl Limits {
    /// Whether the states before `version`, which is `age` old, may go.
    pub fn frees(&self, version: u64, age: Duration) -> bool {
        self.leased.is_none_or(|leased| version <= leased)
            && (age >= self.grace || self.latest.saturating_sub(version) >= self.versions_in_grace)
    }
}

/// A clone is cheap, and goes on from the same state on its own.
#[async_trait]
pub trait Format: Send + Sync {
    fn boxed(&self) -> Box<dyn Format>;

    fn head(&self) -> Result<Head>;

    /// Takes in the commits of others. Returns `false` if the table is gone, or another has its name.
    async fn refresh(&mut self) -> Result<bool>;

    async fn files(&mut self) -> Result<Vec<DataFile>>;

    /// The number that an application last committed.
    fn txn(&self, app_id: &str) -> Result<Option<i64>>;

    fn style(&self) -> Arc<dyn Style>;

    /// Where our own files go, so that the format's readers pass them over.
    fn side_store(&self) -> Store;

    fn check_writable(&self) -> Result<()>;

    /// Where there is only one writer: becomes it, and undoes what was begun and not committed.
    async fn claim(&mut self) -> Result<()> {
        Ok(())
    }

    /// Whether the stored files stay sound under the change's columns. An error refuses the change.
    fn keeps_files(&self, change: &Transaction<'_>) -> Result<bool>;

    /// Whether files that were staged for the change can still be committed.
    async fn takes(&self, change: &Transaction<'_>, edit: &Edit) -> bool;

    /// Commits on top of `table`'s state. Returns `false` if someone else was first.
    async fn publish(&mut self, table: &Table, change: &Transaction<'_>, edit: &Edit) -> Result<bool>;

    /// One round of the format's own compaction, with the number of files that it took. `None` leaves it to the table.
    async fn compact(&mut self, _table: &Table, _is_thorough: bool) -> Result<Option<usize>> {
        Ok(None)
    }

    /// Removes old states and their files, and returns the number of data files among those.
    async fn clean(&mut self, table: &Table, limits: Limits, removes_orphans: bool) -> Result<usize>;
}

impl Clone for Box<dyn Format> {
    fn clone(&self) -> Self {
        self.boxed()
    }
}

/// Every reader goes through all of the recent history, so far less is kept than for Delta.
const VERSIONS_IN_GRACE: u64 = 50;

impl Table {
    pub fn with_format(location: &crate::Location, format: Box<dyn Format>) -> Result<Self> {
        let head = format.head()?;
        let mut table = Self::at(location, 0, head.definition.to_metadata()?, Default::default())?;
        table.adopt(format).map(|()| table)
    }

    /// Takes on the state that a format has got to.
    pub(crate) fn adopt(&mut self, format: Box<dyn Format>) -> Result<()> {
        let Head { id, version, last_replacement, definition, is_ours, field_names } = format.head()?;
        if self.format.is_none() || definition != self.definition() {
            self.metadata = definition.to_metadata().map_err(|error| self.about(error))?;
            self.metadata.set_ours(is_ours);
        }
        self.files.take_if(|_| version != self.version || field_names != self.field_names);
        (self.metadata.id, self.columns, self.kind) = (id, definition.columns, definition.kind);
        (self.version, self.last_change, self.last_replacement) = (version, version, last_replacement);
        (self.field_names, self.format) = (field_names, Some(format));
        Ok(())
    }

    pub(crate) async fn catch_up_with(&mut self, mut format: Box<dyn Format>) -> Result<()> {
        if format.refresh().await? { self.adopt(format) } else { Err(self.dropped()) }
    }

    /// See [`Format::claim`]. Writing does this too, but only when there is something to write.
    pub async fn claim(&mut self) -> Result<()> {
        let Some(mut format) = self.format.clone() else { return Ok(()) };
        format.claim().await?;
        self.catch_up_with(format).await
    }

    pub(crate) async fn files_of_format(&mut self) -> Result<Option<BTreeMap<String, DataFile>>> {
        let Some(format) = &mut self.format else { return Ok(None) };
        Ok(Some(format.files().await?.into_iter().map(|file| (file.path.clone(), file)).collect()))
    }

    pub(crate) async fn clean_with(&mut self, mut format: Box<dyn Format>, how: &Vacuum) -> Result<usize> {
        let policy = self.policy()?;
        let limits = Limits {
            latest: self.version,
            leased: self.oldest_leased(),
            grace: if how.at_once { Duration::ZERO } else { policy.grace },
            versions_in_grace: policy.versions_in_grace.unwrap_or(VERSIONS_IN_GRACE),
        };
        let count = format.clean(self, limits, how.removes_orphans).await?;
        self.adopt(format)?;
        if how.removes_orphans {
            self.remove_superseded_manifests().await?;
        }
        Ok(count)
    }
}
