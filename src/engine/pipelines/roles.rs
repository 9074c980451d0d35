//! How a pipeline is spread over the daemons that have it: in shares, or with one at work and the rest standing by.

use std::sync::Arc;

use freshet_api::{Error, Result};
use freshet_table::{Kind, Post, TableSink};

use super::feeds::{Feeds, Followed};
use crate::{
    catalog::pipelines::PipelineEntry,
    engine::{
        Session,
        fill::{Fill, Target},
    },
    pipeline::{
        input::Merges,
        note::Definition,
        options::{ASSIGNMENT, ReadOptions, SinkKind},
        recipe::Recipe,
        supervisor::{Candidacy, Role},
    },
};

fn cannot_share(fill: &Fill, why: &str, cure: &str) -> Error {
    let key = ASSIGNMENT.key;
    Error::new(format!("'{key}' = 'group' is for pipelines that append Kafka's records to a table, and {why}"))
        .hint(format!("{cure}set '{key}' = 'manual', under which one daemon runs it and the others stand by"))
        .at(fill.name.span())
}

/// Refuses a stateless pipeline that is to be shared, and cannot be.
pub(in crate::engine) fn check_shareable(fill: &Fill, target: &Target, recipe: &Recipe) -> Result<()> {
    let origin = &recipe.input.origin;
    if !recipe.input.options.is_shared {
        return Ok(());
    }
    let (why, cure) = match target.kind() {
        _ if !origin.members.iter().all(|member| member.source.has_groups()) => {
            (format!("`{}` is not a Kafka source that goes on for ever", origin.name), "")
        }
        _ if origin.merges == Merges::Catalogs => {
            (format!("`{}` spans catalogs", origin.name), "give each catalog a pipeline of its own, or ")
        }
        _ if recipe.is_change_stream() => (format!("`{}` has changes, which must keep their order", origin.name), ""),
        None => (format!("`{}` is no table", fill.sink), ""),
        Some(Kind::Hudi) => ("a Hudi table takes one writer at a time".into(), "write to Delta or Iceberg, or "),
        Some(_) if recipe.merges() => (format!("`{}` has a key, whose changes must keep their order", fill.sink), ""),
        Some(_) => return Ok(()),
    };
    Err(cannot_share(fill, &why, cure))
}

/// Refuses a stateful pipeline that is to be shared.
pub(in crate::engine) fn check_unshared(fill: &Fill, target: &Target, feeds: &Feeds) -> Result<()> {
    for (_, followed) in &feeds.followed {
        let options = match followed {
            Followed::Outside(origin) => origin.options.overridden_by(&target.options),
            Followed::Stored(..) => target.options.clone(),
        };
        if ReadOptions::new(&options)?.is_shared {
            let cure = "append the records to a table and put a dynamic table on that, or ";
            return Err(cannot_share(fill, "this query keeps state", cure));
        }
    }
    Ok(())
}

impl Feeds {
    pub fn has_database(&self) -> bool {
        let is_database =
            |followed: &Followed| matches!(followed, Followed::Outside(own) if own.current_rows().is_some());
        self.followed.iter().any(|(_, followed)| is_database(followed))
    }
}

impl Session {
    /// For a pipeline that only one daemon is to run.
    pub(in crate::engine) fn candidacy(
        &self,
        (fill, target, entry): (&Fill, &Target, &PipelineEntry),
        definition: &Definition,
        reads_database: bool,
    ) -> Role {
        if target.write.sink == SinkKind::Blackhole {
            return Role::Peer;
        }
        let (table, own) =
            (target.stored.as_ref().and_then(|stored| stored.table.clone()), self.warehouse.own_folder());
        let post = match (self.group.as_ref().filter(|_| reads_database), &table) {
            // The pipelines of one statement read a database's log through one slot, so they move together.
            (Some(statement), _) => {
                let (name, mut posts) = (statement.to_lowercase(), self.shared.statement_posts.lock());
                let new = || Arc::new(Post::in_folder(&own, &format!("statement/{name}")));
                Arc::clone(posts.entry(name.clone()).or_insert_with(new))
            }
            (None, Some(table)) => Arc::new(table.post(&entry.progress_key)),
            (None, None) => Arc::new(Post::in_folder(&own, &format!("pipeline/{}", entry.name.to_lowercase()))),
        };
        let table =
            table.map(|table| Box::new(TableSink::new(table, &entry.progress_key, target.write.compression)) as _);
        Role::Candidate(Box::new(Candidacy { post, table, definition: definition.clone(), insists: fill.has_request }))
    }
}
