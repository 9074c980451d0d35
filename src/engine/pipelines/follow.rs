//! A Delta table as a pipeline's source.

use std::sync::Arc;

use arrow::datatypes::{DataType, Fields};
use async_trait::async_trait;
use freshet_api::{
    Error, Result,
    progress::Position,
    source::{Outlet, ReadRequest, Source, TableName},
    types,
};
use freshet_table::{Definition, Kind, TableSource};

use super::feeds::Followed;
use crate::{
    catalog::{DEFAULT_DATABASE, DatabaseRef, TableRef, WAREHOUSE, warehouse::Stored},
    engine::{
        Session,
        fill::{Fill, Target},
    },
    pipeline::input::{Member, Origin},
};

/// The name under which a pipeline pins its source.
pub(in crate::engine) fn reader(sink: &TableRef, progress_key: &str) -> String {
    format!("{}/{progress_key}", sink.key())
}

pub(in crate::engine) fn check_followable(name: &TableRef, stored: &Stored) -> Result<()> {
    match stored.definition.kind {
        Kind::Delta => Ok(()),
        kind => Err(Error::new(format!("a pipeline cannot follow the {kind} table `{name}`")).hint(
            "look it up with FOR SYSTEM_TIME AS OF, use a dynamic table, or to copy it once, first SET 'execution.runtime-mode' = 'batch'",
        )),
    }
}

/// The source of a stateless pipeline.
pub(in crate::engine) fn origin_of(fill: &Fill, target: &Target, followed: &Followed) -> Result<Origin> {
    let (name, stored) = match followed {
        Followed::Outside(origin) => return Ok(origin.clone()),
        Followed::Stored(name, stored) => check_followable(name, stored).map(|()| (name, stored))?,
    };
    let source_name = TableName { database: name.parent().to_string(), table: name.table.clone() };
    let source: Arc<dyn Source> = match stored.table.clone() {
        Some(table) => {
            Arc::new(TableSource::new(table, source_name, reader(&fill.sink, &target.pipeline_names(&fill.sink).1)))
        }
        None => Arc::new(Planned(stored.definition.clone())),
    };
    Ok(Origin::single(name.to_string(), vec![Member { catalog: WAREHOUSE.into(), source }], vec![name.to_string()]))
}

impl Session {
    /// Lets the table that a pipeline follows forget its history, if it follows one.
    pub(in crate::engine) async fn release_source(&self, pipeline: &str) -> Result<()> {
        let Some(entry) = self.warehouse.store.pipelines()?.into_iter().find(|entry| entry.name == pipeline) else {
            return Ok(());
        };
        // Any part of a name may have dots of its own.
        for catalog in self.warehouse.writable_catalogs()? {
            let rest = if catalog == WAREHOUSE {
                Some(&*entry.source)
            } else {
                entry.source.strip_prefix(&format!("{catalog}."))
            };
            let Some(rest) = rest else { continue };
            let qualified = rest.match_indices('.').map(|(at, _)| (&rest[..at], &rest[at + 1..]));
            for (database, table) in qualified.chain([(DEFAULT_DATABASE, rest)]) {
                let name = DatabaseRef::new(&catalog, database).table(table);
                let is_there = self.warehouse.database(&catalog, database).is_ok_and(|found| found.is_some());
                if is_there && let Ok(Some(Stored { table: Some(table), .. })) = self.warehouse.open_table(&name).await
                {
                    table.unpin(&reader(&entry.sink, &entry.progress_key)).await?;
                }
            }
        }
        Ok(())
    }
}

/// A table that `check` has only planned.
struct Planned(Definition);

#[async_trait]
impl Source for Planned {
    fn metadata_keys(&self) -> Vec<(&'static str, DataType)> {
        Vec::new()
    }

    fn is_change_stream(&self) -> bool {
        true
    }

    fn describe(&self) -> Option<(Fields, Vec<String>)> {
        Some((types::relaxed(&self.0.columns), self.0.key.clone()))
    }

    async fn tables(&self) -> Result<Vec<TableName>> {
        Ok(Vec::new())
    }

    fn has_reached(&self, _: &str, _: &Position, _: &Position) -> Result<bool> {
        Ok(false)
    }

    async fn read(self: Arc<Self>, _: ReadRequest, _: Outlet) -> Result<()> {
        Ok(())
    }
}
