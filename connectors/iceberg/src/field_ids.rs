//! Which id a field has. A new one gets its id when a data file first has it, before any commit knows of it.

use std::collections::{HashMap, HashSet};

use arrow::datatypes::{DataType, FieldRef, Fields};
use freshet_api::{
    Error, Result,
    types::{self, widen::retyped},
};
use freshet_table::Transaction;

use crate::{
    Iceberg,
    metadata::Metadata,
    schema::{below, children, id_of, map_children, path_of, walk, with_id},
};

#[derive(Default)]
pub struct FieldIds {
    /// The schema's id and the table's last field id, which the drafts count on from.
    base: (i64, i32),
    /// By path.
    known: HashMap<String, (i32, DataType)>,
    drafts: HashMap<(String, String), i32>,
}

/// Whether readers take a stored value of one type for the other, leaving what is nested aside.
fn promotes(from: &DataType, to: &DataType) -> bool {
    use DataType::*;
    match (from, to) {
        (Int8, Int16) | (Int8 | Int16, Int32) | (Int8 | Int16 | Int32, Int64) => true,
        (Decimal128(from, scale), Decimal128(to, same)) => from <= to && scale == same,
        (Struct(_), Struct(_)) | (List(_), List(_)) | (Map(..), Map(..)) => true,
        _ => from == to,
    }
}

fn promotes_deeply(from: &DataType, to: &DataType) -> bool {
    let now = children(to).into();
    let stays = |old: &FieldRef| {
        types::find(&now, old.name()).is_some_and(|(_, new)| promotes_deeply(old.data_type(), new.data_type()))
    };
    promotes(from, to) && children(from).iter().all(stays)
}

/// The stored column that a column takes its values from.
fn origin(change: &Transaction<'_>, name: &str) -> Option<String> {
    let moved = change.edits.moves.iter().find(|(to, _)| types::same_name(to, name));
    moved.map_or_else(|| Some(name.into()), |(_, from)| from.clone())
}

/// Whether the change is one of ids and names alone.
pub fn keeps_files(change: &Transaction<'_>) -> bool {
    let mut taken = HashSet::new();
    let is_sound =
        |column: &FieldRef| match origin(change, column.name()).and_then(|from| types::find(change.based_on, &from)) {
            Some((index, old)) => taken.insert(index) && promotes_deeply(old.data_type(), column.data_type()),
            None => true,
        };
    change.edits.backfills.is_empty() && change.columns.iter().all(is_sound)
}

impl FieldIds {
    pub fn new(metadata: &Metadata) -> Self {
        let mut known = HashMap::new();
        walk(&metadata.columns, "", &mut |path, field| {
            drop(known.insert(path.to_owned(), (id_of(field), field.data_type().clone())))
        });
        Self {
            base: (metadata.stored.current_schema_id, metadata.stored.last_column_id),
            known,
            drafts: HashMap::new(),
        }
    }

    pub fn rebase(&mut self, metadata: &Metadata) {
        if self.base != (metadata.stored.current_schema_id, metadata.stored.last_column_id) {
            *self = Self::new(metadata);
        }
    }

    /// `columns` as Iceberg has them. `origin` gives the stored column whose ids a column keeps.
    pub fn assign(&mut self, columns: &Fields, origin: &dyn Fn(&str) -> Option<String>) -> Fields {
        let assigned = |column: &FieldRef| {
            let stored = origin(column.name()).map(|name| path_of("", &name));
            self.assign_field(column, &path_of("", column.name()), stored.as_deref())
        };
        columns.iter().map(assigned).collect()
    }

    fn assign_field(&mut self, field: &FieldRef, path: &str, stored: Option<&str>) -> FieldRef {
        let field = match field.data_type() {
            DataType::Int8 | DataType::Int16 => retyped(field, DataType::Int32),
            _ => field.clone(),
        };
        // A float that becomes a double is written again, and may keep its id.
        let fits = |own: &DataType| {
            promotes(own, field.data_type()) || (own, field.data_type()) == (&DataType::Float32, &DataType::Float64)
        };
        let id = match stored.and_then(|path| self.known.get(path)).filter(|(_, own)| fits(own)) {
            Some((id, _)) => *id,
            None => {
                let kind =
                    if field.data_type().is_nested() { below("", &field) } else { types::name(field.data_type()) };
                let next = self.base.1 + self.drafts.len() as i32 + 1;
                *self.drafts.entry((path.into(), kind)).or_insert(next)
            }
        };
        let inner = |parent: &str, child: &FieldRef| path_of(&below(parent, &field), child.name());
        let mut assign = |child: &FieldRef| {
            self.assign_field(child, &inner(path, child), stored.map(|stored| inner(stored, child)).as_deref())
        };
        with_id(&map_children(&field, &mut assign), Some(id))
    }
}

impl Iceberg {
    /// The table's columns after a change, with their ids. Files that are written anew go by the new names.
    pub(crate) fn next_columns(&self, change: &Transaction<'_>, keeps_files: bool) -> Result<Fields> {
        let mut ids = self.ids.lock();
        ids.rebase(&self.metadata);
        let columns =
            ids.assign(change.columns, &|name| if keeps_files { origin(change, name) } else { Some(name.into()) });
        let is_derived =
            |name: &str| self.metadata.spec.fields.iter().any(|own| own.name == name && own.transform != "identity");
        if let Some(column) = columns.iter().find(|column| is_derived(column.name())) {
            return Err(Error::new(format!(
                "Iceberg cannot take the column name `{}`, which a partition has",
                column.name()
            ))
            .hint("give the column another name"));
        }
        let is_source = |id: i32| {
            self.metadata.stored.partition_specs.iter().flat_map(|spec| &spec.fields).any(|field| field.source_id == id)
        };
        let is_lost = |old: &&FieldRef| is_source(id_of(old)) && columns.iter().all(|new| id_of(new) != id_of(old));
        match self.metadata.columns.iter().find(is_lost) {
            Some(old) => Err(Error::new(format!(
                "Iceberg cannot drop the partition column `{}`, or change its type in this way",
                old.name()
            ))
            .hint("keep the column as it is with a query, or write to a new table")),
            None => Ok(columns),
        }
    }
}
