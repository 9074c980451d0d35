//! Fits the allocator's habits to the memory limit.

#![allow(unsafe_code)]

use libmimalloc_sys::{mi_option_set_default, mi_option_t};

/// The crate has no name for `mi_option_purge_delay`.
const PURGE_DELAY: mi_option_t = 15;
/// mimalloc keeps freed memory for a second, which saves page faults. With huge records that comes to hundreds of MiB.
const AFFORDS_THE_DELAY: usize = 1 << 30;

/// It must come before any thread is started.
pub fn fit_to(memory_limit: usize) {
    if memory_limit < AFFORDS_THE_DELAY {
        // SAFETY: it only stores a number, and no other thread can be reading that.
        unsafe { mi_option_set_default(PURGE_DELAY, 0) }
    }
}
