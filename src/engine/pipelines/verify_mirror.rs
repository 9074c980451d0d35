//! `VERIFY TABLE` of a mirror: its rows against those that its database has now.
//!
//! The two cannot be read at one moment while the source is written to. So a row counts as differing only if it does
//! each time, with the pipeline catching up between the source's read and the table's.

use std::collections::HashMap;

use arrow::datatypes::Fields;
use freshet_api::{
    Error, Result,
    types::{self, Zone},
};
use freshet_storage::digest::{Digest, Digester};

use crate::{
    catalog::{TableRef, pipelines::PipelineEntry},
    engine::{
        Rows, Session,
        fill::Feed,
        inspect::system::{numbers, table, texts},
        resolve::Relation,
        select::{Reading, start},
    },
    pipeline::{
        options::{Behavior, ReadOptions},
        supervisor::presence,
    },
    query::{Planned, conform, relabel},
};

/// Rows are first summed up in this many buckets, so that equal tables take no memory for their rows.
const BUCKETS: usize = 1 << 16;
/// The most rows that are compared one by one at a time.
const ROWS_AT_ONCE: u64 = 2_000_000;
/// How often rows that differ are looked at again while the pipeline runs.
const SECOND_LOOKS: usize = 3;

/// The row of `VERIFY TABLE`, followed by `differs` if it says so.
pub(in crate::engine) fn verdict(counts: [u64; 2], differs: Error) -> Result<Rows> {
    let (rows, is_equal) = ([counts], counts == [0, 0]);
    let row = table([
        ("status", texts(&rows, |_| Some(if is_equal { "ok" } else { "differs" }))),
        ("missing_rows", numbers(&rows, |[missing, _]| Some(*missing))),
        ("extra_rows", numbers(&rows, |[_, extra]| Some(*extra))),
    ])?;
    Ok(Rows::of_batch(row).followed_by(if is_equal { Ok(()) } else { Err(differs) }))
}

fn bucket(digest: &Digest) -> usize {
    digest[0] as usize % BUCKETS
}

/// The digest of each row as the table would store it, given the `names` of its columns there.
async fn digest_all(
    mut rows: Rows,
    names: &[String],
    digester: &Digester,
    zone: &Zone,
    mut take: impl FnMut(Digest),
) -> Result<()> {
    while let Some(batch) = rows.next_batch().await? {
        digester
            .digests(&conform(&relabel(&batch, names)?, digester.columns(), zone)?)?
            .into_iter()
            .for_each(&mut take);
    }
    Ok(())
}

struct Comparison<'a> {
    session: &'a Session,
    sink: &'a TableRef,
    pipelines: Vec<PipelineEntry>,
}

impl Session {
    pub(in crate::engine) async fn verify_mirror(&self, sink: &TableRef) -> Result<Option<Rows>> {
        let mut pipelines = self.warehouse.store.pipelines()?;
        pipelines.retain(|entry| entry.sink.key() == sink.key());
        let mut is_mirror = !pipelines.is_empty();
        for entry in &pipelines {
            is_mirror &=
                !self.internal_of(entry).await?.exists() && self.origin_of(entry).await?.current_rows().is_some();
        }
        if !is_mirror {
            return Err(Error::new(format!("`{sink}` is not a dynamic table, nor the mirror of a database"))
                .hint("only those have something to be compared with"));
        }
        if self.warehouse.is_rehearsal() {
            return Ok(None);
        }
        let comparison = Comparison { session: self, sink, pipelines };
        let hint = match comparison.is_running() {
            true => "ALTER PIPELINE .. RESNAPSHOT copies the source again",
            false => "its pipeline is not running, and may only be behind; if not, ALTER PIPELINE .. RESNAPSHOT",
        };
        verdict(comparison.count().await?, Error::new(format!("`{sink}` differs from its source")).hint(hint)).map(Some)
    }
}

impl Comparison<'_> {
    fn is_running(&self) -> bool {
        self.pipelines.iter().any(|entry| presence::is_running(&self.session.warehouse, entry))
    }

    /// The missing rows, and the extra ones.
    async fn count(&self) -> Result<[u64; 2]> {
        let mut sums = vec![(0u64, 0u64); BUCKETS];
        let add = |digest: Digest, weight: i64| {
            let (sum, count) = &mut sums[bucket(&digest)];
            (*sum, *count) = (sum.wrapping_add(digest[1].wrapping_mul(weight as u64)), *count + 1);
        };
        self.read_both(add).await?;
        let suspects: Vec<_> = sums.into_iter().enumerate().filter(|(_, (sum, _))| *sum != 0).collect();
        let (mut counts, mut suspects) = ([0, 0], suspects.into_iter().peekable());
        while suspects.peek().is_some() {
            let (mut is_suspect, mut rows) = (vec![false; BUCKETS], 0);
            while let Some((bucket, (_, count))) = suspects.next_if(|_| rows < ROWS_AT_ONCE) {
                (is_suspect[bucket], rows) = (true, rows + count);
            }
            let mut differing = self.differences(|digest| is_suspect[bucket(digest)]).await?;
            for _ in 0..SECOND_LOOKS {
                if differing.is_empty() || !self.is_running() {
                    break;
                }
                let again = self.differences(|digest| differing.contains_key(digest)).await?;
                differing.retain(|digest, weight| again.get(digest).is_some_and(|now| now.signum() == weight.signum()));
            }
            differing.into_values().for_each(|weight| counts[usize::from(weight < 0)] += weight.unsigned_abs());
        }
        Ok(counts)
    }

    /// How many more times the source has each of some rows than the table.
    async fn differences(&self, is_wanted: impl Fn(&Digest) -> bool) -> Result<HashMap<Digest, i64>> {
        let mut weights = HashMap::<Digest, i64>::new();
        let add = |digest, weight| {
            if is_wanted(&digest) {
                *weights.entry(digest).or_default() += weight;
            }
        };
        self.read_both(add).await?;
        weights.retain(|_, weight| *weight != 0);
        Ok(weights)
    }

    /// Gives each row of the source with a weight of 1, and then each of the table with -1.
    async fn read_both(&self, mut take: impl FnMut(Digest, i64)) -> Result<()> {
        let (session, mut sides) = (self.session, Vec::new());
        self.catch_up().await?;
        let mut columns = types::relaxed(&self.stored().await?.definition.columns);
        for entry in &self.pipelines {
            let (rows, names, followed) = self.source_rows(entry).await?;
            let shared = columns.iter().filter(|column| types::has_name(&names, column.name()));
            let lacking = followed.iter().filter(|column| types::find(&columns, column.name()).is_none());
            columns = shared.chain(lacking).cloned().collect();
            sides.push((rows, names));
        }
        let (digester, zone) = (Digester::new("", columns), session.settings.zone()?);
        for (rows, names) in sides {
            digest_all(rows, &names, &digester, &zone, |digest| take(digest, 1)).await?;
        }
        self.catch_up().await?;
        let (mut planner, none) = (session.planner()?, Default::default());
        let relation = Relation::Stored(self.sink.clone(), Box::new(session.held(self.stored().await?).await?));
        let plan = session.view(&mut planner, relation, &[], Reading::strict(&none)).await?;
        let (rows, _) = start(&planner, Planned::new(plan, &[]), None).await?;
        let names = rows.columns().to_vec();
        digest_all(rows, &names, &digester, &zone, |digest| take(digest, -1)).await
    }

    async fn catch_up(&self) -> Result<()> {
        for entry in &self.pipelines {
            if presence::is_running(&self.session.warehouse, entry) {
                self.session.wait_for(entry).await?;
            }
        }
        Ok(())
    }

    async fn stored(&self) -> Result<crate::catalog::warehouse::Stored> {
        let stored = self.session.warehouse.open_table(self.sink).await?;
        stored.ok_or_else(|| Error::new(format!("the table `{}` was dropped meanwhile", self.sink)))
    }

    /// What a pipeline's statement gives now, with the table's name for each column. Added columns are left out, since
    /// they may depend on when a row came. Also returns the columns that the table is meant to take on.
    async fn source_rows(&self, entry: &PipelineEntry) -> Result<(Rows, Vec<String>, Fields)> {
        let (session, fill, place) = self.session.recall_fill(entry)?;
        let rows = async {
            let (mut planner, target) = (session.planner()?, session.target(&fill).await?);
            let mut evolves = false;
            let reading = Reading::strict(&target.options);
            let planned = match &fill.from {
                Feed::Table { name, hint, .. } => {
                    let mut source = session.resolve_source(name, hint, &fill).await?;
                    if let Relation::Outside(origin) = &mut source {
                        origin.stored_columns = target.columns.clone();
                        let behavior = ReadOptions::new(&origin.options.overridden_by(&target.options))?.behavior;
                        evolves = behavior != Behavior::Ignore;
                    }
                    Planned::new(session.view(&mut planner, source, &[], reading).await?, &[])
                }
                Feed::Query(query) => {
                    let views =
                        session.views(&mut planner, query, session.resolve_tables(query).await?, reading).await?;
                    planner.plan(query, views, target.filled.is_some()).await?
                }
            };
            let followed = if evolves { types::relaxed(&planned.columns) } else { Fields::empty() };
            let (rows, _) = start(&planner, planned, fill.query()).await?;
            let names = target.filled.unwrap_or_else(|| rows.columns().to_vec());
            Ok::<_, Error>((rows, names, followed))
        };
        rows.await.map_err(|error| place.locate(error))
    }
}
