//! Refreshes that no statement asks for: of all active partitions of a table, and of the tables downstream.

use std::collections::HashSet;

use freshet_api::Result;
use freshet_table::Upkeep;

use super::{
    bind::Cut,
    job::{Request, Target},
    refresh::{Round, new_run},
};
use crate::{
    catalog::{
        TableRef,
        refreshes::{RefreshRun, Status, Trigger},
    },
    dynamic::{
        commit::commit_ledger,
        definition::{DynamicTable, Freshness},
        ledger::{Entry, Ledger},
        now_micros,
        scope::Scope,
    },
    engine::Session,
    pipeline::supervisor::count,
};

impl Session {
    /// One partition's failure does not hold up the others. Returns whether any refresh ran.
    pub(super) async fn refresh_active(
        &self,
        definition: &DynamicTable,
        trigger: Trigger,
        cut: &mut Cut,
    ) -> Result<bool> {
        let _turn = self.shared.triggers.turns.acquire().await;
        let (mut table, resource) =
            (self.open_dynamic(definition).await?, self.resource_named(&definition.scheduled_resource()?)?);
        let request = |target| Request {
            target,
            trigger,
            overwrite: false,
            mode: None,
            arguments: None,
            resource: resource.clone(),
        };
        let (ledger, whole) = (Ledger::read(&mut table).await?, new_run(definition));
        let mut round = Round { cut: std::mem::take(cut), ..Round::default() };
        let is_active = |entry: &&Entry| ledger.why_unscheduled(&entry.scope, definition).is_none();
        let active: Vec<_> = ledger.scopes().filter(is_active).map(|entry| entry.scope.clone()).collect();
        let is_outermost = |scope: &&Scope| !active.iter().any(|other| other != *scope && other.contains(scope));
        let mut scopes: Vec<_> = active.iter().filter(is_outermost).cloned().collect();
        let (mut has_run, mut outcome) = (false, Ok(()));
        if definition.parameters.is_empty() {
            let mut found = vec![Scope::default()];
            if !table.definition().partition_by.is_empty() {
                outcome = self.run_job(definition, request(Target::PartitionList), &mut round).await.map(drop);
                found = std::mem::take(&mut round.listed);
            }
            found.sort();
            scopes.extend(found.into_iter().filter(|scope| ledger.overlapping(scope).next().is_none()));
        }
        for scope in scopes {
            match self.run_job(definition, request(Target::Rows(scope)), &mut round).await {
                Ok(Some(run)) if run.status == Status::Waiting => {
                    tracing::warn!("{}: waiting: {}", run.name, run.error.unwrap_or_default());
                }
                Ok(Some(run)) => {
                    has_run = true;
                    if let Some(mode) = run.mode.filter(|_| run.rows_inserted + run.rows_deleted > 0) {
                        let name = run.partition.map_or(run.name.clone(), |own| format!("{} ({own})", run.name));
                        let (inserted, deleted) = (count(run.rows_inserted, "row"), run.rows_deleted);
                        tracing::info!("{name}: {} refresh, {inserted} inserted and {deleted} deleted", mode.name());
                    }
                }
                Ok(None) => {}
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        *cut = round.cut;
        if !round.idle.is_empty() {
            let mut upkeep = Upkeep::new(table.version(), false);
            let after = commit_ledger(&mut table, "REFRESH", &round.idle).await?;
            self.move_pins(&table, [&ledger, &after], cut).await?;
            upkeep.after_commit(&mut table).await;
            upkeep.wait().await;
        }
        // Runs that find a partition unchanged are not recorded, so one row stands for the whole round.
        if outcome.is_ok() && has_run && !table.definition().partition_by.is_empty() {
            let duration_ms = (now_micros() - whole.started_at_micros).max(0) as u64 / 1000;
            let whole = RefreshRun { trigger, duration_ms, computing_resource: resource.name.clone(), ..whole };
            self.warehouse.store.add_refresh(&definition.table_id, &whole)?;
        }
        outcome.map(|()| has_run)
    }

    /// Refreshes the `upstream` tables below `changed`, each after all those that it reads, and returns the first failure.
    pub(super) async fn cascade(&self, changed: &TableRef, mut cut: Cut) -> Result<()> {
        let graph = self.graph()?;
        let keys = |tables: &[TableRef]| tables.iter().map(TableRef::key).collect::<Vec<_>>();
        let followers = graph.iter().filter(|reader| reader.table.trigger() == Some(Freshness::Upstream));
        let mut others: Vec<_> = followers.map(|reader| (keys(reader.sources(self)), &reader.table)).collect();
        others.retain(|(_, table)| table.name.key() != changed.key());
        let (mut pending, mut reached) = (Vec::new(), vec![changed.key()]);
        while let Some(key) = reached.pop() {
            for follower in others.extract_if(.., |(sources, _)| sources.contains(&key)) {
                reached.push(follower.1.name.key());
                pending.push(follower);
            }
        }
        pending.sort_by_key(|(_, table)| table.name.key());
        let (mut refreshed, mut failed, mut outcome) = (HashSet::from([changed.key()]), HashSet::new(), Ok(()));
        cut.0.remove(&changed.key());
        let is_pending =
            |pending: &[(_, &DynamicTable)], key: &String| pending.iter().any(|(_, table)| table.name.key() == *key);
        while let Some(next) =
            pending.iter().position(|(sources, _)| !sources.iter().any(|key| is_pending(&pending, key)))
        {
            let (sources, table) = pending.remove(next);
            let key = table.name.key();
            if sources.iter().any(|source| failed.contains(source)) {
                failed.insert(key);
            } else if sources.iter().any(|source| refreshed.contains(source)) {
                let ran = self.refresh_active(table, Trigger::Upstream, &mut cut).await;
                cut.0.remove(&key);
                match ran {
                    Ok(has_run) => refreshed.extend(has_run.then_some(key)),
                    Err(error) => {
                        failed.insert(key);
                        outcome = outcome.and(Err(error));
                    }
                }
            }
        }
        outcome
    }
}
