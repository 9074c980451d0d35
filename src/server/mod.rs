//! The daemon: its start, its reloads and its end, and what its two protocols share.

mod door;
mod folder;
mod http;
pub mod notices;
mod parameters;
pub mod postgres;
mod service;
mod tls;

use std::{net::SocketAddr, os::unix::net::UnixDatagram, path::PathBuf, sync::Arc, time::Duration};

use freshet_api::{Error, Result, options::secrets};
use tokio::signal::unix::Signal;
use tokio_util::task::AbortOnDropHandle;

pub use self::service::SPARE_THREAD_LIFE;
use self::{door::Door, folder::Folder, service::Service};
use crate::{Engine, Session};

/// How long the statements that are running get to finish once the daemon is told to stop.
const GRACE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Options {
    /// A folder of .sql files, applied at the start and on SIGHUP
    #[arg(long, value_name = "DIR")]
    pipelines: Option<PathBuf>,

    /// Where the Postgres protocol is served
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:5480", value_parser = address)]
    pg_listen: SocketAddr,

    /// Where the console, the API and the metrics are served
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8480", value_parser = address)]
    http_listen: SocketAddr,

    /// A PEM certificate chain; with it, both ports take only TLS
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,

    /// The certificate's PEM key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,

    /// A folder or file that clients may read, beside the warehouse; may be repeated
    #[arg(long, value_name = "PATH")]
    allow_path: Vec<PathBuf>,

    /// A variable or file that clients may use in ${env:} or ${file:}; may be repeated
    #[arg(long, value_name = "NAME")]
    allow_secret: Vec<String>,

    /// A name that HTTP clients may reach the daemon by, beside localhost and its address; may be repeated
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,

    /// The most SQL connections, and the most HTTP requests that run statements
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = clap::value_parser!(u16).range(1..))]
    max_connections: u16,
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let found = std::net::ToSocketAddrs::to_socket_addrs(text).ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
    found.ok_or_else(|| "give it as HOST:PORT".into())
}

pub fn password() -> Result<Option<String>> {
    match std::env::var("FRESHET_PASSWORD") {
        Err(std::env::VarError::NotPresent) => Ok(None),
        Ok(password) if !password.is_empty() => {
            secrets::remember(&password);
            Ok(Some(password))
        }
        _ => Err(Error::new("FRESHET_PASSWORD is empty, or is not UTF-8").hint("give it a value, or unset it")),
    }
}

pub struct Daemon {
    service: Arc<Service>,
    _presence: std::fs::File,
}

impl Daemon {
    /// Listens, though statements wait until it is ready. Each client's settings start from those of `session`.
    pub fn start(engine: &Engine, session: Session, options: Options) -> Result<Self> {
        let password = password()?;
        let addresses = [options.pg_listen, options.http_listen];
        if let Some(open) = addresses.iter().find(|address| !address.ip().to_canonical().is_loopback()) {
            if password.is_none() {
                return Err(Error::new(format!("listening on {open}, beyond loopback, needs a password"))
                    .hint("set FRESHET_PASSWORD, or listen on 127.0.0.1"));
            } else if options.tls_cert.is_none() {
                tracing::warn!("without --tls-cert, rows and the HTTP token cross the network in the clear");
            }
        }
        let folder = options.pipelines.clone().map(Folder::open).transpose()?;
        let service = Arc::new(Service::new(engine, session, &options, password, folder)?);
        let (sql, web) =
            (Door::open(addresses[0], "--pg-listen", &service)?, Door::open(addresses[1], "--http-listen", &service)?);
        let (presence, scheme) = (engine.settle_in()?, if service.tls.is_some() { "https" } else { "http" });
        tracing::info!("listening: SQL on postgres://{}, HTTP on {scheme}://{}", sql.address, web.address);
        service.connections.spawn(postgres::serve(sql, Arc::clone(&service)));
        service.connections.spawn(http::serve(web, Arc::clone(&service)));
        Ok(Self { service, _presence: presence })
    }

    /// Applies the files and resumes the rest, and does so again with each of `hangups`. It never returns.
    pub async fn run(&self, mut hangups: Signal) {
        let service = &self.service;
        loop {
            let round = match &service.folder {
                Some(folder) => {
                    folder.apply(&service.session).await.inspect_err(|error| tracing::error!("{error}")).ok()
                }
                None => None,
            };
            if !service.is_ready() {
                if let Err(error) = service.engine.resume_all().await {
                    tracing::error!("{error}");
                }
                service.ready.cancel();
                tracing::info!("ready");
                tell_systemd("READY=1");
            }
            let _rest = round.map(|round| AbortOnDropHandle::new(tokio::spawn(round.finish())));
            if hangups.recv().await.is_none() {
                std::future::pending::<()>().await;
            }
            tracing::info!("reloading");
            if let Some(Err(error)) = service.tls.as_ref().map(tls::Tls::reload) {
                tracing::error!("{}", error.context("the old certificate stays"));
            }
        }
    }

    /// Commits what the pipelines hold. Those that have failed have said so, and are no failure of the daemon.
    pub async fn drain(&self) {
        let Service { engine, closing, closed, clients, .. } = &*self.service;
        tracing::info!("stopping");
        tell_systemd("STOPPING=1");
        closing.cancel();
        engine.stop();
        clients.close();
        let _ = tokio::time::timeout(GRACE, clients.wait()).await;
        closed.cancel();
        let _ = tokio::time::timeout(Duration::from_secs(1), clients.wait()).await;
        let _ = engine.wait().await;
    }
}

fn tell_systemd(news: &str) {
    if let Some((path, socket)) = std::env::var_os("NOTIFY_SOCKET").zip(UnixDatagram::unbound().ok())
        && let Err(cause) = socket.send_to(news.as_bytes(), &path)
    {
        tracing::warn!("cannot notify systemd at `{}`: {cause}", path.display());
    }
}
