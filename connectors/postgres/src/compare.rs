//! How a table has been altered. The log has no DDL, so this goes by the catalog, in which a column keeps its number
//! for life. Where what became of the rows is not certain, the table is copied again.

use freshet_api::{
    change::{SourceColumn, TableChange, constant},
    types::{Zone, same_name},
};
use freshet_database::{Layout, Verdict};

use crate::{
    table::{Column, Table, spelling},
    types::{Kind, items},
};

/// From `before` to how it is `now`, or to how it was when the log had rows with `layout`.
pub fn verdict(before: &Table, now: Option<Table>, layout: Option<&Layout>) -> Verdict<Table> {
    let compared = match (now, layout) {
        (Some(now), _) if key_numbers(before) != key_numbers(&now) => Err("has had its key changed".into()),
        // Whatever else has happened to it may lie further on in the log.
        (_, Some(layout)) if before.has_layout(layout) => Ok((before.clone(), Vec::new())),
        (None, None) => Ok((before.clone(), Vec::new())),
        (None, Some(_)) => Err("was altered and then dropped".into()),
        (Some(now), Some(layout)) if !now.has_layout(layout) => changes(before, &now)
            .and_then(|_| between(before, &now, layout))
            .and_then(|then| Ok((then.clone(), changes(before, &then)?))),
        (Some(now), _) => changes(before, &now).map(|changes| (now, changes)),
    };
    compared.map_or_else(Verdict::CopyAgain, |(table, changes)| Verdict::Follow(table, changes))
}

fn key_numbers(table: &Table) -> Vec<Option<i32>> {
    table.key.iter().map(|name| Some(table.column(name)?.number)).collect()
}

/// The table as it was on its way from `before` to `now`, given that each column is one that either has.
fn between(before: &Table, now: &Table, layout: &Layout) -> Result<Table, String> {
    let column = |(field, spelled): (&arrow::datatypes::FieldRef, &String)| {
        let named = [before, now].into_iter().filter_map(|table| table.column(field.name()));
        named.into_iter().find(|column| spelling(column.type_id) == *spelled).cloned()
    };
    let columns = layout.columns.iter().zip(&layout.marks).map(column).collect::<Option<Vec<_>>>();
    let columns = columns.filter(|columns| columns.is_sorted_by(|a, b| a.number < b.number));
    let mut then = before.clone();
    (then.columns, then.stamp) = (columns.ok_or("was altered several times over")?, String::new());
    then.last_number =
        before.last_number.map(|last| then.columns.iter().map(|column| column.number).fold(last, i32::max));
    Ok(then)
}

/// The value that the rows have in a new column, as the engine reads a default.
fn default_of(column: &Column, is_rewritten: bool) -> Result<Option<String>, String> {
    let unknown = || format!("has the new column `{}`, whose values the server has filled in", column.name);
    let Some(missing) = &column.missing else {
        // A rewrite stores the default, which may have been dropped since.
        return if is_rewritten { Err(unknown()) } else { Ok(None) };
    };
    // An array of boxes has other separators.
    let mut values = items(missing).filter(|values| values.len() == 1).ok_or_else(unknown)?;
    let Some(text) = values.pop().flatten() else { return Ok(None) };
    let text = match column.kind {
        Kind::Boolean => (text == "t").to_string(),
        Kind::Instant => text + ":00",
        Kind::Bytes | Kind::Array(_) => return Err(unknown()),
        _ => text,
    };
    let is_plain = Zone::utc().is_ok_and(|utc| constant(&text, &column.kind.data_type(), &utc).is_ok());
    if is_plain { Ok(Some(text)) } else { Err(unknown()) }
}

/// Refuses new columns that may have had values which the log does not show, or shows under the name of another.
fn check_new_columns(before: &Table, after: &Table) -> Result<(), String> {
    let Some((last, now)) = before.last_number.zip(after.last_number) else { return Ok(()) };
    let is_new = |column: &&Column| before.columns.iter().all(|other| other.number != column.number);
    let new: Vec<_> = after.columns.iter().filter(is_new).collect();
    match new.first() {
        Some(first) if first.number <= last => Err(format!("no longer generates `{}`", first.name)),
        Some(_) if now - last > new.len() as i32 => Err("was altered several times over".into()),
        _ => Ok(()),
    }
}

fn changes(before: &Table, after: &Table) -> Result<Vec<TableChange>, String> {
    let is_rewritten = before
        .files
        .iter()
        .any(|(oid, (file, since, _))| after.files.get(oid).is_none_or(|now| (now.0, now.1) != (*file, *since)));
    // A file has the number of its table until that is truncated or made logged, of which the log says nothing.
    let has_unlogged_past = after
        .files
        .iter()
        .any(|(oid, (file, _, is_attached))| (*is_attached || file != oid) && !before.files.contains_key(oid));
    if before.identity != after.identity || !after.is_logged_whole() {
        return Err("was renamed, replaced or kept out of the log".into());
    } else if before.published_by.is_some_and(|by| after.published_by != Some(by)) {
        return Err("has had its publication changed".into());
    } else if after.is_partitioned && (is_rewritten || has_unlogged_past) {
        return Err("has had partitions changed".into());
    }
    check_new_columns(before, after)?;
    let twin =
        |table: &Table, column: &Column| table.columns.iter().find(|other| other.number == column.number).cloned();
    let dropped = before.columns.iter().filter(|column| twin(after, column).is_none());
    let mut changes: Vec<_> = dropped.map(|column| TableChange::DropColumn(column.name.clone())).collect();
    for column in &after.columns {
        let (name, old) = (column.name.clone(), twin(before, column));
        // The log does not show when a name passed from one column to another.
        if before.columns.iter().any(|holder| same_name(&holder.name, &name) && holder.number != column.number) {
            return Err(format!("has given the name `{name}` to another column"));
        }
        match old {
            None => {
                let (data_type, default) = (column.kind.data_type(), default_of(column, is_rewritten)?);
                changes.push(TableChange::AddColumn(SourceColumn { name, data_type, is_required: false, default }));
            }
            Some(old) if (is_rewritten && old.altered_by != column.altered_by) || old.is_unlike(column) => {
                return Err(format!("has had `{name}` redefined, which can change its values"));
            }
            Some(old) if old.labels.iter().any(|label| !column.labels.contains(label)) => {
                return Err(format!("has had a value of `{name}` renamed"));
            }
            Some(old) if same_name(&old.name, &name) => {}
            Some(old) => changes.push(TableChange::RenameColumn { from: old.name, to: name }),
        }
    }
    Ok(changes)
}

impl Column {
    /// More digits need no rewrite, and change no value. Nor does `cidr` to `inet` need one, but it prints otherwise.
    fn is_unlike(&self, new: &Self) -> bool {
        const CIDR: u32 = 650;
        let is_decimal = matches!((&self.kind, &new.kind), (Kind::Decimal { .. }, Kind::Decimal { .. }));
        (self.kind != new.kind && !is_decimal) || (self.type_id.0 == CIDR && new.type_id.0 != CIDR)
    }
}
