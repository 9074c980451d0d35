//! Reads a small change of all sources at once, on any core, where the rules would ask for one after the other.

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use arrow::{array::RecordBatch, datatypes::Fields};
use freshet_api::{Error, Result};
use futures::StreamExt;
use tokio_util::task::AbortOnDropHandle;

use super::{
    Kind, Node, Runner, Source, plans,
    runner::{Holdings, LIGHT, Opener},
    weights,
};
use crate::threads::spawn_beside;

type Piece = AbortOnDropHandle<Result<(RecordBatch, Holdings)>>;

#[derive(Default)]
pub(super) struct ReadAhead {
    /// By the ids of scans.
    pieces: HashMap<usize, Vec<Piece>>,
    /// The memory of all that the pieces have decoded, which can be far more than their files let on.
    decoded: Arc<AtomicUsize>,
    taken: Vec<Holdings>,
}

impl ReadAhead {
    pub fn start(root: &Node, sources: &[Source], runner: &Runner) -> Self {
        let (mut this, mut pending, mut seen, mut room) = (Self::default(), vec![root], HashSet::new(), LIGHT);
        if runner.cluster.is_some() || !runner.has_ample_room() {
            return this;
        }
        while let Some(node) = pending.pop() {
            match &node.kind {
                _ if !seen.insert(node.id) => {}
                Kind::Scan(scan) if let Some(left) = room.checked_sub(sources[scan.source].change_memory()) => {
                    let source = &sources[scan.source];
                    let pieces = source.pieces(scan, &source.changed_slices(scan, runner), runner).into_iter();
                    let pieces = pieces.map(|open| this.read(open, &node.columns, runner)).collect();
                    this.pieces.insert(node.id, pieces);
                    room = left;
                }
                Kind::Twofold { change, .. } => pending.push(change),
                _ => pending.extend(node.inputs().into_iter().rev().map(|input| &**input)),
            }
        }
        this
    }

    fn read(&self, open: Opener, columns: &Fields, runner: &Runner) -> Piece {
        let (decoded, memory, columns) =
            (Arc::clone(&self.decoded), runner.memory.apart(), plans::with_weight(columns));
        let counted = move |rows: Result<RecordBatch>| {
            let rows = rows?;
            let size = weights::size_of_rows(&rows)?;
            let fits = decoded.fetch_add(size, Ordering::Relaxed) + size <= LIGHT;
            fits.then_some(rows).ok_or_else(|| Error::new("the change is too large to read ahead"))
        };
        spawn_beside(async move { Ok((memory.collect(open().map(counted).boxed(), &columns).await?, memory)) })
    }

    /// `None` leaves the change to a plan, which needs less memory, and reports any failure that stays.
    pub async fn take(&mut self, scan: usize, columns: &Fields) -> Option<RecordBatch> {
        let (mut batches, mut held) = (Vec::new(), Vec::new());
        for piece in self.pieces.remove(&scan).filter(|pieces| !pieces.is_empty())? {
            let (rows, memory) = piece.await.ok()?.ok()?;
            batches.push(rows);
            held.push(memory);
        }
        self.taken.extend(held);
        weights::concat(&plans::with_weight(columns), &batches).ok()
    }
}
