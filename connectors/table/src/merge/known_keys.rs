//! The keys of a small change. A format that deletes by key would otherwise read them back from all over its files.

use std::collections::HashMap;

use arrow::{array::RecordBatch, compute::interleave_record_batch, datatypes::Fields};
use freshet_api::{
    Error, Result,
    change::ChangeRows,
    types::{Zone, convert},
};
use freshet_storage::digest::{Digest, Digester};

#[derive(Default)]
pub struct KnownKeys {
    batches: Vec<RecordBatch>,
    size: usize,
}

pub struct ByDigest {
    batches: Vec<RecordBatch>,
    places: HashMap<Digest, (usize, usize)>,
}

impl KnownKeys {
    /// Beyond `memory`, the change is large enough to bear the reading, and all are forgotten.
    pub fn note(&mut self, changes: &ChangeRows, key: &Fields, memory: usize) {
        for rows in [&changes.inserted, &changes.removed].into_iter().filter(|rows| rows.num_rows() > 0) {
            if self.size > memory {
                self.batches.clear();
            } else if let Some(keys) = Zone::utc().ok().and_then(|utc| convert::batch(rows, key, &utc).ok()) {
                self.size += keys.get_array_memory_size() + keys.num_rows() * size_of::<(Digest, (usize, usize))>();
                self.batches.push(keys);
            }
        }
    }

    /// Floats that are one key may differ in their text, so theirs have to be read.
    pub fn by_digest(&self, digester: &Digester) -> Result<Option<ByDigest>> {
        let is_exact = digester.columns().iter().all(|column| freshet_storage::has_statistics(column.data_type()));
        if self.batches.is_empty() || !is_exact {
            return Ok(None);
        }
        let (mut keys, utc) = (ByDigest { batches: Vec::new(), places: HashMap::new() }, Zone::utc()?);
        for (batch, rows) in self.batches.iter().enumerate() {
            keys.places.extend(digester.digests(rows)?.into_iter().enumerate().map(|(row, key)| (key, (batch, row))));
            keys.batches.push(convert::batch(rows, digester.columns(), &utc).map_err(Error::internal)?);
        }
        Ok(Some(keys))
    }
}

impl ByDigest {
    /// `None` unless all of them are known.
    pub fn take(&self, digests: impl Iterator<Item = Digest>) -> Option<RecordBatch> {
        let places: Vec<_> = digests.map(|digest| self.places.get(&digest).copied()).collect::<Option<_>>()?;
        interleave_record_batch(&self.batches.iter().collect::<Vec<_>>(), &places).ok()
    }
}
