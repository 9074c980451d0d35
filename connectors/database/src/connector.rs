//! A database as a catalog and as a source.

use std::{marker::PhantomData, sync::Arc};

use arrow::datatypes::{DataType, Fields};
use async_trait::async_trait;
use freshet_api::{
    Error, OptionSpec, Options, Result, options,
    progress::{Advance, Position, Progress},
    source::{
        Catalog, Connector, Event, Identity, Outlet, Problem, ReadRequest, Source, Start, TableFilter, TableName,
    },
    types::{self, widen},
};
use parking_lot::Mutex;

use crate::{
    Dialect, LogPosition, RESNAPSHOT, TableInfo,
    chunk::{self, RowsChunk},
    claims::{self, Claims},
    follower::{Beginning, Follower},
    hub::Hub,
    scan::{self, Task},
    server::Server,
    settings::{self, TABLE_NAME},
    state::{self, Cursor, Phase, Splits, TableState},
};

pub struct Database<D>(PhantomData<fn() -> D>);

impl<D> Database<D> {
    pub const CONNECTOR: Self = Self(PhantomData);
}

fn whole_names(spec: &OptionSpec, pattern: &str) -> Result<regex::Regex> {
    let anchored = regex::Regex::new(pattern).and_then(|_| regex::Regex::new(&format!("^(?i:{pattern})$")));
    anchored.map_err(|_| {
        Error::new(format!("`{pattern}` is not a regular expression")).hint(format!("check '{}'", spec.key))
    })
}

#[async_trait]
impl<D: Dialect> Connector for Database<D> {
    fn name(&self) -> &'static str {
        D::NAMES[0]
    }

    fn table_connector_name(&self) -> &'static str {
        D::NAMES[1]
    }

    fn catalog_options(&self) -> Vec<&'static OptionSpec> {
        settings::common_options().into_iter().chain(D::options()).collect()
    }

    fn table_options(&self) -> Vec<&'static OptionSpec> {
        self.catalog_options().into_iter().chain([&TABLE_NAME]).collect()
    }

    fn open_catalog(&self, options: &Options) -> Result<Arc<dyn Catalog>> {
        Ok(Arc::new(Tables::<D>::new(options, Arc::new(|_| true))?))
    }

    fn open_table(&self, options: &Options) -> Result<Arc<dyn Source>> {
        let table =
            whole_names(&TABLE_NAME, &options.text(&TABLE_NAME)?.ok_or_else(|| options::missing(&TABLE_NAME))?)?;
        let database = whole_names(&settings::DATABASE_NAME, &D::database_pattern(options)?)?;
        let filter = move |name: &TableName| database.is_match(&name.database) && table.is_match(&name.table);
        Ok(Arc::new(Tables::<D>::new(options, Arc::new(filter))?))
    }

    async fn release(&self, pipeline: &Identity) -> Result<()> {
        let (own, others): (Vec<_>, Vec<_>) =
            claims::all::<D>(&pipeline.folder)?.into_iter().partition(|(_, claim)| claim.is_of(pipeline));
        for (path, claim) in own {
            if claim.file != path && claim.file.exists() {
                tracing::warn!(
                    "the slot `{}` stays, since the warehouse that this one is a copy of has it too",
                    claim.slot
                );
            } else if !others.iter().any(|(_, other)| (&other.address, &other.slot) == (&claim.address, &claim.slot)) {
                let dropped = async { Server::<D>::open(&claim.options)?.dialect.drop_slot(&claim.slot).await };
                if let Err(error) = dropped.await {
                    let (slot, why) = (&claim.slot, error.message());
                    tracing::warn!(
                        "the slot `{slot}` stays, and keeps the server's log until it is dropped there: {why}"
                    );
                }
            }
            std::fs::remove_file(&path)
                .map_err(|cause| Error::io(format_args!("remove `{}`", path.display()), &cause))?;
        }
        Ok(())
    }
}

/// What a source's tables were like when its statement was planned.
#[derive(Clone)]
struct Description {
    columns: Fields,
    key: Vec<String>,
    conflict: Option<Error>,
    problems: Vec<Problem>,
}

/// A pipeline's claim on a slot.
struct Holder<D: Dialect> {
    pipeline: Identity,
    hub: Arc<Hub<D>>,
    claims: Claims,
    splits: Splits,
}

/// Some of a server's tables.
struct Tables<D: Dialect> {
    server: Arc<Server<D>>,
    options: Options,
    filter: TableFilter,
    /// Whether it gives just the rows of a snapshot.
    is_plain: bool,
    description: Mutex<Option<Description>>,
    holder: Mutex<Option<Arc<Holder<D>>>>,
}

impl<D: Dialect> Tables<D> {
    fn new(options: &Options, filter: TableFilter) -> Result<Self> {
        let (server, options, (description, holder)) = (Server::open(options)?, options.clone(), Default::default());
        Ok(Self { server, options, filter, is_plain: false, description, holder })
    }

    fn narrowed(&self, filter: TableFilter) -> Self {
        let (server, options, (description, holder)) =
            (Arc::clone(&self.server), self.options.clone(), Default::default());
        Self { server, options, filter, is_plain: false, description, holder }
    }

    async fn names(&self) -> Result<Vec<TableName>> {
        let tables = self.server.tables().await?;
        Ok(tables.iter().map(|table| &table.name).filter(|name| (self.filter)(name)).cloned().collect())
    }

    async fn read_snapshot(&self, outlet: &Outlet) -> Result<()> {
        let settings = &self.server.settings;
        let snapshot = self.server.dialect.open_snapshot(&self.names().await?, settings.parallelism, false).await?;
        let tasks = snapshot.tables.into_iter().map(|(name, info)| Task { name, info: Arc::new(info), after: None });
        let mut scan = scan::start::<D>(snapshot.readers, tasks.collect(), settings.chunk_rows);
        while let Some(mut range) = scan.ranges.recv().await {
            while let Some(rows) = range.rows.recv().await {
                let all = 0..rows.len();
                let mut chunk = RowsChunk::new(&range.name, range.info.key(), Arc::new(rows), all);
                chunk.is_plain = self.is_plain;
                outlet.send(Event::Records(Arc::new(chunk))).await;
            }
            let name = range.name.clone();
            if !range.was_read().await? {
                return Err(Error::transient(format!("`{name}` was altered while it was being read")).hint("try again"));
            }
        }
        Ok(())
    }

    /// Claims a slot, and finds where in it the pipeline is.
    async fn begin(&self, pipeline: &Identity, request: &ReadRequest) -> Result<Beginning<D>> {
        let dialect = &self.server.dialect;
        let splits = Splits::new::<D>(&dialect.address(), &request.progress, request.is_sole);
        let (claims, stored) = (
            Claims { folder: pipeline.folder.clone(), address: splits.server() },
            splits.cursor::<D>(&request.progress)?,
        );
        let slot = match (dialect.slot(), stored.as_ref().map(|cursor| &cursor.slot).filter(|_| D::HAS_SLOTS)) {
            (Some(named), Some(used)) if named != used => {
                return Err(Error::new(format!("the pipeline has read through the slot `{used}`, and not `{named}`"))
                    .hint(format!("name that slot again, or {RESNAPSHOT}")));
            }
            (Some(named), _) => named.to_owned(),
            (None, Some(used)) => used.clone(),
            (None, None) => claims.slot_of(pipeline)?.unwrap_or_else(|| {
                format!(
                    "freshet_{}",
                    crate::digest(&format!("{} {} {}", pipeline.folder.display(), pipeline.group, dialect.address()))
                )
            }),
        };
        claims.put::<D>(pipeline, &slot, &self.options, stored.as_ref().map(|cursor| &cursor.position))?;
        let hub = self.server.hub(&slot, &claims)?;
        let holder = Holder {
            pipeline: pipeline.clone(),
            hub: Arc::clone(&hub),
            claims: claims.clone(),
            splits: splits.clone(),
        };
        *self.holder.lock() = Some(Arc::new(holder));
        if let Some(Cursor { position, beyond, .. }) = stored {
            dialect.check_position(&slot, &position).await?;
            return Ok(Beginning { hub, splits, position, beyond: Some(beyond) });
        }
        hub.create_slot().await?;
        let position = dialect.head().await?;
        claims.put::<D>(pipeline, &slot, &self.options, Some(&position))?;
        Ok(Beginning { hub, splits, position, beyond: None })
    }
}

#[async_trait]
impl<D: Dialect> Catalog for Tables<D> {
    async fn databases(&self) -> Result<Vec<String>> {
        Ok(self.server.databases().await?.to_vec())
    }

    async fn tables(&self) -> Result<Vec<TableName>> {
        self.names().await
    }

    fn stands_for(&self, database: &str) -> Option<String> {
        self.server.dialect.stands_for(database)
    }

    fn source(self: Arc<Self>, filter: TableFilter) -> Arc<dyn Source> {
        Arc::new(self.narrowed(filter))
    }
}

#[async_trait]
impl<D: Dialect> Source for Tables<D> {
    fn metadata_keys(&self) -> Vec<(&'static str, DataType)> {
        chunk::metadata_keys()
    }

    fn is_change_stream(&self) -> bool {
        !self.is_plain
    }

    async fn discover(&self) -> Result<()> {
        let tables = self.server.dialect.describe(&self.names().await?).await?;
        let Some((first, key)) = tables.first().map(|(name, info)| (name, info.key().to_vec())) else { return Ok(()) };
        let mut found = Description { columns: Fields::empty(), key, conflict: None, problems: Vec::new() };
        for (name, info) in &tables {
            let layout = info.layout().map_err(|error| error.context(format_args!("cannot read `{name}`")))?;
            found.columns =
                widen::union(&found.columns, &layout.columns).map_err(|why| Error::new(why).context(name))?;
            found.problems.extend(info.problems(name));
            if !types::same_names(info.key(), &found.key) {
                let (own, other) = (types::show_key(info.key()), types::show_key(&found.key));
                found.conflict = Some(Error::new(format!("`{name}` has {own}, and `{first}` has {other}")).hint(
                    "all of a source must have one key: narrow it, or create the table with a PRIMARY KEY that holds throughout",
                ));
            }
        }
        *self.description.lock() = Some(found);
        Ok(())
    }

    fn describe(&self) -> Option<(Fields, Vec<String>)> {
        self.description.lock().as_ref().map(|found| (found.columns.clone(), found.key.clone()))
    }

    fn key_conflict(&self) -> Option<Error> {
        self.description.lock().as_ref()?.conflict.clone()
    }

    async fn problems(&self) -> Result<Vec<Problem>> {
        let of_tables = self.description.lock().as_ref().map(|found| found.problems.clone());
        Ok(self.server.problems().await?.iter().cloned().chain(of_tables.unwrap_or_default()).collect())
    }

    fn current_rows(&self) -> Option<Arc<dyn Source>> {
        let description = Mutex::new(self.description.lock().clone());
        Some(Arc::new(Self { is_plain: true, description, ..self.narrowed(Arc::clone(&self.filter)) }))
    }

    async fn tables(&self) -> Result<Vec<TableName>> {
        self.names().await
    }

    async fn read(self: Arc<Self>, request: ReadRequest, outlet: Outlet) -> Result<()> {
        let reading = async {
            match request.pipeline.clone().filter(|_| !self.is_plain && request.start != Start::Sample) {
                Some(pipeline) => {
                    let (beginning, filter) = (self.begin(&pipeline, &request).await?, Arc::clone(&self.filter));
                    Follower::run(Arc::clone(&self.server), filter, beginning, request, outlet.clone()).await
                }
                None => self.read_snapshot(&outlet).await,
            }
        };
        tokio::select! {
            outcome = reading => outcome,
            () = outlet.closed() => Ok(()),
        }
    }

    async fn acknowledge(self: Arc<Self>, _: &str, committed: &Advance) -> Result<()> {
        let Some(holder) = self.holder.lock().clone().filter(|_| D::HAS_SLOTS) else { return Ok(()) };
        let Holder { pipeline, hub, claims, splits } = &*holder;
        // A pipeline that another process has dropped must not claim its slot again.
        if let (Some(Some(position)), Some(_)) = (committed.get(&splits.log()), claims.slot_of(pipeline)?) {
            claims.put::<D>(pipeline, &hub.slot, &self.options, Some(&state::read_cursor::<D>(position)?.position))?;
        }
        hub.advance_idle_slot().await
    }

    async fn horizon(self: Arc<Self>, request: ReadRequest) -> Result<Progress> {
        let dialect = &self.server.dialect;
        let splits = Splits::new::<D>(&dialect.address(), &request.progress, request.is_sole);
        let tables = dialect.describe(&self.names().await?).await?;
        let mut horizon =
            splits.of_cursor(&Cursor { slot: String::new(), position: dialect.head().await?, beyond: Vec::new() })?;
        for (name, info) in tables {
            horizon.extend(splits.of_table(&TableState::new(name, Phase::Followed, Arc::new(info)))?);
        }
        Ok(horizon.into_iter().filter_map(|(split, position)| Some((split, position?))).collect())
    }

    fn has_reached(&self, split: &str, committed: &Position, wanted: &Position) -> Result<bool> {
        if Splits::is_log(split) {
            return Ok(state::read_cursor::<D>(committed)?.position.covers(&state::read_cursor::<D>(wanted)?.position));
        }
        let (own, wanted) = (state::read_table::<D>(committed)?, state::read_table::<D>(wanted)?);
        Ok(own.phase == Phase::Followed && own.info.stamp() == wanted.info.stamp())
    }
}
