//! The rules of joins. The other side is looked up by the keys of the change.

use std::sync::Arc;

use arrow::{array::RecordBatch, datatypes::Fields};
use datafusion::{
    common::NullEquality,
    logical_expr::{JoinType, LogicalPlan},
};
use freshet_api::{Error, Result};

use super::{
    Evaluation, Join, Node, Relation,
    evaluate::{Change, When},
    plans, weights,
};
use crate::scan::Keys;

impl Join {
    pub(super) fn every_pair(left: &Arc<Node>, right: &Arc<Node>, kind: JoinType) -> Self {
        let (left, right) = (Arc::clone(left), Arc::clone(right));
        Self { left, right, kind, on: Vec::new(), filter: None, nulls: NullEquality::NullEqualsNothing }
    }

    pub(super) fn swapped(self) -> Self {
        let on = self.on.into_iter().map(|(left, right)| (right, left)).collect();
        Self { left: self.right, right: self.left, kind: self.kind.swap(), on, ..self }
    }

    pub(super) fn matches_nulls(&self) -> bool {
        self.nulls == NullEquality::NullEqualsNull
    }

    /// The join with the side that has more of the keys' columns on the left, and the keys of that side.
    pub(super) fn entered_by(&self, keys: Option<Keys>) -> (Self, Option<Keys>) {
        let within =
            |side: &Node| keys.clone()?.translate(|name| side.columns.find(name).map(|(_, field)| field.clone()));
        let left = within(&self.left);
        // A row that is padded has only NULLs on the right, so other keys there are those of an inner join.
        let right = within(&self.right).filter(|keys| self.kind == JoinType::Inner || !keys.has_nulls());
        let width = |keys: &Option<Keys>| keys.as_ref().map_or(0, Keys::width);
        match width(&right) > width(&left) {
            true => (Self { kind: JoinType::Inner, ..self.clone() }.swapped(), right),
            false => (self.clone(), left),
        }
    }

    /// The keys of the right rows that can match some left rows.
    fn partners(&self, left: &RecordBatch) -> Result<Option<Keys>> {
        let (own, other): (Vec<_>, Vec<_>) = self.on.iter().cloned().unzip();
        let Some(keys) = Keys::of(left, &own)? else { return Ok(None) };
        let keys = if self.matches_nulls() { keys } else { keys.without_nulls()? };
        Ok(Some(keys.renamed(other)))
    }
}

impl Evaluation<'_> {
    /// Joins some left rows, or a change of them, with the right side.
    async fn probe(&self, join: &Join, left: &RecordBatch, when: When, output: &Fields) -> Result<LogicalPlan> {
        let right = self.rows_of_side(&join.right, when, join.partners(left)?).await?;
        join.apply(join.kind, plans::of_rows(left)?, right.plan()?, output)
    }

    pub(super) async fn change_of_join(&mut self, join: &Join, output: &Fields) -> Result<Option<Change>> {
        let (left, right) = (self.netted_change(&join.left).await?, self.netted_change(&join.right).await?);
        if let Some(right) = right.as_ref().filter(|_| join.kind != JoinType::Inner) {
            return self.rejoin(join, left, right, output).await;
        }
        let (this, swapped, mut terms) = (&*self, join.clone().swapped(), Vec::new());
        for (join, change, when) in [(&swapped, &right, When::Before), (join, &left, When::After)] {
            terms.extend(change.as_ref().map(|change| async move {
                let rows = Relation::Planned(this.probe(join, change, when, output).await?);
                Ok::<_, Error>(Change { rows, removes: weights::removes(change) })
            }));
        }
        let terms = futures::future::try_join_all(terms).await?;
        // A removed left row meets each new right row once in each term, and later steps could fail on that pair.
        let has_phantoms = terms.len() == 2 && terms[1].removes;
        match Change::sum(terms)? {
            Some(change) if has_phantoms => Ok(Some(Change::held(weights::net(change.rows.hold(self.runner).await?)?))),
            change => Ok(change),
        }
    }

    /// Each old left row that matches a changed right row is joined both ways, and the old result is taken back.
    async fn rejoin(
        &self,
        join: &Join,
        left_change: Option<RecordBatch>,
        right_change: &RecordBatch,
        output: &Fields,
    ) -> Result<Option<Change>> {
        let from_right = Join { kind: JoinType::RightSemi, ..join.clone().swapped() };
        let changed = weights::without_weights(right_change)?;
        let touched =
            self.runner.hold(&self.probe(&from_right, &changed, When::Before, &join.left.columns).await?).await?;
        let left: Vec<_> = left_change.into_iter().chain([weights::weigh(&touched, 1)?]).collect();
        let left = weights::net(weights::concat(&plans::with_weight(&join.left.columns), &left)?)?;
        let both = weights::concat(&join.left.columns, &[left.clone(), touched.clone()])?;
        if both.num_rows() == 0 {
            return Ok(None);
        }
        let after = self.rows_of_side(&join.right, When::After, join.partners(&both)?).await?.hold(self.runner).await?;
        let before = weights::apply(&after, right_change, true)?;
        let term = |(left, right): (RecordBatch, RecordBatch)| {
            let plan = join.apply(join.kind, plans::of_rows(&left)?, plans::of_rows(&right)?, output)?;
            Ok(Change { rows: Relation::Planned(plan), removes: true })
        };
        Change::sum(
            [(left, after), (weights::weigh(&touched, -1)?, before)].into_iter().map(term).collect::<Result<_>>()?,
        )
    }

    /// Looks one side up by the keys, and the other by what that gives.
    pub(super) async fn rows_of_join(
        &self,
        join: &Join,
        output: &Fields,
        when: When,
        keys: Option<Keys>,
    ) -> Result<LogicalPlan> {
        let (join, keys) = join.entered_by(keys);
        let is_narrowed = keys.is_some();
        let left = self.rows_of_side(&join.left, when, keys).await?;
        if is_narrowed {
            return self.probe(&join, &left.hold(self.runner).await?, when, output).await;
        }
        let (left, right) = (left.plan()?, self.rows_of_side(&join.right, when, None).await?.plan()?);
        // The left side is the one that is held in memory.
        let ((left_rows, left_has_state), (right_rows, right_has_state)) =
            (self.size(&join.left), self.size(&join.right));
        match (left_has_state || right_has_state) && right_rows < left_rows {
            true => join.clone().swapped().apply(join.kind.swap(), right, left, output),
            false => join.apply(join.kind, left, right, output),
        }
    }
}
