//! What the server's catalog says of its tables.

use std::{collections::BTreeMap, sync::Arc};

use freshet_api::{
    Error, Result,
    source::{Problem, TableName},
    types,
};
use freshet_database::{Layout, Listed, TableInfo};
use serde::{Deserialize, Serialize};
use tokio_postgres::Client;

use crate::{
    connection::{Server, quote, text_literal},
    types::Kind,
};

const OWN_SCHEMA: &str = "nspname !~ '^pg_' AND nspname <> 'information_schema'";
/// A partition's rows are those of its root.
const TABLES: &str = "pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace JOIN pg_type t ON t.oid = c.reltype
    WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition";
const COLUMNS: &str = "pg_attribute a WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped";
const LEAVES: &str = "pg_partition_tree(c.oid) tree JOIN pg_class p ON p.oid = tree.relid WHERE tree.isleaf";
const ATTACHED_BY: &str = "(SELECT xmin::text::bigint FROM pg_inherits WHERE inhrelid = p.oid)";
const LABELS: &str =
    "pg_enum e, pg_type own WHERE own.oid = a.atttypid AND e.enumtypid IN (own.oid, own.typelem, own.typbasetype)";
/// The index that names a row in the log. A key that is checked late can hold two rows for a moment, and is none. Nor
/// is one with a generated column, which the log lacks.
const KEY: &str = "pg_index i WHERE i.indrelid = c.oid AND i.indimmediate
    AND CASE c.relreplident WHEN 'i' THEN i.indisreplident ELSE i.indisprimary END
    AND NOT EXISTS (SELECT FROM pg_attribute g WHERE g.attrelid = c.oid AND g.attgenerated <> ''
      AND g.attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1]))";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Column {
    pub number: i32,
    pub name: String,
    /// The oid and the modifier of its type.
    pub type_id: (u32, i32),
    /// Its type and collation in SQL.
    cast: String,
    /// Whether its operators are the built-in ones, which are the only ones that our sessions find.
    is_built_in: bool,
    /// The transaction that last changed its definition.
    pub altered_by: u32,
    /// Those of an enum.
    pub labels: Vec<String>,
    /// What the rows from before it was added have in it, as an array of one, until the table is rewritten. A
    /// partitioned table keeps that in its partitions.
    pub missing: Option<String>,
    #[serde(default = "unknown")]
    pub kind: Kind,
}

fn unknown() -> Kind {
    Kind::Text
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Table {
    /// Its oid, the transaction that last gave it a name or an owner, and its entry in the user's publication.
    pub identity: (u32, u32, u32),
    /// With all its partitions.
    pub is_logged: bool,
    /// The transaction that last changed the options of the user's publication.
    #[serde(default)]
    pub published_by: Option<u32>,
    pub stamp: String,
    pub is_partitioned: bool,
    /// The oid of each relation that holds its rows, with its file, the transaction that made it a partition, and whether
    /// it had a life before that.
    pub files: BTreeMap<u32, (u32, u32, bool)>,
    pub columns: Vec<Column>,
    pub key: Vec<String>,
    /// The highest number that a column has had, with the dropped and the generated ones.
    #[serde(default)]
    pub last_number: Option<i32>,
    #[serde(default, skip_serializing)]
    remarks: Remarks,
}

/// What only `check` wants to know.
#[derive(Clone, Default, Deserialize)]
struct Remarks {
    user: String,
    /// It and its partitions, as far as the log cannot name their rows.
    unidentified: Vec<String>,
    /// As [`misidentified`].
    misidentified: Vec<String>,
    /// It and its partitions, as far as they write no log.
    unlogged: Vec<String>,
    is_row_secured: bool,
    may_read: bool,
    may_publish: bool,
    /// Whether the publication gives only some of it, or its partitions in its place.
    is_published_in_part: bool,
    generated: Vec<String>,
}

impl PartialEq for Remarks {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

pub fn sql_name(name: &TableName) -> String {
    format!("{}.{}", quote(&name.database), quote(&name.table))
}

pub fn spelling((oid, modifier): (u32, i32)) -> String {
    format!("{oid}/{modifier}")
}

pub fn layout_of<'a>(columns: impl IntoIterator<Item = &'a Column>) -> Arc<Layout> {
    let field = |column: &Column| (types::nullable(&column.name, column.kind.data_type()), spelling(column.type_id));
    let (fields, marks): (Vec<_>, _) = columns.into_iter().map(field).unzip();
    Arc::new(Layout { columns: fields.into(), marks, has_sparse_images: false })
}

impl Table {
    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    /// Whether the log has each of its changes in full, and names the right row.
    pub fn is_logged_whole(&self) -> bool {
        self.is_logged && self.remarks.misidentified.is_empty() && !self.remarks.is_published_in_part
    }

    pub fn has_layout(&self, other: &Layout) -> bool {
        let own = self.columns.iter().map(|column| (&column.name, spelling(column.type_id)));
        own.eq(other.columns.iter().map(|column| column.name()).zip(other.marks.iter().cloned()))
    }
}

impl TableInfo for Table {
    fn layout(&self) -> Result<Arc<Layout>> {
        match types::repeated_name(self.columns.iter().map(|column| &*column.name)) {
            Some(name) => {
                Err(Error::new(format!("it has two columns named `{name}`")).hint("names ignore case; rename one"))
            }
            None => Ok(layout_of(&self.columns)),
        }
    }

    fn key(&self) -> &[String] {
        &self.key
    }

    fn is_ordered(&self) -> bool {
        let is_exact =
            |column: &Column| column.is_built_in && !matches!(column.kind, Kind::Float | Kind::Double | Kind::Array(_));
        !self.key.is_empty() && self.key.iter().all(|name| self.column(name).is_some_and(is_exact))
    }

    fn literal(&self, column: &str, value: &str) -> Result<String> {
        let column = self.column(column).ok_or_else(|| Error::internal("a key without its column"))?;
        let value = if column.kind == Kind::Bytes { format!("\\x{value}") } else { value.into() };
        Ok(format!("{}::{}", text_literal(&value), column.cast))
    }

    fn stamp(&self) -> Option<&str> {
        Some(&self.stamp)
    }

    fn problems(&self, name: &TableName) -> Vec<Problem> {
        let (own, table, schema) = (&self.remarks, sql_name(name), quote(&name.database));
        let fatal = |what: &str, fix: String| Problem::fatal(format!("`{name}` {what}"), fix);
        let alter = |names: &[String], how: &str| {
            names.iter().map(|name| format!("ALTER TABLE {name} {how};")).collect::<Vec<_>>().join(" ")
        };
        let generated = format!(
            "the log lacks generated columns, so `{name}` comes without {}",
            freshet_api::error::some_of(&own.generated)
        );
        [
            (own.unidentified.is_empty(), fatal("has no key that the log names its rows by", alter(&own.unidentified, "REPLICA IDENTITY FULL"))),
            (
                own.misidentified.is_empty(),
                fatal("has partitions whose rows the log names by another key", alter(&own.misidentified, "REPLICA IDENTITY FULL") + " -- and RESNAPSHOT its mirrors"),
            ),
            (!own.is_row_secured, fatal("hides rows from the role", format!("ALTER ROLE {} BYPASSRLS;", own.user))),
            (self.is_logged, fatal("is unlogged", alter(&own.unlogged, "SET LOGGED"))),
            (own.may_read, fatal("may not be read", format!("GRANT USAGE ON SCHEMA {schema} TO {0}; GRANT SELECT ON {table} TO {0};", own.user))),
            (
                own.may_publish,
                fatal(
                    "can be published only by its owner",
                    format!("CREATE PUBLICATION freshet FOR TABLE {table} WITH (publish_via_partition_root); -- and set 'publication.name'"),
                ),
            ),
            (
                !own.is_published_in_part,
                fatal("is published only in part", "use a publication of all kinds of change, with publish_via_partition_root, and without a filter or a list of columns".into()),
            ),
            (own.generated.is_empty(), Problem::warning(generated, "compute them with ADD COLUMN")),
        ]
        .into_iter()
        .filter_map(|(is_fine, problem)| (!is_fine).then_some(problem))
        .collect()
    }
}

/// A table that is taken out of a publication misses changes, even if it is put back.
fn entry_in_publication(server: &Server) -> String {
    let entry = |name: &str| {
        format!(
            "coalesce((SELECT r.oid::bigint FROM pg_publication_rel r, pg_publication p WHERE p.oid = prpubid AND prrelid = c.oid AND pubname = {}), 0)",
            text_literal(name)
        )
    };
    server.publication.as_deref().map_or("0".into(), entry)
}

/// As [`Table::published_by`]. A publication can leave some kinds of change out for a while.
fn published_by(server: &Server) -> String {
    let publication = server.publication.as_deref().map_or("NULL".into(), text_literal);
    format!("(SELECT xmin::text::bigint FROM pg_publication WHERE pubname = {publication})")
}

/// The names of the columns of [`KEY`], as an array.
fn key_names() -> String {
    format!(
        "ARRAY(SELECT a.attname FROM (SELECT i.indkey, i.indnkeyatts FROM {KEY}) i, generate_series(0, i.indnkeyatts - 1) place,
           {COLUMNS} AND a.attnum = i.indkey[place] ORDER BY place)"
    )
}

/// The partitions with a key of their own that lacks some of the table's, as an array. Each logs old values by its own
/// identity, whatever the log says of the table.
fn misidentified() -> String {
    let key = key_names();
    format!(
        "ARRAY(SELECT p.oid::regclass::text FROM {LEAVES} AND p.relreplident IN ('d', 'i')
           AND (SELECT own <> '{{}}' AND (whole = '{{}}' OR NOT own @> whole)
             FROM (SELECT {key} FROM pg_class c WHERE c.oid = p.oid) part (own), (SELECT {key}) root (whole)) ORDER BY 1)"
    )
}

/// Differs after anything that [`describe`] would show.
fn stamp(server: &Server) -> String {
    let (entry, published_by, misidentified) = (entry_in_publication(server), published_by(server), misidentified());
    format!(
        "md5(concat_ws(' ', c.oid, t.xmin, {entry}, {published_by}, c.relnatts, c.relfilenode, c.relpersistence, c.relreplident, (SELECT min(i.indexrelid) FROM {KEY}),
           (SELECT string_agg(concat(a.attnum, '/', a.xmin, '/', (SELECT max(e.xmin::text) FROM {LABELS})), ' ' ORDER BY a.attnum) FROM {COLUMNS}),
           CASE c.relkind WHEN 'p' THEN (SELECT string_agg(concat(p.oid, '/', p.relfilenode, '/', {ATTACHED_BY}), ' ' ORDER BY p.oid) FROM {LEAVES}) END,
           CASE c.relkind WHEN 'p' THEN {misidentified} END))"
    )
}

/// Whether a partition of the table logs only the key of old rows, which the log sends as whole ones if the table's
/// own identity is `FULL`.
pub async fn has_sparse_partition(server: &Server, oid: u32) -> Result<bool> {
    let sql = format!(
        "SELECT 1 FROM pg_class c, {LEAVES} AND c.oid = {oid} AND c.relkind = 'p' AND p.relreplident <> 'f' LIMIT 1"
    );
    Ok(!server.ask(&sql).await?.is_empty())
}

pub async fn schemas(server: &Server) -> Result<Vec<String>> {
    Ok(server.ask(&format!("SELECT nspname FROM pg_namespace WHERE {OWN_SCHEMA} ORDER BY 1")).await?.concat())
}

fn name_in(row: &[String]) -> TableName {
    TableName { database: row[0].clone(), table: row[1].clone() }
}

pub async fn list(server: &Server) -> Result<Vec<Listed>> {
    let rows = server
        .ask(&format!("SELECT nspname, c.relname, {} FROM {TABLES} AND {OWN_SCHEMA} ORDER BY 1, 2", stamp(server)))
        .await?;
    Ok(rows.iter().map(|row| Listed { name: name_in(row), stamp: Some(row[2].clone()) }).collect())
}

/// As `client` sees them.
///
/// Attaching a partition alters each of its columns, which is how it is told from one that was created as such.
pub async fn describe(server: &Server, client: &Client, names: &[TableName]) -> Result<Vec<(TableName, Table)>> {
    let wanted: Vec<_> =
        names.iter().map(|name| format!("({}, {})", text_literal(&name.database), text_literal(&name.table))).collect();
    if wanted.is_empty() {
        return Ok(Vec::new());
    }
    let publication = server.publication.as_deref().map_or("NULL".into(), text_literal);
    let published = format!(
        "pg_publication_tables p WHERE pubname = {publication} AND schemaname = nspname AND tablename = c.relname"
    );
    let unlogged = format!(
        "ARRAY(SELECT c.oid::regclass::text WHERE c.relpersistence <> 'p'
           UNION SELECT p.oid::regclass::text FROM {LEAVES} AND p.relpersistence <> 'p')"
    );
    let sql = format!(
        "SELECT nspname, c.relname, json_build_object(
           'identity', ARRAY[c.oid::bigint, t.xmin::text::bigint, {entry}], 'is_logged', {unlogged} = '{{}}',
           'published_by', {published_by}, 'stamp', {stamp}, 'is_partitioned', c.relkind = 'p', 'last_number', c.relnatts,
           'files', CASE c.relkind WHEN 'r' THEN json_build_object(c.oid::text, json_build_array(c.relfilenode::bigint, 0, false))
             ELSE (SELECT coalesce(json_object_agg(p.oid, json_build_array(p.relfilenode::bigint, {ATTACHED_BY},
               NOT EXISTS (SELECT FROM pg_attribute own, pg_type born WHERE own.attrelid = p.oid AND own.attnum > 0
                 AND born.oid = p.reltype AND own.xmin = born.xmin AND own.cmin = born.cmin))), '{{}}') FROM {LEAVES}) END,
           'columns', ARRAY(SELECT json_build_object(
               'number', a.attnum, 'name', a.attname, 'type_id', ARRAY[a.atttypid::bigint, a.atttypmod],
               'cast', concat(format_type(a.atttypid, a.atttypmod), ' COLLATE ' || nullif(a.attcollation, 0)::regcollation),
               'is_built_in', (SELECT own.typtype = 'e' OR coalesce(base.typnamespace, own.typnamespace) = 'pg_catalog'::regnamespace
                 FROM pg_type own LEFT JOIN pg_type base ON base.oid = own.typbasetype WHERE own.oid = a.atttypid),
               'altered_by', a.xmin::text::bigint, 'labels', ARRAY(SELECT enumlabel FROM {LABELS}),
               'missing', CASE c.relkind WHEN 'r' THEN a.attmissingval::text ELSE (SELECT max(own.attmissingval::text)
                 FROM pg_attribute own WHERE own.attname = a.attname AND own.attrelid IN (SELECT p.oid FROM {LEAVES})) END)
             FROM {COLUMNS} AND a.attgenerated = '' ORDER BY a.attnum),
           'key', {key},
           'remarks', json_build_object(
             'user', quote_ident(current_user), 'is_row_secured', row_security_active(c.oid),
             'unidentified', ARRAY(SELECT parts.oid::regclass::text FROM (SELECT c.oid UNION SELECT p.oid FROM {LEAVES}) parts
               WHERE NOT (SELECT c.relreplident = 'f' OR (c.relreplident <> 'n' AND EXISTS (SELECT FROM {KEY})) FROM pg_class c WHERE c.oid = parts.oid)),
             'misidentified', {misidentified}, 'unlogged', {unlogged},
             'may_read', has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT'),
             'may_publish', pg_has_role(c.relowner, 'USAGE') OR EXISTS (SELECT FROM {published}),
             'is_published_in_part', EXISTS (SELECT FROM {published} AND (to_jsonb(p) ->> 'rowfilter' IS NOT NULL
                 OR jsonb_array_length(to_jsonb(p) -> 'attnames') < (SELECT count(*) FROM {COLUMNS} AND a.attgenerated = '')))
               OR EXISTS (SELECT FROM pg_publication WHERE pubname = {publication}
                 AND NOT ((pubviaroot OR c.relkind = 'r') AND pubinsert AND pubupdate AND pubdelete AND pubtruncate)),
             'generated', ARRAY(SELECT a.attname FROM {COLUMNS} AND a.attgenerated <> '')))
         FROM {TABLES} AND (nspname, c.relname) IN (SELECT a::name, b::name FROM (VALUES {wanted}) wanted (a, b))",
        stamp = stamp(server),
        published_by = published_by(server),
        key = key_names(),
        misidentified = misidentified(),
        entry = entry_in_publication(server),
        wanted = wanted.join(", ")
    );
    let mut tables = BTreeMap::new();
    for row in server.ask_on(client, &sql).await? {
        let mut table: Table = serde_json::from_str(&row[2]).map_err(Error::internal)?;
        for column in &mut table.columns {
            column.kind = Kind::of(server, column.type_id.0, column.type_id.1).await?;
        }
        tables.insert(name_in(&row), table);
    }
    Ok(names.iter().filter_map(|name| tables.remove_entry(name)).collect())
}
