//! `UPDATE`, `DELETE` and `TRUNCATE`. One query finds the matching rows by their place, so its expressions run once.

use std::{collections::BTreeMap, sync::Arc};

use arrow::{
    array::{AsArray, RecordBatch},
    datatypes::{DataType, FieldRef, Fields, Int64Type},
};
use datafusion::{catalog::TableProvider, datasource::empty::EmptyTable};
use freshet_api::{Error, Options, Result, sink::Outcome, types};
use freshet_table::{DataFile, Doom, Doomed, Table, Turn};
use roaring::RoaringBitmap;

use super::{
    create::is_a_view,
    staging::{Staging, reads_other_version, whole_files},
};
use crate::{
    catalog::{TableRef, warehouse::Stored},
    engine::{
        Session,
        fill::find_columns,
        inspect::show::spec_of,
        resolve::Existing,
        select::{Reading, start},
    },
    pipeline::{options::WriteOptions, supervisor::count},
    query::relabel,
    scan::StoredScan,
    sql::{
        TableUse,
        ast::{Modify, Name},
    },
};

/// The matching rows, by the index of their file.
#[derive(Default)]
struct Matches(BTreeMap<i64, RoaringBitmap>);

impl Matches {
    /// `rows` start with their ids.
    fn add(&mut self, rows: &RecordBatch) {
        let ids = |column: usize| rows.column(column).as_primitive::<Int64Type>().values().iter();
        for (file, row) in ids(0).zip(ids(1)) {
            self.0.entry(*file).or_default().insert(*row as u32);
        }
    }

    fn doomed(self, files: &[DataFile]) -> Doomed {
        let mut doomed = Doomed::default();
        self.0.into_iter().for_each(|(file, rows)| doomed.add(&files[file as usize].path, Doom::Rows(rows)));
        doomed
    }
}

impl Session {
    /// A table that a statement is to change.
    pub(in crate::engine) async fn stored(&self, name: &Name) -> Result<(TableRef, Stored)> {
        let table = self.table_ref(name)?;
        match self.required(&table).await.map_err(|error| error.at(name.span()))? {
            Existing::Stored(stored) => Ok((table, *stored)),
            Existing::View => Err(is_a_view(&table).at(name.span())),
            Existing::Declared(_) => {
                Err(Error::new(format!("`{table}` is only declared, and holds no rows to change"))
                    .hint("CREATE OR REPLACE TABLE changes its definition")
                    .at(name.span()))
            }
        }
    }

    fn replacing(&self, name: &TableRef, table: Table) -> Result<Staging> {
        table.check_replaceable()?;
        let options = WriteOptions::new(&spec_of(&table.definition()).options)?;
        self.staging(name, table, options.compression)
    }

    pub(in crate::engine) async fn truncate(&self, written: &Name) -> Result<()> {
        loop {
            let (name, stored) = self.stored(written).await?;
            let Some(mut table) = stored.table.filter(|_| !self.warehouse.is_rehearsal()) else { return Ok(()) };
            table.give_turn(table.take_turn().await);
            table.catch_up().await?;
            let files = whole_files(&table.files().await?);
            if self.replacing(&name, table)?.commit("TRUNCATE", Some(files)).await? == Outcome::Committed {
                self.note_backfill(written).await;
                return self.warn_of_lost_results(&name).await;
            }
        }
    }

    async fn warn_of_lost_results(&self, emptied: &TableRef) -> Result<()> {
        for entry in self.warehouse.store.pipelines()?.iter().filter(|entry| entry.sink.key() == emptied.key()) {
            if self.internal_of(entry).await?.exists() {
                tracing::warn!(
                    "{}: from now on it writes only the rows of its result that change; RESNAPSHOT writes all again",
                    entry.name
                );
            }
        }
        Ok(())
    }

    /// Once a writer has overtaken it, the statement has writers wait.
    pub(in crate::engine) async fn modify(&self, statement: Modify) -> Result<()> {
        let (statement, mut turn) = (Modify { matches: self.bind(statement.matches)?, ..statement }, None);
        while let Some(overtaken) = self.try_modify(&statement, turn.take()).await? {
            turn = overtaken.take_turn().await;
        }
        self.note_backfill(&statement.table).await;
        Ok(())
    }

    /// Returns the table if the statement has to start again.
    async fn try_modify(&self, statement: &Modify, turn: Option<Arc<Turn>>) -> Result<Option<Table>> {
        let Modify { table: name, assigned: written, matches: query } = statement;
        let (table_name, stored) = self.stored(name).await?;
        let Stored { definition, mut table } = self.held(stored).await?;
        let assigned = find_columns(&definition.columns, written)?;
        if let Some(column) = written.iter().find(|column| types::has_name(&definition.key, &column.text)) {
            return Err(Error::new(format!("the key column `{column}` cannot be updated"))
                .hint("INSERT the rows under their new key, and DELETE the old ones")
                .at(column.span));
        }
        table.iter_mut().for_each(|table| table.give_turn(turn.clone()));
        let (is_target, mut relations) =
            (|used: &TableUse| used.scope.is_none() && used.name.span() == name.span(), Vec::new());
        for other in query.leaves().into_iter().filter(|other| !is_target(other)) {
            relations.push(self.resolve_use(other).await?);
        }
        let (files, scanned): (_, Arc<dyn TableProvider>) = match &mut table {
            Some(own) if reads_other_version(&relations, own) => return Ok(table),
            Some(own) => (own.files().await?, Arc::new(StoredScan::new(own.clone(), true).await?)),
            None => (Vec::new(), planned_table(&definition.columns)),
        };
        let none = Options::default();
        let (mut planner, mut views, mut relations) = (self.planner()?, Vec::new(), relations.into_iter());
        let own = planner.scan(&table_name.to_string(), scanned)?;
        for used in query.leaves() {
            views.push(match (!is_target(used)).then(|| relations.next()).flatten() {
                Some(relation) => self.view(&mut planner, relation, &[], Reading::strict(&none)).await?,
                None => own.clone(),
            });
        }
        let (mut rows, _) = start(&planner, planner.plan(query, views, false).await?, Some(query)).await?;
        let Some(table) = table.filter(|_| !self.warehouse.is_rehearsal()) else { return Ok(None) };
        let (mut staging, mut matches, mut matched) =
            (self.replacing(&table_name, table.clone())?, Matches::default(), 0);
        while let Some(batch) = rows.next_batch().await? {
            matches.add(&batch);
            matched += batch.num_rows() as u64;
            if !assigned.is_empty() {
                staging.write(&updated(&batch, &definition.columns, &assigned)?).await?;
            }
        }
        let (operation, done) = if assigned.is_empty() { ("DELETE", "deleted") } else { ("UPDATE", "updated") };
        if staging.commit(operation, Some(matches.doomed(&files))).await? == Outcome::Fenced {
            return Ok(Some(table));
        }
        self.count_changed(matched);
        tracing::info!("{table_name}: {} {done}", count(matched, "row"));
        Ok(None)
    }
}

/// Stands for a table that `check` has not created.
fn planned_table(columns: &Fields) -> Arc<dyn TableProvider> {
    let ids = [Modify::FILE, Modify::ROW].map(|name| types::nullable(name, DataType::Int64));
    let columns = ids.into_iter().chain(types::relaxed(columns).iter().cloned()).collect();
    Arc::new(EmptyTable::new(types::schema(&columns)))
}

/// The new rows, out of `matches` with their two ids, the table's `columns`, and a value for each of `assigned`.
fn updated(matches: &RecordBatch, columns: &Fields, assigned: &[String]) -> Result<RecordBatch> {
    let source = |(index, column): (usize, &FieldRef)| {
        2 + assigned
            .iter()
            .position(|name| types::same_name(name, column.name()))
            .map_or(index, |value| columns.len() + value)
    };
    let picked = matches.project(&columns.iter().enumerate().map(source).collect::<Vec<_>>())?;
    relabel(&picked, columns.iter().map(|column| column.name()))
}
