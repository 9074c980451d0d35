//! Data files that executors are to read, and how they are shared out.

use std::{collections::BTreeMap, fmt, sync::Arc};

use arrow::datatypes::{Fields, SchemaRef};
use async_trait::async_trait;
use datafusion::{
    catalog::{Session, TableProvider},
    datasource::TableType,
    logical_expr::{Expr, LogicalPlan, utils::split_conjunction},
    physical_plan::ExecutionPlan,
};
use datafusion_proto::bytes::Serializeable;
use freshet_api::{Error, Result, types};
use freshet_storage::{address::Address, read::Pick, stored_file::FieldNames};
use freshet_table::{DataFile, Slice, Table};

use super::{
    Cluster,
    chore::{Chore, Kind, Volume},
    failure::external,
    reading::{Piece, Reading},
    wire::{Blob, Columns, pack, to_json},
};
use crate::{incremental::plans, scan::Keys};

/// Fewer rows of a file are not worth a task of their own.
const LEAST_SHARE: u64 = 100_000;
/// A guess, for a file whose table does not count its rows.
const BYTES_PER_ROW: u64 = 30;

/// Some rows of one file.
pub struct Part {
    pub path: String,
    pub size: u64,
    pub offset: u64,
    pub values_in_log: BTreeMap<String, Option<String>>,
    /// All of the file's, if that is known.
    pub row_count: Option<u64>,
    pub pick: Pick,
    /// Becomes the last column of its rows.
    pub weight: Option<i64>,
}

pub struct Files {
    pub address: Address,
    /// Without a table's name, the files have exactly `stored`, and their rows do not count as read.
    pub table: Option<String>,
    pub field_names: Option<FieldNames>,
    /// The columns to read, as the table names them.
    pub stored: Fields,
    /// What they are to be called, with the weight if the parts have one.
    pub columns: Fields,
    /// They only rule pages out.
    pub filters: Vec<Expr>,
    /// Only their rows are wanted.
    pub keys: Option<Keys>,
    pub parts: Vec<Part>,
}

impl Part {
    pub fn of(table: &Table, Slice { file, pick }: Slice, weight: Option<i64>) -> Self {
        let (values_in_log, row_count) = (table.values_in_log(&file), file.row_count());
        Self { path: file.path, size: file.size, offset: file.offset, values_in_log, row_count, pick, weight }
    }

    pub fn whole(path: String, size: u64, rows: u64) -> Self {
        Self {
            path,
            size,
            offset: 0,
            values_in_log: BTreeMap::new(),
            row_count: Some(rows),
            pick: Pick::all(),
            weight: None,
        }
    }

    fn length(&self) -> u64 {
        self.row_count.unwrap_or(self.size / BYTES_PER_ROW).max(1)
    }

    fn picked(&self) -> u64 {
        self.pick.count(self.length()).max(1)
    }
}

/// Up to `most` groups of about as many rows each. A piece is a part's index, and a range of its file's rows. The
/// last range of a file is open, so that no row depends on the count in the table's log.
fn share_out(parts: &[Part], most: usize) -> Vec<Vec<(usize, u32, Option<u32>)>> {
    let total: u64 = parts.iter().map(Part::picked).sum();
    let count = parts.len().max((total / LEAST_SHARE) as usize).clamp(1, most.max(1));
    let (mut groups, quota, mut given) = (vec![Vec::new(); count], total.div_ceil(count as u64).max(1), 0);
    for (index, part) in parts.iter().enumerate() {
        let (picked, mut done) = (part.picked(), 0);
        let row_at = |done: u64| (u128::from(done) * u128::from(part.length()) / u128::from(picked)) as u32;
        while done < picked {
            let (left, group) = (picked - done, ((given + quota.min(LEAST_SHARE) / 2) / quota).min(count as u64 - 1));
            let room = ((group + 1) * quota).saturating_sub(given).max(LEAST_SHARE / 2);
            let taken = if left < room + LEAST_SHARE / 2 { left } else { room };
            groups[group as usize].push((index, row_at(done), (taken < left).then(|| row_at(done + taken))));
            (done, given) = (done + taken, given + taken);
        }
    }
    groups
}

/// `None` for a filter that would not arrive as it is, such as one that calls a function.
fn sendable(filter: &Expr) -> Option<Blob> {
    let bytes = filter.to_bytes().ok().filter(|_| filter.column_refs().len() == 1)?;
    (Expr::from_bytes(&bytes).ok()? == *filter).then(|| Blob(bytes.into()))
}

impl Files {
    /// Files that belong to no table.
    pub fn plain(address: Address, columns: &Fields, parts: Vec<Part>) -> Self {
        let (stored, columns) = (columns.clone(), columns.clone());
        Self { address, table: None, field_names: None, stored, columns, filters: Vec::new(), keys: None, parts }
    }

    /// All of `parts`, under the table's names for the columns.
    pub fn of(table: &Table, stored: &Fields, parts: Vec<Part>) -> Self {
        let (name, field_names) = (Some(table.name().into()), table.field_names().cloned());
        Self { table: name, field_names, ..Self::plain(table.address().clone(), stored, parts) }
    }

    /// The rows that are not deleted, in those of `files` that are `wanted`.
    pub async fn live(table: &Table, stored: &Fields, files: &[DataFile], wanted: &[bool]) -> Result<Self> {
        let mut parts = Vec::new();
        for (file, wanted) in files.iter().zip(wanted) {
            if *wanted {
                parts.push(Part::of(table, table.live(file).await?, None));
            }
        }
        Ok(Self::of(table, stored, parts))
    }

    pub fn into_plan(self) -> Result<LogicalPlan> {
        plans::scan(Arc::new(self), None, Vec::new())
    }

    pub async fn leaf(&self, cluster: &Cluster, partitions: usize) -> Result<Arc<dyn ExecutionPlan>> {
        let reading = Reading {
            address: self.address.send(cluster.is_named_by_client).await?,
            table: self.table.clone(),
            field_names: self.field_names.clone(),
            stored: Columns(self.stored.clone()),
            filters: self.filters.iter().flat_map(split_conjunction).filter_map(sendable).collect(),
            keys: self.keys.as_ref().map(|keys| pack(&keys.to_rows()?).map(Blob)).transpose()?,
        };
        let piece = |(index, start, end): (usize, _, _)| to_json(&Piece::new(&self.parts[index], start, end)?);
        let groups = share_out(&self.parts, partitions).into_iter();
        let groups = groups.map(|group| group.into_iter().map(piece).collect()).collect::<Result<Vec<_>>>()?;
        let bytes = |part: &Part| (part.size as f64 * part.picked() as f64 / part.length() as f64) as u64;
        let volume =
            Volume { rows: self.parts.iter().map(Part::picked).sum(), bytes: self.parts.iter().map(bytes).sum() };
        Chore { columns: Columns(self.columns.clone()), kind: Kind::Read(Arc::new(reading)) }.over(&groups, volume)
    }
}

#[async_trait]
impl TableProvider for Files {
    fn schema(&self) -> SchemaRef {
        types::schema(&self.columns)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> datafusion::common::Result<Arc<dyn ExecutionPlan>> {
        let is_whole = projection.is_none_or(|wanted| wanted.iter().copied().eq(0..self.columns.len()));
        let cluster = session.config().get_extension::<Cluster>().filter(|_| is_whole);
        let cluster = cluster.ok_or_else(|| external(Error::internal("a cluster's scan in another plan")))?;
        self.leaf(&cluster, session.config().target_partitions()).await.map_err(external)
    }
}

impl fmt::Debug for Files {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.place.fmt(out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_are_even_and_cover_each_file_once() {
        let sizes: [&[u64]; 5] = [&[], &[1, 0, 7], &[6_000_000], &[90_000; 50], &[3_000_000, 5, 1_200_000, 40_000]];
        for (sizes, most) in sizes.into_iter().flat_map(|sizes| [1, 3, 16].map(|most| (sizes, most))) {
            let part = |rows: &u64| Part::whole(String::new(), 0, *rows);
            let groups = share_out(&sizes.iter().map(part).collect::<Vec<_>>(), most);
            let mut next = (0, 0);
            for (index, start, end) in groups.concat() {
                assert_eq!((index, start), next);
                next = end.map_or((index + 1, 0), |end| (index, end));
            }
            assert_eq!((next, groups.len() <= most), ((sizes.len(), 0), true));
            let rows = |&(index, start, end): &(usize, u32, Option<u32>)| {
                end.map_or(sizes[index], u64::from) - u64::from(start)
            };
            let largest = groups.iter().map(|group| group.iter().map(rows).sum::<u64>()).max().unwrap();
            assert!(largest <= sizes.iter().sum::<u64>() / most as u64 + LEAST_SHARE, "{sizes:?} in {most}");
        }
    }
}
