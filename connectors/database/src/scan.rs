//! Reads the tables of a snapshot through several connections, in ranges of their keys, and gives the rows in order.

use std::{collections::VecDeque, sync::Arc};

use freshet_api::{Result, source::TableName};
use tokio::{
    sync::{Mutex, mpsc, oneshot},
    task::JoinSet,
};

use crate::{Dialect, Reader, Rows, Selection, TableInfo};

/// How many batches of a range wait while those before it are taken.
const BATCHES_AHEAD: usize = 8;

/// A table, or what is left of it.
pub(crate) struct Task<Info> {
    pub name: TableName,
    pub info: Arc<Info>,
    pub after: Option<Vec<String>>,
}

pub(crate) struct Range<Info> {
    pub name: TableName,
    pub info: Arc<Info>,
    pub is_last: bool,
    pub rows: mpsc::Receiver<Rows>,
    /// As [`Reader::read`] returns it, once the rows have ended.
    outcome: oneshot::Receiver<Result<bool>>,
}

impl<Info> Range<Info> {
    pub async fn was_read(self) -> Result<bool> {
        self.outcome.await.map_err(freshet_api::Error::internal)?
    }
}

struct Plan<Info> {
    tasks: VecDeque<Task<Info>>,
    ranges: mpsc::Sender<Range<Info>>,
}

pub(crate) struct Scan<Info> {
    pub ranges: mpsc::Receiver<Range<Info>>,
    _readers: JoinSet<()>,
}

pub(crate) fn start<D: Dialect>(readers: Vec<D::Reader>, tasks: Vec<Task<D::Info>>, range_rows: u64) -> Scan<D::Info> {
    let (sender, ranges) = mpsc::channel(readers.len());
    let plan = Arc::new(Mutex::new(Plan { tasks: tasks.into(), ranges: sender }));
    let work = |reader| read_ranges::<D>(reader, Arc::clone(&plan), range_rows);
    Scan { ranges, _readers: readers.into_iter().map(work).collect() }
}

/// The last key of the next range, unless the table ends before. The server finds it, in its own order.
async fn next_bound<D: Dialect>(
    reader: &mut D::Reader,
    task: &Task<D::Info>,
    rows: u64,
) -> Result<Option<Vec<String>>> {
    if !task.info.is_ordered() {
        return Ok(None);
    }
    let (out, mut found) = mpsc::channel(1);
    let selection = Selection { after: task.after.clone(), through: None, key_at: Some(rows - 1) };
    reader.read(&task.name, &task.info, &selection, &out).await?;
    let found =
        found.try_recv().ok().filter(|rows| rows.values.columns().iter().all(|values| values.null_count() == 0));
    found.map(|rows| rows.key_of(0, task.info.key())).transpose()
}

async fn read_ranges<D: Dialect>(mut reader: D::Reader, plan: Arc<Mutex<Plan<D::Info>>>, range_rows: u64) {
    loop {
        let mut plan = plan.lock().await;
        let Some(task) = plan.tasks.pop_front() else { return };
        let bound = next_bound::<D>(&mut reader, &task, range_rows).await;
        let through = bound.clone().unwrap_or_default();
        let ((out, rows), (done, outcome)) = (mpsc::channel(BATCHES_AHEAD), oneshot::channel());
        let (name, info) = (task.name.clone(), Arc::clone(&task.info));
        if through.is_some() {
            plan.tasks.push_front(Task { name: name.clone(), info: Arc::clone(&info), after: through.clone() });
        }
        if plan.ranges.send(Range { name, info, is_last: through.is_none(), rows, outcome }).await.is_err() {
            return;
        }
        drop(plan);
        let selection = Selection { after: task.after, through, key_at: None };
        let _ = done.send(match bound {
            Ok(_) => reader.read(&task.name, &task.info, &selection, &out).await,
            Err(error) => Err(error),
        });
    }
}
