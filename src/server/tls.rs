//! The certificate that both ports present.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use freshet_api::{Error, Result};
use parking_lot::Mutex;
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use super::door::Stream;

pub struct Tls {
    files: (PathBuf, PathBuf),
    config: Mutex<Arc<ServerConfig>>,
}

fn read((certificate, key): &(PathBuf, PathBuf)) -> Result<Arc<ServerConfig>> {
    let bytes =
        |path: &Path| std::fs::read(path).map_err(|cause| Error::io(format_args!("read `{}`", path.display()), &cause));
    let lacks = |path: &Path, what: &str| {
        Error::new(format!("`{}` holds no {what}", path.display())).hint("give a PEM file that is not encrypted")
    };
    let chain = CertificateDer::pem_slice_iter(&bytes(certificate)?).collect::<Result<Vec<_>, _>>().ok();
    let chain = chain.filter(|chain| !chain.is_empty()).ok_or_else(|| lacks(certificate, "certificate"))?;
    let key = PrivateKeyDer::from_pem_slice(&bytes(key)?).map_err(|_| lacks(key, "private key"))?;
    let builder = ServerConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
    let config = builder
        .with_safe_default_protocol_versions()
        .and_then(|own| own.with_no_client_auth().with_single_cert(chain, key));
    config.map(Arc::new).map_err(|cause| {
        Error::new(format!("cannot use the certificate: {cause}")).hint("check that --tls-key belongs to --tls-cert")
    })
}

impl Tls {
    pub fn open(files: (PathBuf, PathBuf)) -> Result<Self> {
        Ok(Self { config: Mutex::new(read(&files)?), files })
    }

    pub fn reload(&self) -> Result<()> {
        read(&self.files).map(|config| *self.config.lock() = config)
    }

    pub async fn accept(&self, stream: TcpStream) -> std::io::Result<Box<dyn Stream>> {
        let acceptor = TlsAcceptor::from(Arc::clone(&self.config.lock()));
        Ok(Box::new(acceptor.accept(stream).await?))
    }
}
