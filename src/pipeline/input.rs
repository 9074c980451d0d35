//! An outside source as one statement reads it: its matched tables, and the columns around the decoded ones.

use std::{
    collections::{HashMap, VecDeque},
    ops::Range,
    sync::Arc,
    task::Poll,
};

use arrow::{
    array::{ArrayRef, BooleanArray, RecordBatch, Scalar, StringArray},
    compute::kernels::zip::zip,
    datatypes::{DataType, Field, FieldRef, Fields},
};
use datafusion::{catalog::TableProvider, logical_expr::LogicalPlan};
use freshet_api::{
    Error, Options, Result,
    change::{Heading, constant},
    error::some_of,
    progress::Progress,
    shape::Rules,
    source::{Chunk, Decoded, Event, Identity, Outlet, ReadRequest, Source, Start, TableName},
    types::{self, Zone, convert, widen},
};
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};

use super::{lineage::ROW_NUMBER, options::ReadOptions, recipe::Lore};
use crate::{
    query::Planner,
    sql::ast::{Column, ColumnKind},
};

const CATALOG_COLUMN: &str = "_catalog_name";
pub const DATABASE_COLUMN: &str = "_db_name";
pub const TABLE_COLUMN: &str = "_table_name";

/// How many events a source may be ahead of its pipeline.
const EVENTS_AHEAD: usize = 4;

/// One catalog's share of a source.
#[derive(Clone)]
pub struct Member {
    pub catalog: String,
    pub source: Arc<dyn Source>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Merges {
    Nothing,
    Tables,
    Catalogs,
}

/// What a source's name resolves to.
#[derive(Clone)]
pub struct Origin {
    pub name: String,
    pub members: Vec<Member>,
    pub matched: Vec<String>,
    pub merges: Merges,
    /// The one table of a catalog that the name stands for, unless it is a pattern or a declared source.
    pub literal: Option<String>,
    /// Those of a declared source.
    pub columns: Vec<Column>,
    pub key: Vec<String>,
    pub options: Options,
    /// Columns of a mirror, whose types hold values that those of its described source may not.
    pub stored_columns: Fields,
}

impl Origin {
    /// The one catalog or declared table that it is of, unless a pattern stands for any.
    pub fn holder(&self) -> Option<String> {
        self.members.first().filter(|_| self.merges != Merges::Catalogs).map(|member| member.catalog.clone())
    }

    pub fn sends_upserts(&self) -> bool {
        let kind = self.options.entry("connector").or(self.options.entry("type"));
        kind.is_some_and(|kind| kind.value.trim().eq_ignore_ascii_case("upsert-kafka"))
    }

    /// A source that is no pattern, and declares nothing.
    pub fn single(name: String, members: Vec<Member>, matched: Vec<String>) -> Self {
        let (columns, key, options, stored_columns) = Default::default();
        Self { name, members, matched, merges: Merges::Nothing, literal: None, columns, key, options, stored_columns }
    }

    /// Just the rows that it has now, if it can give those without their history.
    pub fn current_rows(&self) -> Option<Self> {
        let plain = |member: &Member| Some(Member { source: member.source.current_rows()?, ..member.clone() });
        Some(Self { members: self.members.iter().map(plain).collect::<Option<_>>()?, key: Vec::new(), ..self.clone() })
    }
}

pub struct Input {
    pub origin: Origin,
    pub options: ReadOptions,
    pub zone: Zone,
    /// `None` for a read that stores nothing.
    pub pipeline: Option<Identity>,
    /// The source's declared columns, and then the statement's added ones.
    columns: Vec<Column>,
    read_ahead: usize,
}

/// Events, each with the index of the member that sent it.
pub type Events = BoxStream<'static, Result<(usize, Event)>>;

impl Input {
    /// The statement's `options` override the source's.
    pub fn new(origin: Origin, options: &Options, added: &[Column], zone: &Zone, read_ahead: usize) -> Result<Self> {
        let options = ReadOptions::new(&origin.options.overridden_by(options))?;
        let columns = [&origin.columns, added].concat();
        let input = Self {
            read_ahead: read_ahead / origin.members.len().max(1),
            origin,
            options,
            zone: zone.clone(),
            pipeline: None,
            columns,
        };
        input.origin.members.iter().try_for_each(|member| check_metadata_keys(&input.columns, &*member.source))?;
        let names = input.origin_columns().iter().copied().chain(input.columns.iter().map(|column| &*column.name.text));
        match types::repeated_name(names) {
            Some(name) => Err(input.name_taken(name)),
            None => Ok(input),
        }
    }

    pub fn name_taken(&self, name: &str) -> Error {
        let span = self.columns.iter().rfind(|column| column.name.is(name)).and_then(|column| column.name.span);
        let hint =
            if span.is_some() { "give the added column another name" } else { "set 'merge.origin-columns' = 'false'" };
        Error::new(format!("`{}` already has a column `{name}`", self.origin.name)).hint(hint).at(span)
    }

    pub fn origin_columns(&self) -> &'static [&'static str] {
        match self.origin.merges {
            Merges::Tables if self.options.origin_columns => &[DATABASE_COLUMN, TABLE_COLUMN],
            Merges::Catalogs if self.options.origin_columns => &[CATALOG_COLUMN, DATABASE_COLUMN, TABLE_COLUMN],
            _ => &[],
        }
    }

    /// `key` with the origin columns in front, unless it is empty.
    pub fn with_origin_columns(&self, key: &[String]) -> Vec<String> {
        let origin: Vec<_> =
            self.origin_columns().iter().filter(|_| !key.is_empty()).map(|name| (*name).to_owned()).collect();
        origin.iter().chain(key.iter().filter(|name| !types::has_name(&origin, name))).cloned().collect()
    }

    pub fn is_change_stream(&self) -> bool {
        self.origin.members.iter().any(|member| member.source.is_change_stream())
    }

    /// The columns and the key of a source that knows them.
    pub fn described(&self) -> Option<(Fields, Vec<String>)> {
        let described = self.origin.members.iter().filter_map(|member| member.source.describe());
        let union = |columns: Fields, more: &Fields| widen::union(&columns, more).unwrap_or(columns);
        let (columns, key) = described.reduce(|(columns, key), (more, _)| (union(columns, &more), key))?;
        let stored = self.origin.stored_columns.iter().filter(|stored| types::find(&columns, stored.name()).is_some());
        let stored = stored.cloned().collect();
        Some((union(columns, &stored), key))
    }

    pub fn timestamp_digits(&self) -> HashMap<String, u8> {
        timestamp_digits(&self.columns)
    }

    pub fn has_metadata(&self) -> bool {
        self.metadata_columns().next().is_some()
    }

    pub fn is_metadata(&self, column: &str) -> bool {
        self.metadata_columns().any(|(name, ..)| types::same_name(name, column))
    }

    /// The physical columns, if the source declares any. Otherwise they are discovered.
    pub fn declared_columns(&self) -> Option<Fields> {
        Some(physical_columns(&self.columns)).filter(|columns| !columns.is_empty())
    }

    fn metadata_columns(&self) -> impl Iterator<Item = (&str, &str, &DataType)> {
        self.columns.iter().filter_map(|column| match &column.kind {
            ColumnKind::Metadata { data_type, key } => Some((&*column.name.text, &**key, &data_type.0)),
            _ => None,
        })
    }

    pub fn computed_columns(&self) -> impl Iterator<Item = (&str, &crate::sql::Expression)> {
        self.columns.iter().filter_map(|column| match &column.kind {
            ColumnKind::Computed(expression) => Some((&*column.name.text, expression)),
            _ => None,
        })
    }

    /// The columns that no record fills, in their order.
    pub fn generated_names(&self) -> impl Iterator<Item = &str> {
        let generated = self.columns.iter().filter(|column| !matches!(column.kind, ColumnKind::Physical { .. }));
        self.origin_columns().iter().copied().chain(generated.map(|column| &*column.name.text))
    }

    /// The rules for learning the source's columns.
    pub fn open_rules(&self) -> Rules {
        let (reserved, widen_to_string) = (self.generated_names().collect(), self.options.widen_to_string);
        Rules { reserved, widen_to_string, ..Rules::open(self.options.limits, self.zone.clone()) }
    }

    pub fn fixed_rules(&self) -> Rules {
        Rules { evolves: false, ..self.open_rules() }
    }

    /// The columns before any is computed: origin, `physical` and metadata.
    pub fn raw_columns(&self, physical: &Fields) -> Fields {
        let origin = self.origin_columns().iter().map(|name| types::nullable(*name, DataType::Utf8));
        let metadata = self.metadata_columns().map(|(name, _, data_type)| types::nullable(name, data_type.clone()));
        // The old values in a change need not be whole.
        let physical = if self.is_change_stream() { types::relaxed(physical) } else { physical.clone() };
        origin.chain(physical.iter().cloned()).chain(metadata).collect()
    }

    /// Makes rows with the `raw` columns out of some decoded `rows`, or says why one of them does not fit.
    pub fn assemble(
        &self,
        (member, chunk): (usize, &dyn Chunk),
        decoded: &Decoded,
        rows: Range<usize>,
        raw: &Fields,
        lore: &Lore,
    ) -> Result<RecordBatch, String> {
        let (values, records) = (decoded.rows.slice(rows.start, rows.len()), &decoded.records[rows.clone()]);
        let (mut fields, mut arrays) = (values.schema_ref().fields().to_vec(), values.columns().to_vec());
        let (headings, heading_of) = decoded
            .changes
            .as_ref()
            .map_or((&[][..], &[][..]), |changes| (&changes.headings, &changes.heading_of[rows]));
        let table_of = |number: &u32| headings[*number as usize].table.as_ref().unwrap_or(chunk.origin());
        for (table, column, text) in &lore.defaults {
            let lacks = |heading: &Heading| {
                heading
                    .columns
                    .as_ref()
                    .is_some_and(|columns| !columns.iter().any(|other| types::same_name(&other.name, column)))
            };
            let is_due: Vec<_> = (0..headings.len() as u32)
                .map(|number| table_of(&number) == table && lacks(&headings[number as usize]))
                .collect();
            if let Some(index) = fields
                .iter()
                .position(|field| types::same_name(field.name(), column))
                .filter(|_| is_due.contains(&true))
            {
                let is_due =
                    BooleanArray::from(heading_of.iter().map(|number| is_due[*number as usize]).collect::<Vec<_>>());
                let value = Scalar::new(constant(text, fields[index].data_type(), &self.zone)?);
                arrays[index] = zip(&is_due, &value, &arrays[index]).map_err(|cause| cause.to_string())?;
            }
        }
        let mut add = |name: &str, values: ArrayRef| {
            fields.push(types::nullable(name, values.data_type().clone()));
            arrays.push(values);
        };
        for name in self.origin_columns() {
            let value = |table| self.origin_value(name, member, table);
            let values = match heading_of.iter().all(|number| *number == heading_of[0]) {
                true => {
                    StringArray::new_repeated(value(heading_of.first().map_or(chunk.origin(), table_of)), records.len())
                }
                false => StringArray::from_iter_values(heading_of.iter().map(table_of).map(value)),
            };
            add(name, Arc::new(values));
        }
        for (name, key, _) in self.metadata_columns() {
            add(name, chunk.metadata(key, records).map_err(|error| error.message())?);
        }
        let rows = types::batch(&fields.into(), arrays, records.len()).map_err(|cause| cause.to_string())?;
        convert::batch(&rows, raw, &self.zone)
    }

    fn origin_value<'a>(&'a self, column: &str, member: usize, table: &'a TableName) -> &'a str {
        match column {
            CATALOG_COLUMN => &self.origin.members[member].catalog,
            DATABASE_COLUMN => &table.database,
            _ => &table.table,
        }
    }

    /// The source as queries see it, given a table with its raw columns.
    pub fn view(&self, planner: &mut Planner, raw: Arc<dyn TableProvider>) -> Result<LogicalPlan> {
        let schema = raw.schema();
        let mut plan = planner.scan(&self.origin.name, raw)?;
        for (name, expression) in self.computed_columns() {
            plan = planner.compute(plan, name, expression)?;
        }
        planner.select(plan, &self.column_order(schema.fields()))
    }

    /// The origin and the discovered columns among `raw`, and then the declared ones as they were written.
    pub fn column_order<'a>(&'a self, raw: &'a Fields) -> Vec<&'a str> {
        let names = raw.iter().map(|field| field.name().as_str()).filter(|name| *name != ROW_NUMBER);
        let undeclared = names.filter(|name| !self.columns.iter().any(|column| column.name.is(name)));
        undeclared.chain(self.columns.iter().map(|column| &*column.name.text)).collect()
    }

    pub fn request(&self, progress: Arc<Progress>, start: Start, follow: bool) -> ReadRequest {
        ReadRequest {
            progress,
            start,
            follow,
            max_record_size: self.options.limits.record_size,
            declared_columns: physical_columns(&self.columns).iter().map(|column| column.name().clone()).collect(),
            metadata_keys: self.metadata_columns().map(|(_, key, _)| key.to_owned()).collect(),
            declared_key: self.origin.key.clone(),
            pipeline: self.pipeline.clone(),
            is_sole: self.origin.members.len() == 1 && self.origin.merges != Merges::Catalogs,
            needs_total_order: self.origin_columns().is_empty(),
            share: None,
            read_ahead: self.read_ahead,
        }
    }

    /// Starts reading. Dropping the stream stops the readers.
    pub fn events(&self, progress: Arc<Progress>, start: Start, follow: bool) -> Events {
        self.read(&self.request(progress, start, follow))
    }

    pub fn read(&self, request: &ReadRequest) -> Events {
        let members = self.origin.members.iter().enumerate().map(|(index, member)| {
            let (outlet, mut receiver) = Outlet::channel(EVENTS_AHEAD);
            let reader = tokio::spawn(Arc::clone(&member.source).read(request.clone(), outlet));
            let failure = stream::once(reader)
                .filter_map(|result| async { result.map_err(Error::from).flatten().err().map(Err) });
            stream::poll_fn(move |context| receiver.poll_recv(context))
                .map(move |event| Ok((index, event)))
                .chain(failure)
                .boxed()
        });
        by_transactions(members.collect())
    }
}

/// Whether a transaction is open after an event, if that says so.
pub fn is_inside_transaction(event: &Result<(usize, Event)>) -> Option<bool> {
    match event {
        Ok((_, Event::Records(chunk))) => Some(chunk.is_inside_transaction()),
        Ok((_, Event::Progress(_))) => Some(false),
        _ => None,
    }
}

/// Takes from each in turn, but never between the events of another's transaction, so that a commit can follow each.
fn by_transactions(members: Vec<Events>) -> Events {
    let (mut members, mut is_inside) = (VecDeque::from(members), false);
    let next = move |context: &mut std::task::Context<'_>| {
        let mut untried = members.len();
        while let Some(member) = members.front_mut().filter(|_| untried > 0) {
            untried -= 1;
            match member.poll_next_unpin(context) {
                Poll::Ready(Some(event)) => {
                    is_inside = is_inside_transaction(&event).unwrap_or(is_inside);
                    members.rotate_left(usize::from(!is_inside));
                    return Poll::Ready(Some(event));
                }
                Poll::Ready(None) => (_, is_inside, untried) = (members.pop_front(), false, members.len()),
                Poll::Pending if is_inside => return Poll::Pending,
                Poll::Pending => members.rotate_left(1),
            }
        }
        if members.is_empty() { Poll::Ready(None) } else { Poll::Pending }
    };
    stream::poll_fn(next).boxed()
}

pub fn check_metadata_keys(columns: &[Column], source: &dyn Source) -> Result<()> {
    let known: Vec<_> = source.metadata_keys().into_iter().map(|(key, _)| key).collect();
    for column in columns {
        if let ColumnKind::Metadata { key, .. } = &column.kind
            && !known.contains(&key.as_str())
        {
            return Err(Error::new(format!("the source has no metadata '{key}'"))
                .hint(format!("name one with METADATA FROM; it has {}", some_of(&known)))
                .at(column.name.span));
        }
    }
    Ok(())
}

/// The stored columns among `columns`, with their comments where Delta keeps them.
pub fn physical_columns(columns: &[Column]) -> Fields {
    let field = |column: &Column| -> Option<FieldRef> {
        let ColumnKind::Physical { data_type, not_null } = &column.kind else { return None };
        let metadata = column.comment.iter().map(|comment| ("comment".to_owned(), comment.clone())).collect();
        Some(Arc::new(Field::new(&column.name.text, data_type.0.clone(), !not_null).with_metadata(metadata)))
    };
    columns.iter().filter_map(field).collect()
}

/// As [`Rules::timestamp_digits`].
pub fn timestamp_digits(columns: &[Column]) -> HashMap<String, u8> {
    columns.iter().filter_map(|column| Some((column.name.text.to_lowercase(), column.timestamp_digits?))).collect()
}
