//! `freshet cluster scheduler`.

use std::{
    collections::BTreeSet,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use ballista_scheduler::{
    cluster::BallistaCluster,
    config::SchedulerConfig,
    scheduler_process::{create_scheduler, start_grpc_service_with_listener},
    scheduler_server::SchedulerServer,
};
use datafusion::execution::SessionStateBuilder;
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};
use freshet_api::{Error, Result, options::units};

use super::{LARGEST_MESSAGE, codec::Codec, process};

#[derive(clap::Args)]
pub struct Options {
    /// Where executors and refreshes reach it
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:50050", value_parser = process::address)]
    listen: SocketAddr,

    /// The name by which executors reach this machine, if it is not that of --listen
    #[arg(long, value_name = "HOST", value_parser = process::host)]
    advertise: Option<String>,

    /// How long an executor may be silent before its tasks go to others
    #[arg(long, value_name = "TIME", default_value = "15s", value_parser = timeout)]
    executor_timeout: Duration,
}

fn timeout(text: &str) -> Result<Duration, String> {
    let range = Duration::from_secs(3)..=Duration::from_secs(3600);
    units::duration(text).ok().filter(|time| range.contains(time)).ok_or("give a time from 3s to 1h".into())
}

pub async fn run(Options { listen, advertise, executor_timeout }: Options) -> Result<()> {
    process::show_warnings();
    let external_host = process::advertised(listen, advertise)?;
    let listener =
        tokio::net::TcpListener::bind(listen).await.map_err(|cause| process::cannot_listen(listen, &cause))?;
    let address = listener.local_addr().map_err(|cause| process::cannot_listen(listen, &cause))?;
    let session = |config| Ok(SessionStateBuilder::new().with_config(config).with_default_features().build());
    let config = SchedulerConfig {
        external_host,
        bind_host: process::host_of(address),
        bind_port: address.port(),
        executor_timeout_seconds: executor_timeout.as_secs(),
        expire_dead_executor_interval_seconds: 1,
        // `watch` ends such jobs, and also those that come when no executor is left.
        no_executors_grace_period_seconds: 24 * 3600,
        finished_job_state_clean_up_interval_seconds: 300,
        grpc_server_max_decoding_message_size: LARGEST_MESSAGE,
        grpc_server_max_encoding_message_size: LARGEST_MESSAGE,
        grpc_client_max_message_size: LARGEST_MESSAGE,
        override_session_builder: Some(Arc::new(session)),
        override_physical_codec: Some(Arc::new(Codec::default())),
        ..SchedulerConfig::default()
    };
    let failed = |cause| Error::new(format!("the scheduler has failed: {cause}"));
    let cluster = BallistaCluster::new_from_config(&config).await.map_err(failed)?;
    let scheduler = create_scheduler(cluster, Arc::new(config)).await.map_err(failed)?;
    tracing::info!("the scheduler listens at df://{address}");
    tokio::select! {
        () = watch(scheduler.clone(), executor_timeout) => Ok(()),
        outcome = start_grpc_service_with_listener(listener, scheduler) => outcome.map_err(failed),
    }
}

/// Tells who comes and goes, and cancels the jobs that would wait for an executor forever.
async fn watch(scheduler: SchedulerServer<LogicalPlanNode, PhysicalPlanNode>, patience: Duration) {
    let (mut known, mut last_seen) = (BTreeSet::new(), Instant::now());
    loop {
        tokio::time::sleep(Duration::from_millis(200)).await;
        let executors = scheduler.state.executor_manager.get_executors_state().await.unwrap_or_default();
        let present: BTreeSet<_> =
            executors.iter().map(|(own, ..)| (own.host.clone(), own.port, own.id.clone())).collect();
        for (verb, changed) in [("left", known.difference(&present)), ("joined", present.difference(&known))] {
            for (host, port, _) in changed {
                tracing::info!("the executor at {host}:{port} has {verb}; the cluster has {}", present.len());
            }
        }
        known = present;
        if !known.is_empty() {
            last_seen = Instant::now();
        } else if last_seen.elapsed() > patience {
            for job in scheduler.state.task_manager.get_running_job_cache().keys() {
                let _ = scheduler.cancel_job(job.clone()).await;
            }
        }
    }
}
