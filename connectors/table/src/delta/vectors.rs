//! Deletion vectors: the rows of a data file that no longer count.

use std::sync::Arc;

use deltalake_core::kernel::DeletionVectorDescriptor;
use freshet_api::{Error, Result};
use freshet_storage::{Store, exact_path, save, store_error};
use object_store::ObjectStoreExt;
use roaring::{RoaringBitmap, RoaringTreemap};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::protocol::unsupported;
use crate::{DataFile, Table};

const FILE_VERSION: u8 = 1;
/// Says that a 64-bit Roaring bitmap follows, in the portable format.
const MAGIC: [u8; 4] = 1_681_511_377u32.to_le_bytes();
const ENCODED_UUID_SIZE: usize = 20;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Vector {
    storage_type: String,
    path_or_inline_dv: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    offset: Option<u64>,
    size_in_bytes: u64,
    pub cardinality: u64,
}

impl From<DeletionVectorDescriptor> for Vector {
    fn from(vector: DeletionVectorDescriptor) -> Self {
        Self {
            storage_type: vector.storage_type.as_ref().to_owned(),
            path_or_inline_dv: vector.path_or_inline_dv,
            offset: vector.offset.map(|offset| offset as u64),
            size_in_bytes: vector.size_in_bytes as u64,
            cardinality: vector.cardinality as u64,
        }
    }
}

fn file_name(id: Uuid) -> String {
    format!("deletion_vector_{id}.bin")
}

pub fn is_vector_file(name: &str) -> bool {
    name.starts_with("deletion_vector_") && name.ends_with(".bin")
}

impl Vector {
    pub fn has_absolute_path(&self) -> bool {
        self.storage_type == "p"
    }

    /// The file that holds it, if that is in the table's folder.
    pub fn path(&self) -> Option<String> {
        let encoded = Some(&self.path_or_inline_dv).filter(|_| self.storage_type == "u")?;
        let (folder, id) = encoded.split_at_checked(encoded.len().checked_sub(ENCODED_UUID_SIZE)?)?;
        let name = file_name(Uuid::from_slice(&z85::decode(id).ok()?).ok()?);
        Some(if folder.is_empty() { name } else { format!("{folder}/{name}") })
    }

    async fn read(&self, store: &Store, data_file: &str) -> Result<RoaringBitmap> {
        let damaged =
            || Error::new(format!("the deletion vector of `{data_file}` is damaged")).hint("restore it from a backup");
        let bytes = match (self.storage_type.as_str(), self.path()) {
            ("i", _) => z85::decode(&self.path_or_inline_dv).map_err(|_| damaged())?,
            (_, Some(path)) => {
                let start = self.offset.unwrap_or(1) + 4;
                let read = store.get_range(&exact_path(&path)?, start..start + self.size_in_bytes + 4).await;
                match read.map_err(|cause| store_error("read a deletion vector", &cause))?.split_last_chunk() {
                    Some((bytes, sum)) if u32::from_be_bytes(*sum) == crc32fast::hash(bytes) => bytes.to_vec(),
                    _ => return Err(damaged()),
                }
            }
            _ => return Err(unsupported("deletion vectors outside its own folder", "read")),
        };
        let rows = RoaringTreemap::deserialize_from(bytes.strip_prefix(&MAGIC).ok_or_else(damaged)?);
        let rows = rows.map_err(|_| damaged())?;
        let low = rows.bitmaps().find(|(high, _)| *high == 0).map(|(_, low)| low.clone()).unwrap_or_default();
        if low.len() == self.cardinality { Ok(low) } else { Err(damaged()) }
    }
}

/// The one file that holds all the vectors of a commit.
pub struct VectorFile {
    id: Uuid,
    bytes: Vec<u8>,
}

impl VectorFile {
    pub fn new() -> Self {
        Self { id: Uuid::new_v4(), bytes: vec![FILE_VERSION] }
    }

    pub fn push(&mut self, rows: &RoaringBitmap) -> Result<Vector> {
        let mut vector = [&MAGIC[..], &1u64.to_le_bytes(), &0u32.to_le_bytes()].concat();
        rows.serialize_into(&mut vector).map_err(Error::internal)?;
        let offset = self.bytes.len() as u64;
        self.bytes.extend((vector.len() as u32).to_be_bytes());
        self.bytes.extend_from_slice(&vector);
        self.bytes.extend(crc32fast::hash(&vector).to_be_bytes());
        Ok(Vector {
            storage_type: "u".into(),
            path_or_inline_dv: z85::encode(self.id.as_bytes()),
            offset: Some(offset),
            size_in_bytes: vector.len() as u64,
            cardinality: rows.len(),
        })
    }

    /// Returns its path, unless it has no vector.
    pub async fn write(self, store: &Store) -> Result<Option<String>> {
        if self.bytes.len() == 1 {
            return Ok(None);
        }
        let name = file_name(self.id);
        save(store, &name, self.bytes).await.map(|()| Some(name))
    }
}

impl Table {
    fn known_vector(&self, file: &DataFile) -> Option<Arc<RoaringBitmap>> {
        let Some(vector) = &file.deletion_vector else { return Some(file.deleted.clone().unwrap_or_default()) };
        self.vectors.get(&file.path).filter(|(known, _)| known == vector).map(|(_, rows)| Arc::clone(rows))
    }

    pub async fn deleted_rows(&self, file: &DataFile) -> Result<Arc<RoaringBitmap>> {
        match (self.known_vector(file), &file.deletion_vector) {
            (None, Some(vector)) => {
                vector.read(self.store(), &file.path).await.map(Arc::new).map_err(|error| self.about(error))
            }
            (known, _) => Ok(known.unwrap_or_default()),
        }
    }

    /// Leaves in `vectors` just those of the table's files.
    pub(crate) async fn load_vectors(&mut self) -> Result<()> {
        self.files_by_path().await?;
        let mut vectors = std::collections::HashMap::new();
        for file in self.files.iter().flat_map(|files| files.values()) {
            if let Some(vector) = &file.deletion_vector {
                vectors.insert(file.path.clone(), (vector.clone(), self.deleted_rows(file).await?));
            }
        }
        self.vectors = vectors;
        Ok(())
    }
}
