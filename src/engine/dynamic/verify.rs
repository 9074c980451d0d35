//! `VERIFY TABLE`: the stored rows against the query, run from scratch at the versions that they were computed from.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, AsArray, RecordBatch},
    compute::cast,
    datatypes::{DataType, Float64Type},
};
use datafusion::{
    functions_aggregate::sum::sum,
    logical_expr::{LogicalPlan, lit},
};
use freshet_api::{Error, Result, types};
use freshet_table::Table;

use super::bind::{Cut, Pinned};
use crate::{
    dynamic::{
        definition::DynamicTable,
        ledger::{Entry, Ledger},
        scope::Partitioning,
    },
    engine::{Rows, Session, pipelines::verify_mirror::verdict},
    incremental::{
        Runner,
        plans::{self, WEIGHT, column},
        weights,
    },
    scan::StoredScan,
    sql::ast::Name,
};

/// A sum of floats depends on the order of its terms, so two runs of one query can differ by this share.
const TOLERANCE: f64 = 1e-9;

impl Session {
    pub(super) async fn verify(&self, name: &Name) -> Result<Option<Rows>> {
        let (table, stored) = self.stored(name).await?;
        let Some(definition) = self.dynamic_definition(&table, stored.table.as_ref())? else {
            return self.verify_mirror(&table).await.map_err(|error| error.at(name.span()));
        };
        let Some(mut own) = stored.table.filter(|_| !self.warehouse.is_rehearsal()) else { return Ok(None) };
        own.hold().await?;
        let (ledger, mut totals) = (Ledger::read(&mut own).await?, [0, 0]);
        if ledger.scopes().next().is_none() && own.definition().partition_by.is_empty() {
            return Err(Error::new(format!("`{name}` has never been refreshed"))
                .hint("REFRESH it first")
                .at(name.span()));
        }
        for entry in ledger.scopes() {
            let differences = self.differences(&definition, &own, &ledger, entry).await.map_err(|error| match error
                .is_missing_file()
            {
                true => error.hint("a source may no longer keep the version that was read; REFRESH the table first"),
                false => error.without_span(),
            })?;
            let [missing, extra] = count_differences(&differences)?;
            totals = [totals[0] + missing, totals[1] + extra];
        }
        let differs = Error::new(format!("`{name}` differs from its query")).hint("REFRESH OVERWRITE computes it anew");
        verdict(totals, differs).map(Some)
    }

    async fn cut_of(&self, entry: &Entry) -> Result<Cut> {
        let mut cut = Cut::default();
        for source in &entry.sources {
            let table = self.open_version(source).await?.ok_or_else(|| {
                Error::new(format!(
                    "version {} of `{}`, which the last refresh read, is gone",
                    source.version, source.name
                ))
                .hint("REFRESH the table first")
            })?;
            cut.0.insert(source.name.key(), Pinned { name: source.name.clone(), table, origins: Default::default() });
        }
        Ok(cut)
    }

    /// Each row of a scope that differs, with how many more times the query has it than the table.
    async fn differences(
        &self,
        definition: &DynamicTable,
        own: &Table,
        ledger: &Ledger,
        entry: &Entry,
    ) -> Result<RecordBatch> {
        let ((session, query), mut cut) = (self.recall_query(definition)?, self.cut_of(entry).await?);
        let resource = self.resource_named(&definition.scheduled_resource()?)?;
        let bound = session.bind_dynamic(definition, &query, &entry.arguments, &resource, &mut cut).await?;
        let (columns, partitioning) = (types::relaxed(own.columns()), Partitioning::of(&own.definition()));
        if bound.columns != columns {
            return Err(
                Error::new("the query's columns are no longer those of the table").hint("REFRESH the table first")
            );
        }
        let mut condition = partitioning.condition(&entry.scope)?;
        for part in ledger.scopes().filter(|other| other.scope != entry.scope && entry.scope.contains(&other.scope)) {
            condition = condition.and(partitioning.condition(&part.scope)?.is_not_true());
        }
        let side = |rows: LogicalPlan, weight| {
            plans::weigh(plans::filter(plans::recast(rows, &columns)?, condition.clone())?, weight)
        };
        let mut sides =
            vec![side(plans::scan(Arc::new(StoredScan::new(own.clone(), false).await?), None, Vec::new())?, -1)?];
        // A partition that was only ever inserted into has no parameters to run the query with.
        if entry.refreshed_at_micros.is_some() || bound.parameters.is_empty() {
            sides.push(side(bound.plan.clone(), 1)?);
        }
        let total = vec![sum(column(WEIGHT)).alias(WEIGHT)];
        let counted = plans::aggregate(plans::union(sides)?, plans::each(&columns).collect(), total)?;
        let differing = bound.planner.optimize(&plans::filter(counted, column(WEIGHT).not_eq(lit(0i64)))?, &query)?;
        Runner::new(bound.planner.context.state()).hold(&differing).await
    }
}

/// The missing rows and the extra ones, without the pairs that differ only in the last digits of floats.
fn count_differences(differences: &RecordBatch) -> Result<[u64; 2]> {
    let (rows, mut counts) = (weights::without_weights(differences)?, weights::weights(differences).to_vec());
    let (floats, mut exact): (Vec<ArrayRef>, Vec<_>) =
        rows.columns().iter().cloned().partition(|values| values.data_type().is_floating());
    let floats = floats.iter().map(|values| cast(values, &DataType::Float64)).collect::<Result<Vec<_>, _>>()?;
    for values in &floats {
        exact.push(Arc::new(arrow::compute::is_null(values)?));
    }
    let (exact, value) =
        (weights::encode(&exact)?, |column: usize, row| floats[column].as_primitive::<Float64Type>().value(row));
    let is_close =
        |a: f64, b: f64| a == b || (a.is_nan() && b.is_nan()) || ((a - b) / a.abs().max(b.abs())).abs() <= TOLERANCE;
    let mut order: Vec<_> = (0..counts.len()).filter(|_| !floats.is_empty()).collect();
    order.sort_by(|a, b| exact.row(*a).cmp(&exact.row(*b)).then(value(0, *a).total_cmp(&value(0, *b))));
    for (position, &a) in order.iter().enumerate() {
        let is_near = |b: &&usize| exact.row(a) == exact.row(**b) && is_close(value(0, a), value(0, **b));
        for &b in order[position + 1..].iter().take_while(is_near) {
            if counts[a] == 0 {
                break;
            }
            if counts[a].signum() == -counts[b].signum()
                && (0..floats.len()).all(|column| is_close(value(column, a), value(column, b)))
            {
                let paired = counts[a].abs().min(counts[b].abs()) * counts[a].signum();
                (counts[a], counts[b]) = (counts[a] - paired, counts[b] + paired);
            }
        }
    }
    Ok([1, -1].map(|sign| counts.iter().map(|count| (count * sign).max(0) as u64).sum()))
}
