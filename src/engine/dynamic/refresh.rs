//! `REFRESH` and `EXPLAIN REFRESH`.

use std::time::Instant;

use freshet_api::{Error, Result, options::units};

use super::{
    bind::{Cut, zone_of},
    job::{Job, Request, Target},
    status::runs_table,
};
use crate::{
    catalog::refreshes::{RefreshRun, Status, Trigger},
    dynamic::{
        commit::Idle,
        definition::{CASCADING, DynamicTable, REFRESH_MODE, REFRESH_OPTIONS, RESOURCE},
        modes::Mode,
        now_micros,
        resource::SERVERLESS,
        scope::{Partitioning, Scope},
    },
    engine::{Rows, Session, session::Report},
    query::parameters,
    sql::ast::Refresh,
};

/// The first columns of the history, after its id, are those that `REFRESH` returns.
const RETURNED_COLUMNS: std::ops::Range<usize> = 1..10;

pub(in crate::engine) fn refresh_columns() -> Result<arrow::datatypes::Fields> {
    Ok(runs_table(&[])?.schema_ref().fields()[RETURNED_COLUMNS].into())
}

/// What the jobs of one table share, and leave for its end.
#[derive(Default)]
pub(super) struct Round {
    pub cut: Cut,
    /// The partitions that the query has rows for.
    pub listed: Vec<Scope>,
    pub idle: Vec<Idle>,
}

impl Session {
    /// Unless it is `complete`, a statement may leave out its partition, and its parameters need not be set.
    async fn refresh_request(&self, statement: &Refresh, is_complete: bool) -> Result<(DynamicTable, Request, bool)> {
        let Refresh { name, overwrite, partition, options } = statement;
        let (definition, stored) = self.dynamic_named(name).await?;
        options.check_known(&[REFRESH_OPTIONS])?;
        let scope = match partition.is_none() && !is_complete {
            true => Ok(Scope::default()),
            false => Partitioning::of(&stored.definition).scope_of_clause(partition.as_deref(), &zone_of(&definition)?),
        };
        let scope = scope.map_err(|error| error.context(format_args!("cannot refresh `{name}`")).at(name.span()))?;
        let arguments = self.settings.arguments();
        if let Some(key) = definition.parameters.iter().find(|key| is_complete && !arguments.contains_key(*key)) {
            return Err(parameters::unset(key).at(name.span()));
        }
        let resource = options.text(&RESOURCE)?.or(definition.settings()?.resource).or(self.resource.clone());
        let resource = self.resource_named(resource.as_deref().unwrap_or(SERVERLESS));
        let request = Request {
            target: Target::Rows(scope),
            trigger: Trigger::Manual,
            overwrite: *overwrite,
            mode: options.optional(&REFRESH_MODE, |text| units::choice(text, &Mode::CHOICES))?,
            arguments: Some(arguments),
            resource: resource.map_err(|error| error.at(options.span_of(&RESOURCE)))?,
        };
        Ok((definition, request, options.required(&CASCADING, units::flag)?))
    }

    pub(super) async fn refresh(&self, statement: &Refresh) -> Result<Rows> {
        let ((definition, request, cascades), mut round) =
            (self.refresh_request(statement, true).await?, Round::default());
        let run = self.run_job(&definition, request, &mut round).await?;
        let run = run.ok_or_else(|| Error::internal("a manual refresh that did not run"))?;
        let row = runs_table(&[run])?.project(&RETURNED_COLUMNS.collect::<Vec<_>>())?;
        // The refresh itself stands, so its row comes before the failure of a table downstream.
        let cascade = if cascades { self.trigger_downstream(definition.name, round.cut).await } else { Ok(()) };
        Ok(Rows::of_batch(row).followed_by(cascade))
    }

    /// Runs a job on its resource, and records it. Returns its run, unless it was not due.
    pub(super) async fn run_job(
        &self,
        definition: &DynamicTable,
        request: Request,
        round: &mut Round,
    ) -> Result<Option<RefreshRun>> {
        let (started, resource) = (Instant::now(), request.resource.clone());
        let is_recorded = request.target != Target::PartitionList;
        let mut job = Job::new(self, definition, request, std::mem::take(&mut round.cut), new_run(definition));
        let work = Box::pin(async move { (job.run().await, job) });
        let (outcome, Job { cut, mut run, listed, idle, .. }) = resource.run(work).await?;
        let is_idle = idle.is_some();
        round.listed.extend(listed);
        round.idle.extend(idle.filter(|idle| idle.earlier.sources != idle.next.sources));
        (round.cut, run.duration_ms) = (cut, started.elapsed().as_millis() as u64);
        let outcome = outcome.map_err(Error::without_span);
        if let Err(error) = &outcome {
            run.error = Some(error.message());
            run.status = if run.status == Status::Waiting { Status::Waiting } else { Status::Failed };
        }
        // A statement that was refused has told its user, and changes nothing.
        let is_news = match &outcome {
            Ok(()) => is_recorded && run.mode.is_some() && !is_idle,
            Err(_) => run.mode.is_some() || run.trigger != Trigger::Manual,
        };
        if is_news && self.shared.is_daemon {
            self.shared.triggers.count(definition, &run, started.elapsed());
        }
        if is_news && let Err(error) = self.warehouse.store.add_refresh(&definition.table_id, &run) {
            tracing::warn!("{}: the refresh is missing from the history: {}", run.name, error.message());
        }
        let what =
            format!("`{}`{}", run.name, run.partition.as_ref().map(|own| format!(" ({own})")).unwrap_or_default());
        match outcome {
            Err(_) if run.status == Status::Waiting && run.trigger != Trigger::Manual => Ok(Some(run)),
            Err(error) => Err(error.context(format_args!("cannot refresh {what}"))),
            Ok(()) => Ok(run.mode.is_some().then_some(run)),
        }
    }

    pub(super) async fn explain_refresh(&self, statement: &Refresh, is_complete: bool) -> Result<Rows> {
        let (definition, request, _) = self.refresh_request(statement, is_complete).await?;
        let mut report = Report::default();
        report.add("dynamic table", &definition.name);
        report.add("computing resource", &request.resource.name);
        let mut job = Job::new(self, &definition, request, Cut::default(), new_run(&definition));
        job.explain(&mut report).await.map_err(Error::without_span)?;
        Ok(report.into_rows())
    }
}

pub(super) fn new_run(definition: &DynamicTable) -> RefreshRun {
    RefreshRun {
        id: 0,
        name: definition.name.to_string(),
        partition: None,
        mode: None,
        reason: None,
        rows_inserted: 0,
        rows_deleted: 0,
        rows_read: 0,
        duration_ms: 0,
        computing_resource: String::new(),
        trigger: Trigger::Manual,
        status: Status::Succeeded,
        error: None,
        started_at_micros: now_micros(),
    }
}
