//! The Postgres protocol. `pgwire` reads and writes the messages and does SCRAM. The conversation is our own, so that
//! it can bound what a client sends, pass warnings on, and end a statement whose client has gone.

mod answer;
mod arguments;
mod catalog;
mod chores;
mod commands;
mod connection;
mod extended;
mod failure;
mod login;
mod values;
mod wire;

use std::sync::Arc;

pub use self::login::{CELLS_AS_JSON, DIRECTORY};
use self::{connection::Connection, login::Registry};
use super::{door::Door, service::Service};

pub(super) async fn serve(door: Door, service: Arc<Service>) {
    let registry = Arc::new(Registry::new(service.password.as_deref()));
    let visit = |stream, guest: Arc<super::door::Guest>| {
        let (service, registry) = (Arc::clone(&service), Arc::clone(&registry));
        async move {
            let login = tokio::time::timeout(super::door::HANDSHAKE, login::log_in(stream, &service, &registry));
            let Some(Ok(Some((wire, parameters)))) = service.closing.run_until_cancelled(login).await else { return };
            let (mut connection, seat) = (Connection::new(&service, wire), service.sql_seats.try_acquire());
            let _busy = seat.is_ok().then(|| guest.busy());
            let ending = match seat {
                Ok(_) => connection.converse(&parameters, &registry).await,
                Err(_) => Err(failure::Failure::fatal(failure::TOO_MANY, service.too_many("connections"))),
            };
            connection.close(ending).await;
        }
    };
    door.admit(&service, visit).await;
}
