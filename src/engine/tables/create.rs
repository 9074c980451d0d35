//! `CREATE TABLE` without `AS`: a lake table, a declared source, or a blackhole.

use arrow::datatypes::{DataType, FieldRef, Fields};
use freshet_api::{
    Error, Options, Result,
    error::some_of,
    options::Entry,
    types::{self, same_name},
};
use freshet_kafka::SinkSettings;
use freshet_storage::partition::{by_time, can_partition_by};
use freshet_table::{Definition, Kind};

use crate::{
    catalog::{DEFAULT_DATABASE, TableRef, WAREHOUSE, connectors, warehouse::check_name},
    engine::{
        Rows, Session,
        catalogs::Likeness,
        inspect::show::spec_of,
        resolve::{Existing, is_source},
        session::{Place, Report},
    },
    pipeline::{
        input::{Input, Origin, check_metadata_keys, physical_columns},
        options::{CONNECTOR, NAME, SinkKind, WriteOptions},
        transform::Transform,
    },
    sql::ast::{Body, ColumnKind, CreateTable, Ident, IfExists, Name, TableSpec},
};

impl Session {
    pub(in crate::engine) async fn create_table(&self, statement: CreateTable, place: &Place) -> Result<Option<Rows>> {
        let table = self.table_ref(&statement.name)?;
        check_name(&table.table).map_err(|error| error.at(statement.name.span()))?;
        let CreateTable { name, if_exists, table: spec, body } = statement;
        let spec = match body {
            Body::Empty => spec,
            Body::Like { source, rules } => self.like(spec, &source, &rules).await?,
            body => {
                return self.create_table_as(CreateTable { name, if_exists, table: spec, body }, place).await;
            }
        };
        let spec = self.fitted(&table, &name, spec)?;
        let definition = self.check_declared(&table, &name, &spec).await?;
        loop {
            let existing = self.existing(&table).await?;
            existing.is_none().then(|| self.check_unclaimed(&table)).transpose()?;
            let created = match (existing, if_exists, &definition) {
                (Some(existing), IfExists::Keep, _) => {
                    self.warn_of_differences(&table, &existing, &spec).map(|()| true)?
                }
                (Some(Existing::Stored(stored)), IfExists::Replace, Some(wanted)) if stored.definition == *wanted => {
                    true
                }
                (Some(_), IfExists::Fail, _) => return Err(already_exists(&table, &name)),
                (Some(Existing::Stored(_) | Existing::View), IfExists::Replace, _) | (Some(_), _, Some(_)) => {
                    return Err(cannot_replace(&table, &name));
                }
                (_, _, None) => self.warehouse.store.put_declared_table(&table, &spec).map(|()| true)?,
                (None, _, Some(definition)) => self.warehouse.create_table(&table, definition).await?.is_some(),
            };
            if created {
                break;
            }
        }
        Ok(self.warehouse.is_rehearsal().then(|| {
            let mut report = Report::default();
            report.add(if is_source(&spec) { "source" } else { "table" }, &table);
            spec.columns.iter().for_each(|column| report.add("column", column));
            report.into_rows()
        }))
    }

    /// `spec` with the connector that the table's catalog has by default. One that the catalog cannot hold is refused.
    pub(in crate::engine) fn fitted(&self, table: &TableRef, name: &Name, mut spec: TableSpec) -> Result<TableSpec> {
        let (catalog, span) = (table.parent(), spec.options.span_of(&CONNECTOR).or(name.span()));
        if spec.options.entry(CONNECTOR.key).is_none()
            && self.warehouse.lake(catalog.catalog())?.kinds()[0] == Kind::Iceberg
        {
            spec.options.set(Entry::new(CONNECTOR.key, "iceberg", "".as_ref()));
        }
        match SinkKind::of(&spec.options) {
            Ok(SinkKind::Table(kind)) => {
                self.warehouse.check_kind(table, kind).map_err(|error| error.at(span))?;
                spec.partition_by.iter().try_for_each(|partition| time_partition(partition, kind).map(drop))?;
            }
            Err(error) if table.catalog.is_some() && !is_source(&spec) => return Err(error),
            _ if table.catalog.is_some() => {
                return Err(Error::new(format!(
                    "the catalog `{}` holds only tables with rows, and cannot store this connector",
                    catalog.catalog()
                ))
                .hint(format!("declare it as {WAREHOUSE}.{DEFAULT_DATABASE}.{}", table.table))
                .at(span));
            }
            _ => {}
        }
        Ok(spec)
    }

    /// Checks a definition, and returns the table that it describes, if it does.
    pub(in crate::engine) async fn check_declared(
        &self,
        table: &TableRef,
        name: &Name,
        spec: &TableSpec,
    ) -> Result<Option<Definition>> {
        if is_source(spec) {
            return self.check_source(table, spec).await.map(|()| None);
        }
        let (options, definition) = (WriteOptions::new(&spec.options)?, plain_definition(name, spec)?);
        Ok((options.sink != SinkKind::Blackhole).then_some(definition))
    }

    /// Checks all that can be checked without reaching the source.
    async fn check_source(&self, name: &TableRef, spec: &TableSpec) -> Result<()> {
        let is_sink = || {
            matches!(SinkKind::of(&spec.options), Ok(SinkKind::Kafka))
                && WriteOptions::new(&spec.options).is_ok()
                && SinkSettings::new(&spec.options).is_ok()
        };
        // A topic can be written in a few ways in which it cannot be read.
        if let Some(source) =
            connectors::check_table(&spec.options).or_else(|error| if is_sink() { Ok(None) } else { Err(error) })?
        {
            check_metadata_keys(&spec.columns, &*source)?;
        }
        let physical = physical_columns(&spec.columns);
        if physical.is_empty() {
            return Ok(());
        }
        let is_declared = |name: &&Ident| spec.columns.iter().any(|column| column.name.is(&name.text));
        if let Some(unknown) = spec.primary_key.iter().chain(&spec.partition_by).find(|name| !is_declared(name)) {
            return Err(Error::new(format!("unknown column `{unknown}`"))
                .hint("declare it among the columns")
                .at(unknown.span));
        }
        let origin =
            Origin { columns: spec.columns.clone(), ..Origin::single(name.to_string(), Vec::new(), Vec::new()) };
        let input = Input::new(origin, &Options::default(), &[], &self.settings.zone()?, 0)?;
        Transform::new(&input, &input.raw_columns(&physical), None, false).await.map(drop)
    }

    fn warn_of_differences(&self, name: &TableRef, existing: &Existing, wanted: &TableSpec) -> Result<()> {
        let stored = match existing {
            Existing::Declared(stored) => {
                let without_options =
                    |spec: &TableSpec| TableSpec { options: Options::default(), ..spec.clone() }.to_sql();
                match self.compare(&stored.options, &wanted.options) {
                    _ if without_options(stored) != without_options(wanted) => {}
                    Likeness::Same => return Ok(()),
                    Likeness::Moved => return self.warehouse.store.put_declared_table(name, wanted),
                    Likeness::Different => {}
                }
                tracing::warn!(
                    "the table `{name}` exists with another definition, which stays; CREATE OR REPLACE TABLE would change it"
                );
                return Ok(());
            }
            Existing::Stored(stored) => &stored.definition,
            Existing::View => return Err(is_a_view(name)),
        };
        let declared = physical_columns(&wanted.columns);
        let missing: Vec<_> =
            wanted.columns.iter().filter(|column| types::find(&stored.columns, &column.name.text).is_none()).collect();
        if !missing.is_empty() {
            let columns = missing.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
            tracing::warn!(
                "the table `{name}` exists with fewer columns; ALTER TABLE {name} ADD COLUMN ({columns}) would add them"
            );
        }
        warn_of_other_types(name, &stored.columns, &declared);
        let is_fed = self.warehouse.store.pipelines()?.iter().any(|pipeline| pipeline.sink.key() == name.key());
        let outline = |columns: &mut dyn Iterator<Item = &FieldRef>| -> Vec<_> {
            columns
                .map(|column| {
                    (column.name().to_lowercase(), column.is_nullable(), column.metadata().get("comment").cloned())
                })
                .collect()
        };
        let present =
            outline(&mut declared.iter().filter(|column| types::find(&stored.columns, column.name()).is_some()));
        let is_alike = outline(&mut stored.columns.iter()) == present
            && stored.comment == wanted.comment
            && spec_of(stored).options.reads_like(&wanted.options);
        // A pipeline is meant to change its table.
        let key = names_of(&wanted.primary_key);
        let has_other_key = !(types::same_names(&stored.key, &key) || (is_fed && key.is_empty()));
        if has_other_key || !is_partitioned_by(stored, &wanted.partition_by) || !(is_fed || is_alike) {
            tracing::warn!(
                "the table `{name}` exists with another definition, which stays; DROP TABLE {name} would let it be created anew, without its rows"
            );
        }
        Ok(())
    }
}

pub(in crate::engine) fn warn_of_other_types(name: &TableRef, stored: &Fields, declared: &Fields) {
    for column in declared {
        if let Some((_, old)) =
            types::find(stored, column.name()).filter(|(_, old)| old.data_type() != column.data_type())
        {
            let (old, new) = (types::name(old.data_type()), types::name(column.data_type()));
            tracing::warn!(
                "the column `{}` of `{name}` is {old} and stays so, not {new}; DROP TABLE {name} would let it be created anew, without its rows",
                column.name()
            );
        }
    }
}

pub(in crate::engine) fn is_partitioned_by(table: &Definition, columns: &[Ident]) -> bool {
    table.partition_by.len() == columns.len()
        && table.partition_by.iter().zip(columns).all(|(a, b)| same_name(a, &b.text))
}

pub(in crate::engine) fn already_exists(table: &TableRef, name: &Name) -> Error {
    Error::new(format!("the table `{table}` already exists"))
        .hint("write CREATE TABLE IF NOT EXISTS to keep it and its rows, or DROP TABLE it first")
        .at(name.span())
}

pub(in crate::engine) fn cannot_replace(table: &TableRef, name: &Name) -> Error {
    Error::new(format!(
        "OR REPLACE swaps one declared source for another, and would lose or hide the rows of `{table}`"
    ))
    .hint(format!("DROP TABLE {table} first, or write IF NOT EXISTS"))
    .at(name.span())
}

pub(in crate::engine) fn is_a_view(name: &TableRef) -> Error {
    Error::new(format!("`{name}` is a view")).hint("CREATE OR REPLACE VIEW changes it, and DROP VIEW removes it")
}

pub(in crate::engine) fn names_of(columns: &[Ident]) -> Vec<String> {
    columns.iter().map(|column| column.text.clone()).collect()
}

fn plain_definition(name: &Name, spec: &TableSpec) -> Result<Definition> {
    if let Some(column) = spec.columns.iter().find(|column| !matches!(column.kind, ColumnKind::Physical { .. })) {
        return Err(Error::new(format!("only a source can have the computed or metadata column `{}`", column.name))
            .hint("give it a type, use ADD COLUMN after AS TABLE, or with LIKE add (EXCLUDING GENERATED EXCLUDING METADATA)")
            .at(column.name.span));
    }
    if spec.columns.is_empty() {
        return Err(Error::new(format!("the table `{name}` has no columns"))
            .hint("declare some, or take them from a source with AS TABLE or LIKE")
            .at(name.span()));
    }
    definition(spec, physical_columns(&spec.columns), &names_of(&spec.primary_key))
}

/// The unit and the column of a partition such as `day(ts)`.
fn time_partition(partition: &Ident, kind: Kind) -> Result<Option<(&str, &str)>> {
    match by_time(&partition.text).filter(|_| !partition.quoted) {
        Some(_) if kind != Kind::Iceberg => {
            Err(Error::new(format!("PARTITIONED BY takes column names, not expressions, in a {kind} table"))
                .hint("compute the column with ADD COLUMN (name AS ..) or in the query, and name it here")
                .at(partition.span))
        }
        found => Ok(found),
    }
}

/// The table that `spec` describes, given its columns and its key.
pub(in crate::engine) fn definition(spec: &TableSpec, columns: Fields, key: &[String]) -> Result<Definition> {
    let span_of = |name: &str| spec.primary_key.iter().rfind(|column| column.is(name)).and_then(|column| column.span);
    if let Some(name) = types::repeated_name(key.iter().map(String::as_str)) {
        return Err(Error::new(format!("the key names `{name}` twice")).at(span_of(name)));
    }
    let spelled = |name: &String| match types::find(&columns, name) {
        Some((_, column)) => Ok(column.name().clone()),
        None => Err(Error::new(format!("the key column `{name}` is not a column of the table"))
            .hint(format!("the columns are {}", some_of(columns.iter().map(|column| column.name()))))
            .at(span_of(name))),
    };
    let key = key.iter().map(spelled).collect::<Result<_>>()?;
    let kind = if let SinkKind::Table(kind) = SinkKind::of(&spec.options)? { kind } else { Kind::Delta };
    let mut partition_by = Vec::new();
    for name in &spec.partition_by {
        let by_time = if types::find(&columns, &name.text).is_some() { None } else { time_partition(name, kind)? };
        let Some((_, column)) = types::find(&columns, by_time.map_or(&name.text, |(_, column)| column)) else {
            let hint = format!("the columns are {}", some_of(columns.iter().map(|column| column.name())));
            return Err(Error::new(format!("the partition column `{name}` is not a column of the table"))
                .hint(hint)
                .at(name.span));
        };
        let type_name = types::name(column.data_type());
        if let Some((unit, _)) = by_time {
            if !matches!(
                (column.data_type(), unit),
                (DataType::Timestamp(..), _) | (DataType::Date32, "year" | "month" | "day")
            ) {
                return Err(Error::new(format!(
                    "a table cannot be partitioned by the {unit} of `{}`, which is {type_name}",
                    column.name()
                ))
                .hint("declare it as TIMESTAMP, or add such a column")
                .at(name.span));
            }
            partition_by.push(format!("{unit}({})", column.name()));
            continue;
        }
        if !can_partition_by(column.data_type()) {
            return Err(Error::new(format!("a table cannot be partitioned by `{name}`, which is {type_name}"))
                .hint("add a column with a plain value for it")
                .at(name.span));
        }
        if matches!(column.data_type(), DataType::Timestamp(..)) || column.data_type().is_floating() {
            tracing::warn!(
                "each value of `{name}`, which is {type_name}, becomes a partition; something coarser, such as a day, makes fewer files"
            );
        }
        partition_by.push(column.name().clone());
    }
    if kind == Kind::Delta && partition_by.len() == columns.len() {
        return Err(Error::new("a table needs a column that is not a partition column")
            .at(spec.partition_by.first().and_then(|name| name.span)));
    }
    let options =
        spec.options.iter().filter(|entry| entry.key != NAME.key).map(|entry| (entry.key.clone(), entry.value.clone()));
    Ok(Definition { kind, columns, key, partition_by, comment: spec.comment.clone(), options: options.collect() })
}
