//! The statements on dynamic tables.

mod alter;
mod backfill;
mod bind;
mod cascade;
mod create;
mod graph;
mod job;
mod refresh;
mod resources;
mod schedule;
mod sources;
mod status;
mod verify;

use freshet_api::{Error, Result};
use freshet_table::Table;

pub(crate) use self::status::DynamicOverview;
pub(super) use self::{refresh::refresh_columns, schedule::Triggers, status::runs_table};
use super::{Rows, Session, session::Place};
use crate::{
    catalog::TableRef,
    dynamic::definition::DynamicTable,
    sql::ast::{DynamicStatement, Name, ObjectKind},
};

/// Held by whoever reads, changes and writes back a definition.
const DEFINITION_LOCK: &str = "definition";

impl Session {
    pub(super) async fn dynamic(&mut self, statement: DynamicStatement, place: &Place) -> Result<Option<Rows>> {
        use DynamicStatement::*;
        match statement {
            Create(statement) => return self.create_dynamic(statement, place).await,
            Refresh(statement) if !self.warehouse.is_rehearsal() => return self.refresh(&statement).await.map(Some),
            Refresh(statement) => return self.explain_refresh(&statement, true).await.map(Some),
            Explain(statement) => return self.explain_refresh(&statement, false).await.map(Some),
            Verify(name) => return self.verify(&name).await,
            Describe(name) => return self.describe_dynamic(&name).await.map(Some),
            List => return self.dynamic_tables_rows().await.map(Rows::of_batch).map(Some),
            ListResources => return self.list_resources().map(Some),
            Alter(name, action) => self.alter_dynamic(&name, action, place).await?,
            Drop { name, may_be_absent } => {
                if let Ok(table) = self.table_ref(&name)
                    && self.existing(&table).await.is_ok_and(|existing| existing.is_some())
                {
                    self.dynamic_named(&name).await?;
                }
                self.drop(ObjectKind::Table, &name, may_be_absent, false).await?
            }
            CreateResource { name, if_exists, options } => self.create_resource(&name, if_exists, &options)?,
            DropResource { name, may_be_absent } => self.drop_resource(&name, may_be_absent)?,
            UseResource(name) => {
                self.resource = Some(self.resource_named(&name.text).map_err(|error| error.at(name.span))?.name.clone())
            }
        }
        Ok(None)
    }

    /// The definition of a table, if it is a dynamic one. In a rehearsal its Delta table may be only planned.
    pub(super) fn dynamic_definition(&self, name: &TableRef, table: Option<&Table>) -> Result<Option<DynamicTable>> {
        let definition = self.warehouse.store.dynamic_table(name)?;
        Ok(definition.filter(|definition| table.is_none_or(|table| table.id() == definition.table_id)))
    }

    async fn dynamic_named(&self, name: &Name) -> Result<(DynamicTable, crate::catalog::warehouse::Stored)> {
        let (table, stored) = self.stored(name).await?;
        let definition = self.dynamic_definition(&table, stored.table.as_ref())?.ok_or_else(|| {
            Error::new(format!("`{table}` is not a dynamic table")).hint("SHOW DYNAMIC TABLES lists those that are")
        });
        Ok((definition.map_err(|error| error.at(name.span()))?, stored))
    }

    fn current_definition(&self, earlier: &DynamicTable) -> Result<DynamicTable> {
        let current =
            self.warehouse.store.dynamic_table(&earlier.name)?.filter(|current| current.table_id == earlier.table_id);
        current.ok_or_else(|| Error::new(format!("the table `{}` was dropped meanwhile", earlier.name)))
    }

    async fn open_dynamic(&self, definition: &DynamicTable) -> Result<Table> {
        self.open_same(&definition.name, &definition.table_id).await?.ok_or_else(|| {
            Error::new(format!("the files of the dynamic table `{}` are gone", definition.name)).hint("create it again")
        })
    }
}
