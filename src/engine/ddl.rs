//! Catalogs, databases and `DROP`.

use freshet_api::{Error, Options, Result, error::some_of, options::Entry, types};

use super::{Session, create_table::is_a_view};
use crate::{
    catalog::{
        DEFAULT_DATABASE, DatabaseRef, SYSTEM_DATABASE, TableRef, WAREHOUSE, connectors, lakes,
        pipelines::PipelineEntry, warehouse::pick,
    },
    sql::ast::{Ident, IfExists, Name, ObjectKind},
};

pub(super) enum Likeness {
    Same,
    /// Written alike, in a file that has since moved away together with what its relative paths name.
    Moved,
    Different,
}

impl Session {
    /// How stored options compare with those of a statement that is applied again.
    pub(super) fn compare(&self, stored: &Options, wanted: &Options) -> Likeness {
        if !stored.reads_like(wanted) {
            return Likeness::Different;
        }
        let is_relative = |entry: &&Entry| {
            let is_root =
                lakes::local_root(stored).is_some_and(|root| root.key == entry.key && root.value == entry.value);
            let names_file = is_root || entry.key == "path" || entry.key.ends_with(".location");
            (names_file && std::path::Path::new(&entry.value).is_relative()) || entry.value.contains("${file:")
        };
        let elsewhere = |entry: &&Entry| wanted.entry(&entry.key).is_some_and(|twin| twin.base_dir != entry.base_dir);
        match stored.iter().filter(is_relative).find(elsewhere) {
            None => Likeness::Same,
            Some(entry) if self.has_moved(entry, wanted) => Likeness::Moved,
            Some(_) => Likeness::Different,
        }
    }

    /// Either the old folder is gone, or the warehouse now lies under the new one instead, as in a copied project.
    fn has_moved(&self, stored: &Entry, wanted: &Options) -> bool {
        let holds_warehouse = |entry: &Entry| self.warehouse.own_folder().starts_with(&entry.base_dir);
        !stored.base_dir.is_dir()
            || (!holds_warehouse(stored)
                && wanted
                    .entry(&stored.key)
                    .is_some_and(|twin| holds_warehouse(twin) && twin.resolved_path().is_ok_and(|path| path.exists())))
    }

    pub(super) fn create_catalog(&self, name: &Ident, if_exists: IfExists, options: &Options) -> Result<()> {
        if name.is(WAREHOUSE) || name.is(SYSTEM_DATABASE) || name.text.is_empty() {
            return Err(Error::new(format!("`{name}` cannot name a new catalog"))
                .hint("choose another name")
                .at(name.span));
        }
        if lakes::is_lake(options) { lakes::check(options) } else { connectors::check_catalog(options) }?;
        if let Some(client) = &self.client {
            client.check_lake(options)?;
        }
        let stored = self.warehouse.store.catalogs()?.into_iter().find(|(other, _)| name.is(other));
        match (stored.map(|(_, stored)| self.compare(&stored, options)), if_exists) {
            (Some(_), IfExists::Fail) => Err(Error::new(format!("the catalog `{name}` already exists"))
                .hint("write CREATE CATALOG IF NOT EXISTS to keep it, or CREATE OR REPLACE CATALOG to change it")
                .at(name.span)),
            (Some(Likeness::Same), _) => Ok(()),
            (Some(Likeness::Different), IfExists::Keep) => {
                tracing::warn!(
                    "the catalog `{name}` exists with different options, which stay; CREATE OR REPLACE CATALOG would change them"
                );
                Ok(())
            }
            _ => self.warehouse.store.put_catalog(&name.text, options),
        }
    }

    /// The database that a statement is to create or drop, as it is written.
    pub(super) fn database_ref(&self, database: &Name) -> Result<DatabaseRef> {
        match self.catalog_of_database(database)? {
            catalog if !self.warehouse.is_writable(&catalog)? => {
                Err(Error::new(format!("the catalog `{catalog}` is read-only"))
                    .hint(format!("databases are kept in `{WAREHOUSE}`, or in a lake"))
                    .at(database.span()))
            }
            _ if database.last.is(SYSTEM_DATABASE) => {
                Err(Error::new("the database `system` is Freshet's own").at(database.span()))
            }
            catalog => Ok(DatabaseRef::new(&catalog, &database.last.text)),
        }
    }

    pub(super) fn create_database(&self, name: &Name, if_exists: IfExists) -> Result<()> {
        let wanted = self.database_ref(name)?;
        match (pick(&self.warehouse.databases(wanted.catalog())?, &wanted.name), if_exists) {
            (None, _) => self.warehouse.create_database(&wanted).map_err(|error| error.at(name.span())),
            (Some(_), IfExists::Keep) => Ok(()),
            (Some(database), _) => Err(Error::new(format!("the database `{database}` already exists"))
                .hint("write CREATE DATABASE IF NOT EXISTS to keep it")
                .at(name.span())),
        }
    }

    pub(super) async fn drop(
        &mut self,
        kind: ObjectKind,
        name: &Name,
        may_be_absent: bool,
        cascade: bool,
    ) -> Result<()> {
        let (noun, existing, wanted) = match kind {
            ObjectKind::Catalog => ("catalog", self.catalog_names()?, name.to_string()),
            ObjectKind::Pipeline => (
                "pipeline",
                self.warehouse.store.pipelines()?.into_iter().map(|entry| entry.name).collect(),
                self.pipeline_named(name).map_or_else(|_| name.to_string(), |entry| entry.name),
            ),
            ObjectKind::Database => {
                ("database", self.warehouse.databases(self.database_ref(name)?.catalog())?, name.last.text.clone())
            }
            ObjectKind::Table | ObjectKind::View => match self.table_ref(name) {
                Ok(table) if kind == ObjectKind::View => {
                    let views = self.warehouse.store.views()?.into_iter().map(|(view, _)| view);
                    (
                        "view",
                        views.filter(|view| view.parent() == table.parent()).map(|view| view.table).collect(),
                        table.table,
                    )
                }
                Ok(table) if self.warehouse.store.view(&table)?.is_some() => {
                    return Err(is_a_view(&table).at(name.span()));
                }
                Ok(table) => {
                    // A pipeline that waits for its source has yet to create its table.
                    let sinks = self.warehouse.store.pipelines()?.into_iter().map(|entry| entry.sink);
                    let awaited = sinks.filter(|sink| sink.key() == table.key()).map(|sink| sink.table);
                    ("table", self.warehouse.tables(&table.parent())?.into_iter().chain(awaited).collect(), table.table)
                }
                Err(_) if may_be_absent && self.lacks_database_of(name)? => return Ok(()),
                Err(error) => return Err(error),
            },
        };
        let Some(found) = pick(&existing, &wanted) else {
            let error = Error::new(format!("the {noun} `{name}` does not exist")).at(name.span());
            return if may_be_absent {
                Ok(())
            } else {
                Err(error.hint(format!("write IF EXISTS, or name one of {}", some_of(&existing))))
            };
        };
        match kind {
            ObjectKind::Catalog if found == WAREHOUSE => {
                Err(Error::new("the built-in catalog cannot be dropped").at(name.span()))
            }
            ObjectKind::Catalog => {
                self.check_nothing_writes_to(found).map_err(|error| error.at(name.span()))?;
                if self.catalog == *found {
                    (self.catalog, self.database) = (WAREHOUSE.into(), DEFAULT_DATABASE.into());
                }
                self.warn_of_readers(found, |source| source.split('.').next() == Some(found))?;
                self.warehouse.store.remove_catalog(found)
            }
            ObjectKind::Pipeline => self.drop_pipeline(found).await,
            ObjectKind::Database => {
                let database = DatabaseRef { name: found.clone(), ..self.database_ref(name)? };
                self.drop_database(&database, cascade).await.map_err(|error| error.at(name.span()))
            }
            ObjectKind::Table | ObjectKind::View => self.drop_table(&self.table_ref(name)?).await,
        }
    }

    fn lacks_database_of(&self, table: &Name) -> Result<bool> {
        let (catalog, database) = match &table.qualifiers[..] {
            [database] if pick(&self.catalog_names()?, &database.text).is_none() => (&self.catalog, database),
            [catalog, database] => (&catalog.text, database),
            _ => return Ok(false),
        };
        match pick(&self.warehouse.writable_catalogs()?, catalog).filter(|_| !database.is(SYSTEM_DATABASE)) {
            Some(catalog) => Ok(self.warehouse.database(catalog, &database.text)?.is_none()),
            None => Ok(false),
        }
    }

    /// Dropping a lake forgets where it is, and leaves its tables.
    fn check_nothing_writes_to(&self, catalog: &str) -> Result<()> {
        let store = &self.warehouse.store;
        let sinks = store.pipelines()?.into_iter().map(|entry| entry.sink);
        let tables = sinks.chain(store.dynamic_tables()?.into_iter().map(|table| table.name));
        let tables = tables.chain(store.views()?.into_iter().map(|(name, _)| name));
        let kept: Vec<_> = tables.filter(|table| table.parent().catalog() == catalog).collect();
        if kept.is_empty() {
            return Ok(());
        }
        Err(Error::new(format!(
            "the catalog `{catalog}` still has pipelines, dynamic tables or views: {}",
            some_of(kept)
        ))
        .hint("drop those first; DROP PIPELINE leaves its table's rows"))
    }

    fn warn_of_readers(&self, dropped: &str, reads: impl Fn(&str) -> bool) -> Result<()> {
        let readers: Vec<_> = self
            .warehouse
            .store
            .pipelines()?
            .into_iter()
            .filter(|entry| reads(&entry.source) || entry.source.split(", ").any(&reads))
            .map(|entry| entry.name)
            .collect();
        if !readers.is_empty() {
            tracing::warn!(
                "`{dropped}` is read by {}; their tables keep their rows, and they cannot start until it exists again",
                some_of(readers)
            );
        }
        Ok(())
    }

    async fn drop_pipeline(&self, name: &str) -> Result<()> {
        if !self.warehouse.is_rehearsal() {
            self.suspend(name).await?;
            self.release_source(name).await?;
            connectors::release(&self.identity(name)).await?;
            if let Some(entry) = self.warehouse.store.pipeline(name)? {
                self.drop_internal(&entry).await?;
            }
        }
        let dropped = self.warehouse.store.pipeline(name)?;
        self.warehouse.store.remove_pipeline(name)?;
        let Some(sink) = dropped.map(|entry| entry.sink) else { return Ok(()) };
        // A mirror ends with its last pipeline.
        let (database, table) = (sink.parent(), sink.table);
        let others = self.warehouse.store.pipelines()?.into_iter().filter(|entry| entry.sink.parent() == database);
        let others = others.map(|entry| entry.sink.table.to_lowercase()).collect();
        self.end_mirrors(&database.stored(), |mirror| {
            mirror.tables.contains(&table.to_lowercase()) && mirror.tables.is_disjoint(&others)
        })
    }

    /// For one whose sink is dropped. A table takes the positions with it, and a topic stays.
    async fn drop_pipeline_and_positions(&self, pipeline: &PipelineEntry) -> Result<()> {
        let topic = if self.warehouse.is_rehearsal() { Ok(None) } else { self.topic_of(pipeline).await };
        self.drop_pipeline(&pipeline.name).await?;
        let forgotten = async { if let Some(mut topic) = topic? { topic.forget().await } else { Ok(()) } };
        if let Err(error) = forgotten.await {
            let (name, cause) = (&pipeline.name, error.message());
            tracing::warn!("{name}: its positions stay in Kafka, for any pipeline of this name: {cause}");
        }
        Ok(())
    }

    async fn drop_table(&self, table: &TableRef) -> Result<()> {
        for pipeline in self.warehouse.store.pipelines()?.iter().filter(|pipeline| pipeline.sink.key() == table.key()) {
            self.drop_pipeline_and_positions(pipeline).await?;
        }
        self.warn_of_readers(&table.to_string(), |source| types::same_name(source, &table.to_string()))?;
        self.warn_of_views_over(table)?;
        self.forget_dynamic(table).await?;
        match self.warehouse.store.declared_table(table)? {
            Some(_) => self.warehouse.store.remove_declared_table(table),
            None if self.warehouse.store.view(table)?.is_some() => self.warehouse.store.remove_view(table),
            None => self.warehouse.drop_table(table).await,
        }
    }

    async fn drop_database(&mut self, database: &DatabaseRef, cascade: bool) -> Result<()> {
        if database.name == DEFAULT_DATABASE {
            return Err(Error::new("the database `default` cannot be dropped").hint("drop its tables instead"));
        }
        let tables = self.warehouse.tables(database)?;
        if !tables.is_empty() && !cascade {
            return Err(Error::new(format!("the database `{database}` still has tables: {}", some_of(&tables)))
                .hint("add CASCADE to drop them too"));
        }
        self.end_mirrors(&database.stored(), |_| true)?;
        let mut pipelines = self.warehouse.store.pipelines()?;
        pipelines.retain(|entry| entry.sink.parent() == *database);
        // Stopped together, they wait for another process only once.
        let running = pipelines.iter().filter(|_| !self.warehouse.is_rehearsal());
        futures::future::try_join_all(running.map(|entry| self.suspend(&entry.name)).collect::<Vec<_>>()).await?;
        for entry in &pipelines {
            self.drop_pipeline_and_positions(entry).await?;
        }
        for table in tables {
            self.drop_table(&database.table(table)).await?;
        }
        if DatabaseRef::new(&self.catalog, &self.database) == *database {
            self.database = DEFAULT_DATABASE.into();
        }
        self.warehouse.drop_database(database)
    }
}
