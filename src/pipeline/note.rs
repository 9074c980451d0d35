//! What a pipeline stores with each commit, besides its positions.

use arrow::datatypes::Fields;
use freshet_api::{Error, Result, source::Lag, types};
use md5::{Digest, Md5};
use serde::{Deserialize, Serialize};

use super::outbox::Letters;
use crate::sql::ast::SqlType;

const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Note {
    version: u32,
    pub definition: Definition,
    pub rows_in: u64,
    pub rows_rejected: u64,
    pub lag: Option<Lag>,
    pub committed_at_micros: i64,
    pub outbox: Letters,
}

/// The parts of a pipeline's definition that outlast the statement.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Definition {
    pub zone: String,
    pub source: String,
    /// The table that `source` stood for, unless it was a pattern or a declared source.
    pub literal: Option<String>,
    /// A digest of its query or added columns.
    pub logic: String,
    /// The source's columns when its query was compiled.
    pub source_columns: Vec<(String, SqlType)>,
}

impl Definition {
    pub fn frozen_columns(&self) -> Fields {
        self.source_columns.iter().map(|(name, SqlType(data_type))| types::nullable(name, data_type.clone())).collect()
    }

    pub fn freeze(&mut self, columns: &Fields) {
        self.source_columns =
            columns.iter().map(|column| (column.name().clone(), SqlType(column.data_type().clone()))).collect();
    }
}

/// A short, stable name for any text.
pub fn digest(text: &str) -> String {
    Md5::digest(text).iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Note {
    pub fn read(stored: Option<serde_json::Value>) -> Result<Option<Self>> {
        let Some(stored) = stored else { return Ok(None) };
        match stored["version"].as_u64().unwrap_or_default().try_into().unwrap_or(u32::MAX) {
            version if version > VERSION => Err(Error::newer_format("the pipeline's state", version, VERSION)),
            _ => serde_json::from_value(stored)
                .map_err(|cause| Error::new(format!("the pipeline's state is damaged: {cause}"))),
        }
    }

    pub fn stamped(&mut self) -> Result<serde_json::Value> {
        (self.version, self.committed_at_micros) = (VERSION, chrono::Utc::now().timestamp_micros());
        serde_json::to_value(self).map_err(Error::internal)
    }
}
