//! XA transactions, whose rows are in the log when they are prepared, and count only once they commit.

use freshet_api::Result;
use freshet_database::{Collector, Happening, Subject, hex};

use super::{Binlog, RowsEvent, bytes::Bytes};
use crate::MySql;

/// The rows of a larger one are not kept, and its tables are copied again if it commits.
const MOST_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct Held {
    events: Vec<RowsEvent<Vec<u8>>>,
    size: usize,
}

impl Held {
    pub(super) fn push(&mut self, event: RowsEvent<&[u8]>) {
        let RowsEvent { table, kinds, is_compressed, at_micros, data } = event;
        self.size += data.len();
        self.events.push(RowsEvent { table, kinds, is_compressed, at_micros, data: data.into() });
        if self.size > MOST_BYTES {
            self.events.clear();
        }
    }

    /// Has its tables copied again if it commits.
    pub(super) fn give_up(&mut self) {
        *self = Self { events: Vec::new(), size: MOST_BYTES + 1 };
    }
}

impl Binlog {
    /// `step` follows `XA`. Returns whether it ends its transaction.
    pub(super) fn take_xa_step(&mut self, step: &str, out: &mut Collector<MySql>) -> Result<bool> {
        let (verb, id) = step.split_once(' ').unwrap_or_default();
        let transaction = self.transaction.get_or_insert_default();
        match verb {
            "START" => (transaction.is_open, transaction.held) = (true, Some(Held::default())),
            "COMMIT" => self.commit_prepared(&id.to_lowercase(), out)?,
            "ROLLBACK" => {
                self.prepared.remove(&id.to_lowercase());
                self.position.prepared.remove(&id.to_lowercase());
            }
            _ => {}
        }
        Ok(matches!(verb, "COMMIT" | "ROLLBACK"))
    }

    pub(super) fn take_prepare(&mut self, event: &[u8], out: &mut Collector<MySql>) -> Result<()> {
        let read = || {
            let mut bytes = Bytes(event);
            let (is_one_phase, format, first, second) =
                (bytes.little(1)? != 0, bytes.little(4)?, bytes.little(4)?, bytes.little(4)?);
            Some((
                is_one_phase,
                format!("x'{}',x'{}',{format}", hex(bytes.take(first as usize)?), hex(bytes.take(second as usize)?)),
            ))
        };
        let (is_one_phase, id) = read().ok_or_else(|| self.undecodable("a damaged XA transaction"))?;
        let transaction = self.transaction.take().unwrap_or_default();
        self.position.prepared.insert(id.clone(), transaction.tables.iter().map(|table| table.name.clone()).collect());
        self.prepared.extend(transaction.held.filter(|held| held.size <= MOST_BYTES).map(|held| (id.clone(), held)));
        if is_one_phase { self.commit_prepared(&id, out) } else { Ok(()) }
    }

    fn commit_prepared(&mut self, id: &str, out: &mut Collector<MySql>) -> Result<()> {
        let subjects = match (self.prepared.remove(id), self.position.prepared.remove(id)) {
            (Some(held), _) => return held.events.iter().try_for_each(|rows| rows.decode(&self.collations, out)),
            (None, Some(tables)) => tables.into_iter().map(Subject::Table).collect(),
            (None, None) => vec![Subject::All],
        };
        let what = || Happening::Replaced("may have been changed by an XA transaction whose rows were not kept".into());
        subjects.into_iter().try_for_each(|subject| out.add(subject, what()))
    }
}
