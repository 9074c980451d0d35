//! Compaction merges a group's logs into a new base file, and clustering makes one group of many small ones.

use std::sync::Arc;

use freshet_api::Result;
use freshet_table::{DataFile, Table, plan_compaction};

use crate::{
    Hudi, Settings,
    copy::{Copier, live_slices},
    plans,
    publish::Draft,
    state::Group,
    style::Name,
    timeline::{COMPACTION, REPLACE_COMMIT},
};

/// This many logs are merged if their base file is small, or a tenth of its rows have changed.
const FEW_LOGS: usize = 5;
const SMALL_BASE: u64 = 1 << 20;
/// This many groups without rows are worth a commit of their own.
const EMPTY_GROUPS: usize = 10;

fn is_due(group: &Group, most_logs: usize) -> bool {
    let changed: u64 = group.parts().map(|part| part.deleted.0.len()).sum();
    let is_cheap = group.base.size <= SMALL_BASE || 10 * changed >= group.base.rows;
    group.logs.len() >= most_logs || (group.logs.len() >= FEW_LOGS && is_cheap)
}

/// A group as one file of about its live size.
fn outline(group: &Group) -> DataFile {
    let mut file = group.file(&group.base);
    file.size =
        group.parts().map(|part| (part.size as f64 * part.live_rows() as f64 / part.rows.max(1) as f64) as u64).sum();
    file.deleted = None;
    file
}

impl Hudi {
    /// Returns the number of files that it took.
    pub(crate) async fn merge_logs(&mut self, table: &Table, is_thorough: bool) -> Result<usize> {
        let (state, writer) = (Arc::clone(&self.state), Arc::clone(&self.writer));
        let most_logs = if is_thorough { 1 } else { Settings::of(&state.definition.0)?.most_logs };
        let due: Vec<_> = state.groups.values().filter(|group| is_due(group, most_logs)).collect();
        if due.is_empty() {
            return Ok(0);
        }
        let Some(mut claim) = self.claim_for_upkeep(&writer).await? else { return Ok(0) };
        claim.begin(COMPACTION, plans::compaction(&due)?).await?;
        let (copier, mut draft) =
            (Copier::new(self, table, table.columns(), table.policy()?.compression), Draft::new(state.record()));
        for group in &due {
            let name = group.name()?;
            let path = claim.base_path(name.partition, Some(name.group)).await?;
            draft.add_base(copier.base(path, group, &live_slices(group).collect::<Vec<_>>()).await?, Some(group), 0)?;
        }
        let count = due.iter().flat_map(|group| group.parts()).count();
        self.complete(&mut claim, "COMPACT", draft).await.map(|()| count)
    }

    /// Returns the number of groups that it took.
    pub(crate) async fn cluster(&mut self, table: &Table, is_thorough: bool) -> Result<usize> {
        let (state, writer) = (Arc::clone(&self.state), Arc::clone(&self.writer));
        let (empty, others): (Vec<_>, Vec<_>) = state.groups.values().partition(|group| group.live_rows() == 0);
        let mut outlines: Vec<_> = others.into_iter().map(outline).collect();
        outlines.sort_by_key(|file| file.modification_time);
        let groups_of = |files: Vec<DataFile>| {
            files.iter().filter_map(|file| state.groups.get(Name::of(&file.path)?.group)).collect()
        };
        let mut inputs: Vec<Vec<&Group>> = plan_compaction(outlines, is_thorough).into_iter().map(groups_of).collect();
        if inputs.is_empty() && empty.len() < if is_thorough { 1 } else { EMPTY_GROUPS } {
            return Ok(0);
        }
        inputs.extend(empty.into_iter().map(|group| vec![group]));
        let Some(mut claim) = self.claim_for_upkeep(&writer).await? else { return Ok(0) };
        claim.begin(REPLACE_COMMIT, plans::replacement("CLUSTER", &inputs)?).await?;
        let (copier, mut draft) =
            (Copier::new(self, table, table.columns(), table.policy()?.compression), Draft::new(state.record()));
        for groups in &inputs {
            let slices: Vec<_> = groups.iter().flat_map(|group| live_slices(group)).collect();
            if let Some(first) = groups.first().filter(|_| !slices.is_empty()) {
                let path = claim.base_path(first.name()?.partition, None).await?;
                draft.add_base(copier.base(path, first, &slices).await?, None, 0)?;
            }
            for group in groups {
                draft.record.replaced.push(group.name()?.group.into());
            }
        }
        let count = draft.record.replaced.len();
        self.complete(&mut claim, "CLUSTER", draft).await.map(|()| count)
    }
}
