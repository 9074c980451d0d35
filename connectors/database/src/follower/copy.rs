//! Copies tables from a snapshot, once the log has been followed up to it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use freshet_api::{
    Result,
    change::{ChangeKind, TableChange},
    source::{Problem, TableName},
};
use tokio::time::Instant;

use super::{
    Follower,
    window::{Corrections, Window},
};
use crate::{
    Dialect, LogPosition, Rows, Snapshot, TableInfo,
    chunk::RowsChunk,
    scan::{self, Task},
    state::{Phase, TableState},
};

/// An open snapshot holds up the server's clean-up and its DDL, and the log waits meanwhile. So after this long, the
/// rest is left to a new one.
const LONGEST_SNAPSHOT: Duration = Duration::from_secs(20);

/// One table's way through a snapshot.
struct Copy<Info> {
    table: TableState<Info>,
    corrections: Corrections,
    has_begun: bool,
    /// Its old rows are removed, so the new ones are to be committed together.
    replaces: bool,
}

impl<D: Dialect> Follower<D> {
    /// Returns whether it got anywhere.
    pub(super) async fn copy(&mut self, wanted: &[TableName]) -> Result<bool> {
        let server = Arc::clone(&self.server);
        let _turn = server.snapshots.acquire().await.map_err(freshet_api::Error::internal)?;
        let described = server.dialect.describe(wanted).await?;
        Problem::refuse(described.iter().flat_map(|(name, info)| info.problems(name)))?;
        let wanted: Vec<_> = described.into_iter().map(|(name, _)| name).collect();
        self.hub.publish(&wanted).await?;
        self.advance_to(&server.dialect.head().await?).await?;
        let Snapshot { readers, window, tables } =
            server.dialect.open_snapshot(&wanted, server.settings.parallelism, true).await?;
        let Some([low, high]) = window.filter(|[low, _]| low.covers(&self.cursor.position)) else { return Ok(false) };
        let Some(mut window) = self.pass_window([low, high], &tables).await? else { return Ok(false) };
        let (mut copies, mut tasks) = (HashMap::new(), Vec::new());
        for (name, info) in tables {
            let Some(mut corrections) = window.corrections(&name, info.key())? else { continue };
            let (known, info) = (self.tables.get(&name).cloned(), Arc::new(info));
            let after = match &known {
                Some(known @ TableState { phase: Phase::Copying(_), .. }) if known.info.stamp() != info.stamp() => {
                    continue;
                }
                Some(TableState { phase: Phase::Copying(bound), .. }) => Some(bound.clone()),
                _ => None,
            };
            if let Some(bound) = &after {
                // The log has brought those up to date already.
                self.due_corrections(&info, &mut corrections, bound).await?;
            }
            let replaces = known.is_some_and(|known| known.phase == Phase::Stale);
            let table = TableState::new(name.clone(), Phase::Stale, Arc::clone(&info));
            copies.insert(name.clone(), Copy { table, corrections, has_begun: false, replaces });
            tasks.push(Task { name, info, after });
        }
        let (mut scan, began) = (scan::start::<D>(readers, tasks, server.settings.chunk_rows), Instant::now());
        let mut has_moved = false;
        while let Some(mut range) = scan.ranges.recv().await {
            let (name, is_last) = (range.name.clone(), range.is_last);
            let Some(copy) = copies.get_mut(&name) else { continue };
            while let Some(rows) = range.rows.recv().await {
                self.send_copied(copy, rows).await?;
            }
            if !range.was_read().await? {
                break;
            }
            if is_last {
                self.finish_copy(copy).await?;
            }
            has_moved = true;
            if began.elapsed() > LONGEST_SNAPSHOT && (is_last || !copy.replaces) {
                break;
            }
        }
        self.send_position().await.map(|()| has_moved)
    }

    /// Follows the log through the beginning of a snapshot. `None` if it cannot tell which transactions are in doubt.
    async fn pass_window(
        &mut self,
        [low, high]: [D::Position; 2],
        tables: &[(TableName, D::Info)],
    ) -> Result<Option<Window>> {
        self.window = Some(Window::new(tables.iter().map(|(name, _)| name.clone())));
        self.advance_to(&low).await?;
        let is_exact = self.cursor.position.is_linear() || low.covers(&self.cursor.position);
        self.window.iter_mut().for_each(|window| window.is_open = true);
        self.advance_to(&high).await?;
        Ok(self.window.take().filter(|_| is_exact))
    }

    async fn begin_copy(&mut self, copy: &mut Copy<D::Info>) -> Result<()> {
        if !std::mem::replace(&mut copy.has_begun, true) && copy.replaces {
            self.put(copy.table.clone(), vec![TableChange::Reload(copy.table.info.key().to_vec())]).await?;
        }
        Ok(())
    }

    /// Takes those up to `bound` out of `corrections`.
    async fn due_corrections(
        &self,
        info: &D::Info,
        corrections: &mut Corrections,
        bound: &[String],
    ) -> Result<Vec<(Arc<Rows>, usize, Vec<String>)>> {
        let keys: Vec<_> = corrections.rows.iter().map(|(.., key)| key.clone()).collect();
        let mut is_due = self.are_within(info, &keys, bound).await?.into_iter();
        Ok(corrections.rows.extract_if(.., |_| is_due.next() == Some(true)).collect())
    }

    /// No key says how far they have come, so a commit among them leaves the table to be copied again.
    async fn send_corrections(
        &mut self,
        table: &TableState<D::Info>,
        due: Vec<(Arc<Rows>, usize, Vec<String>)>,
    ) -> Result<()> {
        for (rows, row, _) in due {
            let rows = rows.select(&[(row as u32, ChangeKind::Insert)])?;
            let mut chunk = self.chunk_of(TableState { phase: Phase::Stale, ..table.clone() }, rows, false)?;
            chunk.is_inside_transaction = true;
            self.send(chunk).await;
        }
        Ok(())
    }

    async fn send_copied(&mut self, copy: &mut Copy<D::Info>, rows: Rows) -> Result<()> {
        self.begin_copy(copy).await?;
        let (info, mut is_cuttable) = (Arc::clone(&copy.table.info), copy.table.info.is_ordered());
        if info.is_ordered() {
            let bound = rows.key_of(rows.len() - 1, info.key())?;
            let due = self.due_corrections(&info, &mut copy.corrections, &bound).await?;
            is_cuttable = due.is_empty();
            self.send_corrections(&copy.table, due).await?;
            copy.table.phase = Phase::Copying(bound);
        }
        let mut chunk = self.chunk_of(copy.table.clone(), copy.corrections.untouched(rows)?, is_cuttable)?;
        chunk.is_inside_transaction = copy.replaces || !info.is_ordered();
        self.tables.insert(copy.table.name.clone(), copy.table.clone());
        self.send(chunk).await;
        Ok(())
    }

    /// `table` is its state after all of the rows. If it `is_cuttable`, each row's key says how far it has come.
    fn chunk_of(&self, table: TableState<D::Info>, rows: Rows, is_cuttable: bool) -> Result<RowsChunk> {
        let (rows, splits, cursor) = (Arc::new(rows), self.splits.clone(), self.splits.of_cursor(&self.cursor)?);
        let mut chunk = RowsChunk::new(&table.name, table.info.key(), Arc::clone(&rows), 0..rows.len());
        chunk.advancer = Box::new(move |taken| {
            let phase = match taken {
                _ if taken == rows.len() => table.phase.clone(),
                0 => return Ok(Default::default()),
                _ if is_cuttable => Phase::Copying(rows.key_of(taken - 1, table.info.key())?),
                _ => Phase::Stale,
            };
            Ok(splits.of_table(&TableState { phase, ..table.clone() })?.into_iter().chain(cursor.clone()).collect())
        });
        Ok(chunk)
    }

    async fn finish_copy(&mut self, copy: &mut Copy<D::Info>) -> Result<()> {
        self.begin_copy(copy).await?;
        self.send_corrections(&copy.table, std::mem::take(&mut copy.corrections.rows)).await?;
        self.layouts.remove(&copy.table.name);
        self.put(TableState { phase: Phase::Followed, ..copy.table.clone() }, Vec::new()).await?;
        self.send_position().await
    }
}
