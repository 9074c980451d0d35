//! How the memory limit is shared out.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use freshet_api::{change::Matching, options::units::show_size, sink::Merging};

const MIB: usize = 1 << 20;

/// What the program, its libraries and its allocator take besides the rows.
const BASE: usize = 96 * MIB;
/// A lower limit cannot be kept.
const SMALLEST_LIMIT: usize = 128 * MIB;

pub struct Memory {
    limit: usize,
    pipelines: AtomicUsize,
}

/// One pipeline's part, which shrinks as others start.
pub struct Share(Arc<Memory>);

impl Memory {
    pub fn new(limit: usize) -> Self {
        if limit < SMALLEST_LIMIT {
            tracing::warn!(
                "the memory limit is below the {} that Freshet needs, so that is used",
                show_size(SMALLEST_LIMIT)
            );
        }
        Self { limit: limit.max(SMALLEST_LIMIT) - BASE, pipelines: AtomicUsize::new(0) }
    }

    /// What queries may hold before they spill.
    pub fn for_queries(&self) -> usize {
        self.limit / 2
    }

    pub fn share(self: &Arc<Self>) -> Share {
        self.pipelines.fetch_add(1, Ordering::Relaxed);
        Share(Arc::clone(self))
    }

    pub fn pipelines(&self) -> usize {
        self.pipelines.load(Ordering::Relaxed)
    }

    fn per_pipeline(&self) -> usize {
        self.limit / self.pipelines().max(1)
    }

    /// What a source may fetch ahead. More than the cap makes nothing faster.
    pub fn read_ahead(&self) -> usize {
        (self.per_pipeline() / 8).min(24 * MIB)
    }

    /// How many cores a pipeline decodes and encodes on.
    pub fn parallelism(&self) -> usize {
        (self.per_pipeline() / (48 * MIB)).clamp(1, crate::threads::cores())
    }

    /// The allocator keeps some of what each round of changes frees, so they get well under half.
    pub fn merging(&self, matching: Matching) -> Merging {
        let (writer_memory, parallelism) = (self.per_writer(), self.parallelism());
        Merging { matching, memory: (self.per_pipeline() * 2 / 5).min(1024 * MIB), writer_memory, parallelism }
    }

    /// What each writer may buffer. Writing it out takes as much again. Only many partitions need it all.
    pub fn per_writer(&self) -> usize {
        (self.per_pipeline() / 6 / self.parallelism()).clamp(MIB, 128 * MIB)
    }
}

impl std::ops::Deref for Share {
    type Target = Memory;

    fn deref(&self) -> &Memory {
        &self.0
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.pipelines.fetch_sub(1, Ordering::Relaxed);
    }
}
