//! The one HTTP client for S3 and catalogs. Its connections live on threads of their own, so that they outlast the
//! runtime that opened them, and so that code which cannot await can wait for a request.

use std::sync::LazyLock;

use freshet_api::{Error, Result};
use object_store::{
    ClientOptions,
    client::{HttpClient, HttpConnector, SpawnedReqwestConnector},
};
use tokio::runtime::{Builder, Handle, Runtime, RuntimeFlavor};

/// For one request with its body, which is a few megabytes at most.
const TIMEOUT: std::time::Duration = std::time::Duration::from_secs(30);

pub fn runtime() -> Result<&'static Handle> {
    static RUNTIME: LazyLock<std::io::Result<Runtime>> =
        LazyLock::new(|| Builder::new_multi_thread().worker_threads(2).thread_name("network").enable_all().build());
    RUNTIME.as_ref().map(Runtime::handle).map_err(|cause| Error::io("start the network's threads", cause))
}

pub fn client() -> Result<HttpClient> {
    static CLIENT: LazyLock<Result<HttpClient>> = LazyLock::new(|| {
        let options = ClientOptions::new().with_allow_http(true).with_timeout(TIMEOUT);
        let client = SpawnedReqwestConnector::new(runtime()?.clone()).connect(&options);
        client.map_err(|cause| Error::new(format!("cannot set up HTTP: {cause}")))
    });
    CLIENT.clone()
}

/// Blocks until `work` is done.
pub fn wait<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    let (sender, receiver) = std::sync::mpsc::channel();
    runtime()?.spawn(async move { sender.send(work.await) });
    let is_worker = Handle::try_current().is_ok_and(|own| own.runtime_flavor() == RuntimeFlavor::MultiThread);
    let outcome = if is_worker { tokio::task::block_in_place(|| receiver.recv()) } else { receiver.recv() };
    outcome.map_err(Error::internal)?
}

/// The innermost cause, which is the one that says what happened.
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

/// For an option that holds a server's address. The result does not end in a slash.
pub fn address(text: &str) -> Result<String, String> {
    let text = text.trim();
    let url = url::Url::parse(&if text.contains("://") { text.into() } else { format!("https://{text}") }).ok();
    let is_plain = |url: &url::Url| {
        matches!(url.scheme(), "http" | "https")
            && url.username().is_empty()
            && url.password().is_none()
            && url.query().is_none()
            && url.fragment().is_none()
    };
    let url = url.filter(is_plain).ok_or("an address such as 'https://host:port', without a login or a query")?;
    Ok(url.as_str().trim_end_matches('/').into())
}

/// For an option whose value goes into a header.
pub fn header_text(text: &str) -> Result<String, String> {
    let text = text.trim();
    let is_plain = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic());
    is_plain.then(|| text.into()).ok_or("printable ASCII without spaces".into())
}

#[derive(Debug)]
pub(crate) struct Shared(pub HttpClient);

impl HttpConnector for Shared {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(self.0.clone())
    }
}
