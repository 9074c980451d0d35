//! The bytes and the footer of a Parquet file in a store.

use std::{collections::HashMap, ops::Range, sync::Arc};

use bytes::Bytes;
use futures::{FutureExt, TryFutureExt, future::BoxFuture};
use object_store::path::Path;
use parquet::{
    arrow::{arrow_reader::ArrowReaderOptions, async_reader::AsyncFileReader},
    errors::{ParquetError, Result},
    file::metadata::{FileMetaData, PageIndexPolicy, ParquetMetaData, ParquetMetaDataBuilder, ParquetMetaDataReader},
    schema::types::{SchemaDescriptor, Type, TypePtr},
};
use serde::{Deserialize, Serialize};

use crate::{Store, exact_path, footers, style};

pub type FieldNames = Arc<FieldsById>;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct FieldsById {
    /// The name that each field id has now.
    pub names: HashMap<i32, String>,
    /// The columns that every file is partitioned by, and so has values for.
    pub partition_ids: Vec<i32>,
}

#[derive(Clone)]
pub struct StoredFile {
    store: Store,
    path: Path,
    /// Where the Parquet file starts, if it lies inside another.
    offset: u64,
    size: u64,
    names: Option<FieldNames>,
    whole: Option<Bytes>,
}

/// A field that has been dropped gets a name that no column can have, so that it cannot pass for a later one.
fn renamed(field: &TypePtr, names: &HashMap<i32, String>) -> Result<TypePtr> {
    let info = field.get_basic_info();
    let name = match info.has_id() {
        true => names.get(&info.id()).cloned().unwrap_or_else(|| format!("\0{}", info.id())),
        false => info.name().to_owned(),
    };
    let built = match &**field {
        Type::PrimitiveType { physical_type, type_length, scale, precision, .. } => {
            Type::primitive_type_builder(&name, *physical_type)
                .with_repetition(info.repetition())
                .with_converted_type(info.converted_type())
                .with_logical_type(info.logical_type_ref().cloned())
                .with_length(*type_length)
                .with_precision(*precision)
                .with_scale(*scale)
                .build()
        }
        Type::GroupType { fields, .. } => Type::group_type_builder(&name)
            .with_repetition(info.repetition())
            .with_converted_type(info.converted_type())
            .with_logical_type(info.logical_type_ref().cloned())
            .with_fields(fields.iter().map(|field| renamed(field, names)).collect::<Result<_>>()?)
            .build(),
    };
    built.map(Arc::new)
}

fn with_names(footer: ParquetMetaData, FieldsById { names, partition_ids }: &FieldsById) -> Result<ParquetMetaData> {
    let about = footer.file_metadata();
    let columns = about.schema().get_fields();
    if columns.iter().any(|column| !column.get_basic_info().has_id()) {
        return Err(ParquetError::General("its columns have no field ids, and name mapping is not supported".into()));
    }
    let is_missing = |id: &&i32| columns.iter().all(|column| column.get_basic_info().id() != **id);
    if let Some(name) = partition_ids.iter().filter(is_missing).find_map(|id| names.get(id)) {
        return Err(ParquetError::General(format!("it lacks its partition column `{name}`, which is not supported")));
    }
    let columns = columns.iter().map(|column| renamed(column, names)).collect::<Result<_>>()?;
    let schema = SchemaDescriptor::new(Type::group_type_builder("table").with_fields(columns).build()?.into());
    let (writer, orders) = (about.created_by().map(String::from), about.column_orders().cloned());
    let about = FileMetaData::new(about.version(), about.num_rows(), writer, None, schema.into(), orders);
    let mut old = footer.into_builder();
    let new = ParquetMetaDataBuilder::new(about).set_row_groups(old.take_row_groups());
    Ok(new.set_column_index(old.take_column_index()).set_offset_index(old.take_offset_index()).build())
}

impl StoredFile {
    pub fn new(store: &Store, path: &str, size: u64) -> freshet_api::Result<Self> {
        Ok(Self { store: Arc::clone(store), path: exact_path(path)?, offset: 0, size, names: None, whole: None })
    }

    pub fn at_offset(self, offset: u64) -> Self {
        Self { offset, ..self }
    }

    /// Has its fields go by their ids, whatever they were called when it was written.
    pub fn with_names(self, names: Option<FieldNames>) -> Self {
        Self { names, ..self }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) async fn fetch_if_within(&mut self, size: u64) -> Result<()> {
        if self.size <= size {
            self.whole = Some(self.get_bytes(0..self.size).await?);
        }
        Ok(())
    }

    pub(crate) async fn footer(&mut self, index: PageIndexPolicy) -> Result<Arc<ParquetMetaData>> {
        // Only names that we give are sure never to be used twice.
        let name = self.path.filename().filter(|name| style::begun_at(name).is_some());
        let is_dear = index != PageIndexPolicy::Skip && self.whole.is_none();
        let key = name.filter(|_| is_dear).map(|name| (name.to_owned(), self.offset, self.size));
        let footer = match key.as_ref().and_then(footers::recall) {
            Some(footer) => footer,
            None => {
                // Most footers then take one read, and not two.
                let (size, reader) = (self.size, ParquetMetaDataReader::new().with_prefetch_hint(Some(16 << 10)));
                let footer = Arc::new(reader.with_page_index_policy(index).load_and_finish(&mut *self, size).await?);
                key.into_iter().for_each(|key| footers::remember(key, &footer));
                footer
            }
        };
        match &self.names {
            Some(names) => with_names(Arc::unwrap_or_clone(footer), names).map(Arc::new),
            None => Ok(footer),
        }
    }
}

impl AsyncFileReader for StoredFile {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, Result<Bytes>> {
        self.get_byte_ranges(vec![range]).map_ok(|mut parts| parts.pop().unwrap_or_default()).boxed()
    }

    fn get_byte_ranges(&mut self, ranges: Vec<Range<u64>>) -> BoxFuture<'_, Result<Vec<Bytes>>> {
        let fits =
            |whole: &&Bytes| ranges.iter().all(|range| range.start <= range.end && range.end <= whole.len() as u64);
        if let Some(whole) = self.whole.as_ref().filter(fits) {
            let parts = ranges.iter().map(|range| whole.slice(range.start as usize..range.end as usize));
            return futures::future::ok(parts.collect()).boxed();
        }
        let shifted = |place: u64| place.saturating_add(self.offset);
        let ranges: Vec<_> = ranges.iter().map(|range| shifted(range.start)..shifted(range.end)).collect();
        async move { self.store.get_ranges(&self.path, &ranges).await }
            .map_err(|cause| ParquetError::External(cause.into()))
            .boxed()
    }

    fn get_metadata<'a>(
        &'a mut self,
        _: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, Result<Arc<ParquetMetaData>>> {
        self.footer(PageIndexPolicy::Skip).boxed()
    }
}
