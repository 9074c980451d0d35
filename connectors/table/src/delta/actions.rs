//! The entries of a Delta log, as far as we read or write them.

use std::collections::BTreeMap;

use freshet_api::{Error, Result};
use freshet_storage::style::begun_at;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{protocol::Protocol, vectors::Vector};
use crate::DataFile;

const MOVES: &str = "freshetColumnMoves";
/// That of the year 9999.
pub const LAST_MILLISECOND: i64 = 253_402_300_799_999;

pub type Moves = Vec<(String, Option<String>)>;

pub fn now_millis() -> i64 {
    chrono::Utc::now().timestamp_millis()
}

/// One line of a commit. Kinds of action that change nothing for us are left unread.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Line {
    pub meta_data: Option<Metadata>,
    pub protocol: Option<Protocol>,
    pub txn: Option<Txn>,
    pub add: Option<DataFile>,
    pub remove: Option<Removal>,
    pub commit_info: Option<Value>,
}

impl Line {
    /// As [`commit_info`] records them.
    pub fn column_moves(&self) -> Option<Moves> {
        serde_json::from_str(self.commit_info.as_ref()?["operationParameters"][MOVES].as_str()?).ok()
    }

    /// The rows that its commit wrote again unchanged, if it says so in Spark's way or in that of delta-rs.
    pub fn copied_rows(&self) -> Option<u64> {
        let metrics = &self.commit_info.as_ref()?["operationMetrics"];
        let names = ["numCopiedRows", "numTargetRowsCopied", "num_copied_rows", "num_target_rows_copied"];
        names.iter().find_map(|name| metrics[name].as_u64().or_else(|| metrics[name].as_str()?.parse().ok()))
    }

    pub fn changes_rows(&self) -> bool {
        self.add.as_ref().is_some_and(|file| file.data_change)
            || self.remove.as_ref().is_some_and(|file| file.data_change)
    }

    /// Whether its commit does more than add rows without having read any.
    pub fn replaces_rows(&self) -> bool {
        self.remove.is_some() || self.commit_info.as_ref().is_some_and(|info| info["isBlindAppend"] == false)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Metadata {
    pub id: String,
    pub name: Option<String>,
    pub description: Option<String>,
    pub format: Value,
    pub schema_string: String,
    pub partition_columns: Vec<String>,
    pub created_time: Option<i64>,
    #[serde(default)]
    pub configuration: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Txn {
    pub app_id: String,
    pub version: i64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Removal {
    #[serde(deserialize_with = "url_decoded")]
    pub path: String,
    pub partition_values: Option<BTreeMap<String, Option<String>>>,
    pub deletion_vector: Option<Vector>,
    pub data_change: bool,
}

fn url_decoded<'de, D: serde::Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    String::deserialize(input).map(|url| path_of(&url))
}

pub fn path_of(url: &str) -> String {
    percent_encoding::percent_decode_str(url).decode_utf8_lossy().into_owned()
}

/// An empty partition value is NULL, except in the files that we wrote.
pub fn empty_to_null(path: &str, values: &mut BTreeMap<String, Option<String>>) {
    for value in values.values_mut() {
        value.take_if(|text| text.is_empty() && begun_at(path).is_none());
    }
}

pub fn url_encoded(path: &str) -> String {
    const ESCAPED: &percent_encoding::AsciiSet = &percent_encoding::NON_ALPHANUMERIC
        .remove(b'-')
        .remove(b'_')
        .remove(b'.')
        .remove(b'~')
        .remove(b'/')
        .remove(b'=');
    percent_encoding::utf8_percent_encode(path, ESCAPED).to_string()
}

fn file_action(kind: &str, file: &DataFile, data_change: bool, own_fields: [(&str, Value); 2]) -> Value {
    let mut action = json!({
        "path": file.url,
        "partitionValues": file.partition_values,
        "size": file.size,
        "dataChange": data_change,
    });
    let vector = file.deletion_vector.iter().map(|vector| ("deletionVector", json!(vector)));
    own_fields.into_iter().chain(vector).for_each(|(name, value)| action[name] = value);
    json!({kind: action})
}

pub fn add(file: &DataFile, data_change: bool) -> Value {
    file_action(
        "add",
        file,
        data_change,
        [("modificationTime", file.modification_time.into()), ("stats", json!(file.stats))],
    )
}

pub fn remove(file: &DataFile, data_change: bool) -> Value {
    file_action(
        "remove",
        file,
        data_change,
        [("deletionTimestamp", now_millis().into()), ("extendedFileMetadata", true.into())],
    )
}

/// Its `lastUpdated` never comes, so that `delta.setTransactionRetentionDuration` cannot expire a pipeline's progress.
/// Under that setting, Spark drops a `txn` that has none at once.
pub fn txn(app_id: &str, version: i64) -> Value {
    json!({"txn": {"appId": app_id, "version": version, "lastUpdated": LAST_MILLISECOND}})
}

/// `moves` marks a commit that changes columns and no row, and says which ones take their values from another.
pub fn commit_info(operation: &str, only_appends: bool, moves: Option<&Moves>) -> Value {
    let parameters = moves.map_or_else(|| json!({}), |moves| json!({MOVES: json!(moves).to_string()}));
    json!({"commitInfo": {
        "timestamp": now_millis(),
        "operation": operation,
        "operationParameters": parameters,
        "isBlindAppend": only_appends,
        "engineInfo": concat!("Freshet/", env!("CARGO_PKG_VERSION")),
        "txnId": uuid::Uuid::new_v4().to_string(),
    }})
}

/// As Spark records them.
pub fn with_copied_rows(mut commit_info: Value, rows: u64) -> Value {
    if rows > 0 {
        commit_info["commitInfo"]["operationMetrics"] = json!({"numCopiedRows": rows.to_string()});
    }
    commit_info
}

/// The lines of a log entry.
pub fn parse(version: u64, text: &[u8]) -> Result<Vec<Line>> {
    let lines: Result<Vec<Line>, _> = serde_json::Deserializer::from_slice(text).into_iter().collect();
    let mut lines = lines.map_err(|cause| Error::new(format!("its log entry {version} is damaged: {cause}")))?;
    for line in &mut lines {
        if let Some(file) = &mut line.add {
            file.path = path_of(&file.url);
            empty_to_null(&file.path, &mut file.partition_values);
        }
        if let Some(Removal { path, partition_values: Some(values), .. }) = &mut line.remove {
            empty_to_null(path, values);
        }
    }
    Ok(lines)
}
