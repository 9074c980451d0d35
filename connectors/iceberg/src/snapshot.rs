//! Writes a new snapshot's delete files and manifests.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use freshet_api::{Error, Result, sink::StagedFile};
use freshet_storage::{
    avro::{Record, Value},
    save,
};
use freshet_table::{Edit, Transaction};

use crate::{
    Iceberg,
    deletes::{self, Positions},
    manifest::{Content, Entry, Making, Manifest, Status},
    partitioning::normalized,
    style::own_file_name,
};

/// Once there are this many manifests of a kind, or delete files of a partition, the next takes in the small ones.
const FEW: usize = 8;
const FULL_MANIFEST: i64 = 2000;

/// Which of `sizes` a new file of `size` takes in: like the digits of a counter, so that each is written few times.
fn absorbed(mut size: i64, sizes: impl Iterator<Item = i64>, full: i64) -> HashSet<usize> {
    let mut ordered: Vec<_> = sizes.enumerate().filter(|(_, own)| *own < full).collect();
    ordered.sort_by_key(|(_, own)| *own);
    let is_due = ordered.len() >= FEW;
    let fits = |(_, own): &(usize, i64)| {
        size += own;
        is_due && *own <= 2 * (size - own)
    };
    ordered.into_iter().take_while(fits).map(|(index, _)| index).collect()
}

/// What a snapshot changes.
#[derive(Default)]
pub struct Changes {
    pub added: Vec<Entry>,
    /// Full paths.
    removed: HashSet<String>,
    /// The entries of those, once the manifests are written.
    pub ended: Vec<Entry>,
    /// The files that only this try needs.
    pub written: Vec<String>,
}

impl Making<'_> {
    pub fn entry(
        &self,
        file: &StagedFile,
        content: Content,
        spec_id: i32,
        partition: Vec<Value>,
        rest: Record,
    ) -> Entry {
        Entry {
            status: Status::Added,
            snapshot_id: self.id,
            sequence: self.sequence,
            file_sequence: Some(self.sequence),
            content,
            spec_id,
            partition,
            path: self.metadata.absolute(&file.path),
            rows: file.rows as i64,
            size: file.size as i64,
            rest: rest.with("file_format", "PARQUET"),
        }
    }

    /// Equal for the files of one partition, which is as far as a delete file reaches.
    fn partition_key(&self, entry: &Entry) -> Result<String> {
        let data_types = self.metadata.spec_with_id(entry.spec_id)?.data_types(self.columns);
        let values: Vec<_> =
            entry.partition.iter().cloned().zip(&data_types).map(|(value, own)| normalized(value, own)).collect();
        Ok(format!("{} {values:?}", entry.spec_id))
    }
}

impl Iceberg {
    /// Writes a delete file for each partition that loses rows, and ends those that have nothing left to delete.
    pub(crate) async fn remove_rows(
        &mut self,
        making: &Making<'_>,
        change: &Transaction<'_>,
        edit: &Edit,
        changes: &mut Changes,
    ) -> Result<()> {
        let (all, added) = (self.load().await?, changes.added.clone());
        let entries = || all.iter().flat_map(|entries| entries.iter()).chain(&added);
        let mut live = HashMap::new();
        for entry in entries().filter(|entry| entry.content == Content::Data) {
            live.insert(self.home.relative(&entry.path)?, entry);
        }
        changes.removed.extend(edit.dropped.iter().filter_map(|file| Some(live.remove(&file.path)?.path.clone())));
        let mut partitions = BTreeMap::<_, (&Entry, Positions, Vec<&Entry>)>::new();
        for thinned in &edit.thinned {
            let entry = *live.get(&thinned.file.path).ok_or_else(|| Error::internal("rows of an unknown file"))?;
            let partition =
                partitions.entry(making.partition_key(entry)?).or_insert((entry, Positions::new(), Vec::new()));
            partition.1.insert(entry.path.clone(), thinned.newly_deleted());
        }
        let live: HashMap<_, _> = live.into_values().map(|entry| (&entry.path, entry.sequence)).collect();
        let applying = |file: &Entry, known: &HashMap<String, Arc<Positions>>| -> Positions {
            let applies = |(path, _): &(&String, _)| live.get(path).is_some_and(|sequence| *sequence <= file.sequence);
            known
                .get(&file.path)
                .iter()
                .flat_map(|own| own.iter())
                .filter(applies)
                .map(|(path, rows)| (path.clone(), rows.clone()))
                .collect()
        };
        for file in entries().filter(|entry| entry.content == Content::PositionDeletes) {
            if self.cache.positions.get(&file.path).is_some_and(|own| own.keys().all(|path| !live.contains_key(path))) {
                changes.removed.insert(file.path.clone());
            } else if let Some((.., earlier)) = partitions.get_mut(&making.partition_key(file)?) {
                earlier.push(file);
            }
        }
        for (like, mut positions, earlier) in partitions.into_values() {
            let count = positions.values().map(|rows| rows.len() as i64).sum();
            for index in absorbed(count, earlier.iter().map(|file| file.rows), i64::MAX) {
                for (path, rows) in applying(earlier[index], &self.cache.positions) {
                    *positions.entry(path).or_default() |= rows;
                }
                changes.removed.insert(earlier[index].path.clone());
            }
            let path = format!("data/{}", own_file_name(making.metadata, "-deletes.parquet"));
            let file = self.home.write_positions(path, &positions, change.compression).await?;
            let entry = making.entry(
                &file,
                Content::PositionDeletes,
                like.spec_id,
                like.partition.clone(),
                deletes::bounds(&positions),
            );
            self.cache.positions.insert(entry.path.clone(), Arc::new(positions));
            changes.added.push(entry);
            changes.written.push(file.path);
        }
        Ok(())
    }

    /// Returns all of the new snapshot's manifests.
    pub(crate) async fn write_manifests(
        &mut self,
        making: &Making<'_>,
        changes: &mut Changes,
    ) -> Result<Vec<Manifest>> {
        let mut kinds = BTreeMap::<_, (Vec<Entry>, Vec<Manifest>)>::new();
        for entry in &changes.added {
            kinds.entry((entry.content != Content::Data, entry.spec_id)).or_default().0.push(entry.clone());
        }
        for manifest in self.manifests().await?.iter().filter(|manifest| manifest.live_files() > 0) {
            kinds.entry((manifest.has_deletes(), manifest.spec_id())).or_default().1.push(manifest.clone());
        }
        let mut all = Vec::new();
        for ((has_deletes, spec_id), (mut entries, old)) in kinds {
            let small = absorbed(entries.len() as i64, old.iter().map(Manifest::live_files), FULL_MANIFEST);
            // Whatever removes a file has read all manifests.
            let loses = |manifest: &Manifest| {
                let entries = self.cache.entries.get(&manifest.path).filter(|_| !changes.removed.is_empty());
                entries.is_some_and(|entries| entries.iter().any(|entry| changes.removed.contains(&entry.path)))
            };
            let (taken, kept): (Vec<_>, Vec<_>) =
                old.into_iter().enumerate().partition(|(index, own)| small.contains(index) || loses(own));
            let taken: Vec<_> = taken.into_iter().map(|(_, manifest)| manifest).collect();
            for entry in self.entries(taken.iter()).await?.iter().flat_map(|entries| entries.iter().cloned()) {
                entries.push(match changes.removed.contains(&entry.path) {
                    true => Entry { status: Status::Deleted, snapshot_id: making.id, ..entry },
                    false => Entry { status: Status::Existing, ..entry },
                });
            }
            changes.ended.extend(entries.iter().filter(|entry| entry.status == Status::Deleted).cloned());
            for entries in entries.chunks(2 * FULL_MANIFEST as usize) {
                let path = format!("metadata/{}", own_file_name(making.metadata, ".avro"));
                let (manifest, bytes) =
                    making.manifest(&making.metadata.absolute(&path), spec_id, has_deletes, entries)?;
                save(&self.home.store, &path, bytes).await?;
                let live = entries.iter().filter(|entry| entry.status != Status::Deleted).cloned().collect();
                self.cache.entries.insert(manifest.path.clone(), Arc::new(live));
                changes.written.push(path);
                all.push(manifest);
            }
            all.extend(kept.into_iter().map(|(_, manifest)| manifest));
        }
        Ok(all)
    }
}
