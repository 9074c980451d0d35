//! Follows a slot through `pgoutput`, which sends each transaction whole once it has committed.

pub mod offline;

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock},
    time::Duration,
};

use async_trait::async_trait;
use freshet_api::{Error, Result, change::ChangeKind, source::TableName, types};
use freshet_database::{Cell, Collector, Happening, Layout, Log, RESNAPSHOT, RowsBuilder, Subject};
use pgwire_replication::{Lsn, ReplicationClient, ReplicationEvent};
use tokio::{
    runtime::{self, Runtime},
    time::Instant,
};

use crate::{
    Postgres,
    slot::{self, HANDOVER, Position},
    table::{self, spelling},
    types::Kind,
};

/// From 1970 to 2000, from which the server counts.
const EPOCH_MICROS: i64 = 946_684_800_000_000;
/// How many messages the connection reads ahead.
const MESSAGES_AHEAD: usize = 1024;

/// Runs the connections. The server sends each row in a packet of its own, and waking for each costs more than
/// decoding it, so this thread lets them gather before it waits.
static CONNECTIONS: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
    let gather = || std::thread::sleep(Duration::from_millis(1));
    runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .thread_name("pgoutput")
        .on_thread_park(gather)
        .enable_all()
        .build()
});

/// A relation as its message has it.
struct Description {
    id: u32,
    name: TableName,
    identity: u8,
    /// Each with its type's id and modifier.
    columns: Vec<(String, u32, i32)>,
}

struct Relation {
    name: TableName,
    layout: Arc<Layout>,
    kinds: Vec<Kind>,
    /// The message that it was read from.
    message: bytes::Bytes,
}

pub struct Stream {
    source: Arc<Postgres>,
    client: ReplicationClient,
    relations: HashMap<u32, Relation>,
    position: Position,
    /// That of the transaction that is being read.
    committed_at_micros: Option<i64>,
}

/// Each field gives `None` where the message ends too soon.
struct Fields<'a>(&'a [u8]);

#[derive(Clone, Copy)]
enum Value<'a> {
    Null,
    /// A large value that an update has not touched.
    Unchanged,
    Text(&'a [u8]),
}

impl<'a> Fields<'a> {
    fn number(&mut self, size: usize) -> Option<u32> {
        Some(self.0.split_off(..size)?.iter().fold(0, |value, byte| value << 8 | u32::from(*byte)))
    }

    fn letter(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    fn string(&mut self) -> Option<String> {
        let text = self.0.split_off(..=memchr::memchr(0, self.0)?)?;
        Some(String::from_utf8_lossy(&text[..text.len() - 1]).into())
    }

    fn description(&mut self) -> Option<Description> {
        let (id, name) = (self.number(4)?, TableName { database: self.string()?, table: self.string()? });
        let (identity, count) = (self.letter()?, self.number(2)?);
        let column = |_| self.letter().and_then(|_| Some((self.string()?, self.number(4)?, self.number(4)? as i32)));
        Some(Description { id, name, identity, columns: (0..count).map(column).collect::<Option<_>>()? })
    }

    fn tuple(&mut self, width: usize) -> Option<Vec<Value<'a>>> {
        self.number(2).filter(|count| *count as usize == width)?;
        let mut values = Vec::with_capacity(width);
        for _ in 0..width {
            values.push(match self.letter()? {
                b'n' => Value::Null,
                b'u' => Value::Unchanged,
                b't' => Value::Text(self.number(4).and_then(|length| self.0.split_off(..length as usize))?),
                _ => return None,
            });
        }
        Some(values)
    }
}

impl Relation {
    fn push(&self, values: &[Value], kind: ChangeKind, at_micros: i64, out: &mut RowsBuilder) {
        for (column, (value, own)) in values.iter().zip(&self.kinds).enumerate() {
            match value {
                Value::Null => out.push(column, &Cell::Null),
                Value::Unchanged => out.push_unchanged(column),
                Value::Text(bytes) => match std::str::from_utf8(bytes) {
                    Ok(text) => own.push(text, out, column),
                    Err(_) => out.push_fault(column, "the text is not valid UTF-8"),
                },
            }
        }
        out.end_row(kind, at_micros);
    }

    /// `fields` start after the relation's id.
    fn push_change(&self, action: u8, mut fields: Fields, at_micros: i64, out: &mut RowsBuilder) -> Option<()> {
        let (role, mut first) = (fields.letter()?, fields.tuple(self.kinds.len())?);
        let kind = match (action, role) {
            (b'I', b'N') => ChangeKind::Insert,
            (b'D', b'K' | b'O') => ChangeKind::Delete,
            (b'U', b'N') => ChangeKind::Upsert,
            (b'U', b'K' | b'O') => {
                let mut new =
                    fields.letter().filter(|role| *role == b'N').and_then(|_| fields.tuple(self.kinds.len()))?;
                for (new, old) in new.iter_mut().zip(&first) {
                    if let (Value::Unchanged, Value::Text(_)) = (*new, old) {
                        *new = *old;
                    }
                }
                self.push(&std::mem::replace(&mut first, new), ChangeKind::UpdateBefore, at_micros, out);
                ChangeKind::UpdateAfter
            }
            _ => return None,
        };
        self.push(&first, kind, at_micros, out);
        Some(())
    }
}

impl Stream {
    pub async fn open(source: Arc<Postgres>, slot: &str, from: &Position) -> Result<Self> {
        let (server, began) = (&source.server, Instant::now());
        let unstarted = |cause: &dyn std::fmt::Display| {
            Error::transient(format!("cannot start the thread that reads the log: {cause}"))
        };
        let connections = CONNECTIONS.as_ref().map_err(|cause| unstarted(cause))?;
        let client = loop {
            let config =
                server.replication(slot, source.publication(slot)).with_start_lsn(Lsn(from.0)).with_ack_lsn(Lsn(0));
            let config = config.with_status_interval(Duration::from_secs(1)).with_buffer_size(MESSAGES_AHEAD);
            let connected =
                connections.spawn(ReplicationClient::connect(config)).await.map_err(|cause| unstarted(&cause))?;
            let starting = async {
                let mut client = connected?;
                client.wait_started().await.map(|()| client)
            };
            match server.settings.in_time(async { Ok(starting.await) }).await? {
                Err(cause) if cause.to_string().contains("55006") && began.elapsed() < HANDOVER => {
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
                started => break started.map_err(|cause| server.explain_replication(cause))?,
            }
        };
        // The server would start further on without a word, if the slot has moved past the position.
        slot::check(server, slot, from).await?;
        Ok(Self { source, client, relations: HashMap::new(), position: *from, committed_at_micros: None })
    }

    fn undecodable(&self) -> Error {
        let address = self.source.server.settings.address();
        Error::new(format!("the log of Postgres at `{address}` has a message that cannot be decoded"))
            .place(format!("after {}", self.position))
            .hint(RESNAPSHOT)
    }

    fn reach(&mut self, lsn: Lsn, out: &mut Collector<Postgres>) {
        self.position = Position(self.position.0.max(lsn.as_u64()));
        out.reach(self.position);
    }

    async fn take_relation(&mut self, message: bytes::Bytes) -> Result<()> {
        let Description { id, name, identity, columns } =
            Fields(&message[1..]).description().ok_or_else(|| self.undecodable())?;
        if self.relations.get(&id).is_some_and(|known| known.message == message) {
            return Ok(());
        }
        let (mut fields, mut kinds, mut marks) = (Vec::new(), Vec::new(), Vec::new());
        for (name, oid, modifier) in columns {
            let kind = Kind::of(&self.source.server, oid, modifier).await?;
            fields.push(types::nullable(name, kind.data_type()));
            marks.push(spelling((oid, modifier)));
            kinds.push(kind);
        }
        let has_sparse_images = identity != b'f' || table::has_sparse_partition(&self.source.server, id).await?;
        let layout = Arc::new(Layout { columns: fields.into(), marks, has_sparse_images });
        self.relations.insert(id, Relation { name, layout, kinds, message: message.to_vec().into() });
        Ok(())
    }

    fn take_change(&self, message: &[u8], out: &mut Collector<Postgres>) -> Option<Result<()>> {
        let mut fields = Fields(message);
        match fields.letter()? {
            action @ (b'I' | b'U' | b'D') => {
                let (own, at_micros) = (self.relations.get(&fields.number(4)?)?, self.committed_at_micros?);
                let damaged = || Error::new("its rows in the log cannot be decoded");
                let push =
                    |rows: &mut RowsBuilder| own.push_change(action, fields, at_micros, rows).ok_or_else(damaged);
                Some(if out.wants(&own.name) { out.rows(&own.name, &own.layout, push) } else { Ok(()) })
            }
            b'T' => {
                let (count, _) = (fields.number(4)?, fields.letter()?);
                let tables = (0..count).map(|_| self.relations.get(&fields.number(4)?)).collect::<Option<Vec<_>>>()?;
                Some(
                    tables
                        .into_iter()
                        .try_for_each(|own| out.add(Subject::Table(own.name.clone()), Happening::Truncated)),
                )
            }
            // The name of a type, and where a replicated transaction came from.
            b'Y' | b'O' => Some(Ok(())),
            _ => None,
        }
    }
}

#[async_trait]
impl Log<Postgres> for Stream {
    type Message = ReplicationEvent;

    async fn receive(&mut self) -> Result<ReplicationEvent> {
        let server = &self.source.server;
        let ended =
            || Error::transient(format!("Postgres at `{}` has stopped sending its log", server.settings.address()));
        self.client.recv().await.map_err(|cause| server.explain_replication(cause))?.ok_or_else(ended)
    }

    async fn decode(&mut self, message: ReplicationEvent, out: &mut Collector<Postgres>) -> Result<()> {
        match message {
            ReplicationEvent::Begin { final_lsn, commit_time_micros, .. } => {
                self.reach(final_lsn, out);
                self.committed_at_micros = Some(commit_time_micros + EPOCH_MICROS);
                out.begin();
            }
            ReplicationEvent::Commit { end_lsn, .. } => {
                self.committed_at_micros = None;
                self.reach(end_lsn, out);
            }
            ReplicationEvent::KeepAlive { wal_end, .. } if self.committed_at_micros.is_none() => {
                self.reach(wal_end, out)
            }
            ReplicationEvent::XLogData { data, .. } if data.first() == Some(&b'R') => self.take_relation(data).await?,
            ReplicationEvent::XLogData { data, .. } => {
                self.take_change(&data, out).ok_or_else(|| self.undecodable())??
            }
            _ => {}
        }
        Ok(())
    }

    fn acknowledge(&mut self, position: &Position) {
        self.client.update_applied_lsn(Lsn(position.0.min(self.position.0)));
    }
}
