//! What a name stands for.

use std::sync::Arc;

use freshet_api::{
    Error, Options, Result,
    error::some_of,
    source::{Catalog, TableName},
};

use super::{Session, inspect::system::SystemTable};
use crate::{
    catalog::{
        DEFAULT_DATABASE, SYSTEM_DATABASE, TableRef, WAREHOUSE, connectors,
        warehouse::{Stored, pick},
    },
    pipeline::{
        input::{Member, Merges, Origin},
        options::CONNECTOR,
        pattern::{self, Matcher},
    },
    sql::{
        TableUse,
        ast::{Ident, Name, TableSpec},
    },
};

/// Something that can be read.
pub(super) enum Relation {
    Stored(TableRef, Box<Stored>),
    Outside(Origin),
    System(SystemTable),
}

impl Relation {
    pub fn source_name(&self) -> String {
        match self {
            Self::Stored(name, _) => name.key(),
            Self::Outside(origin) => origin.name.clone(),
            Self::System(table) => table.name().into(),
        }
    }
}

/// What the warehouse has under a name.
pub(super) enum Existing {
    Stored(Box<Stored>),
    Declared(TableSpec),
    View,
}

struct FullName {
    catalog: Ident,
    database: Ident,
    table: Ident,
}

pub(super) fn is_source(spec: &TableSpec) -> bool {
    spec.options.text(&CONNECTOR).is_ok_and(|name| name.is_some_and(|name| connectors::find(&name).is_some()))
}

impl Session {
    pub(super) fn catalog_names(&self) -> Result<Vec<String>> {
        let sources = self.warehouse.store.catalogs()?.into_iter().map(|(name, _)| name);
        Ok([WAREHOUSE.to_owned()].into_iter().chain(sources).collect())
    }

    pub(super) fn catalog_name(&self, name: &Ident) -> Result<String> {
        let names = self.catalog_names()?;
        pick(&names, &name.text).cloned().ok_or_else(|| {
            Error::new(format!("the catalog `{name}` does not exist"))
                .hint(format!("the catalogs are {}", some_of(&names)))
                .at(name.span)
        })
    }

    pub(super) fn source_catalog(&self, name: &str) -> Result<Arc<dyn Catalog>> {
        let stored = self.warehouse.store.catalogs()?.into_iter().find(|(other, _)| other == name);
        let (_, options) = stored.ok_or_else(|| {
            Error::new(format!("the catalog `{name}` has been dropped")).hint("USE CATALOG warehouse")
        })?;
        connectors::open_catalog(&options)
    }

    pub(super) async fn databases(&self, catalog: &str) -> Result<Vec<String>> {
        match self.warehouse.is_writable(catalog)? {
            true => self.warehouse.databases(catalog),
            false => self.source_catalog(catalog)?.databases().await,
        }
    }

    /// The catalog and database that `[catalog.]database` names.
    pub(super) async fn find_database(&self, name: &Name) -> Result<(String, String)> {
        let catalog = self.catalog_of_database(name)?;
        if catalog == WAREHOUSE && name.last.is(SYSTEM_DATABASE) {
            return Ok((catalog, SYSTEM_DATABASE.into()));
        }
        let databases = self.databases(&catalog).await?;
        let meant = match self.warehouse.is_writable(&catalog)? {
            true => name.last.clone(),
            false => database_meant(&*self.source_catalog(&catalog)?, &name.last, &databases),
        };
        match pick(&databases, &meant.text) {
            Some(database) => Ok((catalog, database.clone())),
            None => Err(no_database(&catalog, &name.last, &databases)),
        }
    }

    pub(super) fn catalog_of_database(&self, name: &Name) -> Result<String> {
        match &name.qualifiers[..] {
            [] => Ok(self.catalog.clone()),
            [catalog] => self.catalog_name(catalog),
            _ => Err(Error::new(format!("`{name}` is no database name"))
                .hint("write [catalog.]database")
                .at(name.span())),
        }
    }

    fn full_name(&self, qualifiers: &[Ident], table: &Ident) -> Result<FullName> {
        let (current, table) = (Ident::plain(&self.catalog), table.clone());
        let names_catalog = |name: &Ident| -> Result<bool> {
            let is_database = || -> Result<bool> {
                Ok(self.warehouse.is_writable(&self.catalog)?
                    && self.warehouse.database(&self.catalog, &name.text)?.is_some())
            };
            Ok(!name.is(&self.catalog) && pick(&self.catalog_names()?, &name.text).is_some() && !is_database()?)
        };
        let (catalog, database) = match qualifiers {
            [] => (current, Ident::plain(&self.database)),
            [database] if database.is(SYSTEM_DATABASE) => (Ident::plain(WAREHOUSE), database.clone()),
            [catalog] if names_catalog(catalog)? => (catalog.clone(), Ident::plain(DEFAULT_DATABASE)),
            [database] => (current, database.clone()),
            [catalog, database] => (catalog.clone(), database.clone()),
            [first, ..] => {
                return Err(Error::new("a name has at most three parts: catalog, database and table")
                    .hint("put a table or topic whose name has dots in backticks")
                    .at(first.span));
            }
        };
        Ok(FullName { catalog, database, table })
    }

    /// The table that a statement is to create or change. It need not exist.
    pub(super) fn table_ref(&self, name: &Name) -> Result<TableRef> {
        let FullName { catalog, database, table } = self.full_name(&name.qualifiers, &name.last)?;
        let catalog = self.catalog_name(&catalog)?;
        let is_writable = self.warehouse.is_writable(&catalog)?;
        if !is_writable || database.is(SYSTEM_DATABASE) {
            let what = if is_writable { "the database `system`".into() } else { format!("the catalog `{catalog}`") };
            return Err(Error::new(format!("{what} is read-only, so it cannot create or change `{table}`"))
                .hint(format!("use a table of the warehouse, such as {WAREHOUSE}.{DEFAULT_DATABASE}.{table}"))
                .at(name.span()));
        }
        match self.warehouse.database(&catalog, &database.text).map_err(|error| error.at(name.span()))? {
            Some(found) => self.warehouse.table_ref(&found, &table.text).map_err(|error| error.at(name.span())),
            None => Err(no_database(&catalog, &database, &self.warehouse.databases(&catalog)?)),
        }
    }

    /// Likewise for a table in a query, which within a view is named from that view's database.
    pub(super) fn table_ref_of_use(&self, table: &TableUse) -> Result<TableRef> {
        self.scoped_for(table).as_ref().unwrap_or(self).table_ref(&table.name)
    }

    fn scoped_for(&self, table: &TableUse) -> Option<Self> {
        table.scope.clone().map(|(catalog, database)| Self { catalog, database, ..self.clone() })
    }

    pub(super) async fn existing(&self, name: &TableRef) -> Result<Option<Existing>> {
        Ok(match self.warehouse.open_table(name).await? {
            Some(stored) => Some(Existing::Stored(Box::new(stored))),
            None if self.warehouse.store.view(name)?.is_some() => Some(Existing::View),
            None => self.warehouse.store.declared_table(name)?.map(Existing::Declared),
        })
    }

    /// A table that has to exist. If an earlier statement is still waiting to create it, this waits too.
    pub(super) async fn required(&self, name: &TableRef) -> Result<Existing> {
        let mut existing = self.existing(name).await?;
        if existing.is_none() {
            self.await_creation(name, false).await?;
            existing = self.existing(name).await?;
        }
        match existing {
            Some(existing) => Ok(existing),
            None => Err(Error::new(format!("the table `{name}` does not exist")).hint(format!(
                "the tables of `{}` are {}",
                name.parent(),
                some_of(self.warehouse.tables(&name.parent())?)
            ))),
        }
    }

    /// A table whose files stay for as long as it is used.
    pub(super) async fn held(&self, stored: Stored) -> Result<Stored> {
        match stored.table {
            Some(mut table) if !self.warehouse.is_rehearsal() => table.hold().await.map(|()| table.into()),
            _ => Ok(stored),
        }
    }

    pub(super) async fn resolve_use(&self, table: &TableUse) -> Result<Relation> {
        match self.scoped_for(table) {
            Some(scoped) => scoped.resolve(&table.name, &table.hint).await.map_err(|error| table.blame(error)),
            None => self.resolve(&table.name, &table.hint).await,
        }
    }

    pub(super) async fn resolve(&self, name: &Name, hint: &Options) -> Result<Relation> {
        let as_written = self.resolve_parts(&name.qualifiers, &name.last, hint).await;
        let resolved = match pattern::split(&name.last).split_last() {
            Some((table, qualifiers @ [_, ..]))
                if name.qualifiers.is_empty() && as_written.as_ref().is_err_and(|error| !error.is_transient()) =>
            {
                self.resolve_parts(qualifiers, table, hint).await
            }
            _ => as_written,
        };
        resolved.map_err(|error| error.at(name.span()))
    }

    pub(super) async fn resolve_parts(&self, qualifiers: &[Ident], table: &Ident, hint: &Options) -> Result<Relation> {
        let name = self.full_name(qualifiers, table)?;
        if !name.catalog.is(WAREHOUSE) && pick(&self.warehouse.writable_catalogs()?, &name.catalog.text).is_none() {
            return self.resolve_outside(&name, hint).await.map(Relation::Outside);
        }
        let relation = if name.database.is(SYSTEM_DATABASE) {
            Relation::System(SystemTable::named(table)?)
        } else {
            let table = self.table_ref(&Name { qualifiers: vec![name.catalog, name.database], last: name.table })?;
            match self.required(&table).await? {
                Existing::Stored(stored) => Relation::Stored(table, Box::new(self.held(*stored).await?)),
                Existing::View => {
                    return Err(Error::new(format!("`{table}` is a view, which only a query can read"))
                        .hint(format!("write AS SELECT * FROM {table}")));
                }
                Existing::Declared(spec) => return declared_origin(&table, spec, hint).await.map(Relation::Outside),
            }
        };
        match hint.iter().next() {
            Some(entry) => {
                Err(Error::new(format!("`{table}` takes no options")).hint("a hint is for a source").at(entry.span))
            }
            None => Ok(relation),
        }
    }

    async fn resolve_outside(&self, name: &FullName, hint: &Options) -> Result<Origin> {
        let mut catalogs = self.warehouse.source_catalogs()?;
        let which = Matcher::new(&by_instance(&name.catalog, &catalogs)?, catalogs.iter().map(|(name, _)| name))?;
        catalogs.retain(|(catalog, _)| which.matches(catalog));
        let Some((_, options)) = catalogs.first() else {
            let error = Error::new(format!("there is no catalog {which}"));
            return Err(error
                .hint(format!("the catalogs are {}", some_of(self.catalog_names()?)))
                .at(name.catalog.span));
        };
        let catalog_name = if which.is_pattern() { &name.catalog.text } else { &catalogs[0].0 };
        let mut origin = Origin {
            merges: if which.is_pattern() { Merges::Catalogs } else { Merges::Nothing },
            options: connectors::with_hint(options, hint)?,
            ..Origin::single(format!("{catalog_name}.{}.{}", name.database, name.table), Vec::new(), Vec::new())
        };
        let (mut others, mut read_as) = (Vec::new(), String::new());
        let mut vanished = None;
        for (catalog_name, options) in catalogs {
            let catalog = connectors::open_catalog(&connectors::with_hint(&options, hint)?)?;
            let tables = catalog.tables().await?;
            let databases = catalog.databases().await?;
            let database = Matcher::new(&database_meant(&*catalog, &name.database, &databases), &databases)?;
            let table =
                Matcher::new(&name.table, tables.iter().filter(|t| database.matches(&t.database)).map(|t| &t.table))?;
            if origin.merges == Merges::Nothing && (database.is_pattern() || table.is_pattern()) {
                origin.merges = Merges::Tables;
            }
            read_as = format!("catalog {which}, database {database}, table {table}");
            // The tables of the databases that were meant make the better hint, so they come first.
            let (near, far): (Vec<_>, Vec<_>) = tables.iter().partition(|other| database.matches(&other.database));
            if let (Matcher::Literal(database), Matcher::Literal(table)) = (&database, &table) {
                vanished = Some(format!("{catalog_name}.{database}.{table}"));
            }
            let filter = move |name: &TableName| database.matches(&name.database) && table.matches(&name.table);
            origin
                .matched
                .extend(tables.iter().filter(|name| filter(name)).map(|name| format!("{catalog_name}.{name}")));
            others.extend(near.into_iter().chain(far).map(|name| format!("{catalog_name}.{name}")));
            let source = catalog.source(Arc::new(filter));
            source.discover().await?;
            origin.members.push(Member { catalog: catalog_name, source });
        }
        if origin.matched.is_empty() && !(self.resumes && origin.current_rows().is_some()) {
            let message = match origin.merges {
                Merges::Nothing => format!("the table `{}` does not exist", origin.name),
                _ => format!("no table matches the pattern, which was read as {read_as}"),
            };
            return Err(Error::new(message).hint(format!("the tables that exist are {}", some_of(others))));
        }
        Ok(Origin {
            literal: origin.matched.first().cloned().or(vanished).filter(|_| origin.merges == Merges::Nothing),
            ..origin
        })
    }
}

async fn declared_origin(name: &TableRef, spec: TableSpec, hint: &Options) -> Result<Origin> {
    if !is_source(&spec) {
        return Err(Error::new(format!("`{name}` is a blackhole, which keeps no rows to read")));
    }
    let options = connectors::with_hint(&spec.options, hint)?;
    let source = connectors::open_table(&options)?;
    let matched = source.tables().await?.iter().map(TableName::to_string).collect();
    source.discover().await?;
    if source.current_rows().is_some() && source.describe().is_none() {
        return Err(Error::new(format!("no table matches the options of `{name}`"))
            .hint("their patterns must cover whole names"));
    }
    let members = vec![Member { catalog: name.to_string(), source }];
    let key = spec.primary_key.iter().map(|column| column.text.clone()).collect();
    Ok(Origin { columns: spec.columns, key, options, ..Origin::single(name.to_string(), members, matched) })
}

/// The database that a name stands for in a source catalog, which has `existing`.
pub(super) fn database_meant(catalog: &dyn Catalog, name: &Ident, existing: &[String]) -> Ident {
    match catalog.stands_for(&name.text).filter(|_| pick(existing, &name.text).is_none()) {
        Some(text) => Ident { text, quoted: false, span: name.span },
        None => name.clone(),
    }
}

/// The name of the catalog whose `instance` is `name`, unless a catalog has that name.
pub(super) fn by_instance(name: &Ident, catalogs: &[(String, Options)]) -> Result<Ident> {
    let is_instance = |options: &Options| {
        options.entry("instance").is_some_and(|entry| entry.resolved().is_ok_and(|own| name.is(&own)))
    };
    match &catalogs.iter().filter(|(_, options)| is_instance(options)).map(|(name, _)| name).collect::<Vec<_>>()[..] {
        _ if catalogs.iter().any(|(other, _)| name.is(other)) => Ok(name.clone()),
        [] => Ok(name.clone()),
        [only] => Ok(Ident { text: (*only).clone(), ..name.clone() }),
        several => Err(Error::new(format!("`{name}` is the instance of several catalogs: {}", some_of(several)))
            .hint("name the catalog")
            .at(name.span)),
    }
}

fn no_database(catalog: &str, database: &Ident, existing: &[String]) -> Error {
    Error::new(format!("the catalog `{catalog}` has no database `{database}`"))
        .hint(format!("its databases are {}", some_of(existing)))
        .at(database.span)
}
