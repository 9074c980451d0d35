//! The memory and the cores that a refresh runs on.

use std::{collections::HashMap, sync::Arc};

use datafusion::execution::memory_pool::{FairSpillPool, MemoryPool};
use freshet_api::{Error, OptionSpec, Options, Result, options::units};
use parking_lot::Mutex;
use tokio::runtime::Runtime;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    cluster::{Cluster, Endpoint},
    query::STACK_SIZE,
};

pub const SERVERLESS: &str = "serverless";
pub const LOCAL: &str = "local";

const PARALLELISM: OptionSpec = OptionSpec::new(
    "parallelism",
    "How many threads its refreshes share, in each process. The default is one for each core. On a cluster, into how many tasks each step of a refresh is divided, by default 16.",
);
const MEMORY: OptionSpec = OptionSpec::new(
    "memory",
    "What its refreshes may hold together before they spill or fail, in each process. The default is what a query gets of `--memory-limit`. Executors have their own.",
);
const SCHEDULER: OptionSpec = OptionSpec::new(
    "scheduler",
    "The cluster that runs its refreshes, as in `df://host:50050`. By default they run here.",
);
pub const OPTIONS: &[&OptionSpec] = &[&PARALLELISM, &MEMORY, &SCHEDULER];

const MOST_THREADS: usize = 1024;
const TASKS_ON_A_CLUSTER: usize = 16;

#[derive(Clone, PartialEq)]
pub struct Size {
    pub parallelism: usize,
    pub memory: usize,
    pub cluster: Option<Cluster>,
}

pub struct Resource {
    pub name: String,
    pub parallelism: usize,
    pub pool: Arc<dyn MemoryPool>,
    pub cluster: Option<Cluster>,
    /// Without one, work runs on the process's own threads.
    threads: Option<Runtime>,
}

/// The resources that this process has started.
pub struct Resources {
    default_size: Size,
    local: Arc<dyn MemoryPool>,
    named: Mutex<HashMap<String, (Size, Arc<Resource>)>>,
}

impl Resources {
    pub fn new(local: &Arc<dyn MemoryPool>, memory: usize) -> Self {
        let parallelism = crate::threads::cores();
        Self {
            default_size: Size { parallelism, memory, cluster: None },
            local: Arc::clone(local),
            named: Mutex::default(),
        }
    }

    pub fn size(&self, options: &Options) -> Result<Size> {
        options.check_known(&[OPTIONS])?;
        let threads = |text: &str| {
            let number = text.trim().parse().ok().filter(|threads| (1..=MOST_THREADS).contains(threads));
            number.ok_or(format!("a number from 1 to {MOST_THREADS}"))
        };
        let is_named_by_client = options.entry(SCHEDULER.key).is_some_and(|entry| entry.is_from_client);
        let cluster =
            options.optional(&SCHEDULER, Endpoint::parse)?.map(|scheduler| Cluster { scheduler, is_named_by_client });
        let usual = cluster.as_ref().map_or(self.default_size.parallelism, |_| TASKS_ON_A_CLUSTER);
        Ok(Size {
            cluster,
            parallelism: options.optional(&PARALLELISM, threads)?.unwrap_or(usual),
            memory: options.optional(&MEMORY, units::size)?.unwrap_or(self.default_size.memory),
        })
    }

    pub fn built_in(&self, name: &str) -> Option<Arc<Resource>> {
        let (name, Size { parallelism, memory, .. }) = (name.to_lowercase(), self.default_size.clone());
        let pool: Arc<dyn MemoryPool> = match &*name {
            SERVERLESS => Arc::new(FairSpillPool::new(memory)),
            LOCAL => Arc::clone(&self.local),
            _ => return None,
        };
        Some(Arc::new(Resource { name, parallelism, pool, cluster: None, threads: None }))
    }

    pub fn named(&self, name: &str, options: &Options) -> Result<Arc<Resource>> {
        let (size, mut started) = (self.size(options)?, self.named.lock());
        if let Some((_, resource)) = started.get(name).filter(|(earlier, _)| *earlier == size) {
            return Ok(Arc::clone(resource));
        }
        let mut threads = tokio::runtime::Builder::new_multi_thread();
        let threads = threads.worker_threads(size.parallelism).thread_stack_size(STACK_SIZE).enable_all();
        let threads = size.cluster.is_none().then(|| threads.build()).transpose();
        let threads = threads.map_err(|cause| Error::io(format_args!("start the warehouse `{name}`"), &cause))?;
        let (pool, cluster) = (Arc::new(FairSpillPool::new(size.memory)), size.cluster.clone());
        let resource = Arc::new(Resource { name: name.into(), parallelism: size.parallelism, pool, cluster, threads });
        started.insert(name.into(), (size, Arc::clone(&resource)));
        Ok(resource)
    }
}

impl Resource {
    /// The work ends if the caller stops waiting.
    pub async fn run<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> Result<T> {
        let threads = self.threads.as_ref().map_or_else(tokio::runtime::Handle::current, |own| own.handle().clone());
        Ok(AbortOnDropHandle::new(threads.spawn(work)).await?)
    }
}

impl Drop for Resource {
    fn drop(&mut self) {
        self.threads.take().into_iter().for_each(crate::threads::end_in_background);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn work_on_a_warehouse_has_just_its_threads() {
        let resources = Resources::new(&(Arc::new(FairSpillPool::new(0)) as _), 0);
        let mut options = Options::default();
        options.set(freshet_api::options::Entry::new("parallelism", "3", ".".as_ref()));
        let warehouse = resources.named("w", &options).unwrap();
        let threads = warehouse.run(async { tokio::runtime::Handle::current().metrics().num_workers() });
        assert_eq!((threads.await.unwrap(), warehouse.parallelism), (3, 3));
    }
}
