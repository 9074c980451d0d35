//! `ALTER TABLE`.

use std::sync::Arc;

use arrow::datatypes::Fields;
use freshet_api::{
    Error, Result,
    sink::{ColumnEdits, Outcome},
    types::{self, widen},
};
use freshet_table::Transaction;

use super::create::is_a_view;
use crate::{
    catalog::{
        TableRef,
        history::SchemaChange,
        warehouse::{Stored, pick},
    },
    engine::{Session, fill::find_columns, inspect::show::spec_of, resolve::Existing},
    pipeline::{input::physical_columns, options::WriteOptions},
    sql::ast::{Column, ColumnKind, Ident, IfExists, Name},
};

struct Alteration {
    operation: &'static str,
    columns: Fields,
    edits: ColumnEdits,
    history: Vec<SchemaChange>,
}

impl Session {
    async fn check_columns_are_own(&self, name: &Name) -> Result<()> {
        let (table, cure) = (self.table_ref(name)?, "ALTER DYNAMIC TABLE .. AS changes its query");
        self.refuse_if_dynamic(&table, "its columns are those of its query", cure)
            .await
            .map_err(|error| error.at(name.span()))
    }

    pub(in crate::engine) async fn add_columns(
        &self,
        name: &Name,
        columns: &[Column],
        if_exists: IfExists,
    ) -> Result<()> {
        self.check_columns_are_own(name).await?;
        let table = self.table_ref(name)?;
        loop {
            let existing = self.required(&table).await.map_err(|error| error.at(name.span()))?;
            let mut names: Vec<_> = match &existing {
                Existing::Stored(stored) => {
                    stored.definition.columns.iter().map(|column| column.name().clone()).collect()
                }
                Existing::Declared(spec) => spec.columns.iter().map(|column| column.name.text.clone()).collect(),
                Existing::View => return Err(is_a_view(&table).at(name.span())),
            };
            let mut new = Vec::new();
            for column in columns {
                match (pick(&names, &column.name.text), if_exists) {
                    (None, _) => new.push(column.clone()),
                    (Some(_), IfExists::Keep) => continue,
                    (Some(old), _) => {
                        return Err(Error::new(format!("`{table}` already has a column `{old}`"))
                            .hint("write ADD COLUMN IF NOT EXISTS to keep it")
                            .at(column.name.span));
                    }
                }
                names.push(column.name.text.clone());
            }
            let outcome = match existing {
                _ if new.is_empty() => Outcome::Committed,
                Existing::View => Outcome::Committed,
                Existing::Stored(stored) => self.add_stored_columns(&table, *stored, &new).await?,
                Existing::Declared(mut spec) => {
                    spec.columns.extend(new);
                    self.check_declared(&table, name, &spec).await?;
                    self.warehouse.store.put_declared_table(&table, &spec).map(|()| Outcome::Committed)?
                }
            };
            if outcome == Outcome::Committed {
                return Ok(());
            }
        }
    }

    async fn add_stored_columns(&self, name: &TableRef, stored: Stored, new: &[Column]) -> Result<Outcome> {
        if let Some(column) =
            new.iter().find(|column| !matches!(column.kind, ColumnKind::Physical { not_null: false, .. }))
        {
            return Err(Error::new(format!(
                "the column `{}` cannot be added: the rows that exist have no value for it",
                column.name
            ))
            .hint("add it with just a type, without NOT NULL, AS or METADATA")
            .at(column.name.span));
        }
        let before = &stored.definition.columns;
        let columns: Fields = before.iter().chain(&physical_columns(new)).cloned().collect();
        let history = widen::changes(before, &columns).iter().map(|change| SchemaChange::new(change, None)).collect();
        self.alter(
            name,
            stored,
            Alteration { operation: "ADD COLUMNS", columns, edits: ColumnEdits::default(), history },
        )
        .await
    }

    pub(in crate::engine) async fn drop_column(&self, table: &Name, column: &Ident, may_be_absent: bool) -> Result<()> {
        self.check_columns_are_own(table).await?;
        loop {
            let (name, stored) = self.stored(table).await?;
            if may_be_absent && types::find(&stored.definition.columns, &column.text).is_none() {
                return Ok(());
            }
            let (index, mut columns) = (plain_column(&stored, column)?, stored.definition.columns.to_vec());
            let history = vec![SchemaChange::dropped(&columns.remove(index))];
            if columns.iter().all(|column| {
                types::has_name(
                    stored.table.as_ref().map_or(&stored.definition.partition_by, |table| table.columns_in_log()),
                    column.name(),
                )
            }) {
                return Err(Error::new(format!("`{column}` is the last column of `{name}` that holds data"))
                    .hint("DROP TABLE instead")
                    .at(column.span));
            }
            let alteration = Alteration {
                operation: "DROP COLUMNS",
                columns: columns.into(),
                edits: ColumnEdits::default(),
                history,
            };
            if self.alter(&name, stored, alteration).await? == Outcome::Committed {
                return Ok(());
            }
        }
    }

    pub(in crate::engine) async fn rename_column(&self, table: &Name, column: &Ident, to: &Ident) -> Result<()> {
        self.check_columns_are_own(table).await?;
        loop {
            let (name, stored) = self.stored(table).await?;
            let (index, mut columns) = (plain_column(&stored, column)?, stored.definition.columns.to_vec());
            if types::find(&stored.definition.columns, &to.text).is_some_and(|(other, _)| other != index) {
                return Err(Error::new(format!("`{name}` already has a column `{to}`"))
                    .hint("choose another name")
                    .at(to.span));
            }
            let history = vec![SchemaChange::renamed(&columns[index], &to.text)];
            columns[index] = Arc::new(columns[index].as_ref().clone().with_name(&to.text));
            let edits =
                ColumnEdits { moves: vec![(to.text.clone(), Some(column.text.clone()))], backfills: Vec::new() };
            let alteration = Alteration { operation: "RENAME COLUMN", columns: columns.into(), edits, history };
            if self.alter(&name, stored, alteration).await? == Outcome::Committed {
                return Ok(());
            }
        }
    }

    async fn alter(&self, name: &TableRef, mut stored: Stored, alteration: Alteration) -> Result<Outcome> {
        let Alteration { operation, columns, edits, history } = alteration;
        let compression = WriteOptions::new(&spec_of(&stored.definition).options)?.compression;
        let before = std::mem::replace(&mut stored.definition.columns, columns);
        let Some(table) = stored.table.as_mut().filter(|_| !self.warehouse.is_rehearsal()) else {
            self.warehouse.rehearse_table(name, Some(&stored.definition));
            return Ok(Outcome::Committed);
        };
        let columns = &stored.definition.columns;
        let outcome = table
            .commit(Transaction { columns, edits: &edits, compression, ..Transaction::new(operation, &before) })
            .await?;
        if outcome == Outcome::Committed {
            self.warehouse.store.add_history(None, name, None, &history)?;
        }
        Ok(outcome)
    }
}

/// The index of a column that is neither a key nor a partition column.
fn plain_column(table: &Stored, column: &Ident) -> Result<usize> {
    let (columns, partitions) = (&table.definition.columns, &table.definition.partition_by);
    let sources = partitions.iter().map(|name| freshet_storage::partition::source_column(name).to_owned());
    let partition_by: Vec<_> = partitions.iter().cloned().chain(sources).collect();
    let role = if types::has_name(&table.definition.key, &column.text) { "key" } else { "partition" };
    let found = find_columns(columns, std::slice::from_ref(column))?;
    match columns.iter().position(|field| found.contains(field.name())) {
        Some(index) if pick(partition_by.iter().chain(&table.definition.key), &column.text).is_none() => Ok(index),
        _ => Err(Error::new(format!("the {role} column `{column}` cannot be dropped or renamed"))
            .hint("copy the rows into a new table")
            .at(column.span)),
    }
}
