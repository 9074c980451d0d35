//! Rows and changes to the messages that say them.

use std::{collections::HashSet, ops::Range};

use arrow::{
    array::{AsArray, BinaryArray, RecordBatch},
    compute::cast,
    datatypes::{DataType, Fields},
};
use freshet_api::{
    Error, Result,
    change::{self, ChangeRows, Matching},
    types::{self, Zone, convert},
};
use freshet_formats::RowEncoder;

use super::settings::{SinkSettings, Takes};

pub struct Message<'a> {
    pub key: Option<&'a [u8]>,
    /// `None` is a tombstone.
    pub value: Option<&'a [u8]>,
    /// `None` leaves it to the producer.
    pub partition: Option<i32>,
}

/// Messages that share one buffer.
#[derive(Default)]
pub struct Messages {
    bytes: Vec<u8>,
    places: Vec<Place>,
}

/// An empty value is a tombstone, since no JSON is empty.
struct Place {
    key: Option<Range<usize>>,
    value: Range<usize>,
    partition: Option<i32>,
}

impl Messages {
    pub fn iter(&self) -> impl Iterator<Item = Message<'_>> {
        self.places.iter().map(|place| Message {
            key: place.key.clone().map(|key| &self.bytes[key]),
            value: Some(&self.bytes[place.value.clone()]).filter(|value| !value.is_empty()),
            partition: place.partition,
        })
    }

    fn keep_last_of_each_key(&mut self) {
        let mut seen = HashSet::with_capacity(self.places.len());
        self.places.reverse();
        self.places.retain(|place| seen.insert(place.key.clone().map(|key| &self.bytes[key])));
        self.places.reverse();
    }
}

/// How one table's rows become messages.
pub struct Layout {
    pub settings: SinkSettings,
    pub key: Vec<String>,
    pub zone: Zone,
}

impl Layout {
    /// What a message needs in common with the earlier ones that it replaces or takes back. The words are stored.
    pub fn convention(&self) -> String {
        let settings = &self.settings;
        let kind = match settings.takes() {
            Takes::Appends => return "new rows".into(),
            Takes::Upserts => "upserts",
            Takes::Retractions => "Debezium's changes",
        };
        let field = |name: &String| name.strip_prefix(&settings.key_prefix).unwrap_or(name).to_lowercase();
        let key = settings.message_key(&self.key).iter().map(field).collect::<Vec<_>>().join(", ");
        let format = if settings.keys.is_some() { "JSON" } else { "raw" };
        let key = if key.is_empty() { "no key".into() } else { format!("the {format} key ({key})") };
        format!("{kind} with {key}{}", if settings.has_fixed_partition { " in the first partition" } else { "" })
    }

    /// Refuses changes that the messages cannot express.
    pub fn check(&self, changes: &ChangeRows, matching: &Matching) -> Result<()> {
        let topic = self.settings.topic();
        if let Some(cell) = changes.unchanged.first() {
            return Err(Error::new(format!(
                "an update leaves out the value of `{}`, and the topic `{topic}` has no stored row to take it from",
                cell.column
            ))
            .hint(
                "have the source send whole rows, as with REPLICA IDENTITY FULL, or publish a table that mirrors it",
            ));
        }
        let removes = changes.removed.num_rows() > 0;
        match (self.settings.takes(), matching) {
            (Takes::Upserts, Matching::Key(key)) if types::same_names(key, &self.key) => Ok(()),
            (Takes::Upserts, _) => Err(Error::new(format!("the changes do not go by {}", types::show_key(&self.key)))
                .hint("declare the key of the rows as the sink's PRIMARY KEY")),
            (_, Matching::Row { .. }) if !removes => Ok(()),
            (Takes::Appends, _) => Err(Error::new(format!("the topic `{topic}` cannot take updates and deletes"))
                .hint("use the format 'debezium-json', or the connector 'upsert-kafka'")),
            (Takes::Retractions, Matching::Row { ignored }) if ignored.is_empty() => Ok(()),
            (Takes::Retractions, _) => {
                Err(Error::new("'debezium-json' needs the whole old row of each change, and these changes lack it")
                    .hint("use the connector 'upsert-kafka', or publish a table that mirrors the source"))
            }
        }
    }

    pub fn messages(&self, changes: &ChangeRows, partitions: u32) -> Result<Messages> {
        let takes = self.settings.takes();
        let (inserted, removed) = (self.split(&changes.inserted)?, self.split(&changes.removed)?);
        let mut sides = [self.side(&removed)?, self.side(&inserted)?];
        let (mut bytes, mut places) = (Vec::new(), Vec::with_capacity(changes.inserts.len()));
        let mut identity = Vec::new();
        for &inserts in &changes.inserts {
            let side = &mut sides[usize::from(inserts)];
            let row = side.rows.next().ok_or_else(|| Error::internal("more changes than rows"))?;
            let start = bytes.len();
            match &side.keys {
                Some(Keys::Json(keys)) => keys.insert(row, &mut bytes)?,
                Some(Keys::Raw(keys)) => bytes.extend_from_slice(keys.value(row)),
                None => {}
            }
            let middle = bytes.len();
            match (inserts, takes) {
                (true, _) => side.values.insert(row, &mut bytes)?,
                (false, Takes::Upserts) => {}
                (false, _) => side.values.delete(row, &mut bytes)?,
            }
            let partition = if self.settings.has_fixed_partition || partitions == 1 {
                Some(0)
            } else if side.keys.is_none() && takes == Takes::Retractions {
                // A row's delete has to follow its create, and order holds only within a partition.
                identity.clear();
                side.values.identity(row, &mut identity)?;
                Some((crc32fast::hash(&identity) % partitions) as i32)
            } else {
                None
            };
            places.push(Place {
                key: side.keys.as_ref().map(|_| start..middle),
                value: middle..bytes.len(),
                partition,
            });
        }
        let mut messages = Messages { bytes, places };
        if takes == Takes::Upserts {
            messages.keep_last_of_each_key();
        }
        Ok(messages)
    }

    /// The columns of the keys and those of the values, in their stored types.
    fn split(&self, rows: &RecordBatch) -> Result<[RecordBatch; 2]> {
        let settings = &self.settings;
        let names = if rows.num_rows() == 0 { &[] } else { settings.message_key(&self.key) };
        let columns = types::relaxed(rows.schema_ref().fields());
        let rows = convert::batch(rows, &columns, &self.zone).map_err(Error::new)?;
        if settings.takes() == Takes::Upserts || settings.keys.is_none() {
            change::check_key(&rows, names).map_err(|why| Error::new(why).hint("leave such rows out with WHERE"))?;
        }
        let (mut fields, mut arrays) = (Vec::new(), Vec::new());
        for name in names {
            let (index, column) = types::find(&columns, name)
                .ok_or_else(|| Error::new(format!("the key of the messages has `{name}`, which is not a column")))?;
            let field = column.name().strip_prefix(&settings.key_prefix).unwrap_or(column.name());
            fields.push(types::nullable(field, column.data_type().clone()));
            arrays.push(rows.column(index).clone());
        }
        let is_value = |index: &usize| settings.values_have_key || !types::has_name(names, columns[*index].name());
        let values = rows.project(&(0..columns.len()).filter(is_value).collect::<Vec<_>>())?;
        Ok([types::batch(&Fields::from(fields), arrays, rows.num_rows())?, values])
    }

    fn side<'a>(&self, [keys, values]: &'a [RecordBatch; 2]) -> Result<Side<'a>> {
        let keys = match (keys.columns().first(), &self.settings.keys) {
            (None, _) => None,
            (Some(_), Some(encoder)) => Some(Keys::Json(encoder.rows(keys)?)),
            (Some(column), None) => Some(Keys::Raw(cast(column, &DataType::Binary)?.as_binary().clone())),
        };
        Ok(Side { rows: 0..values.num_rows(), keys, values: self.settings.values.rows(values)? })
    }
}

/// The inserted rows, or the removed ones.
struct Side<'a> {
    /// Those that are still to come.
    rows: Range<usize>,
    keys: Option<Keys<'a>>,
    values: RowEncoder<'a>,
}

enum Keys<'a> {
    Json(RowEncoder<'a>),
    Raw(BinaryArray),
}
