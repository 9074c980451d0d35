//! What the server's catalog says of its tables.

use std::{
    collections::BTreeMap,
    sync::{Arc, LazyLock},
};

use arrow::datatypes::DataType;
use freshet_api::{
    Error, Result,
    source::{Problem, TableName},
    types,
};
use freshet_database::{Layout, Listed, TableInfo};
use regex::Regex;
use serde::{Deserialize, Serialize};

use crate::{
    charset::Charset,
    connection::{Server, quote, text_literal},
};

const SYSTEM: &str = "('mysql', 'sys', 'information_schema', 'performance_schema')";
const IS_TABLE: &str = "table_type IN ('BASE TABLE', 'SYSTEM VERSIONED')";
const GEOMETRIES: [&str; 9] = [
    "geometry",
    "point",
    "linestring",
    "polygon",
    "multipoint",
    "multilinestring",
    "multipolygon",
    "geomcollection",
    "geometrycollection",
];
/// MariaDB logs these as their bytes, with nothing to tell them from `BINARY`.
pub const LOGGED_AS_BYTES: [&str; 3] = ["uuid", "inet4", "inet6"];

/// The tables of gh-ost and pt-online-schema-change, with the name of the one that they stand beside.
static SHADOW: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r"^_+(.+?)(_\d{14})?_(gho|ghc|del|new|old)$").ok());

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    /// As in `int(10) unsigned`.
    pub spelling: String,
    /// Empty unless it holds text.
    pub charset: String,
    pub collation: String,
    /// `AUTO_INCREMENT`.
    pub is_counted: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub columns: Vec<Column>,
    pub key: Vec<String>,
    /// Whether the key has only the start of some column, and so does not order the rows.
    pub has_prefix_key: bool,
    #[serde(skip)]
    remarks: Remarks,
}

/// What only `check` wants to know.
#[derive(Clone, Default)]
struct Remarks {
    engine: String,
    is_versioned: bool,
    /// A foreign key that changes its rows.
    cascade: Option<String>,
    /// Whether the server's log leaves its database out.
    is_filtered: bool,
}

impl PartialEq for Remarks {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

pub fn type_name(spelling: &str) -> String {
    spelling.split(['(', ' ']).next().unwrap_or_default().to_ascii_lowercase()
}

pub fn stored_type(spelling: &str) -> DataType {
    match &*type_name(spelling) {
        "timestamp" => types::timestamp_ltz(),
        "enum" | "set" => DataType::Utf8,
        "decimal" | "numeric" | "dec" | "fixed" if !spelling.contains('(') => DataType::Decimal128(10, 0),
        name if name == "vector" || GEOMETRIES.contains(&name) || LOGGED_AS_BYTES.contains(&name) => DataType::Binary,
        _ => freshet_formats::mysql::stored_type(spelling),
    }
}

impl Column {
    pub fn decoder(&self) -> Result<Charset> {
        let charset = if self.charset.is_empty() || self.charset == "binary" {
            Some(Charset::Utf8)
        } else {
            Charset::named(&self.charset)
        };
        charset.ok_or_else(|| {
            Error::new(format!(
                "the column `{}` has the character set {}, which is not supported",
                self.name, self.charset
            ))
            .hint("convert it to utf8mb4")
        })
    }

    /// Whether a value of it can be written such that the server orders it as the column does.
    fn is_ordered(&self) -> bool {
        match &*type_name(&self.spelling) {
            "char" | "varchar" => self.charset.starts_with("utf8") || ["latin1", "ascii"].contains(&&*self.charset),
            "binary" | "varbinary" | "date" | "datetime" | "timestamp" | "decimal" => true,
            name => name.ends_with("int"),
        }
    }
}

impl Table {
    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| types::same_name(&column.name, name))
    }
}

pub fn layout_of<'a>(columns: impl IntoIterator<Item = &'a Column>) -> Arc<Layout> {
    let columns =
        columns.into_iter().map(|column| types::nullable(&column.name, stored_type(&column.spelling))).collect();
    Arc::new(Layout { columns, marks: Vec::new(), has_sparse_images: false })
}

impl TableInfo for Table {
    fn layout(&self) -> Result<Arc<Layout>> {
        self.columns.iter().try_for_each(|column| column.decoder().map(drop)).map(|()| layout_of(&self.columns))
    }

    fn key(&self) -> &[String] {
        &self.key
    }

    fn is_ordered(&self) -> bool {
        !self.key.is_empty()
            && !self.has_prefix_key
            && self.key.iter().all(|name| self.column(name).is_some_and(Column::is_ordered))
    }

    fn literal(&self, column: &str, value: &str) -> Result<String> {
        let column = self.column(column).ok_or_else(|| Error::internal("a key without its column"))?;
        let is_made_of = |others: &str| value.chars().all(|c| c.is_ascii_digit() || others.contains(c));
        Ok(match &*type_name(&column.spelling) {
            "char" | "varchar" => {
                format!(
                    "CONVERT({} USING {}) COLLATE {}",
                    text_literal(value),
                    quote(&column.charset),
                    quote(&column.collation)
                )
            }
            "binary" | "varbinary" if is_made_of("abcdef") => format!("X'{value}'"),
            "date" | "datetime" | "timestamp" => {
                let local = value.trim_end_matches('Z').trim_end_matches("+00:00").replace('T', " ");
                format!("CAST({} AS DATETIME(6))", text_literal(&local))
            }
            _ if is_made_of("-.") && !value.is_empty() => value.into(),
            _ => return Err(Error::new(format!("`{value}` is no value of the key column `{}`", column.name))),
        })
    }

    fn problems(&self, name: &TableName) -> Vec<Problem> {
        let (Remarks { engine, is_versioned, cascade, is_filtered }, table) = (&self.remarks, sql_name(name));
        let is_transactional = ["InnoDB", "ROCKSDB", "TokuDB"].iter().any(|known| known.eq_ignore_ascii_case(engine));
        let engine = (!is_transactional).then(|| {
            let what =
                format!("`{name}` is a {engine} table, whose copy is right only if nothing writes to it meanwhile");
            Problem::warning(what, format!("ALTER TABLE {table} ENGINE = InnoDB"))
        });
        let cascade = cascade.as_ref().map(|key| {
            let what = format!("the foreign key `{key}` changes rows of `{name}`, and the server does not log that");
            Problem::warning(what, "make those changes with statements of their own, or check with VERIFY TABLE")
        });
        let versioned = is_versioned.then(|| {
            Problem::fatal(
                format!("`{name}` logs its history among its rows"),
                format!("ALTER TABLE {table} DROP SYSTEM VERSIONING;"),
            )
        });
        let filtered = is_filtered.then(|| {
            Problem::fatal(
                format!("the log leaves the database of `{name}` out"),
                "restart without --binlog-do-db and --binlog-ignore-db",
            )
        });
        // MariaDB puts a comment after a type that it stores in a form of its own, and logs a short year in full.
        let is_odd = |column: &&Column| column.spelling.ends_with("*/") || column.spelling == "year(2)";
        let odd = self.columns.iter().filter(is_odd).map(|column| {
            let plain = column.spelling.split("/*").next().unwrap_or_default().trim().replace("year(2)", "year");
            let what = format!("`{name}` logs `{}` in a form that is not supported", column.name);
            Problem::fatal(what, format!("ALTER TABLE {table} MODIFY {} {plain};", quote(&column.name)))
        });
        [engine, cascade, versioned, filtered].into_iter().flatten().chain(odd).collect()
    }
}

pub fn sql_name(name: &TableName) -> String {
    format!("{}.{}", quote(&name.database), quote(&name.table))
}

pub async fn databases(server: &Server) -> Result<Vec<String>> {
    let sql =
        format!("SELECT schema_name FROM information_schema.schemata WHERE schema_name NOT IN {SYSTEM} ORDER BY 1");
    Ok(server.ask(&sql).await?.concat())
}

fn name_in(row: &[String]) -> TableName {
    TableName { database: row[0].clone(), table: row[1].clone() }
}

pub async fn list(server: &Server) -> Result<Vec<Listed>> {
    let sql = format!(
        "SELECT table_schema, table_name FROM information_schema.tables
         WHERE {IS_TABLE} AND table_schema NOT IN {SYSTEM} ORDER BY 1, 2"
    );
    let rows = server.ask(&sql).await?;
    let names: Vec<_> = rows.iter().map(|row| name_in(row)).collect();
    let is_shadow = |name: &TableName| {
        let beside = SHADOW.as_ref().and_then(|shadow| shadow.captures(&name.table));
        beside.is_some_and(|beside| {
            names
                .iter()
                .any(|other| other.database == name.database && other.table.trim_start_matches('_') == &beside[1])
        })
    };
    Ok(names.iter().filter(|name| !is_shadow(name)).map(|name| Listed { name: name.clone(), stamp: None }).collect())
}

/// Tells the databases that the log leaves out. An account that only reads tables may not ask, and need not know.
async fn log_filter(server: &Server) -> impl Fn(&str) -> bool {
    let status = match server.ask("SHOW BINARY LOG STATUS").await {
        Ok(status) => status.concat(),
        Err(_) => server.ask("SHOW MASTER STATUS").await.unwrap_or_default().concat(),
    };
    move |database: &str| {
        let has = |list: &str| format!(",{list},").to_lowercase().contains(&format!(",{database},").to_lowercase());
        match &status[..] {
            [_, _, only, ..] if !only.is_empty() => !has(only),
            [_, _, _, ignored, ..] => has(ignored),
            _ => false,
        }
    }
}

pub async fn describe(server: &Server, names: &[TableName]) -> Result<Vec<(TableName, Table)>> {
    let (mut tables, is_filtered) = (BTreeMap::new(), log_filter(server).await);
    for some in names.chunk_by(|a, b| a.database == b.database).flat_map(|some| some.chunks(500)) {
        // The session's mode makes a backslash an escape. A plain string lets the server open just these tables.
        let string = |text: &str| format!("'{}'", text.replace('\\', "\\\\").replace('\'', "''"));
        let (database, names) =
            (string(&some[0].database), some.iter().map(|name| string(&name.table)).collect::<Vec<_>>());
        let ask = async |what: &str, schema: &str, view: &str, rest: &str| {
            let filter = format!("{schema} = {database} AND table_name IN ({})", names.join(", "));
            server
                .ask(&format!(
                    "SELECT {schema}, table_name, {what} FROM information_schema.{view} WHERE {filter} {rest}"
                ))
                .await
        };
        for row in ask("engine, table_type", "table_schema", "tables", &format!("AND {IS_TABLE}")).await? {
            let remarks = Remarks {
                engine: row[2].clone(),
                is_versioned: row[3] != "BASE TABLE",
                cascade: None,
                is_filtered: is_filtered(&row[0]),
            };
            tables
                .insert(name_in(&row), Table { columns: Vec::new(), key: Vec::new(), has_prefix_key: false, remarks });
        }
        let what = "column_name, column_type, character_set_name, collation_name, column_key, extra";
        for row in ask(what, "table_schema", "columns", "ORDER BY ordinal_position").await? {
            let (Some(table), [_, _, name, spelling, charset, collation, role, extra]) =
                (tables.get_mut(&name_in(&row)), &row[..])
            else {
                continue;
            };
            table.key.extend((role == "PRI").then(|| name.clone()));
            let (spelling, charset, collation) = (spelling.clone(), charset.clone(), collation.clone());
            table.columns.push(Column {
                name: name.clone(),
                spelling,
                charset,
                collation,
                is_counted: extra.contains("auto_increment"),
            });
        }
        for row in ask(
            "column_name, sub_part",
            "table_schema",
            "statistics",
            "AND index_name = 'PRIMARY' ORDER BY seq_in_index",
        )
        .await?
        {
            let Some(table) = tables.get_mut(&name_in(&row)) else { continue };
            table.key.retain(|name| *name != row[2]);
            table.key.push(row[2].clone());
            table.has_prefix_key |= !row[3].is_empty();
        }
        let cascades = "AND (delete_rule IN ('CASCADE', 'SET NULL') OR update_rule IN ('CASCADE', 'SET NULL'))";
        for row in ask("constraint_name", "constraint_schema", "referential_constraints", cascades).await? {
            tables.get_mut(&name_in(&row)).into_iter().for_each(|table| table.remarks.cascade = Some(row[2].clone()));
        }
    }
    let found = names.iter().filter_map(|name| tables.remove_entry(name));
    Ok(found.filter(|(_, table)| !table.columns.is_empty()).collect())
}
