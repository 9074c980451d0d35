//! Follows the binary log, transaction by transaction.

mod bytes;
mod json;
pub mod offline;
mod rows;
mod statements;
mod table_map;
mod xa;

use std::{collections::HashMap, ops::RangeInclusive, sync::Arc, time::Duration};

use async_trait::async_trait;
use freshet_api::{
    Error, Result,
    change::ChangeKind::{self, Delete, Insert, UpdateAfter, UpdateBefore},
    source::TableName,
};
use freshet_database::{Collector, Happening, Log, RESNAPSHOT, Subject};
use futures::{FutureExt, StreamExt};
use mysql_async::{
    BinlogStream, BinlogStreamRequest, Sid,
    binlog::events::{Event, GtidEvent},
    prelude::Queryable,
};

use self::{
    bytes::Bytes,
    statements::{Context, client_collation},
    table_map::{Collations, TableMap},
    xa::Held,
};
use crate::{
    MySql,
    charset::Charset,
    connection::{Server, explain},
    position::{Place, Position},
};

const HEARTBEAT: Duration = Duration::from_secs(10);
/// With neither an event nor a heartbeat for this long, the connection counts as lost.
const SILENCE: Duration = Duration::from_secs(60);

/// The types of events.
mod kind {
    pub const QUERY: u8 = 2;
    pub const ROTATE: u8 = 4;
    pub const FORMAT: u8 = 15;
    pub const XID: u8 = 16;
    pub const TABLE_MAP: u8 = 19;
    pub const INCIDENT: u8 = 26;
    pub const GTID: u8 = 33;
    pub const ANONYMOUS_GTID: u8 = 34;
    pub const XA_PREPARE: u8 = 38;
    pub const PARTIAL_UPDATE: u8 = 39;
    pub const PAYLOAD: u8 = 40;
    pub const TAGGED_GTID: u8 = 42;
    pub const MARIADB_GTID: u8 = 162;
    pub const COMPRESSED_QUERY: u8 = 165;
    pub const EXECUTE_LOAD: u8 = 18;
    pub const HEARTBEATS: [u8; 2] = [27, 41];
    /// These change no row: they describe the log, or the context of a statement.
    pub const HARMLESS: [u8; 17] = [3, 5, 9, 11, 13, 14, FORMAT, 17, 28, 29, 35, 36, 37, 160, 161, 163, 164];
}

/// Flags of an event's header.
const ARTIFICIAL: u16 = 0x20;
const IGNORABLE: u16 = 0x80;

/// A table map, with the bytes that it was read from.
struct Mapped {
    bytes: Vec<u8>,
    name: TableName,
    /// Read only once its rows are wanted.
    map: std::sync::OnceLock<Result<TableMap>>,
}

/// A rows event, from the number of its columns on.
struct RowsEvent<Data> {
    table: Arc<Mapped>,
    kinds: &'static [ChangeKind],
    is_compressed: bool,
    at_micros: i64,
    data: Data,
}

#[derive(Default)]
struct Transaction {
    /// Whether it goes on past its first statement.
    is_open: bool,
    /// An XA transaction's rows wait for its commit.
    held: Option<Held>,
    tables: Vec<Arc<Mapped>>,
    /// MariaDB can also log an `ALTER` when it starts, and when it has failed.
    is_void: bool,
}

pub struct Binlog {
    stream: BinlogStream,
    address: String,
    collations: Collations,
    folds_case: bool,
    silent_since: Option<tokio::time::Instant>,
    /// With the transaction that is being read.
    position: Position,
    maps: HashMap<u64, Arc<Mapped>>,
    transaction: Option<Transaction>,
    prepared: HashMap<String, Held>,
}

/// What a rows event's records consist of, whether it has a header of variable length, and whether it is compressed.
fn rows_kind(kind: u8) -> Option<(&'static [ChangeKind], bool, bool)> {
    let (first, is_extended, is_compressed) = match kind {
        23..=25 => (23, false, false),
        30..=32 => (30, true, false),
        166..=168 => (166, false, true),
        169..=171 => (169, true, true),
        _ => return None,
    };
    let kinds: [&[_]; 3] = [&[Insert], &[UpdateBefore, UpdateAfter], &[Delete]];
    Some((kinds[usize::from(kind - first)], is_extended, is_compressed))
}

async fn collations(server: &Server, is_mariadb: bool) -> Result<Collations> {
    let from =
        async |view: &str| server.ask(&format!("SELECT id, character_set_name FROM information_schema.{view}")).await;
    // MariaDB's newer collations have their ids only in a view that its older versions have without ids.
    let newer =
        if is_mariadb { from("collation_character_set_applicability").await.unwrap_or_default() } else { Vec::new() };
    let rows = from("collations").await?.into_iter().chain(newer);
    Ok(Collations {
        charsets: rows.filter_map(|row| Some((row[0].parse().ok()?, row[1].clone()))).collect(),
        is_mariadb,
    })
}

impl Binlog {
    pub async fn open(server: &Server, ids: RangeInclusive<u32>, from: &Position) -> Result<Self> {
        let variables = server.variables(&["lower_case_table_names"]).await?;
        let collations = collations(server, variables.is_mariadb()).await?;
        let id = ids.start() + (uuid::Uuid::new_v4().as_u128() as u32) % (ids.end() - ids.start() + 1);
        let mut setup =
            format!("SET @master_heartbeat_period = {0}, @source_heartbeat_period = {0}", HEARTBEAT.as_nanos());
        let request = match (&from.place, BinlogStreamRequest::new(id)) {
            (Place::Gtids(set), request) => {
                let sources = set.sources().map(|source| source.parse::<Sid>()).collect::<Result<Vec<_>, _>>();
                request.with_gtid().with_gtid_set(sources.map_err(Error::internal)?)
            }
            (Place::Domains(_), request) => {
                setup += &format!(", @mariadb_slave_capability = 4, @slave_connect_state = '{from}'");
                request
            }
            (Place::File { name, offset, .. }, request) => request.with_filename(name.as_bytes()).with_pos(*offset),
        };
        let mut connection = server.connect().await?;
        connection.query_drop(setup).await.map_err(|cause| server.explain(cause))?;
        Ok(Self {
            stream: connection.get_binlog_stream(request).await.map_err(|cause| server.explain(cause))?,
            address: server.settings.address(),
            collations,
            folds_case: variables.get("lower_case_table_names") == Some("1"),
            silent_since: None,
            position: from.clone(),
            maps: HashMap::new(),
            transaction: None,
            prepared: HashMap::new(),
        })
    }

    fn undecodable(&self, what: &str) -> Error {
        Error::new(format!("the log of MySQL at `{}` has {what}", self.address))
            .place(format!("at {}", self.position))
            .hint(RESNAPSHOT)
    }

    fn begin(&mut self, event: &Event, out: &mut Collector<MySql>) -> Result<()> {
        // The library gives no event, and no error, for a compressed transaction that it cannot unpack.
        if self.transaction.is_some() {
            return Err(self.undecodable("a transaction without an end"));
        }
        let (header, mut transaction) = (event.header(), Transaction::default());
        match (header.event_type_raw(), &mut self.position.place) {
            (kind::MARIADB_GTID, Place::Domains(domains)) => {
                let mut bytes = Bytes(event.data());
                let Some(((number, domain), flags)) = bytes.little(8).zip(bytes.little(4)).zip(bytes.little(1)) else {
                    return Err(self.undecodable("a damaged GTID"));
                };
                domains.insert(domain as u32, [header.server_id().into(), number]);
                // The flags of an XA transaction come later, and it alters nothing.
                bytes.take(if flags & 2 != 0 { 8 } else { 0 });
                transaction.is_void =
                    flags & (64 | 128) == 0 && bytes.little(1).is_some_and(|more| more & (2 | 8) != 0);
                let (is_standalone, is_prepared) = (flags & 1 != 0, flags & 64 != 0);
                (transaction.is_open, transaction.held) = (!is_standalone, is_prepared.then(Held::default));
            }
            (kind::GTID | kind::TAGGED_GTID, Place::Gtids(set)) => {
                let Ok(gtid) = event.read_event::<GtidEvent>() else { return Err(self.undecodable("a damaged GTID")) };
                let mut buffer = uuid::Uuid::encode_buffer();
                let server = uuid::Uuid::from_bytes(gtid.sid()).hyphenated().encode_lower(&mut buffer);
                match gtid.tag() {
                    Some(tag) => set.add(&format!("{server}:{}", tag.as_str()), [gtid.gno(); 2]),
                    None => set.add(server, [gtid.gno(); 2]),
                }
            }
            (_, Place::File { .. }) => {}
            _ => return Err(self.undecodable("a transaction without a GTID")),
        }
        self.transaction = Some(transaction);
        out.begin();
        Ok(())
    }

    fn map_table(&mut self, data: &[u8]) -> Option<()> {
        let (id, rest) = (Bytes(data).little(6)?, data.get(6..)?);
        if self.maps.get(&id).is_none_or(|known| known.bytes != rest) {
            let (name, _) = table_map::split(rest)?;
            // A table gets a new id whenever the server opens it anew.
            self.maps.retain(|_, known| known.name != name || known.bytes == rest);
            let twin = self.maps.values().find(|known| known.bytes == rest).cloned();
            self.maps.insert(
                id,
                twin.unwrap_or_else(|| Arc::new(Mapped { bytes: rest.into(), name, map: Default::default() })),
            );
        }
        Some(())
    }

    fn take_rows(&mut self, event: &Event, out: &mut Collector<MySql>) -> Result<()> {
        let (header, mut bytes) = (event.header(), Bytes(event.data()));
        let Some(table) = bytes.little(6).and_then(|id| self.maps.get(&id)).cloned() else {
            return Err(self.undecodable("rows of a table that it has not named"));
        };
        let Some((kinds, is_extended, is_compressed)) = rows_kind(header.event_type_raw()) else {
            let error = Error::new("the log has only parts of a JSON value")
                .hint("set binlog_row_value_options to '', in every session");
            return out.add(Subject::Table(table.name.clone()), Happening::Undecodable(error));
        };
        let extra = bytes.take(2).and_then(|_| if is_extended { bytes.little(2)?.checked_sub(2) } else { Some(0) });
        extra.and_then(|extra| bytes.take(extra as usize)).ok_or_else(|| self.undecodable("a damaged rows event"))?;
        let transaction = self.transaction.get_or_insert_default();
        if !transaction.tables.iter().any(|other| Arc::ptr_eq(other, &table)) {
            transaction.tables.push(Arc::clone(&table));
        }
        let rows = RowsEvent {
            table,
            kinds,
            is_compressed,
            at_micros: i64::from(header.timestamp()) * 1_000_000,
            data: bytes.0,
        };
        match &mut transaction.held {
            Some(held) => held.push(rows),
            None => rows.decode(&self.collations, out)?,
        }
        Ok(())
    }

    /// Returns whether it ends its transaction.
    fn take_statement(&mut self, event: &Event, out: &mut Collector<MySql>) -> Result<bool> {
        let read = || {
            let mut bytes = Bytes(event.data().get(8..)?);
            let (length, _) = (bytes.little(1)?, bytes.take(2)?);
            let settings = bytes.counted(2)?;
            let database = String::from_utf8_lossy(bytes.take(length as usize)?);
            bytes.take(1)?;
            let is_compressed = event.header().event_type_raw() == kind::COMPRESSED_QUERY;
            let charset = client_collation(settings).and_then(|id| Charset::named(self.collations.charsets.get(&id)?));
            let inflated = if is_compressed { Some(Bytes(bytes.0).inflated()?) } else { None };
            let text = inflated.as_deref().unwrap_or(bytes.0);
            let sql = charset.and_then(|charset| charset.decode(text)).unwrap_or_else(|| String::from_utf8_lossy(text));
            Some((Context::new(database.into(), settings, self.folds_case), sql.into_owned()))
        };
        let (context, sql) = read().ok_or_else(|| self.undecodable("a damaged statement"))?;
        let transaction = self.transaction.get_or_insert_default();
        match &*sql {
            _ if transaction.is_void => {}
            "BEGIN" => transaction.is_open = true,
            "COMMIT" => return Ok(true),
            _ if let Some(held) = transaction.held.as_mut().filter(|_| sql.starts_with("ROLLBACK TO")) => {
                held.give_up()
            }
            // The log has one only where some tables could not roll back, and does not say which.
            _ if sql.starts_with("ROLLBACK") => {
                for table in std::mem::take(&mut transaction.tables) {
                    out.add(
                        Subject::Table(table.name.clone()),
                        Happening::Replaced("has had changes rolled back".into()),
                    )?;
                }
                return Ok(sql == "ROLLBACK");
            }
            _ if let Some(step) = sql.strip_prefix("XA ") => return self.take_xa_step(step, out),
            _ => {
                transaction.is_open |= sql.starts_with("CREATE") && sql.ends_with("START TRANSACTION");
                for (subject, what) in context.effects(&sql) {
                    out.add(subject, what)?;
                }
            }
        }
        Ok(!transaction.is_open)
    }
}

impl<Data: AsRef<[u8]>> RowsEvent<Data> {
    fn decode(&self, server: &Collations, out: &mut Collector<MySql>) -> Result<()> {
        let Mapped { bytes, name, map } = &*self.table;
        if !out.wants(name) {
            return Ok(());
        }
        match map.get_or_init(|| TableMap::parse(table_map::split(bytes).map_or(&[], |(_, rest)| rest), server)) {
            Ok(map) => out.rows(name, &map.layout, |rows| {
                map.push_rows(self.data.as_ref(), self.kinds, self.is_compressed, self.at_micros, rows)
            }),
            Err(error) => out.add(Subject::Table(name.clone()), Happening::Undecodable(error.clone())),
        }
    }
}

#[async_trait]
impl Log<MySql> for Binlog {
    type Message = Event;

    async fn receive(&mut self) -> Result<Event> {
        let lost = |address: &str| Error::transient(format!("MySQL at `{address}` has stopped sending its log"));
        let next = match self.stream.next().now_or_never() {
            Some(next) => next,
            None => {
                let deadline = *self.silent_since.get_or_insert_with(tokio::time::Instant::now) + SILENCE;
                tokio::time::timeout_at(deadline, self.stream.next()).await.map_err(|_| lost(&self.address))?
            }
        };
        self.silent_since = None;
        next.ok_or_else(|| lost(&self.address))?.map_err(|cause| explain(&self.address, &cause))
    }

    async fn decode(&mut self, event: Event, out: &mut Collector<MySql>) -> Result<()> {
        let (header, mut ends) = (event.header(), false);
        match header.event_type_raw() {
            kind::GTID | kind::ANONYMOUS_GTID | kind::TAGGED_GTID | kind::MARIADB_GTID => self.begin(&event, out)?,
            kind::TABLE_MAP => self.map_table(event.data()).ok_or_else(|| self.undecodable("a damaged table map"))?,
            own if own == kind::PARTIAL_UPDATE || rows_kind(own).is_some() => self.take_rows(&event, out)?,
            kind::QUERY | kind::COMPRESSED_QUERY => ends = self.take_statement(&event, out)?,
            kind::XID => ends = true,
            kind::XA_PREPARE => ends = self.take_prepare(event.data(), out).map(|()| true)?,
            kind::INCIDENT => return Err(self.undecodable("an incident, which means that changes are missing from it")),
            kind::EXECUTE_LOAD => return Err(self.undecodable("LOAD DATA in place of its rows")),
            kind::ROTATE | kind::PAYLOAD => {}
            own if kind::HARMLESS.contains(&own)
                || kind::HEARTBEATS.contains(&own)
                || header.flags_raw() & IGNORABLE != 0 => {}
            own => return Err(self.undecodable(&format!("an event of the unknown type {own}"))),
        }
        let mut has_moved = ends;
        if let Place::File { name, offset, .. } = &mut self.position.place {
            let is_real = header.flags_raw() & ARTIFICIAL == 0 && !kind::HEARTBEATS.contains(&header.event_type_raw());
            if is_real && header.event_type_raw() == kind::ROTATE {
                let mut bytes = Bytes(event.data());
                (*offset, *name, has_moved) =
                    (bytes.little(8).unwrap_or(4), String::from_utf8_lossy(bytes.0).into(), true);
            } else if header.event_type_raw() == kind::ROTATE {
                // After a restart, only this says that the next file has begun. A checksum may follow its name.
                let next = event.data().get(8..).unwrap_or_default();
                let next = String::from_utf8_lossy(&next[..next.len().min(name.len())]);
                if *next != **name {
                    (*offset, *name) = (4, next.into());
                }
            } else if is_real && header.log_pos() > 0 && header.event_type_raw() != kind::FORMAT {
                // An event has only the low 32 bits of its end.
                let end = *offset >> 32 << 32 | u64::from(header.log_pos());
                (*offset, has_moved) = (if end < *offset { end + (1 << 32) } else { end }, true);
            }
        }
        self.transaction.take_if(|_| ends);
        if has_moved && self.transaction.is_none() {
            out.reach(self.position.clone());
        }
        Ok(())
    }
}
