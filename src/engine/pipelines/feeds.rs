//! The tables that a pipeline reads: those that it follows, and those that it looks up.

use std::{sync::Arc, time::Duration};

use arrow::datatypes::Fields;
use freshet_api::{Error, Options, Result, progress::unfinished_snapshot, types};

use crate::{
    catalog::{TableRef, warehouse::Stored},
    engine::{
        Session,
        fill::{Feed, Fill},
        resolve::Relation,
    },
    lookup::Dimension,
    pipeline::{input::Origin, note::Definition, supervisor::presence},
    sql::ast::ColumnKind,
};

/// How long a statement of a live run waits for another pipeline, before it goes on doing so in the background.
const BRIEF_WAIT: Duration = Duration::from_millis(500);

pub(in crate::engine) enum Followed {
    Outside(Origin),
    Stored(TableRef, Box<Stored>),
}

pub(in crate::engine) struct Feeds {
    /// Each once, under a name that tells it from the others.
    pub followed: Vec<(String, Followed)>,
    pub looked_up: Vec<(TableRef, Stored)>,
    /// For each of a query's leaves, which of `followed` it is. `None` stands for the next of `looked_up`.
    pub leaves: Vec<Option<usize>>,
}

/// Sources stay open between tries, since "the latest offset" means the one when they were first reached.
#[derive(Default)]
pub(in crate::engine) struct Opened(Vec<(String, Origin)>);

impl Opened {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// As [`Origin::holder`].
    pub fn holder(&self) -> Option<String> {
        if let [(_, only)] = &self.0[..] { only.holder() } else { None }
    }
}

impl Feeds {
    /// `relations` has one for each leaf of the statement's query.
    pub fn new(fill: &Fill, relations: Vec<Relation>) -> Result<Self> {
        let (uses, no_hint) = (fill.query().map(|query| query.leaves()).unwrap_or_default(), Options::default());
        let (mut feeds, mut hints) =
            (Self { followed: Vec::new(), looked_up: Vec::new(), leaves: Vec::new() }, Vec::new());
        for (position, relation) in relations.into_iter().enumerate() {
            let (used, source) = (uses.get(position), relation.source_name());
            let blame = |error: Error| used.map_or(error.clone().at(fill.name.span()), |used| used.blame(error));
            let (hint, is_lookup) = used.map_or((&no_hint, false), |used| (&used.hint, used.as_of.is_some()));
            let (name, followed) = match relation {
                Relation::Stored(name, _) if name.key() == fill.sink.key() => {
                    return Err(blame(Error::new(format!("`{name}` cannot be its own source"))));
                }
                Relation::Stored(name, stored) if is_lookup => {
                    feeds.looked_up.push((name, *stored));
                    feeds.leaves.push(None);
                    continue;
                }
                Relation::Stored(name, stored) => (name.to_string(), Followed::Stored(name, stored)),
                Relation::Outside(origin) if is_lookup => {
                    let error = Error::new(format!(
                        "`{}` is a source, and only a warehouse or lake table can be looked up",
                        origin.name
                    ));
                    return Err(blame(error.hint("mirror it with CREATE TABLE .. AS TABLE, and look that up")));
                }
                Relation::Outside(origin) => (origin.name.clone(), Followed::Outside(origin)),
                Relation::System(table) => {
                    return Err(blame(Error::new(format!("a pipeline cannot read `system.{}`", table.name()))));
                }
            };
            let known =
                hints.iter().position(|(other, own): &(String, &Options)| *other == source && own.reads_like(hint));
            feeds.leaves.push(Some(known.unwrap_or(hints.len())));
            if known.is_none() {
                let name = match hints.iter().filter(|(other, _)| *other == source).count() {
                    0 => name,
                    earlier => format!("{name} ({})", earlier + 1),
                };
                hints.push((source, hint));
                feeds.followed.push((name, followed));
            }
        }
        Ok(feeds)
    }

    pub fn keep_open(&mut self, opened: &mut Opened) {
        for (name, followed) in &mut self.followed {
            match (followed, opened.0.iter().find(|(other, _)| other == name)) {
                (Followed::Outside(origin), Some((_, earlier))) => origin.clone_from(earlier),
                (Followed::Outside(origin), None) => opened.0.push((name.clone(), origin.clone())),
                (Followed::Stored(..), _) => {}
            }
        }
    }

    /// As the catalog's entry has them.
    pub fn names(&self) -> String {
        self.followed.iter().map(|(name, _)| &**name).collect::<Vec<_>>().join(", ")
    }

    /// The warehouse and lake tables.
    pub fn tables(&self) -> Vec<TableRef> {
        let followed = self
            .followed
            .iter()
            .filter_map(|(_, own)| if let Followed::Stored(name, _) = own { Some(name) } else { None });
        followed.chain(self.looked_up.iter().map(|(name, _)| name)).cloned().collect()
    }

    /// Warns of a lookup that asks for another time than the present.
    pub fn check_lookup_times(&self, fill: &Fill) {
        let Some(query) = fill.query().filter(|query| !query.mentions("proctime")) else { return };
        let is_clock = |name: &str| {
            self.followed.iter().any(
                |(_, own)| matches!(own, Followed::Outside(origin) if types::has_name(&clock_columns(origin), name)),
            )
        };
        for used in query.leaves() {
            if let Some(column) =
                used.as_of.as_ref().and_then(|as_of| as_of.column.as_ref()).filter(|name| !is_clock(name))
            {
                tracing::warn!(
                    "`{}` is looked up as it is when a record is processed, and not as of `{column}`, which is no PROCTIME()",
                    used.name
                );
            }
        }
    }
}

/// The columns that a source declares as `PROCTIME()`.
pub(in crate::engine) fn clock_columns(origin: &Origin) -> Vec<String> {
    let is_clock = |kind: &ColumnKind| matches!(kind, ColumnKind::Computed(value) if value.to_string().replace(' ', "").eq_ignore_ascii_case("proctime()"));
    origin.columns.iter().filter(|column| is_clock(&column.kind)).map(|column| column.name.text.clone()).collect()
}

/// The columns of a table that a query sees: those that it had when the query was given. `definition` gets their names.
pub(in crate::engine) fn shown_columns(
    name: &str,
    columns: &Fields,
    earlier: Option<&Definition>,
    definition: &mut Definition,
) -> Fields {
    let (key, all) = (name.to_lowercase(), types::relaxed(columns));
    let names = earlier.filter(|earlier| earlier.logic == definition.logic).and_then(|earlier| earlier.shown.get(&key));
    let kept =
        |names: &Vec<String>| names.iter().filter_map(|name| Some(Arc::clone(types::find(&all, name)?.1))).collect();
    let shown: Fields = names.map_or_else(|| all.clone(), kept);
    definition.shown.insert(key, shown.iter().map(|column| column.name().clone()).collect());
    shown
}

impl Session {
    pub(in crate::engine) async fn relations_of(&self, fill: &Fill) -> Result<Vec<Relation>> {
        match &fill.from {
            Feed::Table { name, hint, .. } => Ok(vec![self.resolve_source(name, hint, fill).await?]),
            Feed::Query(query) => self.resolve_tables(query).await,
        }
    }

    pub(in crate::engine) fn dimensions(
        &self,
        feeds: &Feeds,
        earlier: Option<&Definition>,
        definition: &mut Definition,
    ) -> Result<Vec<Dimension>> {
        let pipelines = if feeds.looked_up.is_empty() { Vec::new() } else { self.warehouse.store.pipelines()? };
        let dimension = |(name, stored): &(TableRef, Stored)| Dimension {
            name: name.clone(),
            table: stored.table.clone().map(|table| table.released()),
            columns: shown_columns(&name.to_string(), &stored.definition.columns, earlier, definition),
            key: stored.definition.key.clone(),
            feeders: pipelines
                .iter()
                .filter(|it| it.sink.key() == name.key())
                .map(|it| it.progress_key.clone())
                .collect(),
            memory: Arc::clone(&self.shared.query_memory),
        };
        Ok(feeds.looked_up.iter().map(dimension).collect())
    }

    /// Fails for now while one of `tables` holds part of a snapshot. A pipeline that `is_new` also waits for all that
    /// their running pipelines have yet to commit.
    pub(in crate::engine) async fn await_snapshots(
        &self,
        fill: &Fill,
        tables: &[TableRef],
        is_new: bool,
    ) -> Result<()> {
        let mut feeders = if self.warehouse.is_rehearsal() { Vec::new() } else { self.warehouse.store.pipelines()? };
        feeders.retain(|feeder| tables.iter().any(|table| table.key() == feeder.sink.key()));
        for feeder in feeders {
            let pending = |why: String| {
                Error::transient(format!("`{}` is not complete yet: {why}", feeder.sink))
                    .hint(format!("let the pipeline `{}` catch up first", feeder.name))
            };
            let is_adopted =
                presence::has_daemon(&self.warehouse) && !feeder.is_suspended && feeder.state != presence::FAILED;
            if is_new && (is_adopted || presence::is_running(&self.warehouse, &feeder)) {
                let patience = if self.shared.live && !fill.is_in_background { BRIEF_WAIT } else { Duration::MAX };
                match tokio::time::timeout(patience, Box::pin(self.wait_for(&feeder))).await {
                    Ok(waited) => waited.map_err(|error| pending(error.message()))?,
                    Err(_) => return Err(pending("its pipeline is catching up".into())),
                }
            }
            for progress in self.source_positions(&feeder).await? {
                unfinished_snapshot(&progress)
                    .map_or(Ok(()), |table| Err(pending(format!("the snapshot of `{table}` is under way"))))?;
            }
        }
        Ok(())
    }
}
