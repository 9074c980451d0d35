//! Our errors on their way through DataFusion and Ballista. The scheduler keeps only the text of a task's failure.

use std::sync::Arc;

use ballista_core::error::BallistaError;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use datafusion::{error::DataFusionError, execution::SendableRecordBatchStream};
use freshet_api::Error;
use freshet_table::Batches;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::query::explain;

const MARK: &str = "freshet-failure=";

#[derive(Serialize, Deserialize)]
enum Failure {
    Lasting { message: String, hint: Option<String> },
    Transient { message: String },
    MissingFile { message: String },
    OutOfMemory { message: String },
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

/// The form in which a task's error survives. Ballista retries a task after an I/O error.
pub fn to_task_error(cause: DataFusionError) -> DataFusionError {
    let mut causes = std::iter::successors(Some(&cause as &dyn std::error::Error), |cause| cause.source());
    if causes.any(|cause| cause.is::<BallistaError>()) {
        return cause;
    }
    let is_local_io = matches!(cause.find_root(), DataFusionError::IoError(_));
    let error = explain(cause);
    let (message, is_transient) = (error.message(), error.is_transient() || is_local_io);
    tracing::warn!("a task has failed: {message}");
    let failure = match () {
        () if is_transient => Failure::Transient { message },
        () if error.is_missing_file() => Failure::MissingFile { message },
        () if error.is_out_of_memory() => Failure::OutOfMemory { message },
        () => Failure::Lasting { message, hint: error.cure().map(String::from) },
    };
    let text = format!("{MARK}{}", BASE64_URL_SAFE_NO_PAD.encode(serde_json::to_vec(&failure).unwrap_or_default()));
    if is_transient { DataFusionError::IoError(std::io::Error::other(text)) } else { DataFusionError::Execution(text) }
}

/// The error of a task that has failed a job, if the job's text holds one.
pub fn of_task(text: &str) -> Option<Error> {
    let encoded = text.split_once(MARK)?.1.split(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c)).next()?;
    Some(match serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(encoded).ok()?).ok()? {
        Failure::Lasting { message, hint } => hint.into_iter().fold(Error::new(message), Error::hint),
        Failure::Transient { message } => Error::transient(message).context("on an executor"),
        Failure::MissingFile { message } => Error::missing_file(message).context("on an executor").hint(SHARED_DISK),
        Failure::OutOfMemory { message } => {
            Error::out_of_memory(message).hint("raise the executors' --memory-limit, or the warehouse's `parallelism`")
        }
    })
}

pub const SHARED_DISK: &str = "the tables must lie on S3, or on a disk that every executor has under the same path";
