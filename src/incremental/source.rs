//! A table that a query reads: how it changed, and its rows before and after.

use std::sync::{Arc, atomic::Ordering};

use arrow::datatypes::Fields;
use freshet_api::{Error, Result, types};
use freshet_storage::read::Pick;
use freshet_table::{Changes, DataFile, Slice, Table};
use futures::{StreamExt, TryStreamExt};

use super::{
    Relation, Runner, Scan,
    evaluate::{Change, When},
    plans,
    runner::{EXPANSION, Opener, streamed},
    weights,
};
use crate::{
    cluster::{Files, Part},
    scan::{Keys, Lookup, StoredScan, candidates},
};

/// Reading fewer rows than this costs a refresh next to nothing.
pub const MANY_ROWS: u64 = 100_000;

/// Of the rows in the files that a scan's filters leave, how many a lookup of a few keys decodes.
#[derive(Default)]
pub(super) struct LookupCost {
    pub read: u64,
    pub of: u64,
}

impl LookupCost {
    pub fn whole(rows: u64) -> Self {
        Self { read: rows, of: rows }
    }
}

pub struct Source {
    pub table: Table,
    pub row_count: u64,
    /// The table as the last refresh read it, and what has changed since.
    pub earlier: Option<(Table, Changes)>,
}

/// What a source's scan is to be called in a plan. No table's name has a `#`.
pub fn source_label(name: &str, number: usize) -> String {
    format!("{name} #source{number}")
}

pub(super) fn source_number(label: &str) -> Option<usize> {
    label.rsplit_once(" #source")?.1.parse().ok()
}

impl Scan {
    async fn files(&self, table: &mut Table, runner: &Runner) -> Result<Vec<DataFile>> {
        let files = table.files().await?;
        let passes = candidates(&runner.session, table, &files, &self.filters);
        Ok(files.into_iter().zip(passes).filter_map(|(file, passes)| passes.then_some(file)).collect())
    }
}

impl Source {
    pub async fn new(mut table: Table) -> Result<Self> {
        let files = table.files().await?;
        let row_count = table.live_count(&files).await?;
        Ok(Self { table, row_count, earlier: None })
    }

    pub fn changed_rows(&self) -> u64 {
        self.earlier.as_ref().map_or(0, |(_, changes)| changes.row_count())
    }

    /// About how much its change takes, with all columns.
    pub(super) fn change_memory(&self) -> usize {
        let slices = self.earlier.iter().flat_map(|(_, changes)| changes.removed.iter().chain(&changes.added));
        let size = |Slice { file, pick }: &Slice| match file.row_count() {
            Some(rows) => file.size.div_ceil(rows.max(1)) * pick.count(rows),
            None => file.size,
        };
        slices.map(size).sum::<u64>() as usize * EXPANSION
    }

    /// Those that the scan's filters leave, each with its weight.
    pub(super) fn changed_slices(&self, scan: &Scan, runner: &Runner) -> Vec<(Slice, i64)> {
        let Some((_, Changes { removed, added, .. })) = &self.earlier else { return Vec::new() };
        let slices: Vec<_> =
            removed.iter().map(|slice| (slice, -1)).chain(added.iter().map(|slice| (slice, 1))).collect();
        // Other writers may narrow a file's bounds to the rows that it has left.
        let bounded = |(Slice { file, .. }, _): &(&Slice, i64)| {
            let mut file = file.clone();
            file.stats.take_if(|_| !removed.is_empty());
            file
        };
        let files: Vec<DataFile> = slices.iter().map(bounded).collect();
        let passes = candidates(&runner.session, &self.table, &files, &scan.filters);
        let passed = slices.into_iter().zip(passes).filter(|(_, passes)| *passes);
        passed.map(|((slice, weight), _)| (slice.clone(), weight)).collect()
    }

    pub(super) fn change(&self, scan: &Scan, columns: &Fields, runner: &Runner) -> Result<Option<Change>> {
        let slices = self.changed_slices(scan, runner);
        if slices.is_empty() {
            return Ok(None);
        }
        let (removes, columns) = (slices.iter().any(|(_, weight)| *weight < 0), plans::with_weight(columns));
        let plan = if runner.cluster.is_some() {
            let parts = slices.into_iter().map(|(slice, weight)| Part::of(&self.table, slice, Some(weight))).collect();
            Files { columns, ..Files::of(&self.table, &scan.columns, parts) }.into_plan()?
        } else {
            streamed(&columns, self.pieces(scan, &slices, runner))?
        };
        Ok(Some(Change { rows: Relation::Planned(plan), removes }))
    }

    /// One for each core, at most.
    pub(super) fn pieces(&self, scan: &Scan, slices: &[(Slice, i64)], runner: &Runner) -> Vec<Opener> {
        if slices.is_empty() {
            return Vec::new();
        }
        let table = Arc::new(self.table.clone());
        let piece = |slices: &[(Slice, i64)]| -> Opener {
            let (slices, table, read) = (slices.to_vec(), Arc::clone(&table), Arc::clone(&runner.read_outside_plans));
            let columns = scan.columns.clone();
            Arc::new(move || {
                let (table, columns, read) = (Arc::clone(&table), columns.clone(), Arc::clone(&read));
                let open = move |(slice, weight): (Slice, i64)| {
                    let (table, columns) = (Arc::clone(&table), columns.clone());
                    async move {
                        let batches = table.few_rows(&slice, &columns).await?;
                        Ok::<_, Error>(batches.map(move |rows| weights::weigh(&rows?, weight)))
                    }
                };
                let batches = futures::stream::iter(slices.clone()).then(open).try_flatten();
                batches.inspect_ok(move |rows| _ = read.fetch_add(rows.num_rows() as u64, Ordering::Relaxed)).boxed()
            })
        };
        slices.chunks(slices.len().div_ceil(runner.parallelism)).map(piece).collect()
    }

    /// Only the columns of `keys` count. The values that are tried are some of the table's own.
    pub(super) async fn lookup_cost(
        &self,
        scan: &Scan,
        columns: &Fields,
        keys: Option<Keys>,
        runner: &Runner,
    ) -> Result<LookupCost> {
        let mut table = self.table.clone();
        let files = scan.files(&mut table, runner).await?;
        let of = table.live_count(&files).await?;
        let largest = files.iter().max_by_key(|file| file.size).filter(|_| of > MANY_ROWS);
        let Some((keys, file)) = keys.zip(largest) else { return Ok(LookupCost::whole(of)) };
        let length = table.row_count(file).await?;
        let pick = Pick::Only(Arc::new([1, 3, 5].map(|sixths| (length * sixths / 6) as u32).into()));
        let sample = table.few_rows(&Slice { file: file.clone(), pick }, &scan.columns).await?;
        let sample = Keys::of(&runner.collect(sample, columns).await?, &keys.names())?.unwrap_or(keys);
        let lookup = Lookup::new(&sample.without_nulls()?, columns, runner.parallelism)?;
        Ok(LookupCost { read: lookup.cost_in_table(&table, &files, &scan.columns).await?, of })
    }

    pub(super) async fn rows(
        &self,
        scan: &Scan,
        columns: &Fields,
        when: When,
        keys: Option<Keys>,
        runner: &Runner,
    ) -> Result<Relation> {
        let earlier = self.earlier.as_ref().filter(|_| when == When::Before);
        let mut table = earlier.map_or(&self.table, |(table, _)| table).clone();
        let Some(keys) = keys else {
            let position = |field: &arrow::datatypes::FieldRef| {
                types::find(table.columns(), field.name()).map(|(index, _)| index).ok_or_else(|| {
                    Error::new(format!("`{}` had no column `{}` at the last refresh", table.name(), field.name()))
                })
            };
            let projection = scan.columns.iter().map(position).collect::<Result<_>>()?;
            let all =
                plans::scan(Arc::new(StoredScan::new(table, false).await?), Some(projection), scan.filters.clone())?;
            return plans::recast(all, columns).map(Relation::Planned);
        };
        let files = scan.files(&mut table, runner).await?;
        let lookup = Lookup::new(&keys, columns, runner.parallelism)?.counting(&runner.read_outside_plans);
        if runner.cluster.is_some() {
            let files =
                Files::live(&table, &scan.columns, &files, &lookup.candidates(&table, &files, &scan.columns)).await?;
            let found = Files { columns: columns.clone(), keys: Some(keys), ..files }.into_plan()?;
            return runner.hold(&found).await.map(Relation::Held);
        }
        let found = lookup.in_table(table, files, &scan.columns).await?.map_ok(|found| found.rows);
        runner.collect(found.boxed(), columns).await.map(Relation::Held)
    }
}
