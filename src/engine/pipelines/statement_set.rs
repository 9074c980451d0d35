//! Runs several statements side by side, as one group that shares its readers.

use std::collections::HashSet;

use freshet_api::{Error, Result, Span};
use futures::future::join_all;

use crate::{
    engine::{Rows, Session, fill::Fill, session::Place},
    pipeline::supervisor::count,
    sql::ast::{MirrorDatabase, Statement},
};

enum Member {
    Table(Box<Fill>),
    Database(Box<MirrorDatabase>),
}

/// One failure holds up no other. Each is reported, the last as the error of them all.
pub(in crate::engine) fn gather(outcomes: Vec<Result<Option<Rows>>>) -> Result<Option<Rows>> {
    let (total, mut reports, mut failures) = (outcomes.len(), Vec::new(), Vec::new());
    for outcome in outcomes {
        match outcome {
            Ok(report) => reports.extend(report),
            Err(error) => failures.push(error),
        }
    }
    let failed = failures.len();
    let Some(last) = failures.pop() else { return Ok(Rows::concatenated(reports)) };
    failures.iter().for_each(|error| tracing::error!("{error}"));
    Err(if total > 1 {
        last.context(format_args!("{failed} of {} failed", count(total as u64, "pipeline")))
    } else {
        last
    })
}

impl Session {
    pub(in crate::engine) async fn statement_set(
        &self,
        statements: Vec<(Span, Statement)>,
        place: &Place,
    ) -> Result<Option<Rows>> {
        let (mut members, mut names) = (Vec::new(), Vec::new());
        for (span, statement) in statements {
            let place = place.narrowed(span);
            let member = match statement {
                Statement::CreateTable(own) => self.fill_of_new_table(*own, &place).map(Box::new).map(Member::Table),
                Statement::Insert(own) => self.fill_of_insert(*own, &place).map(Box::new).map(Member::Table),
                Statement::MirrorDatabase(own) => Ok(Member::Database(own)),
                _ => Err(Error::internal("a statement that no set can hold")),
            };
            let member = member.map_err(|error| place.locate(error))?;
            names.push(self.name_of(&member).await.map_err(|error| place.locate(error))?);
            members.push((member, place));
        }
        let mut seen = HashSet::new();
        if let Some(((_, place), name)) = members.iter().zip(&names).find(|(_, name)| !seen.insert(name.to_lowercase()))
        {
            let error = Error::new(format!("two statements of the set are both the pipeline `{name}`"));
            return Err(place.locate(error.hint("give one of them a 'pipeline.name'")));
        }
        let session = Self { group: names.into_iter().next(), ..self.clone() };
        if !self.warehouse.is_rehearsal() {
            // Nothing is created if one of them cannot be planned, unless that is for a source which may yet come.
            let rehearsal = session.rehearsal()?;
            let tables = members.iter().filter(|(member, _)| matches!(member, Member::Table(_)));
            let plans: Vec<_> = tables.map(|(member, place)| rehearsal.run_member(member, place)).collect();
            for outcome in join_all(plans).await {
                outcome.map(drop).or_else(|error| if error.is_transient() { Ok(()) } else { Err(error) })?;
            }
        }
        gather(join_all(members.iter().map(|(member, place)| session.run_member(member, place))).await)
    }

    async fn name_of(&self, member: &Member) -> Result<String> {
        match member {
            Member::Table(fill) => {
                if fill.spec().is_none() {
                    self.required(&fill.sink).await.map_err(|error| error.at(fill.name.span()))?;
                }
                Ok(self.target(fill).await?.pipeline_names(&fill.sink).0)
            }
            Member::Database(own) => Ok(format!("{}.*", own.name.last)),
        }
    }

    async fn run_member(&self, member: &Member, place: &Place) -> Result<Option<Rows>> {
        let outcome = match member {
            Member::Table(fill) => self.fill(Fill::clone(fill), place).await,
            Member::Database(own) => self.mirror_database(MirrorDatabase::clone(own), place).await,
        };
        outcome.map_err(|error| place.locate(error))
    }
}
