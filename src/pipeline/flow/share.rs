//! Commits the rows of one member of a group, on top of whatever the other members have committed.
//!
//! The commit goes through only if each of the member's splits is where the member took it up. That alone makes it
//! exactly once, whatever the group believes.

use std::{
    ops::RangeInclusive,
    sync::atomic::Ordering,
    time::{Duration, Instant},
};

use arrow::datatypes::{DataType, Fields};
use freshet_api::{
    Result,
    group::Share,
    progress::{self, Advance, Progress},
    sink::{Checkpoint, ColumnEdits, Offer},
    source::Lag,
    types::widen,
};

use super::{Flow, checkpoint::Parcel, total_lag};
use crate::{
    catalog::history::SchemaChange,
    dynamic::now_micros,
    pipeline::note::{Hold, Note, ShareNote},
};

/// After a conflict, a member waits for up to this many times as long as its try took.
const LONGEST_BACKOFF: u32 = 4;
/// After this many, a member that rewrites the table asks the others to wait, and one that is to stop gives up.
const PATIENT_TRIES: u32 = 2;
const LAST_TRIES: u32 = 20;
const HOLD: RangeInclusive<Duration> = Duration::from_secs(5)..=Duration::from_secs(120);
/// A member that has not committed for this many checkpoint intervals, or seconds, leaves the upkeep to another.
const UPKEEP_LAPSE: u32 = 5;
/// By then a share has either nothing to read, or no longer exists.
const SHARES_KEPT: Duration = Duration::from_secs(3600);

/// A member's share, and the table as far as the member has taken it in.
pub(super) struct Sharing {
    pub share: Share,
    pub progress: Progress,
    pub columns: Fields,
    pub note: Note,
}

impl Sharing {
    fn continues(&self, advance: &Advance, stored: &Progress, note: &Note) -> bool {
        let mut splits = self.share.splits.iter().chain(advance.keys());
        splits.all(|split| stored.get(split) == self.progress.get(split))
            && note.halts == self.note.halts
            && note.resnapshot.is_none()
            && !self.share.is_lost()
    }

    /// What the table says of this share's lag.
    pub fn stored_lag(&self) -> Option<Lag> {
        let own = self.note.shares.iter().filter(|(first, _)| self.share.splits.contains(*first));
        match self.note.shares.is_empty() && !self.share.splits.is_empty() {
            true => self.note.lag,
            false => total_lag(own.map(|(_, share)| share.lag)).or(Some(Lag::Records(0))),
        }
    }

    /// Enters this share in `note`. Returns whether it is the first of those that are being written, whose member
    /// looks after the table for all.
    fn sign(&self, note: &mut Note, lag: Option<Lag>, interval: Duration) -> bool {
        let (splits, now) = (&self.share.splits, now_micros());
        let is_within = |share: &ShareNote, age: Duration| now - share.committed_at_micros < age.as_micros() as i64;
        note.shares.retain(|first, share| !splits.contains(first) && is_within(share, SHARES_KEPT));
        note.shares.extend(splits.first().map(|first| (first.clone(), ShareNote { lag, committed_at_micros: now })));
        note.lag = total_lag(note.shares.values().map(|share| share.lag));
        let lapse = interval.clamp(Duration::from_secs(1), SHARES_KEPT) * UPKEEP_LAPSE;
        note.shares.iter().find(|(_, share)| is_within(share, lapse)).is_some_and(|(first, _)| splits.contains(first))
    }
}

/// One commit's part in the requests to wait. No two clocks are compared.
#[derive(Default)]
struct Holds {
    own: Option<Hold>,
    /// Another member's, and when it was first seen.
    seen: Option<(Hold, Instant)>,
}

impl Holds {
    fn must_wait_for(&mut self, hold: &Hold) -> bool {
        self.seen.take_if(|(seen, _)| seen != hold);
        let (_, since) = self.seen.get_or_insert_with(|| (hold.clone(), Instant::now()));
        self.own.as_ref() != Some(hold) && since.elapsed() < Duration::from_millis(hold.millis).min(*HOLD.end())
    }

    /// The next try has only those files left to rewrite that came during the last, which `took` so long.
    fn ask(&mut self, took: Duration) {
        let millis = (took * 2).clamp(*HOLD.start(), *HOLD.end()).as_millis() as u64;
        self.own = Some(Hold { id: uuid::Uuid::new_v4().to_string(), millis });
    }
}

impl Flow<'_> {
    /// Returns the table's columns after the commit, or `None` if it is refused.
    pub(super) async fn commit_share(&mut self, parcel: &Parcel) -> Result<Option<Fields>> {
        let lag = self.lag();
        let (Some(sharing), Some(outbox)) = (&mut self.sharing, &mut self.outbox) else { return Ok(None) };
        let (pipeline, own) = (&mut self.run.pipeline, &self.stage.columns);
        let (mut tries, mut holds) = (0, Holds::default());
        while tries < LAST_TRIES || !self.run.stop.is_cancelled() {
            let began = Instant::now();
            let stored = pipeline.sink.restore().await?;
            let mut note = Note::read(stored.note)?.unwrap_or_default();
            let columns = merged(&sharing.columns, own, &stored.columns);
            let Some(columns) = columns.filter(|_| sharing.continues(&parcel.advance, &stored.progress, &note)) else {
                break;
            };
            let hold = note.hold.take();
            if hold.as_ref().is_some_and(|hold| holds.must_wait_for(hold)) {
                match self.run.stop.run_until_cancelled(tokio::time::sleep(Duration::from_millis(200))).await {
                    Some(()) => continue,
                    None => break,
                }
            }
            let rewrites = !freshet_table::only_adds(&stored.columns, &columns);
            if rewrites && holds.own.is_some() && holds.own != hold {
                note.hold.clone_from(&holds.own);
                let request = Checkpoint {
                    columns: stored.columns,
                    edits: ColumnEdits::default(),
                    files: Vec::new(),
                    advance: Advance::new(),
                    note: note.stamped()?,
                };
                tries += 1;
                match pipeline.sink.offer(request, false).await? {
                    Offer::Refused => break,
                    Offer::Committed | Offer::Overtaken => continue,
                }
            }
            let mut letters = parcel.letters.clone();
            if stored.columns != sharing.columns {
                letters.changes = remaining(&letters.changes, &stored.columns, &columns);
            }
            outbox.deliver(&note.outbox).await?;
            note.outbox = outbox.seal(letters, &note.outbox, true);
            note.rows_in += parcel.rows_in;
            note.rows_rejected += parcel.rejected;
            note.halts.clone_from(&self.note.halts);
            if self.note.definition != sharing.note.definition {
                note.definition = self.note.definition.clone();
            }
            let does_upkeep = sharing.sign(&mut note, lag, pipeline.checkpoint_interval);
            let checkpoint = Checkpoint {
                columns: columns.clone(),
                edits: ColumnEdits::default(),
                files: parcel.files.clone(),
                advance: parcel.advance.clone(),
                note: note.stamped()?,
            };
            match pipeline.sink.offer(checkpoint, does_upkeep).await? {
                Offer::Committed => {
                    progress::apply(&mut sharing.progress, &parcel.advance);
                    (sharing.columns, sharing.note, self.note) = (columns.clone(), note.clone(), note);
                    return Ok(Some(columns));
                }
                Offer::Refused => break,
                Offer::Overtaken => {
                    self.run.activity.conflicts.fetch_add(1, Ordering::Relaxed);
                    tries += 1;
                    if rewrites && tries >= PATIENT_TRIES {
                        holds.ask(began.elapsed());
                    }
                    let chance = f64::from(uuid::Uuid::new_v4().as_bytes()[0]) / 256.0;
                    let pause = (began.elapsed() * LONGEST_BACKOFF.min(tries)).min(Duration::from_secs(1));
                    tokio::time::sleep(pause.mul_f64(chance)).await;
                }
            }
        }
        pipeline.sink.withdraw(&parcel.files).await;
        Ok(None)
    }
}

/// The columns for a table that went from `base` to `stored` while files were written for `own`. `None` if those files
/// would not be sound under them.
fn merged(base: &Fields, own: &Fields, stored: &Fields) -> Option<Fields> {
    if stored == base {
        return Some(own.clone());
    }
    let widenings = widen::changes(base, own);
    let meet = |path: &[String], _: &DataType, own: &DataType| {
        let is_widened = widenings.iter().any(|change| change.from.is_some() && change.path == path);
        is_widened.then(|| own.clone()).ok_or_else(String::new)
    };
    let columns = widen::fields(stored, own, &mut Vec::new(), &meet).ok()?;
    let is_spelled_alike = has_names(&DataType::Struct(columns.clone()), &DataType::Struct(own.clone()));
    (freshet_table::only_adds(base, stored) && is_spelled_alike).then_some(columns)
}

/// Other engines find a file's fields by their exact names.
fn has_names(whole: &DataType, part: &DataType) -> bool {
    match (whole, part) {
        (DataType::Struct(whole), DataType::Struct(part)) => part.iter().all(|field| {
            whole.find(field.name()).is_some_and(|(_, found)| has_names(found.data_type(), field.data_type()))
        }),
        (DataType::List(whole), DataType::List(part)) | (DataType::Map(whole, _), DataType::Map(part, _)) => {
            has_names(whole.data_type(), part.data_type())
        }
        _ => true,
    }
}

/// The history of going from `stored` to `columns`, where others have made some of the `noted` changes already.
fn remaining(noted: &[SchemaChange], stored: &Fields, columns: &Fields) -> Vec<SchemaChange> {
    let entry = |change: &widen::Change| {
        let is_cause =
            |own: &&SchemaChange| (1..=change.path.len()).any(|end| change.path[..end].join(".") == own.column);
        SchemaChange::new(change, noted.iter().find(is_cause).or(noted.first()).and_then(|own| own.source.clone()))
    };
    widen::changes(stored, columns).iter().map(entry).collect()
}

#[cfg(test)]
mod tests {
    use DataType::{Float64, Int64, Struct, Utf8};
    use freshet_api::types;

    use super::*;

    fn columns(all: &[(&str, DataType)]) -> Fields {
        all.iter().map(|(name, data_type)| types::nullable(*name, data_type.clone())).collect()
    }

    #[test]
    fn columns_that_members_add_at_once_are_all_kept_and_each_is_noted_once() {
        let geo = |names: &[&str]| ("geo", Struct(names.iter().map(|name| types::nullable(*name, Int64)).collect()));
        let base = columns(&[("id", Int64)]);
        let own = columns(&[("id", Float64), ("both", Utf8), geo(&["x"]), ("mine", Utf8)]);
        let stored = columns(&[("id", Int64), ("theirs", Utf8), geo(&["y"]), ("both", Utf8)]);
        let all = merged(&base, &own, &stored).unwrap();
        assert_eq!(
            all,
            columns(&[("id", Float64), ("theirs", Utf8), geo(&["y", "x"]), ("both", Utf8), ("mine", Utf8)])
        );
        let history: Vec<_> = remaining(&[], &stored, &all).into_iter().map(|change| change.column).collect();
        assert_eq!(history, ["id", "geo.x", "mine"]);
    }

    #[test]
    fn files_of_other_types_or_names_than_the_table_has_come_to_are_refused() {
        let (base, own) = (columns(&[("id", Int64)]), columns(&[("id", Int64), ("new", Int64)]));
        for stored in [
            columns(&[("id", Utf8)]),
            columns(&[("id", Int64), ("new", Utf8)]),
            columns(&[("id", Int64), ("NEW", Int64)]),
            columns(&[("renamed", Int64)]),
        ] {
            assert_eq!(merged(&base, &own, &stored), None, "{stored:?}");
        }
    }
}
