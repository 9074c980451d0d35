//! Moves a flow on to another schema.

use std::sync::Arc;

use arrow::datatypes::Fields;
use freshet_api::{Error, Result, error::some_of, progress::Advance, shape::Shape, types::widen};

use super::{Break, Flow};
use crate::{
    catalog::history::SchemaChange,
    pipeline::{
        evolve::{Evolved, evolve},
        options::BEHAVIOR,
        process::Sighting,
        recipe::Stage,
        source_tables::{Carrier, Implied, SourceTable, SourceTables},
    },
};

impl Flow<'_> {
    /// Moves to the stage `next`, unless the table turns out to hold a value that rules it out. In that case the
    /// current stage has learned of the value, and must be tried again.
    pub(super) async fn adopt(&mut self, next: &Arc<Stage>, source: Option<&str>) -> Result<bool, Break> {
        if Arc::ptr_eq(next, &self.stage) {
            return Ok(true);
        }
        let changes = widen::changes(&self.stage.columns, &next.columns);
        if changes.iter().any(|change| change.from.is_some()) {
            // Staged files have the old types, and only committed ones get rewritten.
            self.checkpoint().await?;
            for change in changes.iter().filter(|change| change.needs_exact_integers()) {
                if self.run.pipeline.sink.holds_wide_integers(&change.path).await? {
                    let mut shape = Shape::clone(&self.stage.shape);
                    if !shape.wide_integers.insert(change.path.clone()) {
                        return Err(Error::internal(format!("`{}` cannot become DOUBLE", change.path.join("."))).into());
                    }
                    self.stage = Arc::new(self.stage.with_shape(Arc::new(shape)));
                    return Ok(false);
                }
            }
        } else if !changes.is_empty() && self.matches_whole_rows() {
            self.checkpoint().await?;
        }
        for change in &changes {
            self.record(SchemaChange::new(change, source.map(String::from)));
        }
        self.stage = Arc::clone(next);
        Ok(true)
    }

    /// If so, the changes that wait were netted out by columns that must not change under them.
    fn matches_whole_rows(&self) -> bool {
        let recipe = &self.run.pipeline.recipe;
        recipe.merges() && recipe.keys.table.is_empty() && self.pending.rows_in > 0
    }

    /// The tables that follow this one, for a warning.
    fn followers(&self) -> String {
        let (store, sink) = (&self.run.pipeline.warehouse.store, &self.run.pipeline.entry.sink);
        let (mut pipelines, mut dynamic) =
            (store.pipelines().unwrap_or_default(), store.dynamic_tables().unwrap_or_default());
        pipelines.retain(|other| other.source.split(", ").any(|source| source == sink.to_string()));
        dynamic.retain(|other| other.source_columns.contains_key(&sink.key()));
        let followers = pipelines.into_iter().map(|other| other.sink);
        let followers: Vec<_> = followers.chain(dynamic.into_iter().map(|other| other.name)).collect();
        if followers.is_empty() { String::new() } else { format!("; the table is read by {}", some_of(followers)) }
    }

    fn record(&mut self, change: SchemaChange) {
        let name = &self.run.pipeline.entry.name;
        if self.run.pipeline.recipe.is_internal {
            return self.touch();
        }
        match (change.old_type.as_deref(), change.new_type.as_deref()) {
            (Some(old), Some("STRING")) if old != "STRING" => {
                tracing::warn!("{name}: {change}, since no other type holds all its values{}", self.followers())
            }
            _ => tracing::info!("{name}: {change}"),
        }
        self.outbox.iter_mut().for_each(|outbox| outbox.changes.push(change.clone()));
        self.touch();
    }

    /// The source table that a record speaks of as it is after that record, and how it has changed. `None` for a
    /// statement that does not concern the table.
    pub(super) fn consider(
        &self,
        tables: &SourceTables,
        carrier: Carrier,
        sighting: &Sighting,
    ) -> Result<Option<(SourceTable, Vec<Implied>)>> {
        let recipe = &self.run.pipeline.recipe;
        match sighting {
            Sighting::Heading(heading) => tables.meet(recipe, carrier, heading).map(Some),
            Sighting::Notice(notice) => Ok(tables.hear(recipe, carrier, notice)),
        }
    }

    /// What the table does about a record that shows a change of its source. An error means that it must stop there.
    pub(super) fn decide(&self, carrier: Carrier, sighting: &Sighting) -> Result<Option<Evolved>> {
        let pipeline = &self.run.pipeline;
        let Some((table, changes)) = self.consider(&self.tables, carrier, sighting)? else { return Ok(None) };
        let sink = pipeline.entry.sink.to_string();
        let evolved = evolve((&pipeline.recipe, &self.stage, &sink), &self.tables, table, &changes)?;
        self.check_columns(&evolved.columns.clone().into()).map(|()| Some(evolved))
    }

    /// Refuses new columns that the table's format cannot take.
    pub(super) fn check_columns(&self, columns: &Fields) -> Result<()> {
        if *columns == self.stage.columns {
            return Ok(());
        }
        self.run.pipeline.sink.check_columns(columns).map_err(|error| {
            let cure = error.cure().map(|cure| format!("{cure}; or ")).unwrap_or_default();
            error.hint(format!("{cure}keep the table's columns with '{}' = 'ignore'", BEHAVIOR.key))
        })
    }

    /// Carries a decision out, together with the move to the positions `advance`.
    pub(super) async fn follow(&mut self, evolved: Evolved, source: &str, advance: Advance) -> Result<(), Break> {
        let Evolved { shape, columns, edits, cleared, is_reloaded, history, warnings, source: table } = evolved;
        let columns = columns.into();
        let touches_rows =
            !edits.is_empty() || cleared.is_some() || !freshet_table::only_adds(&self.stage.columns, &columns);
        if touches_rows || self.matches_whole_rows() {
            self.checkpoint().await?;
        }
        let (name, recipe) = (self.run.pipeline.entry.name.clone(), Arc::clone(&self.run.pipeline.recipe));
        warnings.iter().for_each(|warning| tracing::warn!("{name}: {warning}"));
        for change in history {
            self.record(SchemaChange { source: Some(source.into()), ..change });
        }
        self.tables.put(table);
        let stage = recipe.stage_after(&self.stage.with_columns(columns), Arc::new(shape)).await?;
        self.stage = Arc::new(stage.with_lore(&self.tables));
        let remembered = self.tables.save()?;
        self.advance(remembered.into_iter().chain(advance).collect());
        self.pending.is_reloading |= is_reloaded;
        cleared.into_iter().for_each(|rows| self.run.pipeline.sink.clear(rows));
        // The rows that come again are committed with the removal of the old ones.
        if touches_rows && !is_reloaded {
            self.touch();
            self.checkpoint_with(edits).await?;
        }
        Ok(())
    }
}
