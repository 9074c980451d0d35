//! What a table does about a change of its source, by `schema.change.behavior`. Nothing here does I/O.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef};
use freshet_api::{
    Error, Result,
    change::{SourceColumn, TableChange, constant},
    error::{excerpt, some_of},
    shape::Shape,
    sink::{Backfill, ColumnEdits, Filling, RowFilter},
    types::{self, has_name, quote_name, same_name},
};

use super::{
    options::{BEHAVIOR, Behavior},
    recipe::{Recipe, Stage},
    source_tables::{Implied, SourceTable, SourceTables},
};
use crate::catalog::history::SchemaChange;

/// The table after the changes of one record.
pub struct Evolved {
    pub shape: Shape,
    pub columns: Vec<FieldRef>,
    pub edits: ColumnEdits,
    pub cleared: Option<RowFilter>,
    pub is_reloaded: bool,
    pub history: Vec<SchemaChange>,
    pub warnings: Vec<String>,
    pub source: SourceTable,
}

struct Evolution<'a> {
    recipe: &'a Recipe,
    tables: &'a SourceTables,
    sink: &'a str,
    changes: &'a [Implied],
    result: Evolved,
}

/// Why the table cannot mirror a change.
type Obstacle = String;

/// `source` is the source table as it is after `changes`. `sink` is the table's name.
pub fn evolve(
    (recipe, stage, sink): (&Recipe, &Stage, &str),
    tables: &SourceTables,
    source: SourceTable,
    changes: &[Implied],
) -> Result<Evolved> {
    let result = Evolved {
        shape: Shape::clone(&stage.shape),
        columns: stage.columns.to_vec(),
        edits: ColumnEdits::default(),
        cleared: None,
        is_reloaded: false,
        history: Vec::new(),
        warnings: Vec::new(),
        source,
    };
    let mut evolution = Evolution { recipe, tables, sink, changes, result };
    for Implied { change, or_renamed_to } in changes {
        match change {
            TableChange::Truncate => evolution.empty("truncated")?,
            TableChange::DropTable => evolution.drop_table()?,
            TableChange::Reload(key) => evolution.reload(key)?,
            TableChange::Unreadable(sql) => evolution.unreadable(sql)?,
            TableChange::RenameTable => evolution.note_table_rename()?,
            _ if !recipe.evolves() => evolution.pass_over(change),
            TableChange::AddColumn(column) => evolution.add(column)?,
            TableChange::DropColumn(name) => evolution.drop(name, or_renamed_to.as_ref())?,
            TableChange::RenameColumn { from, to } => evolution.rename(from, to)?,
        }
    }
    Ok(evolution.result)
}

impl Evolution<'_> {
    fn column(&self, name: &str) -> Option<FieldRef> {
        self.result.columns.iter().find(|column| same_name(column.name(), name)).cloned()
    }

    fn others(&self) -> impl Iterator<Item = &SourceTable> {
        self.tables.iter().filter(|other| !other.is_same_table(&self.result.source))
    }

    fn refusal(&self, what: &str, why: &str, cure: &str) -> Error {
        Error::new(format!("`{}` {what}, {why}", self.result.source.name))
            .hint(format!("{cure}, or set '{}' = 'lenient'", BEHAVIOR.key))
    }

    /// Decides whether `what` is mirrored, which `how` says it can be or not.
    fn mirrors<T>(&mut self, what: &str, cure: &str, instead: &str, how: Result<T, Obstacle>) -> Result<Option<T>> {
        let name = &self.result.source.name;
        let warning = match (self.recipe.input.options.behavior, how) {
            (Behavior::Exception, _) => {
                return Err(self.refusal(what, &format!("and '{}' is 'exception'", BEHAVIOR.key), cure));
            }
            (Behavior::Evolve | Behavior::TryEvolve, Ok(way)) => return Ok(Some(way)),
            (Behavior::Evolve, Err(obstacle)) => {
                return Err(self.refusal(what, &format!("which the table cannot mirror: {obstacle}"), cure));
            }
            (Behavior::TryEvolve, Err(obstacle)) => format!("`{name}` {what}; {instead}, since {obstacle}"),
            (Behavior::Lenient | Behavior::Ignore, _) => format!("`{name}` {what}; {instead}"),
        };
        self.result.warnings.push(warning);
        Ok(None)
    }

    /// The table's rows that came from this source table.
    fn own_rows(&self) -> Result<RowFilter, Obstacle> {
        let (source, columns) = (&self.result.source, self.recipe.input.origin_columns());
        if self.recipe.shares_table {
            Err("another pipeline feeds it too".into())
        } else if self.recipe.query.is_none()
            && !columns.is_empty()
            && self.others().all(|other| (&other.catalog, &other.name) != (&source.catalog, &source.name))
        {
            let values = source.catalog.iter().chain([&source.name.database, &source.name.table]).cloned().collect();
            Ok(RowFilter { columns: columns.iter().map(|name| (*name).into()).collect(), values: vec![values] })
        } else if self.others().next().is_none() {
            Ok(RowFilter::default())
        } else {
            Err("nothing in it tells that table's rows from those of others".into())
        }
    }

    fn check_unpinned(&self, name: &str) -> Result<(), Obstacle> {
        let rules = &self.result.shape.rules;
        let data_columns = self.result.columns.len().saturating_sub(self.recipe.partition_by.len());
        match () {
            () if self.recipe.shares_table => Err("another pipeline feeds it too".into()),
            () if rules.declared.contains(name) => Err("the statement declares that column".into()),
            () if rules.never_string.contains(name) => {
                Err("its key, its partitioning or an added column uses that column".into())
            }
            () if data_columns <= 1 => Err("that is its last column".into()),
            () => Ok(()),
        }
    }

    fn empty(&mut self, verb: &str) -> Result<()> {
        let rows = match self.result.source.sequences.len() {
            1 => self.own_rows(),
            _ => Err("the rows come through several partitions, so it is unknown which ones came before".into()),
        };
        if let Some(rows) =
            self.mirrors(&format!("was {verb}"), "TRUNCATE the table and SKIP the record", "its rows stay", rows)?
        {
            self.result.cleared = Some(rows);
            self.result.source.left_in.clear();
            self.result.history.push(SchemaChange::emptied(verb));
        }
        Ok(())
    }

    fn drop_table(&mut self) -> Result<()> {
        let source = &mut self.result.source;
        if let Some(before) = self.tables.iter().find(|before| before.is_same_table(source)) {
            let had = self.result.columns.iter().map(|column| column.name());
            source
                .left_in
                .extend(had.filter(|name| before.has_column(name) && !has_name(&before.left_in, name)).cloned());
        }
        self.empty("dropped")
    }

    fn reload(&mut self, key: &[String]) -> Result<()> {
        self.result.source.check_key(self.recipe, key)?;
        let name = self.result.source.name.clone();
        self.result.cleared = Some(self.own_rows().map_err(|obstacle| {
            Error::new(format!("`{name}` has to be copied again, and the table cannot take its rows back: {obstacle}"))
                .hint("ALTER PIPELINE .. RESNAPSHOT reads the whole source again")
        })?);
        let gone = self.result.source.gone.iter().filter(|name| self.column(name).is_some());
        if gone.clone().next().is_some() {
            let gone = some_of(gone);
            self.result.warnings.push(format!("`{name}` is copied again, after which its rows read NULL in {gone}"));
        }
        self.result.is_reloaded = true;
        self.result.source.unfilled.clear();
        self.result.source.left_in.clear();
        self.result.history.push(SchemaChange::emptied("copied again"));
        Ok(())
    }

    /// Online schema changes end with such a rename, after which the table has the same rows.
    fn note_table_rename(&mut self) -> Result<()> {
        let what = "was renamed, or has had another table take its name";
        if self.recipe.input.options.behavior == Behavior::Exception {
            return self.mirrors(what, "SKIP the record", "", Ok(())).map(drop);
        }
        self.result.warnings.push(format!("`{}` {what}; its rows stay", self.result.source.name));
        Ok(())
    }

    /// For a table whose columns do not follow.
    fn pass_over(&mut self, change: &TableChange) {
        let is_read = |name: &String| types::find(&self.result.shape.columns, name).is_some();
        let warning = match change {
            TableChange::DropColumn(name) | TableChange::RenameColumn { from: name, .. } if is_read(name) => {
                format!("no longer has the column `{name}`, which reads NULL from now on")
            }
            TableChange::AddColumn(SourceColumn { name, default: Some(_), .. }) if is_read(name) => {
                format!("has added `{name}` with a default, and earlier rows read NULL")
            }
            _ => return,
        };
        self.result.warnings.push(format!("`{}` {warning}", self.result.source.name));
    }

    fn unreadable(&mut self, sql: &str) -> Result<()> {
        let what = format!("was changed by `{}`, whose effect is unknown", excerpt(sql));
        let cure = "change the table to match and SKIP the record";
        self.mirrors::<()>(&what, cure, "stored rows stay as they are", Err("it cannot tell what to change".into()))
            .map(drop)
    }

    /// Returns the new column.
    fn append(&mut self, name: &str, data_type: &DataType) -> Result<FieldRef> {
        let columns = self.result.shape.with_column(&Field::new(name, data_type.clone(), true), 0);
        self.result.shape.columns = columns.map_err(|fault| Error::new(fault.reason))?;
        let column = types::nullable(name, data_type.clone());
        self.result.columns.push(Arc::clone(&column));
        self.result.history.push(SchemaChange::added(&column));
        // Its name may be that of a column that the same statement drops.
        if self.result.history.iter().any(|change| change.removes(name)) {
            self.result.edits.moves.push((name.into(), None));
        }
        Ok(column)
    }

    /// A column that was dropped, and stayed in the table, must not show its old values when it is added again.
    fn forget_old_values(&mut self, name: &str) {
        let own = &self.result.source;
        let was_gone = self.tables.iter().any(|before| before.is_same_table(own) && has_name(&before.gone, name));
        let drops = |own: &Implied| matches!(&own.change, TableChange::DropColumn(gone) if same_name(gone, name));
        if let Some(rows) = self.own_rows().ok().filter(|_| was_gone || self.changes.iter().any(drops)) {
            self.result.edits.backfills.push(Backfill { column: name.into(), value: Filling::Null, rows });
        }
    }

    fn add(&mut self, column: &SourceColumn) -> Result<()> {
        let SourceColumn { name, data_type, is_required, default } = column;
        let cure = format!("ALTER TABLE {} ADD COLUMN {} {}", self.sink, quote_name(name), types::name(data_type));
        let stored = match self.column(name) {
            Some(stored) => {
                self.forget_old_values(name);
                stored
            }
            None if self.recipe.input.options.behavior == Behavior::Exception => {
                return self.mirrors(&format!("has the new column `{name}`"), &cure, "", Ok(())).map(drop);
            }
            None if *is_required && !self.recipe.is_internal => {
                let table = &self.result.source.name;
                return Err(Error::new(format!("`{table}` has the new column `{name}`, which is NOT NULL without a default, so earlier rows have no value for it"))
                    .hint(format!("{cure}, in which they read NULL")));
            }
            None => self.append(name, data_type)?,
        };
        let Some(text) = default else { return Ok(()) };
        match constant(text, stored.data_type(), &self.recipe.input.zone)
            .and_then(|value| Ok((value, self.own_rows()?)))
        {
            Ok((value, rows)) => {
                self.result.edits.backfills.push(Backfill {
                    column: name.clone(),
                    value: Filling::Constant(value),
                    rows,
                });
                self.result.source.defaults.insert(name.clone(), text.clone());
            }
            Err(why) => {
                self.result.warnings.push(format!("earlier rows read NULL in `{name}`, and not its default: {why}"))
            }
        }
        Ok(())
    }

    fn remove(&mut self, column: &FieldRef) {
        let is_other = |other: &&FieldRef| !same_name(other.name(), column.name());
        self.result.columns.retain(|other| is_other(&other));
        self.result.shape.columns = self.result.shape.columns.iter().filter(is_other).cloned().collect();
        self.result.edits.moves.retain(|(to, _)| !same_name(to, column.name()));
        self.result.history.push(SchemaChange::dropped(column));
    }

    /// Whether another of its sequences may still bring rows with the column.
    fn is_still_coming(&self, name: &str) -> bool {
        self.result.source.sequences.len() > 1 && self.result.source.has_column(name)
    }

    /// Whether rows with a value in the column have come, or may still come, from anywhere else.
    fn is_in_use(&self, name: &str) -> bool {
        self.is_still_coming(name)
            || self.others().any(|other| other.has_column(name) || has_name(&other.left_in, name))
    }

    /// Takes this source table's values out of a column that stays for others.
    fn vacate(&mut self, name: &str, obstacle: Option<Obstacle>) {
        match obstacle.map_or_else(|| self.own_rows(), Err) {
            _ if self.is_still_coming(name) => {}
            Ok(rows) => self.result.edits.backfills.push(Backfill { column: name.into(), value: Filling::Null, rows }),
            Err(obstacle) => self.result.warnings.push(format!(
                "`{}` no longer has the column `{name}`; its earlier rows keep their values, since {obstacle}",
                self.result.source.name
            )),
        }
    }

    /// The stored column with the values that this source table's rows have in `name`, after the edits so far.
    fn stored_name(&self, name: &str) -> Option<String> {
        let ColumnEdits { moves, backfills } = &self.result.edits;
        match backfills.iter().rfind(|backfill| same_name(&backfill.column, name)).map(|backfill| &backfill.value) {
            Some(Filling::Column(stored)) => Some(stored.clone()),
            Some(Filling::Null) => None,
            _ => moves.iter().find(|(to, _)| same_name(to, name)).map_or(Some(name.into()), |(_, from)| from.clone()),
        }
    }

    fn drop(&mut self, name: &str, successor: Option<&SourceColumn>) -> Result<()> {
        let Some(column) = self.column(name) else { return Ok(()) };
        let mut cure = format!("ALTER TABLE {} DROP COLUMN {}", self.sink, quote_name(name));
        let mut how = self.check_unpinned(name);
        if let Some(successor) = successor.filter(|successor| successor.data_type == *column.data_type()) {
            cure += &format!(" or RENAME COLUMN {} TO {}", quote_name(name), quote_name(&successor.name));
            how = how.and(Err(format!("its schemas do not tell whether it was renamed to `{}`", successor.name)));
        }
        let (is_in_use, obstacle) = (self.is_in_use(name), how.clone().err());
        let what = format!("no longer has the column `{name}`");
        let mirrored = self.mirrors(
            &what,
            &cure,
            "it stays, and reads NULL in new rows",
            how.or_else(|obstacle| if is_in_use { Ok(()) } else { Err(obstacle) }),
        )?;
        if mirrored.is_some() && !is_in_use {
            self.remove(&column);
        } else if mirrored.is_some() {
            self.vacate(name, obstacle);
        }
        self.result
            .source
            .unfilled
            .extend(successor.filter(|_| mirrored.is_none()).map(|successor| successor.name.clone()));
        Ok(())
    }

    fn rename(&mut self, from: &str, to: &str) -> Result<()> {
        let Some(column) = self.column(from) else { return Ok(()) };
        let cure = match has_name(&self.recipe.keys.table, from) {
            true => format!("DROP TABLE {} and create it again", self.sink),
            false => format!("ALTER TABLE {} RENAME COLUMN {} TO {}", self.sink, quote_name(from), quote_name(to)),
        };
        let how = self.check_unpinned(from).and_then(|()| self.own_rows());
        let rows = self.mirrors(
            &format!("has renamed `{from}` to `{to}`"),
            &cure,
            "earlier rows keep their values under the old name",
            how,
        )?;
        let stored_name = self.stored_name(from);
        let (is_in_use, is_free) = (self.is_in_use(from), self.column(to).is_none());
        if rows.is_some() && is_free && !is_in_use && self.others().next().is_none() {
            self.result.shape.rules.check_free(to).map_err(Error::new)?;
            let renamed = |other: &FieldRef| {
                if same_name(other.name(), from) {
                    Arc::new(Field::clone(other).with_name(to))
                } else {
                    Arc::clone(other)
                }
            };
            self.result.columns = self.result.columns.iter().map(renamed).collect();
            self.result.shape.columns = self.result.shape.columns.iter().map(renamed).collect();
            self.result.edits.moves.retain(|(name, _)| !same_name(name, from));
            self.result.edits.moves.push((to.into(), stored_name));
            self.result.history.push(SchemaChange::renamed(&column, to));
            return Ok(());
        }
        if is_free {
            self.append(to, column.data_type())?;
        } else {
            self.forget_old_values(to);
        }
        match rows {
            Some(rows) => {
                self.result.edits.backfills.extend(stored_name.map(|name| Backfill {
                    column: to.into(),
                    value: Filling::Column(name),
                    rows,
                }));
                if is_in_use { self.vacate(from, None) } else { self.remove(&column) }
            }
            None if !has_name(&self.result.source.unfilled, to) => self.result.source.unfilled.push(to.into()),
            None => {}
        }
        Ok(())
    }
}
