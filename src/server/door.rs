//! Accepts connections. When there are too many, the one that has done nothing for longest makes room, so that
//! silent ones cannot keep anyone out.

use std::{
    net::SocketAddr,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use freshet_api::{Error, Result};
use parking_lot::Mutex;
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
};
use tokio_util::sync::CancellationToken;

use super::service::Service;

/// For logins, cancellations and probes, while every seat is taken.
const STANDING_ROOM: usize = 128;
/// How long a client has for its handshake.
pub const HANDSHAKE: Duration = Duration::from_secs(15);
/// How long a client may take nothing of its answer, or leave a message unfinished.
pub const STALL: Duration = Duration::from_secs(120);

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send + Sync {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + Sync> Stream for T {}

pub struct Door {
    pub address: SocketAddr,
    listener: TcpListener,
}

pub struct Guest {
    /// The address that it has reached.
    pub local: SocketAddr,
    /// `None` while it holds a seat.
    idle_since: Mutex<Option<Instant>>,
    evicted: CancellationToken,
}

/// Keeps a guest from being evicted.
pub struct Busy<'a>(&'a Guest);

impl Guest {
    pub fn busy(&self) -> Busy<'_> {
        *self.idle_since.lock() = None;
        Busy(self)
    }

    pub fn touch(&self) {
        *self.idle_since.lock() = Some(Instant::now());
    }

    async fn outstays(&self) {
        loop {
            let idle = self.idle_since.lock().map_or(Duration::ZERO, |since| since.elapsed());
            let Some(left) = STALL.checked_sub(idle) else { return };
            if self.evicted.run_until_cancelled(tokio::time::sleep(left)).await.is_none() {
                return;
            }
        }
    }
}

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        self.0.touch();
    }
}

impl Door {
    pub fn open(address: SocketAddr, flag: &str, service: &Service) -> Result<Self> {
        let _threads = service.connections.enter();
        let bind = || {
            let socket =
                if address.is_ipv4() { tokio::net::TcpSocket::new_v4() } else { tokio::net::TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            let listener = socket.listen(1024)?;
            Ok(Self { address: listener.local_addr()?, listener })
        };
        bind().map_err(|cause: std::io::Error| {
            Error::new(format!("cannot listen on {address}: {cause}"))
                .hint(format!("stop what listens there, or give another {flag}"))
        })
    }

    /// Returns when the daemon begins to stop.
    pub async fn admit<Visit>(self, service: &Service, visit: impl Fn(TcpStream, Arc<Guest>) -> Visit)
    where
        Visit: Future<Output = ()> + Send + 'static,
    {
        let mut guests = Vec::<Weak<Guest>>::new();
        while let Some(accepted) = service.closing.run_until_cancelled(self.listener.accept()).await {
            let stream = match accepted {
                Ok((stream, _)) => stream,
                Err(cause) => {
                    tracing::warn!("cannot accept a connection on {}: {cause}", self.address);
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    continue;
                }
            };
            guests.retain(|guest| guest.upgrade().is_some_and(|guest| !guest.evicted.is_cancelled()));
            if guests.len() >= service.max_connections + STANDING_ROOM {
                let idle = guests
                    .iter()
                    .filter_map(Weak::upgrade)
                    .filter_map(|own| Some(((*own.idle_since.lock())?, Arc::clone(&own))));
                idle.min_by_key(|(since, _)| *since).into_iter().for_each(|(_, guest)| guest.evicted.cancel());
            }
            // A client whose machine is gone sends nothing to say so.
            let _ = SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(STALL));
            let _ = stream.set_nodelay(true);
            let (local, idle_since) = (stream.local_addr().unwrap_or(self.address), Mutex::new(Some(Instant::now())));
            let guest = Arc::new(Guest { local, idle_since, evicted: CancellationToken::new() });
            guests.push(Arc::downgrade(&guest));
            let visit = visit(stream, Arc::clone(&guest));
            service.clients.spawn(async move {
                tokio::select! {
                    () = visit => {}
                    () = guest.outstays() => {}
                }
            });
        }
    }
}
