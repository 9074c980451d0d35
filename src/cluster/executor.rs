//! `freshet cluster executor`.

use std::{
    fmt,
    net::{SocketAddr, TcpListener},
    path::PathBuf,
    sync::{Arc, atomic::Ordering},
};

use async_trait::async_trait;
use ballista_core::{
    JobId,
    execution_plans::ShuffleReaderExec,
    serde::protobuf::{ShuffleWritePartition, TaskColumnStats},
};
use ballista_executor::{
    execution_engine::{DefaultExecutionEngine, ExecutionEngine, QueryStageExecutor},
    executor_process::{ExecutorProcessConfig, start_executor_process},
    executor_server::TERMINATING,
};
use datafusion::{
    common::tree_node::{TreeNode, TreeNodeRecursion},
    execution::TaskContext,
    physical_plan::{
        ExecutionPlan,
        expressions::CastExpr,
        metrics::MetricsSet,
        projection::{ProjectionExec, ProjectionExpr},
        repartition::RepartitionExec,
    },
    prelude::SessionConfig,
};
use freshet_api::{Error, Result};

use super::{Endpoint, LARGEST_MESSAGE, codec::Codec, failure, process};

#[derive(Clone, clap::Args)]
pub struct Options {
    /// The scheduler to work for, which is waited for if it is not there yet
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:50050", value_parser = Endpoint::parse)]
    scheduler: Endpoint,

    /// Where its results are fetched. It also takes the next port. With port 0, it takes any two
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:0", value_parser = process::address)]
    listen: SocketAddr,

    /// The name by which the cluster and the refreshes reach this machine, if it is not that of --listen
    #[arg(long, value_name = "HOST", value_parser = process::host)]
    advertise: Option<String>,

    /// How many tasks run at once [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    cores: Option<u16>,

    /// Where it makes a folder for shuffled and spilled rows [default: that of temporary files]
    #[arg(long, value_name = "DIR")]
    work_dir: Option<PathBuf>,
}

/// Ballista binds them itself, and would not say which it got.
fn free_ports(listen: SocketAddr) -> Result<[u16; 2]> {
    let next = SocketAddr::new(listen.ip(), if listen.port() == 0 { 0 } else { listen.port().saturating_add(1) });
    let bind = |address| {
        let bound = TcpListener::bind(address).and_then(|own| Ok((own.local_addr()?.port(), own)));
        bound.map_err(|cause| process::cannot_listen(address, &cause))
    };
    let (first, second) = (bind(listen)?, bind(next)?);
    Ok([first.0, second.0])
}

struct WorkFolder(PathBuf);

impl Drop for WorkFolder {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}

/// Ends on SIGINT or SIGTERM, once it has told the scheduler, and when it has lost the scheduler.
pub async fn run(Options { scheduler, listen, advertise, cores, work_dir }: Options, memory: usize) -> Result<()> {
    process::show_warnings();
    let (host, [port, grpc_port]) = (process::advertised(listen, advertise)?, free_ports(listen)?);
    let folder = work_dir.unwrap_or_else(std::env::temp_dir).join(format!("freshet-executor-{}", uuid::Uuid::new_v4()));
    let created = std::os::unix::fs::DirBuilderExt::mode(&mut std::fs::DirBuilder::new(), 0o700).create(&folder);
    created.map_err(|cause| Error::io(format_args!("create `{}`", folder.display()), &cause))?;
    let folder = WorkFolder(folder);
    tracing::info!("the executor at {host}:{port} works for {scheduler}");
    let config = ExecutorProcessConfig {
        bind_host: process::host_of(listen),
        external_host: Some(host),
        port,
        grpc_port,
        scheduler_host: scheduler.host,
        scheduler_port: scheduler.port,
        scheduler_connect_timeout_seconds: u16::MAX,
        vcores: cores.map_or(0, usize::from),
        work_dir: Some(folder.0.to_string_lossy().into()),
        // For the jobs of a scheduler that has died.
        job_data_ttl_seconds: 24 * 3600,
        job_data_clean_up_interval_seconds: 3600,
        grpc_max_decoding_message_size: LARGEST_MESSAGE,
        grpc_max_encoding_message_size: LARGEST_MESSAGE,
        executor_heartbeat_interval_seconds: 1,
        // The rest is for the files that are being read and written.
        memory_pool_size: Some(memory as u64 / 4 * 3),
        override_execution_engine: Some(Arc::new(Engine(DefaultExecutionEngine::new()))),
        override_function_registry: Some(Arc::new(process::built_ins().into())),
        override_physical_codec: Some(Arc::new(Codec::default())),
        ..ExecutorProcessConfig::default()
    };
    TERMINATING.store(false, Ordering::Release);
    start_executor_process(Arc::new(config))
        .await
        .map_err(|cause| Error::new(format!("the executor has failed: {cause}")))
}

/// Ballista's own, with our guards and our errors.
struct Engine(DefaultExecutionEngine);

#[derive(Debug)]
struct Task {
    inner: Arc<dyn QueryStageExecutor>,
    /// It would shuffle only this task's share of the rows.
    has_inner_shuffle: bool,
    reads_shuffle: bool,
    /// For each node with metrics, whether the scheduler's plan has it too. The scheduler pairs them up by position.
    is_known: Vec<bool>,
}

/// A cast loses its nullability on the way, so decoding a union puts a new one over some inputs.
fn is_added_by_decoding(node: &Arc<dyn ExecutionPlan>) -> bool {
    let is_new =
        |own: &ProjectionExpr| own.expr.downcast_ref::<CastExpr>().is_some_and(|cast| cast.target_nullable().is_some());
    node.downcast_ref::<ProjectionExec>().is_some_and(|projection| projection.expr().iter().any(is_new))
}

impl Task {
    /// Ballista would keep what the first attempt at such a stage has finished beside all of the second, and so repeat
    /// rows. A stage that only reads files is resumed soundly, for as long as nobody has read its result.
    fn is_unsound_repeat(&self, context: &TaskContext) -> bool {
        // Ballista calls a task `TID job/stage.attempt/task.attempt`.
        let is_first = |id: String| id.rsplit('/').nth(1).is_some_and(|stage| stage.ends_with(".0"));
        self.reads_shuffle && !context.task_id().is_some_and(is_first)
    }
}

impl ExecutionEngine for Engine {
    fn create_query_stage_exec(
        &self,
        job: JobId,
        stage: usize,
        task: usize,
        partitions: Vec<usize>,
        plan: Arc<dyn ExecutionPlan>,
        work_dir: &str,
        config: &SessionConfig,
    ) -> datafusion::common::Result<Arc<dyn QueryStageExecutor>> {
        let has_inner_shuffle = plan.exists(|node| Ok(node.is::<RepartitionExec>()))?;
        let reads_shuffle = plan.exists(|node| Ok(node.is::<ShuffleReaderExec>()))?;
        let mut is_known = Vec::new();
        plan.apply(|node| {
            is_known.extend(node.metrics().map(|_| !is_added_by_decoding(node)));
            Ok(TreeNodeRecursion::Continue)
        })?;
        let inner = self.0.create_query_stage_exec(job, stage, task, partitions, plan, work_dir, config)?;
        Ok(Arc::new(Task { inner, has_inner_shuffle, reads_shuffle, is_known }))
    }
}

#[async_trait]
impl QueryStageExecutor for Task {
    async fn execute_query_stage(
        &self,
        task: usize,
        context: Arc<TaskContext>,
    ) -> datafusion::common::Result<Vec<ShuffleWritePartition>> {
        if self.has_inner_shuffle {
            let error = Error::internal("the scheduler has put a shuffle inside a task");
            return Err(failure::to_task_error(&failure::external(error)));
        } else if self.is_unsound_repeat(&context) {
            return Err(failure::broken_off());
        }
        self.inner.execute_query_stage(task, context).await.map_err(|cause| failure::to_task_error(&cause))
    }

    fn collect_plan_metrics(&self) -> Vec<MetricsSet> {
        let all = self.inner.collect_plan_metrics().into_iter().zip(&self.is_known);
        all.filter_map(|(metrics, is_known)| is_known.then_some(metrics)).collect()
    }

    fn collect_column_stats(&self) -> Vec<TaskColumnStats> {
        self.inner.collect_column_stats()
    }
}

impl fmt::Display for Task {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.inner, out)
    }
}
