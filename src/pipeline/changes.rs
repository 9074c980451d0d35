//! Takes a source's changes through a pipeline's query, into changes for its table.
//!
//! New values go through the query and are inserted. Old values go through it too, and what comes out is removed.
//! Where the query just carries the table's key along, the key alone is removed, which needs no old values.

use std::{ops::Range, sync::Arc};

use arrow::{
    array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, UInt32Array},
    buffer::BooleanBuffer,
    compute::{concat_batches, filter_record_batch, kernels::cmp::not_distinct, take_record_batch},
    datatypes::{Fields, UInt32Type},
};
use freshet_api::{
    Error, Result,
    change::{ChangeKind, ChangeRows, Changes, Matching, Unchanged, check_key},
    types::{self, convert, render::Renderer},
};

use super::{
    lineage::{Lineage, Trace},
    recipe::{Recipe, Stage},
};
use crate::query::relabel;

const WANTS_OLD_VALUES: &str = "have the source send old values (in Postgres, REPLICA IDENTITY FULL)";

fn cure(recipe: &Recipe) -> String {
    match recipe.keys.table.is_empty() {
        true => format!("the table has no key: create it with a PRIMARY KEY, or {WANTS_OLD_VALUES}"),
        false => {
            format!("the query needs them: select the source's key as it is for the table's, or {WANTS_OLD_VALUES}")
        }
    }
}

/// How one stage's changes reach the table.
#[derive(Debug)]
pub struct Route {
    /// The table's column for each of the query's, with what it depends on.
    outputs: Vec<(String, Trace)>,
    choice: Option<Trace>,
    /// For each column of the table's key, the source's column that is carried into it.
    carried_key: Option<Vec<String>>,
    /// No other source row can give a row with the same key, so removing that key is always right.
    owns_key: bool,
    /// A row can be replaced without its old values.
    takes_upserts: bool,
    /// The columns that the same source row does not give the same value twice.
    unsteady: Vec<String>,
}

impl Route {
    /// `names` are the table's columns for those of `lineage`.
    pub fn new(recipe: &Recipe, names: Vec<String>, lineage: &Lineage) -> Result<Self> {
        let outputs: Vec<_> = names.into_iter().zip(lineage.columns.iter().cloned()).collect();
        let trace =
            |name: &String| outputs.iter().find(|(output, _)| types::same_name(output, name)).map(|(_, trace)| trace);
        let (key, source_key) = (&recipe.keys.table, recipe.source_key());
        let carried_key =
            key.iter().map(|name| trace(name)?.carries.clone()).collect::<Option<Vec<_>>>().filter(|_| !key.is_empty());
        let covers_source_key = |carried: &Vec<String>| {
            !source_key.is_empty() && source_key.iter().all(|name| types::has_name(carried, name))
        };
        let owns_key =
            carried_key.as_ref().is_some_and(|carried| lineage.choice.is_none() || covers_source_key(carried));
        let stays_put = |name: &String| {
            trace(name).is_some_and(|trace| {
                !trace.is_volatile && trace.reads.iter().all(|read| types::has_name(&source_key, read))
            })
        };
        let keeps_key = recipe.query.is_none() || source_key.is_empty() || key.iter().all(stays_put);
        let can_take_back = lineage.choice.is_none() || owns_key || (carried_key.is_some() && source_key.is_empty());
        let is_unsteady =
            |trace: &Trace| trace.is_volatile || trace.reads.iter().any(|name| recipe.input.is_metadata(name));
        let route = Self {
            unsteady: outputs.iter().filter(|(_, trace)| is_unsteady(trace)).map(|(name, _)| name.clone()).collect(),
            choice: lineage.choice.clone(),
            takes_upserts: !key.is_empty() && keeps_key && can_take_back,
            outputs,
            carried_key,
            owns_key,
        };
        let span = recipe.query.as_ref().map(|query| query.span());
        if recipe.is_change_stream() && !owns_key && route.choice.as_ref().is_some_and(is_unsteady) {
            return Err(Error::new(
                "the query chooses rows by the time or by metadata, so it cannot tell which ones a change takes back",
            )
            .hint("select the source's key as it is, and make that the table's PRIMARY KEY")
            .at(span));
        }
        if recipe.has_only_upserts() && !route.takes_upserts {
            return Err(Error::new(
                "the source sends no old values, which this query needs to take its earlier rows back",
            )
            .hint(format!("select {} as it is, and make that the table's PRIMARY KEY", source_key.join(", ")))
            .at(span));
        }
        Ok(route)
    }

    pub fn matching(&self, recipe: &Recipe, stage: &Stage) -> Matching {
        match &recipe.keys.table {
            none if none.is_empty() => {
                let is_unreliable =
                    |trace: &Trace| trace.reads.iter().any(|name| types::has_name(&stage.lore.unreliable, name));
                let unreliable = self.outputs.iter().filter(|(_, trace)| is_unreliable(trace)).map(|(name, _)| name);
                Matching::Row { ignored: self.unsteady.iter().chain(unreliable).cloned().collect() }
            }
            key => Matching::Key(key.clone()),
        }
    }

    /// Whether old values have to be whole, and so all the source's columns be decoded to tell if they are.
    pub fn needs_old_values(&self) -> bool {
        self.carried_key.is_none()
    }

    /// Refuses old values that lack `column`, if the rows that they stand for cannot be found without it.
    fn check_left_out(&self, recipe: &Recipe, column: &str) -> Result<(), String> {
        let is_compared = |name: &str| recipe.keys.table.is_empty() || types::has_name(&recipe.keys.table, name);
        let compared = self.outputs.iter().filter(|(name, _)| is_compared(name)).map(|(_, trace)| trace);
        match compared.chain(&self.choice).any(|trace| trace.reads.contains(&column.to_lowercase())) {
            true => Err(format!("the old values lack `{column}`; {}", cure(recipe))),
            false => Ok(()),
        }
    }

    /// Whether a row holds nothing but the key, with the NULLs and zeros that stand in for the rest.
    fn is_key_only(&self, recipe: &Recipe, raw: &RecordBatch, row: usize) -> bool {
        let mut key = recipe.source_key();
        if key.is_empty() {
            let keyed = self.outputs.iter().filter(|(name, _)| types::has_name(&recipe.keys.table, name));
            key.extend(keyed.flat_map(|(_, trace)| trace.reads.iter().cloned()));
        }
        let generated: Vec<_> = recipe.input.generated_names().map(String::from).chain(key.iter().cloned()).collect();
        let is_blank = |values: &ArrayRef| {
            let text = Renderer::new(values).and_then(|values| values.text(row)).ok().flatten().unwrap_or_default();
            text == "false" || text.trim_start_matches("1970-01-01").chars().all(|c| "0.:TZ[]{}".contains(c))
        };
        let columns = raw.schema_ref().fields().iter().zip(raw.columns());
        let mut rest = columns.filter(|(column, _)| !types::has_name(&generated, column.name())).peekable();
        let reads_rest = self.outputs.iter().map(|(_, trace)| trace).filter(|_| recipe.keys.table.is_empty());
        let reads_rest = reads_rest
            .chain(&self.choice)
            .any(|trace| trace.reads.iter().any(|name| !types::has_name(&generated, name)));
        !key.is_empty() && reads_rest && rest.peek().is_some() && rest.all(|(_, values)| is_blank(values))
    }

    /// The table's columns that keep their stored value when the source's `column` does.
    fn kept_with(&self, column: &str) -> Result<impl Iterator<Item = &String>, String> {
        let name = column.to_lowercase();
        let computed = self.outputs.iter().map(|(_, trace)| trace).filter(|trace| trace.carries.is_none());
        if computed.chain(&self.choice).any(|trace| trace.reads.contains(&name)) {
            return Err(format!(
                "the update leaves out `{column}`, which did not change, and the query computes with it; {WANTS_OLD_VALUES}"
            ));
        }
        Ok(self
            .outputs
            .iter()
            .filter(move |(_, trace)| trace.carries.as_ref() == Some(&name))
            .map(|(output, _)| output))
    }
}

/// What some rows are, out of all that a chunk gave.
pub struct Meaning<'a> {
    pub changes: Option<&'a Changes>,
    pub rows: Range<usize>,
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

/// Turns `raw` rows into changes for the table, or says why one of them cannot be applied.
pub async fn route(
    recipe: &Recipe,
    stage: &Stage,
    route: &Route,
    raw: &RecordBatch,
    meaning: Meaning<'_>,
) -> Result<ChangeRows, String> {
    use ChangeKind::*;
    let (zone, first, plain) =
        (&recipe.input.zone, meaning.rows.start, if recipe.has_only_upserts() { Upsert } else { Insert });
    let kind = |row: u32| {
        meaning.changes.map_or(plain, |changes| match changes.kinds[first + row as usize] {
            Insert => plain,
            kind => kind,
        })
    };
    let is_sparse = |row: u32| {
        meaning.changes.is_some_and(|changes| {
            changes.headings[changes.heading_of[first + row as usize] as usize].has_sparse_images
        })
    };
    let carried =
        route.carried_key.iter().flatten().filter_map(|name| Some(types::find(raw.schema_ref().fields(), name)?.0));
    let carried: Vec<_> = carried.collect();
    let chosen_by = route.choice.iter().flat_map(|choice| &choice.reads);
    let chosen_by: Vec<_> =
        chosen_by.filter_map(|name| Some(raw.column(types::find(raw.schema_ref().fields(), name)?.0))).collect();
    // The query might leave a row out only because its old values are not whole.
    let is_doubtful = |row: u32| chosen_by.iter().any(|values| values.is_null(row as usize));
    let (keeps_key, lacks_key) = compare_keys(raw, &carried);

    let (mut through, mut by_key, chooses) = (Vec::with_capacity(raw.num_rows()), Vec::new(), route.choice.is_some());
    for row in 0..raw.num_rows() as u32 {
        match kind(row) {
            Upsert if !route.takes_upserts => return Err(format!("the update has no old values; {}", cure(recipe))),
            // The query may now leave out a row that it gave before.
            kind @ (Insert | Upsert) if chooses && (route.owns_key || kind == Upsert) => {
                by_key.push(row);
                through.push(row);
            }
            Delete if carried.is_empty() && is_sparse(row) && route.is_key_only(recipe, raw, row as usize) => {
                return Err(format!("the delete has no old values but its key; {}", cure(recipe)));
            }
            kind if !kind.removes()
                || carried.is_empty()
                || !(route.owns_key || is_sparse(row) || is_doubtful(row)) =>
            {
                through.push(row)
            }
            // The new values will replace the row, or the old ones do not say which it is.
            UpdateBefore
                if lacks_key.value(row as usize)
                    || (!chooses && (row as usize) < keeps_key.len() && keeps_key.value(row as usize)) => {}
            _ => by_key.push(row),
        }
    }

    let matching = route.matching(recipe, stage);
    let compared = matching.columns(&stage.columns);
    let (rows, numbers) = transformed(stage, route, raw, through).await?;
    let (old, new): (Vec<u32>, Vec<u32>) =
        (0..numbers.len() as u32).partition(|row| kind(numbers[*row as usize]).removes());
    let inserted = convert::batch(&subset(&rows, &new)?, &types::relaxed(&stage.columns), zone)?;
    let keys = subset(&raw.project(&carried).map_err(text)?, &by_key)?;
    let keys = relabel(&keys, &recipe.keys.table).map_err(|error| error.message())?;
    let removed = [convert::batch(&keys, &compared, zone)?, convert::batch(&subset(&rows, &old)?, &compared, zone)?];

    // A row's key goes before whatever the query makes of the row. Removals come first among equals.
    let source_of = |row: &u32| numbers[*row as usize];
    let mut removals: Vec<_> = by_key.iter().copied().chain(old.iter().map(source_of)).zip(0u32..).collect();
    removals.sort();
    let removed = concat_batches(&types::schema(&compared), &removed).map_err(text)?;
    let removed = match by_key.is_empty() || old.is_empty() {
        true => removed,
        false => {
            take_record_batch(&removed, &removals.iter().map(|(_, row)| *row).collect::<UInt32Array>()).map_err(text)?
        }
    };
    let (sources, mut inserts): (Vec<_>, _) = (new.iter().map(source_of).collect(), Vec::new());
    let mut due = removals.iter().peekable();
    for source in &sources {
        inserts.extend(std::iter::from_fn(|| due.next_if(|(removal, _)| removal <= source)).map(|_| false));
        inserts.push(true);
    }
    inserts.extend(due.map(|_| false));

    let mut unchanged = Vec::new();
    let cells = meaning.changes.iter().flat_map(|changes| &changes.unchanged);
    for (row, column) in cells.filter(|(row, _)| meaning.rows.contains(&(*row as usize))) {
        let source = row - first as u32;
        if kind(source).removes() || !matching.is_keyed() {
            if carried.is_empty() && !types::has_name(&stage.lore.unreliable, column) {
                route.check_left_out(recipe, column)?;
            }
            continue;
        }
        let before = source.checked_sub(1).filter(|_| kind(source) == UpdateAfter);
        let former_key = before
            .and_then(|before| removals.binary_search_by_key(&before, |(source, _)| *source).ok())
            .map(|row| row as u32);
        let rows = sources.partition_point(|other| *other < source)..sources.partition_point(|other| *other <= source);
        for column in route.kept_with(column)? {
            unchanged.extend(rows.clone().map(|row| Unchanged { row: row as u32, column: column.clone(), former_key }));
        }
    }
    unchanged.sort_by_key(|cell| cell.row);
    [&inserted, &removed].iter().try_for_each(|rows| check_key(rows, &recipe.keys.table))?;
    check_not_null(&inserted, &stage.columns, &unchanged)?;
    Ok(ChangeRows { inserted, removed, inserts, unchanged })
}

fn check_not_null(rows: &RecordBatch, columns: &Fields, unchanged: &[Unchanged]) -> Result<(), String> {
    for (column, values) in columns.iter().zip(rows.columns()).filter(|(column, _)| !column.is_nullable()) {
        if values.null_count() > unchanged.iter().filter(|cell| types::same_name(&cell.column, column.name())).count() {
            return Err(format!("`{}` is NOT NULL and has no value", column.name()));
        }
    }
    Ok(())
}
