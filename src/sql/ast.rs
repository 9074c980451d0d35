//! Parsed statements.

use std::{fmt, time::Duration};

use arrow::datatypes::DataType;
use freshet_api::{Options, Span, types};
use serde::{Deserialize, Serialize};

use super::{Expression, Query};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Ident {
    pub text: String,
    #[serde(skip)]
    pub quoted: bool,
    #[serde(skip)]
    pub span: Option<Span>,
}

impl Ident {
    pub fn plain(text: &str) -> Self {
        Self { text: text.into(), quoted: false, span: None }
    }

    pub fn is(&self, name: &str) -> bool {
        types::same_name(&self.text, name)
    }
}

impl fmt::Display for Ident {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.text)
    }
}

/// `[catalog.][database.]table`, with at least one part.
#[derive(Clone, Debug)]
pub struct Name {
    pub qualifiers: Vec<Ident>,
    pub last: Ident,
}

impl Name {
    pub fn span(&self) -> Option<Span> {
        let first = self.qualifiers.first().unwrap_or(&self.last);
        Some(first.span?.to(self.last.span?))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.qualifiers.iter().try_for_each(|part| write!(out, "{part}."))?;
        write!(out, "{}", self.last)
    }
}

/// What to do if the object to be created exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IfExists {
    Fail,
    Keep,
    Replace,
}

#[derive(Debug)]
pub enum Statement {
    CreateCatalog {
        name: Ident,
        if_exists: IfExists,
        options: Options,
    },
    CreateDatabase {
        name: Name,
        if_exists: IfExists,
    },
    MirrorDatabase(Box<MirrorDatabase>),
    /// A statement set.
    Group(Vec<(Span, Statement)>),
    WaitForPipeline {
        name: Name,
        timeout: Option<Duration>,
    },
    CreateTable(Box<CreateTable>),
    CreateView(Box<CreateView>),
    Dynamic(Box<DynamicStatement>),
    AlterPipeline {
        name: Name,
        action: PipelineAction,
    },
    Optimize(Name),
    Vacuum(Name),
    AddColumns {
        table: Name,
        columns: Vec<Column>,
        if_exists: IfExists,
    },
    Drop {
        kind: ObjectKind,
        name: Name,
        may_be_absent: bool,
        cascade: bool,
    },
    Insert(Box<Insert>),
    Modify(Box<Modify>),
    Truncate(Name),
    DropColumn {
        table: Name,
        column: Ident,
        may_be_absent: bool,
    },
    RenameColumn {
        table: Name,
        column: Ident,
        to: Ident,
    },
    Query(Query),
    Explain(Box<Statement>),
    Describe(Name),
    ShowCreateTable(Name),
    Show(Show),
    UseCatalog(Ident),
    UseDatabase(Name),
    Set {
        key: Ident,
        value: String,
    },
    Reset(Option<Ident>),
}

impl Statement {
    /// Whether it changes nothing but its own session.
    pub fn only_reads(&self) -> bool {
        use {DynamicStatement as Own, Statement::*};
        match self {
            Dynamic(own) => matches!(
                **own,
                Own::Explain(_)
                    | Own::Verify(_)
                    | Own::Describe(_)
                    | Own::List
                    | Own::ListResources
                    | Own::UseResource(_)
            ),
            Query(_) | Explain(_) | Describe(_) | ShowCreateTable(_) | Show(_) | WaitForPipeline { .. } => true,
            UseCatalog(_) | UseDatabase(_) | Set { .. } | Reset(_) => true,
            _ => false,
        }
    }

    /// Whether all that it does is to return rows.
    pub fn only_returns_rows(&self) -> bool {
        use Statement::*;
        match self {
            Dynamic(own) if matches!(**own, DynamicStatement::UseResource(_)) => false,
            WaitForPipeline { .. } | UseCatalog(_) | UseDatabase(_) | Set { .. } | Reset(_) => false,
            _ => self.only_reads(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ObjectKind {
    Catalog,
    Database,
    Table,
    View,
    Pipeline,
}

/// `CREATE DATABASE .. AS DATABASE`.
#[derive(Clone, Debug)]
pub struct MirrorDatabase {
    pub name: Name,
    pub if_exists: IfExists,
    /// For each of its tables.
    pub options: Options,
    pub source: Name,
    pub hint: Options,
    pub including: Option<Ident>,
    pub excluding: Option<Ident>,
}

#[derive(Debug)]
pub enum PipelineAction {
    Suspend,
    Resume,
    /// With a pattern for some of the source's tables.
    Resnapshot(Option<String>),
    Skip(String),
    ReplayRejected,
}

#[derive(Clone, Debug)]
pub struct CreateView {
    pub name: Name,
    pub if_exists: IfExists,
    /// Other names for the query's columns.
    pub columns: Vec<Ident>,
    pub query: Query,
}

#[derive(Debug)]
pub enum DynamicStatement {
    Create(CreateDynamic),
    Alter(Name, DynamicAction),
    Drop { name: Name, may_be_absent: bool },
    Refresh(Refresh),
    Explain(Refresh),
    Verify(Name),
    Describe(Name),
    List,
    CreateResource { name: Ident, if_exists: IfExists, options: Options },
    DropResource { name: Ident, may_be_absent: bool },
    UseResource(Ident),
    ListResources,
}

#[derive(Debug)]
pub struct CreateDynamic {
    pub name: Name,
    pub if_exists: IfExists,
    /// Other names for the query's columns.
    pub columns: Vec<Ident>,
    pub table: TableSpec,
    pub query: Box<Query>,
}

#[derive(Debug)]
pub enum DynamicAction {
    Set(Options),
    /// With `false`, it resumes.
    Suspend(bool),
    Redefine(Box<Query>),
}

#[derive(Debug)]
pub struct Refresh {
    pub name: Name,
    pub overwrite: bool,
    pub partition: Option<Vec<PartitionColumn>>,
    pub options: Options,
}

#[derive(Debug)]
pub enum Show {
    Catalogs,
    Databases(Option<Ident>),
    Tables(Option<Name>),
    Views(Option<Name>),
    Pipelines,
    Settings,
}

#[derive(Clone, Debug)]
pub struct CreateTable {
    pub name: Name,
    pub if_exists: IfExists,
    pub table: TableSpec,
    pub body: Body,
}

/// A table as a statement describes it. Declared sources are stored in this form.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TableSpec {
    pub columns: Vec<Column>,
    pub primary_key: Vec<Ident>,
    /// The text after `WATERMARK`.
    pub watermark: Option<String>,
    pub comment: Option<String>,
    pub partition_by: Vec<Ident>,
    pub options: Options,
}

#[derive(Clone, Debug)]
pub enum Body {
    Empty,
    Like { source: Name, rules: Vec<(LikeRule, LikePart)> },
    AsTable { source: Name, hint: Options, added: Vec<Column> },
    AsQuery(Query),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LikeRule {
    Including,
    Excluding,
    Overwriting,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LikePart {
    All,
    Constraints,
    Distribution,
    Generated,
    Metadata,
    Options,
    Partitions,
    Watermarks,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Column {
    pub name: Ident,
    pub kind: ColumnKind,
    /// The precision that a timestamp is declared with, which tells the unit of a bare number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timestamp_digits: Option<u8>,
    pub comment: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ColumnKind {
    Physical { data_type: SqlType, not_null: bool },
    Metadata { data_type: SqlType, key: String },
    Computed(Expression),
}

/// A type that is stored as it is written in SQL.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct SqlType(pub DataType);

impl From<SqlType> for String {
    fn from(sql_type: SqlType) -> Self {
        types::name(&sql_type.0)
    }
}

impl TryFrom<String> for SqlType {
    type Error = freshet_api::Error;

    fn try_from(text: String) -> freshet_api::Result<Self> {
        super::parse_type(&text).map(Self)
    }
}

#[derive(Clone, Debug)]
pub struct Insert {
    pub table: Name,
    pub hint: Options,
    pub columns: Vec<Ident>,
    /// For `INSERT OVERWRITE`, its `PARTITION` clause, which may be empty.
    pub overwrite: Option<Vec<PartitionColumn>>,
    pub query: Query,
}

#[derive(Clone, Debug)]
pub struct PartitionColumn {
    pub name: Ident,
    /// Its literal, in which `None` is NULL, unless the query gives its values.
    pub value: Option<Option<String>>,
}

/// `UPDATE`, or with nothing `assigned`, `DELETE`.
#[derive(Clone, Debug)]
pub struct Modify {
    pub table: Name,
    pub assigned: Vec<Ident>,
    /// The matching rows: their ids, and for an update all their columns and then the assigned values.
    pub matches: Query,
}

pub fn quote_string(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

impl fmt::Display for Column {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} ", types::quote_name(&self.name.text))?;
        match &self.kind {
            ColumnKind::Physical { data_type, not_null } => {
                let mut name = types::name(&data_type.0);
                self.timestamp_digits
                    .iter()
                    .for_each(|digits| name.insert_str(name.find('>').unwrap_or(name.len()), &format!("({digits})")));
                write!(out, "{name}{}", if *not_null { " NOT NULL" } else { "" })?;
            }
            ColumnKind::Metadata { data_type, key } => {
                write!(out, "{} METADATA FROM {}", types::name(&data_type.0), quote_string(key))?;
            }
            ColumnKind::Computed(expression) => write!(out, "AS {expression}")?,
        }
        self.comment.iter().try_for_each(|comment| write!(out, " COMMENT {}", quote_string(comment)))
    }
}

impl TableSpec {
    /// What follows the name in a `CREATE TABLE` that makes this table, with secrets masked.
    pub fn to_sql(&self) -> String {
        let names =
            |names: &[Ident]| names.iter().map(|name| types::quote_name(&name.text)).collect::<Vec<_>>().join(", ");
        let block = |lines: Vec<String>| format!("(\n  {}\n)", lines.join(",\n  "));
        let mut elements: Vec<_> = self.columns.iter().map(Column::to_string).collect();
        elements.extend(self.watermark.iter().map(|watermark| format!("WATERMARK {watermark}")));
        elements.extend(
            (!self.primary_key.is_empty()).then(|| format!("PRIMARY KEY ({}) NOT ENFORCED", names(&self.primary_key))),
        );
        let options =
            self.options.iter().map(|entry| format!("{} = {}", quote_string(&entry.key), quote_string(entry.shown())));
        let partition = |name: &Ident| match freshet_api::sink::by_time(&name.text) {
            Some((unit, column)) if self.columns.iter().all(|own| !own.name.is(&name.text)) => {
                format!("{unit}({})", names(&[Ident::plain(column)]))
            }
            _ => names(std::slice::from_ref(name)),
        };
        let clauses = [
            (!elements.is_empty()).then(|| block(elements)),
            self.comment.as_ref().map(|comment| format!("COMMENT {}", quote_string(comment))),
            (!self.partition_by.is_empty()).then(|| {
                format!("PARTITIONED BY ({})", self.partition_by.iter().map(partition).collect::<Vec<_>>().join(", "))
            }),
            (!self.options.is_empty()).then(|| format!("WITH {}", block(options.collect()))),
        ];
        clauses.into_iter().flatten().collect::<Vec<_>>().join(" ")
    }
}

impl Modify {
    /// The hidden column with the number of a row's file.
    pub const FILE: &str = "#file";
    /// The hidden column with a row's number in its file.
    pub const ROW: &str = "#row";
}
