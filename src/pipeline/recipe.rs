//! What a pipeline does to records, and the stage that this compiles to for one schema.

use std::sync::Arc;

use arrow::{array::RecordBatch, datatypes::Fields};
use freshet_api::{
    Error, Result,
    shape::{Names, Rules, Shape},
    source::Chunk,
    types::{self, convert, widen},
};

use super::{input::Input, transform::Transform};
use crate::{query::relabel, sql::Query};

pub struct Recipe {
    pub input: Arc<Input>,
    pub query: Option<Query>,
    /// For `INSERT`, the table's column for each of the query's. Otherwise they match by name, and the table grows.
    pub targets: Option<Vec<String>>,
    /// The columns that the statement declares, which keep their types.
    pub declared: Fields,
    pub partition_by: Vec<String>,
    /// The source's columns as planning found them. Unless the recipe follows the source, they are all it reads.
    pub source_columns: Fields,
}

#[derive(Clone)]
pub struct Stage {
    pub shape: Arc<Shape>,
    raw: Fields,
    pub transform: Option<Arc<Transform>>,
    /// The table's columns.
    pub columns: Fields,
}

impl Stage {
    pub fn with_columns(&self, columns: Fields) -> Self {
        Self { columns, ..self.clone() }
    }

    /// For a shape with the same columns.
    pub fn with_shape(&self, shape: Arc<Shape>) -> Self {
        Self { shape, ..self.clone() }
    }
}

impl Recipe {
    /// Whether the table takes on each new column of the source.
    pub fn follows_source(&self) -> bool {
        self.query.is_none() && self.input.declared_columns().is_none()
    }

    pub fn rules(&self) -> Rules {
        // An expression that was planned for a number could not go on with a string.
        let read_by_expressions = self.input.computed_columns().flat_map(|(_, expression)| expression.words());
        Rules {
            evolves: self.follows_source(),
            declared: self.declared.iter().map(|column| column.name()).collect(),
            never_string: self.partition_by.iter().cloned().chain(read_by_expressions).collect(),
            ..self.input.open_rules()
        }
    }

    /// The stage to start with, for a table that has `columns`, or none yet.
    pub async fn first_stage(&self, columns: &Fields) -> Result<Stage> {
        let rules = Arc::new(self.rules());
        if self.follows_source() {
            let stored: Fields =
                columns.iter().filter(|column| !rules.reserved.contains(column.name())).cloned().collect();
            let unseen = self.source_columns.iter().filter(|column| types::find(&stored, column.name()).is_none());
            let physical = stored.iter().chain(unseen).cloned().collect();
            return self.stage(Arc::new(Shape::new(&physical, rules)), columns).await;
        }
        let raw = self.input.raw_columns(&self.source_columns);
        let transform = self.transform(&raw).await?;
        // What nothing reads is not decoded, and so cannot make a record bad either.
        let is_needed = |column: &&arrow::datatypes::FieldRef| {
            !column.is_nullable() || transform.as_ref().is_none_or(|transform| transform.reads.contains(column.name()))
        };
        let shape = Shape::new(&self.source_columns.iter().filter(is_needed).cloned().collect(), rules);
        self.complete(Arc::new(shape), raw, transform, columns)
    }

    /// The stage for `shape`, for a table that has `columns`.
    pub async fn stage(&self, shape: Arc<Shape>, columns: &Fields) -> Result<Stage> {
        let raw = self.input.raw_columns(if self.follows_source() { &shape.columns } else { &self.source_columns });
        let transform = self.transform(&raw).await?;
        self.complete(shape, raw, transform, columns)
    }

    async fn transform(&self, raw: &Fields) -> Result<Option<Arc<Transform>>> {
        if self.query.is_none() && self.input.computed_columns().next().is_none() {
            return Ok(None);
        }
        Ok(Some(Arc::new(Transform::new(&self.input, raw, self.query.as_ref(), self.targets.is_some()).await?)))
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
        Ok(Stage { shape, raw, transform, columns })
    }

    /// `columns`, widened for `output` where the rules allow. Elsewhere values must convert, or are bad.
    fn grown(&self, columns: &Fields, output: &Fields, shape: &Shape) -> Fields {
        let declared: &Names = &shape.rules.declared;
        let meet = |path: &[String], stored: &arrow::datatypes::DataType, incoming: &arrow::datatypes::DataType| {
            Ok(shape.meet(path, stored, incoming).unwrap_or_else(|_| stored.clone()))
        };
        let is_free = |column: &&arrow::datatypes::FieldRef| {
            !declared.contains(column.name()) || types::find(columns, column.name()).is_none()
        };
        widen::fields(columns, &output.iter().filter(is_free).cloned().collect(), &mut Vec::new(), &meet)
            .unwrap_or_else(|_| columns.clone())
    }

    /// Turns decoded rows into the table's, or says why one of them is bad.
    pub async fn finish(
        &self,
        stage: &Stage,
        (member, chunk): (usize, &dyn Chunk),
        decoded: &RecordBatch,
        records: &[u32],
    ) -> Result<RecordBatch, String> {
        let mut rows = self.input.assemble(member, chunk, decoded, records, &stage.raw)?;
        if let Some(transform) = &stage.transform {
            rows = transform.run(rows).await?;
            rows = match &self.targets {
                Some(targets) => relabel(&rows, targets),
                None => relabel(&rows, transform.output.iter().map(|column| column.name())),
            }
            .map_err(|error| error.message())?;
        }
        convert::batch(&rows, &stage.columns, &self.input.zone)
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
