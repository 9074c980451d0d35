//! The current snapshot's data files, each with its deleted rows. What has been read is kept, since it never changes.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use arrow::datatypes::Field;
use freshet_api::{Error, Result};
use freshet_storage::{avro::Value, style::begun_at};
use freshet_table::DataFile;
use futures::{StreamExt, TryStreamExt};
use roaring::RoaringBitmap;
use serde_json::{Map, json};

use crate::{
    Iceberg,
    bounds::{self, by_id},
    deletes::Positions,
    manifest::{Content, Entry, Manifest},
    schema::id_of,
};

pub const READS_AT_ONCE: usize = 8;

/// By the paths of the files that they came from.
#[derive(Clone, Default)]
pub struct Cache {
    pub list: Option<(String, Arc<Vec<Manifest>>)>,
    pub entries: HashMap<String, Arc<Vec<Entry>>>,
    pub positions: HashMap<String, Arc<Positions>>,
}

impl Iceberg {
    pub(crate) async fn manifests(&mut self) -> Result<Arc<Vec<Manifest>>> {
        let Some(path) = self.metadata.current().map(|snapshot| &snapshot.manifest_list) else {
            return Ok(Arc::default());
        };
        if let Some((_, list)) = self.cache.list.as_ref().filter(|(known, _)| known == path) {
            return Ok(Arc::clone(list));
        }
        let list = Arc::new(self.home.read_list(path).await?);
        self.remember_list(path.clone(), Arc::clone(&list));
        Ok(list)
    }

    pub(crate) fn remember_list(&mut self, path: String, list: Arc<Vec<Manifest>>) {
        let current: HashSet<_> = list.iter().map(|manifest| &manifest.path).collect();
        self.cache.entries.retain(|path, _| current.contains(path));
        self.cache.list = Some((path, list));
    }

    /// The live entries of each of `manifests`.
    pub(crate) async fn entries<'a>(
        &self,
        manifests: impl Iterator<Item = &'a Manifest>,
    ) -> Result<Vec<Arc<Vec<Entry>>>> {
        let read = async |manifest: &Manifest| match self.cache.entries.get(&manifest.path) {
            Some(entries) => Ok(Arc::clone(entries)),
            None => self.home.read_manifest(manifest).await.map(Arc::new),
        };
        futures::stream::iter(manifests.map(read).collect::<Vec<_>>()).buffered(READS_AT_ONCE).try_collect().await
    }

    /// Reads all of the current snapshot's manifests and delete files.
    pub(crate) async fn load(&mut self) -> Result<Vec<Arc<Vec<Entry>>>> {
        let manifests = self.manifests().await?;
        let all = self.entries(manifests.iter()).await?;
        self.cache.entries = manifests.iter().map(|manifest| manifest.path.clone()).zip(all.iter().cloned()).collect();
        let unsupported = |what: &str| {
            self.home
                .about(Error::new(format!("{what} are not supported")))
                .hint("have another engine rewrite its data files as Parquet")
        };
        let mut reads = Vec::new();
        for entry in all.iter().flat_map(|entries| entries.iter()) {
            match (entry.content, entry.rest.text("file_format").unwrap_or_default()) {
                (Content::EqualityDeletes, _) => return Err(unsupported("equality deletes")),
                (_, format) if !format.eq_ignore_ascii_case("parquet") => {
                    return Err(unsupported(&format!("{format} files")));
                }
                (Content::Data, _) => {}
                (Content::PositionDeletes, _) => reads.push(async {
                    let positions = match self.cache.positions.get(&entry.path) {
                        Some(known) => Arc::clone(known),
                        None => Arc::new(self.home.read_positions(entry).await?),
                    };
                    Ok::<_, Error>((entry.path.clone(), positions))
                }),
            }
        }
        let positions = futures::stream::iter(reads).buffered(READS_AT_ONCE).try_collect().await?;
        self.cache.positions = positions;
        Ok(all)
    }

    fn stats(&self, entry: &Entry) -> String {
        let [least, greatest, nulls] =
            ["lower_bounds", "upper_bounds", "null_value_counts"].map(|name| by_id(&entry.rest, name));
        let each = |values: &HashMap<i64, Value>,
                    convert: &dyn Fn(&Field, &Value) -> Option<serde_json::Value>|
         -> Map<_, _> {
            let own = |column: &Arc<Field>| {
                Some((column.name().clone(), convert(column, values.get(&id_of(column).into())?)?))
            };
            self.metadata.columns.iter().filter_map(own).collect()
        };
        let count =
            |_: &Field, value: &Value| if let Value::Long(count) = value { Some((*count).into()) } else { None };
        let (least, greatest, nulls) =
            (each(&least, &bounds::to_json), each(&greatest, &bounds::to_json), each(&nulls, &count));
        json!({"numRecords": entry.rows, "minValues": least, "maxValues": greatest, "nullCount": nulls}).to_string()
    }

    pub(crate) async fn data_files(&mut self) -> Result<Vec<DataFile>> {
        let all = self.load().await?;
        let entries = || all.iter().flat_map(|entries| entries.iter());
        let mut deletes = HashMap::<&str, Vec<_>>::new();
        for (entry, positions) in entries().filter_map(|entry| Some((entry, self.cache.positions.get(&entry.path)?))) {
            positions.iter().for_each(|(path, rows)| deletes.entry(path).or_default().push((entry.sequence, rows)));
        }
        let file = |entry: &Entry| {
            let mut file = DataFile::default();
            (file.path, file.size) = (self.home.relative(&entry.path)?, entry.size as u64);
            let begun = begun_at(&file.path).and_then(|at| at.duration_since(std::time::UNIX_EPOCH).ok());
            file.modification_time = begun.map_or(entry.sequence, |since| since.as_millis() as i64);
            let (spec, columns) = (&self.metadata.spec, &self.metadata.columns);
            let values = spec.texts(&entry.partition, columns).filter(|_| entry.spec_id == spec.spec_id);
            file.partition_values = values.unwrap_or_else(|| [(format!("spec {}", entry.spec_id), None)].into());
            let applying =
                deletes.get(&*entry.path).into_iter().flatten().filter(|(sequence, _)| *sequence >= entry.sequence);
            file.deleted = Some(Arc::new(applying.fold(RoaringBitmap::new(), |all, (_, rows)| all | *rows)));
            file.stats = Some(self.stats(entry).into());
            Ok(file)
        };
        entries().filter(|entry| entry.content == Content::Data).map(file).collect()
    }
}
