//! The rows that a commit removes. They are found anew for each try, since others may have moved them.

use std::collections::{BTreeMap, HashMap};

use async_trait::async_trait;
use freshet_api::{Result, sink::RowFilter, types};
use freshet_storage::read::Pick;
use futures::TryStreamExt;
use roaring::RoaringBitmap;

use crate::{Slice, Table};

#[derive(Clone, Debug)]
pub enum Doom {
    WholeFile,
    Rows(RoaringBitmap),
}

/// By the path of a file of the table, or of one that the same commit adds.
#[derive(Clone, Debug, Default)]
pub struct Doomed {
    pub(crate) rows: BTreeMap<String, Doom>,
    /// The keys of some of those rows, in their order. They spare a format that deletes by key from reading them.
    pub(crate) keys: HashMap<String, arrow::array::RecordBatch>,
}

impl Doomed {
    pub fn add(&mut self, path: &str, doom: Doom) {
        match (self.rows.get_mut(path), doom) {
            (_, Doom::Rows(rows)) if rows.is_empty() => {}
            (Some(Doom::WholeFile), _) => {}
            (Some(Doom::Rows(earlier)), Doom::Rows(rows)) => *earlier |= rows,
            (_, doom) => drop(self.rows.insert(path.into(), doom)),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }
}

#[async_trait]
pub trait Finder: Send + Sync {
    /// Adds its rows, as `table` is now. `false` means that the change no longer holds, and is fenced.
    async fn find(&mut self, table: &mut Table, doomed: &mut Doomed) -> Result<bool>;

    /// Whether commits like this one come all the time, so that writing files again would cost too much.
    fn is_frequent(&self) -> bool {
        false
    }
}

/// Rows that a statement chose. Those that were appended since count as having come later, and stay. If anyone has
/// replaced or moved rows since, the commit is fenced.
pub struct Listed {
    pub rows: Doomed,
    pub listed_at: u64,
}

#[async_trait]
impl Finder for Listed {
    async fn find(&mut self, table: &mut Table, doomed: &mut Doomed) -> Result<bool> {
        self.rows.rows.iter().for_each(|(path, doom)| doomed.add(path, doom.clone()));
        Ok(table.last_replacement <= self.listed_at)
    }
}

/// The stored rows that pass a filter.
pub struct Filtered {
    pub filter: RowFilter,
    passed: HashMap<String, RoaringBitmap>,
}

impl Filtered {
    pub fn new(filter: RowFilter) -> Self {
        Self { filter, passed: HashMap::new() }
    }
}

#[async_trait]
impl Finder for Filtered {
    async fn find(&mut self, table: &mut Table, doomed: &mut Doomed) -> Result<bool> {
        let is_read = |column: &&arrow::datatypes::FieldRef| types::has_name(&self.filter.columns, column.name());
        let columns = table.columns().iter().filter(is_read).cloned().collect();
        for file in table.files().await? {
            let path = file.path.clone();
            if self.filter.is_all() {
                doomed.add(&path, Doom::WholeFile);
                continue;
            }
            if !self.passed.contains_key(&path) {
                let mut batches = table.rows(&Slice { file, pick: Pick::all() }, &columns, 0).await?;
                let (mut passed, mut first) = (RoaringBitmap::new(), 0);
                while let Some(rows) = batches.try_next().await? {
                    passed.extend(self.filter.test(&rows).values().set_indices_u32().map(|row| first + row));
                    first += rows.num_rows() as u32;
                }
                self.passed.insert(path.clone(), passed);
            }
            doomed.add(&path, Doom::Rows(self.passed[&path].clone()));
        }
        Ok(true)
    }

    fn is_frequent(&self) -> bool {
        !self.filter.is_all()
    }
}
