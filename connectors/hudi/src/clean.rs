//! Removes the files that only old states need.

use std::sync::Arc;

use freshet_api::Result;
use freshet_storage::{remove_all, save};
use freshet_table::Limits;
use tokio::sync::MappedMutexGuard;

use crate::{
    Hudi, plans,
    timeline::{self, CLEAN},
    writer::{Claim, Writer},
};

impl Hudi {
    /// `None` if rows are being staged, or this state is not the latest. Unless the caller completes its step, that is
    /// undone before the next.
    pub(crate) async fn claim_for_upkeep<'a>(&self, writer: &'a Writer) -> Result<Option<MappedMutexGuard<'a, Claim>>> {
        let mut claim = writer.claim().await?;
        if claim.pending.is_some() || !self.is_current(&claim)? {
            return Ok(None);
        }
        claim.needs_recovery = true;
        Ok(Some(claim))
    }

    /// Returns the number of data files that it removed.
    pub(crate) async fn clean_and_archive(&mut self, limits: Limits, removes_orphans: bool) -> Result<usize> {
        let (state, writer) = (Arc::clone(&self.state), Arc::clone(&self.writer));
        let Some(mut claim) = self.claim_for_upkeep(&writer).await? else { return Ok(0) };
        let is_free = |retired: &&crate::state::Retired| limits.frees(retired.version, timeline::age(&retired.instant));
        let free: Vec<_> = state.retired.iter().take_while(is_free).collect();
        let fresh = free.iter().filter(|retired| retired.version > claim.cleaned);
        let paths: Vec<_> = fresh.flat_map(|retired| &retired.paths).map(String::as_str).collect();
        if let Some(last) = free.last().filter(|_| !paths.is_empty()) {
            let instant = claim.begin(CLEAN, plans::clean_plan(&paths)?).await?;
            remove_all(self.store(), &paths).await?;
            save(self.store(), &timeline::paths(&instant, CLEAN)[2], plans::clean(&instant, &last.instant, &paths)?)
                .await?;
            (claim.pending, claim.cleaned) = (None, last.version);
        }
        Arc::make_mut(&mut self.state).retired.retain(|retired| retired.version > claim.cleaned);
        let is_archiving = self.archivable().is_some();
        let strays =
            if removes_orphans || (is_archiving && !claim.is_swept) { claim.sweep(&self.state).await? } else { 0 };
        self.archive(&claim).await?;
        claim.needs_recovery = false;
        Ok(paths.len() + strays)
    }
}
