//! Executes statements.

mod access;
mod catalogs;
mod drop;
mod dynamic;
mod fill;
mod inspect;
mod keys;
mod pipelines;
mod resolve;
mod rows;
mod select;
mod session;
mod settings;
mod tables;
mod views;

use std::{collections::HashMap, path::PathBuf, sync::Arc};

use datafusion::execution::memory_pool::{FairSpillPool, MemoryPool};
use freshet_api::Result;
use parking_lot::Mutex;

pub(crate) use self::{
    access::Access,
    dynamic::DynamicOverview,
    inspect::{outline::TableOutline, overview::PipelineOverview, reference::option_reference},
    pipelines::file::Applied,
    session::Outcome,
};
pub use self::{
    rows::Rows,
    session::{Execution, Session},
};
use crate::{
    catalog::warehouse::{StorageLayer, Warehouse},
    dynamic::resource::Resources,
    pipeline::supervisor::{Activity, Supervisor},
};

/// How to open an [`Engine`].
pub struct Config {
    warehouse: PathBuf,
    memory_limit: usize,
    live: bool,
    is_daemon: bool,
    rehearse: bool,
    storage_layer: Option<StorageLayer>,
}

impl Config {
    /// A one-shot engine: each pipeline catches up with its source, and ends, before the next statement runs.
    pub fn new(warehouse: impl Into<PathBuf>) -> Self {
        Self {
            warehouse: warehouse.into(),
            memory_limit: 1 << 30,
            live: false,
            is_daemon: false,
            rehearse: false,
            storage_layer: None,
        }
    }

    /// In bytes. The default is 1 GiB.
    pub fn memory_limit(self, memory_limit: usize) -> Self {
        Self { memory_limit, ..self }
    }

    /// Leaves pipelines and the schedules of dynamic tables running, until [`Engine::stop`].
    pub fn live(self, live: bool) -> Self {
        Self { live, ..self }
    }

    /// A live engine that can take up all that its warehouse has registered, with [`Engine::resume_all`].
    pub(crate) fn daemon(self) -> Self {
        Self { live: true, is_daemon: true, ..self }
    }

    /// Writes nothing. Statements describe what they would do.
    pub(crate) fn rehearse(self) -> Self {
        Self { rehearse: true, ..self }
    }

    /// For Freshet's own tests, which make storage fail. It is no part of the stable API.
    #[doc(hidden)]
    pub fn storage_layer(self, layer: StorageLayer) -> Self {
        Self { storage_layer: Some(layer), ..self }
    }
}

/// A warehouse, and the pipelines that this process runs on it. Clones share both.
#[derive(Clone)]
pub struct Engine {
    shared: Arc<Shared>,
    warehouse: Arc<Warehouse>,
}

struct Shared {
    live: bool,
    is_daemon: bool,
    keeper: pipelines::keeper::Keeper,
    supervisor: Supervisor,
    query_memory: Arc<dyn MemoryPool>,
    resources: Resources,
    triggers: dynamic::Triggers,
    /// By their keys, the tables whose statement waits for its source.
    awaited_tables: Mutex<HashMap<String, pipelines::launch::Awaited>>,
    /// By their names, the posts of the statements whose pipelines must all run on one daemon.
    statement_posts: Mutex<HashMap<String, Arc<freshet_table::Post>>>,
}

impl Engine {
    /// Nothing is created on disk until a statement needs it.
    pub fn open(config: Config) -> Result<Self> {
        let mut warehouse = Warehouse::open(&config.warehouse, config.storage_layer.clone())?;
        warehouse.recent = config.is_daemon.then(Arc::default);
        let warehouse = Arc::new(if config.rehearse { warehouse.rehearsal()? } else { warehouse });
        let supervisor = Supervisor::new(config.memory_limit);
        let query_memory: Arc<dyn MemoryPool> = Arc::new(FairSpillPool::new(supervisor.memory.for_queries()));
        let resources = Resources::new(&query_memory, supervisor.memory.for_queries());
        let (Config { live, is_daemon, .. }, (keeper, triggers, awaited_tables, statement_posts)) =
            (config, Default::default());
        let shared = Shared {
            live,
            is_daemon,
            keeper,
            supervisor,
            query_memory,
            resources,
            triggers,
            awaited_tables,
            statement_posts,
        };
        Ok(Self { shared: Arc::new(shared), warehouse })
    }

    pub fn session(&self) -> Session {
        Session::new(self)
    }

    /// Tells every pipeline to commit what it holds and end.
    pub fn stop(&self) {
        self.shared.supervisor.stop.cancel();
    }

    /// Waits until no pipeline runs. It fails if a live one did.
    pub async fn wait(&self) -> Result<()> {
        self.shared.supervisor.wait().await
    }

    /// Stops the pipelines that run now, and leaves the engine usable.
    pub(crate) async fn stop_pipelines(&self) {
        for (name, _) in self.activity() {
            self.shared.supervisor.stop_pipeline(&name).await;
        }
    }

    /// What queries hold of their pool, in bytes.
    pub(crate) fn query_memory(&self) -> usize {
        self.shared.query_memory.reserved()
    }

    pub(crate) fn activity(&self) -> Vec<(String, Arc<Activity>)> {
        self.shared.supervisor.activity()
    }
}
