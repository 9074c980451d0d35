//! `DROP`.

use freshet_api::{Error, Result, error::some_of, types};

use super::{Session, tables::create::is_a_view};
use crate::{
    catalog::{
        DEFAULT_DATABASE, DatabaseRef, SYSTEM_DATABASE, TableRef, WAREHOUSE, connectors, pipelines::PipelineEntry,
        warehouse::pick,
    },
    pipeline::rejected,
    sql::ast::{Name, ObjectKind},
};

impl Session {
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
        self.drop_rejected(table).await?;
        match self.warehouse.store.declared_table(table)? {
            Some(_) => self.warehouse.store.remove_declared_table(table),
            None if self.warehouse.store.view(table)?.is_some() => self.warehouse.store.remove_view(table),
            None => self.warehouse.drop_table(table).await,
        }
    }

    /// A new table of the name reads those records again, and would otherwise replay them too.
    async fn drop_rejected(&self, sink: &TableRef) -> Result<()> {
        let name = sink.rejected();
        // The name may be too long for a table.
        let stored = self.warehouse.open_table(&name).await.ok().flatten();
        if stored.is_some_and(|stored| stored.definition.columns.starts_with(&rejected::columns())) {
            Box::pin(self.drop_table(&name)).await?;
            tracing::info!("{name}: dropped with its table");
        }
        Ok(())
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
