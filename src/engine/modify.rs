//! `UPDATE`, `DELETE` and `TRUNCATE`. One query finds the matching rows by their place, so its expressions run once,
//! and each file that holds one is written again without it.

use std::{collections::BTreeMap, sync::Arc};

use arrow::{
    array::{AsArray, BooleanArray, RecordBatch},
    compute::filter_record_batch,
    datatypes::Int64Type,
};
use freshet_api::{Error, Result, sink::Outcome, types};
use freshet_delta::{DataFile, Table};
use futures::TryStreamExt;

use super::{
    Session,
    fill::find_columns,
    resolve::Existing,
    select::{Reading, start},
    show::spec_of,
    staging::{Staging, reads_other_version},
};
use crate::{
    catalog::{TableRef, warehouse::Stored},
    pipeline::{options::WriteOptions, supervisor::count},
    query::relabel,
    scan::DeltaScan,
    sql::ast::{Modify, Name},
};

/// For each file with a match, a bit for each of its rows up to the last that matches.
#[derive(Default)]
struct Matches(BTreeMap<usize, Vec<u64>>);

impl Matches {
    /// `rows` start with their ids.
    fn add(&mut self, rows: &RecordBatch) {
        let ids =
            |column: usize| rows.column(column).as_primitive::<Int64Type>().values().iter().map(|id| *id as usize);
        for (file, row) in ids(0).zip(ids(1)) {
            let words = self.0.entry(file).or_default();
            words.resize(words.len().max(row / 64 + 1), 0);
            words[row / 64] |= 1 << (row % 64);
        }
    }

    /// Stages the other rows of the files with a match, and returns those files.
    async fn stage_the_rest(&self, staging: &mut Staging) -> Result<Vec<DataFile>> {
        let (files, mut replaced) = (staging.table.files().await?, Vec::new());
        for (file, words) in self.0.iter().map(|(index, words)| (&files[*index], words)) {
            let (mut batches, mut first) = (Box::pin(staging.table.rows(file, None).await?), 0);
            while let Some(rows) = batches.try_next().await? {
                let stays = |row: usize| words.get(row / 64).is_none_or(|word| word & (1 << (row % 64)) == 0);
                let kept = BooleanArray::from((first..first + rows.num_rows()).map(stays).collect::<Vec<_>>());
                first += rows.num_rows();
                staging.write(&filter_record_batch(&rows, &kept)?).await?;
            }
            replaced.push(file.clone());
        }
        Ok(replaced)
    }
}

impl Session {
    /// A Delta table that a statement is to change.
    pub(super) async fn stored(&self, name: &Name) -> Result<(TableRef, Stored)> {
        let table = self.table_ref(name)?;
        match self.required(&table).await.map_err(|error| error.at(name.span()))? {
            Existing::Stored(stored) => Ok((table, *stored)),
            Existing::Declared(_) => {
                Err(Error::new(format!("`{table}` is only declared, and holds no rows to change"))
                    .hint("CREATE OR REPLACE TABLE changes its definition")
                    .at(name.span()))
            }
        }
    }

    fn replacing(&self, table: Table) -> Result<Staging> {
        table.check_replaceable()?;
        let options = WriteOptions::new(&spec_of(&table.definition()).options)?;
        self.staging(table, options.compression)
    }

    pub(super) async fn truncate(&self, name: &Name) -> Result<()> {
        loop {
            let Some(table) = self.stored(name).await?.1.table.filter(|_| !self.warehouse.is_rehearsal()) else {
                return Ok(());
            };
            let mut staging = self.replacing(table)?;
            let files = staging.table.files().await?;
            if staging.commit("TRUNCATE", Some(&files)).await? == Outcome::Committed {
                return Ok(());
            }
        }
    }

    pub(super) async fn modify(&self, statement: &Modify) -> Result<()> {
        while self.try_modify(statement).await? == Outcome::Fenced {}
        Ok(())
    }

    async fn try_modify(&self, Modify { table: name, assigned, matches: query }: &Modify) -> Result<Outcome> {
        let (table_name, stored) = self.stored(name).await?;
        let assigned = find_columns(&stored.definition.columns, assigned)?;
        // A table that `check` has only planned has no files to look into.
        let Some(mut table) = stored.table else { return Ok(Outcome::Committed) };
        let mut relations = Vec::new();
        for other in query.tables.iter().filter(|other| other.name.span() != name.span()) {
            relations.push(self.resolve(&other.name, &other.hint).await?);
        }
        if reads_other_version(&relations, &table) {
            return Ok(Outcome::Fenced);
        }
        let (mut planner, mut views) = (self.planner()?, Vec::new());
        let own = planner.scan(&table_name.to_string(), Arc::new(DeltaScan::new(&mut table, true).await?))?;
        let mut relations = relations.into_iter();
        for used in &query.tables {
            views.push(match (used.name.span() != name.span()).then(|| relations.next()).flatten() {
                Some(relation) => {
                    self.view(&mut planner, relation, &[], Reading { options: &Default::default(), strict: true })
                        .await?
                }
                None => own.clone(),
            });
        }
        let (mut rows, _) = start(&planner, planner.plan(query, views, false).await?, Some(query)).await?;
        if self.warehouse.is_rehearsal() {
            return Ok(Outcome::Committed);
        }
        let (mut staging, mut matches, mut matched) = (self.replacing(table)?, Matches::default(), 0);
        while let Some(batch) = rows.next_batch().await? {
            matches.add(&batch);
            matched += batch.num_rows() as u64;
            if !assigned.is_empty() {
                staging.write(&updated(&batch, &stored.definition.columns, &assigned)?).await?;
            }
        }
        let replaced = matches.stage_the_rest(&mut staging).await?;
        let (operation, done) = if assigned.is_empty() { ("DELETE", "deleted") } else { ("UPDATE", "updated") };
        let outcome = staging.commit(operation, Some(&replaced)).await?;
        if outcome == Outcome::Committed {
            tracing::info!("{table_name}: {} {done}", count(matched, "row"));
        }
        Ok(outcome)
    }
}

/// The new rows, out of `matches` with their two ids, the table's `columns`, and a value for each of `assigned`.
fn updated(matches: &RecordBatch, columns: &arrow::datatypes::Fields, assigned: &[String]) -> Result<RecordBatch> {
    let source = |(index, column): (usize, &arrow::datatypes::FieldRef)| {
        2 + assigned
            .iter()
            .position(|name| types::same_name(name, column.name()))
            .map_or(index, |value| columns.len() + value)
    };
    let picked = matches.project(&columns.iter().enumerate().map(source).collect::<Vec<_>>())?;
    relabel(&picked, columns.iter().map(|column| column.name()))
}
