//! A bucket whose errors say whether to try again, and whose conditional puts survive a lost reply.

use std::{fmt, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt, stream::BoxStream};
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, GetResultPayload, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    ObjectStoreExt, PutMode, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result, UploadPart, aws::AmazonS3,
    path::Path,
};

use crate::network;

const CONDITIONAL_TRIES: u32 = 3;
/// The codes of a request that may well succeed next time, though their status does not say so.
const PASSING: [&str; 6] =
    ["RequestTimeout", "SlowDown", "InternalError", "ServiceUnavailable", "ExpiredToken", "NoSuchUpload"];

#[derive(Debug)]
pub struct Bucket {
    name: Arc<str>,
    inner: AmazonS3,
}

/// Leaves the errors that callers act on, and puts all others into words for the user.
fn explain(bucket: &str, cause: Error) -> Error {
    let text = cause.to_string();
    let code = text.split_once("<Code>").and_then(|(_, rest)| rest.split_once('<')).map_or("", |(code, _)| code);
    let has_status = |status: &str| text.contains(&format!("status code: {status}"));
    let reason = || if code.is_empty() { network::root_cause(&cause) } else { code.into() };
    let refused = |what: &str, cure: &str| freshet_api::Error::new(format!("{what} ({})", reason())).hint(cure);
    let explained = match &cause {
        _ if code == "NoSuchBucket" => freshet_api::Error::new(format!("the bucket `{bucket}` does not exist"))
            .hint("create it, or correct the catalog's 'warehouse'"),
        Error::NotFound { .. } | Error::AlreadyExists { .. } | Error::Precondition { .. }
            if !PASSING.contains(&code) =>
        {
            return cause;
        }
        _ if PASSING.contains(&code) || has_status("408") || has_status("429") => {
            freshet_api::Error::transient(format!("the bucket `{bucket}` is not available: {}", reason()))
        }
        _ if has_status("401") || has_status("403") => refused(
            &format!("the bucket `{bucket}` refuses the credentials"),
            "check 's3.access-key' and 's3.secret-key', and that they may list, read, write and delete there",
        ),
        _ if has_status("4") || has_status("501") || text.contains("redirect") => {
            refused(&format!("the bucket `{bucket}` refuses the request"), "check 's3.region' and 's3.endpoint'")
        }
        _ => freshet_api::Error::transient(format!("the bucket `{bucket}` does not answer: {}", reason())),
    };
    Error::Generic { store: "S3", source: explained.into() }
}

impl Bucket {
    pub fn new(name: &str, inner: AmazonS3) -> Self {
        Self { name: name.into(), inner }
    }

    fn explainer(&self) -> impl Fn(Error) -> Error + use<> {
        let name = Arc::clone(&self.name);
        move |cause| explain(&name, cause)
    }

    /// A put whose reply is lost fails when it is sent again, on its own earlier self. The content tells, since no two
    /// writers put the same.
    async fn put_conditionally(&self, location: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        let mut tries = 0;
        loop {
            tries += 1;
            let failure = match self.inner.put_opts(location, payload.clone(), options.clone()).await {
                Ok(written) => return Ok(written),
                Err(cause) => explain(&self.name, cause),
            };
            let is_conflict = matches!(failure, Error::AlreadyExists { .. } | Error::Precondition { .. });
            if !is_conflict && !crate::store_error("write", &failure).is_transient() {
                return Err(failure);
            }
            match self.get(location).await {
                Ok(found) => {
                    let written = PutResult { e_tag: found.meta.e_tag.clone(), version: found.meta.version.clone() };
                    if found.meta.size == payload.content_length() as u64
                        && found.bytes().await? == Bytes::from(payload.clone())
                    {
                        return Ok(written);
                    }
                    if is_conflict {
                        return Err(failure);
                    }
                }
                // S3 also reports a conflict while another put of the name is under way.
                Err(Error::NotFound { .. }) => {}
                Err(cause) => return Err(cause),
            }
            if tries == CONDITIONAL_TRIES {
                return Err(failure);
            }
            tokio::time::sleep(Duration::from_millis(100 << tries)).await;
        }
    }
}

/// S3 keeps, and charges for, the parts of an upload that is neither completed nor aborted.
#[derive(Debug)]
struct Upload {
    bucket: Arc<str>,
    inner: Option<Box<dyn MultipartUpload>>,
}

fn ended() -> Error {
    Error::NotSupported { source: "the upload has ended".into() }
}

#[async_trait]
impl MultipartUpload for Upload {
    fn put_part(&mut self, payload: PutPayload) -> UploadPart {
        let bucket = Arc::clone(&self.bucket);
        match &mut self.inner {
            Some(inner) => inner.put_part(payload).map_err(move |cause| explain(&bucket, cause)).boxed(),
            None => futures::future::err(ended()).boxed(),
        }
    }

    async fn complete(&mut self) -> Result<PutResult> {
        let completed = self.inner.as_mut().ok_or_else(ended)?.complete().await;
        self.inner.take_if(|_| completed.is_ok());
        completed.map_err(|cause| explain(&self.bucket, cause))
    }

    async fn abort(&mut self) -> Result<()> {
        self.inner.take().ok_or_else(ended)?.abort().await
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let (Some(mut inner), Ok(runtime)) = (self.inner.take(), network::runtime()) {
            runtime.spawn(async move { inner.abort().await });
        }
    }
}

#[async_trait]
impl ObjectStore for Bucket {
    async fn put_opts(&self, location: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        match options.mode {
            PutMode::Overwrite => self.inner.put_opts(location, payload, options).await.map_err(self.explainer()),
            _ => self.put_conditionally(location, payload, options).await,
        }
    }

    async fn put_multipart_opts(&self, location: &Path, how: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        let inner = self.inner.put_multipart_opts(location, how).await.map_err(self.explainer())?;
        Ok(Box::new(Upload { bucket: Arc::clone(&self.name), inner: Some(inner) }))
    }

    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        let mut found = self.inner.get_opts(location, options).await.map_err(self.explainer())?;
        if let GetResultPayload::Stream(body) = found.payload {
            found.payload = GetResultPayload::Stream(body.map_err(self.explainer()).boxed());
        }
        Ok(found)
    }

    fn delete_stream(&self, locations: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        self.inner.delete_stream(locations).map_err(self.explainer()).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.inner.list(prefix).map_err(self.explainer()).boxed()
    }

    fn list_with_offset(&self, prefix: Option<&Path>, offset: &Path) -> BoxStream<'static, Result<ObjectMeta>> {
        self.inner.list_with_offset(prefix, offset).map_err(self.explainer()).boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.inner.list_with_delimiter(prefix).await.map_err(self.explainer())
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.inner.copy_opts(from, to, options).await.map_err(self.explainer())
    }
}

impl fmt::Display for Bucket {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "s3://{}", self.name)
    }
}
