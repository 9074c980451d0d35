//! The store that a catalog's table lies in, with the keys that the catalog hands out for it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use freshet_api::{Error, Options, Result, options::Entry};
use freshet_storage::{address::Address, place::Place, s3};
use object_store::{CredentialProvider, aws::AwsCredential};
use serde_json::Value;
use tokio::sync::Mutex;

use crate::{Catalog, options, rest::Rest};

/// Such keys last a quarter of an hour at least.
const RENEWAL: Duration = Duration::from_secs(300);

/// A server's values are plain text: one that reads like a reference to our secrets is passed over.
fn options_in<'a>(maps: impl IntoIterator<Item = &'a Value>) -> Options {
    let mut options = Options::default();
    for (key, value) in maps.into_iter().filter_map(Value::as_object).flatten() {
        if let Some(value) = value.as_str().filter(|value| !value.contains("${") && key != "s3.use-instance-role") {
            options.set(Entry::new(key, value, "".as_ref()));
        }
    }
    s3::unaliased(&options)
}

/// What the reply about a table says of its store. The credentials with the longest fitting prefix come last.
fn vended(reply: &Value) -> Options {
    let location = reply["metadata"]["location"].as_str().unwrap_or_default();
    let prefix =
        |credentials: &Value| credentials["prefix"].as_str().unwrap_or_default().trim_end_matches('/').to_owned();
    let mut fitting: Vec<_> = reply["storage-credentials"].as_array().into_iter().flatten().collect();
    fitting.retain(|credentials| location.starts_with(&prefix(credentials)));
    fitting.sort_by_key(|credentials| prefix(credentials).len());
    options_in([&reply["config"]].into_iter().chain(fitting.into_iter().map(|credentials| &credentials["config"])))
}

struct VendedKeys {
    rest: Arc<Rest>,
    route: Vec<String>,
    current: Mutex<(Arc<AwsCredential>, Instant)>,
}

impl std::fmt::Debug for VendedKeys {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("vended keys")
    }
}

#[async_trait]
impl CredentialProvider for VendedKeys {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let mut current = self.current.lock().await;
        if current.1.elapsed() > RENEWAL {
            let renewed = async { s3::keys(&vended(&self.rest.get(&self.route).await?.unwrap_or_default())) };
            let keys =
                renewed.await.map_err(|error| object_store::Error::Generic { store: "S3", source: error.into() })?;
            *current = (keys.map_or_else(|| Arc::clone(&current.0), Arc::new), Instant::now());
        }
        Ok(Arc::clone(&current.0))
    }
}

impl Catalog {
    /// Opens a location that the catalog has named. `table` is the route and the reply that it came with, if any.
    pub(crate) async fn open(&self, location: &str, table: Option<(&[String], &Value)>) -> Result<Address> {
        let is_usable = |place: &Place| place.folder().is_none_or(std::path::Path::is_absolute);
        let place = Place::parse(location).ok().filter(is_usable).ok_or_else(|| {
            Error::new(format!("the location `{location}` is not supported"))
                .hint("a table lies on S3 or in a local folder")
        })?;
        if place.folder().is_some() && self.is_from_client() {
            return Err(Error::new(format!("a catalog that a client has defined may not reach `{location}`"))
                .hint("define the catalog in a pipeline file"));
        }
        // What the user says wins over what the catalog says. Where neither has keys, DLF's own serve its store too.
        let signing = [
            (&options::ACCESS_KEY, &s3::ACCESS_KEY),
            (&options::SECRET_KEY, &s3::SECRET_KEY),
            (&options::SECURITY_TOKEN, &s3::TOKEN),
            (&options::REGION, &s3::REGION),
        ];
        let signing = signing
            .iter()
            .filter_map(|(from, to)| Some(Entry { key: to.key.into(), ..self.options.entry(from.key)?.clone() }));
        let (config, vended) = (self.rest.config().await?, table.map(|(_, reply)| vended(reply)).unwrap_or_default());
        let has_keys = |options: &Options| {
            ["s3.access-key", "s3.use-instance-role"].iter().any(|key| options.entry(key).is_some())
        };
        let layers = [&options_in([&config["defaults"], &config["overrides"]]), &vended, &self.options];
        let mut merged: Options = signing.filter(|_| !layers.into_iter().any(has_keys)).collect();
        for layer in layers {
            let is_key =
                |entry: &Entry| [&s3::ACCESS_KEY, &s3::SECRET_KEY, &s3::TOKEN].iter().any(|spec| spec.key == entry.key);
            let kept: Options = merged.iter().filter(|entry| !(has_keys(layer) && is_key(entry))).cloned().collect();
            merged = kept.overridden_by(layer);
        }
        let mut settings = s3::Settings::new(&merged)?;
        if let (Some((route, _)), Some(keys), false) = (table, s3::keys(&vended)?, has_keys(&self.options)) {
            let current = Mutex::new((Arc::new(keys), Instant::now()));
            settings =
                settings.with_keys(Arc::new(VendedKeys { rest: Arc::clone(&self.rest), route: route.into(), current }));
        }
        Place::check_endpoint(location, &settings)?;
        Ok(Address { place, s3: settings })
    }
}
