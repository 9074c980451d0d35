//! The read loop: list, match positions, read what is new, and look again.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use arrow::datatypes::DataType;
use async_trait::async_trait;
use freshet_api::{
    Error, Result,
    progress::Position,
    progress::SplitId,
    source::{Event, Lag, Outlet, ReadRequest, Rejected, Revived, Source, Start, TableFilter, TableName},
    watch::Stamps,
};
use freshet_formats::FormatKind;
use tokio::task::spawn_blocking;

use crate::{
    Settings,
    chunk::{self, Content, FileChunk},
    listing::{Identity, Location, SPLIT_PREFIX, SourceFile, Stamp},
    parquet_file,
    position::{FINGERPRINTED, FileState, Place},
    reconcile::{Reconciled, States, reconcile},
    revive,
    text::Text,
    text_file::{self, TextReader},
};

#[derive(Clone)]
pub enum Scope {
    /// The path is one table.
    Root,
    /// The path is a catalog.
    Tables(TableFilter),
}

#[derive(Clone)]
pub struct FileSource {
    pub settings: Arc<Settings>,
    pub scope: Scope,
}

/// What one pass leaves for the next.
struct Reading {
    request: ReadRequest,
    outlet: Outlet,
    states: States,
    last_listing: Option<Vec<(SplitId, Stamp, Identity)>>,
    visited: HashMap<SplitId, Stamp>,
}

#[async_trait]
impl Source for FileSource {
    fn metadata_keys(&self) -> Vec<(&'static str, DataType)> {
        chunk::metadata_keys()
            .into_iter()
            .chain(self.settings.kind.into_iter().flat_map(FormatKind::metadata_keys))
            .collect()
    }

    fn is_change_stream(&self) -> bool {
        self.settings.kind.is_some_and(FormatKind::is_envelope)
    }

    fn revive(&self, request: &ReadRequest, record: &Rejected) -> Result<Revived> {
        revive::record(&self.settings, request, record)
    }

    fn has_reached(&self, _: &str, committed: &Position, wanted: &Position) -> Result<bool> {
        Ok(FileState::read(committed)?.place.extent() >= FileState::read(wanted)?.place.extent())
    }

    async fn tables(&self) -> Result<Vec<TableName>> {
        let source = self.clone();
        let locations = spawn_blocking(move || source.locations()).await??;
        let tables: std::collections::BTreeSet<_> = locations.into_iter().map(|(table, _)| table).collect();
        Ok(tables.into_iter().collect())
    }

    async fn read(self: Arc<Self>, request: ReadRequest, outlet: Outlet) -> Result<()> {
        let stored = request.progress.iter().filter(|(split, _)| split.starts_with(SPLIT_PREFIX));
        let states =
            stored.map(|(split, position)| Ok((split.clone(), FileState::read(position)?))).collect::<Result<_>>()?;
        let mut reading = Reading { request, outlet, states, last_listing: None, visited: HashMap::new() };
        while !reading.outlet.is_closed() {
            let source = Arc::clone(&self);
            let pass;
            (pass, reading) = spawn_blocking(move || (source.pass(&mut reading), reading)).await?;
            let (stamps, listing_time) = pass?;
            if !reading.request.follow {
                break;
            }
            // A huge folder is listed less often, so that looking takes a tenth of a core at most.
            reading.outlet.rest(stamps, self.settings.monitor_interval.max(listing_time * 10)).await;
        }
        Ok(())
    }
}

impl FileSource {
    fn locations(&self) -> Result<Vec<Location>> {
        Ok(match &self.scope {
            Scope::Root => vec![self.settings.root.as_table()?],
            Scope::Tables(filter) => {
                self.settings.root.tables()?.into_iter().filter(|(table, _)| filter(table)).collect()
            }
        })
    }

    /// Reads what is new. Returns what shows that there is more, and how long the listing took.
    fn pass(&self, reading: &mut Reading) -> Result<(Option<Stamps>, Duration)> {
        let Reading { request, outlet, states, last_listing, visited } = reading;
        let (started, root) = (SystemTime::now(), &self.settings.root);
        let tables = match self.locations() {
            // A file that is being rotated, or a folder that is being mounted, will be back.
            Err(error) if last_listing.is_some() => return Err(Error::transient(error.message())),
            tables => tables?,
        };
        let (files, mut folders) = root.files(&tables)?;
        let listing_time = started.elapsed().unwrap_or_default();
        let listing: Vec<_> = files.iter().map(|file| (file.split(), file.stamp, file.identity)).collect();
        if last_listing.as_ref() == Some(&listing) {
            if let Scope::Tables(_) = self.scope {
                folders.extend(root.databases().unwrap_or_default().iter().map(|name| root.path.join(name)));
            }
            let paths =
                [root.path.clone()].into_iter().chain(folders).chain(files.iter().map(|file| file.path.clone()));
            return Ok((Stamps::settled(paths, started), listing_time));
        }
        let Reconciled { moved, waiting } = reconcile(&self.settings, &tables, &files, states)?;
        visited.retain(|split, _| !moved.contains_key(split));
        if !moved.is_empty() {
            outlet.send_blocking(Event::Progress(moved));
        }
        let mut due = Vec::new();
        for file in files {
            let split = file.split();
            let finished = states.get(&split).is_some_and(|state| state.finished == Some(file.stamp));
            if waiting.contains(&split) {
                tracing::warn!("`{}` waits, as it is a rotated copy of a file that is still there", file.name);
            } else if !finished && visited.insert(split, file.stamp) != Some(file.stamp) {
                due.push(file);
            }
        }
        self.read_files(due, states, request, outlet)?;
        *last_listing = Some(listing);
        Ok((None, listing_time))
    }

    fn read_files(
        &self,
        mut files: Vec<Arc<SourceFile>>,
        states: &mut States,
        request: &ReadRequest,
        outlet: &Outlet,
    ) -> Result<()> {
        // The rest of a rotated file is older than the file that took its name.
        files.sort_by_cached_key(|file| !states.contains_key(&file.split()));
        let unread = |file: &SourceFile, states: &States| match states.get(&file.split()) {
            Some(FileState { place: Place::Text(place), .. }) => file.stamp.size.saturating_sub(place.offset),
            _ => file.stamp.size,
        };
        let mut backlog: u64 = files.iter().map(|file| unread(file, states)).sum();
        for file in files.into_iter().take_while(|_| !outlet.is_closed()) {
            backlog -= unread(&file, states);
            let state = states.remove(&file.split());
            let mut visit = Visit { file, request, outlet, state, later_bytes: backlog };
            visit.read(&self.settings)?;
            states.extend(visit.state.map(|state| (visit.file.split(), state)));
        }
        outlet.send_blocking(Event::Lag(Lag::Bytes(0)));
        Ok(())
    }
}

/// One pass over what is new in a file.
pub struct Visit<'a> {
    pub file: Arc<SourceFile>,
    pub request: &'a ReadRequest,
    outlet: &'a Outlet,
    state: Option<FileState>,
    /// What the files after this one hold.
    later_bytes: u64,
}

impl Visit<'_> {
    pub fn is_closed(&self) -> bool {
        self.outlet.is_closed()
    }

    pub fn send(&mut self, content: impl Content + 'static, place: Place, finished: bool, bytes_done: u64) {
        let end = FileState::new(&self.file, place, finished);
        self.state = Some(end.clone());
        self.outlet.send_blocking(Event::Records(Arc::new(FileChunk { file: Arc::clone(&self.file), content, end })));
        let unread = if finished { 0 } else { self.file.stamp.size.saturating_sub(bytes_done) };
        self.outlet.send_blocking(Event::Lag(Lag::Bytes(self.later_bytes + unread)));
    }

    fn read(&mut self, settings: &Settings) -> Result<()> {
        let file = Arc::clone(&self.file);
        if file.stamp.size == 0 {
            return Ok(());
        }
        let (format, handle) = (settings.format_of(&file.name)?, file.open()?);
        if let Some(before) = self.state.as_ref().and_then(|state| state.finished)
            && before.size == file.stamp.size
            && before.size > FINGERPRINTED as u64
        {
            tracing::warn!("`{}` was written to without growing; records that were read are not read again", file.name);
        }
        let unfinished = match (format.kind, self.state.clone().map(|state| state.place)) {
            (FormatKind::Parquet, place) => match (parquet_file::footer(&file, &handle)?, place) {
                (Some(footer), None) => parquet_file::read(self, handle, footer, 0).map(|()| None)?,
                (Some(now), Some(Place::Parquet { rows, footer })) if now == footer => {
                    parquet_file::read(self, handle, footer, rows).map(|()| None)?
                }
                (None, None) => {
                    Some("it has no Parquet footer, so it is not complete, or gzipped, or not Parquet".to_owned())
                }
                _ => return Err(file.changed_meanwhile()),
            },
            (_, Some(Place::Parquet { .. })) => return Err(file.changed_meanwhile()),
            (_, place) => {
                let place = place.and_then(|place| if let Place::Text(place) = place { Some(place) } else { None });
                Text::open(&file, &handle, settings.encoding, 0)?.verify()?;
                let resumed = text_file::resume(&file, &handle, settings.encoding, place.as_ref())?;
                TextReader::new(self, &format, resumed.ok_or_else(|| file.changed_meanwhile())?, place).read()?
            }
        };
        match (unfinished, &mut self.state) {
            _ if self.outlet.is_closed() => {}
            (None, Some(state)) if state.finished != Some(file.stamp) => {
                *state = FileState::new(&file, state.place.clone(), true);
                self.outlet.send_blocking(Event::Progress(state.advance(&file)?));
            }
            (Some(why), None) if !self.request.follow && format.kind == FormatKind::Parquet => {
                return Err(Error::new(format!("cannot read `{}`: {why}", file.name))
                    .hint("finish, unpack or remove the file; one that is being written can end in `.tmp`"));
            }
            (Some(why), state) if !self.request.follow && (self.request.start != Start::Sample || state.is_none()) => {
                tracing::warn!("{}: {why}; the rest is left for a later run", file.name);
            }
            _ => {}
        }
        Ok(())
    }
}
