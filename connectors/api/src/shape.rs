//! The columns that records are decoded into, and the rules by which those may grow.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use arrow::{
    array::{RecordBatch, UInt32Array},
    compute::take_record_batch,
    datatypes::{DataType, Field, Fields},
};

use crate::{
    OptionSpec, Options, Result,
    options::units,
    source::{Decoded, Fault},
    types::{self, ColumnPath, Zone, convert, widen},
};

pub const MAX_RECORD_SIZE: OptionSpec =
    OptionSpec::with_default("limits.record-size", "16 MiB", "A larger record is a bad record.");
pub const MAX_DEPTH: OptionSpec =
    OptionSpec::with_default("limits.depth", "64", "A record that nests objects and arrays deeper is a bad record.");
pub const MAX_COLUMNS: OptionSpec = OptionSpec::with_default(
    "limits.columns",
    "2000",
    "The most columns that a table grows to, nested fields included.",
);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub record_size: usize,
    pub depth: usize,
    pub columns: usize,
}

impl Limits {
    pub fn from_options(options: &Options) -> Result<Self> {
        let up_to = |most: usize| {
            move |text: &str| {
                let count = text.trim().parse().ok().filter(|count| (1..=most).contains(count));
                count.ok_or_else(|| format!("a whole number from 1 to {most}"))
            }
        };
        // Arrow's offsets have 32 bits, and decoding recurses once for each level.
        let record_size = options.required(&MAX_RECORD_SIZE, |text| {
            units::size(text).and_then(|size| if size <= 1 << 30 { Ok(size) } else { Err("at most '1 GiB'".into()) })
        })?;
        let depth = options.required(&MAX_DEPTH, up_to(256))?;
        Ok(Self { record_size, depth, columns: options.required(&MAX_COLUMNS, up_to(100_000))? })
    }
}

/// A set of column names that ignores case.
#[derive(Clone, Debug, Default)]
pub struct Names(HashSet<String>);

impl Names {
    pub fn contains(&self, name: &str) -> bool {
        !self.0.is_empty() && self.0.contains(&name.to_lowercase())
    }
}

impl<S: AsRef<str>> FromIterator<S> for Names {
    fn from_iter<I: IntoIterator<Item = S>>(names: I) -> Self {
        Self(names.into_iter().map(|name| name.as_ref().to_lowercase()).collect())
    }
}

#[derive(Clone, Debug)]
pub struct Rules {
    /// If not, every column counts as declared, and fields without a column are passed over.
    pub evolves: bool,
    /// Columns that keep their type. Values convert to it, or are bad.
    pub declared: Names,
    /// Columns that may widen, but not to `STRING`.
    pub never_string: Names,
    /// Columns that the engine fills, so that no field may take their name.
    pub reserved: Names,
    /// The precision of each timestamp column that is declared with one, by its name in lower case.
    pub timestamp_digits: HashMap<String, u8>,
    pub widen_to_string: bool,
    pub limits: Limits,
    pub zone: Zone,
}

impl Rules {
    /// Everything may evolve.
    pub fn open(limits: Limits, zone: Zone) -> Self {
        let none = Names::default;
        let (declared, never_string, reserved) = (none(), none(), none());
        let timestamp_digits = HashMap::new();
        Self { evolves: true, declared, never_string, reserved, timestamp_digits, widen_to_string: true, limits, zone }
    }

    pub fn is_fixed(&self, column: &str) -> bool {
        !self.evolves || self.declared.contains(column)
    }

    /// Refuses a new column that would collide with one that the engine fills.
    pub fn check_free(&self, column: &str) -> Result<(), String> {
        if self.reserved.contains(column) {
            return Err(format!("the field `{column}` has the name of a column that the pipeline adds; rename one"));
        }
        Ok(())
    }
}

#[derive(Clone, Debug)]
pub struct Shape {
    /// All nullable: `NOT NULL` is enforced on the way into the sink.
    pub columns: Fields,
    /// The integer columns known to hold a value that would change as a `DOUBLE`.
    pub wide_integers: BTreeSet<ColumnPath>,
    /// How columns came to be `STRING` within a chunk, which its final types do not show.
    pub made_strings: Vec<widen::Change>,
    pub rules: Arc<Rules>,
}

impl Shape {
    pub fn new(columns: &Fields, rules: Arc<Rules>) -> Self {
        Self { columns: types::relaxed(columns), wide_integers: BTreeSet::new(), made_strings: Vec::new(), rules }
    }

    /// Notes what has become `STRING` since it had the `earlier` columns.
    pub fn note_strings(&mut self, earlier: &Fields) {
        for (old, new) in earlier.iter().zip(&self.columns).filter(|(old, new)| old != new) {
            let changes = widen::changes(&[Arc::clone(old)].into(), &[Arc::clone(new)].into());
            self.made_strings.extend(changes.into_iter().filter(|own| own.from.is_some() && own.to == DataType::Utf8));
        }
    }

    /// The type that holds both a column's values and an incoming one, if the rules allow it.
    pub fn meet(&self, path: &[String], stored: &DataType, incoming: &DataType) -> Result<DataType, String> {
        let refusal = |why: &str| {
            let (stored, incoming) = (types::name(stored), types::name(incoming));
            format!("`{}` is {stored} and the value is {incoming}: {why}", path.join("."))
        };
        match widen::scalars(stored, incoming, self.wide_integers.contains(path)) {
            None => Err(refusal("no type holds both")),
            Some(DataType::Utf8) if *stored != DataType::Utf8 => {
                if path.first().is_some_and(|column| self.rules.never_string.contains(column)) {
                    Err(refusal("a key or partition column, or one that an added column reads, cannot become STRING"))
                } else if !self.rules.widen_to_string {
                    Err(refusal("only STRING holds both, and 'schema.widen-to-string' is 'false'"))
                } else {
                    Ok(DataType::Utf8)
                }
            }
            Some(wider) => Ok(wider),
        }
    }

    /// Refuses `columns` if there are too many. `from_one_record` of them came with the record at hand.
    pub fn check_width(&self, columns: &Fields, from_one_record: usize) -> Result<(), Fault> {
        let limit = self.rules.limits.columns;
        let count = types::count_fields(columns);
        if count <= limit || count <= types::count_fields(&self.columns) {
            return Ok(());
        }
        let widest = columns.iter().max_by_key(|column| types::count_nested(column.data_type()));
        let example = widest.filter(|column| types::count_nested(column.data_type()) > 0).map_or("c", |c| c.name());
        let reason = format!(
            "the table would have {count} columns, and '{}' is {limit}. If an object's keys are data, create the \
             table with that column declared as a MAP, as in `{example} MAP<STRING, STRING>`; otherwise raise the limit",
            MAX_COLUMNS.key
        );
        Err(Fault { reason, stops: from_one_record <= limit })
    }

    /// Decodes rows that come with types of their own. `records` numbers them.
    pub fn admit(self: &Arc<Self>, rows: &RecordBatch, records: &[u32]) -> Result<Decoded> {
        let (shape, refused) = self.grown_for(rows);
        let attempt = |start: usize, length: usize| -> Result<RecordBatch, Fault> {
            let part = rows.slice(start, length);
            match refused.iter().find(|(index, _)| part.column(*index).logical_null_count() < length) {
                Some((_, fault)) => Err(fault.clone()),
                None => Ok(convert::batch(&part, &shape.columns, &shape.rules.zone)?),
            }
        };
        if let Ok(rows) = attempt(0, rows.num_rows()) {
            return Ok(Decoded { shape, rows, records: records.to_vec(), rejected: Vec::new(), changes: None });
        }
        let (mut parts, mut kept, mut rejected) = (Vec::new(), Vec::new(), Vec::new());
        for (row, record) in records.iter().enumerate() {
            match attempt(row, 1) {
                Ok(part) => {
                    parts.push(part);
                    kept.push(*record);
                }
                Err(fault) => rejected.push((*record, fault)),
            }
        }
        let rows = arrow::compute::concat_batches(&types::schema(&shape.columns), &parts)?;
        Ok(Decoded { shape, rows, records: kept, rejected, changes: None })
    }

    /// Decodes those of `all` that `records` names, each row being one record.
    pub fn admit_some(self: &Arc<Self>, all: &RecordBatch, records: &[u32]) -> Result<Decoded> {
        if records.len() == all.num_rows() {
            return self.admit(all, records);
        }
        self.admit(&take_record_batch(all, &UInt32Array::from(records.to_vec()))?, records)
    }

    /// The shape that holds `rows`, and the columns of `rows` that it has no room for.
    fn grown_for(self: &Arc<Self>, rows: &RecordBatch) -> (Arc<Self>, Vec<(usize, Fault)>) {
        let mut grown = Shape::clone(self);
        let mut refused = Vec::new();
        let incoming = rows.schema();
        for (index, (field, values)) in incoming.fields().iter().zip(rows.columns()).enumerate() {
            if self.rules.is_fixed(field.name()) {
                continue;
            }
            let stored_name = types::find(&grown.columns, field.name()).map_or(field.name(), |(_, old)| old.name());
            widen::find_wide_integers(values, &mut vec![stored_name.clone()], &mut grown.wide_integers);
            match grown.with_column(field, types::count_fields(incoming.fields())) {
                Ok(columns) => grown.columns = columns,
                Err(fault) => refused.push((index, fault)),
            }
        }
        (if grown.columns == self.columns { Arc::clone(self) } else { Arc::new(grown) }, refused)
    }

    /// The columns once they also hold values of `field`.
    pub fn with_column(&self, field: &Field, from_one_record: usize) -> Result<Fields, Fault> {
        let Some(data_type) = types::storable(field.data_type()) else { return Ok(self.columns.clone()) };
        self.rules.check_free(field.name())?;
        let incoming = Fields::from(vec![types::nullable(field.name(), data_type)]);
        let columns = widen::fields(&self.columns, &incoming, &mut Vec::new(), &|path, a, b| self.meet(path, a, b))?;
        self.check_width(&columns, from_one_record)?;
        Ok(columns)
    }
}
