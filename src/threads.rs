//! The threads that work runs on.

use std::{sync::LazyLock, time::Duration};

use tokio::runtime::Runtime;
use tokio_util::task::AbortOnDropHandle;

const PATIENCE: Duration = Duration::from_millis(100);

/// Finding it out reads several files, so that is done once.
pub fn cores() -> usize {
    static CORES: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    *CORES
}

/// For work that is to run while the caller goes on computing.
pub fn spawn_beside<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> AbortOnDropHandle<T> {
    let task = AbortOnDropHandle::new(tokio::spawn(work));
    // Tokio keeps a thread's newest task for that thread, however busy it is.
    drop(tokio::spawn(async {}));
    task
}

/// Ends a runtime without waiting for work that is stuck.
///
/// `Runtime::shutdown_background` detaches threads just as they exit. glibc then reads a large stack that is already
/// unmapped, and the process dies of a segmentation fault. A short wait has them joined instead.
pub fn end(runtime: Runtime) {
    runtime.shutdown_timeout(PATIENCE);
}

/// For a task, which must not block.
pub fn end_in_background(runtime: Runtime) {
    std::thread::spawn(|| end(runtime));
}
