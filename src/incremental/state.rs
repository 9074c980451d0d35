//! What stored nodes keep between refreshes.
//!
//! A node's rows are the sum of a few runs. A run is a change in immutable Parquet files, sorted by the node's keys,
//! with pages small enough that looking up a key reads little else.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use arrow::{array::RecordBatch, datatypes::Fields};
use datafusion::logical_expr::{LogicalPlan, Sort};
use freshet_api::{
    Error, Result,
    sink::{StagedFile, Writer},
};
use freshet_storage::{
    Compression, Store,
    address::Address,
    read::{Pick, Reader},
    write::{FileWriter, Layout},
};
use freshet_storage::{stored_file::StoredFile, style::Plain};
use freshet_table::Batches;
use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};

use super::{
    Kind, Node, Runner, plans,
    runner::{Opener, streamed},
    weights,
};
use crate::{
    cluster::{Destination, Files, Part, Shape},
    scan::{Keys, Lookup},
};

pub(super) const PAGE_ROWS: usize = 1024;
const WRITER_MEMORY: usize = 16 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct File {
    pub path: String,
    pub size: u64,
    pub rows: u64,
    #[serde(default, skip_serializing_if = "is_first")]
    pub epoch: u64,
}

fn is_first(epoch: &u64) -> bool {
    *epoch == 0
}

pub(super) type Run = Vec<File>;

/// The runs of each node, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StateFiles(pub(super) BTreeMap<usize, Vec<Run>>);

pub struct State {
    /// Holds nothing else.
    pub store: Store,
    /// That of `store`, if executors are to reach it.
    pub shared_at: Option<Address>,
    pub files: StateFiles,
    /// The span of time that new runs belong to. Those of two are never merged, so that each can expire.
    pub epoch: u64,
    /// If so, a change may remove rows that it has forgotten.
    pub has_expired: bool,
}

pub fn state_layout(store: Store) -> Layout {
    Layout { page_rows: PAGE_ROWS, ..Layout::new(store, Arc::new(Plain), Compression::SNAPPY) }
}

pub(super) fn sortable<'a>(node: &'a Node, keys: &'a [String]) -> impl Iterator<Item = usize> + 'a {
    let columns = keys.iter().filter_map(|key| node.columns.find(key));
    columns.filter(|(_, field)| !field.data_type().is_nested()).map(|(index, _)| index)
}

pub(super) fn read(store: &Store, files: Vec<File>, columns: &Fields) -> Batches {
    let (store, columns) = (Arc::clone(store), columns.clone());
    let open = move |file: File| {
        let (store, columns) = (Arc::clone(&store), columns.clone());
        async move {
            Reader::open_indexed(StoredFile::new(&store, &file.path, file.size)?).await?.rows(&columns, &Pick::all(), 0)
        }
    };
    futures::stream::iter(files).then(open).try_flatten().boxed()
}

impl StateFiles {
    pub(super) fn has(&self, node: &Node) -> bool {
        self.0.contains_key(&node.id)
    }

    pub(super) fn forget(&mut self, node: &Node) {
        self.0.remove(&node.id);
    }

    pub fn paths(&self) -> HashSet<&str> {
        self.0.values().flatten().flatten().map(|file| &*file.path).collect()
    }

    pub fn size(&self) -> u64 {
        self.0.values().flatten().flatten().map(|file| file.size).sum()
    }
}

impl State {
    pub fn new(store: Store, files: StateFiles) -> Self {
        Self { store, shared_at: None, files, epoch: 0, has_expired: false }
    }

    pub(super) fn runs(&self, node: &Node) -> &[Run] {
        self.files.0.get(&node.id).map_or(&[], Vec::as_slice)
    }

    pub(super) fn row_count(&self, node: &Node) -> u64 {
        self.runs(node).iter().flatten().map(|file| file.rows).sum()
    }

    pub(super) async fn write(&self, mut batches: Batches, columns: &Fields) -> Result<Run> {
        let mut writer = FileWriter::new(state_layout(Arc::clone(&self.store)), WRITER_MEMORY);
        while let Some(rows) = batches.try_next().await? {
            writer.write(weights::recast(&rows, columns)?).await?;
        }
        Ok(self.run_of(writer.finish().await?))
    }

    fn run_of(&self, files: Vec<StagedFile>) -> Run {
        files
            .into_iter()
            .map(|file| File { path: file.path, size: file.size, rows: file.rows, epoch: self.epoch })
            .collect()
    }

    /// Stores all of a node's rows.
    pub(super) async fn fill(
        &mut self,
        node: &Node,
        keys: &[String],
        rows: LogicalPlan,
        runner: &Runner,
    ) -> Result<()> {
        let order = sortable(node, keys).map(|index| plans::column(node.columns[index].name()).sort(true, true));
        let (order, mut plan) = (order.collect::<Vec<_>>(), plans::weigh(rows, 1)?);
        if !order.is_empty() {
            plan = LogicalPlan::Sort(Sort { expr: order, input: Arc::new(plan), fetch: None });
        }
        let columns = plans::with_weight(&node.columns);
        let run = match self.shared_at.clone() {
            Some(address) => {
                self.run_of(runner.write_there(&plan, Destination { address, columns, shape: Shape::State }).await?)
            }
            None => self.write(runner.stream(&plan).await?, &columns).await?,
        };
        self.files.0.insert(node.id, vec![run]);
        Ok(())
    }

    /// All of a node's rows without holding them, if no run takes any back.
    pub(super) fn plain_rows(&self, node: &Node) -> Result<Option<LogicalPlan>> {
        let ([run], false) = (self.runs(node), self.has_expired) else { return Ok(None) };
        let (store, run, columns) = (Arc::clone(&self.store), run.clone(), plans::with_weight(&node.columns));
        if let Some(address) = self.shared_at.clone() {
            let parts = run.into_iter().map(|file| Part::whole(file.path, file.size, file.rows)).collect();
            return plans::project(Files::plain(address, &columns, parts).into_plan()?, plans::each(&node.columns))
                .map(Some);
        }
        let own = columns.clone();
        let open: Opener = Arc::new(move || read(&store, run.clone(), &own));
        plans::project(streamed(&columns, vec![open])?, plans::each(&node.columns)).map(Some)
    }

    /// Exactly the rows of `keys`, as the last refresh left them. With `counts`, they count as read.
    pub(super) async fn rows(
        &self,
        node: &Node,
        keys: Option<&Keys>,
        counts: bool,
        runner: &Runner,
    ) -> Result<RecordBatch> {
        let (columns, files) = (plans::with_weight(&node.columns), self.runs(node).concat());
        let counter = if counts { Arc::clone(&runner.read_outside_plans) } else { Arc::default() };
        let batches = match keys {
            Some(keys) => {
                let lookup = Lookup::new(keys, &columns, runner.parallelism)?.counting(&counter);
                let files = files.into_iter().map(|file| (file.path, file.size)).collect();
                lookup.in_files(&self.store, files).await?.map_ok(|found| found.rows).boxed()
            }
            None => {
                counter.fetch_add(files.iter().map(|file| file.rows).sum(), std::sync::atomic::Ordering::Relaxed);
                read(&self.store, files, &columns)
            }
        };
        let rows = weights::net(runner.collect(batches, &columns).await?)?;
        match weights::removes(&rows) {
            false => weights::without_weights(&rows),
            true if self.has_expired => weights::side(&rows, 1),
            true => Err(Error::new("the stored state does not match the sources")),
        }
    }

    /// All the rows of a node of an earlier plan.
    pub async fn rows_of(&self, id: usize, columns: Fields, runner: &Runner) -> Result<RecordBatch> {
        self.rows(&Node { id, columns, kind: Kind::Union(Vec::new()) }, None, false, runner).await
    }

    /// The files in its store that it does not list. One that is missed is found the next time.
    pub async fn strays(&self) -> Vec<String> {
        let (listed, found) = (self.files.paths(), self.store.list(None).collect::<Vec<_>>().await);
        let paths = found.into_iter().flatten().map(|file| file.location.to_string());
        paths.filter(|path| !listed.contains(&**path)).collect()
    }
}
