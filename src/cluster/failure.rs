//! Our errors on their way through DataFusion and Ballista. The scheduler keeps only the text of a task's failure.

use std::sync::Arc;

use arrow::error::ArrowError;
use ballista_core::error::BallistaError;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use datafusion::{error::DataFusionError, execution::SendableRecordBatchStream};
use freshet_api::Error;
use freshet_table::Batches;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::query::explain_borrowed;

pub const BROKEN_OFF: &str = "an executor was lost with rows that others had begun to read";
pub const SHARED_DISK: &str = "the tables must lie on S3, or on a disk that every executor has under the same path";
const MARK: &str = "freshet-failure=";

#[derive(Serialize, Deserialize)]
enum Failure {
    Lasting { message: String, hint: Option<String> },
    Transient { message: String },
    MissingFile { message: String },
    OutOfMemory { message: String },
    BrokenOff,
}

pub fn external(error: Error) -> DataFusionError {
    DataFusionError::External(error.into())
}

/// The rows, and a place in which their error is kept as DataFusion gave it.
pub fn set_aside(rows: SendableRecordBatchStream) -> (Batches, Arc<Mutex<Option<DataFusionError>>>) {
    let kept = Arc::<Mutex<_>>::default();
    let own = Arc::clone(&kept);
    let keep = move |cause: DataFusionError| {
        let error = Error::internal(&cause);
        *own.lock() = Some(cause);
        error
    };
    (rows.map_err(keep).boxed(), kept)
}

/// Looks inside the wrappers that Ballista puts around a stream's error.
fn classify(cause: &DataFusionError) -> Failure {
    let wrapped = match cause.find_root() {
        DataFusionError::External(inner) => inner.downcast_ref::<BallistaError>(),
        DataFusionError::IoError(cause) => return Failure::Transient { message: cause.to_string() },
        _ => None,
    };
    let error = match wrapped {
        None => explain_borrowed(cause),
        Some(BallistaError::DataFusionError(inner)) => return classify(inner),
        Some(BallistaError::FetchFailed(.., message)) => {
            tracing::warn!("cannot fetch rows from an executor: {message}");
            return Failure::BrokenOff;
        }
        Some(BallistaError::ArrowError(cause)) if !matches!(**cause, ArrowError::IoError(..)) => {
            Error::new(cause.to_string())
        }
        Some(other) => Error::transient(other.to_string()),
    };
    let message = error.message();
    match () {
        () if error.is_transient() => Failure::Transient { message },
        () if error.is_missing_file() => Failure::MissingFile { message },
        () if error.is_out_of_memory() => Failure::OutOfMemory { message },
        () => Failure::Lasting { message, hint: error.cure().map(String::from) },
    }
}

impl Failure {
    /// The form in which it survives. Ballista retries a task after an I/O error, and fails the job after any other.
    fn encoded(&self) -> DataFusionError {
        let text = format!("{MARK}{}", BASE64_URL_SAFE_NO_PAD.encode(serde_json::to_vec(self).unwrap_or_default()));
        match self {
            Self::Transient { .. } => DataFusionError::IoError(std::io::Error::other(text)),
            _ => DataFusionError::Execution(text),
        }
    }

    fn into_error(self) -> Error {
        match self {
            Self::Lasting { message, hint } => hint.into_iter().fold(Error::new(message), Error::hint),
            Self::Transient { message } => Error::transient(message).context("on an executor"),
            Self::MissingFile { message } => Error::missing_file(message).context("on an executor").hint(SHARED_DISK),
            Self::OutOfMemory { message } => Error::out_of_memory(message)
                .hint("raise the executors' --memory-limit, or the warehouse's `parallelism`"),
            Self::BrokenOff => lost_executor(),
        }
    }
}

pub fn to_task_error(cause: &DataFusionError) -> DataFusionError {
    let failure = classify(cause);
    let encoded = failure.encoded();
    tracing::warn!("a task has failed: {}", failure.into_error().message());
    encoded
}

/// Fails the job, so that its caller sends it again.
pub fn broken_off() -> DataFusionError {
    Failure::BrokenOff.encoded()
}

pub fn lost_executor() -> Error {
    Error::transient(BROKEN_OFF)
        .hint("nothing has changed; the executors must reach each other at their --advertise addresses")
}

/// The error of a task that has failed a job, if the job's text holds one.
pub fn of_task(text: &str) -> Option<Error> {
    let encoded = text.split_once(MARK)?.1.split(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c)).next()?;
    Some(serde_json::from_slice::<Failure>(&BASE64_URL_SAFE_NO_PAD.decode(encoded).ok()?).ok()?.into_error())
}
