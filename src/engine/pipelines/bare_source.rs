//! The source of `AS TABLE`, whose bare name may also be that of a source catalog's table.

use freshet_api::{Error, Options, Result, error::some_of, types::same_name};

use crate::{
    catalog::{DEFAULT_DATABASE, connectors, warehouse::pick},
    engine::{Session, fill::Fill, resolve::Relation},
    pipeline::pattern::{self, Matcher},
    sql::ast::{Ident, Name},
};

/// What a bare name stood for when its pipeline last committed.
#[derive(PartialEq)]
enum Meaning {
    Stored,
    Outside,
}

impl Session {
    /// A bare name that the current database lacks is looked for in the source catalogs. It keeps its first meaning,
    /// since the table of the other would be read from its start.
    pub(in crate::engine) async fn resolve_source(&self, name: &Name, hint: &Options, fill: &Fill) -> Result<Relation> {
        let is_sink = |relation: &Relation| matches!(relation, Relation::Stored(table, _) if *table == fill.sink);
        let names_sink = self.table_ref(name).is_ok_and(|table| table.key() == fill.sink.key());
        let meaning = if names_sink { None } else { self.earlier_meaning(name, fill).await? };
        let qualify = "name the source as catalog.database.table";
        let refusal = if names_sink {
            Error::new(format!("`{name}` is the table being created, and no source catalog has a table of that name"))
                .hint(qualify)
        } else if meaning == Some(Meaning::Outside) {
            Error::new(format!("`{name}` has stood for a source catalog's table, and none has it now")).hint(qualify)
        } else {
            match self.resolve(name, hint).await {
                Ok(relation) if !is_sink(&relation) => return Ok(relation),
                Ok(_) => Error::new(format!("`{name}` cannot be its own source")),
                Err(error) => error,
            }
        };
        if !name.qualifiers.is_empty() || refusal.is_transient() || meaning == Some(Meaning::Stored) {
            return Err(refusal.at(name.span()));
        }
        match &self.catalogs_with(&name.last).await?[..] {
            [] => Err(refusal),
            [catalog] => {
                self.resolve_parts(&[Ident::plain(catalog), Ident::plain(DEFAULT_DATABASE)], &name.last, hint).await
            }
            several @ [first, ..] => {
                Err(Error::new(format!("`{name}` is a table of several catalogs: {}", some_of(several)))
                    .hint(format!("name one, as in {first}.{DEFAULT_DATABASE}.{name}")))
            }
        }
        .map_err(|error| error.at(name.span()))
    }

    async fn earlier_meaning(&self, name: &Name, fill: &Fill) -> Result<Option<Meaning>> {
        let Some(own) = self.table_ref(name).ok().filter(|_| name.qualifiers.is_empty()) else { return Ok(None) };
        let mut target = self.target(fill).await?;
        let entry = self.pipeline_entry(fill, &target, String::new())?;
        let note = self.earlier_runs(&mut target, &entry).await?.note;
        let Some(note) = note.filter(|note| note.definition.is_bare) else { return Ok(None) };
        let (source, writable) = (note.definition.source.to_lowercase(), self.warehouse.writable_catalogs()?);
        Ok(match source.strip_suffix(&format!(".{DEFAULT_DATABASE}.{}", name.last).to_lowercase()) {
            _ if same_name(&source, &own.to_string()) => Some(Meaning::Stored),
            Some(catalog) if pick(&writable, catalog).is_none() => Some(Meaning::Outside),
            _ => None,
        })
    }

    /// The source catalogs whose default database has a table of this name or pattern.
    async fn catalogs_with(&self, name: &Ident) -> Result<Vec<String>> {
        let mut holders = Vec::new();
        for (catalog, options) in self.warehouse.source_catalogs()? {
            let Ok(source) = connectors::open_catalog(&options) else { continue };
            let default = source.stands_for(DEFAULT_DATABASE).unwrap_or(DEFAULT_DATABASE.into());
            let tables = match source.tables().await {
                Err(error) if error.is_transient() => return Err(error),
                tables => tables.unwrap_or_default(),
            };
            let names = || tables.iter().filter(|table| same_name(&table.database, &default)).map(|table| &table.table);
            let matcher = Matcher::new(name, names()).ok().filter(|_| pattern::split(name).len() < 2);
            if names().any(|table| name.is(table) || matcher.as_ref().is_some_and(|own| own.matches(table))) {
                holders.push(catalog);
            }
        }
        Ok(holders)
    }
}
