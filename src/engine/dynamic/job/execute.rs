//! Computes a refresh's rows and state, and writes their files.

use arrow::{array::RecordBatch, datatypes::Fields};
use freshet_api::{
    Error, Result,
    sink::{StagedFile, Writer},
    types::Zone,
};
use freshet_storage::{COMPRESSION, Compression, partition, write::FileWriter};
use freshet_table::Table;
use futures::TryStreamExt;

use super::{Job, Target, decide::Decision};
use crate::{
    cluster::{Destination, Remote, Shape},
    dynamic::{
        commit::{Idle, Removal, Update},
        ledger::{Kept, Ledger},
        modes::Mode,
        scope::{Partitioning, Scope, state_folder, state_store},
    },
    engine::{dynamic::bind::zone_of, inspect::show::spec_of},
    incremental::{Evaluation, Relation, Runner, State, weights},
    query::as_stored,
};

/// What is to become of the scope's rows.
struct Output {
    added: Option<Relation>,
    removal: Removal,
}

impl Job {
    /// `None` if there is nothing to commit.
    pub(super) async fn compute(
        &mut self,
        table: &Table,
        ledger: &Ledger,
        decision: &Decision,
    ) -> Result<Option<Update>> {
        let mut runner = Runner::new(decision.bound.planner.context.state());
        if let Some(cluster) = &self.request.resource.cluster {
            runner.cluster = Some(Remote::connect(cluster).await?);
        }
        let update = self.compute_with(&mut runner, table, ledger, decision).await;
        self.run.rows_read += runner.rows_read();
        update
    }

    async fn compute_with(
        &mut self,
        runner: &mut Runner,
        table: &Table,
        ledger: &Ledger,
        decision: &Decision,
    ) -> Result<Option<Update>> {
        let Decision { bound, root, sources, .. } = decision;
        let (earlier, zone) =
            (ledger.entry(&self.key).filter(|_| decision.reason.is_none()), zone_of(&self.definition)?);
        let files = earlier.map(|entry| entry.state.clone()).unwrap_or_default();
        let shared_at = runner.cluster.as_ref().map(|_| table.address().join(&state_folder(&self.key)));
        let state = State { shared_at, ..State::new(state_store(table, &self.key), files) };
        let is_list = self.request.target == Target::PartitionList;
        let whole = |rows| Output { added: Some(rows), removal: if is_list { Removal::Nothing } else { Removal::All } };
        let (runner, mut evaluation, output) = match (root, earlier) {
            (None, _) => (&*runner, None, whole(Relation::Planned(decision.optimized.clone()))),
            (Some(root), None) => {
                let evaluation = Evaluation::from_scratch(root, sources, state, runner).await?;
                let rows = evaluation.result(root).await?;
                (evaluation.runner, Some(evaluation), whole(rows))
            }
            (Some(root), Some(_)) => {
                let mut evaluation = Evaluation::resume(root, sources, state, runner);
                let (change, runner) = (evaluation.change(root).await?, evaluation.runner);
                let output = match change {
                    _ if is_list => whole(evaluation.result(root).await?),
                    None => Output { added: None, removal: Removal::Nothing },
                    Some(change) if !change.removes => Output { added: Some(change.rows), removal: Removal::Nothing },
                    Some(change) => netted(change.rows.hold(runner).await?, &bound.columns, &zone)?,
                };
                (runner, Some(evaluation), output)
            }
        };
        let compression = freshet_storage::compression(&spec_of(&table.definition()).options)?;
        let state = async {
            match &mut evaluation {
                Some(evaluation) => evaluation.store().await,
                None => Ok(()),
            }
        };
        let (state, files) = futures::join!(state, self.take(output.added, runner, table, &bound.columns, compression));
        let (mut entry, files) = (decision.entry.clone(), state.and(files)?);
        if let Some((mut evaluation, root)) = evaluation.zip(root.as_ref()) {
            evaluation.settle_indexes(self.definition.settings()?.indexing).await?;
            if let Some(rows) = evaluation.rescanned(root).await? {
                self.run.mode = Some(Mode::Full);
                self.run.reason = Some(format!("following the change took a scan of all {rows} rows of the sources"));
            }
            entry.state = evaluation.into_files();
        }
        self.run.rows_inserted = files.iter().map(|file| file.rows).sum();
        let keeps_rows = files.is_empty() && matches!(output.removal, Removal::Nothing);
        let stands =
            earlier.filter(|earlier| keeps_rows && (&earlier.state, earlier.fixed) == (&entry.state, entry.fixed));
        if let Some(earlier) = stands.filter(|_| !self.is_manual() && self.key != Scope::default().key()) {
            self.idle = Some(Idle { key: self.key.clone(), earlier: earlier.clone(), next: entry });
            return Ok(None);
        }
        // A manual refresh makes its partition active anew.
        let is_same = stands.is_some_and(|earlier| earlier.sources == entry.sources && self.scope.0.is_empty());
        if is_same || (keeps_rows && root.is_none()) {
            return Ok(None);
        }
        let columns = if is_list { table.columns().clone() } else { bound.columns.clone() };
        let (key, based_on) = (self.key.clone(), Update::basis(ledger, &self.key, &self.scope));
        let parallelism = self.request.resource.parallelism;
        let (revision, epoch, removal) = (self.definition.revision, self.definition.epoch, output.removal);
        let kept = Kept { query: entry.query.clone(), revision, epoch, source_columns: bound.source_columns.clone() };
        Ok(Some(Update { key, entry, kept, based_on, removal, files, columns, compression, parallelism }))
    }

    /// Writes the rows, or for the list of partitions, notes them.
    async fn take(
        &mut self,
        rows: Option<Relation>,
        runner: &Runner,
        table: &Table,
        columns: &Fields,
        compression: Compression,
    ) -> Result<Vec<StagedFile>> {
        let Some(rows) = rows else { return Ok(Vec::new()) };
        let definition = freshet_table::Definition { columns: columns.clone(), ..table.definition() };
        let (partitioning, zone) = (Partitioning::of(&definition), zone_of(&self.definition)?);
        if self.request.target == Target::PartitionList {
            self.listed.clear();
            let mut rows = rows.stream(runner).await?;
            while let Some(batch) = rows.try_next().await? {
                let batch = as_stored(&batch, &partitioning.0.clone().into(), &zone)?;
                for row in 0..batch.num_rows() {
                    let values = batch.columns().iter().map(|values| partition::text(values, row));
                    self.listed.push(Scope(values.collect::<Result<_>>()?));
                }
            }
            return Ok(Vec::new());
        }
        let files = if runner.cluster.is_some() {
            let compression = definition.parsed_options().text(&COMPRESSION)?;
            let shape =
                Shape::Table { partition_by: definition.partition_by, zone: zone.name.to_string(), compression };
            let to = Destination { address: table.address().clone(), columns: columns.clone(), shape };
            runner.write_there(&rows.plan()?, to).await?
        } else {
            let memory = self.session.shared.supervisor.memory.per_writer();
            let (mut writer, mut rows) =
                (FileWriter::new(table.layout(compression), memory), rows.stream(runner).await?);
            while let Some(batch) = rows.try_next().await? {
                if batch.num_rows() > 0 {
                    writer.write(as_stored(&batch, columns, &zone)?).await?;
                }
            }
            writer.finish().await?
        };
        for file in &files {
            let own = partitioning.scope_of_file(&file.partition)?;
            if !self.scope.contains(&own) {
                table.discard(&files).await;
                let own = partitioning.show(&own).unwrap_or_default();
                return Err(Error::new(format!("the query gives rows outside this partition, in ({own})"))
                    .hint("nothing has changed; SET the parameters so that it gives only the partition's rows"));
            }
        }
        partition::warn_about(table.name(), &files);
        Ok(files)
    }
}

/// Rows are compared as they are stored, since that is how the removed ones are found.
fn netted(change: RecordBatch, columns: &Fields, zone: &Zone) -> Result<Output> {
    let side = |change: &RecordBatch, weight| as_stored(&weights::side(change, weight)?, columns, zone);
    let change = weights::net(change)?;
    let change = weights::difference(&side(&change, 1)?, &side(&change, -1)?)?;
    let (added, removed) = (weights::side(&change, 1)?, weights::side(&change, -1)?);
    let removal = if removed.num_rows() == 0 { Removal::Nothing } else { Removal::Rows(removed) };
    Ok(Output { added: (added.num_rows() > 0).then_some(Relation::Held(added)), removal })
}
