//! Connections, and their errors in our words.

use std::{collections::HashMap, sync::Arc, time::Duration};

use freshet_api::{Error, Result};
use freshet_database::{
    RESNAPSHOT,
    settings::{Settings, TlsMode},
};
use pgwire_replication::{PgWireError, Publication, ReplicationConfig, TlsConfig};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
};
use tokio::sync::Mutex;
use tokio_postgres::{Client, SimpleQueryMessage, config::SslMode};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::types::Kind;

/// Snapshots and the log both give values as text, and these make it the same whatever the server's own settings.
/// The server takes our questions of its catalog for costly, and would compile them each time.
const SESSION: &str = "-c DateStyle=ISO -c TimeZone=UTC -c IntervalStyle=iso_8601 -c extra_float_digits=3 -c bytea_output=hex \
    -c lc_monetary=C -c standard_conforming_strings=on -c search_path=pg_catalog -c row_security=off \
    -c statement_timeout=0 -c idle_in_transaction_session_timeout=0 -c synchronous_commit=local -c jit=off";

pub struct Server {
    pub settings: Settings,
    pub database: String,
    /// One that the user has named.
    pub publication: Option<String>,
    /// For short questions.
    shared: Mutex<Option<Arc<Client>>>,
    /// Held while a temporary slot exists, so that one spare is enough.
    pub exporting: Mutex<()>,
    /// By the oid and the modifier of each type.
    pub kinds: parking_lot::Mutex<HashMap<(u32, i32), Kind>>,
}

pub fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub fn text_literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// Checks as much of a certificate as the mode asks for.
#[derive(Debug)]
struct Verifier {
    chain: Option<Arc<WebPkiServerVerifier>>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        between: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        revocation: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        use CertificateError::{NotValidForName, NotValidForNameContext};
        match self.chain.as_ref().map(|chain| chain.verify_server_cert(own, between, name, revocation, now)) {
            Some(Err(rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. })))
                if !self.checks_name =>
            {
                Ok(ServerCertVerified::assertion())
            }
            verified => verified.unwrap_or(Ok(ServerCertVerified::assertion())),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, own, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, own, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn tls(settings: &Settings) -> Result<MakeRustlsConnect> {
    let (mut chain, provider) = (None, Arc::new(aws_lc_rs::default_provider()));
    if settings.tls >= TlsMode::VerifyCa {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match settings.read_authorities()? {
            Some(pem) => CertificateDer::pem_slice_iter(&pem).flatten().collect(),
            None => rustls_native_certs::load_native_certs().certs,
        });
        let none = |_| {
            Error::new("there is no authority to check the server's certificate by").hint("check 'ssl.ca.location'")
        };
        chain = Some(
            WebPkiServerVerifier::builder_with_provider(Arc::new(roots), Arc::clone(&provider))
                .build()
                .map_err(none)?,
        );
    }
    let algorithms = provider.signature_verification_algorithms;
    let verifier = Arc::new(Verifier { chain, checks_name: settings.tls == TlsMode::VerifyFull, algorithms });
    let config =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions().map_err(Error::internal)?;
    Ok(MakeRustlsConnect::new(config.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth()))
}

/// By its SQLSTATE.
fn of_server(address: &str, code: &str, message: &str) -> Error {
    let message = format!("Postgres at `{address}` says: {message}");
    match code {
        "28P01" | "28000" => Error::new(message).hint("check 'username', 'password' and 'ssl.mode'"),
        "3D000" => Error::new(message).hint("check 'database-name'"),
        "42501" => Error::new(message).hint("`freshet check` prints the statements that grant what is needed"),
        "53400" => Error::transient(message)
            .hint("a snapshot needs one spare slot: raise max_replication_slots, or drop a slot"),
        "55006" => Error::transient(message).hint("only one process can read a slot at a time"),
        "42704" | "55000" | "58P01" => Error::new(message).hint(RESNAPSHOT),
        _ if ["08", "40", "53", "57", "55P03"].iter().any(|class| code.starts_with(class)) => Error::transient(message),
        _ => Error::new(message),
    }
}

pub fn explain(address: &str, cause: &tokio_postgres::Error) -> Error {
    let why = std::error::Error::source(cause).map_or_else(|| cause.to_string(), |inner| format!("{cause}: {inner}"));
    match cause.as_db_error() {
        Some(own) => of_server(address, own.code().code(), own.message()),
        None if why.contains("certificate") => Error::new(format!("cannot trust Postgres at `{address}`: {why}"))
            .hint("check 'ssl.ca.location' and 'hostname'"),
        None if why.contains("does not support TLS") => Error::new(format!("Postgres at `{address}` has no TLS"))
            .hint("turn it on there, or set 'ssl.mode' = 'prefer'"),
        None => Error::transient(format!("cannot reach Postgres at `{address}`: {why}")),
    }
}

impl Server {
    pub fn new(settings: &Settings, database: String, publication: Option<String>) -> Self {
        let (shared, exporting, kinds) = Default::default();
        Self { settings: settings.clone(), database, publication, shared, exporting, kinds }
    }

    pub fn explain_replication(&self, cause: PgWireError) -> Error {
        let address = self.settings.address();
        match &cause {
            PgWireError::Server(text) => {
                let (message, code) = text.trim_end_matches(')').rsplit_once(" (SQLSTATE ").unwrap_or((text, ""));
                of_server(&address, code, message)
            }
            PgWireError::Io(_) => Error::transient(format!("cannot reach Postgres at `{address}`: {cause}")),
            _ => Error::new(format!("cannot read the log of Postgres at `{address}`: {cause}")),
        }
    }

    pub async fn connect(&self) -> Result<Client> {
        let (own, mut config) = (&self.settings, tokio_postgres::Config::new());
        config.host(&own.host).port(own.port).user(&own.user).password(&own.password).dbname(&self.database);
        config.application_name("freshet").options(SESSION).keepalives_idle(Duration::from_secs(30));
        config.tcp_user_timeout(Duration::from_secs(120)).ssl_mode(match own.tls {
            TlsMode::Disable => SslMode::Disable,
            TlsMode::Prefer => SslMode::Prefer,
            _ => SslMode::Require,
        });
        let connecting = async { config.connect(tls(own)?).await.map_err(|cause| explain(&own.address(), &cause)) };
        let (client, connection) = own.in_time(connecting).await?;
        tokio::spawn(connection);
        Ok(client)
    }

    pub fn replication(&self, slot: &str, publication: &str) -> ReplicationConfig {
        use pgwire_replication::SslMode::{Disable, Prefer, Require, VerifyCa, VerifyFull};
        let own = &self.settings;
        let mode = [Disable, Prefer, Require, VerifyCa, VerifyFull][own.tls as usize];
        let publication = Publication::from(quote(publication));
        let mut config = ReplicationConfig::new(&own.host, &own.user, &own.password, &self.database, slot, publication)
            .with_port(own.port)
            .with_tls(TlsConfig {
                mode,
                ca_pem_path: own.authorities.clone(),
                sni_hostname: Some(own.host.clone()),
                ..TlsConfig::default()
            })
            .with_options(SESSION);
        config.application_name = Some("freshet".into());
        config
    }

    /// Making a slot waits for the transactions that are writing, and this says so if that takes a while.
    pub async fn after_transactions<T>(&self, making: impl Future<Output = T>) -> T {
        let mut making = std::pin::pin!(making);
        if let Ok(made) = tokio::time::timeout(Duration::from_secs(5), &mut making).await {
            return made;
        }
        let oldest =
            "SELECT pid FROM pg_stat_activity WHERE backend_xid IS NOT NULL ORDER BY age(backend_xid) DESC LIMIT 3";
        let processes = self.ask(oldest).await.unwrap_or_default().concat().join(", ");
        tracing::warn!(
            "a snapshot of Postgres at `{}` waits for the open transactions of the processes {processes}",
            self.settings.address()
        );
        making.await
    }

    pub async fn shared(&self) -> Result<Arc<Client>> {
        let mut shared = self.shared.lock().await;
        match shared.as_ref().filter(|client| !client.is_closed()) {
            Some(client) => Ok(Arc::clone(client)),
            None => Ok(Arc::clone(shared.insert(Arc::new(self.connect().await?)))),
        }
    }

    /// Each value as text, and NULL as none at all.
    pub async fn ask_on(&self, client: &Client, sql: &str) -> Result<Vec<Vec<String>>> {
        let messages = client.simple_query(sql).await.map_err(|cause| explain(&self.settings.address(), &cause))?;
        let texts = |message| {
            let SimpleQueryMessage::Row(row) = message else { return None };
            Some((0..row.len()).map(|index| row.get(index).unwrap_or_default().to_owned()).collect())
        };
        Ok(messages.into_iter().filter_map(texts).collect())
    }

    pub async fn ask(&self, sql: &str) -> Result<Vec<Vec<String>>> {
        self.ask_on(&*self.shared().await?, sql).await
    }
}
