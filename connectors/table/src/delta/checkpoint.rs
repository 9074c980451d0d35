//! Checkpoints of the log. Delta's kernel works out what they hold. We leave out the removed files that are older than
//! the table's history, which it would list for a fixed time however fast the commits come.

use std::sync::Arc;

use arrow::{
    array::{AsArray, BooleanArray, RecordBatch},
    compute::filter_record_batch,
    datatypes::Int64Type,
};
use buoyant_kernel::{Engine, Snapshot, engine::arrow_data::ArrowEngineData};
use freshet_api::{Error, Result};
use freshet_storage::store_error;
use object_store::{ObjectStoreExt, path::Path};
use parquet::{arrow::ArrowWriter, basic::Compression, file::properties::WriterProperties};
use serde_json::{Value, json};

use super::log::{ROOT, log_store};
use crate::Table;

const COMMITS_PER_CHECKPOINT: u64 = 100;

type Failure = Box<dyn std::error::Error + Send + Sync>;

fn without_removals_before(actions: &RecordBatch, millis: i64) -> Result<RecordBatch, Failure> {
    let removals = actions.column_by_name("remove").and_then(|removals| removals.as_struct_opt());
    let times =
        removals.and_then(|removals| removals.column_by_name("deletionTimestamp")?.as_primitive_opt::<Int64Type>());
    let Some((removals, times)) = removals.zip(times) else { return Ok(actions.clone()) };
    let is_removal = |row| arrow::array::Array::is_valid(removals, row);
    let stays = times.iter().enumerate().map(|(row, at)| !is_removal(row) || at.is_none_or(|at| at >= millis));
    Ok(filter_record_batch(actions, &BooleanArray::from(stays.collect::<Vec<_>>()))?)
}

/// Returns the file, and the number of its actions. It blocks.
fn encode(engine: &dyn Engine, version: u64, history_start: i64) -> Result<(Vec<u8>, usize), Failure> {
    let snapshot = Snapshot::builder_for(ROOT).at_version(version).build(engine)?;
    let (mut writer, mut count) = (None, 0);
    for actions in snapshot.create_checkpoint_writer(engine)?.checkpoint_data(engine)? {
        let actions = RecordBatch::from(ArrowEngineData::try_from_engine_data(actions?.apply_selection_vector()?)?);
        let actions = without_removals_before(&actions, history_start)?;
        let writer = match &mut writer {
            Some(writer) => writer,
            none => {
                let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
                none.insert(ArrowWriter::try_new(Vec::new(), actions.schema(), Some(properties))?)
            }
        };
        writer.write(&actions)?;
        count += actions.num_rows();
    }
    Ok((writer.ok_or("the log is empty")?.into_inner()?, count))
}

impl Table {
    /// A checkpoint only speeds up readers, so its failure is not the commit's.
    pub(crate) async fn checkpoint_if_due(&self) {
        if self.version.is_multiple_of(COMMITS_PER_CHECKPOINT)
            && let Err(error) = self.checkpoint().await
        {
            tracing::warn!("cannot write a checkpoint of the log of `{}`: {}", self.name(), error.message());
        }
    }

    async fn checkpoint(&self) -> Result<()> {
        let (version, engine) = (self.version, log_store(self.store())?.engine(None));
        let oldest = match version
            .checked_sub(self.policy()?.versions_in_grace.unwrap_or(super::vacuum::VERSIONS_IN_GRACE))
            .filter(|_| self.metadata.is_cleaned_by_us())
        {
            Some(oldest) => self.stat(oldest).await?,
            None => None,
        };
        let history_start = oldest.map_or(0, |entry| entry.last_modified.timestamp_millis());
        let encoded = tokio::task::spawn_blocking(move || encode(Arc::as_ref(&engine), version, history_start)).await?;
        let (bytes, count) = encoded.map_err(|cause| Error::new(cause.to_string()))?;
        let (hint, hint_path) = (
            json!({"version": version, "size": count, "sizeInBytes": bytes.len()}),
            Path::from("_delta_log/_last_checkpoint"),
        );
        let write = async {
            self.store().put(&format!("_delta_log/{version:020}.checkpoint.parquet").into(), bytes.into()).await?;
            let earlier = async { self.store().get(&hint_path).await?.bytes().await }.await.unwrap_or_default();
            if serde_json::from_slice::<Value>(&earlier).unwrap_or_default()["version"].as_u64() < Some(version) {
                self.store().put(&hint_path, hint.to_string().into()).await?;
            }
            Ok(())
        };
        write.await.map_err(|cause| store_error("write it", &cause))
    }
}
