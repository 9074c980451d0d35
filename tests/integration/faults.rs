//! Storage that fails at a chosen operation.

use std::{
    fmt,
    sync::{Arc, Mutex},
};

use freshet::{Config, Engine, Script};
use futures::{StreamExt, stream::BoxStream};
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore, PutMultipartOptions,
    PutOptions, PutPayload, PutResult, Result, path::Path,
};

use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    /// The operation does nothing.
    Before,
    /// The write takes effect, and its answer is lost.
    After,
    /// It and all later operations do nothing, as after a crash.
    ForGood,
}

#[derive(Debug)]
pub struct Plan {
    failure: Failure,
    at: usize,
    /// The operations so far.
    pub log: Mutex<Vec<String>>,
}

impl Plan {
    pub fn new(failure: Failure, at: usize) -> Arc<Self> {
        Arc::new(Self { failure, at, log: Mutex::default() })
    }

    fn check(&self, operation: String, is_write: bool) -> Result<()> {
        if self.failure == Failure::After && !is_write {
            return Ok(());
        }
        let mut log = self.log.lock().unwrap();
        log.push(operation);
        if log.len() == self.at || (log.len() > self.at && self.failure == Failure::ForGood) {
            return Err(object_store::Error::Generic { store: "test", source: "injected failure".into() });
        }
        Ok(())
    }
}

#[derive(Debug)]
struct Faulty(Arc<dyn ObjectStore>, Arc<Plan>);

impl fmt::Display for Faulty {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

#[async_trait::async_trait]
impl ObjectStore for Faulty {
    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        let verdict = self.1.check(format!("put {path}"), true);
        if verdict.is_ok() || self.1.failure == Failure::After {
            return self.0.put_opts(path, payload, options).await.and_then(|written| verdict.map(|()| written));
        }
        Err(verdict.unwrap_err())
    }

    async fn put_multipart_opts(&self, path: &Path, options: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        self.1.check(format!("upload {path}"), true)?;
        self.0.put_multipart_opts(path, options).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.1.check(format!("get {path}"), false)?;
        self.0.get_opts(path, options).await
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let plan = Arc::clone(&self.1);
        self.0.delete_stream(paths.map(move |path| plan.check("delete".into(), true).and(path)).boxed())
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        match self.1.check("list".into(), false) {
            Ok(()) => self.0.list(prefix),
            Err(error) => futures::stream::iter([Err(error)]).boxed(),
        }
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.1.check("list".into(), false)?;
        self.0.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.0.copy_opts(from, to, options).await
    }
}

/// Runs a script in this process, and returns its rows as text.
pub async fn execute(project: &Project, plan: Option<&Arc<Plan>>, sql: &str) -> freshet::Result<Vec<String>> {
    let mut config = Config::new(project.path("warehouse"));
    if let Some(plan) = plan.cloned() {
        config = config.storage_layer(Arc::new(move |store| Arc::new(Faulty(store, Arc::clone(&plan)))));
    }
    project.write("script.sql", sql);
    let (script, mut session) = (Script::from_file(project.path("script.sql"))?, Engine::open(config)?.session());
    let (mut execution, mut lines) = (session.execute(&script), Vec::new());
    while let Some(mut rows) = execution.next().await? {
        while let Some(rows) = rows.next().await? {
            lines.extend(
                rows.into_iter()
                    .map(|row| row.into_iter().map(Option::unwrap_or_default).collect::<Vec<_>>().join("|")),
            );
        }
    }
    Ok(lines)
}
