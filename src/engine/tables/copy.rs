//! A one-time fill: a query's rows go into a table in one commit.

use std::sync::Arc;

use freshet_api::{
    Error, Result,
    change::check_key,
    sink::{Outcome, Sink},
    types,
};
use freshet_kafka::{KafkaSink, SinkSettings};

use super::{
    create::definition,
    staging::{reads_other_version, whole_files},
};
use crate::{
    catalog::TableRef,
    engine::{
        Rows, Session,
        fill::{Attempt, Fill, Target},
        keys::query_key,
        resolve::Relation,
        select::{Reading, netting_recipe, start},
        session::Report,
    },
    pipeline::{
        note::{self, Note},
        options::SinkKind,
        recipe::{Recipe, check_targets, new_table_columns},
        supervisor::count,
    },
    query::{Planned, Planner, conform, relabel},
};

impl Session {
    pub(in crate::engine) async fn copy(
        &self,
        fill: &Fill,
        mut target: Target,
        mut relations: Vec<Relation>,
    ) -> Result<Attempt> {
        let replaced =
            target.stored.as_ref().and_then(|stored| stored.table.as_ref()).filter(|_| target.overwrite.is_some());
        if replaced.is_some_and(|table| reads_other_version(&relations, table)) {
            return Ok(Attempt::Raced);
        }
        let (mut planner, mut key) = (self.planner()?, fill.declared_key());
        let declared_key = if fill.query().is_none() { key.clone() } else { Vec::new() };
        let reading = Reading { key: &declared_key, ..Reading::strict(&target.options) };
        if let (None, [source]) = (fill.query(), &relations[..]) {
            key = self.key_of_copy(fill, source, &target.options).await?;
        }
        let by_key = self.query_by_key(&mut planner, fill, &target, &relations).await?;
        let planned = match fill.query() {
            Some(_) if let Some((planned, query_key)) = by_key => {
                key = query_key;
                planned
            }
            Some(query) => {
                let views = self.views(&mut planner, query, relations, reading).await?;
                planner.plan(query, views, target.filled.is_some()).await?
            }
            None => Planned::new(self.view(&mut planner, relations.remove(0), fill.added(), reading).await?, &[]),
        };
        let output = planned.columns.clone();
        let (rows, plan) = start(&planner, planned, fill.query()).await?;
        if let Some(filled) = &target.filled {
            check_targets(filled, &output, fill.query())?;
        }
        if let Some(spec) = fill.spec() {
            let definition = definition(spec, new_table_columns(&output, &fill.declared(), fill.query())?, &key)?;
            if let Some(stored) = &target.stored {
                if stored.table.as_ref().is_some_and(|table| table.version() == 0) {
                    tracing::warn!(
                        "{}: the table exists, so nothing is copied, though it was never written to; if an earlier copy was cut short, DROP TABLE it",
                        fill.sink
                    );
                } else {
                    tracing::info!("{}: the table exists, so nothing is copied", fill.sink);
                }
                return Ok(Attempt::Done(None));
            }
            if target.write.sink == SinkKind::Kafka {
                if self.warehouse.store.declared_table(&fill.sink)?.is_some() {
                    tracing::info!("{}: the table exists, so nothing is copied", fill.sink);
                    return Ok(Attempt::Done(None));
                }
                target.key.clone_from(&definition.key);
                target.topic()?.iter().try_for_each(|topic| topic.check(&definition.columns, &definition.key))?;
                self.declare_sink(fill, &definition)?;
            } else if target.write.sink != SinkKind::Blackhole {
                let Some(created) = self.warehouse.create_table(&fill.sink, &definition).await? else {
                    return Ok(Attempt::Raced);
                };
                target.stored = Some(created);
            }
            target.columns = definition.columns;
        }
        if self.warehouse.is_rehearsal() {
            let mut report = Report::default();
            report.add("one-time insert", &fill.sink);
            report.add_columns(&target.columns);
            report.add_plan(&plan);
            return Ok(Attempt::Done(Some(report.into_rows())));
        }
        // A retry could repeat a commit that has landed, or find the new table and take it for filled.
        let Some(written) = self.write_once(rows, target, &fill.sink).await.map_err(Error::permanent)? else {
            return Ok(Attempt::Raced);
        };
        self.count_changed(written);
        tracing::info!("{}: {} inserted", fill.sink, count(written, "row"));
        Ok(Attempt::Done(None))
    }

    /// A query that a pipeline could run over a change stream, into a table with a key, gives what that pipeline
    /// would: the table's key finds the rows, even if the source names none. Returns that key too.
    async fn query_by_key(
        &self,
        planner: &mut Planner,
        fill: &Fill,
        target: &Target,
        relations: &[Relation],
    ) -> Result<Option<(Planned, Vec<String>)>> {
        let (Some(query), [Relation::Outside(origin)]) = (fill.query(), relations) else { return Ok(None) };
        let mut key =
            target.stored.as_ref().map_or_else(|| fill.declared_key(), |stored| stored.definition.key.clone());
        key.retain(|name| target.filled.as_ref().is_none_or(|filled| types::has_name(filled, name)));
        let input = Arc::new(self.input(origin.clone(), &target.options, &[], &self.settings.zone()?)?);
        if key.is_empty() || !input.is_change_stream() {
            return Ok(None);
        }
        let mut recipe =
            Recipe { query: Some(query.clone()), targets: target.filled.clone(), ..netting_recipe(input).await? };
        let Ok(Some(transform)) = recipe.transform(&recipe.input.raw_columns(&recipe.source_columns)).await else {
            return Ok(None);
        };
        if target.filled.is_none() {
            key = query_key(&recipe, &transform, key);
        }
        (recipe.keys.table, recipe.keys.is_declared) = (key.clone(), true);
        let filled =
            target.filled.iter().flatten().filter_map(|name| Some(types::find(&target.columns, name)?.1.clone()));
        let names: Vec<_> = transform.output.iter().map(|column| &**column.name()).collect();
        Ok(Some((Planned::new(self.netted(planner, recipe, &filled.collect()).await?, &names), key)))
    }

    /// Writes the rows in one transaction, and returns their number.
    async fn publish_once(&self, mut rows: Rows, target: &Target, topic: SinkSettings) -> Result<u64> {
        if target.overwrite.is_some() {
            return Err(Error::new("a Kafka topic cannot be overwritten").hint("write INSERT INTO"));
        }
        topic.check(&target.columns, &target.key)?;
        let (zone, name) = (self.settings.zone()?, format!("once-{}", uuid::Uuid::new_v4().simple()));
        let mut sink = KafkaSink::new(topic, target.columns.clone(), target.key.clone(), &name, zone.clone());
        sink.claim().await?;
        sink.restore().await?;
        let names = target.filled.clone().unwrap_or_else(|| rows.columns().to_vec());
        let (mut writer, mut written) = (sink.writer(self.shared.supervisor.memory.per_writer()), 0);
        while let Some(batch) = rows.next_batch().await? {
            let batch = conform(&relabel(&batch, &names)?, &target.columns, &zone)?;
            check_key(&batch, &target.key).map_err(Error::new)?;
            written += batch.num_rows() as u64;
            writer.write(batch).await?;
        }
        writer.finish().await?;
        if note::commit(&mut sink, target.columns.clone(), &mut Note::default()).await? == Outcome::Fenced {
            return Err(
                Error::new("the transaction was given up, and nothing was written").hint("run the statement again")
            );
        }
        if let Err(error) = sink.forget().await {
            tracing::warn!("the rows are written, and a record of that stays behind: {}", error.message());
        }
        Ok(written)
    }

    /// Returns the number of rows, or `None` if the table changed meanwhile and nothing was inserted.
    async fn write_once(&self, mut rows: Rows, target: Target, name: &TableRef) -> Result<Option<u64>> {
        if let Some(topic) = target.topic()? {
            return self.publish_once(rows, &target, topic).await.map(Some);
        }
        let (zone, table) = (self.settings.zone()?, target.stored.and_then(|stored| stored.table));
        let mut staging = table
            .map(|table| self.staging(name, table, target.write.compression).map(|staging| self.upserting(staging)))
            .transpose()?;
        let is_new = target.filled.is_none();
        let (names, mut written) = (target.filled.unwrap_or_else(|| rows.columns().to_vec()), 0);
        while let Some(batch) = rows.next_batch().await? {
            let batch = target
                .overwrite
                .iter()
                .try_fold(relabel(&batch, &names)?, |batch, overwrite| overwrite.complete(&batch))?;
            written += batch.num_rows() as u64;
            match &mut staging {
                Some(staging) => staging.write(&batch).await?,
                None => drop(conform(&batch, &target.columns, &zone)?),
            }
        }
        let Some(mut staging) = staging else { return Ok(Some(written)) };
        let replaced = match &target.overwrite {
            Some(overwrite) => {
                Some(whole_files(&overwrite.replaced(staging.stored_files().await?, staging.files().await?)?))
            }
            None => None,
        };
        match (staging.commit("WRITE", replaced).await?, is_new) {
            (Outcome::Committed, _) => Ok(Some(written)),
            (Outcome::Fenced, false) => Ok(None),
            (Outcome::Fenced, true) => Err(Error::new("the new table was changed before its rows were inserted")
                .hint("drop it, and run the statement again")),
        }
    }
}
