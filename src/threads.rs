//! Ends a runtime without waiting for work that is stuck.
//!
//! `Runtime::shutdown_background` detaches threads just as they exit. glibc then reads a large stack that is already
//! unmapped, and the process dies of a segmentation fault. A short wait has them joined instead.

use std::time::Duration;

use tokio::runtime::Runtime;

const PATIENCE: Duration = Duration::from_millis(100);

pub fn end(runtime: Runtime) {
    runtime.shutdown_timeout(PATIENCE);
}

/// For a task, which must not block.
pub fn end_in_background(runtime: Runtime) {
    std::thread::spawn(|| end(runtime));
}
