//! Writes rows into Parquet files, by partition, within a bound on memory.

use std::{collections::BTreeMap, sync::Arc};

use arrow::{array::RecordBatch, compute::concat_batches, datatypes::SchemaRef};
use async_trait::async_trait;
use freshet_api::{
    Error, Result,
    sink::{StagedFile, Writer},
};
use object_store::{MultipartUpload, ObjectStoreExt, PutPayloadMut};
use parquet::{arrow::ArrowWriter, basic::Compression, file::metadata::ParquetMetaData};

use crate::{Store, encoding, exact_path, partition, store_error};

/// For a table's files.
pub const PAGE_ROWS: usize = 16_384;
const TARGET_FILE_SIZE: usize = 256 << 20;
/// What a row group may take in memory. A larger one is no faster to write or to read.
const ROW_GROUP_MEMORY: usize = 16 << 20;
/// A partition's rows wait as they are until they are worth the buffers of an encoder.
const WORTH_ENCODING: usize = 256 << 10;
/// About what a finished row group's description of one column takes, which is held until its file is closed.
const COLUMN_METADATA_SIZE: usize = 700;

/// Where and how a table's data files are written.
#[derive(Clone)]
pub struct Layout {
    pub store: Store,
    pub partition_by: Vec<String>,
    pub compression: Compression,
    /// A lookup reads whole pages, and a scan pays for each.
    pub page_rows: usize,
    /// Gives [`StagedFile::stats`].
    pub stats: fn(&ParquetMetaData, &SchemaRef) -> Option<String>,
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
        self.waiting.size + self.file.as_ref().map_or(0, |file| file.writer.memory_size())
    }

    /// The memory that only closing its file frees.
    fn file_memory(&self) -> usize {
        let groups = self.file.iter().flat_map(|file| file.writer.flushed_row_groups());
        groups.map(|group| (16 << 10) + group.num_columns() * COLUMN_METADATA_SIZE).sum()
    }

    fn encode(&mut self, layout: &Layout, values: &partition::Values) -> Result<()> {
        let Some(rows) = self.waiting.take()? else { return Ok(()) };
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(OpenFile::new(layout, values, &rows)?),
        };
        file.writer.write(&rows).map_err(encoding_error)
    }
}

impl FileWriter {
    pub fn new(layout: Layout, memory: usize) -> Self {
        let (unsplit, partitions) = (Waiting::default(), BTreeMap::new());
        Self { layout, memory, schema: None, unsplit, partitions, staged: Vec::new() }
    }

    async fn split(&mut self) -> Result<()> {
        let Some(rows) = self.unsplit.take()? else { return Ok(()) };
        for (values, rows) in partition::split(&rows, &self.layout.partition_by)? {
            let part = self.partitions.entry(values.clone()).or_default();
            part.waiting.push(rows);
            if part.waiting.size >= WORTH_ENCODING {
                part.encode(&self.layout, &values)?;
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
        part.encode(&self.layout, &values)?;
        let Some(mut file) = part.file else { return Ok(()) };
        if close || file.writer.bytes_written() + file.writer.in_progress_size() >= TARGET_FILE_SIZE {
            self.staged.push(file.close(&self.layout, values).await?);
        } else {
            file.end_row_group(&self.layout.store).await?;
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
        let budget = if self.layout.partition_by.is_empty() { self.memory } else { self.memory / 2 };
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
        if self.layout.partition_by.is_empty() || self.unsplit.size >= self.memory / 8 {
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

/// When a data file was begun, if its name is one that a [`FileWriter`] gave.
pub fn begun_at(path: &str) -> Option<std::time::SystemTime> {
    let (micros, _) = path.rsplit('/').next()?.strip_prefix("part-")?.split_once('-')?;
    let micros = micros.parse().ok().filter(|_| micros.len() == 16)?;
    Some(std::time::UNIX_EPOCH + std::time::Duration::from_micros(micros))
}

fn encoding_error(cause: parquet::errors::ParquetError) -> Error {
    Error::new(format!("cannot encode a data file: {cause}"))
}

fn write_error(cause: object_store::Error) -> Error {
    store_error("write a data file", &cause)
}

/// Encoded bytes in small blocks. One growing buffer would be copied, and hold twice its size.
struct Blocks(PutPayloadMut);

impl Default for Blocks {
    fn default() -> Self {
        Self(PutPayloadMut::new().with_block_size(64 << 10))
    }
}

impl std::io::Write for Blocks {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

struct OpenFile {
    path: String,
    schema: SchemaRef,
    writer: ArrowWriter<Blocks>,
    /// Started only when the file outgrows a single write. The lock just makes it `Sync`.
    upload: Option<tokio::sync::Mutex<Box<dyn MultipartUpload>>>,
}

impl OpenFile {
    fn new(layout: &Layout, values: &partition::Values, first_rows: &RecordBatch) -> Result<Self> {
        // Names that sort by time let a scan return rows in about the order in which they came.
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
        let path =
            format!("{}part-{now}-{}.parquet", partition::folder(&layout.partition_by, values), uuid::Uuid::new_v4());
        let options = encoding::writer_options(first_rows, layout).map_err(encoding_error)?;
        let schema = first_rows.schema();
        let writer = ArrowWriter::try_new_with_options(Blocks::default(), Arc::clone(&schema), options);
        Ok(Self { path, schema, writer: writer.map_err(encoding_error)?, upload: None })
    }

    async fn end_row_group(&mut self, store: &Store) -> Result<()> {
        self.writer.flush().map_err(encoding_error)?;
        let upload = match &mut self.upload {
            Some(upload) => upload,
            none => none.insert(store.put_multipart(&exact_path(&self.path)?).await.map_err(write_error)?.into()),
        };
        upload.get_mut().put_part(std::mem::take(self.writer.inner_mut()).0.freeze()).await.map_err(write_error)
    }

    async fn close(mut self, layout: &Layout, values: partition::Values) -> Result<StagedFile> {
        let metadata = self.writer.finish().map_err(encoding_error)?;
        let (size, rest) = (self.writer.bytes_written() as u64, std::mem::take(self.writer.inner_mut()).0.freeze());
        match self.upload.map(tokio::sync::Mutex::into_inner) {
            Some(mut upload) => {
                upload.put_part(rest).await.map_err(write_error)?;
                upload.complete().await
            }
            None => layout.store.put(&exact_path(&self.path)?, rest).await,
        }
        .map_err(write_error)?;
        Ok(StagedFile {
            path: self.path,
            size,
            rows: metadata.file_metadata().num_rows() as u64,
            partition: layout.partition_by.iter().cloned().zip(values).collect(),
            stats: (layout.stats)(&metadata, &self.schema),
        })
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

    #[tokio::test]
    async fn a_small_budget_makes_more_row_groups_and_not_more_files() {
        let folder = tempfile::tempdir().unwrap();
        let store: Store = Arc::new(DurableStore::new(folder.path()).unwrap());
        let stats = |file: &ParquetMetaData, _: &SchemaRef| Some(file.num_row_groups().to_string());
        let layout = Layout {
            store: Arc::clone(&store),
            partition_by: vec!["p".into()],
            compression: Compression::SNAPPY,
            page_rows: PAGE_ROWS,
            stats,
        };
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
            let reader = crate::read::Reader::open(&store, &file.path, file.size).await.unwrap();
            let batches: Vec<_> =
                reader.rows(&columns, &crate::read::Pick::all(), 0).unwrap().try_collect().await.unwrap();
            let values =
                batches.iter().flat_map(|rows| rows.column(0).as_primitive::<Int64Type>().values().iter().copied());
            assert!(values.eq((partition..800_000).step_by(8)));
        }
    }
}
