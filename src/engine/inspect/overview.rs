//! How the pipelines are doing, for monitors, which ask often. Those that run here answer from memory.

use std::sync::Arc;

use freshet_api::Result;

use super::system::Status;
use crate::{
    catalog::TableRef,
    engine::Session,
    pipeline::supervisor::{Activity, Tally},
};

pub(crate) struct PipelineOverview {
    pub name: String,
    pub sink: TableRef,
    pub source: String,
    pub state: &'static str,
    pub error: Option<String>,
    pub tally: Option<Tally>,
    /// `None` unless it has run in this process.
    pub activity: Option<Arc<Activity>>,
}

impl Session {
    pub(crate) async fn pipeline_overviews(&self) -> Result<Vec<PipelineOverview>> {
        let (mut started, mut overviews) = (self.shared.supervisor.all_started(), Vec::new());
        for entry in self.warehouse.store.pipelines()? {
            let own = started.remove(&entry.name.to_lowercase());
            let tally = own.as_ref().filter(|own| !own.is_done()).and_then(|own| *own.activity.tally.lock());
            let Status { entry, state, error, tally, .. } = self.pipeline_status(entry, tally).await;
            let (name, sink, source, activity) = (entry.name, entry.sink, entry.source, own.map(|own| own.activity));
            overviews.push(PipelineOverview { name, sink, source, state, error, tally, activity });
        }
        Ok(overviews)
    }
}
