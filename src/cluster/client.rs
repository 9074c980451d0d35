//! Sends a job to the scheduler, waits for it, and fetches its result from the executors.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use ballista_core::{
    client::BallistaClient,
    config::{BALLISTA_CLIENT_GRPC_MAX_MESSAGE_SIZE, BALLISTA_CLIENT_IO_RETRY_WAIT_TIME_MS},
    extension::SessionConfigHelperExt,
    serde::protobuf::{
        CancelJobParams, CleanJobDataParams, ExecuteQueryParams, GetJobMetricsParams, GetJobStatusParams, KeyValuePair,
        PartitionLocation, execute_query_params::Query, execute_query_result, job_status::Status,
        operator_metric::Metric, scheduler_grpc_client::SchedulerGrpcClient,
    },
    utils::{GrpcClientConfig, create_grpc_client_endpoint},
    version::insert_version_header,
};
use datafusion::prelude::SessionConfig;
use freshet_api::{Error, Result};
use freshet_storage::network::root_cause;
use freshet_table::Batches;
use futures::{StreamExt, TryStreamExt, future::BoxFuture};
use tonic::transport::Channel;

use super::{
    Endpoint, LARGEST_MESSAGE,
    chore::ROWS_READ,
    failure::{self, BROKEN_OFF},
};

/// For the answer to one request, and for the next rows of a result.
const PATIENCE: Duration = Duration::from_secs(30);
/// How often a job is sent, if what stops it is the loss of an executor.
const ATTEMPTS: usize = 4;

pub struct Connection {
    scheduler: Endpoint,
    client: SchedulerGrpcClient<Channel>,
}

pub struct Submission<'a> {
    pub plan: Vec<u8>,
    pub config: &'a SessionConfig,
}

/// Cancels the job if it still runs, and frees its files on the executors.
struct Job {
    id: String,
    has_ended: bool,
    client: SchedulerGrpcClient<Channel>,
}

impl Drop for Job {
    fn drop(&mut self) {
        let (mut client, job_id, has_ended) = (self.client.clone(), self.id.clone(), self.has_ended);
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        runtime.spawn(async move {
            match has_ended {
                true => drop(client.clean_job_data(CleanJobDataParams { job_id, remove_stage_ids: Vec::new() }).await),
                false => drop(client.cancel_job(CancelJobParams { job_id }).await),
            }
        });
    }
}

fn unreachable(scheduler: &Endpoint, cause: &str) -> Error {
    Error::transient(format!("cannot reach the scheduler at {scheduler}: {cause}"))
        .hint("nothing has changed; start it with `freshet cluster scheduler`, or choose another computing resource")
}

fn lost_result(cause: impl std::fmt::Display) -> Error {
    Error::transient(format!("cannot fetch a result from an executor: {cause}"))
        .hint("nothing has changed; this machine must reach each executor at its --advertise address")
}

/// The scheduler still lists what a lost executor had finished, beside the same partition from another.
fn has_repeats(result: &[PartitionLocation]) -> bool {
    let partitions = result.iter().map(|location| location.partition_id.as_ref().map(|own| own.partition_id));
    partitions.collect::<HashSet<_>>().len() < result.len()
}

async fn fetch(location: PartitionLocation) -> Result<Batches> {
    let layout = location.layout();
    let (executor, partition) =
        location.executor_meta.zip(location.partition_id).ok_or_else(|| lost_result("it has no address"))?;
    let (host, port) = (&executor.host, executor.port as u16);
    let rows = async {
        let mut client = BallistaClient::try_new(host, port, LARGEST_MESSAGE as usize, false, None, 1, 0, 0, 0).await?;
        client.fetch_partition(&executor.id, &partition.into(), location.file_id, layout, true).await
    };
    let rows = tokio::time::timeout(PATIENCE, rows).await.map_err(lost_result)?.map_err(lost_result)?;
    let next = |mut rows: datafusion::execution::SendableRecordBatchStream| async move {
        let batch = tokio::time::timeout(PATIENCE, rows.try_next()).await.map_err(lost_result)?.map_err(lost_result)?;
        Ok(batch.map(|batch| (batch, rows)))
    };
    Ok(futures::stream::try_unfold(rows, next).boxed())
}

impl Connection {
    pub async fn open(scheduler: &Endpoint) -> Result<Self> {
        let config =
            GrpcClientConfig { connect_timeout_seconds: 10, timeout_seconds: PATIENCE.as_secs(), ..Default::default() };
        let endpoint =
            create_grpc_client_endpoint(format!("http://{}:{}", scheduler.host, scheduler.port), Some(&config));
        let channel =
            async { endpoint?.connect().await }.await.map_err(|cause| unreachable(scheduler, &root_cause(&cause)))?;
        let client = SchedulerGrpcClient::new(channel)
            .max_encoding_message_size(LARGEST_MESSAGE as usize)
            .max_decoding_message_size(LARGEST_MESSAGE as usize);
        Ok(Self { scheduler: scheduler.clone(), client })
    }

    fn failed(&self, status: &tonic::Status) -> Error {
        let cause = std::error::Error::source(status).map_or_else(|| status.message().into(), root_cause);
        unreachable(&self.scheduler, &cause)
    }

    /// Returns what `take` makes of the job's result, and how many rows the job has read.
    pub async fn run<'a, T>(
        &self,
        submission: &Submission<'_>,
        take: impl Fn(Batches) -> BoxFuture<'a, Result<T>>,
    ) -> Result<(T, u64)> {
        let mut attempt = 0;
        loop {
            attempt += 1;
            let mut job = self.submit(submission).await?;
            let error = match self.wait(&mut job).await {
                Ok(result) => match take(futures::stream::iter(result).then(fetch).try_flatten().boxed()).await {
                    Ok(taken) => return Ok((taken, Self::rows_read(&job).await)),
                    Err(error) if error.is_transient() => error,
                    Err(error) => return Err(error),
                },
                Err(error) if error.message().ends_with(BROKEN_OFF) => error,
                Err(error) => return Err(error),
            };
            if attempt == ATTEMPTS {
                return Err(error);
            }
            tracing::warn!("{}; the job is sent again", error.message());
        }
    }

    async fn submit(&self, Submission { plan, config }: &Submission<'_>) -> Result<Job> {
        let own = [
            (BALLISTA_CLIENT_GRPC_MAX_MESSAGE_SIZE, LARGEST_MESSAGE.to_string()),
            (BALLISTA_CLIENT_IO_RETRY_WAIT_TIME_MS, "300".into()),
        ];
        let mut settings = config.to_key_value_pairs();
        settings.extend(own.map(|(key, value)| KeyValuePair { key: key.into(), value: Some(value) }));
        let (id, query) = (uuid::Uuid::new_v4().to_string(), Some(Query::PhysicalPlan(plan.clone())));
        let mut request =
            tonic::Request::new(ExecuteQueryParams { session_id: id.clone(), settings, operation_id: id, query });
        insert_version_header(request.metadata_mut());
        let mut client = self.client.clone();
        match client.execute_query(request).await.map_err(|status| self.failed(&status))?.into_inner().result {
            Some(execute_query_result::Result::Success(job)) => Ok(Job { id: job.job_id, has_ended: false, client }),
            refusal => Err(Error::new(format!("the scheduler at {} refuses the plan: {refusal:?}", self.scheduler))
                .hint("run the same release of Freshet here, on the scheduler and on every executor")),
        }
    }

    async fn wait(&self, job: &mut Job) -> Result<Vec<PartitionLocation>> {
        let (started, mut is_known) = (Instant::now(), false);
        loop {
            tokio::time::sleep((started.elapsed() / 20).clamp(Duration::from_millis(2), Duration::from_millis(200)))
                .await;
            let reply = job.client.get_job_status(GetJobStatusParams { job_id: job.id.clone() }).await;
            let status = reply.map_err(|status| self.failed(&status))?.into_inner().status.and_then(|job| job.status);
            job.has_ended = matches!(status, Some(Status::Successful(_) | Status::Failed(_)));
            match status {
                Some(Status::Successful(job)) if has_repeats(&job.partition_location) => {
                    return Err(failure::lost_executor());
                }
                Some(Status::Successful(job)) => return Ok(job.partition_location),
                Some(Status::Failed(job)) => return Err(self.explain(&job.error)),
                Some(Status::Queued(_) | Status::Running(_)) => is_known = true,
                None if is_known || started.elapsed() > PATIENCE => {
                    return Err(unreachable(&self.scheduler, "it has lost the job, as after a restart"));
                }
                None => {}
            }
        }
    }

    fn explain(&self, failure: &str) -> Error {
        let scheduler = &self.scheduler;
        failure::of_task(failure).unwrap_or_else(|| match failure {
            // The scheduler cancels a job for no other reason.
            "Cancelled" => Error::transient(format!("the cluster at {scheduler} has no executor"))
                .hint("nothing has changed; start one with `freshet cluster executor`"),
            _ => Error::transient(format!("the cluster at {scheduler} has failed the job: {}", failure.trim()))
                .hint("nothing has changed; the logs of the scheduler and the executors may say more"),
        })
    }

    async fn rows_read(job: &Job) -> u64 {
        let reply = job.client.clone().get_job_metrics(GetJobMetricsParams { job_id: job.id.clone() }).await;
        let stages = match reply {
            Ok(reply) => reply.into_inner().stages,
            Err(status) => {
                tracing::warn!(
                    "`rows_read` leaves out a job whose counts the scheduler does not give: {}",
                    status.message()
                );
                return 0;
            }
        };
        let metrics = stages.into_iter().flat_map(|stage| stage.operators).flat_map(|operator| operator.metrics);
        let counts = metrics.filter_map(|own| match own.metric {
            Some(Metric::Count(count)) if count.name == ROWS_READ => Some(count.value),
            _ => None,
        });
        counts.sum()
    }
}
