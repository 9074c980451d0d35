//! A sink's writers, each encoding on a core of its own.

use std::collections::BTreeMap;

use arrow::array::RecordBatch;
use freshet_api::{
    Result,
    sink::{Sink, StagedFile, Writer},
};
use tokio::task::JoinSet;

use super::memory::Memory;

/// Smaller batches all go to the first writer, so that a trickle makes one file, with its rows in order.
const WORTH_A_CORE: usize = 512;

pub struct Writers {
    idle: BTreeMap<usize, Box<dyn Writer>>,
    busy: JoinSet<Result<(usize, Box<dyn Writer>)>>,
    file_counts: Vec<usize>,
    memory_each: usize,
}

impl Writers {
    pub fn new(sink: &dyn Sink, memory: &Memory) -> Self {
        let count = if sink.keeps_order() { 1 } else { memory.parallelism() };
        let memory_each = memory.per_writer();
        let idle: BTreeMap<_, _> = (0..count).map(|number| (number, sink.writer(memory_each))).collect();
        Self { file_counts: vec![0; idle.len()], idle, busy: JoinSet::new(), memory_each }
    }

    /// Waits only until a writer is free. Rows that exceed its memory are written before anything else goes on.
    pub async fn write(&mut self, rows: RecordBatch) -> Result<()> {
        while let Some(done) = self.busy.try_join_next() {
            self.release(done??);
        }
        let size = rows.get_array_memory_size();
        let is_small = rows.num_rows() < WORTH_A_CORE && size < 256 << 10;
        while !self.idle.keys().next().is_some_and(|number| *number == 0 || !is_small) && self.wait_for_one().await? {}
        if let Some((number, mut writer)) = self.idle.pop_first() {
            self.busy.spawn(async move { writer.write(rows).await.map(|()| (number, writer)) });
        }
        while size > self.memory_each && self.wait_for_one().await? {}
        Ok(())
    }

    async fn wait_for_one(&mut self) -> Result<bool> {
        let Some(done) = self.busy.join_next().await else { return Ok(false) };
        self.release(done??);
        Ok(true)
    }

    fn release(&mut self, (number, writer): (usize, Box<dyn Writer>)) {
        self.file_counts[number] = writer.file_count();
        self.idle.insert(number, writer);
    }

    pub fn file_count(&self) -> usize {
        self.file_counts.iter().sum()
    }

    pub async fn finish(mut self) -> Result<Vec<StagedFile>> {
        while self.wait_for_one().await? {}
        let mut finishing: JoinSet<_> =
            self.idle.into_values().map(|mut writer| async move { writer.finish().await }).collect();
        let mut files = Vec::new();
        while let Some(staged) = finishing.join_next().await {
            files.extend(staged??);
        }
        Ok(files)
    }
}
