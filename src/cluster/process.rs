//! What the scheduler and the executors have in common.

use std::{
    net::{SocketAddr, ToSocketAddrs},
    sync::LazyLock,
};

use datafusion::execution::{SessionState, SessionStateBuilder};
use freshet_api::{Error, Result};

/// A session with DataFusion's own functions, which a plan names without describing them.
pub fn built_ins() -> &'static SessionState {
    static SESSION: LazyLock<SessionState> =
        LazyLock::new(|| SessionStateBuilder::new().with_default_features().build());
    &SESSION
}

pub fn address(text: &str) -> Result<SocketAddr, String> {
    let found = text.to_socket_addrs().ok().and_then(|mut found| found.next());
    found.ok_or("give it as HOST:PORT, such as 127.0.0.1:50050".into())
}

pub fn host(text: &str) -> Result<String, String> {
    super::Endpoint::parse(&format!("{text}:1")).map(|own| own.host).map_err(|_| "give a host's name or address".into())
}

/// As in a URL.
pub fn host_of(address: SocketAddr) -> String {
    if address.is_ipv6() { format!("[{}]", address.ip()) } else { address.ip().to_string() }
}

/// The host by which others reach a process that listens at `address`.
pub fn advertised(address: SocketAddr, given: Option<String>) -> Result<String> {
    if given.is_none() && address.ip().is_unspecified() {
        return Err(Error::new(format!("the cluster cannot reach this process at {}", address.ip()))
            .hint("add --advertise with this machine's name or address"));
    }
    if !address.ip().is_loopback() {
        tracing::warn!("{} has no login and no encryption; only a trusted network may reach it", host_of(address));
    }
    Ok(given.unwrap_or_else(|| host_of(address)))
}

pub fn cannot_listen(address: SocketAddr, cause: &std::io::Error) -> Error {
    Error::new(format!("cannot listen on {address}: {cause}")).hint("choose another address with --listen")
}

struct Warnings;

impl log::Log for Warnings {
    fn enabled(&self, about: &log::Metadata) -> bool {
        about.level() <= log::Level::Warn && about.target().starts_with("ballista")
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata()) {
            tracing::warn!("{}", record.args());
        }
    }

    fn flush(&self) {}
}

/// Has Ballista's warnings appear among ours.
pub fn show_warnings() {
    if log::set_logger(&Warnings).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
}
