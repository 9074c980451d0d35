//! Takes a pipeline's share of the log.

use std::{collections::HashMap, ops::Range, sync::Arc};

use freshet_api::{
    Result,
    change::{ChangeKind, TableChange},
    source::{CHUNK_RECORDS, Event, TableName},
};
use tokio::time::{Instant, timeout_at};

use super::Follower;
use crate::{
    Dialect, Happening, LogPosition, RESNAPSHOT, Rows, Subject, TableInfo,
    batch::Part,
    chunk::RowsChunk,
    hub::{Delivery, Subscription},
    state::{Cursor, Phase, TableState},
};

/// A delivery, with the first cut and the first place that have not been taken.
struct Unread<D: Dialect> {
    delivery: Delivery<D>,
    cut: usize,
    place: u32,
}

pub(super) struct Reception<D: Dialect> {
    subscription: Option<Arc<Subscription<D>>>,
    /// Whether the log has reached the position that it subscribed at.
    is_joined: bool,
    insists: bool,
    unread: Option<Unread<D>>,
    /// How many rows and statements of each table the log is going to repeat.
    repeated: HashMap<TableName, u64>,
}

impl<D: Dialect> Default for Reception<D> {
    fn default() -> Self {
        Self { subscription: None, is_joined: false, insists: false, unread: None, repeated: HashMap::new() }
    }
}

fn rows_within(places: &[u32], range: &Range<u32>) -> Range<usize> {
    places.partition_point(|place| *place < range.start)..places.partition_point(|place| *place < range.end)
}

impl<P> Cursor<P> {
    fn count(&mut self, table: &TableName, more: u64) {
        match self.beyond.iter_mut().find(|(other, _)| other == table) {
            Some((_, count)) => *count += more,
            None => self.beyond.extend((more > 0).then(|| (table.clone(), more))),
        }
    }
}

impl<D: Dialect> Follower<D> {
    /// Stops at the first end of a transaction at which it has all of `target`.
    pub(super) async fn advance_to(&mut self, target: &D::Position) -> Result<()> {
        let mut report_at = Instant::now() + super::POLL;
        while !self.cursor.position.covers(target) || !self.cursor.beyond.is_empty() {
            self.receive(true).await?;
            self.take(Some(target)).await?;
            if Instant::now() >= report_at {
                self.outlet.send(Event::Lag(self.cursor.position.lag_behind(target))).await;
                report_at = Instant::now() + super::POLL;
            }
        }
        Ok(())
    }

    /// Goes on until `deadline`, and then to the end of the transaction.
    pub(super) async fn follow_until(&mut self, deadline: Instant) -> Result<()> {
        while Instant::now() < deadline {
            let Ok(received) = timeout_at(deadline, self.receive(!self.cursor.beyond.is_empty())).await else { break };
            received?;
            self.take(None).await?;
        }
        self.advance_to(&self.cursor.position.clone()).await
    }

    /// Waits for something to take. It can be cancelled.
    async fn receive(&mut self, is_waiting: bool) -> Result<()> {
        let (own, cursor) = (&mut self.reception, &self.cursor);
        while own.unread.is_none() {
            let subscription = own.subscription.get_or_insert_with(|| {
                (own.is_joined, own.repeated) = (false, cursor.beyond.iter().cloned().collect());
                self.hub.subscribe(Arc::clone(&self.filter), cursor.position.clone(), std::mem::take(&mut own.insists))
            });
            let Some(delivery) = subscription.next(own.is_joined, is_waiting).await? else {
                own.subscription = None;
                continue;
            };
            if own.is_joined {
                own.unread = Some(Unread { delivery, cut: 0, place: 0 });
            } else if let Some(cut) = delivery.cuts.iter().position(|(_, cut)| cut.covers(&cursor.position)) {
                let (place, reached) = &delivery.cuts[cut];
                // After a failover, the same transactions can come in another order.
                own.is_joined = reached.is_linear() || cursor.position.covers(reached);
                match own.is_joined {
                    true => own.unread = Some(Unread { place: *place, cut, delivery }),
                    false => (own.subscription, own.insists) = (None, true),
                }
            }
        }
        Ok(())
    }

    /// Takes whole transactions of what has been received, up to `target`, or else the start of one.
    async fn take(&mut self, target: Option<&D::Position>) -> Result<()> {
        let Some(Unread { delivery, cut, place }) = self.reception.unread.take() else { return Ok(()) };
        let cuts = &delivery.cuts[cut..];
        let is_enough = |(_, position): &(u32, D::Position)| target.is_some_and(|target| position.covers(target));
        let last = cuts.iter().position(is_enough).or(cuts.len().checked_sub(1));
        let end = last.map_or(delivery.length, |last| cuts[last].0);
        self.take_parts(&delivery.parts, place..end).await?;
        let Some(last) = last else { return Ok(()) };
        if cuts[last].1.covers(&self.cursor.position) {
            self.cursor.position = cuts[last].1.clone();
        }
        self.reception.repeated.retain(|_, count| *count > 0);
        self.cursor.beyond = self.reception.repeated.iter().map(|(table, count)| (table.clone(), *count)).collect();
        self.send_position().await?;
        if last + 1 < cuts.len() || end < delivery.length {
            self.reception.unread = Some(Unread { cut: cut + last + 1, place: end, delivery });
        }
        Ok(())
    }

    async fn take_parts(&mut self, parts: &[Arc<Part<D>>], places: Range<u32>) -> Result<()> {
        let mut runs = Vec::new();
        for part in parts {
            let rows = rows_within(&part.places, &places);
            let mut start = rows.start;
            for row in rows.clone() {
                let is_interrupted = || parts.len() > 1 && part.places[row + 1] != part.places[row] + 1;
                let is_long = row + 1 - start >= 2 * CHUNK_RECORDS && !is_half_update(part, row);
                if row + 1 == rows.end || is_long || (self.needs_total_order && is_interrupted()) {
                    runs.push((part, std::mem::replace(&mut start, row + 1)..row + 1));
                }
            }
        }
        runs.sort_by_key(|(part, rows)| part.places[if self.needs_total_order { rows.start } else { 0 }]);
        for (part, rows) in runs {
            let names = match &part.subject {
                Subject::Table(name) => vec![name.clone()],
                subject => {
                    let known = self.tables.keys().chain(self.window.iter().flat_map(|window| window.tables()));
                    let names = known.filter(|name| subject.includes(name) && (self.filter)(name)).cloned();
                    names.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
                }
            };
            for name in names {
                let repeated = self.reception.repeated.get_mut(&name);
                let skipped = repeated.map_or(0, |left| {
                    let skipped = (*left).min(rows.len() as u64);
                    *left -= skipped;
                    skipped as usize
                });
                if skipped < rows.len() {
                    self.take_happening(&name, &part.happening, rows.start + skipped..rows.end).await?;
                }
            }
        }
        Ok(())
    }

    async fn take_happening(
        &mut self,
        name: &TableName,
        what: &Happening<D::Alteration>,
        rows: Range<usize>,
    ) -> Result<()> {
        if let Some(window) = &mut self.window {
            window.note(name, what, rows.clone());
        }
        if let Happening::Rows(all) = what {
            return self.take_rows(name, all, rows).await;
        }
        self.cursor.count(name, 1);
        let Some(table) = self.tables.get(name).cloned() else { return Ok(()) };
        match what {
            Happening::Dropped => self.note_drop(table).await,
            Happening::Replaced(how) => self.note_stale(table, how).await,
            _ if matches!(table.phase, Phase::Stale | Phase::Gone) => Ok(()),
            Happening::Truncated => self.put(table, vec![TableChange::Truncate]).await,
            Happening::Altered(alteration) => {
                let verdict = D::alter(&table.info, alteration);
                self.carry_out(table, verdict).await
            }
            Happening::Undecodable(error) => {
                let cure = error.cure().map(|cure| format!("{cure}; then ")).unwrap_or_default();
                let error = error.clone().context(format_args!("cannot follow `{name}`"));
                Err(error.hint(format!("{cure}{RESNAPSHOT}")).place(format!("after {}", self.cursor.position)))
            }
            Happening::Rows(_) => Ok(()),
        }
    }

    async fn take_rows(&mut self, name: &TableName, all: &Arc<Rows>, range: Range<usize>) -> Result<()> {
        let copied = |tables: &std::collections::BTreeMap<_, TableState<D::Info>>| {
            tables.get(name).filter(|table| matches!(table.phase, Phase::Followed | Phase::Copying(_))).cloned()
        };
        let is_new = self.layouts.get(name).is_none_or(|known| !Arc::ptr_eq(known, &all.layout));
        if let Some(table) = copied(&self.tables).filter(|_| is_new) {
            let verdict = self.server.dialect.compare(name, &table.info, Some(&all.layout)).await?;
            self.carry_out(table, verdict).await?;
            self.layouts.insert(name.clone(), Arc::clone(&all.layout));
        }
        let before = self.cursor.clone();
        self.cursor.count(name, range.len() as u64);
        let Some(table) = copied(&self.tables) else { return Ok(()) };
        // For each row that is sent, and for the end, how many of the log's come before it.
        let (mut chunk, counts) = match &table.phase {
            Phase::Copying(bound) => {
                let Some(taken) = self.copied_rows(&table, bound, all, range.clone()).await? else {
                    return self.note_stale(table, "has moved a large value while it was being copied").await;
                };
                let counts = taken.iter().map(|(row, _)| *row as usize - range.start).chain([range.len()]);
                let chunk = RowsChunk::new(name, table.info.key(), Arc::new(all.select(&taken)?), 0..taken.len());
                (chunk, Some(counts.collect::<Vec<_>>()))
            }
            _ => (RowsChunk::new(name, table.info.key(), Arc::clone(all), range), None),
        };
        let (splits, name) = (self.splits.clone(), name.clone());
        (chunk.is_inside_transaction, chunk.is_from_log) = (true, true);
        chunk.advancer = Box::new(move |taken| {
            let mut cursor = before.clone();
            cursor.count(&name, counts.as_ref().map_or(taken, |counts| counts[taken]) as u64);
            splits.of_cursor(&cursor)
        });
        self.send(chunk).await;
        Ok(())
    }

    /// The changes of the rows up to `bound`. An update that crosses it becomes an insert or a delete, and gives `None`
    /// if it lacks a value for that.
    async fn copied_rows(
        &self,
        table: &TableState<D::Info>,
        bound: &[String],
        all: &Rows,
        range: Range<usize>,
    ) -> Result<Option<Vec<(u32, ChangeKind)>>> {
        let keys = range.clone().map(|row| all.key_of(row, table.info.key())).collect::<Result<Vec<_>>>()?;
        let (is_copied, mut taken) = (self.are_within(&table.info, &keys, bound).await?, Vec::new());
        for (index, row) in range.enumerate().filter(|(index, _)| is_copied[*index]) {
            let kind = match all.kinds[row] {
                ChangeKind::UpdateBefore if !is_copied[index + 1] => ChangeKind::Delete,
                ChangeKind::UpdateAfter if !is_copied[index - 1] => ChangeKind::Insert,
                kind => kind,
            };
            if kind == ChangeKind::Insert && all.unchanged.iter().any(|(other, _)| *other as usize == row) {
                return Ok(None);
            }
            taken.push((row as u32, kind));
        }
        Ok(Some(taken))
    }

    /// For each key, whether it comes no later than `bound`. Only the server knows its collations.
    pub(super) async fn are_within(&self, info: &D::Info, keys: &[Vec<String>], bound: &[String]) -> Result<Vec<bool>> {
        let literals = |values: &[String]| {
            let literals = info.key().iter().zip(values).map(|(column, value)| info.literal(column, value));
            Ok::<_, freshet_api::Error>(literals.collect::<Result<Vec<_>>>()?.join(", "))
        };
        let (bound, mut answers) = (literals(bound)?, Vec::new());
        for some in keys.chunks(500) {
            let pairs = some.iter().map(|key| Ok([literals(key)?, bound.clone()])).collect::<Result<Vec<_>>>()?;
            answers.extend(self.server.dialect.are_in_order(&pairs).await?);
        }
        Ok(answers)
    }
}

fn is_half_update<D: Dialect>(part: &Part<D>, row: usize) -> bool {
    matches!(&part.happening, Happening::Rows(rows) if rows.kinds[row] == ChangeKind::UpdateBefore)
}
