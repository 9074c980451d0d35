//! Reads a table's own data file back, outside of any query.

use std::{ops::Range, sync::Arc};

use arrow::array::RecordBatch;
use bytes::Bytes;
use freshet_api::{Error, Result, types};
use futures::{FutureExt, Stream, TryFutureExt, TryStreamExt, future::BoxFuture};
use object_store::{ObjectStoreExt, path::Path};
use parquet::{
    arrow::{
        ParquetRecordBatchStreamBuilder, ProjectionMask, arrow_reader::ArrowReaderOptions,
        async_reader::AsyncFileReader,
    },
    errors::{self, ParquetError},
    file::metadata::{ParquetMetaData, ParquetMetaDataReader},
};

use crate::{Store, exact_path, store_error};

/// The file's rows, with just `column` if one is named.
pub async fn rows(
    store: &Store,
    path: &str,
    size: u64,
    column: Option<&str>,
) -> Result<impl Stream<Item = Result<RecordBatch>> + use<>> {
    let name = path.to_owned();
    let failed = move |cause: ParquetError| match &cause {
        ParquetError::External(inner) if let Some(cause) = inner.downcast_ref() => {
            store_error("read a data file", cause)
        }
        _ => Error::new(format!("the data file `{name}` is damaged: {cause}")).hint("restore it from a backup"),
    };
    let file = StoredFile { store: Arc::clone(store), path: exact_path(path)?, size };
    let mut builder = ParquetRecordBatchStreamBuilder::new(file).await.map_err(&failed)?;
    if let Some(column) = column {
        let index = types::find(builder.schema().fields(), column).map(|(index, _)| index);
        let mask = ProjectionMask::roots(builder.parquet_schema(), index);
        builder = builder.with_projection(mask);
    }
    Ok(builder.build().map_err(&failed)?.map_err(failed))
}

struct StoredFile {
    store: Store,
    path: Path,
    size: u64,
}

impl AsyncFileReader for StoredFile {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, errors::Result<Bytes>> {
        self.store.get_range(&self.path, range).map_err(|cause| ParquetError::External(cause.into())).boxed()
    }

    fn get_metadata<'a>(
        &'a mut self,
        _: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, errors::Result<Arc<ParquetMetaData>>> {
        let size = self.size;
        ParquetMetaDataReader::new().load_and_finish(self, size).map_ok(Arc::new).boxed()
    }
}
