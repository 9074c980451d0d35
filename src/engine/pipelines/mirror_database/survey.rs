//! Finds the tables of a source database: those of a catalog, or those whose changes its topics or files carry.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::Arc,
};

use arrow::datatypes::Fields;
use freshet_api::{
    Error, Options, Result,
    error::some_of,
    options::Entry,
    progress::{self, Progress},
    shape::{Rules, Shape},
    source::{Catalog, Chunk, Event, Start, TableName},
    types::quote_name,
};
use freshet_formats::Format;
use futures::TryStreamExt;

use crate::{
    catalog::{DEFAULT_DATABASE, connectors},
    engine::{
        Session,
        resolve::{by_instance, database_meant},
    },
    pipeline::{
        input::{Member, Origin},
        pattern::{self, Matcher},
    },
    sql::ast::{Ident, MirrorDatabase},
};

/// A table that the mirror is to have.
#[derive(Clone)]
pub(super) struct Found {
    pub name: String,
    /// Whether it takes the rows of several, and so needs the columns that tell them apart.
    pub merges: bool,
    catalog: String,
    /// Each as it is written in a source's name.
    database: String,
    carriers: BTreeSet<String>,
    /// What picks it out of its carriers, if they have several tables.
    hint: Options,
}

fn backticks(text: &str) -> String {
    format!("`{}`", text.replace('`', "``"))
}

impl Found {
    /// Its name after `AS TABLE`, and its hint.
    pub fn source(&self, was_merged: Option<bool>) -> Result<(String, Options)> {
        let is_carried = !self.hint.is_empty();
        if is_carried && self.merges && was_merged == Some(false) {
            return Err(Error::new(format!(
                "`{}` now comes from several databases or topics, and was created for one",
                self.name
            ))
            .hint("DROP TABLE it and run the statement again, which merges them"));
        }
        let table = match self.carriers.first() {
            Some(only) if !is_carried || !(self.merges || was_merged == Some(true)) => quote_name(only),
            _ => backticks(&format!(
                "({})",
                self.carriers.iter().map(|name| regex::escape(name)).collect::<Vec<_>>().join("|")
            )),
        };
        Ok((format!("{}.{}.{table}", quote_name(&self.catalog), self.database), self.hint.clone()))
    }
}

pub(super) struct Surveyor {
    catalog: String,
    /// Kept open, so that its connections are.
    source: Arc<dyn Catalog>,
    options: Options,
    /// A database, or failing that a topic of the default one.
    database: Ident,
    /// The one topic or folder to split.
    carrier: Option<Ident>,
    /// The tables that it has mirrored before, whose pipelines go on even if the source has dropped them.
    mirrored: Vec<String>,
    including: Option<Matcher>,
    excluding: Option<Matcher>,
    /// How far the carriers have been read, and each table that they had, with its carrier.
    progress: Progress,
    carried: BTreeSet<(TableName, String)>,
}

impl Surveyor {
    pub fn new(session: &Session, statement: &MirrorDatabase) -> Result<Self> {
        let MirrorDatabase { source, hint, including, excluding, .. } = statement;
        let catalogs = session.warehouse.source_catalogs()?;
        let names_catalog = |name: &Ident| by_instance(name, &catalogs).and_then(|name| session.catalog_name(&name));
        let parts = match &source.qualifiers[..] {
            [] if source.last.quoted => pattern::split(&source.last),
            qualifiers => [qualifiers, std::slice::from_ref(&source.last)].concat(),
        };
        let (catalog, database, carrier) = match &parts[..] {
            [only] if session.warehouse.is_writable(&session.catalog)? => {
                (names_catalog(only)?, Ident::plain(DEFAULT_DATABASE), None)
            }
            [database] => (session.catalog.clone(), database.clone(), None),
            [catalog, database] => (names_catalog(catalog)?, database.clone(), None),
            [catalog, database, carrier] => (names_catalog(catalog)?, database.clone(), Some(carrier.clone())),
            _ => {
                return Err(Error::new(format!("`{source}` is no database name"))
                    .hint("write catalog.database")
                    .at(source.span()));
            }
        };
        let Some((_, options)) = catalogs.iter().find(|(name, _)| *name == catalog) else {
            return Err(Error::new("AS DATABASE takes a database of a source catalog")
                .hint("follow a table of the warehouse with CREATE TABLE .. AS TABLE")
                .at(source.span()));
        };
        let options = connectors::with_hint(options, hint)?;
        let matcher = |pattern: &Option<Ident>| pattern.as_ref().map(Matcher::of_names).transpose();
        let (including, excluding, (progress, carried)) =
            (matcher(including)?, matcher(excluding)?, Default::default());
        let source = connectors::open_catalog(&options)?;
        let (mut pipelines, sink) = (session.warehouse.store.pipelines()?, session.database_ref(&statement.name)?);
        pipelines.retain(|own| {
            let is_alike = own.source.starts_with(&format!("{catalog}.{database}."))
                && own.source.ends_with(&format!(".{}", own.sink.table));
            is_alike && own.sink.catalog == sink.catalog && statement.name.last.is(&own.sink.database)
        });
        let is_database = Arc::clone(&source).source(Arc::new(|_| false)).current_rows().is_some();
        let mirrored = pipelines.into_iter().filter(|_| is_database).map(|own| own.sink.table).collect();
        Ok(Self { catalog, source, options, database, carrier, mirrored, including, excluding, progress, carried })
    }

    fn takes(&self, names: &[&str]) -> bool {
        let matches = |matcher: &Matcher| names.iter().any(|name| matcher.matches(name));
        self.including.as_ref().is_none_or(matches) && !self.excluding.as_ref().is_some_and(matches)
    }

    /// With `needs_any`, it is an error if there is none.
    pub async fn look(&mut self, session: &Session, needs_any: bool) -> Result<Vec<Found>> {
        let (databases, all) = (self.source.databases().await?, self.source.tables().await?);
        let is_topic = |name: &TableName| name.database == DEFAULT_DATABASE && self.database.is(&name.table);
        if self.carrier.is_none() && !databases.iter().any(|name| self.database.is(name)) && all.iter().any(is_topic) {
            self.carrier = Some(std::mem::replace(&mut self.database, Ident::plain(DEFAULT_DATABASE)));
        }
        let database = Matcher::new(&database_meant(&*self.source, &self.database, &databases), &databases)?;
        let carrier =
            self.carrier.as_ref().map(|name| Matcher::new(name, all.iter().map(|name| &name.table))).transpose()?;
        let is_within = |name: &&TableName| {
            database.matches(&name.database) && carrier.as_ref().is_none_or(|own| own.matches(&name.table))
        };
        let tables: Vec<_> = all.iter().filter(is_within).cloned().collect();
        let written = match &database {
            Matcher::Literal(_) => quote_name(&self.database.text),
            Matcher::Pattern { .. } => backticks(&self.database.text),
        };
        let found = |name: &str, carriers, merges, hint| Found {
            name: name.into(),
            merges,
            catalog: self.catalog.clone(),
            database: written.clone(),
            carriers,
            hint,
        };
        let found: Vec<_> = match Format::table_option(&self.options) {
            None if self.carrier.is_some() => {
                return Err(Error::new(
                    "only a stream of Debezium's, Canal's, Maxwell's or GoldenGate's can be split by table",
                )
                .hint("set its 'format', or name a database"));
            }
            None => {
                let names: BTreeSet<_> = tables
                    .iter()
                    .map(|name| &name.table)
                    .chain(&self.mirrored)
                    .map(String::as_str)
                    .filter(|name| self.takes(&[name]))
                    .collect();
                names.into_iter().map(|name| found(name, [name.into()].into(), false, Options::default())).collect()
            }
            Some(option) => {
                let carried = self.read_carriers(session, tables.clone()).await?;
                let mut by_name = BTreeMap::<&str, Vec<_>>::new();
                for (table, carrier) in
                    self.carried.union(&carried.1).filter(|(table, carrier)| self.takes(&[&table.table, carrier]))
                {
                    by_name.entry(&table.table).or_default().push(carrier.clone());
                }
                let hint = |name| [Entry::new(&option, regex::escape(name), Path::new(""))].into_iter().collect();
                let split = |(name, carriers): (_, Vec<_>)| {
                    found(
                        name,
                        carriers.iter().cloned().collect(),
                        carriers.len() > 1 || database.is_pattern(),
                        hint(name),
                    )
                };
                let found = by_name.into_iter().map(split).collect();
                self.progress = carried.0;
                self.carried.extend(carried.1);
                found
            }
        };
        if !found.is_empty() || !needs_any {
            return Ok(found);
        }
        let message =
            format!("the catalog `{}` has no table that the statement takes in database {database}", self.catalog);
        let has_no_record =
            !tables.is_empty() && self.carried.is_empty() && Format::table_option(&self.options).is_some();
        let error = if has_no_record { Error::transient(message + " yet") } else { Error::new(message) };
        Err(error
            .hint(format!("the tables that exist are {}", some_of(if tables.is_empty() { &all } else { &tables }))))
    }

    /// Reads on from the last time, and returns how far, with the tables that came.
    async fn read_carriers(
        &self,
        session: &Session,
        carriers: Vec<TableName>,
    ) -> Result<(Progress, BTreeSet<(TableName, String)>)> {
        let (mut progress, mut carried) = (self.progress.clone(), BTreeSet::new());
        if carriers.is_empty() {
            return Ok((progress, carried));
        }
        let source = Arc::clone(&self.source).source(Arc::new(move |name| carriers.contains(name)));
        let origin =
            Origin::single(self.catalog.clone(), vec![Member { catalog: self.catalog.clone(), source }], Vec::new());
        let input = session.input(origin, &self.options, &[], &session.settings.zone()?)?;
        let no_columns =
            Arc::new(Shape::new(&Fields::empty(), Arc::new(Rules { evolves: false, ..input.open_rules() })));
        let mut events = input.events(Arc::new(progress.clone()), Start::Sample, false);
        while let Some((_, event)) = events.try_next().await? {
            match event {
                Event::Records(chunk) => {
                    carried.extend(tables_in(&*chunk, &no_columns)?.map(|table| (table, chunk.origin().table.clone())));
                    progress::apply(&mut progress, &chunk.advance(chunk.record_count())?);
                }
                Event::Progress(advance) | Event::Idle(advance) => progress::apply(&mut progress, &advance),
                Event::Lag(_) => {}
            }
        }
        Ok((progress, carried))
    }
}

/// A record that names no table is of its carrier's.
fn tables_in(chunk: &dyn Chunk, shape: &Arc<Shape>) -> Result<impl Iterator<Item = TableName>> {
    let changes = chunk.decode(shape, &(0..chunk.record_count()).collect::<Vec<_>>())?.changes.unwrap_or_default();
    let used: BTreeSet<_> = changes.heading_of.into_iter().collect();
    Ok(used
        .into_iter()
        .map(move |index| changes.headings[index as usize].table.as_ref().unwrap_or(chunk.origin()).clone()))
}
