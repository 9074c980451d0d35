//! Position delete files.

use std::{collections::BTreeMap, sync::Arc};

use arrow::{
    array::{ArrayRef, AsArray, Int64Array, StringArray},
    datatypes::{DataType, Field, Fields, Int64Type},
};
use freshet_api::{
    Result,
    sink::StagedFile,
    source::CHUNK_RECORDS,
    types::{self, Zone, convert},
};
use freshet_storage::{
    Compression,
    avro::{Record, Value},
    read::{Pick, Reader, damaged},
    stored_file::StoredFile,
    style::Plain,
    write::{Layout, OpenFile},
};
use futures::TryStreamExt;
use roaring::RoaringBitmap;

use crate::{Home, bounds::id_map, manifest::Entry, schema::with_id};

const PATH_ID: i32 = 2_147_483_546;
const POSITION_ID: i32 = 2_147_483_545;

/// Rows by the full path of their data file.
pub type Positions = BTreeMap<String, RoaringBitmap>;

fn columns() -> Fields {
    let path = with_id(&Field::new("file_path", DataType::Utf8, false), Some(PATH_ID));
    vec![path, with_id(&Field::new("pos", DataType::Int64, false), Some(POSITION_ID))].into()
}

/// For its manifest, so that readers open it only for the data files that it is about.
pub fn bounds(positions: &Positions) -> Record {
    let bound =
        |path: Option<&String>| id_map(path.into_iter().map(|path| (PATH_ID, Value::Bytes(path.clone().into()))));
    Record::default()
        .with("lower_bounds", bound(positions.keys().next()))
        .with("upper_bounds", bound(positions.keys().next_back()))
}

impl Home {
    pub(crate) async fn read_positions(&self, file: &Entry) -> Result<Positions> {
        let (path, columns, utc) = (self.relative(&file.path)?, columns(), Zone::utc()?);
        let reader = Reader::open(StoredFile::new(&self.store, &path, file.size as u64)?).await?;
        let (mut batches, mut positions) = (std::pin::pin!(reader.rows(&columns, &Pick::all(), 0)?), Positions::new());
        while let Some(rows) = batches.try_next().await? {
            let rows = convert::batch(&rows, &columns, &utc).map_err(|why| damaged(&path, why))?;
            let (paths, numbers) =
                (rows.column(0).as_string::<i32>(), rows.column(1).as_primitive::<Int64Type>().values());
            for run in arrow::compute::partition(&rows.columns()[..1])?.ranges() {
                let deleted = positions.entry(paths.value(run.start).into()).or_default();
                for number in &numbers[run] {
                    deleted.insert(u32::try_from(*number).map_err(|cause| damaged(&path, cause))?);
                }
            }
        }
        Ok(positions)
    }

    pub(crate) async fn write_positions(
        &self,
        path: String,
        positions: &Positions,
        compression: Compression,
    ) -> Result<StagedFile> {
        let mut file = OpenFile::new(Layout::new(Arc::clone(&self.store), Arc::new(Plain), compression), path);
        for (data_file, rows) in positions {
            let mut rows = rows.iter().map(i64::from).peekable();
            while rows.peek().is_some() {
                let numbers = Int64Array::from_iter_values(rows.by_ref().take(CHUNK_RECORDS));
                let (paths, count): (ArrayRef, _) =
                    (Arc::new(StringArray::new_repeated(data_file, numbers.len())), numbers.len());
                file.write(types::batch(&columns(), vec![paths, Arc::new(numbers)], count)?).await?;
            }
        }
        file.close(Vec::new()).await
    }
}
