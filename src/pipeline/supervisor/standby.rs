//! A pipeline on several daemons: one of them runs it, and the others stand by.

use std::sync::{Arc, atomic::Ordering};

use freshet_api::{Result, sink::Sink};
use freshet_table::{Post, Tenure};
use tokio_util::sync::CancellationToken;

use super::{
    Activity, Retries,
    presence::{self, RUNNING},
};
use crate::{
    catalog::warehouse::Warehouse,
    pipeline::note::{self, Definition},
};

/// How a process gets on with others that have the same pipeline.
pub enum Role {
    /// It is no daemon, and runs whatever others do.
    Independent,
    /// All daemons run it, as the members of a group do.
    Peer,
    /// Only the daemon that holds the post does.
    Candidate(Box<Candidacy>),
}

pub struct Candidacy {
    pub post: Arc<Post>,
    /// The pipeline's sink, if that is a table.
    pub table: Option<Box<dyn Sink>>,
    pub definition: Definition,
    /// Whether it takes the post even from a daemon that is at work.
    pub insists: bool,
}

pub(super) struct Duty<'a> {
    pub warehouse: &'a Arc<Warehouse>,
    pub name: &'a str,
    pub activity: &'a Arc<Activity>,
    pub stop: &'a CancellationToken,
}

impl Duty<'_> {
    /// Does `work` when it is this process's to do. `None` means that another daemon has taken it over meanwhile.
    pub async fn perform(&self, role: Role, work: impl Future<Output = Result<()>>) -> Option<Result<()>> {
        let failed = |error| Some(Retries::new(self.warehouse, self.name, self.activity).end(Err(error), "row"));
        let tenure = match role {
            Role::Independent => return Some(work.await),
            Role::Peer => None,
            Role::Candidate(candidacy) => match self.stop.run_until_cancelled(self.await_post(*candidacy)).await {
                Some(Ok(tenure)) => Some(tenure),
                Some(Err(error)) => return failed(error),
                None => return Some(Ok(())),
            },
        };
        let _active = match presence::announce_active(self.warehouse, self.name) {
            Ok(lock) => lock,
            Err(error) => return failed(error),
        };
        tracing::info!("{}: running", self.name);
        match tenure {
            Some(tenure) => tenure.keep(work).await,
            None => Some(work.await),
        }
    }

    async fn await_post(&self, Candidacy { post, mut table, definition, insists }: Candidacy) -> Result<Arc<Tenure>> {
        let (name, mut standing_by, mut told) = (self.name, None, String::new());
        let tenure = loop {
            // A paused process keeps its lock on a table that takes one writer, and a dropped table gets no post.
            let claim = async {
                match &mut table {
                    Some(table) => table.restore().await.and(table.claim().await),
                    None => Ok(()),
                }
            };
            match post.try_take(insists, claim).await {
                Ok(Some(tenure)) => break tenure,
                Ok(None) => {}
                Err(error) if standing_by.is_none() && !error.is_transient() => return Err(error),
                Err(error) if std::mem::replace(&mut told, error.message()) != told => {
                    tracing::warn!("{name}: cannot take over: {}", error.message());
                }
                Err(_) => {}
            }
            if standing_by.is_none() {
                standing_by = Some(presence::announce_standby(self.warehouse, name)?);
                self.activity.is_standby.store(true, Ordering::Relaxed);
                tracing::info!("{name}: standing by, as another daemon runs it");
            }
            tokio::time::sleep(post.pause()).await;
        };
        if let Some(table) = table.as_mut().filter(|_| tenure.is_seized)
            && let Err(error) = fence(&mut **table, &definition).await
        {
            tracing::warn!("{name}: {}", error.message());
        }
        if self.activity.is_standby.swap(false, Ordering::Relaxed) {
            tracing::info!("{name}: taking over");
            Retries::new(self.warehouse, name, self.activity).set_state(RUNNING, None);
        }
        Ok(tenure)
    }
}

/// After this commit, the table refuses whatever the daemon before has prepared.
async fn fence(table: &mut dyn Sink, definition: &Definition) -> Result<()> {
    note::amend(table, |note, _| {
        if note.definition == Definition::default() {
            note.definition = definition.clone();
        }
        Ok(())
    })
    .await
}
