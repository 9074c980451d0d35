//! Finds rows by their digests, with an index that is first brought up to date.

use std::{collections::HashMap, io};

use freshet_api::{Error, Result};
use freshet_storage::{digest::Digest, index::KeyIndex, read::Pick};
use futures::TryStreamExt;
use roaring::RoaringBitmap;
use tokio::task::block_in_place;

use super::Merger;
use crate::{DataFile, Doom, Doomed, Slice, Table};

const INDEX_FOLDER: &str = "_index";

/// Rows that are neither deleted nor doomed, by the index of their digest.
pub struct Found {
    pub files: Vec<DataFile>,
    /// The index of a digest, that of a file, and a row.
    pub rows: Vec<(u32, u32, u32)>,
}

impl Found {
    pub fn places(&self) -> impl Iterator<Item = (String, u32)> {
        self.rows.iter().map(|(_, file, row)| (self.files[*file as usize].path.clone(), *row))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Among {
    Staged,
    Stored,
}

impl Merger {
    pub(super) async fn look_up(
        &mut self,
        table: &mut Table,
        count: usize,
        digest: &(impl Fn(usize) -> Digest + Sync),
        among: Among,
        doomed: &Doomed,
    ) -> Result<Found> {
        let files = self.files(table, among).await?;
        let mut found = Found { files, rows: Vec::new() };
        if found.files.is_empty() || count == 0 {
            return Ok(found);
        }
        table.load_vectors().await?;
        for is_last_try in [false, true] {
            self.catch_up_index(table, self.how.memory / 8).await?;
            let numbered = found.files.iter().zip(0u32..).filter_map(|(file, number)| {
                let doomed = match doomed.rows.get(&file.path) {
                    Some(Doom::WholeFile) => return None,
                    Some(Doom::Rows(rows)) => Some(rows),
                    None => None,
                };
                let deleted = table.vectors.get(&file.path).map(|(_, rows)| &**rows).or(file.deleted.as_deref());
                Some((&*file.path, (number, [doomed, deleted])))
            });
            let numbered: HashMap<_, _> = numbered.collect();
            let note = |index: usize, (file, gone): (u32, [Option<&RoaringBitmap>; 2]), row: u32| {
                if !gone.iter().flatten().any(|gone| gone.contains(row)) {
                    found.rows.push((index as u32, file, row));
                }
            };
            let index = self.index.as_mut().ok_or_else(|| Error::internal("no index"))?;
            match block_in_place(|| index.find(count, digest, |path| numbered.get(path).copied(), note)) {
                Ok(()) => break,
                Err(cause) => give_up_index(index, table.name(), &cause, is_last_try)?,
            }
            found.rows.clear();
        }
        Ok(found)
    }

    pub(super) async fn files(&self, table: &mut Table, among: Among) -> Result<Vec<DataFile>> {
        Ok(match among {
            Among::Staged => self.pending.staged.iter().map(DataFile::from).collect(),
            Among::Stored if self.pending.starts_empty => Vec::new(),
            Among::Stored => table.files_by_path().await?.values().cloned().collect(),
        })
    }

    /// Reads the keys of the files that the index lacks. The caller holds a lease.
    pub(crate) async fn catch_up_index(&mut self, table: &mut Table, memory: usize) -> Result<()> {
        let files = [self.files(table, Among::Stored).await?, self.files(table, Among::Staged).await?].concat();
        let digester = self.digester(table);
        self.index.take_if(|index| index.signature() != digester.signature());
        let folder = table.location.folder.join(INDEX_FOLDER);
        let index = self.index.get_or_insert_with(|| KeyIndex::new(folder, digester.signature(), memory));
        index.set_memory(memory);
        for is_last_try in [false, true] {
            let missing = block_in_place(|| index.missing(files.iter().map(|file| &*file.path)));
            let unread: Vec<_> = files.iter().filter(|file| missing.contains(&*file.path)).collect();
            let (mut additions, mut result) =
                (index.begin(unread.iter().filter_map(|file| file.row_count()).sum()), Ok(()));
            for file in unread {
                additions.start_file(&file.path);
                let mut batches =
                    table.rows(&Slice { file: file.clone(), pick: Pick::all() }, digester.columns(), 0).await?;
                while let Some(rows) = batches.try_next().await?.filter(|_| result.is_ok()) {
                    result = index.add(&mut additions, &digester.digests(&rows)?);
                }
            }
            match result
                .and_then(|()| if missing.is_empty() { Ok(()) } else { block_in_place(|| index.finish(additions)) })
            {
                Ok(()) => break,
                Err(cause) => give_up_index(index, table.name(), &cause, is_last_try)?,
            }
        }
        Ok(())
    }
}

/// A damaged index is built again, once.
fn give_up_index(index: &mut KeyIndex, table: &str, cause: &io::Error, is_last_try: bool) -> Result<()> {
    index.reset();
    if is_last_try || !matches!(cause.kind(), io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof) {
        return Err(Error::io(format_args!("use the key index of `{table}`"), cause));
    }
    tracing::warn!("{table}: the key index is damaged, so it is built again");
    Ok(())
}
