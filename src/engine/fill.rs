//! `CREATE TABLE .. AS` and `INSERT`: whether they start a pipeline or copy once, and into what.

use arrow::datatypes::{FieldRef, Fields};
use freshet_api::{Error, Options, Result, error::some_of, types};

use super::{
    Rows, Session,
    inspect::show::spec_of,
    pipelines::feeds::{Feeds, Opened},
    resolve::{Existing, Relation},
    session::Place,
    tables::{
        create::{already_exists, cannot_replace, is_a_view, is_partitioned_by, names_of, warn_of_other_types},
        overwrite::Overwrite,
    },
};
use crate::{
    catalog::{
        SYSTEM_DATABASE, TableRef,
        store::StoredStatement,
        warehouse::{Stored, check_name},
    },
    pipeline::{
        input::physical_columns,
        options::{SinkKind, WriteOptions},
        pattern,
        supervisor::Goal,
    },
    sql::{
        Query, TableUse,
        ast::{Body, Column, ColumnKind, CreateTable, Ident, IfExists, Insert, Name, PartitionColumn, TableSpec},
    },
};

/// A statement that puts rows into a table.
#[derive(Clone)]
pub(super) struct Fill {
    pub sink: TableRef,
    pub name: Name,
    pub from: Feed,
    pub into: Destination,
    pub statement: StoredStatement,
    /// Unless it is simply to run.
    pub goal: Option<Goal>,
    /// That of the pipeline's entry in the catalog, if it is to run by that.
    pub epoch: Option<i64>,
    /// Whether no one would see it fail, so that a daemon is to register it anyway and keep trying.
    pub is_unattended: bool,
    /// Whether its statement has returned, so that it can wait as long as it takes.
    pub is_in_background: bool,
    /// Whether it is run to carry out an `ALTER PIPELINE`, which a daemon that is idle would not notice.
    pub has_request: bool,
}

#[derive(Clone)]
pub(super) enum Feed {
    Table { name: Name, hint: Options, added: Vec<Column> },
    Query(Query),
}

#[derive(Clone)]
pub(super) enum Destination {
    NewTable { spec: TableSpec, if_exists: IfExists },
    Columns { listed: Vec<Ident>, hint: Options, overwrite: Option<Vec<PartitionColumn>> },
}

/// The table of a [`Fill`], as it is found.
pub(super) struct Target {
    pub stored: Option<Stored>,
    /// Empty for a table that is yet to be created.
    pub columns: Fields,
    /// For `INSERT`, the columns that the query fills, in its order.
    pub filled: Option<Vec<String>>,
    /// For `INSERT`, the table's key.
    pub key: Vec<String>,
    pub overwrite: Option<Overwrite>,
    pub options: Options,
    pub write: WriteOptions,
}

impl Target {
    /// `None` for a sink that is no table.
    pub fn kind(&self) -> Option<freshet_table::Kind> {
        match (&self.stored, self.write.sink) {
            (Some(stored), _) => Some(stored.definition.kind),
            (None, SinkKind::Table(kind)) => Some(kind),
            (None, SinkKind::Kafka | SinkKind::Blackhole) => None,
        }
    }

    /// The pipeline's name, and the key that its progress is stored under. That of a pipeline which is named after its
    /// table survives renaming the folder.
    pub fn pipeline_names(&self, sink: &TableRef) -> (String, String) {
        match self.write.name.as_ref().filter(|name| !types::same_name(name, &sink.to_string())) {
            Some(name) => (name.clone(), name.to_lowercase()),
            None => (self.write.name.clone().unwrap_or_else(|| sink.to_string()), "(default)".into()),
        }
    }
}

/// What came of one try.
pub(super) enum Attempt {
    Done(Option<Rows>),
    /// Another process changed the table meanwhile.
    Raced,
}

impl Fill {
    pub fn query(&self) -> Option<&Query> {
        if let Feed::Query(query) = &self.from { Some(query) } else { None }
    }

    pub fn added(&self) -> &[Column] {
        if let Feed::Table { added, .. } = &self.from { added } else { &[] }
    }

    pub fn spec(&self) -> Option<&TableSpec> {
        if let Destination::NewTable { spec, .. } = &self.into { Some(spec) } else { None }
    }

    pub fn declared_key(&self) -> Vec<String> {
        self.spec().map(|spec| names_of(&spec.primary_key)).unwrap_or_default()
    }

    pub fn declared(&self) -> Fields {
        self.spec().map(|spec| physical_columns(&spec.columns)).unwrap_or_default()
    }
}

impl Session {
    pub(super) async fn create_table_as(&self, statement: CreateTable, place: &Place) -> Result<Option<Rows>> {
        self.fill(self.fill_of_new_table(statement, place)?, place).await
    }

    pub(super) fn fill_of_new_table(&self, statement: CreateTable, place: &Place) -> Result<Fill> {
        let CreateTable { name, if_exists, table: mut spec, body } = statement;
        let generated: Vec<_> =
            spec.columns.extract_if(.., |column| !matches!(column.kind, ColumnKind::Physical { .. })).collect();
        let from = match (body, generated.first()) {
            (Body::AsTable { source, hint, added }, _) => {
                Feed::Table { name: source, hint, added: [generated, added].concat() }
            }
            (Body::AsQuery(query), None) => Feed::Query(self.bind(query.for_table()?)?),
            (_, column) => {
                return Err(Error::new("a computed or metadata column cannot be declared before a query")
                    .hint("compute it in the query; for metadata, declare the source with CREATE TABLE")
                    .at(column.and_then(|column| column.name.span)));
            }
        };
        let sink = self.table_ref(&name)?;
        let into = Destination::NewTable { spec: self.fitted(&sink, &name, spec)?, if_exists };
        check_name(&sink.table).map_err(|error| error.at(name.span()))?;
        Ok(self.new_fill(sink, name, from, into, place))
    }

    fn new_fill(&self, sink: TableRef, name: Name, from: Feed, into: Destination, place: &Place) -> Fill {
        Fill {
            sink,
            name,
            from,
            into,
            statement: self.store_statement(place),
            goal: None,
            epoch: None,
            is_unattended: false,
            is_in_background: false,
            has_request: false,
        }
    }

    pub(super) async fn insert(&self, statement: Insert, place: &Place) -> Result<Option<Rows>> {
        let fill = self.fill_of_insert(statement, place)?;
        self.required(&fill.sink).await.map_err(|error| error.at(fill.name.span()))?;
        let name = fill.name.clone();
        let report = self.fill(fill, place).await?;
        self.note_backfill(&name).await;
        Ok(report)
    }

    pub(super) fn fill_of_insert(&self, statement: Insert, place: &Place) -> Result<Fill> {
        let Insert { table: name, hint, columns: listed, overwrite, query } = statement;
        if let Some(entry) = hint
            .iter()
            .find(|entry| freshet_table::OPTIONS.iter().chain(freshet_hudi::OPTIONS).any(|spec| spec.key == entry.key))
        {
            return Err(Error::new(format!("a hint cannot change '{}'", entry.key))
                .hint("it belongs in the table's own WITH")
                .at(entry.span));
        }
        let (sink, into) = (self.table_ref(&name)?, Destination::Columns { listed, hint, overwrite });
        Ok(self.new_fill(sink, name, Feed::Query(self.bind(query)?), into, place))
    }

    /// As far as the names tell, without reaching a source.
    pub(super) fn starts_pipeline(&self, fill: &Fill) -> Result<bool> {
        let leaves = fill.query().map(Query::leaves).unwrap_or_default();
        let is_outside = |used: &&TableUse| match self.table_ref_of_use(used) {
            Ok(table) if pattern::split(&used.name.last).len() < 2 => {
                self.warehouse.store.declared_table(&table).is_ok_and(|found| found.is_some())
            }
            _ => !used.name.qualifiers.last().is_some_and(|database| database.is(SYSTEM_DATABASE)),
        };
        let follows = match &fill.into {
            Destination::NewTable { .. } => fill.query().is_none() || !leaves.is_empty(),
            Destination::Columns { overwrite, .. } => overwrite.is_none() && leaves.iter().any(is_outside),
        };
        Ok(follows && !self.settings.is_batch()?)
    }

    pub(super) async fn try_fill(&self, fill: &Fill, opened: &mut Opened) -> Result<Option<Rows>> {
        let mut turn = None;
        loop {
            let mut target = self.target(fill).await?;
            let mut overwritten =
                target.stored.as_mut().and_then(|stored| stored.table.as_mut()).filter(|_| target.overwrite.is_some());
            overwritten.iter_mut().for_each(|table| table.give_turn(turn.clone()));
            let overwritten = overwritten.map(|table| table.clone());
            let relations = self.relations_of(fill).await?;
            let outside = relations.iter().filter(|relation| matches!(relation, Relation::Outside(_))).count();
            let has_stored = relations.iter().any(|relation| matches!(relation, Relation::Stored(..)));
            let is_pipeline = outside > 0 || (has_stored && fill.spec().is_some());
            let attempt = if self.settings.is_batch()? || target.overwrite.is_some() || !is_pipeline {
                if self.applied.is_some() && fill.spec().is_none() {
                    return Err(super::pipelines::file::one_time("this INSERT"));
                }
                self.copy(fill, target, relations).await?
            } else {
                let cure = "to insert once, first SET 'execution.runtime-mode' = 'batch'";
                let refusal = self.refuse_if_dynamic(&fill.sink, "a pipeline cannot write to it", cure).await;
                refusal.map_err(|error| error.at(fill.name.span()))?;
                let mut feeds = Feeds::new(fill, relations)?;
                feeds.keep_open(opened);
                Box::pin(self.start_pipeline(fill, target, feeds)).await?
            };
            match (attempt, overwritten) {
                (Attempt::Done(report), _) => return Ok(report),
                (Attempt::Raced, Some(table)) => turn = table.take_turn().await,
                (Attempt::Raced, None) => {}
            }
        }
    }

    pub(super) async fn target(&self, fill: &Fill) -> Result<Target> {
        let (sink, name, settings) = (&fill.sink, &fill.name, self.settings.pipeline_options());
        let existing = self.existing(sink).await?;
        let (listed, hint, overwrite) = match &fill.into {
            Destination::NewTable { spec, if_exists } => {
                return new_table_target(fill, spec, *if_exists, existing, &settings);
            }
            Destination::Columns { listed, hint, overwrite } => (listed, hint, overwrite),
        };
        let (columns, key, options, stored) = match existing {
            Some(Existing::Stored(stored)) => (
                stored.definition.columns.clone(),
                stored.definition.key.clone(),
                spec_of(&stored.definition).options,
                Some(*stored),
            ),
            Some(Existing::Declared(spec)) if SinkKind::of(&spec.options).is_ok() => {
                if physical_columns(&spec.columns).is_empty() {
                    let error = Error::new(format!("`{sink}` declares no columns to write")).at(name.span());
                    return Err(error.hint("declare them, or write to the topic with CREATE TABLE .. AS"));
                }
                (physical_columns(&spec.columns), names_of(&spec.primary_key), spec.options, None)
            }
            Some(Existing::View) => return Err(is_a_view(sink).at(name.span())),
            _ => return Err(Error::new(format!("`{sink}` is a source, which cannot be written to")).at(name.span())),
        };
        let options = crate::catalog::connectors::with_hint(&options.overridden_by(&settings), hint)?;
        let definition = stored.as_ref().map(|stored| stored.definition.clone()).unwrap_or_default();
        let overwrite =
            overwrite.as_ref().map(|clause| Overwrite::new(&definition, clause, &self.settings.zone()?)).transpose()?;
        let is_open = |column: &&FieldRef| overwrite.as_ref().is_none_or(|overwrite| !overwrite.gives(column.name()));
        let filled = Some(filled_columns(&columns.iter().filter(is_open).cloned().collect(), listed)?);
        Ok(Target { stored, columns, filled, key, overwrite, write: WriteOptions::new(&options)?, options })
    }
}

fn new_table_target(
    fill: &Fill,
    spec: &TableSpec,
    if_exists: IfExists,
    existing: Option<Existing>,
    settings: &Options,
) -> Result<Target> {
    let (sink, name, options) = (&fill.sink, &fill.name, settings.overridden_by(&spec.options));
    let write = WriteOptions::new(&options)?;
    if let Some(column) = spec.partition_by.first().filter(|_| write.sink == SinkKind::Kafka) {
        return Err(Error::new("a Kafka topic cannot be PARTITIONED BY columns")
            .hint("name them in 'key.fields'")
            .at(column.span));
    }
    let stored = match (existing, if_exists) {
        (None, _) => None,
        (Some(_), IfExists::Fail) => return Err(already_exists(sink, name)),
        (Some(_), IfExists::Replace) => return Err(cannot_replace(sink, name)),
        (Some(Existing::Stored(stored)), IfExists::Keep) if write.sink == SinkKind::Table(stored.definition.kind) => {
            Some(*stored)
        }
        (Some(Existing::Declared(spec)), IfExists::Keep)
            if SinkKind::of(&spec.options).is_ok_and(|own| own == write.sink) =>
        {
            None
        }
        (Some(Existing::View), _) => return Err(is_a_view(sink).at(name.span())),
        (Some(_), IfExists::Keep) => {
            return Err(Error::new(format!("`{sink}` exists with another connector"))
                .hint("choose another name")
                .at(name.span()));
        }
    };
    if let Some(Stored { definition, .. }) = &stored {
        if !is_partitioned_by(definition, &spec.partition_by) {
            let (is, cure) = match definition.partition_by.join(", ") {
                none if none.is_empty() => ("is not partitioned".into(), "leave PARTITIONED BY out".into()),
                columns => (format!("is partitioned by ({columns})"), format!("write PARTITIONED BY ({columns})")),
            };
            return Err(Error::new(format!("the table `{sink}` exists and {is}, unlike this statement's"))
                .hint(format!("{cure}, or DROP TABLE it to start anew"))
                .at(spec.partition_by.first().and_then(|column| column.span))
                .at(name.span()));
        }
        if definition.kind == freshet_table::Kind::Hudi
            && freshet_hudi::Settings::of(definition)?.merges_on_read
                != freshet_hudi::Settings::new(&options)?.merges_on_read
        {
            return Err(Error::new(format!("the table `{sink}` exists with the other 'table.type'"))
                .hint("give the one that it has, or DROP TABLE it to start anew")
                .at(name.span()));
        }
        warn_of_other_types(sink, &definition.columns, &fill.declared());
    }
    let columns = stored.as_ref().map(|stored| stored.definition.columns.clone()).unwrap_or_default();
    Ok(Target { stored, columns, filled: None, key: Vec::new(), overwrite: None, options, write })
}

/// The stored spelling of each of `listed`.
pub(super) fn find_columns(columns: &Fields, listed: &[Ident]) -> Result<Vec<String>> {
    let names = || columns.iter().map(|column| column.name().clone());
    let mut filled = Vec::new();
    for name in listed {
        match types::find(columns, &name.text) {
            Some((_, column)) if !filled.contains(column.name()) => filled.push(column.name().clone()),
            Some(_) => return Err(Error::new(format!("the column `{name}` is listed twice")).at(name.span)),
            None => {
                return Err(Error::new(format!("unknown column `{name}`"))
                    .hint(format!("the columns are {}", some_of(names())))
                    .at(name.span));
            }
        }
    }
    Ok(filled)
}

fn filled_columns(columns: &Fields, listed: &[Ident]) -> Result<Vec<String>> {
    if listed.is_empty() {
        return Ok(columns.iter().map(|column| column.name().clone()).collect());
    }
    let filled = find_columns(columns, listed)?;
    match columns.iter().find(|column| !column.is_nullable() && !filled.contains(column.name())) {
        Some(column) => Err(Error::new(format!("the column `{}` is NOT NULL, and is not listed", column.name()))
            .hint("give it a value")),
        None => Ok(filled),
    }
}
