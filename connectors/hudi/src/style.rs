//! The names of data files, and the five columns that each row starts with.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayRef, AsArray, RecordBatch, StringArray, StringBuilder},
    buffer::OffsetBuffer,
    datatypes::{DataType, Schema, SchemaRef},
};
use async_trait::async_trait;
use freshet_api::{
    Error, Result,
    error::excerpt,
    types::{self, render::Renderer},
};
use freshet_storage::{
    partition::{self, Values},
    style::Style,
};
use freshet_table::Definition;
use parquet::{
    file::metadata::{KeyValue, ParquetMetaData},
    schema::types::SchemaDescriptor,
};

use crate::{
    schema::{self, META},
    writer::Writer,
};

const LONGEST_FOLDER_NAME: usize = 255;

/// The parts of a base file's or a log file's path.
pub struct Name<'a> {
    pub partition: &'a str,
    pub file: &'a str,
    pub group: &'a str,
    token: &'a str,
    /// For a log file, that of its base file.
    base_instant: &'a str,
}

impl<'a> Name<'a> {
    pub fn of(path: &'a str) -> Option<Self> {
        let (partition, file) = path.rsplit_once('/').unwrap_or(("", path));
        let (group, rest) = file.strip_prefix('.').unwrap_or(file).split_once('_')?;
        let (first, last) = rest.split_once('_')?;
        let (token, base_instant) = match file.starts_with('.') {
            true => (last, first.split_once(".log.")?.0),
            false => (first, last.strip_suffix(".parquet")?),
        };
        let is_ours = !path.starts_with(".hoodie/") && crate::timeline::is_instant(base_instant);
        is_ours.then_some(Self { partition, file, group, token, base_instant })
    }

    pub fn expect(path: &'a str) -> Result<Self> {
        Self::of(path).ok_or_else(|| Error::internal(format!("`{path}` is no name of a Hudi file")))
    }

    /// That of the commit which wrote it.
    pub fn instant(&self) -> String {
        let in_token = self.token.strip_prefix("0-").map(|rest| rest.replace('-', ""));
        let is_log = self.file.starts_with('.');
        in_token.filter(|own| is_log && crate::timeline::is_instant(own)).unwrap_or_else(|| self.base_instant.into())
    }

    /// A log file's write token is its commit's instant, so that it can be rolled back unread.
    pub fn log(&self, number: usize, instant: &str) -> String {
        let (day, time) = instant.split_at(8);
        in_partition(self.partition, &format!(".{}_{}.log.{number}_0-{day}-{time}", self.group, self.base_instant))
    }
}

pub fn in_partition(partition: &str, file: &str) -> String {
    if partition.is_empty() { file.into() } else { format!("{partition}/{file}") }
}

fn folder_name(column: &str, value: &str) -> Result<String> {
    let mut name = format!("{column}=");
    for c in value.chars() {
        match c.is_ascii_control() || "\"#%'*/:=?\\{[]^".contains(c) {
            true => name += &format!("%{:02X}", c as u32),
            false => name.push(c),
        }
    }
    if name.len() > LONGEST_FOLDER_NAME {
        return Err(Error::new(format!(
            "the value `{}` of `{column}` is too long for a Hudi partition, whose folder's name has {LONGEST_FOLDER_NAME} bytes at most",
            excerpt(value)
        ))
        .hint("filter such rows out in a query, or partition by a shorter column"));
    }
    Ok(name)
}

/// Refuses rows whose partition can have no folder.
pub fn check_partitions(rows: &RecordBatch, partition_by: &[String]) -> Result<()> {
    for column in partition_by {
        let values = types::find(rows.schema_ref().fields(), column).map(|(index, _)| rows.column(index));
        let Some(texts) = values.and_then(|values| values.as_string_opt::<i32>()) else { continue };
        // An escape makes three bytes of one.
        for value in texts.iter().flatten().filter(|value| column.len() + 3 * value.len() >= LONGEST_FOLDER_NAME) {
            folder_name(column, value)?;
        }
    }
    Ok(())
}

fn texts(values: &ArrayRef) -> Result<StringArray> {
    if values.data_type().is_integer() || *values.data_type() == DataType::Utf8 {
        return Ok(arrow::compute::cast(values, &DataType::Utf8)?.as_string::<i32>().clone());
    }
    let renderer = Renderer::new(values)?;
    Ok((0..values.len()).map(|row| renderer.text(row)).collect::<Result<_, _>>()?)
}

/// Hudi's own keys, but that a backslash goes before whatever could make two different keys equal.
pub fn record_keys(rows: &RecordBatch, key: &[String]) -> Result<StringArray> {
    let column = |name: &String| match types::find(rows.schema_ref().fields(), name) {
        Some((index, _)) => texts(rows.column(index)),
        None => Err(Error::internal(format!("no key column `{name}`"))),
    };
    let columns = key.iter().map(column).collect::<Result<Vec<_>>>()?;
    let (mut keys, mut text) = (StringBuilder::with_capacity(rows.num_rows(), 16 * rows.num_rows()), String::new());
    for row in 0..rows.num_rows() {
        text.clear();
        for (name, column) in key.iter().zip(&columns) {
            if key.len() > 1 {
                text.extend([if text.is_empty() { "" } else { "," }, name, ":"]);
            }
            match column.is_valid(row).then(|| column.value(row)) {
                None => text += "__null__",
                Some("") => text += "__empty__",
                Some(value @ ("__null__" | "__empty__")) => text.extend(["\\", value]),
                Some(value) if value.starts_with('\\') || (key.len() > 1 && value.contains([',', '\\'])) => {
                    text += &value.replace('\\', "\\\\").replace(',', "\\,");
                }
                Some(value) => text += value,
            }
        }
        keys.append_value(&text);
    }
    Ok(keys.finish())
}

fn repeated(text: &str, count: usize) -> ArrayRef {
    // An empty buffer has no address, and glibc's vector routines take a slow path for each value that points there.
    Arc::new(match text {
        "" => StringArray::new(OffsetBuffer::new_zeroed(count), vec![0u8; 64].into(), None),
        _ => StringArray::new_repeated(text, count),
    })
}

/// `prefix` with each number from `first` on.
fn numbered(prefix: &str, first: u64, count: usize) -> Result<StringArray> {
    let mut text = format!("{prefix}{first}").into_bytes();
    let (mut all, mut ends) = (Vec::with_capacity(count * (text.len() + 1)), Vec::with_capacity(count + 1));
    ends.push(0);
    for _ in 0..count {
        all.extend_from_slice(&text);
        ends.push(all.len() as i32);
        let nines = text[prefix.len()..].iter().rev().take_while(|digit| **digit == b'9').count();
        let start = text.len() - nines;
        text[start..].fill(b'0');
        if start == prefix.len() { text.insert(start, b'1') } else { text[start - 1] += 1 }
    }
    Ok(StringArray::try_new(OffsetBuffer::new(ends.into()), all.into(), None)?)
}

#[derive(Clone)]
pub struct HudiStyle {
    writer: Arc<Writer>,
    key: Vec<String>,
    partition_by: Vec<String>,
    is_local_time: Vec<bool>,
    /// Whether rows come with Hudi's columns, and so keep their commit time and key.
    copies: bool,
}

impl HudiStyle {
    pub fn new(writer: &Arc<Writer>, definition: &Definition) -> Self {
        let Definition { key, partition_by, .. } = definition.clone();
        let is_local_time = |name: &String| {
            types::find(&definition.columns, name).is_some_and(|(_, own)| *own.data_type() == types::TIMESTAMP)
        };
        let is_local_time = partition_by.iter().map(is_local_time).collect();
        Self { writer: Arc::clone(writer), key, partition_by, is_local_time, copies: false }
    }

    pub fn copying(self) -> Self {
        Self { copies: true, ..self }
    }

    /// Spark takes a partition's value from its folder's name, which therefore has to be whole.
    fn folder(&self, values: &Values) -> Result<String> {
        let mut steps = Vec::new();
        for ((column, value), is_local_time) in self.partition_by.iter().zip(values).zip(&self.is_local_time) {
            let value = match value {
                Some(time) if *is_local_time => time.replace(' ', "T") + "Z",
                Some(value) if !value.is_empty() => value.clone(),
                // Hudi's readers fail on a name that ends in `=`.
                _ => "__HIVE_DEFAULT_PARTITION__".into(),
            };
            steps.push(folder_name(column, &value)?);
        }
        Ok(steps.join("/"))
    }
}

#[async_trait]
impl Style for HudiStyle {
    fn partition_by(&self) -> &[String] {
        &self.partition_by
    }

    fn split(&self, rows: &RecordBatch) -> Result<Vec<(Values, RecordBatch)>> {
        let column = |name: &String| Some(Arc::clone(rows.column(types::find(rows.schema_ref().fields(), name)?.0)));
        let keys: Option<Vec<_>> = self.partition_by.iter().map(column).collect();
        partition::split_by(rows, &keys.ok_or_else(|| Error::internal("no partition column"))?)
    }

    async fn begin(&self, values: &Values) -> Result<String> {
        self.writer.begin_file(&self.folder(values)?).await
    }

    fn dress(&self, rows: RecordBatch, path: &str, before: u64) -> Result<RecordBatch> {
        let (name, count) = (Name::expect(path)?, rows.num_rows());
        let constant = |text: &str| repeated(text, count);
        if self.copies {
            let mut arrays = rows.columns().to_vec();
            arrays[META.len() - 1] = constant(name.file);
            return Ok(types::batch(rows.schema_ref().fields(), arrays, count)?);
        }
        let (instant, task) = (name.instant(), name.token.split('-').next().unwrap_or_default());
        let numbers: ArrayRef = Arc::new(numbered(&format!("{instant}_{task}_"), before, count)?);
        let keys = if self.key.is_empty() { Arc::clone(&numbers) } else { Arc::new(record_keys(&rows, &self.key)?) };
        let meta = [constant(&instant), numbers, keys, constant(name.partition), constant(name.file)];
        Ok(types::batch(&schema::with_meta(rows.schema_ref().fields()), [&meta, rows.columns()].concat(), count)?)
    }

    fn describe(&self, file: &Schema) -> parquet::errors::Result<(SchemaDescriptor, Vec<KeyValue>)> {
        // The commit refuses columns that have no Avro schema, in better words than could be had here.
        let avro = schema::of_file(file.fields()).ok().map(|avro| KeyValue::new("parquet.avro.schema".into(), avro));
        Ok((schema::in_parquet(file.fields())?, avro.into_iter().collect()))
    }

    fn needs_bounds(&self, column: &str) -> bool {
        !META.contains(&column)
    }

    fn stats(&self, file: &ParquetMetaData, schema: &SchemaRef) -> Option<String> {
        freshet_table::file_stats(file, &types::schema(&schema.fields()[META.len()..].into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn different_keys_never_have_one_text() {
        let values = ["", "__empty__", "\\__empty__", "1", "1,b:2", "2,b:1", ",", "\\", "\\,", "1\\", "a\\,b:"];
        let pairs = || values.iter().flat_map(|a| values.iter().map(move |b| (*a, *b)));
        let a: ArrayRef = Arc::new(StringArray::from_iter_values(pairs().map(|pair| pair.0).collect::<Vec<_>>()));
        let b: ArrayRef = Arc::new(StringArray::from_iter_values(pairs().map(|pair| pair.1).collect::<Vec<_>>()));
        let rows = RecordBatch::try_from_iter([("a", a), ("b", b)]).unwrap();
        let distinct =
            |key: &[String]| record_keys(&rows, key).unwrap().iter().collect::<std::collections::HashSet<_>>().len();
        assert_eq!((distinct(&["a".into()]), distinct(&["a".into(), "b".into()])), (11, 121));
        assert_eq!(record_keys(&rows, &["a".into(), "b".into()]).unwrap().value(33), "a:1,b:__empty__");
    }

    #[test]
    fn numbers_carry_over() {
        let expected = StringArray::from_iter_values((8..1108).map(|number| format!("9_{number}")));
        assert_eq!(numbered("9_", 8, 1100).unwrap(), expected);
    }
}
