//! Takes a source's changes through a pipeline's query, into changes for its table.
//!
//! New values go through the query and are inserted. Old values go through it too, and what comes out is removed.
//! Where the query just carries the table's key along, the key alone is removed, which needs no old values.

use std::{ops::Range, sync::Arc};

use arrow::{
    array::{Array, AsArray, BooleanArray, RecordBatch, UInt32Array},
    buffer::BooleanBuffer,
    compute::{concat_batches, filter_record_batch, kernels::cmp::not_distinct, take_record_batch},
    datatypes::{Fields, UInt32Type},
};
use freshet_api::{
    Result,
    change::{
        ChangeKind::{self, *},
        ChangeRows, Changes, Unchanged, check_key,
    },
    types::{self, convert},
};

use super::{
    recipe::{Recipe, Stage},
    route::{Route, cure},
};
use crate::query::relabel;

/// What some rows are, out of all that a chunk gave.
pub struct Meaning<'a> {
    pub changes: Option<&'a Changes>,
    pub rows: Range<usize>,
    /// Whether a plain row replaces that of its key.
    pub is_upsert: bool,
}

/// Rows are numbered from the first of `rows`.
impl Meaning<'_> {
    fn kind(&self, row: u32) -> ChangeKind {
        match self.changes.map_or(Insert, |changes| changes.kinds[self.rows.start + row as usize]) {
            Insert if self.is_upsert => Upsert,
            kind => kind,
        }
    }

    fn is_sparse(&self, row: u32) -> bool {
        let heading = |changes: &Changes| changes.heading_of[self.rows.start + row as usize] as usize;
        self.changes.is_some_and(|changes| changes.headings[heading(changes)].has_sparse_images)
    }

    fn left_out(&self) -> impl Iterator<Item = (u32, &String)> {
        let cells = self.changes.iter().flat_map(|changes| &changes.unchanged);
        cells
            .filter(|(row, _)| self.rows.contains(&(*row as usize)))
            .map(|(row, column)| (row - self.rows.start as u32, column))
    }
}

/// For each row, whether `columns` hold the same values in the next, and whether one of them is NULL.
fn compare_keys(raw: &RecordBatch, columns: &[usize]) -> (BooleanBuffer, BooleanBuffer) {
    let pairs = raw.num_rows().saturating_sub(1);
    let (mut is_same, mut is_whole) = (BooleanBuffer::new_set(pairs), BooleanBuffer::new_set(raw.num_rows()));
    for values in columns.iter().map(|index| raw.column(*index)).filter(|values| !values.is_empty()) {
        let same = not_distinct(&values.slice(0, pairs), &values.slice(1, pairs));
        is_same = same.map_or_else(|_| BooleanBuffer::new_unset(pairs), |same| &is_same & same.values());
        is_whole = values.nulls().map_or(is_whole.clone(), |nulls| &is_whole & nulls.inner());
    }
    (is_same, !&is_whole)
}

fn text(cause: impl ToString) -> String {
    cause.to_string()
}

/// The rows with these numbers, which rise.
fn subset(rows: &RecordBatch, numbers: &[u32]) -> Result<RecordBatch, String> {
    let mut is_taken = vec![false; rows.num_rows()];
    numbers.iter().for_each(|number| is_taken[*number as usize] = true);
    filter_record_batch(rows, &BooleanArray::from(is_taken)).map_err(text)
}

/// The query's result for the rows of `raw` with these numbers, in their order, and the number that each came from.
async fn transformed(
    stage: &Stage,
    route: &Route,
    raw: &RecordBatch,
    numbers: Vec<u32>,
) -> Result<(RecordBatch, Vec<u32>), String> {
    let rows = subset(raw, &numbers)?;
    let Some(transform) = &stage.transform else { return Ok((rows, numbers)) };
    let mut rows = transform.run_numbered(&rows, Arc::new(UInt32Array::from(numbers))).await?;
    let numbers_of =
        |rows: &RecordBatch| rows.column(rows.num_columns() - 1).as_primitive::<UInt32Type>().values().to_vec();
    let mut numbers = numbers_of(&rows);
    if !numbers.is_sorted() {
        let mut order: Vec<_> = (0..numbers.len() as u32).collect();
        order.sort_by_key(|row| numbers[*row as usize]);
        rows = take_record_batch(&rows, &UInt32Array::from(order)).map_err(text)?;
        numbers = numbers_of(&rows);
    }
    rows.remove_column(rows.num_columns() - 1);
    Ok((relabel(&rows, route.outputs.iter().map(|(name, _)| name)).map_err(|error| error.message())?, numbers))
}

/// The rows that go through the query, and those whose key is removed. `carried` are the columns of that key.
fn sort_out(
    recipe: &Recipe,
    route: &Route,
    raw: &RecordBatch,
    meaning: &Meaning,
    carried: &[usize],
) -> Result<[Vec<u32>; 2], String> {
    let chosen_by = route.choice.iter().flat_map(|choice| &choice.reads);
    let chosen_by: Vec<_> =
        chosen_by.filter_map(|name| Some(raw.column(types::find(raw.schema_ref().fields(), name)?.0))).collect();
    // The query might leave a row out only because its old values are not whole.
    let is_doubtful = |row: u32| meaning.is_sparse(row) || chosen_by.iter().any(|values| values.is_null(row as usize));
    let (keeps_key, lacks_key) = compare_keys(raw, carried);
    let (mut through, mut by_key, chooses) = (Vec::with_capacity(raw.num_rows()), Vec::new(), route.choice.is_some());
    for (row, index) in (0..).zip(0..raw.num_rows()) {
        match meaning.kind(row) {
            Upsert if !route.takes_upserts => return Err(format!("the update has no old values; {}", cure(recipe))),
            // The query may now leave out a row that it gave before.
            kind @ (Insert | Upsert) if chooses && (route.owns_key || kind == Upsert) => {
                by_key.push(row);
                through.push(row);
            }
            Delete if carried.is_empty() && meaning.is_sparse(row) && route.is_key_only(recipe, raw, index) => {
                return Err(format!("the delete has no old values but its key; {}", cure(recipe)));
            }
            kind if !kind.removes() || carried.is_empty() || !(route.owns_key || is_doubtful(row)) => through.push(row),
            // The old values do not say which row it is, or the new ones will replace it.
            UpdateBefore
                if lacks_key.value(index) || (!chooses && index < keeps_key.len() && keeps_key.value(index)) => {}
            _ => by_key.push(row),
        }
    }
    Ok([through, by_key])
}

/// The source row that each removed and each inserted row came from. Both rise.
struct Sources {
    removed: Vec<u32>,
    inserted: Vec<u32>,
}

impl Sources {
    /// As [`ChangeRows::inserts`]. A row's key goes before whatever the query makes of the row.
    fn order(&self) -> Vec<bool> {
        let (mut inserts, mut due) = (Vec::new(), self.removed.iter().peekable());
        for source in &self.inserted {
            inserts.extend(std::iter::from_fn(|| due.next_if(|removal| *removal <= source)).map(|_| false));
            inserts.push(true);
        }
        inserts.extend(due.map(|_| false));
        inserts
    }

    fn unchanged(
        &self,
        recipe: &Recipe,
        stage: &Stage,
        route: &Route,
        meaning: &Meaning,
    ) -> Result<Vec<Unchanged>, String> {
        let mut unchanged = Vec::new();
        for (source, column) in meaning.left_out() {
            if meaning.kind(source).removes() || recipe.keys.table.is_empty() {
                if route.needs_old_values() && !types::has_name(&stage.lore.unreliable, column) {
                    route.check_left_out(recipe, column)?;
                }
                continue;
            }
            let before = source.checked_sub(1).filter(|_| meaning.kind(source) == UpdateAfter);
            let former_key = before.and_then(|before| self.removed.binary_search(&before).ok()).map(|row| row as u32);
            let rows = self.inserted.partition_point(|other| *other < source)
                ..self.inserted.partition_point(|other| *other <= source);
            for column in route.kept_with(column)? {
                unchanged.extend(rows.clone().map(|row| Unchanged {
                    row: row as u32,
                    column: column.clone(),
                    former_key,
                }));
            }
        }
        unchanged.sort_by_key(|cell| cell.row);
        Ok(unchanged)
    }
}

/// Turns `raw` rows into changes for the table, or says why one of them cannot be applied.
pub async fn route(
    recipe: &Recipe,
    stage: &Stage,
    route: &Route,
    raw: &RecordBatch,
    meaning: Meaning<'_>,
) -> Result<ChangeRows, String> {
    let carried =
        route.carried_key.iter().flatten().filter_map(|name| Some(types::find(raw.schema_ref().fields(), name)?.0));
    let (carried, zone): (Vec<_>, _) = (carried.collect(), &recipe.input.zone);
    let [through, by_key] = sort_out(recipe, route, raw, &meaning, &carried)?;
    let (rows, numbers) = transformed(stage, route, raw, through).await?;
    let source_of = |row: &u32| numbers[*row as usize];
    let (old, new): (Vec<_>, Vec<_>) =
        (0..numbers.len() as u32).partition(|row| meaning.kind(source_of(row)).removes());
    let inserted = convert::batch(&subset(&rows, &new)?, &types::relaxed(&stage.columns), zone)?;

    let compared = route.matching(recipe, stage).columns(&stage.columns);
    let keys = relabel(&subset(&raw.project(&carried).map_err(text)?, &by_key)?, &recipe.keys.table)
        .map_err(|error| error.message())?;
    let removed = [convert::batch(&keys, &compared, zone)?, convert::batch(&subset(&rows, &old)?, &compared, zone)?];
    let mut removed = concat_batches(&types::schema(&compared), &removed).map_err(text)?;
    let mut removals: Vec<_> = by_key.into_iter().chain(old.iter().map(source_of)).zip(0u32..).collect();
    if !removals.is_sorted() {
        removals.sort();
        removed = take_record_batch(&removed, &removals.iter().map(|(_, row)| *row).collect::<UInt32Array>())
            .map_err(text)?;
    }

    let sources = Sources {
        removed: removals.iter().map(|(source, _)| *source).collect(),
        inserted: new.iter().map(source_of).collect(),
    };
    let unchanged = sources.unchanged(recipe, stage, route, &meaning)?;
    [&inserted, &removed].iter().try_for_each(|rows| check_key(rows, &recipe.keys.table))?;
    check_not_null(&inserted, &stage.columns, &unchanged)?;
    Ok(ChangeRows { inserted, removed, inserts: sources.order(), unchanged })
}

fn check_not_null(rows: &RecordBatch, columns: &Fields, unchanged: &[Unchanged]) -> Result<(), String> {
    for (column, values) in columns.iter().zip(rows.columns()).filter(|(column, _)| !column.is_nullable()) {
        if values.null_count() > unchanged.iter().filter(|cell| types::same_name(&cell.column, column.name())).count() {
            return Err(format!("`{}` is NOT NULL and has no value", column.name()));
        }
    }
    Ok(())
}
