//! Rows whose keys rise, from above all that the table has. They replace nothing, so no key is hashed or looked up.
//! A first copy by an integer key is all such rows.

use arrow::datatypes::Fields;
use freshet_api::{Result, sink::StagedFile};
use freshet_storage::{
    collapse::{Buffer, Removal},
    read::Pick,
};
use futures::TryStreamExt;
use serde_json::Value;

use super::{Among, Merger, add_up};
use crate::{DataFile, Slice, Table};

/// With fewer, reading the bounds of all files costs more than looking the keys up.
const ROWS_PER_FILE: usize = 100;

/// Staged files of such rows. Another writer may yet commit some of their keys first.
pub struct NewKeys {
    least: i64,
    files: Vec<StagedFile>,
}

impl NewKeys {
    pub fn count(&self) -> usize {
        self.files.iter().map(|file| file.rows as usize).sum()
    }
}

fn lie_below(files: &[DataFile], key: &Fields, least: i64) -> bool {
    let greatest = |file: &DataFile| {
        let stats: Value = serde_json::from_str(file.stats.as_ref()?).ok()?;
        stats["maxValues"][key.first()?.name()].as_i64()
    };
    files.iter().all(|file| greatest(file).is_some_and(|greatest| greatest < least))
}

impl Merger {
    /// The first key of `buffer`, if it has only such rows.
    pub(super) async fn first_new_key(&self, table: &mut Table, buffer: &Buffer) -> Result<Option<i64>> {
        let key = self.how.matching.columns(&self.columns);
        let (true, [column]) = (self.how.matching.is_keyed(), &key[..]) else { return Ok(None) };
        let Some((least, count)) = buffer.rising_inserts(column) else { return Ok(None) };
        // The table may be at a version whose history is gone. The commit catches up, and reports what stays wrong.
        if !table.files_by_path().await.is_ok_and(|files| count >= ROWS_PER_FILE * files.len()) {
            return Ok(None);
        }
        let files = [self.files(table, Among::Stored).await?, self.files(table, Among::Staged).await?].concat();
        Ok(lie_below(&files, &key, least).then_some(least))
    }

    pub(super) fn note_new_keys(&mut self, least: i64, files: &[StagedFile]) {
        if !self.pending.starts_empty {
            self.pending.new_keys.get_or_insert(NewKeys { least, files: Vec::new() }).files.extend_from_slice(files);
        }
    }

    /// If the table may have some of the keys by now, they are removed from it as any others are.
    pub(super) async fn doubt_new_keys(&mut self, table: &mut Table) -> Result<()> {
        let Some(new) = &self.pending.new_keys else { return Ok(()) };
        let digester = self.digester(table);
        if lie_below(&self.files(table, Among::Stored).await?, digester.columns(), new.least) {
            return Ok(());
        }
        let mut removals = Vec::with_capacity(new.count());
        for file in &new.files {
            let all = Slice { file: file.into(), pick: Pick::all() };
            let mut batches = table.rows(&all, digester.columns(), 0).await?;
            while let Some(rows) = batches.try_next().await? {
                removals.extend(digester.digests(&rows)?.into_iter().map(|digest| Removal { digest, count: u32::MAX }));
            }
        }
        removals.sort_unstable();
        add_up(&mut self.pending.removals, removals);
        self.pending.new_keys = None;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::{
        array::{AsArray, Int64Array},
        datatypes::{DataType, Int64Type},
    };
    use freshet_api::{
        change::{ChangeRows, Matching},
        sink::{Merging, Outcome},
        types,
    };
    use freshet_storage::{Compression, address::Address, durable::DurableStore, place::Place};

    use super::*;
    use crate::{Definition, Location, Transaction};

    struct Write(Table, Merger, Vec<StagedFile>);

    impl Write {
        /// Each run of keys is staged on its own.
        async fn stage(table: &Table, runs: &[Vec<i64>], value: i64) -> Self {
            let (mut table, columns) = (table.clone(), table.columns().clone());
            let matching = Matching::Key(vec!["id".into()]);
            let how = Merging { matching, memory: 1 << 24, writer_memory: 1 << 24, parallelism: 1 };
            let (mut merger, mut files) = (Merger::new(how, Compression::SNAPPY), Vec::new());
            table.catch_up().await.unwrap();
            for keys in runs {
                let arrays = [keys.clone(), vec![value; keys.len()]].map(|own| Arc::new(Int64Array::from(own)) as _);
                let rows = types::batch(&columns, arrays.into(), keys.len()).unwrap();
                merger.apply(&mut table, ChangeRows::inserting(rows), &columns).await.unwrap();
                files = merger.flush(&mut table, &columns).await.unwrap();
            }
            Self(table, merger, files)
        }

        fn new_keys(&self) -> usize {
            self.1.pending.new_keys.as_ref().map_or(0, NewKeys::count)
        }

        /// Returns the value of each row of the table, in the order of the keys.
        async fn commit(self) -> Vec<i64> {
            let Self(mut table, mut merger, files) = self;
            let (columns, mut all) = (table.columns().clone(), Vec::new());
            assert!(merger.reads_table());
            let change = Transaction { removes: vec![&mut merger], files: &files, ..Transaction::new("", &columns) };
            assert!(table.commit(change).await.unwrap() == Outcome::Committed);
            for file in table.files().await.unwrap() {
                let mut batches = table.rows(&table.live(&file).await.unwrap(), &columns, 0).await.unwrap();
                while let Some(rows) = batches.try_next().await.unwrap() {
                    let column = |index| rows.column(index).as_primitive::<Int64Type>().values().to_vec();
                    all.extend(column(0).into_iter().zip(column(1)));
                }
            }
            all.sort();
            all.into_iter().map(|(_, value)| value).collect()
        }
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn keys_that_rise_replace_those_that_anyone_has_written_meanwhile() {
        let folder = tempfile::tempdir().unwrap();
        let location = Location {
            store: Arc::new(DurableStore::new(folder.path()).unwrap()),
            address: Address { place: Place::Folder(folder.path().into()), s3: Default::default() },
            folder: folder.path().into(),
            is_remote: false,
            name: "t".into(),
            recent: None,
        };
        let columns = ["id", "value"].map(|name| types::nullable(name, DataType::Int64)).into();
        let definition = Definition { columns, key: vec!["id".into()], ..Definition::default() };
        let table = Table::create(&location, &definition).await.unwrap().unwrap();
        let keys = |first: i64, count: i64| (first..first + count).collect::<Vec<_>>();

        // The second run starts at the key that the first ends with, and the last has one twice.
        let runs = [keys(0, 1000), keys(999, 1000), keys(1999, 1000), [keys(2999, 1001), vec![3999]].concat()];
        let first = Write::stage(&table, &runs, 1).await;
        assert_eq!(first.new_keys(), 2000);
        assert_eq!(first.commit().await, [1; 4000]);

        let overlapping = Write::stage(&table, &[keys(3999, 1000)], 2).await;
        assert_eq!(overlapping.new_keys(), 0);
        assert_eq!(overlapping.commit().await, [&[1; 3999][..], &[2; 1000]].concat());

        let late = Write::stage(&table, &[keys(4999, 1000), keys(5999, 1000)], 3).await;
        assert_eq!(late.new_keys(), 2000);
        Write::stage(&table, &[vec![4999, 6998, 6999]], 4).await.commit().await;
        assert_eq!(late.commit().await, [&[1; 3999][..], &[2; 1000], &[3; 2000], &[4]].concat());
    }
}
