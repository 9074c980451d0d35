//! Whether a refresh can go on from the last one, and if not, why.

use std::sync::Arc;

use arrow::datatypes::Fields;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use freshet_api::{Error, Result, types};
use freshet_table::Definition;

use super::{Job, Target, histories::Histories};
use crate::{
    dynamic::{
        ledger::{Entry, Ledger, query_digest},
        modes::Mode,
        now_micros,
        origins::{Origin, SourceVersion},
        scope::{Partitioning, Scope},
    },
    engine::{
        Session,
        dynamic::bind::{Bound, Cut, Pinned},
    },
    incremental::{Indexing, MANY_ROWS, Node, Source, plans},
    pipeline::note::digest,
    query::{column, explain, parameters},
    sql::Query,
};

pub(super) struct Decision {
    pub bound: Bound,
    pub optimized: LogicalPlan,
    /// The scope's mode from now on.
    pub mode: Mode,
    /// `None` where no state is kept.
    pub root: Option<Arc<Node>>,
    pub sources: Vec<Source>,
    /// The scope's next entry, but for its state.
    pub entry: Entry,
    /// Why this run is full, if it is.
    pub reason: Option<String>,
}

/// A table's query, with its sources at the versions that are to be read.
pub(super) struct Opened {
    session: Session,
    query: Query,
    cut: Cut,
}

impl Job {
    pub(super) async fn open_query(&mut self, ledger: Option<&Ledger>) -> Result<Opened> {
        let (session, query) = self.session.recall_query(&self.definition)?;
        let cut = self.pin_sources(&session, &query, ledger.and_then(|ledger| ledger.entry(&self.key))).await?;
        Ok(Opened { session, query, cut })
    }

    /// Whether the whole table was last refreshed incrementally, by this very definition and from these very versions.
    /// Planning would then take most of the run, to find nothing to do. It is left to settle any doubt.
    pub(super) async fn is_up_to_date(
        &self,
        Opened { session, query, cut }: &mut Opened,
        columns: &Fields,
        ledger: &Ledger,
    ) -> Result<bool> {
        let Some(earlier) = ledger.entry(&self.key).filter(|earlier| earlier.fixed.is_none()) else { return Ok(false) };
        let (request, definition) = (&self.request, &self.definition);
        let is_plain = request.target == Target::Rows(Scope::default())
            && request.mode.is_none()
            && request.resource.cluster.is_none()
            && definition.mode == Mode::Incremental
            && definition.parameters.is_empty()
            && definition.settings()?.indexing == Indexing::Auto
            && earlier.definition == Some(definition.digest(&definition.source_columns, columns)?)
            && query.tables.iter().all(|table| table.view.is_none());
        let version = |pinned: &Pinned| SourceVersion::of(&pinned.name, &pinned.table);
        let is_unmoved = |then: &SourceVersion| cut.0.get(&then.name.key()).is_some_and(|now| version(now) == *then);
        if !is_plain || !earlier.sources.iter().all(is_unmoved) {
            return Ok(false);
        }
        for used in query.leaves() {
            if !session.source(used, cut).await?.is_ok_and(|now| earlier.sources.contains(&version(&now))) {
                return Ok(false);
            }
        }
        let next = Entry { query: query_digest(definition.revision, query), ..Entry::default() };
        Ok(self.why_not_from(Some(earlier), &next).is_none())
    }

    /// Unless it `is_run`, parameters may be unset.
    pub(super) async fn decide(
        &mut self,
        Opened { session, query, mut cut }: Opened,
        table: &Definition,
        ledger: Option<&Ledger>,
        is_run: bool,
    ) -> Result<Decision> {
        let earlier = ledger.and_then(|ledger| ledger.entry(&self.key));
        let refreshed = earlier.filter(|entry| entry.refreshed_at_micros.is_some());
        let fixed = earlier.and_then(|entry| entry.fixed_mode(&self.definition));
        let mode = match self.request.mode {
            Some(asked) if refreshed.is_none() && !self.scope.0.is_empty() => asked,
            asked => fixed.unwrap_or(self.definition.mode).after(asked, self.request.overwrite)?,
        };
        let mut arguments =
            self.request.arguments.clone().or(earlier.map(|entry| entry.arguments.clone())).unwrap_or_default();
        let histories = Histories::start(&cut, earlier.filter(|entry| entry.plan.is_some() && !self.request.overwrite));
        let bound =
            session.bind_dynamic(&self.definition, &query, &arguments, &self.request.resource, &mut cut).await?;
        arguments.retain(|key, _| bound.parameters.contains(key));
        if let Some(key) = bound.parameters.iter().find(|key| is_run && !arguments.contains_key(*key)) {
            return Err(parameters::unset(key));
        }
        let partitioning = Partitioning::under(table, &bound.columns)?;
        partitioning.check_arguments(&self.scope, (&bound.planner, &bound.plan), &arguments)?;
        ledger.filter(|_| is_run).map_or(Ok(()), |ledger| self.check_others_keep_values(table, &bound, ledger))?;
        let optimized = bound.planner.optimize(&self.restricted(&bound, &partitioning)?, &query)?;
        let (root, obstacle) = match (mode != Mode::Full).then(|| bound.lower(&optimized)) {
            None => (None, self.definition.reason.clone().or(Some("the refresh mode is full".into()))),
            Some(Ok(root)) => (Some(root), None),
            Some(Err(reason)) if self.request.mode.is_some() => {
                return Err(Error::new(format!("the query cannot be refreshed incrementally: {}", reason.message()))
                    .hint("leave refresh_mode out"));
            }
            Some(Err(reason)) => (None, Some(reason.message())),
        };
        let (now, versions) = (now_micros(), bound.versions());
        let own = versions.iter().cloned().map(Origin::from);
        let entry = Entry {
            scope: self.scope.clone(),
            arguments,
            query: query_digest(self.definition.revision, &query),
            definition: Some(self.definition.digest(&bound.source_columns, &bound.columns)?),
            plan: root.as_ref().map(|root| digest(&root.signature(&bound.source_names()))),
            origins: bound.sources.iter().flat_map(|source| source.origins.0.values().cloned()).chain(own).collect(),
            sources: versions,
            fixed: self.request.mode.or(fixed).map(|mode| (mode, self.definition.epoch)),
            activated_at_micros: earlier.filter(|_| !self.is_manual()).map_or(now, |entry| entry.activated_at_micros),
            refreshed_at_micros: Some(now),
            ..Entry::default()
        };
        let mut sources = Vec::new();
        for source in &bound.sources {
            sources.push(Source::new(source.table.clone()).await?);
        }
        let mut decision = Decision { bound, optimized, mode, root, sources, entry, reason: obstacle };
        if decision.reason.is_none() {
            let has_part = ledger.is_some_and(|ledger| {
                ledger.overlapping(&self.scope).any(|other| other.scope.0.len() > self.scope.0.len())
            });
            decision.reason = match (self.why_not_from(earlier, &decision.entry), earlier) {
                (None, Some(earlier)) => self.find_changes(&mut decision, earlier, table, histories).await?,
                (_, None) if has_part => Some("its parts were refreshed on their own".into()),
                (reason, _) => reason,
            };
        }
        Ok(decision)
    }

    /// A column that the query no longer gives goes from all partitions. That must have been asked for, unless this
    /// round is about to recompute the others too.
    fn check_others_keep_values(&self, table: &Definition, bound: &Bound, ledger: &Ledger) -> Result<()> {
        let is_lost = |name: &&String| {
            types::find(&bound.columns, name).is_none() && !types::has_name(&self.definition.released_columns, name)
        };
        let stays = |other: &Entry| {
            !self.scope.contains(&other.scope)
                && (self.is_manual() || ledger.why_unscheduled(&other.scope, &self.definition).is_some())
        };
        match table.columns.iter().map(|column| column.name()).find(is_lost) {
            Some(lost) if ledger.scopes().any(stays) => Err(Error::new(format!(
                "the query no longer gives the column `{lost}`, whose values the other partitions would lose"
            ))
            .hint("ALTER DYNAMIC TABLE .. AS a query that gives it; or the same query, to have it removed from all")),
            _ => Ok(()),
        }
    }

    /// A query that reads parameters answers for its rows itself, and any other is cut down to the scope.
    fn restricted(&self, bound: &Bound, partitioning: &Partitioning) -> Result<LogicalPlan> {
        let plan = bound.plan.clone();
        match self.request.target {
            Target::PartitionList => {
                let values = plans::project(plan, partitioning.0.iter().map(|field| column(field.name())))?;
                LogicalPlanBuilder::from(values).distinct().and_then(LogicalPlanBuilder::build).map_err(explain)
            }
            _ if self.scope.0.is_empty() || !bound.parameters.is_empty() => Ok(plan),
            _ => plans::filter(plan, partitioning.condition(&self.scope)?),
        }
    }

    fn why_not_from(&self, earlier: Option<&Entry>, next: &Entry) -> Option<String> {
        let reason = match earlier {
            _ if self.request.overwrite => "REFRESH OVERWRITE",
            Some(earlier) if earlier.is_held => "its rows were changed by another statement",
            None => "it is the first refresh",
            Some(Entry { spoiled: Some(why), .. }) => why,
            Some(earlier) if earlier.query != next.query => "the query has changed",
            Some(earlier) if earlier.plan.is_none() => "the last refresh kept no state",
            Some(earlier) => {
                let changed = next.arguments.iter().find(|(key, value)| earlier.arguments.get(*key) != Some(value));
                return changed.map(|(key, _)| format!("the parameter '{key}' has changed"));
            }
        };
        Some(reason.into())
    }

    /// Gives each source its changes, or returns why they do not lead from the last result to the next.
    async fn find_changes(
        &self,
        decision: &mut Decision,
        earlier: &Entry,
        table: &Definition,
        mut histories: Histories,
    ) -> Result<Option<String>> {
        let mut changed = 0;
        for (number, (source, now)) in decision.sources.iter_mut().zip(&decision.entry.sources).enumerate() {
            let name = &now.name;
            let Some(then) = earlier.sources.iter().find(|then| then.id == now.id && then.version <= now.version)
            else {
                return Ok(Some(format!("the source `{name}` was replaced")));
            };
            if then.version == now.version {
                continue;
            }
            let Some((old, changes)) = histories.since(&source.table, then.version).await? else {
                return Ok(Some(format!("the history of `{name}` no longer reaches back to version {}", then.version)));
            };
            let read = decision.root.as_ref().map(|root| root.columns_read(number)).unwrap_or_default();
            if let Some(column) = read.iter().find(|column| types::has_name(&changes.altered, column.name())) {
                return Ok(Some(format!("the column `{}` of `{name}` was retyped or replaced", column.name())));
            }
            changed += changes.without_copies();
            source.earlier = Some((old, changes));
        }
        if earlier.plan != decision.entry.plan || types::relaxed(&table.columns) != decision.bound.columns {
            return Ok(Some("the plan of the query has changed".into()));
        }
        // Under `auto`, a large change of more rows than the sources hold is not worth following.
        if changed <= MANY_ROWS || self.definition.settings()?.mode.is_some() || decision.entry.fixed.is_some() {
            return Ok(None);
        }
        let total: u64 = decision.sources.iter().map(|source| source.row_count).sum();
        Ok((changed >= total)
            .then(|| format!("{changed} rows changed, and the sources hold {total}, so recomputing is cheaper")))
    }
}
