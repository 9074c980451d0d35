//! Writes rows into Parquet files, by partition, within a bound on memory.

use std::{collections::BTreeMap, sync::Arc};

use arrow::{array::RecordBatch, compute::concat_batches, datatypes::SchemaRef};
use async_trait::async_trait;
use freshet_api::{
    Result,
    sink::{StagedFile, Writer},
};
use parquet::basic::Compression;

pub use crate::open_file::OpenFile;
use crate::{Store, partition, style::Style};

/// For a table's files.
const PAGE_ROWS: usize = 16_384;
const TARGET_FILE_SIZE: usize = 256 << 20;
/// What a row group may take in memory. A larger one is no faster to write or to read.
pub(crate) const ROW_GROUP_MEMORY: usize = 16 << 20;
/// A partition's rows wait as they are until they are worth the buffers of an encoder.
const WORTH_ENCODING: usize = 256 << 10;

/// Where and how a table's data files are written.
#[derive(Clone)]
pub struct Layout {
    pub store: Store,
    pub style: Arc<dyn Style>,
    pub compression: Compression,
    /// A lookup reads whole pages, and a scan pays for each.
    pub page_rows: usize,
    /// The least that the store takes as one part of a file.
    pub least_part: usize,
}

impl Layout {
    /// For any store. On a disk, a `least_part` of zero holds less in memory.
    pub fn new(store: Store, style: Arc<dyn Style>, compression: Compression) -> Self {
        Self { store, style, compression, page_rows: PAGE_ROWS, least_part: crate::s3::LEAST_PART }
    }
}

pub struct FileWriter {
    layout: Layout,
    memory: usize,
    schema: Option<SchemaRef>,
    /// Rows are split by partition many batches at a time, or each would become a handful of tiny ones.
    unsplit: Waiting,
    partitions: BTreeMap<partition::Values, Partition>,
    staged: Vec<StagedFile>,
}

#[derive(Default)]
struct Waiting {
    batches: Vec<RecordBatch>,
    size: usize,
}

impl Waiting {
    fn push(&mut self, rows: RecordBatch) {
        self.size += rows.get_array_memory_size();
        self.batches.push(rows);
    }

    fn take(&mut self) -> Result<Option<RecordBatch>> {
        let Self { mut batches, .. } = std::mem::take(self);
        Ok(match &batches[..] {
            [first, _, ..] => Some(concat_batches(first.schema_ref(), &batches)?),
            _ => batches.pop(),
        })
    }
}

#[derive(Default)]
struct Partition {
    waiting: Waiting,
    file: Option<OpenFile>,
}

impl Partition {
    /// The memory that ending its row group frees.
    fn rows_memory(&self) -> usize {
        self.waiting.size + self.file.as_ref().map_or(0, OpenFile::rows_memory)
    }

    /// The memory that only closing its file frees.
    fn file_memory(&self) -> usize {
        self.file.as_ref().map_or(0, OpenFile::file_memory)
    }

    async fn encode(&mut self, layout: &Layout, values: &partition::Values) -> Result<()> {
        let Some(rows) = self.waiting.take()? else { return Ok(()) };
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(OpenFile::new(layout.clone(), layout.style.begin(values).await?)),
        };
        file.push(rows)
    }
}

impl FileWriter {
    pub fn new(layout: Layout, memory: usize) -> Self {
        let (unsplit, partitions) = (Waiting::default(), BTreeMap::new());
        Self { layout, memory, schema: None, unsplit, partitions, staged: Vec::new() }
    }

    async fn split(&mut self) -> Result<()> {
        let Some(rows) = self.unsplit.take()? else { return Ok(()) };
        for (values, rows) in self.layout.style.split(&rows)? {
            let part = self.partitions.entry(values.clone()).or_default();
            part.waiting.push(rows);
            if part.waiting.size >= WORTH_ENCODING {
                part.encode(&self.layout, &values).await?;
            }
            if part.rows_memory() >= ROW_GROUP_MEMORY {
                self.write_out(values, false).await?;
            }
        }
        self.make_room().await
    }

    /// Ends a partition's row group, and its file too if that is asked for or is large enough.
    async fn write_out(&mut self, values: partition::Values, close: bool) -> Result<()> {
        let Some(mut part) = self.partitions.remove(&values) else { return Ok(()) };
        part.encode(&self.layout, &values).await?;
        let Some(mut file) = part.file else { return Ok(()) };
        if close || file.size() >= TARGET_FILE_SIZE {
            self.staged.push(file.close(values).await?);
        } else {
            file.end_row_group().await?;
            self.partitions.insert(values, Partition { file: Some(file), ..Partition::default() });
        }
        Ok(())
    }

    async fn close_all(&mut self) -> Result<()> {
        self.split().await?;
        let all: Vec<_> = self.partitions.keys().cloned().collect();
        for values in all {
            self.write_out(values, true).await?;
        }
        Ok(())
    }

    /// Writes out the largest partitions until half of their memory is free.
    async fn make_room(&mut self) -> Result<()> {
        let budget = if self.layout.style.partition_by().is_empty() { self.memory } else { self.memory / 2 };
        let size = |part: &Partition| part.rows_memory() + part.file_memory();
        let mut used: usize = self.partitions.values().map(size).sum();
        if used <= budget {
            return Ok(());
        }
        let mut by_size: Vec<_> = self.partitions.iter().map(|(values, part)| (size(part), values.clone())).collect();
        by_size.sort();
        while let Some((size, values)) = by_size.pop().filter(|_| used > budget / 2) {
            let rows_memory = self.partitions[&values].rows_memory();
            let close = 2 * rows_memory < size || rows_memory < WORTH_ENCODING / 4;
            used -= if close { size } else { rows_memory };
            self.write_out(values, close).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Writer for FileWriter {
    async fn write(&mut self, rows: RecordBatch) -> Result<()> {
        if rows.num_rows() == 0 {
            return Ok(());
        }
        if self.schema.replace(rows.schema()).is_some_and(|schema| schema != rows.schema()) {
            self.close_all().await?;
        }
        self.unsplit.push(rows);
        if self.layout.style.partition_by().is_empty() || self.unsplit.size >= self.memory / 8 {
            self.split().await?;
        }
        Ok(())
    }

    fn file_count(&self) -> usize {
        self.staged.len() + self.partitions.len()
    }

    async fn finish(&mut self) -> Result<Vec<StagedFile>> {
        self.close_all().await?;
        Ok(std::mem::take(&mut self.staged))
    }
}

#[cfg(test)]
mod tests {
    use arrow::{
        array::{ArrayRef, AsArray, Int64Array},
        datatypes::Int64Type,
    };
    use futures::TryStreamExt;

    use super::*;
    use crate::durable::DurableStore;

    struct CountsRowGroups([String; 1]);

    impl Style for CountsRowGroups {
        fn partition_by(&self) -> &[String] {
            &self.0
        }

        fn stats(&self, file: &parquet::file::metadata::ParquetMetaData, _: &SchemaRef) -> Option<String> {
            Some(file.num_row_groups().to_string())
        }
    }

    #[tokio::test]
    async fn a_wide_table_fills_its_row_groups() {
        let folder = tempfile::tempdir().unwrap();
        let store: Store = Arc::new(DurableStore::new(folder.path()).unwrap());
        let layout = Layout::new(store, Arc::new(CountsRowGroups(["c0".into()])), Compression::SNAPPY);
        let mut file = OpenFile::new(layout, "wide".into());
        let column = |number| (format!("c{number}"), Arc::new(Int64Array::from(vec![1; 10])) as ArrayRef);
        for _ in 0..5 {
            file.write(RecordBatch::try_from_iter((0..2000).map(column)).unwrap()).await.unwrap();
        }
        assert_eq!(file.close(Vec::new()).await.unwrap().stats.as_deref(), Some("1"));
    }

    #[tokio::test]
    async fn a_small_budget_makes_more_row_groups_and_not_more_files() {
        let folder = tempfile::tempdir().unwrap();
        let store: Store = Arc::new(DurableStore::new(folder.path()).unwrap());
        let style = Arc::new(CountsRowGroups(["p".into()]));
        let layout = Layout { least_part: 0, ..Layout::new(Arc::clone(&store), style, Compression::SNAPPY) };
        let mut writer = FileWriter::new(layout, 4 << 20);
        for start in (0..800_000).step_by(4000) {
            let column =
                |value: fn(i64) -> i64| Arc::new((start..start + 4000).map(value).collect::<Int64Array>()) as ArrayRef;
            writer
                .write(RecordBatch::try_from_iter([("p", column(|n| n % 8)), ("n", column(|n| n))]).unwrap())
                .await
                .unwrap();
        }
        let files = writer.finish().await.unwrap();
        assert_eq!(files.len(), 8);
        for (partition, file) in (0..).zip(files) {
            assert!(file.stats.unwrap().parse::<usize>().unwrap() > 1);
            let columns = vec![freshet_api::types::nullable("n", arrow::datatypes::DataType::Int64)].into();
            let reader =
                crate::read::Reader::open(crate::stored_file::StoredFile::new(&store, &file.path, file.size).unwrap())
                    .await
                    .unwrap();
            let batches: Vec<_> =
                reader.rows(&columns, &crate::read::Pick::all(), 0).unwrap().try_collect().await.unwrap();
            let values =
                batches.iter().flat_map(|rows| rows.column(0).as_primitive::<Int64Type>().values().iter().copied());
            assert!(values.eq((partition..800_000).step_by(8)));
        }
    }
}
