//! The key that a statement gives its table.

use freshet_api::{Error, Options, Result, types};

use super::{
    Session,
    fill::{Fill, Target},
    resolve::Relation,
};
use crate::pipeline::{recipe::Recipe, sample::source_key, transform::Transform};

/// Fills in the recipe's keys. `known` is the key of the source's tables, which is learned once and then kept.
pub(super) async fn settle_keys(
    recipe: &mut Recipe,
    fill: &Fill,
    target: &Target,
    known: &mut Option<Vec<String>>,
) -> Result<()> {
    let (input, stored) = (&recipe.input, target.stored.as_ref().map(|stored| &stored.definition.key));
    let declared = if fill.spec().is_some() { fill.declared_key() } else { target.key.clone() };
    let is_stated = !input.origin.key.is_empty() || !input.is_change_stream();
    let source = match known.clone().filter(|_| !is_stated) {
        Some(key) => Some(key),
        // The table's key is all that a mirror needs.
        None if !is_stated && !declared.is_empty() && recipe.query.is_none() => None,
        None => match source_key(input).await? {
            Ok(key) => Some(key),
            Err(_) if !declared.is_empty() => None,
            Err(no_record) => return Err(no_record),
        },
    };
    *known = source.clone().filter(|_| !is_stated);
    recipe.keys.source = source.unwrap_or_default();
    recipe.keys.is_declared = is_stated || !declared.is_empty();
    let key = match (&recipe.query, fill.spec()) {
        (_, None) => declared,
        (None, _) => input.with_origin_columns(if declared.is_empty() { &recipe.keys.source } else { &declared }),
        (Some(_), _) if declared.is_empty() && recipe.keys.source.is_empty() => declared,
        (Some(_), _) => {
            let raw = input.raw_columns(&recipe.source_columns);
            query_key(recipe, &Transform::new(input, &raw, recipe.selection(), false).await?, declared)
        }
    };
    check_same_key(fill, target, &key)?;
    recipe.keys.table = stored.cloned().unwrap_or(key);
    Ok(())
}

pub(super) fn check_same_key(fill: &Fill, target: &Target, key: &[String]) -> Result<()> {
    let stored = target.stored.as_ref().map(|stored| &stored.definition.key);
    if let Some(stored) = stored.filter(|stored| !types::same_names(stored, key)) {
        let cure = if stored.is_empty() {
            "choose another name".into()
        } else {
            format!("write PRIMARY KEY ({})", stored.join(", "))
        };
        return Err(Error::new(format!(
            "the table `{}` exists with {}, and this statement would give it {}",
            fill.sink,
            types::show_key(stored),
            types::show_key(key)
        ))
        .hint(format!("{cure}, or DROP TABLE it to start anew"))
        .at(fill.spec().and_then(|spec| spec.primary_key.first()?.span))
        .at(fill.name.span()));
    }
    Ok(())
}

/// The declared key, led by the origin columns that the query passes on. Without one, the source's key, if the query
/// passes all of it on and gives a row at most for each.
pub(super) fn query_key(recipe: &Recipe, transform: &Transform, declared: Vec<String>) -> Vec<String> {
    let carrier = |source: &str| {
        let mut outputs = transform.output.iter().zip(&transform.lineage.columns);
        let (column, _) =
            outputs.find(|(_, trace)| trace.carries.as_ref().is_some_and(|name| types::same_name(name, source)))?;
        Some(column.name().clone())
    };
    if declared.is_empty() {
        let carried: Option<_> = recipe.source_key().iter().map(|name| carrier(name)).collect();
        return carried.filter(|_| !transform.lineage.multiplies).unwrap_or_default();
    }
    let origin = recipe.input.origin_columns().iter().filter_map(|name| carrier(name));
    origin.filter(|name| !types::has_name(&declared, name)).chain(declared.iter().cloned()).collect()
}

impl Session {
    /// The key of a one-time `AS TABLE`.
    pub(super) async fn key_of_copy(&self, fill: &Fill, source: &Relation, options: &Options) -> Result<Vec<String>> {
        let declared = fill.declared_key();
        Ok(match source {
            Relation::Outside(origin) => {
                let input = self.input(origin.clone(), options, fill.added(), &self.settings.zone()?)?;
                input.with_origin_columns(&if declared.is_empty() { source_key(&input).await?? } else { declared })
            }
            Relation::Stored(_, stored) if declared.is_empty() => stored.definition.key.clone(),
            _ => declared,
        })
    }
}
