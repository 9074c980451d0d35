//! A Delta table as a source: its rows at one version, and then what each later version changes.

use std::{sync::Arc, time::Duration};

use arrow::{
    array::{ArrayRef, RecordBatch},
    datatypes::{DataType, Fields},
};
use async_trait::async_trait;
use freshet_api::{
    Error, Result,
    change::{Absence, ChangeKind, Changes, Heading, Notice, SourceColumn, TableChange},
    progress::{Advance, Position, Progress, SplitId},
    shape::Shape,
    source::{Chunk, Decoded, Event, Lag, Outlet, ReadRequest, Source, Start, TableName},
    types::{self, render, widen},
    watch::Stamps,
};
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};

use crate::{Slice, Table};

const VERSION: u32 = 1;
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Each look is a request that is paid for.
const REMOTE_POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Place {
    table_id: String,
    version: u64,
    part: Part,
}

/// How much of a version has been read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Part {
    /// This many of all its rows.
    Rows(u64),
    /// This many of its changes.
    Changes(u64),
    All,
}

impl Place {
    /// The version that reading on starts from.
    fn base(&self) -> u64 {
        self.version - u64::from(matches!(self.part, Part::Changes(_)))
    }

    fn plus(&self, count: u64) -> Self {
        let part = match self.part {
            Part::Rows(done) => Part::Rows(done + count),
            Part::Changes(done) => Part::Changes(done + count),
            Part::All => Part::All,
        };
        Self { part, ..self.clone() }
    }

    fn label(&self) -> String {
        match self.part {
            Part::Rows(done) => format!("version {}, row {done}", self.version),
            Part::Changes(done) => format!("version {}, change {done}", self.version),
            Part::All => format!("version {}", self.version),
        }
    }

    fn advance(&self, name: &TableName) -> Result<Advance> {
        let position = Position::new(name.to_string(), self.label(), VERSION, self)?;
        Ok([(split(name), Some(position.partial(matches!(self.part, Part::Rows(_)))))].into())
    }
}

fn split(name: &TableName) -> SplitId {
    format!("delta:{}/{}", name.database, name.table).to_lowercase()
}

fn is_widening(old: &Fields, new: &Fields) -> bool {
    let widens = |change: &widen::Change| {
        change.from.as_ref().is_none_or(|from| widen::scalars(from, &change.to, false).as_ref() == Some(&change.to))
    };
    old.iter().all(|column| types::find(new, column.name()).is_some()) && widen::changes(old, new).iter().all(widens)
}

pub struct TableSource {
    table: Table,
    name: TableName,
    reader: String,
}

impl TableSource {
    /// What is still to be read gets pinned in the name of `reader`.
    pub fn new(mut table: Table, name: TableName, reader: String) -> Self {
        table.lease = None;
        Self { table, name, reader }
    }

    fn lost(&self, what: String) -> Error {
        Error::new(format!("the table `{}` {what}", self.table.name()))
            .hint("ALTER PIPELINE .. RESNAPSHOT reads it anew, and replaces the rows that came from it")
    }

    fn history_lost(&self, version: u64) -> Error {
        self.lost(format!("no longer has the history from version {version} on, which 'history.retention' bounds"))
    }

    /// Returns the table at the version that reading starts from, and the place to start at.
    async fn resume(&self, request: &ReadRequest) -> Result<(Table, Place, u64)> {
        let gone = || Error::new(format!("the table `{}` does not exist", self.table.name())).hint("create it again");
        let mut latest = Table::open(&self.table.location).await?.ok_or_else(gone)?;
        let _lease = latest.catch_up_leased().await?;
        let place = match request.progress.get(&split(&self.name)) {
            Some(position) => position.state(VERSION)?,
            None => Place { table_id: latest.id().into(), version: latest.version(), part: Part::Rows(0) },
        };
        if place.table_id != latest.id() || place.version > latest.version() {
            return Err(self.lost("was dropped and created again".into()));
        }
        if request.start != Start::Sample {
            latest.pin(&self.reader, place.base()).await?;
        }
        let table = latest.at_version(place.base()).await?.ok_or_else(|| self.history_lost(place.base()))?;
        Ok((table, place, latest.version()))
    }

    /// Sends the rows of `slices` that lie after `place`.
    async fn send(
        &self,
        table: &Table,
        slices: Vec<(Slice, Fields, ChangeKind)>,
        mut place: Place,
        outlet: &Outlet,
    ) -> Result<()> {
        let (Part::Rows(mut done) | Part::Changes(mut done)) = place.part else { return Ok(()) };
        for (slice, columns, kind) in slices {
            let skipped = if done > 0 { done.min(slice.pick.count(table.row_count(&slice.file).await?)) } else { 0 };
            done -= skipped;
            if done > 0 {
                continue;
            }
            let column =
                |column: &arrow::datatypes::FieldRef| SourceColumn::optional(column.name(), column.data_type().clone());
            let heading = Arc::new(Heading {
                key: table.metadata.key(),
                columns: Some(types::relaxed(&columns).iter().map(column).collect()),
                absence: Absence::Dropped,
                ..Heading::default()
            });
            let mut batches = table.rows(&slice, &columns, skipped).await?;
            while let Some(rows) = batches.try_next().await?.filter(|_| !outlet.is_closed()) {
                let start = place.clone();
                place = place.plus(rows.num_rows() as u64);
                let chunk = TableRows {
                    name: self.name.clone(),
                    rows,
                    meaning: Meaning::Rows(kind, Arc::clone(&heading)),
                    start,
                };
                outlet.send(Event::Records(Arc::new(chunk))).await;
            }
            if outlet.is_closed() {
                return Ok(());
            }
        }
        outlet.send(Event::Progress(Place { part: Part::All, ..place }.advance(&self.name)?)).await;
        Ok(())
    }

    async fn follow(
        &self,
        table: &mut Table,
        place: Place,
        end: u64,
        request: &ReadRequest,
        outlet: &Outlet,
    ) -> Result<()> {
        if let Part::Rows(_) = place.part {
            let mut slices = Vec::new();
            // In the order of their paths, which is the same in every run.
            for file in table.files_by_path().await?.clone().values() {
                slices.push((table.live(file).await?, table.columns().clone(), ChangeKind::Insert));
            }
            self.send(table, slices, place.clone(), outlet).await?;
        }
        let mut done = if let Part::Changes(done) = place.part { done } else { 0 };
        while !outlet.is_closed() {
            let looked = std::time::SystemTime::now();
            let step = if request.follow || table.version() < end { table.step().await? } else { None };
            let Some(step) = step else {
                if !table.is_current().await? {
                    let version = table.version();
                    return Err(table.catch_up().await.err().unwrap_or_else(|| self.history_lost(version)));
                }
                outlet.send(Event::Lag(Lag::Records(0))).await;
                if !request.follow {
                    break;
                }
                let interval = if table.location.is_remote { REMOTE_POLL_INTERVAL } else { POLL_INTERVAL };
                outlet.rest(Stamps::settled([table.folder().join("_delta_log")], looked), interval).await;
                continue;
            };
            // A follower commits before its columns widen, which must not fall between removing and adding.
            let old_columns =
                if is_widening(&step.old_columns, table.columns()) { table.columns() } else { &step.old_columns };
            let removed = step.removed.into_iter().map(|slice| (slice, old_columns.clone(), ChangeKind::Delete));
            let added = step.added.into_iter().map(|slice| (slice, table.columns().clone(), ChangeKind::Insert));
            let start =
                Place { version: table.version(), part: Part::Changes(std::mem::take(&mut done)), ..place.clone() };
            if !step.statements.is_empty() && start.part == Part::Changes(0) {
                let (name, rows) = (self.name.clone(), types::batch(&Fields::empty(), Vec::new(), 1)?);
                let chunk =
                    TableRows { name, rows, meaning: Meaning::Statements(step.statements), start: start.clone() };
                outlet.send(Event::Records(Arc::new(chunk))).await;
            }
            self.send(table, removed.chain(added).collect(), start, outlet).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Source for TableSource {
    fn metadata_keys(&self) -> Vec<(&'static str, DataType)> {
        Vec::new()
    }

    fn is_change_stream(&self) -> bool {
        true
    }

    fn describe(&self) -> Option<(Fields, Vec<String>)> {
        Some((types::relaxed(self.table.columns()), self.table.metadata.key()))
    }

    async fn horizon(self: Arc<Self>, _: ReadRequest) -> Result<Progress> {
        let latest = Place { table_id: self.table.id().into(), version: self.table.version(), part: Part::All };
        Ok(latest.advance(&self.name)?.into_iter().filter_map(|(split, position)| Some((split, position?))).collect())
    }

    fn has_reached(&self, _: &str, committed: &Position, wanted: &Position) -> Result<bool> {
        let (own, wanted): (Place, Place) = (committed.state(VERSION)?, wanted.state(VERSION)?);
        Ok(own.table_id == wanted.table_id && (own.version, own.part == Part::All) >= (wanted.version, true))
    }

    async fn tables(&self) -> Result<Vec<TableName>> {
        Ok(vec![self.name.clone()])
    }

    async fn read(self: Arc<Self>, request: ReadRequest, outlet: Outlet) -> Result<()> {
        let (mut table, place, end) = self.resume(&request).await?;
        match self.follow(&mut table, place, end, &request, &outlet).await {
            Err(error) if error.is_missing_file() => Err(self.history_lost(table.version())),
            result => result,
        }
    }

    async fn acknowledge(self: Arc<Self>, _: &str, committed: &Advance) -> Result<()> {
        let Some(Some(position)) = committed.get(&split(&self.name)) else { return Ok(()) };
        let place: Place = position.state(VERSION)?;
        // A pin must not bring back the folder of a table that was dropped.
        let is_there = match self.table.location.is_remote {
            true => self.table.stat(place.version).await?.is_some(),
            false => self.table.location.folder.is_dir(),
        };
        if is_there { self.table.pin(&self.reader, place.base()).await } else { Ok(()) }
    }
}

struct TableRows {
    name: TableName,
    rows: RecordBatch,
    meaning: Meaning,
    start: Place,
}

enum Meaning {
    Rows(ChangeKind, Arc<Heading>),
    /// Of the one record, which gives no row.
    Statements(Vec<TableChange>),
}

impl Chunk for TableRows {
    fn origin(&self) -> &TableName {
        &self.name
    }

    fn record_count(&self) -> u32 {
        self.rows.num_rows() as u32
    }

    fn byte_size(&self) -> usize {
        self.rows.get_array_memory_size()
    }

    fn decode(&self, shape: &Arc<Shape>, records: &[u32]) -> Result<Decoded> {
        let (decoded, changes) = match &self.meaning {
            Meaning::Rows(kind, heading) => {
                let decoded = shape.admit_some(&self.rows, records)?;
                let (kinds, heading_of) = (vec![*kind; decoded.records.len()], vec![0; decoded.records.len()]);
                (decoded, Changes { kinds, heading_of, headings: vec![Arc::clone(heading)], ..Changes::default() })
            }
            Meaning::Statements(changes) => {
                let notices =
                    records.iter().map(|record| Notice { record: *record, table: None, changes: changes.clone() });
                (
                    shape.admit(&self.rows.slice(0, 0), &[])?,
                    Changes { notices: notices.collect(), ..Changes::default() },
                )
            }
        };
        Ok(Decoded { changes: Some(changes), ..decoded })
    }

    fn metadata(&self, key: &str, _: &[u32]) -> Result<ArrayRef> {
        Err(Error::internal(format!("a table has no metadata `{key}`")))
    }

    fn position(&self, record: u32) -> String {
        format!("table {}, {}", self.name, self.start.plus(u64::from(record) + 1).label())
    }

    fn payload(&self, record: u32) -> String {
        render::json_row(&self.rows, record as usize)
    }

    fn advance(&self, taken: u32) -> Result<Advance> {
        self.start.plus(taken.into()).advance(&self.name)
    }

    fn is_inside_transaction(&self) -> bool {
        matches!(self.start.part, Part::Changes(_))
    }
}
