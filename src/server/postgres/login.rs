//! The start of a connection: TLS, the password, and the key by which its statements can be cancelled.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use bytes::BytesMut;
use freshet_api::Error;
use parking_lot::Mutex;
use pgwire::{
    api::auth::{
        Password,
        sasl::{
            SCRAM_SHA_256_METHOD,
            scram::{SCRAM_ITERATIONS, ScramServerAuth, gen_salted_password},
        },
    },
    messages::{
        DecodeContext, Message, PgWireBackendMessage as Reply, PgWireFrontendMessage as Request,
        startup::{Authentication, NegotiateProtocolVersion, PasswordMessageFamily, Startup},
    },
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_util::sync::CancellationToken;

use super::{
    failure::{Failure, Fallible, NEEDS_TLS, WRONG_PASSWORD},
    wire::Wire,
};
use crate::server::{door::Stream, service::Service};

/// A start-up option of Freshet's own client: each cell comes as JSON text, and counts come as notices.
pub const CELLS_AS_JSON: &str = "freshet.cells-as-json";
/// Another: the folder that relative paths start from.
pub const DIRECTORY: &str = "freshet.directory";

const LARGEST_GREETING: usize = 10_000;
const CANCEL: u32 = 80_877_102;
const ASKS_FOR_TLS: u32 = 80_877_103;
const ASKS_FOR_GSS: u32 = 80_877_104;

/// Holds the token of a connection's current statement.
pub type Canceller = Arc<Mutex<CancellationToken>>;

pub struct Registry {
    salted: Option<Password>,
    cancellers: Mutex<HashMap<[u8; 8], Canceller>>,
}

/// A connection's place in the registry: its process id, and then its secret.
pub struct Enrolment<'a>(&'a Registry, pub [u8; 8]);

impl Registry {
    pub fn new(password: Option<&str>) -> Self {
        let salt = uuid::Uuid::new_v4().into_bytes();
        let salted =
            password.map(|own| Password::new(Some(salt.into()), gen_salted_password(own, &salt, SCRAM_ITERATIONS)));
        Self { salted, cancellers: Mutex::default() }
    }

    pub fn enrol(&self, canceller: &Canceller) -> Enrolment<'_> {
        let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
        let key = ((high ^ low) >> 1).to_be_bytes();
        self.cancellers.lock().insert(key, Arc::clone(canceller));
        Enrolment(self, key)
    }
}

impl Drop for Enrolment<'_> {
    fn drop(&mut self) {
        self.0.cancellers.lock().remove(&self.1);
    }
}

/// Reads no further than its end, so that nothing sent in the clear can pass for encrypted.
async fn greeting(stream: &mut (impl Stream + ?Sized)) -> Option<(u32, BytesMut)> {
    let size = stream.read_u32().await.ok().filter(|size| (8..=LARGEST_GREETING).contains(&(*size as usize)))?;
    let mut packet = BytesMut::from(&size.to_be_bytes()[..]);
    packet.resize(size as usize, 0);
    stream.read_exact(&mut packet[4..]).await.ok()?;
    Some((u32::from_be_bytes(*packet[4..].first_chunk()?), packet))
}

/// Returns the start-up parameters, or `None` if the connection is done with.
pub async fn log_in(
    mut plain: TcpStream,
    service: &Service,
    registry: &Registry,
) -> Option<(Wire, BTreeMap<String, String>)> {
    let (stream, is_secure, (code, mut packet)): (Box<dyn Stream>, _, _) = loop {
        match (greeting(&mut plain).await?, &service.tls) {
            ((ASKS_FOR_TLS, _), Some(tls)) => {
                plain.write_all(b"S").await.ok()?;
                let mut secure = tls.accept(plain).await.ok()?;
                let first = greeting(&mut *secure).await?;
                break (secure, true, first);
            }
            ((ASKS_FOR_TLS | ASKS_FOR_GSS, _), _) => plain.write_all(b"N").await.ok()?,
            (first, _) => break (Box::new(plain), false, first),
        }
    };
    if code == CANCEL {
        let key: [u8; 8] = packet[8..].try_into().ok()?;
        registry.cancellers.lock().get(&key)?.lock().cancel();
        return None;
    }
    let mut wire = Wire::new(stream);
    let login = async {
        let startup = Startup::decode(&mut packet, &DecodeContext::default()).map_err(Failure::malformed)?;
        let startup = startup
            .filter(|own| own.protocol_number_major == 3)
            .ok_or_else(|| Failure::malformed("only version 3 is spoken"))?;
        if service.tls.is_some() && !is_secure {
            return Err(Failure::fatal(
                NEEDS_TLS,
                Error::new("this daemon takes only TLS").hint("connect with sslmode=require"),
            ));
        }
        let unknown: Vec<_> = startup.parameters.keys().filter(|name| name.starts_with("_pq_.")).cloned().collect();
        if startup.protocol_number_minor > 0 || !unknown.is_empty() {
            wire.queue(Reply::NegotiateProtocolVersion(NegotiateProtocolVersion::new(3 << 16, unknown)))?;
        }
        if let Some(salted) = &registry.salted {
            scram(&mut wire, salted.clone()).await?;
        }
        Ok(startup.parameters)
    };
    match login.await {
        Ok(parameters) => Some((wire, parameters)),
        Err(failure) => {
            wire.close(Some(failure)).await;
            None
        }
    }
}

async fn ask(wire: &mut Wire, question: Authentication) -> Fallible<PasswordMessageFamily> {
    wire.queue(Reply::Authentication(question))?;
    wire.flush().await?;
    match wire.receive(LARGEST_GREETING).await? {
        Ok(Request::PasswordMessageFamily(answer)) => Ok(answer),
        _ => Err(Failure::malformed("a password was expected")),
    }
}

async fn scram(wire: &mut Wire, salted: Password) -> Fallible {
    let first = ask(wire, Authentication::SASL(vec![SCRAM_SHA_256_METHOD.into()])).await?;
    let first = first.into_sasl_initial_response().map_err(Failure::malformed)?.data.unwrap_or_default();
    let (challenge, waiting) =
        ScramServerAuth::new().on_client_first_message(&first, salted).map_err(Failure::malformed)?;
    let proof = ask(wire, Authentication::SASLContinue(challenge.into())).await?;
    match waiting.on_client_final_message(&proof.into_sasl_response().map_err(Failure::malformed)?.data) {
        Ok(signature) if signature.starts_with("v=") => {
            wire.queue(Reply::Authentication(Authentication::SASLFinal(signature.into())))
        }
        _ => {
            tracing::warn!("a SQL client gave a wrong password");
            Err(Failure::fatal(
                WRONG_PASSWORD,
                Error::new("password authentication failed").hint("give the daemon's FRESHET_PASSWORD"),
            ))
        }
    }
}
