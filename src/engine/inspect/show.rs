//! `SHOW` and `DESCRIBE`.

use arrow::datatypes::Fields;
use freshet_api::{
    Options, Result,
    options::secrets,
    types::{self, quote_name},
};
use freshet_table::Definition;

use super::system::SystemTable;
use crate::{
    catalog::{DEFAULT_DATABASE, DatabaseRef, SYSTEM_DATABASE, WAREHOUSE},
    engine::{Rows, Session, resolve::is_source, select::Reading},
    query::Planned,
    sql::ast::{Column, ColumnKind, Ident, Name, Show, SqlType, TableSpec, quote_string},
};

pub(in crate::engine) fn columns_of(fields: &Fields) -> Vec<Column> {
    let column = |field: &arrow::datatypes::FieldRef| Column {
        name: Ident::plain(field.name()),
        kind: ColumnKind::Physical { data_type: SqlType(field.data_type().clone()), not_null: !field.is_nullable() },
        timestamp_digits: None,
        comment: field.metadata().get("comment").cloned(),
    };
    fields.iter().map(column).collect()
}

pub(in crate::engine) fn spec_of(table: &Definition) -> TableSpec {
    TableSpec {
        columns: columns_of(&table.columns),
        primary_key: table.key.iter().map(|name| Ident::plain(name)).collect(),
        comment: table.comment.clone(),
        partition_by: table.partition_by.iter().map(|name| Ident::plain(name)).collect(),
        options: table.parsed_options(),
        ..TableSpec::default()
    }
}

fn names(names: impl IntoIterator<Item = String>) -> Rows {
    Rows::of_text(["name"], names.into_iter().map(|name| [Some(name)]))
}

impl Session {
    pub(in crate::engine) async fn show(&self, what: Show) -> Result<Rows> {
        Ok(match what {
            Show::Settings => Rows::of_text(
                ["key", "value"],
                self.settings.list().into_iter().map(|(key, value)| [Some(key), Some(value)]),
            ),
            Show::Catalogs => names(self.catalog_names()?),
            Show::Databases(None) => names(self.databases(&self.catalog).await?),
            Show::Databases(Some(catalog)) => names(self.databases(&self.catalog_name(&catalog)?).await?),
            Show::Tables(None) => names(self.tables(&self.catalog, &self.database).await?),
            Show::Tables(Some(name)) => {
                let (catalog, database) = match (self.find_database(&name).await, self.catalog_name(&name.last)) {
                    (Err(_), Ok(catalog)) if name.qualifiers.is_empty() => (catalog, DEFAULT_DATABASE.into()),
                    (found, _) => found?,
                };
                names(self.tables(&catalog, &database).await?)
            }
            Show::Views(database) => {
                let (catalog, database) = match database {
                    Some(name) => self.find_database(&name).await?,
                    None => (self.catalog.clone(), self.database.clone()),
                };
                let views = self.warehouse.store.views()?.into_iter().map(|(name, _)| name);
                names(
                    views.filter(|name| name.parent() == DatabaseRef::new(&catalog, &database)).map(|name| name.table),
                )
            }
            Show::Pipelines => Rows::of_batch(self.system_rows(SystemTable::Pipelines).await?),
        })
    }

    async fn tables(&self, catalog: &str, database: &str) -> Result<Vec<String>> {
        match (catalog, database) {
            (WAREHOUSE, SYSTEM_DATABASE) => Ok(SystemTable::ALL.map(|table| table.name().to_owned()).into()),
            _ if self.warehouse.is_writable(catalog)? => self.warehouse.tables(&DatabaseRef::new(catalog, database)),
            _ => {
                let name = Name { qualifiers: vec![Ident::plain(catalog)], last: Ident::plain(database) };
                let (_, database) = self.find_database(&name).await?;
                let tables = self.source_catalog(catalog)?.tables().await?.into_iter();
                Ok(tables.filter(|name| name.database == database).map(|name| name.table).collect())
            }
        }
    }

    /// The columns that a query on `name` would see.
    pub(in crate::engine) async fn columns_named(&self, name: &Name) -> Result<Fields> {
        let (mut planner, none) = (self.planner()?, Options::default());
        let view = match self.view_named(name, 0)? {
            Some(view) => self.plan_view(&mut planner, &view).await.map_err(|error| view.blame(error, None)),
            None => self.view(&mut planner, self.resolve(name, &none).await?, &[], Reading::lenient(&none)).await,
        };
        Ok(types::relaxed(&Planned::new(view.map_err(|error| error.at(name.span()))?, &[]).columns))
    }

    pub(in crate::engine) async fn describe(&self, name: &Name) -> Result<Rows> {
        let spec = self.spec_named(name).await?;
        let is_physical = |column: &Column| matches!(column.kind, ColumnKind::Physical { .. });
        let is_computed = |column: &Column| matches!(column.kind, ColumnKind::Computed(_));
        // Only a plan knows the columns that are discovered, and the types of those that are computed.
        let needs_plan =
            is_source(&spec) && (!spec.columns.iter().any(is_physical) || spec.columns.iter().any(is_computed));
        let columns = if needs_plan { columns_of(&self.columns_named(name).await?) } else { spec.columns.clone() };
        let row = |found: &Column| {
            let column = spec.columns.iter().find(|column| column.name.is(&found.name.text)).unwrap_or(found);
            let data_type = match &found.kind {
                ColumnKind::Physical { data_type, .. } | ColumnKind::Metadata { data_type, .. } => {
                    Some(types::name(&data_type.0))
                }
                ColumnKind::Computed(_) => None,
            };
            let among = |names: &[Ident]| names.iter().any(|name| column.name.is(&name.text));
            let extra = match &column.kind {
                ColumnKind::Metadata { key, .. } => Some(format!("METADATA FROM {}", quote_string(key))),
                ColumnKind::Computed(expression) => Some(format!("AS {expression}")),
                ColumnKind::Physical { .. } if among(&spec.primary_key) => Some("PRIMARY KEY".into()),
                ColumnKind::Physical { .. } => among(&spec.partition_by).then(|| "PARTITION".into()),
            };
            let nullable =
                if matches!(column.kind, ColumnKind::Physical { not_null: true, .. }) { "NO" } else { "YES" };
            [Some(column.name.text.clone()), data_type, Some(nullable.into()), extra, column.comment.clone()]
        };
        Ok(Rows::of_text(["name", "type", "nullable", "extra", "comment"], columns.iter().map(row)))
    }

    pub(in crate::engine) async fn show_create_table(&self, name: &Name) -> Result<Rows> {
        if let Some((_, view)) = self.stored_view(name)? {
            return Ok(Rows::of_text(
                ["statement"],
                [[Some(secrets::mask(&self.recall(&view, "").map(|_| view.text)?))]],
            ));
        }
        let spec = self.spec_named(name).await?;
        let table = self.table_ref(name).ok();
        let catalog = table.iter().flat_map(|table| &table.catalog);
        let database = table.iter().filter(|table| table.catalog.is_some() || table.database != DEFAULT_DATABASE);
        let parts: Vec<_> = (catalog.chain(database.map(|table| &table.database)))
            .chain([table.as_ref().map_or(&name.last.text, |table| &table.table)])
            .map(|part| quote_name(part))
            .collect();
        let quoted = parts.join(".");
        let dynamic = self.dynamic_statement(name, &quoted).await?;
        Ok(Rows::of_text(
            ["statement"],
            [[dynamic.or_else(|| Some(format!("CREATE TABLE {quoted} {}", spec.to_sql())))]],
        ))
    }
}
