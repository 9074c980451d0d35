//! The system tables about dynamic tables, and `DESCRIBE DYNAMIC TABLE`.

use arrow::array::RecordBatch;
use freshet_api::{
    Result,
    options::secrets,
    types::{quote_name, render::Renderer},
};
use freshet_table::Definition;
use serde::Serialize;

use crate::{
    catalog::{
        TableRef,
        refreshes::{RefreshRun, Status},
    },
    dynamic::{
        definition::{DynamicTable, FRESHNESS},
        ledger::{Entry, Ledger},
        modes::Mode,
        now_micros,
        scope::{Partitioning, Scope},
    },
    engine::{
        Rows, Session,
        inspect::{
            show::spec_of,
            system::{instants, numbers, table, texts},
        },
        session::Report,
    },
    sql::ast::{Name, TableSpec},
    timing::Timing,
};

struct Standing {
    definition: DynamicTable,
    stored: Definition,
    /// Each with why it is off the schedule.
    scopes: Vec<(Entry, Option<&'static str>)>,
    last_runs: Vec<RefreshRun>,
    /// Why its files cannot be read.
    damage: Option<String>,
    /// When its schedule last saw that it needs no refresh.
    found_idle_at: Option<i64>,
}

/// The refreshes of one table in this process.
#[derive(Clone)]
pub(crate) struct RefreshCounts {
    pub timing: Timing,
    pub failures: u64,
    pub rows_inserted: u64,
    pub rows_deleted: u64,
}

impl RefreshCounts {
    pub(super) fn new(table: &str) -> Self {
        let timing = Timing::new("freshet_refresh_seconds", "How long its refreshes took.", ("table", table));
        Self { timing, failures: 0, rows_inserted: 0, rows_deleted: 0 }
    }

    pub(super) fn add(&mut self, run: &RefreshRun, took: std::time::Duration) {
        self.timing.record(took);
        self.failures += u64::from(run.status == Status::Failed);
        if run.status == Status::Succeeded {
            self.rows_inserted += run.rows_inserted;
            self.rows_deleted += run.rows_deleted;
        }
    }
}

/// A dynamic table, for monitors.
pub(crate) struct DynamicOverview {
    pub definition: DynamicTable,
    pub mode: Mode,
    pub status: &'static str,
    pub error: Option<String>,
    pub partitioned_by: Vec<String>,
    pub sources: Vec<TableRef>,
    pub last_refresh_micros: Option<i64>,
    pub counts: RefreshCounts,
}

fn word(value: impl Serialize) -> Option<String> {
    serde_json::to_value(value).ok()?.as_str().map(String::from)
}

fn joined(items: impl IntoIterator<Item = impl ToString>) -> Option<String> {
    Some(items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")).filter(|text| !text.is_empty())
}

pub(in crate::engine) fn runs_table(runs: &[RefreshRun]) -> Result<RecordBatch> {
    table([
        ("id", numbers(runs, |run| Some(run.id as u64))),
        ("name", texts(runs, |run| Some(run.name.clone()))),
        ("partition", texts(runs, |run| run.partition.clone())),
        ("mode", texts(runs, |run| word(run.mode))),
        ("reason", texts(runs, |run| run.reason.clone())),
        ("rows_inserted", numbers(runs, |run| Some(run.rows_inserted))),
        ("rows_deleted", numbers(runs, |run| Some(run.rows_deleted))),
        ("rows_read", numbers(runs, |run| Some(run.rows_read))),
        ("duration_ms", numbers(runs, |run| Some(run.duration_ms))),
        ("computing_resource", texts(runs, |run| Some(run.computing_resource.clone()))),
        ("trigger", texts(runs, |run| word(run.trigger))),
        ("status", texts(runs, |run| word(run.status))),
        ("error", texts(runs, |run| run.error.clone())),
        ("started_at", instants(runs, |run| Some(run.started_at_micros))),
    ])
}

impl Standing {
    /// The last run that failed or waited, unless one that covers its partition has succeeded since.
    fn trouble(&self) -> Option<&RefreshRun> {
        let covers = |later: &RefreshRun, run: &RefreshRun| match (&later.partition, &run.partition) {
            (Some(outer), Some(inner)) => inner.starts_with(&format!("{outer}, ")),
            _ => false,
        };
        let successes = || self.last_runs.iter().filter(|run| run.status == Status::Succeeded);
        let is_mended = |run: &RefreshRun| successes().any(|later| later.id > run.id && covers(later, run));
        self.last_runs.iter().rfind(|run| run.status != Status::Succeeded && !is_mended(run))
    }

    fn status(&self) -> &'static str {
        match self.trouble().map(|run| run.status) {
            _ if self.definition.is_suspended => "suspended",
            _ if self.damage.is_some() => "failing",
            Some(Status::Failed) => "failing",
            _ if self.scopes.iter().any(|(entry, _)| entry.is_held) => "held",
            Some(_) => "waiting",
            None if self.definition.trigger().is_some() => "scheduled",
            None => "manual",
        }
    }

    /// When a scope was last found to match its sources. A run that changes nothing is only in the history.
    fn checked_at(&self, (entry, why_unscheduled): &(Entry, Option<&str>)) -> Option<i64> {
        let partition = Partitioning::of(&self.stored).show(&entry.scope);
        let covers =
            |run: &&RefreshRun| run.partition == partition || (run.partition.is_none() && why_unscheduled.is_none());
        let runs = self.last_runs.iter().filter(covers).filter(|run| run.status == Status::Succeeded);
        let checks =
            runs.map(|run| run.started_at_micros).chain(self.found_idle_at.filter(|_| why_unscheduled.is_none()));
        entry.refreshed_at_micros.map(|at| checks.fold(at, i64::max))
    }

    fn last_refresh(&self) -> Option<i64> {
        self.scopes.iter().filter_map(|scope| self.checked_at(scope)).max()
    }

    fn mode(&self) -> Mode {
        let whole = self.scopes.iter().find(|(entry, _)| entry.scope == Scope::default());
        whole.and_then(|(entry, _)| entry.fixed_mode(&self.definition)).unwrap_or(self.definition.mode)
    }

    fn error(&self) -> Option<String> {
        self.damage.clone().or_else(|| self.trouble()?.error.clone())
    }
}

fn tables_table(rows: &[Standing]) -> Result<RecordBatch> {
    table([
        ("name", texts(rows, |row| Some(row.definition.name.to_string()))),
        ("refresh_mode", texts(rows, |row| word(row.mode()))),
        ("reason", texts(rows, |row| row.definition.reason.clone())),
        ("freshness", texts(rows, |row| row.definition.options.entry(FRESHNESS.key).map(|entry| entry.value.clone()))),
        ("status", texts(rows, |row| Some(row.status()))),
        ("error", texts(rows, Standing::error)),
        ("partitioned_by", texts(rows, |row| joined(&row.stored.partition_by))),
        ("parameters", texts(rows, |row| joined(&row.definition.parameters))),
        ("computing_resource", texts(rows, |row| row.definition.scheduled_resource().ok())),
        ("last_refresh", instants(rows, Standing::last_refresh)),
    ])
}

impl Session {
    /// One damaged table must not hide the others.
    async fn standing(&self, definition: DynamicTable) -> Result<Standing> {
        let last_runs = self.warehouse.store.last_refreshes(&definition.table_id)?;
        let mark = self.warehouse.folder(&definition.name).ok().map(|folder| folder.join(super::schedule::CHECKED));
        let marked = mark.and_then(|mark| mark.metadata().and_then(|about| about.modified()).ok());
        let found_idle_at = marked.map(|at| chrono::DateTime::<chrono::Utc>::from(at).timestamp_micros());
        let mut standing = Standing {
            definition,
            stored: Definition::default(),
            scopes: Vec::new(),
            last_runs,
            damage: None,
            found_idle_at,
        };
        let read = async {
            let mut table = self.open_dynamic(&standing.definition).await?;
            let ledger = Ledger::read(&mut table).await?;
            let scope = |entry: &Entry| (entry.clone(), ledger.why_unscheduled(&entry.scope, &standing.definition));
            Ok::<_, freshet_api::Error>((table.definition(), ledger.scopes().map(scope).collect()))
        };
        match read.await {
            Ok(read) => (standing.stored, standing.scopes) = read,
            Err(error) => standing.damage = Some(error.message()).filter(|_| !self.warehouse.is_rehearsal()),
        }
        Ok(standing)
    }

    async fn standings(&self) -> Result<Vec<Standing>> {
        let mut all = Vec::new();
        for definition in self.warehouse.store.dynamic_tables()? {
            all.push(self.standing(definition).await?);
        }
        Ok(all)
    }

    pub(crate) async fn dynamic_overviews(&self) -> Result<Vec<DynamicOverview>> {
        let mut overviews = Vec::new();
        for reader in self.graph()?.iter() {
            let (definition, sources) = (reader.table.clone(), reader.sources(self).to_vec());
            let counts = self.shared.triggers.counts.lock().get(&definition.table_id).cloned();
            let standing = self.standing(definition).await?;
            overviews.push(DynamicOverview {
                mode: standing.mode(),
                status: standing.status(),
                error: standing.error(),
                last_refresh_micros: standing.last_refresh(),
                counts: counts.unwrap_or_else(|| RefreshCounts::new(&standing.definition.name.to_string())),
                partitioned_by: standing.stored.partition_by,
                definition: standing.definition,
                sources,
            });
        }
        Ok(overviews)
    }

    pub(in crate::engine) async fn dynamic_tables_rows(&self) -> Result<RecordBatch> {
        tables_table(&self.standings().await?)
    }

    pub(in crate::engine) async fn dynamic_partitions_rows(&self) -> Result<RecordBatch> {
        let tables = self.standings().await?;
        let rows: Vec<_> =
            tables.iter().flat_map(|table| table.scopes.iter().map(move |scope| (table, &scope.0, scope))).collect();
        let versions = |entry: &Entry| {
            let versions = entry.sources.iter().map(|source| (source.name.to_string(), source.version.into()));
            serde_json::Value::Object(versions.collect()).to_string()
        };
        let age = |at: i64| (now_micros() - at).max(0) as u64 / 1000;
        table([
            ("name", texts(&rows, |(table, ..)| Some(table.definition.name.to_string()))),
            ("partition", texts(&rows, |(table, entry, _)| Partitioning::of(&table.stored).show(&entry.scope))),
            ("parameters", texts(&rows, |(_, entry, _)| serde_json::to_string(&entry.arguments).ok())),
            (
                "mode",
                texts(&rows, |(table, entry, _)| {
                    word(entry.fixed_mode(&table.definition).unwrap_or(table.definition.mode))
                }),
            ),
            ("status", texts(&rows, |(.., (_, why))| Some(why.unwrap_or("active")))),
            ("source_versions", texts(&rows, |(_, entry, _)| Some(versions(entry)))),
            ("last_refresh", instants(&rows, |(table, _, scope)| table.checked_at(scope))),
            ("staleness_ms", numbers(&rows, |(table, _, scope)| table.checked_at(scope).map(age))),
            ("state_bytes", numbers(&rows, |(_, entry, _)| Some(entry.state.size()))),
        ])
    }

    pub(super) async fn describe_dynamic(&self, name: &Name) -> Result<Rows> {
        let ((definition, stored), mut report) = (self.dynamic_named(name).await?, Report::default());
        let (sources, query) = (self.sources_of(&definition), self.recall_query(&definition)?.1);
        let row = tables_table(&[self.standing(definition).await?])?;
        for (field, value) in row.schema_ref().fields().iter().zip(row.columns()) {
            Renderer::new(value)?.text(0)?.into_iter().for_each(|text| report.add(field.name(), text));
        }
        report.add_columns(&stored.definition.columns);
        let sources: std::collections::BTreeSet<_> = sources.iter().map(TableRef::to_string).collect();
        sources.iter().for_each(|source| report.add("source", source));
        report.add("query", secrets::mask(&query.text()));
        Ok(report.into_rows())
    }

    /// The statement that would make a table as it is now, if it is a dynamic one. `quoted` is its name there.
    pub(in crate::engine) async fn dynamic_statement(&self, name: &Name, quoted: &str) -> Result<Option<String>> {
        let Ok((definition, stored)) = self.dynamic_named(name).await else { return Ok(None) };
        let spec = spec_of(&stored.definition);
        let clauses =
            TableSpec { columns: Vec::new(), options: definition.options.overridden_by(&spec.options), ..spec }
                .to_sql();
        let columns =
            joined(definition.column_names.iter().map(|name| quote_name(name))).map(|names| format!("({names})"));
        let query = secrets::mask(&self.recall_query(&definition)?.1.text());
        let parts =
            [format!("CREATE DYNAMIC TABLE {quoted}"), columns.unwrap_or_default(), clauses, format!("AS {query}")];
        Ok(Some(parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(" ")))
    }
}
