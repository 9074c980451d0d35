//! What an envelope says besides its rows, for `METADATA` columns, under Flink's keys.

use std::{borrow::Cow, sync::Arc};

use arrow::{
    array::{ArrayRef, StringArray, TimestampMicrosecondArray},
    datatypes::DataType,
};
use freshet_api::types::{self, Zone, parse};

use super::Envelopes;
use crate::{
    FormatKind, Records,
    json::outline::{self, NULL},
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Value {
    Text,
    /// With the microseconds in its unit.
    Instant(i64),
}

const MILLISECONDS: Value = Value::Instant(1000);

/// Each key, with the members that lead to its value.
fn keys(kind: FormatKind) -> &'static [(&'static str, &'static [&'static str], Value)] {
    match kind {
        FormatKind::Debezium | FormatKind::DebeziumAvro => &[
            ("value.source.database", &["source", "db"], Value::Text),
            ("value.source.schema", &["source", "schema"], Value::Text),
            ("value.source.table", &["source", "table"], Value::Text),
            ("value.source.timestamp", &["source", "ts_ms"], MILLISECONDS),
            ("value.ingestion-timestamp", &["ts_ms"], MILLISECONDS),
        ],
        FormatKind::Canal => &[
            ("value.database", &["database"], Value::Text),
            ("value.table", &["table"], Value::Text),
            ("value.event-timestamp", &["es"], MILLISECONDS),
            ("value.ingestion-timestamp", &["ts"], MILLISECONDS),
        ],
        FormatKind::Maxwell => &[
            ("value.database", &["database"], Value::Text),
            ("value.table", &["table"], Value::Text),
            ("value.ingestion-timestamp", &["ts"], Value::Instant(1_000_000)),
        ],
        FormatKind::Ogg => &[
            ("value.table", &["table"], Value::Text),
            ("value.event-timestamp", &["op_ts"], MILLISECONDS),
            ("value.ingestion-timestamp", &["current_ts"], MILLISECONDS),
        ],
        _ => &[],
    }
}

impl FormatKind {
    pub fn metadata_keys(self) -> impl Iterator<Item = (&'static str, DataType)> {
        keys(self)
            .iter()
            .map(|(key, _, value)| (*key, if *value == Value::Text { DataType::Utf8 } else { types::timestamp_ltz() }))
    }
}

impl Envelopes {
    pub fn metadata(&self, key: &str, all: &Records, records: &[u32]) -> Option<ArrayRef> {
        let (_, path, value) = keys(self.format.kind).iter().find(|(known, ..)| *known == key)?;
        let checked = all.checked();
        let texts = records.iter().map(|record| {
            let (text, _) = self.text(all, &checked, *record).ok()?;
            let member =
                |object, name| outline::pick(object, [name]).ok().map(|[value]| value).filter(|value| *value != NULL);
            let found =
                path.iter().try_fold(member(&text, "payload").unwrap_or(&text), |object, name| member(object, name))?;
            Some(outline::string(found).map_or_else(|| found.to_owned(), Cow::into_owned))
        });
        let Value::Instant(unit) = value else { return Some(Arc::new(texts.collect::<StringArray>())) };
        let utc = Zone::utc().ok()?;
        let micros = |text: String| {
            text.parse::<i64>().map_or_else(|_| parse::instant(&text, &utc), |count| count.checked_mul(*unit))
        };
        let instants: TimestampMicrosecondArray = texts.map(|text| text.and_then(micros)).collect();
        Some(Arc::new(instants.with_data_type(types::timestamp_ltz())))
    }
}
