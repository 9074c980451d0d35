//! One refresh of one scope: it decides what to do, does it, and commits it.

mod branches;
mod decide;
mod execute;
mod histories;

use std::sync::Arc;

use freshet_api::Result;
use freshet_table::{Table, Upkeep};

use self::decide::Decision;
use super::{DEFINITION_LOCK, bind::Cut};
use crate::{
    catalog::refreshes::{RefreshRun, Trigger},
    dynamic::{
        commit::Idle,
        definition::DynamicTable,
        ledger::{Ledger, PARTITION_LIST},
        modes::Mode,
        resource::Resource,
        scope::{self, Partitioning, Scope},
    },
    engine::{Session, session::Report},
    query::parameters::Arguments,
};

#[derive(Clone, PartialEq)]
pub(super) enum Target {
    Rows(Scope),
    /// Finds the partitions that the query has rows for, and writes none.
    PartitionList,
}

pub(super) struct Request {
    pub target: Target,
    pub trigger: Trigger,
    pub overwrite: bool,
    pub mode: Option<Mode>,
    /// Without any, those that the scope remembers count.
    pub arguments: Option<Arguments>,
    pub resource: Arc<Resource>,
}

pub(super) struct Job {
    session: Session,
    definition: DynamicTable,
    request: Request,
    scope: Scope,
    /// That of its entry in the ledger.
    key: String,
    pub cut: Cut,
    pub run: RefreshRun,
    pub listed: Vec<Scope>,
    /// Set by a scheduled run of a partition that nothing has happened to, in place of a commit.
    pub idle: Option<Idle>,
}

impl Job {
    pub fn new(session: &Session, definition: &DynamicTable, request: Request, cut: Cut, run: RefreshRun) -> Self {
        let (key, scope) = match &request.target {
            Target::Rows(scope) => (scope.key(), scope.clone()),
            Target::PartitionList => (PARTITION_LIST.into(), Scope::default()),
        };
        let run = RefreshRun { trigger: request.trigger, computing_resource: request.resource.name.clone(), ..run };
        let (session, definition) = (session.clone(), definition.clone());
        Self { session, definition, request, scope, key, cut, run, listed: Vec::new(), idle: None }
    }

    fn is_manual(&self) -> bool {
        self.request.trigger == Trigger::Manual
    }

    pub async fn run(&mut self) -> Result<()> {
        let mut table = self.session.open_dynamic(&self.definition).await?;
        self.run.partition = Partitioning::of(&table.definition()).show(&self.scope);
        let locks = match self.request.target {
            Target::Rows(_) => self.scope.lock(&table).await?,
            Target::PartitionList => vec![scope::lock(&table, PARTITION_LIST, false).await?],
        };
        let mut upkeep = Upkeep::new(table.version(), false);
        loop {
            table.hold().await?;
            let ledger = Ledger::read(&mut table).await?;
            // It may have changed while this job waited.
            self.definition = self.session.current_definition(&self.definition)?;
            let is_off = self.definition.trigger().is_none()
                || (self.request.target != Target::PartitionList
                    && ledger.why_unscheduled(&self.scope, &self.definition).is_some());
            if is_off && !self.is_manual() {
                self.run.mode = None;
                return Ok(());
            }
            let mut opened = self.open_query(Some(&ledger)).await?;
            if self.is_up_to_date(&mut opened, table.columns(), &ledger).await? {
                (self.run.mode, self.run.reason) = (Some(Mode::Incremental), None);
                break;
            }
            let mut decision = self.decide(opened, &table.definition(), Some(&ledger), true).await?;
            if self.attempt(&mut table, &ledger, &mut decision).await? {
                break;
            }
        }
        drop(locks);
        upkeep.after_commit(&mut table).await;
        upkeep.wait().await;
        Ok(())
    }

    /// Returns `false` if what it rested on has changed meanwhile.
    async fn attempt(&mut self, table: &mut Table, ledger: &Ledger, decision: &mut Decision) -> Result<bool> {
        let committed = loop {
            let is_incremental = decision.reason.is_none();
            self.run.mode = Some(if is_incremental { Mode::Incremental } else { Mode::Full });
            self.run.reason.clone_from(&decision.reason);
            let committed = match self.compute(table, ledger, decision).await {
                Ok(Some(update)) => update.commit(table).await,
                Ok(None) => return Ok(true),
                Err(error) => Err(error),
            };
            match committed {
                Err(error) if is_incremental && error.is_missing_file() => {
                    decision.reason = Some(format!("a source's history, or the state, is lost: {}", error.message()));
                }
                // A join's condition meets rows that never stood together, so it can fail where the query would not.
                Err(error) if is_incremental && !error.is_transient() => {
                    decision.reason = Some(format!("the incremental run failed: {}", error.message()));
                }
                Err(error) if error.is_out_of_memory() && decision.bound.planner.join_by_sorting() => {}
                committed => break committed?,
            }
        };
        let Some(committed) = committed else { return Ok(false) };
        self.run.rows_deleted = committed.removed;
        let noted = self.note_sources(table, [ledger, &committed.ledger], decision);
        if let (Err(error), ()) = futures::join!(noted, committed.remove_garbage()) {
            tracing::warn!("{}: {}", self.run.name, error.message());
        }
        Ok(true)
    }

    /// Moves the pins, and notes the columns that `*` now stands for. Without either, a later refresh is at worst full.
    async fn note_sources(&self, table: &Table, ledgers: [&Ledger; 2], decision: &Decision) -> Result<()> {
        self.session.move_pins(table, ledgers, &self.cut).await?;
        if decision.bound.source_columns != self.definition.source_columns {
            let _lock = scope::lock_firmly(table, DEFINITION_LOCK).await?;
            let current = self.session.current_definition(&self.definition)?;
            if current.statement.text == self.definition.statement.text {
                let source_columns = decision.bound.source_columns.clone();
                self.session.warehouse.store.put_dynamic_table(&DynamicTable { source_columns, ..current })?;
            }
        }
        Ok(())
    }

    pub async fn explain(&mut self, report: &mut Report) -> Result<()> {
        let stored = self.session.warehouse.open_table(&self.definition.name).await?;
        let (definition, table) = stored.map(|stored| (stored.definition, stored.table)).unwrap_or_default();
        let ledger = match table {
            Some(mut table) => Some(Ledger::read(&mut table).await?),
            None => None,
        };
        let opened = self.open_query(ledger.as_ref()).await?;
        let decision = self.decide(opened, &definition, ledger.as_ref(), false).await?;
        report.add("refresh mode", decision.mode.name());
        if self.scope.0.is_empty() == definition.partition_by.is_empty() {
            report.add("next refresh", decision.reason.as_ref().map_or(Mode::Incremental, |_| Mode::Full).name());
            decision.reason.iter().for_each(|reason| report.add("reason", reason));
        } else {
            self.definition.reason.iter().for_each(|reason| report.add("reason", reason));
        }
        for source in &decision.sources {
            let changed = source.earlier.as_ref().map(|(earlier, changes)| {
                format!(", {} changed rows since version {}", changes.row_count(), earlier.version())
            });
            let (name, version) = (source.table.name(), source.table.version());
            report.add("source", format!("{name} at version {version}{}", changed.unwrap_or_default()));
        }
        if let Some((root, entry)) = decision.root.as_ref().zip(ledger.as_ref().and_then(|all| all.entry(&self.key))) {
            let indexes = root.describe_indexes(&entry.state).into_iter().filter(|_| decision.reason.is_none());
            indexes.for_each(|index| report.add("index", index));
        }
        match &decision.root {
            Some(root) => report.add_plan(&root.describe(&decision.bound.source_names())),
            None => report.add_plan(&decision.optimized.display_indent().to_string()),
        }
        Ok(())
    }
}
