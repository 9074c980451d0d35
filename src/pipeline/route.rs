//! What a pipeline's query and keys mean for the changes that go through it.

use arrow::array::{ArrayRef, RecordBatch};
use freshet_api::{
    Error, Result,
    change::Matching,
    types::{self, render::Renderer},
};

use super::{
    lineage::{Lineage, Trace},
    recipe::{Recipe, Stage},
};

const WANTS_OLD_VALUES: &str = "have the source send old values (in Postgres, REPLICA IDENTITY FULL)";

pub fn cure(recipe: &Recipe) -> String {
    match recipe.keys.table.is_empty() {
        true => format!("the table has no key: create it with a PRIMARY KEY, or {WANTS_OLD_VALUES}"),
        false => {
            format!("the query needs them: select the source's key as it is for the table's, or {WANTS_OLD_VALUES}")
        }
    }
}

/// How one stage's changes reach the table.
#[derive(Debug)]
pub struct Route {
    /// The table's column for each of the query's, with what it depends on.
    pub outputs: Vec<(String, Trace)>,
    pub choice: Option<Trace>,
    /// For each column of the table's key, the source's column that is carried into it.
    pub carried_key: Option<Vec<String>>,
    /// No other source row can give a row with the same key, so removing that key is always right.
    pub owns_key: bool,
    /// A row can be replaced without its old values.
    pub takes_upserts: bool,
    /// The columns that the same source row does not give the same value twice.
    unsteady: Vec<String>,
}

impl Route {
    /// `names` are the table's columns for those of `lineage`.
    pub fn new(recipe: &Recipe, names: Vec<String>, lineage: &Lineage) -> Result<Self> {
        let outputs: Vec<_> = names.into_iter().zip(lineage.columns.iter().cloned()).collect();
        let trace =
            |name: &String| outputs.iter().find(|(output, _)| types::same_name(output, name)).map(|(_, trace)| trace);
        let (key, source_key) = (&recipe.keys.table, recipe.source_key());
        let carried_key =
            key.iter().map(|name| trace(name)?.carries.clone()).collect::<Option<Vec<_>>>().filter(|_| !key.is_empty());
        let covers_source_key = |carried: &Vec<String>| {
            !source_key.is_empty() && source_key.iter().all(|name| types::has_name(carried, name))
        };
        let owns_key =
            carried_key.as_ref().is_some_and(|carried| lineage.choice.is_none() || covers_source_key(carried));
        let stays_put = |name: &String| {
            trace(name).is_some_and(|trace| {
                !trace.is_volatile && trace.reads.iter().all(|read| types::has_name(&source_key, read))
            })
        };
        let keeps_key = recipe.query.is_none() || source_key.is_empty() || key.iter().all(stays_put);
        let can_take_back = lineage.choice.is_none() || owns_key || (carried_key.is_some() && source_key.is_empty());
        let is_unsteady =
            |trace: &Trace| trace.is_volatile || trace.reads.iter().any(|name| recipe.input.is_metadata(name));
        let route = Self {
            unsteady: outputs.iter().filter(|(_, trace)| is_unsteady(trace)).map(|(name, _)| name.clone()).collect(),
            choice: lineage.choice.clone(),
            takes_upserts: !key.is_empty() && keeps_key && can_take_back,
            outputs,
            carried_key,
            owns_key,
        };
        let span = recipe.query.as_ref().map(|query| query.span());
        if recipe.is_change_stream() && !owns_key && route.choice.as_ref().is_some_and(is_unsteady) {
            return Err(Error::new(
                "the query chooses rows by the time or by metadata, so it cannot tell which ones a change takes back",
            )
            .hint("select the source's key as it is, and make that the table's PRIMARY KEY")
            .at(span));
        }
        if recipe.has_only_upserts() && !route.takes_upserts {
            return Err(Error::new(
                "the source sends no old values, which this query needs to take its earlier rows back",
            )
            .hint(format!("select {} as it is, and make that the table's PRIMARY KEY", source_key.join(", ")))
            .at(span));
        }
        Ok(route)
    }

    pub fn matching(&self, recipe: &Recipe, stage: &Stage) -> Matching {
        match &recipe.keys.table {
            none if none.is_empty() => {
                let is_unreliable =
                    |trace: &Trace| trace.reads.iter().any(|name| types::has_name(&stage.lore.unreliable, name));
                let unreliable = self.outputs.iter().filter(|(_, trace)| is_unreliable(trace)).map(|(name, _)| name);
                Matching::Row { ignored: self.unsteady.iter().chain(unreliable).cloned().collect() }
            }
            key => Matching::Key(key.clone()),
        }
    }

    /// Whether old values have to be whole, and so all the source's columns be decoded to tell if they are.
    pub fn needs_old_values(&self) -> bool {
        self.carried_key.is_none()
    }

    /// Refuses old values that lack `column`, if the rows that they stand for cannot be found without it.
    pub fn check_left_out(&self, recipe: &Recipe, column: &str) -> Result<(), String> {
        let is_compared = |name: &str| recipe.keys.table.is_empty() || types::has_name(&recipe.keys.table, name);
        let compared = self.outputs.iter().filter(|(name, _)| is_compared(name)).map(|(_, trace)| trace);
        match compared.chain(&self.choice).any(|trace| trace.reads.contains(&column.to_lowercase())) {
            true => Err(format!("the old values lack `{column}`; {}", cure(recipe))),
            false => Ok(()),
        }
    }

    /// Whether a row holds nothing but the key, with the NULLs and zeros that stand in for the rest.
    pub fn is_key_only(&self, recipe: &Recipe, raw: &RecordBatch, row: usize) -> bool {
        let mut key = recipe.source_key();
        if key.is_empty() {
            let keyed = self.outputs.iter().filter(|(name, _)| types::has_name(&recipe.keys.table, name));
            key.extend(keyed.flat_map(|(_, trace)| trace.reads.iter().cloned()));
        }
        let generated: Vec<_> = recipe.input.generated_names().map(String::from).chain(key.iter().cloned()).collect();
        let is_blank = |values: &ArrayRef| {
            let text = Renderer::new(values).and_then(|values| values.text(row)).ok().flatten().unwrap_or_default();
            text == "false" || text.trim_start_matches("1970-01-01").chars().all(|c| "0.:TZ[]{}".contains(c))
        };
        let columns = raw.schema_ref().fields().iter().zip(raw.columns());
        let mut rest = columns.filter(|(column, _)| !types::has_name(&generated, column.name())).peekable();
        let reads_rest = self.outputs.iter().map(|(_, trace)| trace).filter(|_| recipe.keys.table.is_empty());
        let reads_rest = reads_rest
            .chain(&self.choice)
            .any(|trace| trace.reads.iter().any(|name| !types::has_name(&generated, name)));
        !key.is_empty() && reads_rest && rest.peek().is_some() && rest.all(|(_, values)| is_blank(values))
    }

    /// The table's columns that keep their stored value when the source's `column` does.
    pub fn kept_with(&self, column: &str) -> Result<impl Iterator<Item = &String>, String> {
        let name = column.to_lowercase();
        let computed = self.outputs.iter().map(|(_, trace)| trace).filter(|trace| trace.carries.is_none());
        if computed.chain(&self.choice).any(|trace| trace.reads.contains(&name)) {
            return Err(format!(
                "the update leaves out `{column}`, which did not change, and the query computes with it; {WANTS_OLD_VALUES}"
            ));
        }
        Ok(self
            .outputs
            .iter()
            .filter(move |(_, trace)| trace.carries.as_ref() == Some(&name))
            .map(|(output, _)| output))
    }
}
