//! Nets a run of changes out: which of its rows are left at its end, and which earlier rows it removes.

use std::collections::{BTreeMap, HashMap};

use arrow::{
    array::{Array, ArrayRef, AsArray, BooleanArray, BooleanBufferBuilder, RecordBatch},
    buffer::BooleanBuffer,
    compute::{cast, filter_record_batch, interleave},
    datatypes::{DataType, Field, Fields, Int64Type},
};
use freshet_api::{
    Error, Result,
    change::ChangeRows,
    types::{self, Zone, convert},
};

use crate::digest::{Digest, Digester};

/// Earlier rows that have to go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Removal {
    pub digest: Digest,
    /// How many at most.
    pub count: u32,
}

/// Changes that wait, in their order.
#[derive(Default)]
pub struct Buffer {
    batches: Vec<ChangeRows>,
    size: usize,
}

#[derive(Clone, Copy)]
struct Step {
    digest: Digest,
    number: u32,
    /// Counted through all batches, or [`REMOVES`].
    row: u32,
}

const REMOVES: u32 = u32::MAX;

/// Where an unchanged cell gets its value.
#[derive(Clone, Copy)]
enum Donor {
    Row(u32),
    Earlier(Digest),
}

pub struct Collapsed {
    batches: Vec<RecordBatch>,
    /// The number of each batch's first row.
    starts: Vec<u32>,
    is_left: BooleanBuffer,
    /// By row and column.
    donors: BTreeMap<(u32, usize), Donor>,
    /// In the order of their digests.
    pub removals: Vec<Removal>,
}

impl Buffer {
    pub fn push(&mut self, changes: ChangeRows) {
        self.size += changes.inserted.get_array_memory_size() + changes.removed.get_array_memory_size();
        self.size += changes.inserts.len() * (size_of::<Step>() + size_of::<Removal>());
        self.batches.push(changes);
    }

    /// The memory that it takes, collapsing included.
    pub fn size(&self) -> usize {
        self.size
    }

    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    /// The first key and the number of rows, if it only inserts whole rows whose integer `key` always rises.
    pub fn rising_inserts(&self, key: &Field) -> Option<(i64, usize)> {
        let (mut first, mut last, mut count) = (None, None, 0);
        for ChangeRows { inserted, removed, unchanged, .. } in &self.batches {
            let keys = inserted.column(types::find(inserted.schema_ref().fields(), key.name())?.0);
            let is_integer = key.data_type().is_signed_integer() && keys.data_type().is_signed_integer();
            (is_integer && keys.null_count() == 0 && removed.num_rows() == 0 && unchanged.is_empty()).then_some(())?;
            let keys = cast(keys, &DataType::Int64).ok()?;
            let keys = keys.as_primitive::<Int64Type>().values();
            last.iter().chain(keys.iter()).is_sorted_by(|one, next| one < next).then_some(())?;
            (first, last, count) = (first.or(keys.first().copied()), keys.last().copied().or(last), count + keys.len());
        }
        Some((first?, count))
    }

    /// If `is_keyed`, a digest is a key, which has one row at most. Otherwise equal rows are counted.
    pub fn collapse(self, columns: &Fields, digester: &Digester, is_keyed: bool) -> Result<Collapsed> {
        let (columns, utc) = (types::relaxed(columns), Zone::utc()?);
        let is_plain = !is_keyed && self.batches.iter().all(|changes| changes.removed.num_rows() == 0);
        let count = if is_plain { 0 } else { self.batches.iter().map(|changes| changes.inserts.len()).sum() };
        let (mut steps, mut unchanged) = (Vec::with_capacity(count), Vec::new());
        let (mut batches, mut starts, mut rows) = (Vec::new(), Vec::new(), 0);
        for changes in self.batches {
            if !is_plain {
                let (inserted, removed) = (digester.digests(&changes.inserted)?, digester.digests(&changes.removed)?);
                for cell in &changes.unchanged {
                    let former = cell.former_key.map_or(inserted[cell.row as usize], |row| removed[row as usize]);
                    let column = types::find(&columns, &cell.column).map(|(index, _)| index);
                    unchanged.extend(column.map(|column| (rows + cell.row, column, former)));
                }
                let (mut inserted, mut removed) = (inserted.into_iter().zip(rows..), removed.into_iter());
                for inserts in &changes.inserts {
                    let next = if *inserts { inserted.next() } else { removed.next().map(|digest| (digest, REMOVES)) };
                    let (digest, row) = next.ok_or_else(|| Error::internal("a change without a row"))?;
                    steps.push(Step { digest, number: steps.len() as u32, row });
                }
            }
            starts.push(rows);
            rows += changes.inserted.num_rows() as u32;
            batches.push(convert::batch(&changes.inserted, &columns, &utc).map_err(Error::internal)?);
        }
        steps.sort_unstable_by(|a, b| match a.digest[0].cmp(&b.digest[0]) {
            std::cmp::Ordering::Equal => (a.digest[1], a.number).cmp(&(b.digest[1], b.number)),
            order => order,
        });
        let mut is_left = BooleanBufferBuilder::new(rows as usize);
        is_left.append_n(rows as usize, is_plain);
        let (mut removals, mut left) = (Vec::with_capacity(if is_keyed { count } else { 0 }), Vec::new());
        for steps in steps.chunk_by(|a, b| a.digest == b.digest) {
            let count = if is_keyed { last_wins(steps, &mut left) } else { cancel_out(steps, &mut left) };
            left.drain(..).for_each(|row| is_left.set_bit(row as usize, true));
            removals.extend((count > 0).then_some(Removal { digest: steps[0].digest, count }));
        }
        Ok(Collapsed { batches, starts, is_left: is_left.finish(), donors: donors(&steps, &unchanged), removals })
    }
}

fn last_wins(steps: &[Step], left: &mut Vec<u32>) -> u32 {
    left.extend(steps.last().map(|step| step.row).filter(|row| *row != REMOVES));
    u32::MAX
}

fn cancel_out(steps: &[Step], left: &mut Vec<u32>) -> u32 {
    let mut unmatched = 0;
    for step in steps {
        match step.row {
            REMOVES => unmatched += u32::from(left.pop().is_none()),
            row => left.push(row),
        }
    }
    unmatched
}

/// `cells` come in order, each with the key that its row had before.
fn donors(steps: &[Step], cells: &[(u32, usize, Digest)]) -> BTreeMap<(u32, usize), Donor> {
    let mut donors = BTreeMap::new();
    if cells.is_empty() {
        return donors;
    }
    let inserted: Vec<_> =
        steps.iter().filter(|step| step.row != REMOVES).map(|step| (step.digest, step.row)).collect();
    for (row, column, key) in cells {
        let donor = match inserted[..inserted.partition_point(|step| *step < (*key, *row))].last() {
            Some((digest, earlier)) if digest == key => {
                *donors.get(&(*earlier, *column)).unwrap_or(&Donor::Row(*earlier))
            }
            _ => Donor::Earlier(*key),
        };
        donors.insert((*row, *column), donor);
    }
    donors
}

impl Collapsed {
    pub fn batch_count(&self) -> usize {
        self.batches.len()
    }

    pub fn rows_left(&self) -> usize {
        self.is_left.count_set_bits()
    }

    fn cells(&self, batch: usize) -> impl Iterator<Item = (usize, usize, Donor)> {
        let start = self.starts[batch];
        let cells = self.donors.range((start, 0)..(start + self.batches[batch].num_rows() as u32, 0));
        cells
            .filter(|((row, _), _)| self.is_left.value(*row as usize))
            .map(move |((row, column), donor)| ((row - start) as usize, *column, *donor))
    }

    /// The keys of the earlier rows that a batch takes values from, in order.
    pub fn wanted(&self, batch: usize) -> Vec<Digest> {
        let earlier = |(_, _, donor)| if let Donor::Earlier(key) = donor { Some(key) } else { None };
        let mut keys: Vec<_> = self.cells(batch).filter_map(earlier).collect();
        keys.sort_unstable();
        keys.dedup();
        keys
    }

    /// What is left of a batch. `earlier` has the wanted rows that exist, each as a batch of one.
    pub fn rows(&self, batch: usize, earlier: &HashMap<Digest, RecordBatch>) -> Result<RecordBatch> {
        let rows = &self.batches[batch];
        let mut patches = BTreeMap::<usize, (Vec<&dyn Array>, Vec<(usize, usize)>)>::new();
        for (row, column, donor) in self.cells(batch) {
            let (values, index): (&ArrayRef, usize) = match donor {
                Donor::Earlier(key) if let Some(rows) = earlier.get(&key) => (rows.column(column), 0),
                Donor::Earlier(_) => continue,
                Donor::Row(number) => {
                    let batch = self.starts.partition_point(|start| *start <= number) - 1;
                    (self.batches[batch].column(column), (number - self.starts[batch]) as usize)
                }
            };
            let own =
                || (vec![rows.column(column).as_ref()], (0..rows.num_rows()).map(|row| (0, row)).collect::<Vec<_>>());
            let (arrays, picks) = patches.entry(column).or_insert_with(own);
            picks[row] = (arrays.len(), index);
            arrays.push(values);
        }
        let mut arrays = rows.columns().to_vec();
        for (column, (donors, picks)) in patches {
            arrays[column] = interleave(&donors, &picks)?;
        }
        let is_left = BooleanArray::new(self.is_left.slice(self.starts[batch] as usize, rows.num_rows()), None);
        Ok(filter_record_batch(&types::batch(rows.schema_ref().fields(), arrays, rows.num_rows())?, &is_left)?)
    }
}
