//! Writes rows into Parquet files, by partition, within bounds on memory and open files.

use std::{collections::BTreeMap, sync::Arc};

use arrow::{array::RecordBatch, datatypes::SchemaRef};
use async_trait::async_trait;
use freshet_api::{
    Error, Result,
    sink::{StagedFile, Writer},
};
use object_store::{MultipartUpload, ObjectStoreExt, PutPayloadMut};
use parquet::{arrow::ArrowWriter, basic::Compression, file::metadata::ParquetMetaData};

use crate::{Store, encoding, exact_path, partition, store_error};

const MAX_OPEN_FILES: usize = 16;
const TARGET_FILE_SIZE: usize = 256 << 20;
/// A partition's rows wait as they are until they are worth the buffers of an open file.
const WORTH_OPENING: usize = 256 << 10;
/// The least that object stores take as a part of an upload.
const SMALLEST_PART: usize = 5 << 20;

/// Where and how a table's data files are written.
#[derive(Clone)]
pub struct Layout {
    pub store: Store,
    pub partition_by: Vec<String>,
    pub compression: Compression,
    /// Gives [`StagedFile::stats`].
    pub stats: fn(&ParquetMetaData, &SchemaRef) -> Option<String>,
}

pub struct FileWriter {
    layout: Layout,
    memory: usize,
    schema: Option<SchemaRef>,
    partitions: BTreeMap<partition::Values, Partition>,
    open_files: usize,
    staged: Vec<StagedFile>,
}

#[derive(Default)]
struct Partition {
    waiting: Vec<RecordBatch>,
    waiting_size: usize,
    file: Option<OpenFile>,
}

impl Partition {
    fn memory(&self) -> usize {
        self.waiting_size
            + self.file.as_ref().map_or(0, |file| file.writer.memory_size() + file.writer.inner().0.content_length())
    }
}

impl FileWriter {
    pub fn new(layout: Layout, memory: usize) -> Self {
        Self { layout, memory, schema: None, partitions: BTreeMap::new(), open_files: 0, staged: Vec::new() }
    }

    /// Encodes a partition's waiting rows into its file, which is opened if need be.
    fn encode(&mut self, values: &partition::Values, part: &mut Partition) -> Result<()> {
        for rows in part.waiting.drain(..) {
            let file = match &mut part.file {
                Some(file) => file,
                none => {
                    let file = OpenFile::new(&self.layout, values, &rows)?;
                    self.open_files += 1;
                    none.insert(file)
                }
            };
            file.writer.write(&rows).map_err(encoding_error)?;
        }
        part.waiting_size = 0;
        Ok(())
    }

    async fn close(&mut self, values: partition::Values, mut part: Partition) -> Result<()> {
        self.encode(&values, &mut part)?;
        if let Some(file) = part.file {
            self.open_files -= 1;
            self.staged.push(file.close(&self.layout, values).await?);
        }
        Ok(())
    }

    async fn close_all(&mut self) -> Result<()> {
        for (values, part) in std::mem::take(&mut self.partitions) {
            self.close(values, part).await?;
        }
        Ok(())
    }

    /// Writes out the largest partitions until half of the memory is free.
    async fn make_room(&mut self) -> Result<()> {
        let mut used: usize = self.partitions.values().map(Partition::memory).sum();
        if used <= self.memory {
            return Ok(());
        }
        let mut by_size: Vec<_> =
            self.partitions.iter().map(|(values, part)| (part.memory(), values.clone())).collect();
        by_size.sort();
        while let Some((size, values)) = by_size.pop().filter(|_| used > self.memory / 2) {
            let Some(mut part) = self.partitions.remove(&values) else { continue };
            used -= size;
            match &mut part.file {
                Some(file) if file.writer.in_progress_size() >= SMALLEST_PART => {
                    file.writer.flush().map_err(encoding_error)?;
                    file.upload(&self.layout.store).await?;
                    self.partitions.insert(values, part);
                }
                _ => self.close(values, part).await?,
            }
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
        for (values, rows) in partition::split(&rows, &self.layout.partition_by)? {
            let mut part = self.partitions.remove(&values).unwrap_or_default();
            part.waiting_size += rows.get_array_memory_size();
            part.waiting.push(rows);
            if part.file.is_some() || (part.waiting_size >= WORTH_OPENING && self.open_files < MAX_OPEN_FILES) {
                self.encode(&values, &mut part)?;
            }
            match &mut part.file {
                Some(file) if file.writer.bytes_written() >= TARGET_FILE_SIZE => self.close(values, part).await?,
                file => {
                    if let Some(file) = file {
                        file.upload(&self.layout.store).await?;
                    }
                    self.partitions.insert(values, part);
                }
            }
        }
        self.make_room().await
    }

    fn file_count(&self) -> usize {
        self.staged.len() + self.partitions.len()
    }

    async fn finish(&mut self) -> Result<Vec<StagedFile>> {
        self.close_all().await?;
        Ok(std::mem::take(&mut self.staged))
    }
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
        let options = encoding::writer_options(first_rows, layout.compression).map_err(encoding_error)?;
        let schema = first_rows.schema();
        let writer = ArrowWriter::try_new_with_options(Blocks::default(), Arc::clone(&schema), options);
        Ok(Self { path, schema, writer: writer.map_err(encoding_error)?, upload: None })
    }

    /// Sends on the finished row groups, if they make a part.
    async fn upload(&mut self, store: &Store) -> Result<()> {
        if self.writer.inner().0.content_length() < SMALLEST_PART {
            return Ok(());
        }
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
