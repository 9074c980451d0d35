//! The rules of the nodes that keep their rows.

use arrow::{
    array::{AsArray, BooleanArray, RecordBatch},
    compute::{filter_record_batch, not},
};
use datafusion::common::HashMap;
use freshet_api::{Error, Result};

use super::{
    Evaluation, Kind, Node, Rule, Step,
    evaluate::{Change, When},
    merge::Merge,
    plans, weights,
};
use crate::scan::Keys;

impl Evaluation<'_> {
    pub(super) async fn merge(
        &mut self,
        node: &Node,
        input: &Node,
        keys: &[String],
        merge: &Merge,
    ) -> Result<Option<RecordBatch>> {
        let Some(mut change) = self.change(input).await? else { return Ok(None) };
        // An input without a copy only grows, yet it can take a row away and give it back, which would lose an extreme.
        if change.removes && merge.has_extremes() && !matches!(input.kind, Kind::Stored { .. }) {
            change = Change::held(self.net(input, change).await?);
        }
        let mut parts = self.runner.hold(&merge.parts_of(change.rows.plan()?, keys)?).await?;
        if parts.num_rows() == 0 {
            return Ok(None);
        }
        let old = self.state.rows(node, Keys::of(&parts, keys)?.as_ref(), false, self.runner).await?;
        if let Some(kept) = Keys::of(&old, keys)?.filter(|_| self.state.has_expired && weights::removes(&parts)) {
            // What a group has forgotten cannot be taken from it.
            let removed = weights::weigh(&kept.select(&weights::side(&parts, -1)?)?, -1)?;
            parts = weights::concat(
                parts.schema_ref().fields(),
                &[weights::weigh(&weights::side(&parts, 1)?, 1)?, removed],
            )?;
        }
        let all = weights::concat(&plans::with_weight(&node.columns), &[weights::weigh(&old, 1)?, parts])?;
        let merged = self.runner.hold(&merge.merged(plans::of_rows(&all)?, keys, &node.columns)?).await?;
        let is_lost = merged.column(node.columns.len()).as_boolean();
        let mut new = vec![filter_record_batch(&merged, &not(is_lost)?)?];
        if is_lost.true_count() > 0 {
            let lost = Keys::of(&filter_record_batch(&merged, is_lost)?, keys)?;
            let rows = self.rows(input, When::After, lost).await?.plan()?;
            new.push(self.runner.hold(&merge.parts_of(rows, keys)?).await?);
        }
        weights::difference(&weights::concat(&node.columns, &new)?, &old).map(Some)
    }

    /// The old rows are the stored ones, since computing them again could break a tie another way.
    pub(super) async fn regroup(
        &mut self,
        node: &Node,
        input: &Node,
        keys: &[String],
        rule: &Rule,
    ) -> Result<Option<RecordBatch>> {
        let Some(change) = self.netted_change(input).await? else { return Ok(None) };
        let changed = Keys::of(&change, keys)?;
        let old = self.state.rows(node, changed.as_ref(), false, self.runner).await?;
        let rows = self.rows(input, When::After, changed).await?.plan()?;
        weights::difference(&self.runner.hold(&rule.apply(rows, keys)?).await?, &old).map(Some)
    }

    pub(super) async fn rerank(
        &mut self,
        node: &Node,
        input: &Node,
        keys: &[String],
        rule: &Rule,
    ) -> Result<Option<RecordBatch>> {
        let Some(change) = self.netted_change(input).await? else { return Ok(None) };
        if weights::removes(&change) && !self.state.has_expired {
            return Err(Error::internal("a row has left a stream that only grows"));
        }
        let old = self.state.rows(node, Keys::of(&change, keys)?.as_ref(), false, self.runner).await?;
        let rows = weights::concat(&input.columns, &[old.clone(), weights::side(&change, 1)?])?;
        weights::difference(&self.runner.hold(&rule.apply(plans::of_rows(&rows)?, keys)?).await?, &old).map(Some)
    }

    /// `keys` are all the columns of an input that can lose rows.
    pub(super) async fn first_values(
        &mut self,
        node: &Node,
        input: &Node,
        keys: &[String],
        step: &Step,
    ) -> Result<Option<RecordBatch>> {
        let Some(change) = self.netted_change(input).await? else { return Ok(None) };
        let added = self.runner.hold(&step.apply(plans::of_rows(&weights::side(&change, 1)?)?)?).await?;
        let (gone, mut removed) = (weights::side(&change, -1)?, weights::concat(&node.columns, &[])?);
        if gone.num_rows() > 0 {
            let stored = self.state.rows(node, Keys::of(&gone, keys)?.as_ref(), false, self.runner).await?;
            removed = one_for_each(&stored, &gone)?;
        }
        weights::difference(&added, &removed).map(Some)
    }
}

/// For each of `wanted`, one of `rows` that starts with its values.
fn one_for_each(rows: &RecordBatch, wanted: &RecordBatch) -> Result<RecordBatch> {
    if wanted.num_columns() == 0 {
        return Ok(rows.slice(0, wanted.num_rows().min(rows.num_rows())));
    }
    let (owed_rows, own) =
        (weights::encode(wanted.columns())?, weights::encode(&rows.columns()[..wanted.num_columns()])?);
    let mut owed = HashMap::<&[u8], usize>::new();
    owed_rows.iter().for_each(|row| *owed.entry(row.data()).or_default() += 1);
    let is_taken =
        own.iter().map(|row| Some(owed.get_mut(row.data()).filter(|left| **left > 0).map(|left| *left -= 1).is_some()));
    Ok(filter_record_batch(rows, &is_taken.collect::<BooleanArray>())?)
}
