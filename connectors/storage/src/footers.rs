//! The parsed footers of the large files that were last looked up in. Parsing a page index takes longer than reading a
//! few pages by it, and each refresh opens the same files several times.

use std::{collections::VecDeque, sync::Arc};

use parking_lot::Mutex;
use parquet::file::metadata::ParquetMetaData;

const MEMORY: usize = 8 << 20;

/// A file's name, which no other file anywhere may have, with where the Parquet bytes start and their size.
pub type Key = (String, u64, u64);

/// Each with its size in memory, the last used first.
static KEPT: Mutex<VecDeque<(Key, Arc<ParquetMetaData>, usize)>> = Mutex::new(VecDeque::new());

pub fn recall(key: &Key) -> Option<Arc<ParquetMetaData>> {
    let mut kept = KEPT.lock();
    let place = kept.iter().position(|(other, ..)| other == key)?;
    let entry = kept.remove(place)?;
    Some(Arc::clone(&kept.push_front_mut(entry).1))
}

pub fn remember(key: Key, footer: &Arc<ParquetMetaData>) {
    let (size, mut used) = (footer.memory_size(), 0);
    if size <= MEMORY / 2 {
        let mut kept = KEPT.lock();
        kept.retain(|(other, ..)| *other != key);
        kept.push_front((key, Arc::clone(footer), size));
        kept.retain(|(.., size)| {
            used += size;
            used <= MEMORY
        });
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::{ArrayRef, Int64Array, RecordBatch};
    use object_store::memory::InMemory;
    use parquet::{arrow::ArrowWriter, file::metadata::PageIndexPolicy};

    use super::*;
    use crate::{Store, save, stored_file::StoredFile, style};

    #[tokio::test]
    async fn only_a_file_that_we_named_is_known_again() {
        let store: Store = Arc::new(InMemory::new());
        for (name, is_ours) in [(style::file_name(), true), ("part-0.parquet".into(), false)] {
            let rows = RecordBatch::try_from_iter([("c", Arc::new(Int64Array::from(vec![1])) as ArrayRef)]).unwrap();
            let mut writer = ArrowWriter::try_new(Vec::new(), rows.schema(), None).unwrap();
            writer.write(&rows).unwrap();
            let bytes = writer.into_inner().unwrap();
            let mut file = StoredFile::new(&store, &name, bytes.len() as u64).unwrap();
            save(&store, &name, bytes).await.unwrap();
            let first = file.footer(PageIndexPolicy::Optional).await.unwrap();
            assert_eq!(Arc::ptr_eq(&first, &file.footer(PageIndexPolicy::Optional).await.unwrap()), is_ours);
        }
    }
}
