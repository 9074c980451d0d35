//! One Parquet file that is being written.

use arrow::array::RecordBatch;
use freshet_api::{Error, Result, sink::StagedFile};
use object_store::{MultipartUpload, ObjectStoreExt, PutPayload, PutPayloadMut};

use crate::{
    encoder::Encoder,
    exact_path, partition, store_error,
    write::{Layout, ROW_GROUP_MEMORY},
};

/// About what a finished row group's description of one column takes, which is held until its file is closed.
const COLUMN_METADATA_SIZE: usize = 700;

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

pub struct OpenFile {
    layout: Layout,
    path: String,
    rows: u64,
    /// Made for the first rows.
    encoder: Option<Encoder<Blocks>>,
    /// Started only when the file outgrows a single write. The lock just makes it `Sync`.
    upload: Option<tokio::sync::Mutex<Box<dyn MultipartUpload>>>,
}

impl OpenFile {
    /// It needs one batch at least, which may be empty.
    pub fn new(layout: Layout, path: String) -> Self {
        Self { layout, path, rows: 0, encoder: None, upload: None }
    }

    /// The memory that ending its row group frees.
    pub(crate) fn rows_memory(&self) -> usize {
        self.encoder.as_ref().map_or(0, Encoder::memory)
    }

    /// The memory that only closing it frees.
    pub(crate) fn file_memory(&self) -> usize {
        let Some(file) = self.encoder.as_ref().map(Encoder::file) else { return 0 };
        let groups =
            file.flushed_row_groups().iter().map(|group| (16 << 10) + group.num_columns() * COLUMN_METADATA_SIZE);
        file.inner().0.content_length() + groups.sum::<usize>()
    }

    pub fn size(&self) -> usize {
        self.encoder.as_ref().map_or(0, Encoder::size)
    }

    /// Adds rows, which stay in memory until their row group ends.
    pub fn push(&mut self, rows: RecordBatch) -> Result<()> {
        let rows = self.layout.style.dress(rows, &self.path, self.rows)?;
        let encoder = match &mut self.encoder {
            Some(encoder) => encoder,
            none => none.insert(Encoder::new(Blocks::default(), &rows, &self.layout).map_err(encoding_error)?),
        };
        self.rows += rows.num_rows() as u64;
        encoder.write(&rows).map_err(encoding_error)
    }

    /// Adds rows, and ends a row group that is large enough.
    pub async fn write(&mut self, rows: RecordBatch) -> Result<()> {
        self.push(rows)?;
        if self.rows_memory() >= ROW_GROUP_MEMORY { self.end_row_group().await } else { Ok(()) }
    }

    pub(crate) async fn end_row_group(&mut self) -> Result<()> {
        let Some(encoder) = &mut self.encoder else { return Ok(()) };
        encoder.end_row_group().map_err(encoding_error)?;
        if encoder.out().0.content_length() < self.layout.least_part {
            return Ok(());
        }
        let upload = match &mut self.upload {
            Some(upload) => upload,
            none => none
                .insert(self.layout.store.put_multipart(&exact_path(&self.path)?).await.map_err(write_error)?.into()),
        };
        upload.get_mut().put_part(std::mem::take(encoder.out()).0.freeze()).await.map_err(write_error)
    }

    /// Returns the bytes that have not been sent. After nothing but [`OpenFile::push`], those are all.
    pub fn finish(&mut self, values: partition::Values) -> Result<(StagedFile, PutPayload)> {
        let mut encoder = self.encoder.take().ok_or_else(|| Error::internal("a file without columns"))?;
        let (metadata, style) = (encoder.finish().map_err(encoding_error)?, &self.layout.style);
        let file = StagedFile {
            path: self.path.clone(),
            size: encoder.size() as u64,
            rows: self.rows,
            partition: style.partition_by().iter().cloned().zip(values).collect(),
            stats: style.stats(&metadata, encoder.schema()),
        };
        Ok((file, std::mem::take(encoder.out()).0.freeze()))
    }

    pub async fn close(mut self, values: partition::Values) -> Result<StagedFile> {
        let (file, rest) = self.finish(values)?;
        match self.upload.map(tokio::sync::Mutex::into_inner) {
            Some(mut upload) => {
                upload.put_part(rest).await.map_err(write_error)?;
                upload.complete().await
            }
            None => self.layout.store.put(&exact_path(&self.path)?, rest).await,
        }
        .map_err(write_error)?;
        Ok(file)
    }
}
