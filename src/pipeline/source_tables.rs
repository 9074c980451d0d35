//! What a pipeline knows of the tables that its records speak of, by which it tells that one of them has changed.
//!
//! It is stored among the positions, so it commits with the rows, and a commit writes only what has moved.

use std::{collections::BTreeMap, sync::Arc};

use freshet_api::{
    Error, Result,
    change::{Absence, Heading, Notice, SourceColumn, TableChange},
    progress::{Advance, Position, Progress, SplitId},
    source::TableName,
    types::{self, has_name, same_name},
};
use serde::{Deserialize, Serialize};

use super::{input::Merges, options::Behavior, recipe::Recipe};

/// No connector's splits start like this.
pub const SPLIT_PREFIX: &str = "freshet:";
const VERSION: u32 = 1;

/// One table, as one topic or folder carries it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SourceTable {
    /// Only where the pipeline merges catalogs.
    pub catalog: Option<String>,
    pub carrier: TableName,
    pub name: TableName,
    /// Each sequence that has had a row of it, with its columns there if those come with a schema.
    pub sequences: BTreeMap<i32, Vec<String>>,
    /// Columns that were added with a default, which rows of an older schema get too.
    pub defaults: BTreeMap<String, String>,
    /// Columns that it no longer has.
    pub gone: Vec<String>,
    /// Columns that it has renamed to, where the table's earlier rows have NULL.
    pub unfilled: Vec<String>,
    pub is_dropped: bool,
    /// The columns that it had when it was dropped, as long as its rows stay in the table.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub left_in: Vec<String>,
}

impl SourceTable {
    fn split(&self) -> SplitId {
        let names = serde_json::json!([self.catalog, self.carrier.to_string(), self.name.database, self.name.table]);
        format!("{SPLIT_PREFIX}table:{names}")
    }

    pub fn is_same_table(&self, other: &Self) -> bool {
        (&self.catalog, &self.carrier, &self.name) == (&other.catalog, &other.carrier, &other.name)
    }

    pub fn check_key(&self, recipe: &Recipe, key: &[String]) -> Result<()> {
        if recipe.keys.is_declared || types::same_names(key, &recipe.keys.source) {
            return Ok(());
        }
        let (own, first) = (types::show_key(key), types::show_key(&recipe.keys.source));
        Err(Error::new(format!("`{}` has {own}, and the table was created for a source with {first}", self.name)).hint(
            "all of a source must have one key: narrow it, or DROP TABLE the table and create it again, if need be with a PRIMARY KEY that holds throughout",
        ))
    }

    fn is_typed(&self) -> bool {
        self.sequences.values().any(|columns| !columns.is_empty())
    }

    pub fn has_column(&self, name: &str) -> bool {
        if self.is_typed() {
            self.sequences.values().any(|columns| has_name(columns, name))
        } else {
            !self.is_dropped && !has_name(&self.gone, name)
        }
    }

    fn lose(&mut self, name: &str) {
        self.defaults.retain(|column, _| !same_name(column, name));
        if !has_name(&self.gone, name) {
            self.gone.push(name.into());
        }
    }

    /// Takes in a statement of the source's.
    pub fn follow(&mut self, change: &TableChange) {
        let (lost, gained) = match change {
            TableChange::AddColumn(column) => (None, Some(&column.name)),
            TableChange::DropColumn(name) => (Some(name), None),
            TableChange::RenameColumn { from, to } => (Some(from), Some(to)),
            TableChange::DropTable => {
                self.is_dropped = true;
                return self.sequences.values_mut().for_each(Vec::clear);
            }
            TableChange::Truncate | TableChange::Reload(_) | TableChange::RenameTable | TableChange::Unreadable(_) => {
                return;
            }
        };
        lost.into_iter().for_each(|name| self.lose(name));
        self.gone.retain(|name| gained.is_none_or(|gained| !same_name(gained, name)));
        // Other sequences may have rows of the old schema still to come, and show the change in their turn.
        if let [columns] =
            &mut self.sequences.values_mut().filter(|columns| !columns.is_empty()).collect::<Vec<_>>()[..]
        {
            columns.retain(|name| lost.is_none_or(|lost| !same_name(lost, name)));
            columns.extend(gained.filter(|gained| !has_name(columns, gained)).cloned());
        }
    }

    /// Takes in the schema of a row, and returns how the table must have changed.
    fn compare(&mut self, heading: &Heading, columns: &[SourceColumn]) -> Vec<Implied> {
        let names: Vec<_> = columns.iter().map(|column| column.name.clone()).collect();
        let is_new = |column: &&SourceColumn| self.is_typed() && !self.has_column(&column.name);
        let added: Vec<_> = columns.iter().filter(is_new).collect();
        let before = self.sequences.entry(heading.sequence).or_default();
        let mut implied = Vec::new();
        if heading.absence == Absence::Nothing {
            let unseen: Vec<_> = names.into_iter().filter(|name| !has_name(before, name)).collect();
            before.extend(unseen);
        } else {
            for (place, name) in
                std::mem::replace(before, names.clone()).iter().enumerate().filter(|(_, name)| !has_name(&names, name))
            {
                let successor = columns
                    .get(place)
                    .filter(|column| heading.absence == Absence::DroppedOrRenamed && added.contains(column));
                implied
                    .push(Implied { change: TableChange::DropColumn(name.clone()), or_renamed_to: successor.cloned() });
                self.lose(name);
            }
        }
        self.gone.retain(|name| !added.iter().any(|column| same_name(&column.name, name)));
        implied.extend(added.into_iter().map(|column| TableChange::AddColumn(column.clone()).into()));
        implied
    }
}

/// A change that a record states or shows.
pub struct Implied {
    pub change: TableChange,
    /// A new column that stands where a dropped one stood.
    pub or_renamed_to: Option<SourceColumn>,
}

impl From<TableChange> for Implied {
    fn from(change: TableChange) -> Self {
        Self { change, or_renamed_to: None }
    }
}

/// Whether the table follows one table of a database, whose columns it has had since before any row came.
fn mirrors_columns(recipe: &Recipe) -> bool {
    let (origin, behavior) = (&recipe.input.origin, recipe.input.options.behavior);
    matches!(behavior, Behavior::Evolve | Behavior::TryEvolve)
        && recipe.evolves()
        && !recipe.is_internal
        && origin.merges == Merges::Nothing
        && origin.current_rows().is_some()
}

/// How a table has changed between the planning of the statement and its first row, which has `columns`.
fn changes_since_planning(recipe: &Recipe, columns: &[SourceColumn]) -> Vec<Implied> {
    let Some((planned, _)) = recipe.input.described() else { return Vec::new() };
    let added = columns.iter().filter(|column| types::find(&planned, &column.name).is_none());
    let lost = planned.iter().filter(|field| !columns.iter().any(|column| same_name(&column.name, field.name())));
    let lost = lost.map(|field| TableChange::DropColumn(field.name().clone()));
    added.cloned().map(TableChange::AddColumn).chain(lost).map(Implied::from).collect()
}

/// Where a record came from.
#[derive(Clone, Copy)]
pub struct Carrier<'a> {
    pub member: usize,
    pub name: &'a TableName,
}

/// Cheap to clone, so that changes can be tried out.
#[derive(Clone, Default)]
pub struct SourceTables {
    tables: Arc<BTreeMap<SplitId, Arc<SourceTable>>>,
    unsaved: Vec<SplitId>,
}

impl SourceTables {
    pub fn read(progress: &Progress) -> Result<Self> {
        let stored = progress.iter().filter(|(split, _)| split.starts_with(SPLIT_PREFIX));
        let tables =
            stored.map(|(split, position)| Ok((split.clone(), position.state(VERSION)?))).collect::<Result<_>>()?;
        Ok(Self { tables: Arc::new(tables), unsaved: Vec::new() })
    }

    pub fn iter(&self) -> impl Iterator<Item = &SourceTable> {
        self.tables.values().map(|table| &**table)
    }

    /// What has changed since the last call.
    pub fn save(&mut self) -> Result<Advance> {
        let position = |split: SplitId| {
            let table = &self.tables[&split];
            Ok((split, Some(Position::new(table.carrier.to_string(), table.name.to_string(), VERSION, table)?)))
        };
        std::mem::take(&mut self.unsaved).into_iter().map(position).collect()
    }

    pub fn put(&mut self, table: SourceTable) {
        let split = table.split();
        if self.tables.get(&split).is_none_or(|known| **known != table) {
            Arc::make_mut(&mut self.tables).insert(split.clone(), Arc::new(table));
            self.unsaved.push(split);
        }
    }

    /// What is known of a table, or else an entry without sequences.
    pub fn get(&self, recipe: &Recipe, carrier: Carrier, name: Option<&TableName>) -> SourceTable {
        let origin = &recipe.input.origin;
        let unknown = SourceTable {
            catalog: (origin.merges == Merges::Catalogs).then(|| origin.members[carrier.member].catalog.clone()),
            carrier: carrier.name.clone(),
            name: name.unwrap_or(carrier.name).clone(),
            sequences: BTreeMap::new(),
            defaults: BTreeMap::new(),
            gone: Vec::new(),
            unfilled: Vec::new(),
            is_dropped: false,
            left_in: Vec::new(),
        };
        self.tables.get(&unknown.split()).map_or(unknown, |known| SourceTable::clone(known))
    }

    /// Returns the table of a row, as it is with that row, and how it must have changed.
    pub fn meet(&self, recipe: &Recipe, carrier: Carrier, heading: &Heading) -> Result<(SourceTable, Vec<Implied>)> {
        let mut table = self.get(recipe, carrier, heading.table.as_ref());
        let is_new = table.sequences.is_empty();
        if is_new {
            self.check_second_table(recipe, &table)?;
        }
        if is_new || !heading.key.is_empty() {
            table.check_key(recipe, &heading.key)?;
        }
        let mut implied = Vec::new();
        if let Some(columns) = &heading.columns {
            implied = table.compare(heading, columns);
            if is_new && mirrors_columns(recipe) {
                implied.extend(changes_since_planning(recipe, columns));
            }
        }
        table.is_dropped = false;
        table.sequences.entry(heading.sequence).or_default();
        Ok((table, implied))
    }

    /// Returns the table of a statement, as it is after it, and the changes that matter. Before a table's first row,
    /// only the columns of a mirror do.
    pub fn hear(&self, recipe: &Recipe, carrier: Carrier, notice: &Notice) -> Option<(SourceTable, Vec<Implied>)> {
        let (mut table, mut changes) = (self.get(recipe, carrier, notice.table.as_ref()), notice.changes.clone());
        if table.sequences.is_empty() {
            changes.retain_mut(|change| match change {
                TableChange::AddColumn(column) => {
                    (column.is_required, column.default) = (false, None);
                    true
                }
                TableChange::DropColumn(_) | TableChange::RenameColumn { .. } => true,
                _ => false,
            });
            if changes.is_empty() || !mirrors_columns(recipe) {
                return None;
            }
        }
        changes.iter().for_each(|change| table.follow(change));
        Some((table, changes.into_iter().map(Implied::from).collect()))
    }

    fn check_second_table(&self, recipe: &Recipe, table: &SourceTable) -> Result<()> {
        match self.iter().find(|other| other.carrier == table.carrier && !other.is_same_table(table)) {
Some(other) if recipe.input.origin.merges == Merges::Nothing && !recipe.input.options.picks_tables => {
                Err(Error::new(format!("`{}` carries several tables: `{}`, and now `{}`", table.carrier, other.name, table.name)).hint(
                    "pick one with '<format>.database.include' and '<format>.table.include', or merge them by naming the source with a pattern",
                ))
            }
            _ => Ok(()),
        }
    }
}
