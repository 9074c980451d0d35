//! The rows of a table in memory, by key. It follows commits at the cost of the files that they touch.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use arrow::{
    array::{Array, ArrayRef, RecordBatch},
    compute::interleave_record_batch,
    datatypes::{DataType, Fields},
    row::{RowConverter, Rows, SortField},
};
use datafusion::{
    common::HashMap,
    execution::memory_pool::{MemoryConsumer, MemoryReservation},
    physical_plan::PhysicalExpr,
};
use freshet_api::{Error, Result, progress::unfinished_snapshot, types};
use freshet_storage::read::Pick;
use freshet_table::{DataFile, Layers, Slice, Table};
use futures::TryStreamExt;
use parking_lot::RwLock;
use roaring::RoaringBitmap;

use super::Dimension;
use crate::{incremental::weights, query::explain, scan::canonical};

/// Each look at a table that is not on this machine is a request.
const REMOTE_PAUSE: Duration = Duration::from_secs(1);
/// About what a row takes in the index, beside its key.
const ENTRY_SIZE: usize = 96;

/// A block, and a row in it.
type Place = (usize, u32);

/// Some consecutive rows of a file.
struct Block {
    rows: RecordBatch,
    first: u32,
    /// Those of its file.
    live: Arc<RoaringBitmap>,
    _memory: MemoryReservation,
}

#[derive(Default)]
struct Contents {
    blocks: HashMap<usize, Block>,
    places: HashMap<Box<[u8]>, Vec<Place>>,
}

struct Follower {
    table: Option<Table>,
    feeders: Vec<String>,
    /// The version that is held, and when the table was last looked at.
    seen: Option<(u64, Instant)>,
    is_held_back: bool,
    /// The numbers of each file's blocks, by its path and its offset.
    files: BTreeMap<(String, u64), Vec<usize>>,
    block_count: usize,
}

pub struct Cache {
    name: String,
    /// Its columns as the table has them, and as the query sees them.
    stored: Fields,
    columns: Fields,
    keys: Vec<Arc<dyn PhysicalExpr>>,
    converter: RowConverter,
    memory: MemoryReservation,
    follower: tokio::sync::Mutex<Follower>,
    contents: RwLock<Contents>,
}

impl Cache {
    pub(super) fn new(
        dimension: Dimension,
        stored: Fields,
        columns: Fields,
        keys: Vec<(Arc<dyn PhysicalExpr>, DataType)>,
    ) -> datafusion::common::Result<Self> {
        let compared = |own: &DataType| if own.is_floating() { DataType::Float64 } else { own.clone() };
        Ok(Self {
            name: dimension.name.to_string(),
            stored,
            columns,
            converter: RowConverter::new(keys.iter().map(|(_, own)| SortField::new(compared(own))).collect())?,
            keys: keys.into_iter().map(|(value, _)| value).collect(),
            memory: MemoryConsumer::new("lookup").register(&dimension.memory),
            follower: Follower {
                table: dimension.table,
                feeders: dimension.feeders,
                seen: None,
                is_held_back: false,
                files: BTreeMap::new(),
                block_count: 0,
            }
            .into(),
            contents: RwLock::default(),
        })
    }

    fn encode(&self, keys: &[ArrayRef]) -> Result<Rows> {
        Ok(self.converter.convert_columns(&keys.iter().map(canonical).collect::<Result<Vec<_>>>()?)?)
    }

    fn keys_of(&self, rows: &RecordBatch) -> Result<Rows> {
        let values = self.keys.iter().map(|key| key.evaluate(rows)?.into_array(rows.num_rows()));
        let failed = |cause| explain(cause).context(format_args!("a key of `{}`", self.name));
        self.encode(&values.collect::<Result<Vec<_>, _>>().map_err(failed)?)
    }

    /// The rows that have one of `keys`, and for each of them, the number of that key. Those numbers rise.
    pub(super) fn find(&self, keys: &[ArrayRef]) -> Result<(Vec<u32>, RecordBatch)> {
        let nulls: Vec<_> = keys.iter().filter_map(|values| values.logical_nulls()).collect();
        let (contents, encoded) = (self.contents.read(), self.encode(keys)?);
        let (mut owners, mut picks, mut batches, mut numbers) = (Vec::new(), Vec::new(), Vec::new(), HashMap::new());
        for (owner, key) in
            encoded.iter().enumerate().filter(|(owner, _)| nulls.iter().all(|nulls| nulls.is_valid(*owner)))
        {
            for (number, row) in contents.places.get(key.data()).into_iter().flatten() {
                let block = &contents.blocks[number];
                if block.live.contains(block.first + row) {
                    let batch = *numbers.entry(*number).or_insert_with(|| {
                        batches.push(&block.rows);
                        batches.len() - 1
                    });
                    owners.push(owner as u32);
                    picks.push((batch, *row as usize));
                }
            }
        }
        Ok(match batches.is_empty() {
            true => (owners, RecordBatch::new_empty(types::schema(&self.columns))),
            false => (owners, interleave_record_batch(&batches, &picks)?),
        })
    }

    /// Takes in the commits since the last call, all in one step.
    pub(super) async fn follow(&self) -> Result<()> {
        let follower = &mut *self.follower.lock().await;
        let Some(table) = &mut follower.table else { return Ok(()) };
        if table.is_remote() && follower.seen.is_some_and(|(_, at)| at.elapsed() < REMOTE_PAUSE) {
            return Ok(());
        }
        table.catch_up().await?;
        if follower.seen.is_some_and(|(version, _)| version == table.version()) {
            follower.seen = Some((table.version(), Instant::now()));
            return Ok(());
        }
        let _lease = table.catch_up_leased().await?;
        for feeder in &follower.feeders {
            // While a table is copied again, it lacks rows that its source has.
            if let Some(source) = unfinished_snapshot(&Layers::latest(table, feeder).await?.0.progress()) {
                let incomplete = || {
                    Error::transient(format!(
                        "`{}` is not complete yet: the snapshot of `{source}` is under way",
                        self.name
                    ))
                };
                // The version stays unseen, since a copy can end without a commit.
                follower.seen.as_mut().ok_or_else(incomplete)?.1 = Instant::now();
                if !std::mem::replace(&mut follower.is_held_back, true) {
                    tracing::warn!("lookups see `{}` as it was until the snapshot of `{source}` is done", self.name);
                }
                return Ok(());
            }
        }
        follower.is_held_back = false;
        self.check_columns(table)?;
        let (mut present, mut loaded) = (Vec::new(), Vec::new());
        for file in table.files().await? {
            let live = Arc::new(table.live(&file).await?.pick.rows(table.row_count(&file).await?));
            let name = (file.path.clone(), file.offset);
            if !follower.files.contains_key(&name) {
                loaded.push((name.clone(), self.load(table, file, &live).await?));
            }
            present.push((name, live));
        }
        let names: HashSet<_> = present.iter().map(|(name, _)| name).collect();
        let mut contents = self.contents.write();
        for number in follower.files.extract_if(.., |name, _| !names.contains(name)).flat_map(|(_, blocks)| blocks) {
            self.unload(&mut contents, number)?;
        }
        for (name, blocks) in loaded {
            let numbers = follower.files.entry(name).or_default();
            for (block, keys) in blocks {
                follower.block_count += 1;
                for (key, row) in keys.iter().zip(0..) {
                    contents.places.entry(key.data().into()).or_default().push((follower.block_count, row));
                }
                contents.blocks.insert(follower.block_count, block);
                numbers.push(follower.block_count);
            }
        }
        for (name, live) in &present {
            for number in &follower.files[name] {
                contents.blocks.get_mut(number).into_iter().for_each(|block| block.live = Arc::clone(live));
            }
        }
        follower.seen = Some((table.version(), Instant::now()));
        Ok(())
    }

    /// The error is transient, since the query is then planned again.
    fn check_columns(&self, table: &Table) -> Result<()> {
        let present = types::present(&self.stored, table.columns());
        match self.stored.iter().find(|own| !present.iter().any(|now| now == *own)) {
            Some(column) => Err(Error::transient(format!(
                "the column `{}` of `{}` was retyped or dropped",
                column.name(),
                self.name
            ))
            .hint("run the statement again")),
            None => Ok(()),
        }
    }

    async fn load(&self, table: &Table, file: DataFile, live: &Arc<RoaringBitmap>) -> Result<Vec<(Block, Rows)>> {
        let mut batches = table.rows(&Slice { file, pick: Pick::all() }, &self.stored, 0).await?;
        let (mut blocks, mut first) = (Vec::new(), 0);
        while let Some(rows) = batches.try_next().await? {
            let (rows, memory) = (weights::recast(&rows, &self.columns)?, self.memory.new_empty());
            let (keys, count) = (self.keys_of(&rows)?, rows.num_rows());
            memory.try_grow(rows.get_array_memory_size() + keys.size() + count * ENTRY_SIZE).map_err(|_| {
                Error::out_of_memory(format!("the table `{}` is too large to be looked up", self.name))
                    .hint("raise --memory-limit, read fewer of its columns, or join it without FOR SYSTEM_TIME")
            })?;
            blocks.push((Block { rows, first, live: Arc::clone(live), _memory: memory }, keys));
            first += count as u32;
        }
        Ok(blocks)
    }

    fn unload(&self, contents: &mut Contents, number: usize) -> Result<()> {
        let Some(block) = contents.blocks.remove(&number) else { return Ok(()) };
        let keys = self.keys_of(&block.rows)?;
        for key in keys.iter().map(|key| key.data()).collect::<HashSet<_>>() {
            let Some(places) = contents.places.get_mut(key) else { continue };
            places.retain(|(block, _)| *block != number);
            if places.is_empty() {
                contents.places.remove(key);
            }
        }
        Ok(())
    }
}
