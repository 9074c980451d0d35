//! Applies one of a daemon's pipeline files, which happens again at each start and each reload.

use std::{collections::HashSet, sync::Arc};

use freshet_api::{Error, Result, Span};
use parking_lot::Mutex;

use crate::{
    engine::{Session, session::Place},
    sql::{
        Script,
        ast::{Body, DynamicStatement, ObjectKind, PipelineAction, Statement},
    },
};

/// What one round over a daemon's files has come to.
#[derive(Default)]
pub(crate) struct Applied {
    /// The pipelines that they have named, in lower case.
    pipelines: Mutex<HashSet<String>>,
    /// Notified with each step forward.
    pub progress: tokio::sync::Notify,
}

impl Applied {
    pub(in crate::engine) fn note(&self, pipeline: &str) {
        self.pipelines.lock().insert(pipeline.to_lowercase());
        self.progress.notify_waiters();
    }
}

pub(in crate::engine) fn one_time(what: &str) -> Error {
    Error::new(format!("{what} is a one-time change, which a daemon would repeat each time that it applies the file"))
        .hint("take it out of the file, and run it once with `freshet sql`")
}

impl Session {
    /// Nothing of a file runs if it does not parse, or has a statement that must not be repeated. Its queries are skipped.
    pub(crate) async fn apply_file(&self, script: &Script, applied: &Arc<Applied>) -> Result<()> {
        let (mut rehearsal, mut at) = (self.rehearsal()?, 0);
        while let Some((span, statement)) = rehearsal.parse(script, at)? {
            rehearsal.vet(script, span, statement).await?;
            at = span.end;
        }
        let (mut session, mut at) = (Self { applied: Some(Arc::clone(applied)), ..self.clone() }, 0);
        while let Some((span, statement)) = session.parse(script, at)? {
            if !statement.only_returns_rows() {
                session.run(script, span, statement).await?;
            }
            applied.progress.notify_waiters();
            at = span.end;
        }
        Ok(())
    }

    /// Rehearses just what later names depend on, and reaches no source.
    async fn vet(&mut self, script: &Script, span: Span, statement: Statement) -> Result<()> {
        use Statement::*;
        let place = Place::new(script, span);
        let what = match statement {
            Modify(own) if own.assigned.is_empty() => "DELETE",
            Modify(_) => "UPDATE",
            Truncate(_) => "TRUNCATE",
            Drop { kind: ObjectKind::Table | ObjectKind::Database | ObjectKind::Pipeline, .. } | DropColumn { .. } => {
                "DROP"
            }
            RenameColumn { .. } => "RENAME",
            Dynamic(own) if matches!(*own, DynamicStatement::Drop { .. }) => "DROP",
            AlterPipeline { action: PipelineAction::Resnapshot(_), .. } => "RESNAPSHOT",
            AlterPipeline { action: PipelineAction::Skip(_), .. } => "SKIP",
            Insert(own) => match self.fill_of_insert(*own, &place).and_then(|fill| self.starts_pipeline(&fill)) {
                Ok(false) => "this INSERT",
                _ => return Ok(()),
            },
            Group(members) => {
                for (span, member) in members {
                    Box::pin(self.vet(script, span, member)).await?;
                }
                return Ok(());
            }
            CreateView(view) => {
                let stored = self.store_statement(&place);
                return self.table_ref(&view.name).map_or(Ok(()), |name| self.warehouse.store.put_view(&name, &stored));
            }
            MirrorDatabase(own) => {
                let _ = self.create_database(&own.name, own.if_exists);
                return Ok(());
            }
            CreateTable(ref own) if !matches!(own.body, Body::Empty | Body::Like { .. }) => return Ok(()),
            UseDatabase(name) => {
                if let Ok(catalog) = self.catalog_of_database(&name) {
                    (self.catalog, self.database) = (catalog, name.last.text);
                }
                return Ok(());
            }
            // Their own errors come when they are run.
            CreateTable(_) | CreateCatalog { .. } | CreateDatabase { .. } | UseCatalog(_) | Set { .. } | Reset(_) => {
                let _ = self.dispatch(statement, &place).await;
                return Ok(());
            }
            _ => return Ok(()),
        };
        Err(place.locate(one_time(what)))
    }

    /// The registered pipelines that none of the files has named.
    pub(crate) fn pipelines_outside(&self, applied: &Applied) -> Result<Vec<String>> {
        let (entries, named) = (self.warehouse.store.pipelines()?, applied.pipelines.lock());
        Ok(entries.into_iter().map(|entry| entry.name).filter(|name| !named.contains(&name.to_lowercase())).collect())
    }
}
