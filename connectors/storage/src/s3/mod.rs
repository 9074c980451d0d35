//! S3 and the stores that speak its protocol: their options and credentials.

mod bucket;
mod sent;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use freshet_api::{Error, OptionSpec, Options, Result, options::units};
use object_store::{
    BackoffConfig, ObjectStoreExt, PutMode, RetryConfig, StaticCredentialProvider,
    aws::{AmazonS3Builder, AwsCredential, AwsCredentialProvider},
};

pub(crate) use self::sent::SentSettings;
use crate::{Store, network, store_error};

/// S3 refuses a smaller part of an upload, but for the last.
pub const LEAST_PART: usize = 5 << 20;

pub const ENDPOINT: OptionSpec = OptionSpec::new(
    "s3.endpoint",
    "The address of a store other than Amazon's. By default `AWS_ENDPOINT_URL_S3` or `AWS_ENDPOINT_URL`.",
);
pub const REGION: OptionSpec =
    OptionSpec::new("s3.region", "By default `AWS_REGION`, `AWS_DEFAULT_REGION`, or `us-east-1`.");
pub const ACCESS_KEY: OptionSpec = OptionSpec::new("s3.access-key", "By default `AWS_ACCESS_KEY_ID`.");
pub const SECRET_KEY: OptionSpec = OptionSpec::new("s3.secret-key", "By default `AWS_SECRET_ACCESS_KEY`.");
pub const TOKEN: OptionSpec =
    OptionSpec::new("s3.session-token", "For temporary keys. With keys from the environment, `AWS_SESSION_TOKEN`.");
pub const PATH_STYLE: OptionSpec = OptionSpec::new(
    "s3.path.style.access",
    "Whether the bucket is named in the path, and not in the host. By default it is, if there is an endpoint.",
);
const ROLE: OptionSpec = OptionSpec::with_default(
    "s3.use-instance-role",
    "false",
    "Takes credentials from the role of the machine, container or pod. Only then is a metadata service asked.",
);
pub const OPTIONS: &[&OptionSpec] = &[&ENDPOINT, &REGION, &ACCESS_KEY, &SECRET_KEY, &TOKEN, &PATH_STYLE, &ROLE];

/// What Iceberg and Hadoop call the same options.
const ALIASES: [(&str, &OptionSpec); 8] = [
    ("s3.access-key-id", &ACCESS_KEY),
    ("s3.access.key", &ACCESS_KEY),
    ("s3.secret-access-key", &SECRET_KEY),
    ("s3.secret.key", &SECRET_KEY),
    ("s3.session.token", &TOKEN),
    ("s3.path-style-access", &PATH_STYLE),
    ("s3.endpoint.region", &REGION),
    ("client.region", &REGION),
];

/// `options` with each alias under our name for it.
pub fn unaliased(options: &Options) -> Options {
    let renamed = |entry: &freshet_api::options::Entry| {
        let mut entry = entry.clone();
        if let Some((_, spec)) = ALIASES.iter().find(|(alias, _)| *alias == entry.key) {
            entry.key = spec.key.into();
        }
        entry
    };
    options.iter().map(renamed).collect()
}

#[derive(Clone, Debug, Default)]
enum Credentials {
    #[default]
    Missing,
    Keys(AwsCredentialProvider),
    Role,
}

#[derive(Clone, Debug, Default)]
pub struct Settings {
    endpoint: Option<String>,
    region: Option<String>,
    is_path_style: Option<bool>,
    credentials: Credentials,
    is_from_client: bool,
    buckets: Arc<Mutex<HashMap<String, Store>>>,
}

pub fn region(text: &str) -> Result<String, String> {
    let is_name = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    is_name.then(|| text.into()).ok_or("a region, such as 'eu-west-1'".into())
}

/// The keys among `options`, if they have any.
pub fn keys(options: &Options) -> Result<Option<AwsCredential>> {
    let token = options.optional(&TOKEN, network::header_text)?;
    match (options.optional(&ACCESS_KEY, network::header_text)?, options.text(&SECRET_KEY)?) {
        (Some(key_id), Some(secret_key)) => Ok(Some(AwsCredential { key_id, secret_key, token })),
        (None, None) => Ok(None),
        (Some(_), None) => Err(freshet_api::options::missing(&SECRET_KEY)),
        (None, Some(_)) => Err(freshet_api::options::missing(&ACCESS_KEY)),
    }
}

/// The options that the environment adds to `options`. Its keys count only together.
fn from_environment(options: &Options) -> Options {
    let has_keys = [&ACCESS_KEY, &SECRET_KEY].iter().any(|spec| options.entry(spec.key).is_some());
    let general = [
        (&ENDPOINT, "AWS_ENDPOINT_URL"),
        (&ENDPOINT, "AWS_ENDPOINT_URL_S3"),
        (&REGION, "AWS_DEFAULT_REGION"),
        (&REGION, "AWS_REGION"),
    ];
    let keys =
        [(&ACCESS_KEY, "AWS_ACCESS_KEY_ID"), (&SECRET_KEY, "AWS_SECRET_ACCESS_KEY"), (&TOKEN, "AWS_SESSION_TOKEN")];
    let mut found = Options::default();
    for (spec, variable) in general.into_iter().chain(keys.into_iter().filter(|_| !has_keys)) {
        if std::env::var(variable).is_ok_and(|value| !value.is_empty()) {
            found.set(freshet_api::options::Entry::new(spec.key, format!("${{env:{variable}}}"), "".as_ref()));
        }
    }
    found
}

impl Settings {
    /// What a daemon's client has defined gets neither the daemon's environment nor its role.
    pub fn new(options: &Options) -> Result<Self> {
        let is_from_client = options.iter().any(|entry| entry.is_from_client);
        let uses_role = options.required(&ROLE, units::flag)?;
        if uses_role && (is_from_client || options.entry(ACCESS_KEY.key).is_some()) {
            return Err(Error::new(format!("'{}' goes neither with keys nor with a daemon's client", ROLE.key))
                .hint("leave it out, or put the statement without keys in a pipeline file")
                .at(options.span_of(&ROLE)));
        }
        let options = if is_from_client { options.clone() } else { from_environment(options).overridden_by(options) };
        Ok(Self {
            endpoint: options.optional(&ENDPOINT, network::address)?,
            region: options.optional(&REGION, region)?,
            is_path_style: options.optional(&PATH_STYLE, units::flag)?,
            credentials: match if uses_role { None } else { keys(&options)? } {
                Some(keys) => Credentials::Keys(Arc::new(StaticCredentialProvider::new(keys))),
                None if uses_role => Credentials::Role,
                None => Credentials::Missing,
            },
            is_from_client,
            buckets: Arc::default(),
        })
    }

    pub fn has_endpoint(&self) -> bool {
        self.endpoint.is_some()
    }

    pub fn with_keys(self, keys: AwsCredentialProvider) -> Self {
        Self { credentials: Credentials::Keys(keys), buckets: Arc::default(), ..self }
    }

    pub(crate) fn bucket(&self, name: &str) -> Result<Store> {
        let mut buckets = self.buckets.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(bucket) = buckets.get(name) {
            return Ok(Arc::clone(bucket));
        }
        let builder = match &self.credentials {
            Credentials::Keys(keys) => AmazonS3Builder::new().with_credentials(Arc::clone(keys)),
            Credentials::Role => AmazonS3Builder::from_env(),
            Credentials::Missing => {
                return Err(Error::new(format!("there are no credentials for the bucket `{name}`")).hint(format!(
                    "give the catalog '{}' and '{}', or '{}' = 'true'; outside of a daemon's clients, \
                     AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY serve too",
                    ACCESS_KEY.key, SECRET_KEY.key, ROLE.key
                )));
            }
        };
        let is_path_style = self.is_path_style.unwrap_or(self.endpoint.is_some() || name.contains('.'));
        let backoff = BackoffConfig { max_backoff: Duration::from_secs(2), ..BackoffConfig::default() };
        let mut builder = builder
            .with_bucket_name(name)
            .with_region(self.region.as_deref().unwrap_or("us-east-1"))
            .with_virtual_hosted_style_request(!is_path_style)
            .with_http_connector(network::Shared(network::client()?))
            .with_retry(RetryConfig { backoff, max_retries: 8, retry_timeout: Duration::from_secs(60) });
        if let Some(endpoint) = &self.endpoint {
            let endpoint =
                if is_path_style { endpoint.clone() } else { endpoint.replacen("://", &format!("://{name}."), 1) };
            network::address(&endpoint).map_err(|_| {
                Error::new(format!("`{endpoint}` is no address")).hint(format!("set '{}' = 'true'", PATH_STYLE.key))
            })?;
            builder = builder.with_endpoint(endpoint);
        }
        let inner = builder.build().map_err(|cause| Error::new(format!("cannot use the bucket `{name}`: {cause}")))?;
        let bucket: Store = Arc::new(bucket::Bucket::new(name, inner));
        buckets.insert(name.into(), Arc::clone(&bucket));
        Ok(bucket)
    }
}

/// Refuses a store that ignores `If-None-Match`. Two writers would overwrite each other's commits there.
pub async fn check_conditional_puts(store: &Store) -> Result<()> {
    let path = format!("_probe-{}", uuid::Uuid::new_v4()).into();
    let create = async |text: &'static str| store.put_opts(&path, text.into(), PutMode::Create.into()).await;
    create("first").await.map_err(|cause| store_error("write to the lake", &cause))?;
    let second = create("second").await;
    let _ = store.delete(&path).await;
    match second {
        Err(object_store::Error::AlreadyExists { .. }) => Ok(()),
        Err(cause) => Err(store_error("write to the lake", &cause)),
        Ok(_) => Err(Error::new("the store ignores conditional puts, so commits could overwrite each other")
            .hint("use a store that honours If-None-Match, as S3 and MinIO do")),
    }
}
