//! Plans and creates the internal tables of a stateful pipeline, and the pipelines that fill them.

use std::sync::Arc;

use arrow::datatypes::Fields;
use freshet_api::{
    Error, Result,
    types::{self, Zone},
};
use freshet_table::{Definition as TableDefinition, Table, Transaction};

use crate::{
    catalog::{TableRef, pipelines::PipelineEntry},
    engine::{
        Session,
        fill::Target,
        pipelines::{
            feeds::{Feeds, Followed, clock_columns, shown_columns},
            follow::check_followable,
            ingest::{check_same_meaning, inspect},
        },
    },
    pipeline::{
        self,
        note::Definition,
        options::Behavior,
        recipe::{Keys, Recipe},
        sample::{columns_for_query, source_key},
    },
    stateful::{Compiled, Input, Internal, Landed, Landing, Outline, Stamped, whereabouts},
};

/// An input whose internal table may be yet to be created.
pub(super) struct Planned {
    pub outline: Outline,
    home: Home,
    pub landing: Option<PlannedLanding>,
}

/// An input's table.
#[expect(clippy::large_enum_variant, reason = "there is one for each source")]
enum Home {
    /// It is `None` if `check` has only planned it.
    Known(TableRef, Option<Table>),
    /// What an internal table is to be named after.
    New(String),
}

pub(super) struct PlannedLanding {
    pub recipe: Recipe,
    definition: Definition,
    /// Those that its table is to have, and those that it has.
    columns: Fields,
    stored: Fields,
}

impl PlannedLanding {
    fn warn_of_edit(&self, landed: Option<&Landed>, pipeline: &str) {
        let source = &self.definition.source;
        match landed.map(|landed| &landed.definition.logic) {
            None if self.recipe.has_past => tracing::warn!(
                "{pipeline}: `{source}` is read from its start, so records that it no longer has leave the result"
            ),
            Some(logic) if !logic.is_empty() && *logic != self.definition.logic => tracing::warn!(
                "{pipeline}: the options of `{source}` have changed, which affects later records; RESNAPSHOT reads all again"
            ),
            _ => {}
        }
    }
}

impl Session {
    pub(super) async fn plan_inputs(
        &self,
        feeds: &mut Feeds,
        (entry, target, zone): (&PipelineEntry, &Target, &Zone),
        (earlier, has_progress): (Option<&Definition>, bool),
        definition: &mut Definition,
    ) -> Result<Vec<Planned>> {
        // Unless a source has gone, one that it did not have before was added, and is not an edit of another.
        let past: Vec<_> = earlier.iter().filter(|_| has_progress).flat_map(|own| own.source.split(", ")).collect();
        let has_lost_one = past.iter().any(|name| feeds.followed.iter().all(|(other, _)| other != name));
        let internal = self.internal(entry, target.stored.as_ref().and_then(|stored| stored.table.as_ref()));
        let outside = feeds.followed.iter().filter_map(|(name, followed)| match followed {
            Followed::Outside(origin) => Some((name.as_str(), origin)),
            Followed::Stored(..) => None,
        });
        let (mut shares, mut planned) =
            (internal.share_out(&outside.collect::<Vec<_>>()).await?.into_iter(), Vec::new());
        let is_edited = earlier.is_none_or(|earlier| earlier.logic != definition.logic);
        for (name, followed) in std::mem::take(&mut feeds.followed) {
            planned.push(match followed {
                Followed::Stored(table, stored) => {
                    check_followable(&table, &stored)?;
                    let columns = shown_columns(&name, &stored.definition.columns, earlier, definition);
                    let outline = Outline::of_table(name, columns, stored.definition.key);
                    Planned { outline, home: Home::Known(table, stored.table.map(Table::released)), landing: None }
                }
                Followed::Outside(origin) => {
                    let (label, found) = shares.next().ok_or_else(|| Error::internal("a source without a share"))?;
                    let own = found.as_ref().map_or_else(|| internal.input(&label), |found| found.name.clone());
                    let (clocks, identity) =
                        (clock_columns(&origin), Internal::identity_of(&self.identity(&entry.name), &own));
                    let mut input = self.input(origin, &target.options, &[], zone)?;
                    input.pipeline = Some(identity);
                    let mut landing = plan_landing(Arc::new(input), found.as_ref(), is_edited, &entry.name).await?;
                    landing.recipe.has_past = has_lost_one || past.contains(&&*name);
                    landing.warn_of_edit(found.as_ref(), &entry.name);
                    let columns = shown_columns(&name, &landing.columns, earlier, definition);
                    let (key, only_grows) = (landing.recipe.keys.table.clone(), !landing.recipe.merges());
                    let outline = Outline::landed(name, columns, key, only_grows, clocks);
                    let home = found.map_or(Home::New(label), |found| Home::Known(found.name, Some(found.table)));
                    Planned { outline, home, landing: Some(landing) }
                }
            });
        }
        Ok(planned)
    }

    /// `None` if another process has just created one of them.
    pub(super) async fn create_inputs(
        &self,
        entry: &PipelineEntry,
        internal: &Internal,
        planned: Vec<Planned>,
        compiled: &Compiled,
    ) -> Result<Option<Vec<Input>>> {
        internal.create()?;
        let mut inputs = Vec::new();
        for (number, Planned { outline, home, landing }) in planned.into_iter().enumerate() {
            let (name, mut table) = match home {
                Home::Known(name, table) => (name, table),
                Home::New(label) => (internal.input(&label), None),
            };
            let mut filled_by = None;
            if let Some(PlannedLanding { mut recipe, definition, columns, stored }) = landing {
                let read: Fields = compiled.plan.top.columns_read(number).into();
                // What the query reads keeps its type, as in a stateless one. The rest follows the source.
                recipe.declared =
                    columns.iter().filter(|column| types::find(&read, column.name()).is_some()).cloned().collect();
                if let Some(new) = recipe.declared.iter().find(|column| types::find(&stored, column.name()).is_none())
                    && table.is_some()
                    && (recipe.is_frozen || recipe.input.generated_names().any(|name| name == new.name()))
                {
                    let (name, column) = (&entry.name, new.name());
                    tracing::warn!(
                        "{name}: the records that it has read so far have NULL for `{column}`; RESNAPSHOT reads them again"
                    );
                }
                let wanted = TableDefinition {
                    columns: Stamped::columns(&columns),
                    key: recipe.keys.table.clone(),
                    ..TableDefinition::default()
                };
                table = match table {
                    Some(table) => Some(widened(table, &wanted.columns).await?),
                    None => self.warehouse.create_table(&name, &wanted).await?.and_then(|created| created.table),
                };
                filled_by = Some(Landing { recipe: Arc::new(recipe), definition });
            }
            let Some(table) = table else { return Ok(None) };
            inputs.push(Input { name, table, outline, landing: filled_by });
        }
        Ok(Some(inputs))
    }
}

/// An internal table with the columns that its source has gained, or that have been declared wider.
async fn widened(mut table: Table, columns: &Fields) -> Result<Table> {
    let based_on = table.columns().clone();
    if based_on != *columns {
        table.commit(Transaction { columns, ..Transaction::new("ADD COLUMNS", &based_on) }).await?;
    }
    Ok(table)
}

/// A source is landed whole, so that an edited query can be computed from what has been read.
async fn plan_landing(
    input: Arc<pipeline::input::Input>,
    landed: Option<&Landed>,
    is_edited: bool,
    pipeline: &str,
) -> Result<PlannedLanding> {
    let origin = &input.origin;
    inspect(origin, pipeline).await?;
    landed.iter().try_for_each(|landed| check_same_meaning(&landed.definition, origin))?;
    let stored = landed.map(|landed| Stamped::own_columns(landed.table.columns())).unwrap_or_default();
    let is_physical = |column: &&arrow::datatypes::FieldRef| {
        !input.generated_names().any(|name| types::same_name(name, column.name()))
    };
    let known: Fields = stored.iter().filter(is_physical).cloned().collect();
    let source_columns = match input.declared_columns() {
        Some(declared) => declared,
        None if !is_edited && !known.is_empty() => known,
        None => types::relaxed(&columns_for_query(&input, &known).await?),
    };
    let is_stated = !origin.key.is_empty() || !input.is_change_stream();
    let source = match landed.and_then(|landed| landed.definition.source_key.clone()).filter(|_| !is_stated) {
        Some(key) => key,
        None => source_key(&input).await??,
    };
    let keys = Keys { table: input.with_origin_columns(&source), source, is_declared: is_stated };
    if let Some(key) =
        landed.map(|landed| landed.table.definition().key).filter(|key| !types::same_names(key, &keys.table))
    {
        let (was, is) = (types::show_key(&key), types::show_key(&keys.table));
        return Err(Error::new(format!("`{}` has been read with {was}, and now has {is}", origin.name))
            .hint("DROP PIPELINE, and run the statement again to compute the result anew"));
    }
    let definition = Definition {
        zone: input.zone.name.to_string(),
        source: origin.name.clone(),
        literal: origin.literal.clone(),
        logic: whereabouts(origin),
        source_key: Some(keys.source.clone()).filter(|_| !is_stated),
        ..Definition::default()
    };
    let mut recipe = Recipe { keys, source_columns, is_internal: true, ..Recipe::new(Arc::clone(&input)) };
    recipe.is_frozen |= input.options.behavior == Behavior::Exception;
    let columns = recipe.first_stage(&stored).await?.columns;
    Ok(PlannedLanding { recipe, definition, columns, stored })
}
