//! Runs the plans of one refresh on a cluster.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use arrow::array::RecordBatch;
use datafusion::{
    common::{
        ScalarValue,
        tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion},
    },
    execution::{SessionState, memory_pool::MemoryConsumer},
    logical_expr::{Expr, LogicalPlan, lit},
    physical_plan::{
        ExecutionPlanProperties, StatisticsArgs, StatisticsContext, coalesce_partitions::CoalescePartitionsExec,
        execute_stream,
    },
};
use freshet_api::{Error, Result, sink::StagedFile};
use freshet_storage::{exact_path, store_error};
use freshet_table::Batches;
use futures::{FutureExt, StreamExt, TryStreamExt, future::BoxFuture};
use object_store::ObjectStoreExt;

use super::{
    Cluster, Destination,
    chore::{Chore, ChoreExec, Kind, piece_columns, pieces_in},
    client::{Connection, Submission},
    failure::SHARED_DISK,
    prepare::{self, Draft, Plan},
    windows,
    wire::{Columns, from_json},
    writing::Writing,
};
use crate::{
    incremental::{plans, weights},
    query::explain,
};

/// Fewer rows than this are written by one task, so that they make one file.
const FEW_ROWS: usize = 500_000;

pub struct Remote {
    cluster: Cluster,
    connection: Connection,
    rows_read: AtomicU64,
}

/// Counts the rows against the session's memory while they come in.
async fn collect(mut batches: Batches, session: &SessionState) -> Result<Vec<RecordBatch>> {
    let (memory, mut held) = (MemoryConsumer::new("cluster").register(&session.runtime_env().memory_pool), Vec::new());
    while let Some(rows) = batches.try_next().await? {
        memory.try_grow(weights::size_of_rows(&rows)?).map_err(explain)?;
        held.push(rows);
    }
    Ok(held)
}

fn run_here(plan: Plan, session: &SessionState) -> Result<Batches> {
    Ok(execute_stream(plan, session.task_ctx()).map_err(explain)?.map_err(explain).boxed())
}

impl Remote {
    pub async fn connect(cluster: &Cluster) -> Result<Self> {
        let connection = Connection::open(&cluster.scheduler).await?;
        Ok(Self { cluster: cluster.clone(), connection, rows_read: AtomicU64::new(0) })
    }

    /// The rows that executors have decoded from the sources.
    pub fn rows_read(&self) -> u64 {
        self.rows_read.load(Ordering::Relaxed)
    }

    /// A plan that only combines rows which this process holds is not worth sending.
    pub fn rows<'a>(&'a self, plan: &'a LogicalPlan, session: &'a SessionState) -> BoxFuture<'a, Result<Batches>> {
        async move {
            let Draft { plan, session } = self.draft(plan, session).await?;
            if !prepare::reads_files(&plan) {
                return run_here(prepare::optimize(plan, &session)?, &session);
            }
            let rows = self.run(&prepare::settle(self.optimize(plan, &session).await?)?, &session).await?;
            Ok(futures::stream::iter(rows).map(Ok).boxed())
        }
        .boxed()
    }

    pub async fn write(&self, plan: &LogicalPlan, session: &SessionState, to: Destination) -> Result<Vec<StagedFile>> {
        let Draft { plan, session } = self.draft(plan, session).await?;
        let mut plan = self.optimize(plan, &session).await?;
        let statistics = StatisticsContext::new().compute(plan.as_ref(), &StatisticsArgs::new());
        let is_small = statistics.is_ok_and(|all| all.num_rows.get_value().is_some_and(|rows| *rows < FEW_ROWS));
        if is_small && plan.output_partitioning().partition_count() > 1 {
            plan = Arc::new(CoalescePartitionsExec::new(plan));
        }
        let address = to.address.send(self.cluster.is_named_by_client).await?;
        let kind = Kind::Write(Arc::new(Writing { address, columns: Columns(to.columns), shape: to.shape }));
        let chore = Arc::new(Chore { columns: Columns(piece_columns()), kind });
        let pieces = self.run(&(Arc::new(ChoreExec::new(chore, prepare::settle(plan)?)) as _), &session).await?;
        let files = pieces.iter().flat_map(pieces_in).map(from_json).collect::<Result<Vec<StagedFile>>>()?;
        // An executor that does not share our disk would have written to its own.
        let store = to.address.open()?;
        for some in files.chunks(16) {
            futures::future::try_join_all(some.iter().map(|file| check_arrival(&store, file))).await?;
        }
        Ok(files)
    }

    async fn draft(&self, plan: &LogicalPlan, session: &SessionState) -> Result<Draft> {
        let plan = prepare::rewrite(self.without_subqueries(plan, session).await?, windows::make_sendable)?;
        prepare::draft(&plan, session, &self.cluster).await
    }

    /// The tasks of a job cannot share a subquery's value, so each is a job of its own first.
    async fn without_subqueries(&self, plan: &LogicalPlan, session: &SessionState) -> Result<LogicalPlan> {
        let (mut subqueries, mut values) = (Vec::new(), HashMap::new());
        let mut note = |part: &Expr| {
            subqueries.extend(if let Expr::ScalarSubquery(own) = part { Some(own.clone()) } else { None });
            Ok(TreeNodeRecursion::Continue)
        };
        plan.apply(|node| node.apply_expressions(|whole| whole.apply(&mut note))).map_err(explain)?;
        for own in subqueries {
            let first_two = plans::limit(LogicalPlan::clone(&own.subquery), 2)?;
            let mut batches: Vec<_> = self.rows(&first_two, session).await?.try_collect().await?;
            batches.retain(|rows| rows.num_rows() > 0);
            let value = match &batches[..] {
                [] => ScalarValue::try_from(own.subquery.schema().field(0).data_type()),
                [rows] if rows.num_rows() == 1 => ScalarValue::try_from_array(rows.column(0), 0),
                _ => return Err(Error::new("a subquery that stands for one value gives more than one row")),
            };
            values.insert(Arc::as_ptr(&own.subquery) as usize, value.map_err(explain)?);
        }
        prepare::rewrite(plan.clone(), |part| match &part {
            Expr::ScalarSubquery(own) if let Some(value) = values.get(&(Arc::as_ptr(&own.subquery) as usize)) => {
                Ok(Transformed::yes(lit(value.clone())))
            }
            _ => Ok(Transformed::no(part)),
        })
    }

    /// First puts into the plan the rows that executors cannot fetch.
    async fn optimize(&self, plan: Plan, session: &SessionState) -> Result<Plan> {
        let mut carried = Vec::new();
        for leaf in prepare::local_leaves(&plan)? {
            let batches = collect(run_here(Arc::clone(&leaf), session)?, session).await?;
            carried.push((prepare::carrying(&leaf, &batches, session.config().target_partitions())?, leaf));
        }
        let replace = |node: Plan| match carried.iter().find(|(_, leaf)| Arc::ptr_eq(leaf, &node)) {
            Some((sent, _)) => Ok(Transformed::yes(Arc::clone(sent))),
            None => Ok(Transformed::no(node)),
        };
        prepare::optimize(plan.transform_up(replace).data().map_err(explain)?, session)
    }

    async fn run(&self, plan: &Plan, session: &SessionState) -> Result<Vec<RecordBatch>> {
        let submission = Submission { plan: prepare::encode(plan, session)?, config: session.config() };
        let (rows, read) = self.connection.run(&submission, |batches| collect(batches, session).boxed()).await?;
        self.rows_read.fetch_add(read, Ordering::Relaxed);
        Ok(rows)
    }
}

async fn check_arrival(store: &freshet_storage::Store, file: &StagedFile) -> Result<()> {
    match store.head(&exact_path(&file.path)?).await {
        Ok(found) if found.size == file.size => Ok(()),
        Ok(_) | Err(object_store::Error::NotFound { .. }) => {
            Err(Error::new(format!("an executor has written `{}`, and it is not here", file.path)).hint(SHARED_DISK))
        }
        Err(cause) => Err(store_error("look for a new data file", &cause)),
    }
}
