//! A table's data files.

use std::{collections::BTreeMap, sync::Arc};

use freshet_api::sink::StagedFile;
use freshet_storage::read::Pick;
use roaring::RoaringBitmap;
use serde::Deserialize;
use serde_json::json;

use crate::delta::{
    actions::{now_millis, url_encoded},
    vectors::Vector,
};

/// A file that is part of a table.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DataFile {
    #[serde(skip)]
    pub path: String,
    /// As a Delta log has it. Readers match a remove with its add by this text, which writers escape in different ways.
    #[serde(rename = "path")]
    pub(crate) url: String,
    pub size: u64,
    pub modification_time: i64,
    pub partition_values: BTreeMap<String, Option<String>>,
    pub(crate) deletion_vector: Option<Vector>,
    /// As JSON, in Delta's layout.
    pub stats: Option<Arc<str>>,
    pub(crate) data_change: bool,
    /// Where its Parquet bytes start, if they are a block of a larger file.
    #[serde(skip)]
    pub offset: u64,
    /// Its deleted rows, in a format that has no deletion vectors.
    #[serde(skip)]
    pub deleted: Option<Arc<RoaringBitmap>>,
}

impl DataFile {
    /// With the deleted ones, if its statistics say.
    pub fn row_count(&self) -> Option<u64> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Count {
            num_records: u64,
        }
        serde_json::from_str::<Count>(self.stats.as_ref()?).ok().map(|count| count.num_records)
    }

    pub fn deleted_count(&self) -> u64 {
        let marked = self.deletion_vector.as_ref().map(|vector| vector.cardinality);
        marked.or(self.deleted.as_ref().map(|rows| rows.len())).unwrap_or(0)
    }
}

impl From<&StagedFile> for DataFile {
    fn from(file: &StagedFile) -> Self {
        Self {
            path: file.path.clone(),
            url: url_encoded(&file.path),
            size: file.size,
            modification_time: now_millis(),
            partition_values: file.partition.clone(),
            stats: Some(
                file.stats.as_deref().map_or_else(|| json!({"numRecords": file.rows}).to_string().into(), Arc::from),
            ),
            data_change: true,
            ..Self::default()
        }
    }
}

/// Some rows of one file.
#[derive(Clone, Debug)]
pub struct Slice {
    pub file: DataFile,
    pub pick: Pick,
}
