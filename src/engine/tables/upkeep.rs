//! `OPTIMIZE` and `VACUUM`.

use freshet_api::Result;
use freshet_table::Vacuum;

use crate::{engine::Session, pipeline::supervisor::count, sql::ast::Name};

impl Session {
    pub(in crate::engine) async fn optimize(&self, name: &Name) -> Result<()> {
        let (name, stored) = self.stored(name).await?;
        if let Some(mut table) = stored.table.filter(|_| !self.warehouse.is_rehearsal()) {
            let taken = table.optimize().await?;
            tracing::info!("{name}: {} compacted", count(taken as u64, "file"));
        }
        Ok(())
    }

    pub(in crate::engine) async fn vacuum(&self, name: &Name) -> Result<()> {
        let (name, stored) = self.stored(name).await?;
        if let Some(mut table) = stored.table.filter(|_| !self.warehouse.is_rehearsal()) {
            let mut how = Vacuum { at_once: true, removes_orphans: !name.holds_rejected_rows(), swept: None };
            let removed = table.vacuum(&mut how).await?;
            tracing::info!("{name}: {} removed", count(removed as u64, "old file"));
        }
        Ok(())
    }
}
