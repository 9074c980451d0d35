//! Opens a young table from its log's entries alone. The kernel takes several milliseconds for each question that is
//! put to it, which is most of a small change's time.

use std::collections::BTreeMap;

use freshet_api::Result;
use freshet_storage::store_error;
use futures::{StreamExt, TryStreamExt};
use object_store::{ObjectMeta, ObjectStoreExt};

use super::{actions, log::entry_path};
use crate::{Location, Table};

const MOST_BYTES: u64 = 4 << 20;

impl Table {
    /// `None` leaves the table to the kernel: it has a checkpoint, or anything out of the ordinary.
    pub(crate) async fn replay(location: &Location, version: Option<u64>) -> Result<Option<Self>> {
        let store = &location.store;
        let failed = |cause| store_error(format_args!("read the log of `{}`", location.name), &cause);
        match store.head(&"_delta_log/_last_checkpoint".into()).await {
            Err(object_store::Error::NotFound { .. }) => {}
            found => return found.map(|_| None).map_err(failed),
        }
        let mut log: Vec<_> = store.list(Some(&"_delta_log".into())).try_collect().await.map_err(failed)?;
        log.retain(|file| {
            file.location.filename().is_some_and(|name| !name.starts_with('.') && !name.ends_with(".crc"))
        });
        log.sort_by(|a, b| a.location.cmp(&b.location));
        let count = version.map_or(log.len(), |version| version as usize + 1);
        let is_plain = (0..).zip(&log).all(|(version, file)| file.location == entry_path(version));
        if !is_plain || count > log.len() || log.iter().map(|file| file.size).sum::<u64>() > MOST_BYTES {
            return Ok(None);
        }
        let read = async |file: &ObjectMeta| {
            let entry = store.get(&file.location).await?;
            Ok((entry.meta.clone(), entry.bytes().await?))
        };
        // Each read that is under way holds a thread.
        let reads = futures::stream::iter(log[..count].iter().map(read).collect::<Vec<_>>()).buffered(8);
        let entries = match reads.try_collect::<Vec<_>>().await {
            Err(object_store::Error::NotFound { .. }) => return Ok(None),
            entries => entries.map_err(failed)?,
        };
        let mut table = None;
        for (version, (entry, text)) in (0..).zip(entries) {
            let Ok(lines) = actions::parse(version, &text) else { return Ok(None) };
            if version == 0 {
                let metadata = lines.iter().find_map(|line| line.meta_data.clone());
                let definition = metadata.zip(lines.iter().find_map(|line| line.protocol.clone()));
                table = definition.and_then(|(metadata, protocol)| Self::at(location, 0, metadata, protocol).ok());
                table.iter_mut().for_each(|table| (table.files, table.knows_all_txns) = (Some(BTreeMap::new()), true));
            }
            if table.as_mut().is_none_or(|table| table.apply_as(version, lines, Some(entry)).is_err()) {
                return Ok(None);
            }
        }
        Ok(table)
    }
}
