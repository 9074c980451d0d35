//! Reads tables in transactions that share one snapshot.

use async_trait::async_trait;
use freshet_api::{Error, Result, change::ChangeKind, source::TableName};
use freshet_database::{Cell, Rows, RowsBuilder, Selection, Snapshot, TableInfo};
use futures::TryStreamExt;
use pgwire_replication::ReplicationClient;
use tokio::sync::mpsc;
use tokio_postgres::{Client, error::SqlState};
use wide::u8x16;

use crate::{
    Postgres,
    connection::{Server, explain, quote, text_literal},
    slot::Position,
    table::{self, Column, Table, layout_of, sql_name},
};

/// A reader that waits for DDL which waits for another reader is in a deadlock that the server cannot see.
const BEGIN: &str = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL lock_timeout = '900ms'";

pub struct Reader {
    client: Client,
    address: String,
    /// The table that it has last made sure of.
    checked: Option<TableName>,
}

/// Only a new slot gives a snapshot at a known position. It is temporary, and goes with its connection.
async fn export(server: &Server) -> Result<(ReplicationClient, Position, String)> {
    let failed = |cause| server.explain_replication(cause);
    let slot = format!("freshet_snapshot_{}", uuid::Uuid::new_v4().simple());
    let mut client = ReplicationClient::connect_gated(server.replication(&slot, "")).await.map_err(failed)?;
    let sql = format!("CREATE_REPLICATION_SLOT {slot} TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT");
    let row = server.after_transactions(client.simple_query(&sql)).await.map_err(failed)?.concat();
    let text = |index: usize| {
        String::from_utf8_lossy(row.get(index).and_then(Option::as_deref).unwrap_or_default()).into_owned()
    };
    Ok((client, Position::parse(&text(1))?, text(2)))
}

pub async fn open(
    server: &Server,
    names: &[TableName],
    readers: usize,
    is_followed: bool,
) -> Result<Snapshot<Postgres>> {
    let clients = futures::future::try_join_all((0..readers).map(|_| server.connect())).await?;
    let turn = if is_followed { Some(server.exporting.lock().await) } else { None };
    let (exporter, window, name) = match is_followed {
        true => export(server).await.map(|(client, position, name)| (Some(client), Some([position; 2]), name))?,
        false => (
            None,
            None,
            server.ask_on(&clients[0], &format!("{BEGIN}; SELECT pg_export_snapshot()")).await?.concat().concat(),
        ),
    };
    for client in clients.iter().skip(usize::from(!is_followed)) {
        server.ask_on(client, &format!("{BEGIN}; SET TRANSACTION SNAPSHOT {}", text_literal(&name))).await?;
    }
    drop((exporter, turn));
    let tables = table::describe(server, &clients[0], names).await?;
    let readers =
        clients.into_iter().map(|client| Reader { client, address: server.settings.address(), checked: None });
    Ok(Snapshot { readers: readers.collect(), window, tables })
}

fn query(name: &TableName, table: &Table, columns: &[&Column], rows: &Selection) -> Result<String> {
    let list = |names: &mut dyn Iterator<Item = &String>| names.map(|name| quote(name)).collect::<Vec<_>>().join(", ");
    let (key, only) = (list(&mut table.key.iter()), if table.is_partitioned { "" } else { "ONLY " });
    let mut sql = format!(
        "SELECT {} FROM {only}{} WHERE true",
        list(&mut columns.iter().map(|column| &column.name)),
        sql_name(name)
    );
    for (values, operator) in [(&rows.after, ">"), (&rows.through, "<=")] {
        if let Some(values) = values {
            let literals = table.key.iter().zip(values).map(|(column, value)| table.literal(column, value));
            sql += &format!(" AND ({key}) {operator} ({})", literals.collect::<Result<Vec<_>>>()?.join(", "));
        }
    }
    if table.is_ordered() {
        sql += &format!(" ORDER BY {key}");
    }
    Ok(format!(
        "COPY ({sql}{}) TO STDOUT",
        rows.key_at.map(|offset| format!(" OFFSET {offset} LIMIT 1")).unwrap_or_default()
    ))
}

fn unescaped(field: &str, plain: &mut String) {
    let mut letters = field.chars();
    plain.clear();
    while let Some(letter) = letters.next() {
        plain.push(match if letter == '\\' { letters.next() } else { None } {
            Some(code) => "bfnrtv".find(code).map_or(code, |index| ['\x08', '\x0c', '\n', '\r', '\t', '\x0b'][index]),
            None => letter,
        });
    }
}

/// Finds where each field ends, and returns whether any has an escape. Fields are too short for a search of their own.
fn split(line: &[u8], ends: &mut Vec<usize>) -> bool {
    let ((blocks, rest), mut last, mut has_escapes) = (line.as_chunks::<16>(), [0; 16], false);
    last[..rest.len()].copy_from_slice(rest);
    ends.clear();
    for (number, block) in blocks.iter().chain([&last]).enumerate() {
        let places_of = |byte| u8x16::from(*block).cmp_eq(u8x16::splat(byte)).move_mask();
        let mut tabs = places_of(b'\t');
        while tabs != 0 {
            ends.push(16 * number + tabs.trailing_zeros() as usize);
            tabs &= tabs - 1;
        }
        has_escapes |= places_of(b'\\') != 0;
    }
    ends.push(line.len());
    has_escapes
}

/// What one line leaves for the next to fill again.
#[derive(Default)]
struct Scratch {
    ends: Vec<usize>,
    plain: String,
}

/// One line of `COPY`.
fn push_row(
    line: &[u8],
    columns: &[&Column],
    Scratch { ends, plain }: &mut Scratch,
    out: &mut RowsBuilder,
) -> Option<()> {
    let line = simdutf8::basic::from_utf8(line.strip_suffix(b"\n")?).ok()?;
    let has_escapes = split(line.as_bytes(), ends);
    let (mut ends, mut start) = (ends.iter().copied(), 0);
    for (index, column) in columns.iter().enumerate() {
        let end = ends.next()?;
        match &line[std::mem::replace(&mut start, end + 1)..end] {
            "\\N" => out.push(index, &Cell::Null),
            field if has_escapes && field.contains('\\') => {
                unescaped(field, plain);
                column.kind.push(plain, out, index);
            }
            field => column.kind.push(field, out, index),
        }
    }
    out.end_row(ChangeKind::Insert, 0);
    Some(())
}

impl Reader {
    /// A table that was rewritten after the snapshot began looks empty in it, and a name may have passed to another
    /// table or column. The functions that are asked go by the catalog as it is now, and the lock keeps it so.
    async fn is_unaltered(&self, name: &TableName, table: &Table) -> Result<bool, tokio_postgres::Error> {
        let (oid, name) = (table.identity.0, sql_name(name));
        let mut tests = vec![format!("{}::regclass::oid = {oid}", text_literal(&name))];
        tests.extend(table.files.iter().map(|(oid, (file, ..))| format!("pg_relation_filenode({oid}) = {file}")));
        tests.extend(table.columns.iter().map(|column| {
            let address = format!("pg_identify_object_as_address('pg_class'::regclass, {oid}, {})", column.number);
            format!("({address}).object_names[3] = {}", text_literal(&column.name))
        }));
        let sql = format!("LOCK TABLE {name} IN ACCESS SHARE MODE; SELECT WHERE {}", tests.join(" AND "));
        let messages = self.client.simple_query(&sql).await?;
        Ok(messages.iter().any(|message| matches!(message, tokio_postgres::SimpleQueryMessage::Row(_))))
    }
}

#[async_trait]
impl freshet_database::Reader<Table> for Reader {
    async fn read(
        &mut self,
        name: &TableName,
        table: &Table,
        rows: &Selection,
        out: &mpsc::Sender<Rows>,
    ) -> Result<bool> {
        let failed = |cause: tokio_postgres::Error| explain(&self.address, &cause);
        if self.checked.as_ref() != Some(name) {
            let is_gone = [
                SqlState::UNDEFINED_TABLE,
                SqlState::UNDEFINED_SCHEMA,
                SqlState::IN_FAILED_SQL_TRANSACTION,
                SqlState::LOCK_NOT_AVAILABLE,
                SqlState::T_R_DEADLOCK_DETECTED,
            ];
            match self.is_unaltered(name, table).await {
                Ok(true) => self.checked = Some(name.clone()),
                Err(cause) if cause.code().is_none_or(|code| !is_gone.contains(code)) => return Err(failed(cause)),
                _ => return Ok(false),
            }
        }
        let columns: Vec<_> = match rows.key_at {
            Some(_) => table.key.iter().filter_map(|name| table.column(name)).collect(),
            None => table.columns.iter().collect(),
        };
        let mut lines =
            std::pin::pin!(self.client.copy_out(&query(name, table, &columns, rows)?).await.map_err(failed)?);
        let (mut builder, mut scratch) = (RowsBuilder::new(&layout_of(columns.iter().copied())), Scratch::default());
        while let Some(line) = lines.try_next().await.map_err(failed)? {
            push_row(&line, &columns, &mut scratch, &mut builder).ok_or_else(|| {
                Error::new(format!("a row of `{name}` is not valid UTF-8")).hint("mend it on the server")
            })?;
            if builder.is_full() {
                builder.send(out).await?;
            }
        }
        builder.send(out).await.map(|()| true)
    }
}
