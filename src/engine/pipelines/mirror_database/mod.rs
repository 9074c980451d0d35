//! `CREATE DATABASE .. AS DATABASE`: a `CREATE TABLE .. AS TABLE` for each table of the source, also those to come.

mod survey;

use std::{collections::HashMap, time::Duration};

use freshet_api::{Error, Options, Result, error::some_of, types::quote_name};
use futures::future::join_all;

use self::survey::{Found, Surveyor};
use super::statement_set::gather;
use crate::{
    catalog::{
        WAREHOUSE,
        pipelines::{MirrorEntry, new_epoch},
        store::StoredStatement,
        warehouse::check_name,
    },
    engine::{Rows, Session, fill::Fill, resolve::Existing, session::Place},
    pipeline::{
        input::TABLE_COLUMN,
        options::{NAME, WriteOptions},
        supervisor::{Backoff, Errand},
    },
    sql::ast::{Ident, MirrorDatabase, Name, Statement, quote_string},
};

/// How often a live run looks for new tables.
const POLL: Duration = Duration::from_secs(1);

fn written(options: &Options) -> String {
    let entries = options.iter().map(|entry| format!("{} = {}", quote_string(&entry.key), quote_string(&entry.value)));
    entries.collect::<Vec<_>>().join(", ")
}

struct Mirror {
    session: Session,
    statement: MirrorDatabase,
    place: Place,
    surveyor: Surveyor,
    entry: MirrorEntry,
    /// By their names in lower case: the tables that have been started, each as it was found then.
    started: HashMap<String, Found>,
    /// Whether a daemon has taken it from the catalog, and so sees to the pipelines that are there itself.
    is_resumed: bool,
}

impl Session {
    pub(in crate::engine) async fn mirror_database(
        &self,
        statement: MirrorDatabase,
        place: &Place,
    ) -> Result<Option<Rows>> {
        if let Some(entry) = statement.options.entry(NAME.key) {
            return Err(Error::new("each table's pipeline is named after that table")
                .hint("leave the option out")
                .at(entry.span));
        }
        WriteOptions::new(&statement.options)?;
        let mut mirror = Mirror::new(self, statement, place)?;
        let is_live = self.shared.live && !self.warehouse.is_rehearsal();
        let found = match mirror.surveyor.look(self, true).await {
            Err(error) if is_live && error.is_transient() => {
                tracing::warn!("{}: waiting: {}", mirror.statement.name, error.message());
                Vec::new()
            }
            found => found.map_err(|error| error.at(mirror.statement.source.span()))?,
        };
        self.create_database(&mirror.statement.name, mirror.statement.if_exists)?;
        self.end_mirrors(&mirror.entry.database, |other| {
            // A statement that takes over tables of another is an edit of that one.
            found.iter().any(|table| other.tables.contains(&table.name.to_lowercase()))
        })?;
        // Registered only now, it is not taken up by a daemon while its first tables start here.
        let outcomes = mirror.start(found).await;
        self.warehouse.store.put_mirror(&mirror.entry)?;
        if !is_live {
            return gather(outcomes);
        }
        mirror.report(outcomes);
        self.keep_watch();
        self.shared.supervisor.send_on(
            Errand::Mirror(mirror.entry.key.clone()),
            Some(mirror.entry.epoch),
            mirror.watch(),
        );
        Ok(None)
    }

    /// Their pipelines go on, and no new table is taken.
    pub(in crate::engine) fn end_mirrors(&self, database: &str, which: impl Fn(&MirrorEntry) -> bool) -> Result<()> {
        let all = self.warehouse.store.mirrors()?;
        for mirror in all.into_iter().filter(|own| own.database == database.to_lowercase() && which(own)) {
            self.warehouse.store.remove_mirror(&mirror.key)?;
            if !self.warehouse.is_rehearsal() {
                self.shared.supervisor.call_off(&Errand::Mirror(mirror.key));
            }
        }
        Ok(())
    }

    /// Looks for the new tables of a registered mirror, in the background.
    pub(in crate::engine) fn resume_mirror(&self, entry: MirrorEntry) {
        let (session, errand) = (self.clone(), Errand::Mirror(entry.key.clone()));
        self.shared.supervisor.send_on(errand, Some(entry.epoch), async move {
            let recalled = || match session.recall(&entry.statement, &format!("database {}", entry.database))? {
                (session, Statement::MirrorDatabase(statement), place) => Mirror::new(&session, *statement, &place),
                _ => Err(Error::internal("a mirror without a database")),
            };
            let mut backoff = Backoff::up_to(Duration::from_secs(60));
            loop {
                match recalled() {
                    Ok(mirror) => return Mirror { entry: entry.clone(), is_resumed: true, ..mirror }.watch().await,
                    Err(error) => tracing::warn!("{}: cannot look for new tables: {}", entry.database, error.message()),
                }
                backoff.wait(&session.shared.supervisor.stop).await;
            }
        });
    }
}

impl Mirror {
    fn new(session: &Session, statement: MirrorDatabase, place: &Place) -> Result<Self> {
        let sink = session.database_ref(&statement.name)?;
        let group = session.group.clone().or_else(|| Some(format!("{sink}.*")));
        let (surveyor, session) = (Surveyor::new(session, &statement)?, Session { group, ..session.clone() });
        let (database, picks) = (sink.stored().to_lowercase(), [&statement.including, &statement.excluding]);
        let key = format!("{database}/{}/{:?}", statement.source, picks.map(|own| own.as_ref().map(Ident::to_string)));
        let entry = MirrorEntry {
            key,
            database,
            statement: session.store_statement(place),
            epoch: new_epoch(),
            tables: Default::default(),
        };
        Ok(Self {
            entry,
            session,
            statement,
            place: place.clone(),
            surveyor,
            started: HashMap::new(),
            is_resumed: false,
        })
    }

    async fn watch(mut self) -> Result<()> {
        let mut last_error = None;
        loop {
            tokio::time::sleep(POLL).await;
            if self.session.find_database(&self.statement.name).await.is_err_and(|error| !error.is_transient()) {
                return Ok(());
            }
            match self.surveyor.look(&self.session, false).await {
                Ok(found) => {
                    let outcomes = self.start(found).await;
                    self.report(outcomes);
                    last_error = None;
                }
                Err(error) if last_error.replace(error.message()) != Some(error.message()) => {
                    tracing::warn!("{}: cannot look for new tables: {}", self.statement.name, error.message());
                }
                Err(_) => {}
            }
        }
    }

    /// In a live run, a table that cannot start counts as a pipeline that has failed.
    fn report(&self, outcomes: Vec<Result<Option<Rows>>>) {
        for error in outcomes.into_iter().filter_map(Result::err) {
            self.session.shared.supervisor.in_background(std::future::ready(Err(error)));
        }
    }

    /// Starts those that are new.
    async fn start(&mut self, mut found: Vec<Found>) -> Vec<Result<Option<Rows>>> {
        let (mut clashes, mut seen) = (Vec::new(), HashMap::new());
        found.retain(|table| {
            let key = table.name.to_lowercase();
            if let Some(twin) = seen.insert(key.clone(), table.name.clone()) {
                let error = Error::new(format!("the tables {} differ only in case", some_of([&twin, &table.name])));
                clashes.extend((!self.started.contains_key(&format!("={}", table.name))).then_some(error));
                self.started.insert(format!("={}", table.name), table.clone());
                return false;
            }
            self.started.insert(key, table.clone()).is_none_or(|earlier| earlier.merges != table.merges)
        });
        let mut outcomes = join_all(found.iter().map(|table| self.start_table(table))).await;
        let known = self.entry.tables.len();
        let taken = found.iter().zip(&outcomes).filter(|(_, outcome)| outcome.is_ok());
        self.entry.tables.extend(taken.map(|(table, _)| table.name.to_lowercase()));
        if self.entry.tables.len() > known {
            outcomes.extend(self.session.warehouse.store.update_mirror(&self.entry).err().map(Err));
        }
        outcomes.extend(clashes.into_iter().map(|error| Err(error.hint("leave one out with EXCLUDING TABLE"))));
        outcomes
    }

    async fn start_table(&self, table: &Found) -> Result<Option<Rows>> {
        let (session, database) = (&self.session, &self.statement.name.last);
        let catalog = session.catalog_of_database(&self.statement.name)?;
        let qualifiers = vec![Ident::plain(&catalog), database.clone()];
        check_name(&table.name).map_err(|error| error.hint("leave it out with EXCLUDING TABLE"))?;
        let sink = session.table_ref(&Name { qualifiers, last: Ident::plain(&table.name) })?;
        // A table keeps the form that it was created in.
        let was_merged = match session.existing(&sink).await? {
            Some(Existing::Stored(stored)) => {
                Some(freshet_api::types::find(&stored.definition.columns, TABLE_COLUMN).is_some())
            }
            _ => None,
        };
        let (source, hint) = table.source(was_merged)?;
        let (options, hint) = (&self.statement.options, self.statement.hint.overridden_by(&hint));
        let mut text = format!(
            "CREATE TABLE IF NOT EXISTS {}.{}.{}",
            if catalog == WAREHOUSE { catalog.clone() } else { quote_name(&catalog) },
            quote_name(&database.text),
            quote_name(&table.name)
        );
        if !options.is_empty() {
            text += &format!(" WITH ({})", written(options));
        }
        text += &format!(" AS TABLE {source}");
        if !hint.is_empty() {
            text += &format!(" /*+ OPTIONS({}) */", written(&hint));
        }
        let stored = StoredStatement { text, ..session.store_statement(&self.place) };
        let registered = session.warehouse.store.pipeline(&sink.to_string())?.and_then(|entry| entry.statement);
        let is_settled = match registered {
            Some(own) => own.text == stored.text || own.group != stored.group,
            None => self.entry.tables.contains(&table.name.to_lowercase()),
        };
        if self.is_resumed && is_settled {
            return Ok(None);
        }
        let session = Session { resumes: was_merged.is_some(), ..session.clone() };
        let (session, statement, place) = session.recall(&stored, &format!("pipeline {sink}"))?;
        let Statement::CreateTable(statement) = statement else {
            return Err(Error::internal("a mirror without a table"));
        };
        let fill = session.fill_of_new_table(*statement, &place).map_err(|error| place.locate(error))?;
        Box::pin(session.fill(Fill { is_unattended: true, ..fill }, &place)).await.map_err(|error| place.locate(error))
    }
}
