//! Copies rows between a table's files, with their commit times and keys.

use std::sync::Arc;

use arrow::{
    array::{AsArray, RecordBatch},
    datatypes::{DataType, Fields},
};
use freshet_api::{
    Error, Result,
    types::{self, Zone, convert},
};
use freshet_storage::{
    Compression,
    read::Pick,
    save,
    write::{Layout, OpenFile},
};
use freshet_table::{Slice, Table};
use futures::TryStreamExt;

use crate::{
    Hudi,
    log_file::{Block, Header, LogFile},
    schema::{self, RECORD_KEY},
    state::{Group, Part},
    style::HudiStyle,
};

pub struct Copier<'a> {
    table: &'a Table,
    layout: Layout,
    /// With Hudi's own.
    columns: Fields,
}

pub fn live_slices(group: &Group) -> impl Iterator<Item = Slice> {
    group.live_files().map(|file| Slice { pick: Pick::Except(file.deleted.clone().unwrap_or_default()), file })
}

impl<'a> Copier<'a> {
    pub fn new(hudi: &Hudi, table: &'a Table, columns: &Fields, compression: Compression) -> Self {
        let style = Arc::new(HudiStyle::new(&hudi.writer, &hudi.state.definition.0).copying());
        Self { table, layout: Layout { style, ..table.layout(compression) }, columns: schema::with_meta(columns) }
    }

    /// Calls `take` with the record key of each row.
    pub async fn keys(&self, slice: &Slice, mut take: impl FnMut(&str) + Send) -> Result<()> {
        let mut batches = self.table.few_rows(slice, &vec![types::nullable(RECORD_KEY, DataType::Utf8)].into()).await?;
        while let Some(rows) = batches.try_next().await? {
            rows.column(0).as_string::<i32>().iter().for_each(|key| take(key.unwrap_or_default()));
        }
        Ok(())
    }

    /// Unless `may_send`, all of the file stays in memory.
    async fn copy(&self, path: String, slices: &[Slice], may_send: bool) -> Result<OpenFile> {
        let (mut file, utc) = (OpenFile::new(self.layout.clone(), path), Zone::utc()?);
        for slice in slices {
            let mut batches = self.table.rows(slice, &self.columns, 0).await?;
            while let Some(rows) = batches.try_next().await? {
                let rows = convert::batch(&rows, &self.columns, &utc).map_err(Error::new)?;
                if may_send { file.write(rows).await? } else { file.push(rows)? }
            }
        }
        file.push(RecordBatch::new_empty(types::schema(&self.columns))).map(|()| file)
    }

    /// A base file in the partition of `like`. It may be empty.
    pub async fn base(&self, path: String, like: &Group, slices: &[Slice]) -> Result<Group> {
        let file = self.copy(path, slices, true).await?.close(Vec::new()).await?;
        Ok(Group { partition: like.partition.clone(), ..Group::of(&file) })
    }

    /// The group's next log file. Returns its size too.
    pub async fn log(
        &self,
        group: &Group,
        instant: &str,
        updates: &[Slice],
        deletes: &[String],
    ) -> Result<(Part, u64)> {
        let name = group.name()?;
        let (mut part, mut log) =
            (Part { path: name.log(group.logs.len() + 1, instant), ..Part::default() }, LogFile::default());
        if !updates.is_empty() {
            let (file, bytes) = self.copy(part.path.clone(), updates, false).await?.finish(Vec::new())?;
            let headers = [(Header::Instant, instant), (Header::Schema, &schema::of_file(&self.columns)?)];
            part = Part { offset: log.push(Block::Parquet, &headers, bytes.into_iter().collect()), ..Part::of(&file) };
        }
        if !deletes.is_empty() {
            log.push_deletes(instant, name.partition, deletes);
        }
        let size = log.size();
        save(&self.layout.store, &part.path, log).await.map(|()| (part, size))
    }
}
