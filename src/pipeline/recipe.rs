//! What a pipeline does to records, and the stage that this compiles to for one schema.

use std::{collections::HashMap, ops::Range, sync::Arc};

use arrow::{
    array::RecordBatch,
    datatypes::{DataType, FieldRef, Fields},
};
use freshet_api::{
    Error, Result,
    change::Matching,
    shape::{Names, Rules, Shape},
    source::{Chunk, Decoded, Fault, TableName},
    types::{self, convert, widen},
};

use super::{
    changes::{self, Meaning},
    input::Input,
    lineage::{Lineage, Trace},
    options::{Behavior, ErrorMode},
    process::Output,
    route::Route,
    source_tables::SourceTables,
    transform::{Selection, Transform},
};
use crate::{lookup::Dimension, query::relabel, sql::Query};

pub struct Recipe {
    pub input: Arc<Input>,
    pub query: Option<Query>,
    /// The tables that it looks up.
    pub dimensions: Vec<Dimension>,
    /// For `INSERT`, the table's column for each of the query's. Otherwise they match by name, and the table grows.
    pub targets: Option<Vec<String>>,
    /// The columns that the statement declares, which keep their types.
    pub declared: Fields,
    /// As [`Rules::timestamp_digits`].
    pub timestamp_digits: HashMap<String, u8>,
    pub partition_by: Vec<String>,
    /// Whether its table is Hudi's, where not every value can name a partition.
    pub is_hudi: bool,
    pub keys: Keys,
    /// The source's columns as planning found them.
    pub source_columns: Fields,
    /// Whether those are all that it ever reads.
    pub is_frozen: bool,
    /// Whether other pipelines feed the same table.
    pub shares_table: bool,
    /// Whether its table is the input of a stateful query, whose columns are no one else's concern.
    pub is_internal: bool,
    /// Whether its pipeline has read the source before, into another table. It then starts at the very beginning.
    pub has_past: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Keys {
    pub table: Vec<String>,
    /// That of each source table, without the origin columns.
    pub source: Vec<String>,
    /// Whether the user's word stands, whatever keys the records name.
    pub is_declared: bool,
}

/// What the source's past means for its rows.
#[derive(Clone, Default)]
pub struct Lore {
    /// A source table, a column, and the value for that table's rows whose schema lacks the column.
    pub defaults: Vec<(TableName, String, String)>,
    /// Columns in which a stored row may differ from what the source says of it.
    pub unreliable: Vec<String>,
}

#[derive(Clone)]
pub struct Stage {
    pub shape: Arc<Shape>,
    raw: Fields,
    pub transform: Option<Arc<Transform>>,
    /// `None` where rows are only appended.
    route: Option<Arc<Route>>,
    pub lore: Arc<Lore>,
    /// The table's columns.
    pub columns: Fields,
}

impl Stage {
    pub fn with_columns(&self, columns: Fields) -> Self {
        Self { columns, ..self.clone() }
    }

    /// For a shape that gives the same rows.
    pub fn with_shape(&self, shape: Arc<Shape>) -> Self {
        Self { shape, ..self.clone() }
    }

    pub fn with_lore(&self, tables: &SourceTables) -> Self {
        let mut lore = Lore::default();
        for table in tables.iter() {
            lore.defaults
                .extend(table.defaults.iter().map(|(column, text)| (table.name.clone(), column.clone(), text.clone())));
            let gone = table.gone.iter().filter(|name| !tables.iter().any(|other| other.has_column(name)));
            lore.unreliable.extend(gone.chain(&table.unfilled).cloned());
        }
        Self { lore: Arc::new(lore), ..self.clone() }
    }

    pub fn matching(&self, recipe: &Recipe) -> Result<Matching> {
        Ok(self.route.as_ref().ok_or_else(|| Error::internal("changes without a route"))?.matching(recipe, self))
    }
}

impl Recipe {
    /// A recipe that takes rows as they come, with no key.
    pub fn new(input: Arc<Input>) -> Self {
        Self {
            is_frozen: input.declared_columns().is_some(),
            timestamp_digits: input.timestamp_digits(),
            input,
            query: None,
            targets: None,
            declared: Fields::empty(),
            partition_by: Vec::new(),
            is_hudi: false,
            keys: Keys::default(),
            source_columns: Fields::empty(),
            shares_table: false,
            is_internal: false,
            has_past: false,
            dimensions: Vec::new(),
        }
    }

    /// Whether the table's columns are the source's.
    pub fn takes_source_columns(&self) -> bool {
        !self.is_frozen
    }

    /// Whether the table takes on each new column of the source.
    pub fn evolves(&self) -> bool {
        self.takes_source_columns() && self.input.options.behavior != Behavior::Ignore
    }

    /// With the origin columns, which lead it.
    pub fn source_key(&self) -> Vec<String> {
        self.input.with_origin_columns(&self.keys.source)
    }

    /// Whether plain records replace the rows of their key.
    pub fn has_only_upserts(&self) -> bool {
        !self.input.is_change_stream() && !self.keys.source.is_empty()
    }

    pub fn is_change_stream(&self) -> bool {
        self.input.is_change_stream() || self.has_only_upserts()
    }

    /// Whether its rows can replace or remove others.
    pub fn merges(&self) -> bool {
        self.is_change_stream() || !self.keys.table.is_empty()
    }

    /// Leaving a change out would leave the table wrong.
    pub fn halts_at(&self, fault: &Fault) -> bool {
        let options = &self.input.options;
        options
            .error_mode
            .map_or(fault.stops || (self.merges() && !options.ignores_errors), |mode| mode == ErrorMode::Fail)
    }

    pub fn rules(&self) -> Rules {
        // An expression that was planned for a number could not go on with a string.
        let read_by_expressions = self.input.computed_columns().flat_map(|(_, expression)| expression.words());
        Rules {
            evolves: self.evolves(),
            declared: self.declared.iter().map(|column| column.name()).collect(),
            never_string: self
                .partition_by
                .iter()
                .chain(&self.keys.table)
                .cloned()
                .chain(read_by_expressions)
                .collect(),
            timestamp_digits: self.timestamp_digits.clone(),
            ..self.input.open_rules()
        }
    }

    /// The stage to start with, for a table that has `columns`, or none yet.
    pub async fn first_stage(&self, columns: &Fields) -> Result<Stage> {
        let rules = Arc::new(self.rules());
        if self.takes_source_columns() {
            let stored: Fields =
                columns.iter().filter(|column| !rules.reserved.contains(column.name())).cloned().collect();
            let unseen = self.source_columns.iter().filter(|column| types::find(&stored, column.name()).is_none());
            let physical = stored.iter().chain(unseen).cloned().collect();
            return self.stage(Arc::new(Shape::new(&physical, rules)), columns).await;
        }
        let raw = self.input.raw_columns(&self.source_columns);
        let transform = self.transform(&raw).await?;
        // What nothing reads is not decoded, and so cannot make a record bad either.
        let is_needed = |column: &&FieldRef| {
            !column.is_nullable() || transform.as_ref().is_none_or(|transform| transform.reads.contains(column.name()))
        };
        let shape = Shape::new(&self.source_columns.iter().filter(is_needed).cloned().collect(), rules);
        let stage = self.complete(Arc::new(shape), raw, transform, columns)?;
        Ok(
            match stage.route.as_ref().is_some_and(|route| {
                route.needs_old_values() && self.input.is_change_stream() && self.input.described().is_none()
            }) {
                true => stage.with_shape(Arc::new(Shape::new(&self.source_columns, Arc::clone(&stage.shape.rules)))),
                false => stage,
            },
        )
    }

    /// The stage for `shape`, for the table as it is under `earlier`.
    pub async fn stage_after(&self, earlier: &Stage, shape: Arc<Shape>) -> Result<Stage> {
        Ok(Stage { lore: Arc::clone(&earlier.lore), ..self.stage(shape, &earlier.columns).await? })
    }

    async fn stage(&self, shape: Arc<Shape>, columns: &Fields) -> Result<Stage> {
        let raw =
            self.input.raw_columns(if self.takes_source_columns() { &shape.columns } else { &self.source_columns });
        let transform = self.transform(&raw).await?;
        self.complete(shape, raw, transform, columns)
    }

    pub async fn transform(&self, raw: &Fields) -> Result<Option<Arc<Transform>>> {
        if self.query.is_none() && self.input.computed_columns().next().is_none() {
            return Ok(None);
        }
        Ok(Some(Arc::new(Transform::new(&self.input, raw, self.selection(), self.merges()).await?)))
    }

    pub fn selection(&self) -> Option<Selection<'_>> {
        Some(Selection {
            query: self.query.as_ref()?,
            dimensions: &self.dimensions,
            for_insert: self.targets.is_some(),
        })
    }

    fn complete(
        &self,
        shape: Arc<Shape>,
        raw: Fields,
        transform: Option<Arc<Transform>>,
        columns: &Fields,
    ) -> Result<Stage> {
        let output = match &transform {
            Some(transform) => transform.output.clone(),
            None => self
                .input
                .column_order(&raw)
                .iter()
                .filter_map(|name| Some(types::find(&raw, name)?.1.clone()))
                .collect(),
        };
        if let Some(gone) = self.targets.iter().flatten().find(|name| types::find(columns, name).is_none()) {
            return Err(Error::new(format!("the column `{gone}` that the INSERT fills was dropped or renamed"))
                .hint("run the statement again, with its columns as they are now"));
        }
        let columns = match &self.targets {
            Some(targets) => check_targets(targets, &output, self.query.as_ref()).map(|()| columns.clone())?,
            None if columns.is_empty() => new_table_columns(&output, &self.declared, self.query.as_ref())?,
            None => self.grown(columns, &new_table_columns(&output, &self.declared, self.query.as_ref())?, &shape),
        };
        let names = self.targets.clone().unwrap_or_else(|| output.iter().map(|column| column.name().clone()).collect());
        let lineage = transform.as_ref().map_or_else(
            || Lineage { columns: names.iter().map(|name| Trace::of_column(name)).collect(), ..Lineage::default() },
            |transform| transform.lineage.clone(),
        );
        let route = self.merges().then(|| Route::new(self, names, &lineage).map(Arc::new)).transpose()?;
        Ok(Stage { shape, raw, transform, route, lore: Arc::default(), columns })
    }

    /// `columns`, widened for `output` where the rules allow. Elsewhere values must convert, or are bad.
    fn grown(&self, columns: &Fields, output: &Fields, shape: &Shape) -> Fields {
        let declared: &Names = &shape.rules.declared;
        let meet = |path: &[String], stored: &DataType, incoming: &DataType| {
            Ok(shape.meet(path, stored, incoming).unwrap_or_else(|_| stored.clone()))
        };
        let is_free =
            |column: &&FieldRef| !declared.contains(column.name()) || types::find(columns, column.name()).is_none();
        widen::fields(columns, &output.iter().filter(is_free).cloned().collect(), &mut Vec::new(), &meet)
            .unwrap_or_else(|_| columns.clone())
    }

    /// Turns some decoded `rows` into the table's, or says why one of them is bad.
    pub async fn finish(
        &self,
        stage: &Stage,
        source: (usize, &dyn Chunk),
        decoded: &Decoded,
        rows: Range<usize>,
    ) -> Result<Output, String> {
        let mut raw = self.input.assemble(source, decoded, rows.clone(), &stage.raw, &stage.lore)?;
        if let Some(route) = &stage.route {
            let meaning = Meaning { changes: decoded.changes.as_ref(), rows, is_upsert: self.has_only_upserts() };
            let changes = changes::route(self, stage, route, &raw, meaning).await?;
            return self.check_partitions(&changes.inserted).map(|()| Output::Changes(changes));
        }
        if let Some(transform) = &stage.transform {
            raw = transform.run(raw).await?;
            raw = match &self.targets {
                Some(targets) => relabel(&raw, targets),
                None => relabel(&raw, transform.output.iter().map(|column| column.name())),
            }
            .map_err(|error| error.message())?;
        }
        let rows = convert::batch(&raw, &stage.columns, &self.input.zone)?;
        self.check_partitions(&rows).map(|()| Output::Appended(rows))
    }

    fn check_partitions(&self, rows: &RecordBatch) -> Result<(), String> {
        match self.is_hudi {
            true => freshet_hudi::check_partitions(rows, &self.partition_by).map_err(|error| error.message()),
            false => Ok(()),
        }
    }
}

pub fn check_targets(targets: &[String], output: &Fields, query: Option<&Query>) -> Result<()> {
    if targets.len() == output.len() {
        return Ok(());
    }
    Err(Error::new(format!("the query gives {} columns, and the INSERT fills {}", output.len(), targets.len()))
        .hint(format!(
            "give a value for each of {}, or list the columns after the table's name",
            freshet_api::error::some_of(targets)
        ))
        .at(query.map(Query::span)))
}

/// The columns of a table made for `output`. Declared columns keep their place in it, or else come first.
pub fn new_table_columns(output: &Fields, declared: &Fields, query: Option<&Query>) -> Result<Fields> {
    let unqualified = output.iter().map(|column| column.name().as_str());
    if let (Some(name), Some(query)) = (types::repeated_name(unqualified), query) {
        return Err(query.repeated_column(name));
    }
    let mut columns: Vec<_> =
        declared.iter().filter(|column| types::find(output, column.name()).is_none()).cloned().collect();
    for column in output {
        columns.push(match (types::find(declared, column.name()), types::storable(column.data_type())) {
            (Some((_, declared)), _) => Arc::clone(declared),
            (None, Some(data_type)) => types::nullable(column.name(), data_type),
            (None, None) => {
                return Err(Error::new(format!("the column `{}` has no type", column.name()))
                    .hint("give it one, as in CAST(NULL AS STRING)")
                    .at(query.and_then(|query| query.find(column.name()))));
            }
        });
    }
    Ok(columns.into())
}
