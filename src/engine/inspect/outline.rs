//! The columns of tables and of results, without their rows.

use std::collections::HashMap;

use arrow::datatypes::{DataType, Fields};
use freshet_api::{Error, Options, Result, types};

use super::system::SystemTable;
use crate::{
    catalog::{DatabaseRef, SYSTEM_DATABASE, WAREHOUSE},
    engine::{
        Session, dynamic::refresh_columns, pipelines::verify_mirror::verdict, resolve::Existing, select::Reading,
    },
    pipeline::input::physical_columns,
    sql::{
        Query,
        ast::{DynamicStatement, Ident, Name, Statement},
    },
};

pub(crate) struct TableOutline {
    pub name: String,
    pub is_view: bool,
    pub columns: Fields,
}

impl Session {
    pub(crate) fn current_database(&self) -> &str {
        &self.database
    }

    /// Goes to a database of the warehouse, and returns whether there is one of that name.
    pub(crate) fn enter_database(&mut self, name: &str) -> Result<bool> {
        let names = self.database_names()?;
        let found = crate::catalog::warehouse::pick(&names, name);
        found.iter().for_each(|name| (self.catalog, self.database) = (WAREHOUSE.into(), (*name).clone()));
        Ok(found.is_some())
    }

    pub(crate) fn database_names(&self) -> Result<Vec<String>> {
        Ok(self.warehouse.databases(WAREHOUSE)?.into_iter().chain([SYSTEM_DATABASE.into()]).collect())
    }

    /// The types that a query's `$n` are compared with, by those names.
    pub(crate) async fn parameter_types(&self, query: Query) -> Result<HashMap<String, Option<DataType>>> {
        let (query, mut planner, none) = (self.bind(query)?, self.planner()?, Options::default());
        let tables =
            self.views(&mut planner, &query, self.resolve_tables(&query).await?, Reading::lenient(&none)).await?;
        planner.plan(&query, tables, false).await?.plan.get_parameter_types().map_err(crate::query::explain)
    }

    /// The columns of the table that an `INSERT`, `UPDATE` or `DELETE` changes, in the order of any column list.
    pub(crate) async fn changed_columns(&self, statement: &Statement) -> Result<Fields> {
        let (table, listed) = match statement {
            Statement::Insert(own) if own.overwrite.as_ref().is_none_or(Vec::is_empty) => {
                (&own.table, &own.columns[..])
            }
            Statement::Modify(own) => (&own.table, &[][..]),
            _ => return Ok(Fields::empty()),
        };
        let columns = self.stored(table).await?.1.definition.columns;
        let picked = listed.iter().map_while(|name| Some(types::find(&columns, &name.text)?.1.clone()));
        Ok(if listed.is_empty() { columns.clone() } else { picked.collect() })
    }

    /// A table that cannot be read has no columns here, and so have all unless `with_columns`.
    pub(crate) async fn outlines(&self, database: &str, with_columns: bool) -> Result<Vec<TableOutline>> {
        let names = match database {
            SYSTEM_DATABASE => SystemTable::ALL.map(|table| table.name().to_owned()).into(),
            _ => self.warehouse.tables(&DatabaseRef::new(WAREHOUSE, database))?,
        };
        let (views, mut outlines) = (self.warehouse.store.views()?, Vec::new());
        for table in names {
            let table = DatabaseRef::new(WAREHOUSE, database).table(table);
            let qualifiers = vec![Ident::plain(WAREHOUSE), Ident::plain(database)];
            let name = Name { qualifiers, last: Ident::plain(&table.table) };
            let columns = match if with_columns { self.existing(&table).await } else { Ok(None) } {
                Ok(Some(Existing::Stored(stored))) => stored.definition.columns,
                Ok(Some(Existing::Declared(spec))) => physical_columns(&spec.columns),
                Ok(_) if with_columns => self.columns_named(&name).await.unwrap_or_default(),
                _ => Fields::empty(),
            };
            let is_view = views.iter().any(|(view, _)| view.key() == table.key());
            outlines.push(TableOutline { name: table.table, is_view, columns });
        }
        Ok(outlines)
    }
}

impl Statement {
    /// The columns of one that does its work before it returns rows.
    pub(crate) fn fixed_columns(&self) -> Result<Option<Fields>> {
        let Self::Dynamic(own) = self else { return Ok(None) };
        match **own {
            DynamicStatement::Refresh(_) => refresh_columns().map(Some),
            DynamicStatement::Verify(_) => Ok(Some(verdict([0, 0], Error::new(""))?.fields().clone())),
            _ => Ok(None),
        }
    }
}
