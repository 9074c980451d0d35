//! The table features that we can honour, and those that a schema needs.

use arrow::datatypes::{DataType, FieldRef, Fields};
use freshet_api::{Error, Result, types};
use freshet_storage::partition::can_partition_by;
use serde::{Deserialize, Serialize};

use super::actions::Metadata;

const COLUMN_MAPPING: &str = "columnMapping";
const TIMESTAMP_NTZ: &str = "timestampNtz";
pub const DELETION_VECTORS: &str = "deletionVectors";

/// What each writer version from 2 to 6 implies.
const LEGACY_WRITER_FEATURES: [(i32, &str); 7] = [
    (2, "appendOnly"),
    (2, "invariants"),
    (3, "checkConstraints"),
    (4, "changeDataFeed"),
    (4, "generatedColumns"),
    (5, COLUMN_MAPPING),
    (6, "identityColumns"),
];

/// Features that we have, or that ask nothing unless the metadata puts them to use.
const HARMLESS_FEATURES: [&str; 6] =
    [TIMESTAMP_NTZ, DELETION_VECTORS, "domainMetadata", "vacuumProtocolCheck", "v2Checkpoint", "variantType"];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Protocol {
    min_reader_version: i32,
    min_writer_version: i32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    reader_features: Option<Vec<String>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    writer_features: Option<Vec<String>>,
}

impl Default for Protocol {
    /// The oldest, which every engine reads.
    fn default() -> Self {
        Self { min_reader_version: 1, min_writer_version: 2, reader_features: None, writer_features: None }
    }
}

pub fn any_field(fields: &[FieldRef], test: &impl Fn(&FieldRef) -> bool) -> bool {
    fields.iter().any(|field| {
        test(field)
            || match field.data_type() {
                DataType::Struct(fields) => any_field(fields, test),
                DataType::List(inner) | DataType::Map(inner, _) => any_field(std::slice::from_ref(inner), test),
                _ => false,
            }
    })
}

pub fn is_void(field: &FieldRef) -> bool {
    field.data_type().is_null()
}

/// Whether a file could not hold its values, since void is never stored.
fn needs_void(field: &FieldRef) -> bool {
    match field.data_type() {
        DataType::Struct(fields) => !fields.is_empty() && fields.iter().all(is_void),
        DataType::List(inner) | DataType::Map(inner, _) => any_field(std::slice::from_ref(inner), &is_void),
        _ => false,
    }
}

pub fn unsupported(feature: &str, what: &str) -> Error {
    Error::new(format!("it uses {feature}, so Freshet cannot {what} it"))
        .hint("copy it into a table without that feature, with the engine that wrote it")
}

impl Protocol {
    /// The least upgrade that allows `columns`.
    pub fn allowing(&self, columns: &Fields) -> Self {
        let has_ntz = any_field(columns, &|field| matches!(field.data_type(), DataType::Timestamp(_, None)));
        if has_ntz { self.with_feature(TIMESTAMP_NTZ) } else { self.clone() }
    }

    /// For a feature that both readers and writers need.
    pub fn with_feature(&self, feature: &str) -> Self {
        if self.reader_features.iter().flatten().any(|other| other == feature) {
            return self.clone();
        }
        let implied = LEGACY_WRITER_FEATURES.iter().filter(|(version, _)| *version <= self.min_writer_version);
        let mut writer = self.writer_features.clone().unwrap_or_else(|| implied.map(|(_, f)| (*f).into()).collect());
        // Column mapping takes both versions, and must be in both lists or in neither.
        writer.retain(|other| other != feature && (other != COLUMN_MAPPING || self.min_reader_version >= 2));
        let mapping = writer.iter().filter(|other| *other == COLUMN_MAPPING);
        let mut reader = self.reader_features.clone().unwrap_or_else(|| mapping.cloned().collect());
        writer.push(feature.into());
        reader.push(feature.into());
        Self {
            min_reader_version: 3,
            min_writer_version: 7,
            reader_features: Some(reader),
            writer_features: Some(writer),
        }
    }

    fn is_known(feature: &str) -> bool {
        HARMLESS_FEATURES.contains(&feature) || LEGACY_WRITER_FEATURES.iter().any(|(_, known)| *known == feature)
    }

    pub fn check_readable(&self, metadata: &Metadata) -> Result<()> {
        if metadata.configuration.get("delta.columnMapping.mode").is_some_and(|mode| !mode.eq_ignore_ascii_case("none"))
        {
            return Err(unsupported("column mapping", "read"));
        }
        match self.reader_features.iter().flatten().find(|feature| !Self::is_known(feature)) {
            _ if self.min_reader_version > 3 => Err(unsupported("a newer version of the Delta protocol", "read")),
            Some(feature) => Err(unsupported(&format!("the feature `{feature}`"), "read")),
            None => Ok(()),
        }
    }

    pub fn check_writable(&self, metadata: &Metadata, columns: &Fields) -> Result<()> {
        self.check_readable(metadata)?;
        let has_rule = |field: &FieldRef| {
            let prefixes = ["delta.invariants", "delta.generationExpression", "delta.identity."];
            field.metadata().keys().any(|key| prefixes.iter().any(|prefix| key.starts_with(prefix)))
        };
        if any_field(columns, &has_rule)
            || metadata.configuration.keys().any(|key| key.starts_with("delta.constraints."))
        {
            return Err(unsupported("constraints or generated columns", "write"));
        }
        let is_partition = |column: &&FieldRef| types::has_name(&metadata.partition_columns, column.name());
        if !columns.iter().filter(is_partition).all(|column| can_partition_by(column.data_type())) {
            return Err(unsupported("a partition column of bytes", "write"));
        }
        if any_field(columns, &needs_void) || (!columns.is_empty() && columns.iter().all(is_void)) {
            return Err(unsupported("the type void in an array or a map, or for all fields of a row", "write"));
        }
        match self.writer_features.iter().flatten().find(|feature| !Self::is_known(feature)) {
            _ if self.min_writer_version > 7 => Err(unsupported("a newer version of the Delta protocol", "write")),
            Some(feature) => Err(unsupported(&format!("the feature `{feature}`"), "write")),
            None => Ok(()),
        }
    }
}
