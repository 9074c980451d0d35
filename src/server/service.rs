//! What all connections share. Statements run on threads of their own, so that a heavy one holds up neither the
//! pipelines nor the probes.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use arrow::array::RecordBatch;
use freshet_api::{Error, Result, Span};
use tokio::{
    runtime::{Builder, Runtime},
    sync::Semaphore,
};
use tokio_util::{
    sync::CancellationToken,
    task::{AbortOnDropHandle, TaskTracker},
};

use super::{Options, folder::Folder, notices::Notices, tls::Tls};
use crate::{
    Engine, Rows, Script, Session,
    engine::{Access, DynamicOverview, Outcome, PipelineOverview},
    query::STACK_SIZE,
    sql::ast::Statement,
};

/// The most that a client may send in one message or request.
pub const LARGEST_MESSAGE: usize = 16 << 20;

/// Threads for file operations take turns, so the hundreds of one burst would all stay, each with the memory that it
/// has freed.
pub const SPARE_THREAD_LIFE: std::time::Duration = std::time::Duration::from_millis(50);

pub struct Service {
    pub engine: Engine,
    /// The daemon's own, which is trusted.
    pub session: Session,
    access: Arc<Access>,
    pub password: Option<String>,
    pub tls: Option<Tls>,
    pub hosts: Vec<String>,
    pub folder: Option<Arc<Folder>>,
    pub max_connections: usize,
    pub sql_seats: Semaphore,
    pub http_seats: Semaphore,
    pub statements: AtomicU64,
    pub failed_statements: AtomicU64,
    pub connections: Threads,
    queries: Threads,
    pub clients: TaskTracker,
    /// Cancelled once the files are applied and the rest is resumed.
    pub ready: CancellationToken,
    /// Cancelled when no more statements are taken.
    pub closing: CancellationToken,
    /// Cancelled when those that are running have had their time.
    pub closed: CancellationToken,
}

/// A runtime that may be dropped within another.
pub struct Threads(tokio::runtime::Handle, Option<Runtime>);

impl Threads {
    fn start(name: &str, count: usize) -> Result<Self> {
        let mut builder = Builder::new_multi_thread();
        builder.thread_keep_alive(SPARE_THREAD_LIFE);
        let runtime =
            builder.thread_name(name).worker_threads(count).thread_stack_size(STACK_SIZE).enable_all().build();
        let runtime = runtime.map_err(|cause| Error::io("start threads", &cause))?;
        Ok(Self(runtime.handle().clone(), Some(runtime)))
    }
}

impl std::ops::Deref for Threads {
    type Target = tokio::runtime::Handle;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.1.take().into_iter().for_each(crate::threads::end_in_background);
    }
}

impl Service {
    pub fn new(
        engine: &Engine,
        session: Session,
        options: &Options,
        password: Option<String>,
        folder: Option<Folder>,
    ) -> Result<Self> {
        let (cores, max_connections) = (crate::threads::cores(), options.max_connections.into());
        let (statements, failed_statements, clients, ready, closing, closed) = Default::default();
        Ok(Self {
            engine: engine.clone(),
            access: session.access(&options.allow_path, &options.allow_secret)?,
            session,
            password,
            tls: options.tls_cert.clone().zip(options.tls_key.clone()).map(Tls::open).transpose()?,
            hosts: options.allow_host.clone(),
            folder: folder.map(Arc::new),
            max_connections,
            sql_seats: Semaphore::new(max_connections),
            http_seats: Semaphore::new(max_connections),
            connections: Threads::start("connections", 2)?,
            queries: Threads::start("queries", cores.max(4))?,
            statements,
            failed_statements,
            clients,
            ready,
            closing,
            closed,
        })
    }

    pub fn is_ready(&self) -> bool {
        self.ready.is_cancelled() && !self.closing.is_cancelled()
    }

    pub fn client_session(&self) -> Session {
        self.session.for_client(&self.access)
    }

    pub fn too_many(&self, what: &str) -> Error {
        Error::new(format!("there are {} {what} already", self.max_connections))
            .hint("try again, or raise --max-connections")
    }

    /// The work ends if the caller stops waiting.
    pub async fn compute<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        AbortOnDropHandle::new(self.queries.spawn(work)).await?
    }

    /// The session changes only if the statement succeeds.
    pub async fn run(
        &self,
        session: &mut Session,
        script: &Script,
        (span, statement): (Span, Statement),
        notices: &Notices,
    ) -> Result<Outcome> {
        self.ready.cancelled().await;
        let (mut own, script) = (session.clone(), script.clone());
        let work = async move { Ok((Box::pin(own.run(&script, span, statement)).await?, own)) };
        self.statements.fetch_add(1, Ordering::Relaxed);
        let (outcome, own) = self.compute(notices.gather(work)).await.inspect_err(|_| self.count_failure())?;
        *session = own;
        Ok(outcome)
    }

    /// Some more of `rows`, which are `None` after their end or a failure.
    pub async fn fetch(&self, rows: &mut Option<Rows>, notices: &Notices) -> Result<Option<RecordBatch>> {
        let Some(mut own) = rows.take() else { return Ok(None) };
        let work = async move { Ok(own.next_batch().await?.map(|batch| (batch, own))) };
        let batch;
        (batch, *rows) = self.compute(notices.gather(work)).await.inspect_err(|_| self.count_failure())?.unzip();
        Ok(batch)
    }

    pub async fn pipelines(&self) -> Result<Vec<PipelineOverview>> {
        let session = self.session.clone();
        self.compute(async move { session.pipeline_overviews().await }).await
    }

    pub async fn dynamic_tables(&self) -> Result<Vec<DynamicOverview>> {
        let session = self.session.clone();
        self.compute(async move { session.dynamic_overviews().await }).await
    }

    fn count_failure(&self) {
        self.failed_statements.fetch_add(1, Ordering::Relaxed);
    }
}
