//! Reads tables in transactions that take no lock.

use std::time::Duration;

use arrow::datatypes::DataType;
use async_trait::async_trait;
use freshet_api::{Error, Result, change::ChangeKind, source::TableName, types::parse};
use freshet_database::{Cell, LogPosition, Rows, RowsBuilder, Selection, Snapshot, TableInfo};
use mysql_async::{Conn, Row, Value, prelude::Queryable};
use tokio::sync::mpsc;

use crate::{
    MySql,
    charset::Charset,
    connection::{Server, explain, quote, text_literal, texts},
    position::{self, Place, Position},
    table::{self, Column, LOGGED_AS_BYTES, Table, layout_of, sql_name, stored_type, type_name},
    values::{Moment, big_endian, push_text, time_text},
};

/// Without GTIDs, nothing says when a transaction that is in the log has become visible. It is given this long.
const COMMIT_TIME: Duration = Duration::from_millis(500);
/// A table or column is gone, or the table is being altered or is newer than the snapshot.
const ALTERED: [u16; 6] = [1049, 1054, 1146, 1205, 1213, 1412];

pub struct Reader {
    connection: Conn,
    address: String,
}

pub async fn open(server: &Server, names: &[TableName], readers: usize, is_followed: bool) -> Result<Snapshot<MySql>> {
    let (mut connections, failed) = (Vec::new(), |cause| server.explain(cause));
    for _ in 0..if is_followed { readers } else { 1 } {
        let mut connection = server.connect().await?;
        connection.query_drop("SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ").await.map_err(failed)?;
        connections.push(connection);
    }
    let before = table::describe(server, names).await?;
    let low = if is_followed { Some(position::head(server).await?) } else { None };
    if low.as_ref().is_some_and(Position::is_linear) {
        tokio::time::sleep(COMMIT_TIME).await;
    }
    for connection in &mut connections {
        connection.query_drop("START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY").await.map_err(failed)?;
    }
    let window = match low {
        Some(Position { place: Place::Domains(_), .. }) => {
            let last = connections.len() - 1;
            Some([
                exact_position(server, &mut connections[0]).await?,
                exact_position(server, &mut connections[last]).await?,
            ])
        }
        Some(low) => Some([low, position::frontier(server).await?]),
        None => None,
    };
    // One that was altered meanwhile could be either way in the snapshot.
    let mut tables = table::describe(server, names).await?;
    tables.retain(|table| !is_followed || before.contains(table));
    let mut readers = Vec::new();
    for mut connection in connections {
        // A reader that waits for DDL which waits for another reader is in a deadlock that the server cannot see.
        connection.query_drop("SET character_set_results = binary, lock_wait_timeout = 1").await.map_err(failed)?;
        readers.push(Reader { connection, address: server.settings.address() });
    }
    Ok(Snapshot { readers, window, tables })
}

/// MariaDB tells where in its log a snapshot is.
async fn exact_position(server: &Server, connection: &mut Conn) -> Result<Position> {
    let status =
        texts(connection, "SHOW STATUS LIKE 'binlog_snapshot_%'").await.map_err(|cause| server.explain(cause))?;
    let [_, file, _, offset] = &status.concat()[..] else {
        return Err(Error::new("the server does not say where its snapshot is"));
    };
    let sql =
        format!("SELECT BINLOG_GTID_POS({}, {})", text_literal(file), offset.parse::<u64>().map_err(Error::internal)?);
    Place::of_domains(&server.ask(&sql).await?.concat().concat()).map(Position::from)
}

/// Rows after a key, or up to and with it. MySQL would use no index to compare whole rows.
fn beyond(table: &Table, values: &[String], is_after: bool) -> Result<String> {
    let mut condition = String::new();
    for (column, value) in table.key.iter().zip(values).rev() {
        let (value, column) = (table.literal(column, value)?, quote(column));
        condition = match (condition.is_empty(), is_after) {
            (true, true) => format!("{column} > {value}"),
            (true, false) => format!("{column} <= {value}"),
            (false, _) => format!(
                "({column} {} {value} OR ({column} = {value} AND {condition}))",
                if is_after { '>' } else { '<' }
            ),
        };
    }
    Ok(condition)
}

fn query(name: &TableName, table: &Table, columns: &[&Column], rows: &Selection) -> Result<String> {
    let value = |column: &&Column| match (&*type_name(&column.spelling), quote(&column.name)) {
        ("inet4", name) => format!("CAST({name} AS BINARY(4))"),
        // The log has no zeros in front.
        ("decimal", name) if let Some(plain) = column.spelling.strip_suffix(" unsigned zerofill") => {
            format!("CAST({name} AS {plain})")
        }
        (kind, name) if LOGGED_AS_BYTES.contains(&kind) => format!("CAST({name} AS BINARY(16))"),
        (_, name) => name,
    };
    let mut sql =
        format!("SELECT {} FROM {}", columns.iter().map(value).collect::<Vec<_>>().join(", "), sql_name(name));
    let bounds = [(&rows.after, true), (&rows.through, false)].into_iter();
    let bounds = bounds.filter_map(|(values, is_after)| Some(beyond(table, values.as_ref()?, is_after)));
    for (word, condition) in ["WHERE", "AND"].iter().zip(bounds) {
        sql += &format!(" {word} {}", condition?);
    }
    if table.is_ordered() {
        sql += &format!(" ORDER BY {}", table.key.iter().map(|name| quote(name)).collect::<Vec<_>>().join(", "));
    }
    Ok(sql + &rows.key_at.map(|offset| format!(" LIMIT 1 OFFSET {offset}")).unwrap_or_default())
}

/// How the values of one column come.
struct Decoder {
    data_type: DataType,
    charset: Charset,
    is_bits: bool,
    /// Those of a `TIME`.
    digits: usize,
}

impl Decoder {
    fn new(column: &Column) -> Result<Self> {
        let digits = column.spelling.split(['(', ')']).nth(1).and_then(|digits| digits.parse().ok()).unwrap_or(0);
        let is_bits = type_name(&column.spelling) == "bit";
        Ok(Self { data_type: stored_type(&column.spelling), charset: column.decoder()?, is_bits, digits })
    }

    #[inline]
    fn push(&self, value: &Value, out: &mut RowsBuilder, column: usize) {
        let integer = |value: i128| match self.data_type {
            DataType::Decimal128(..) => Cell::Decimal(value),
            _ => Cell::Integer(value as i64),
        };
        let cell = match (value, &self.data_type) {
            (Value::NULL, _) => Cell::Null,
            (Value::Int(value), _) => integer((*value).into()),
            (Value::UInt(value), _) => integer((*value).into()),
            (Value::Float(value), _) => Cell::Float(*value),
            (Value::Double(value), _) => Cell::Double(*value),
            (Value::Bytes(bytes), _) if self.is_bits => integer(big_endian(bytes).into()),
            (Value::Bytes(bytes), DataType::Binary) => Cell::Bytes(bytes),
            (Value::Bytes(bytes), DataType::Decimal128(precision, scale)) => {
                let text = std::str::from_utf8(bytes).unwrap_or_default();
                parse::decimal(text, *precision, *scale).map_or(Cell::Misfit(text), Cell::Decimal)
            }
            (Value::Bytes(bytes), _) => return push_text(out, column, bytes, self.charset),
            (&Value::Date(year, month, day, hour, minute, second, micros), data_type) => {
                let (date, time) = ([year.into(), month.into(), day.into()], [hour, minute, second].map(u32::from));
                return Moment { date, time, micros }.push(out, column, *data_type != DataType::Date32);
            }
            (&Value::Time(is_negative, days, hours, minutes, seconds, micros), _) => {
                let time = [days * 24 + u32::from(hours), minutes.into(), seconds.into()];
                return out.push(column, &Cell::Text(&time_text(is_negative, time, micros, self.digits)));
            }
        };
        out.push(column, &cell);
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
        let columns: Vec<_> = match rows.key_at {
            Some(_) => table.key.iter().filter_map(|name| table.column(name)).collect(),
            None => table.columns.iter().collect(),
        };
        let decoders = columns.iter().map(|column| Decoder::new(column)).collect::<Result<Vec<_>>>()?;
        let (sql, mut builder) = (query(name, table, &columns, rows)?, RowsBuilder::new(&layout_of(columns)));
        // As a prepared statement, so that numbers come as they are stored.
        let reading = async {
            let mut result = self.connection.exec_iter(sql, ()).await?;
            while let Some(row) = result.next().await? {
                for (index, decoder) in decoders.iter().enumerate() {
                    decoder.push(Row::as_ref(&row, index).unwrap_or(&Value::NULL), &mut builder, index);
                }
                builder.end_row(ChangeKind::Insert, 0);
                if builder.is_full()
                    && let Err(error) = builder.send(out).await
                {
                    return Ok(Err(error));
                }
            }
            Ok(builder.send(out).await)
        };
        match reading.await {
            Ok(sent) => sent.map(|()| true),
            Err(mysql_async::Error::Server(own)) if ALTERED.contains(&own.code) => Ok(false),
            Err(cause) => Err(explain(&self.address, &cause)),
        }
    }
}
