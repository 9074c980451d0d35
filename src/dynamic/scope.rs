//! The part of a table that one refresh replaces: the values of its first few partition columns.

use std::{
    collections::BTreeMap,
    fs::{self, File, TryLockError},
    path::Path,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use arrow::{
    array::{ArrayRef, StringArray},
    datatypes::{DataType, FieldRef, Fields},
};
use datafusion::{
    common::{ScalarValue, tree_node::TreeNode},
    logical_expr::{Expr, LogicalPlan, lit},
};
use freshet_api::{
    Error, Result,
    types::{self, Zone, convert},
};
use freshet_storage::{Store, network, partition};
use freshet_table::{Definition, REFRESH_FOLDER, Table};
use object_store::prefix::PrefixStore;
use serde::{Deserialize, Serialize};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    pipeline::note::digest,
    query::{
        Planner, column, equalities, explain,
        parameters::{self, Arguments},
    },
    sql::ast::{PartitionColumn, quote_string},
};

const HEARTBEAT: Duration = Duration::from_secs(1);
/// The holder of a lock who has been silent for this long is paused, and is not waited for.
const SILENCE: Duration = Duration::from_secs(10);
/// For a new holder to give its first sign.
const FIRST_SIGN: Duration = Duration::from_millis(200);

/// Each value is spelled as we write it in the log. The whole table has none.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Scope(pub Vec<Option<String>>);

/// A table's partition columns, in their order.
pub struct Partitioning(pub Vec<FieldRef>);

/// A partition's value as a statement gives it.
pub fn typed(text: Option<&str>, data_type: &DataType, zone: &Zone) -> Result<ArrayRef, String> {
    convert::array(&(Arc::new(StringArray::from(vec![text])) as ArrayRef), data_type, zone)
}

fn literal(column: &FieldRef, value: &Option<String>) -> Result<Expr> {
    let value = partition::parse(value.as_deref(), column.data_type(), 1)?;
    ScalarValue::try_from_array(&value, 0).map(lit).map_err(explain)
}

impl Partitioning {
    pub fn of(table: &Definition) -> Self {
        Self(table.partition_by.iter().filter_map(|name| Some(types::find(&table.columns, name)?.1.clone())).collect())
    }

    /// Those of `table` once it has other columns. A value must keep its spelling, by which its partition is known.
    pub fn under(table: &Definition, columns: &Fields) -> Result<Self> {
        let new = |old: &FieldRef| {
            let is_alike =
                |new: &DataType| new == old.data_type() || (new.is_integer() && old.data_type().is_integer());
            let found = types::find(columns, old.name()).filter(|(_, new)| is_alike(new.data_type()));
            found.map(|(_, new)| Arc::clone(new)).ok_or_else(|| {
                let (name, data_type) = (old.name(), types::name(old.data_type()));
                Error::new(format!("the query does not give the partition column `{name}` as {data_type}"))
                    .hint("CAST it to that type, or drop the table and create it anew")
            })
        };
        Self::of(table).0.iter().map(new).collect::<Result<_>>().map(Self)
    }

    pub fn scope_of_clause(&self, clause: Option<&[PartitionColumn]>, zone: &Zone) -> Result<Scope> {
        let names: Vec<_> = self.0.iter().map(|field| field.name().as_str()).collect();
        let rule =
            || format!("name the columns ({}) from the first on, in this order, each with its value", names.join(", "));
        let clause = match (clause, names.first()) {
            (None, None) => return Ok(Scope::default()),
            (Some(_), None) => return Err(Error::new("the table has no partitions").hint("leave PARTITION out")),
            (None | Some([]), Some(first)) => {
                return Err(Error::new("the table is partitioned, so a refresh needs a PARTITION clause")
                    .hint(format!("add PARTITION ({first} = ..)")));
            }
            (Some(clause), Some(_)) => clause,
        };
        let value = |(index, PartitionColumn { name, value }): (usize, &PartitionColumn)| {
            let Some(field) = self.0.get(index).filter(|field| name.is(field.name())) else {
                return Err(Error::new(format!("`{name}` is not the next partition column"))
                    .hint(rule())
                    .at(name.span));
            };
            let text = value
                .as_ref()
                .ok_or_else(|| Error::new(format!("`{name}` has no value")).hint(rule()).at(name.span))?;
            let value = typed(text.as_deref(), field.data_type(), zone);
            partition::text(
                &value.map_err(|why| Error::new(why).context(format_args!("column `{name}`")).at(name.span))?,
                0,
            )
        };
        clause.iter().enumerate().map(value).collect::<Result<_>>().map(Scope)
    }

    /// The one partition that a file is in. Other writers spell some values in their own way.
    pub fn scope_of_file(&self, values: &BTreeMap<String, Option<String>>) -> Result<Scope> {
        self.0
            .iter()
            .map(|field| partition::text(&partition::value_of(values, field)?, 0))
            .collect::<Result<_>>()
            .map(Scope)
    }

    /// As in a PARTITION clause, or `None` for the whole table.
    pub fn show(&self, scope: &Scope) -> Option<String> {
        let show = |(field, value): (&FieldRef, &Option<String>)| {
            let is_bare = field.data_type().is_numeric() || *field.data_type() == DataType::Boolean;
            let value =
                value.as_ref().map_or("NULL".into(), |text| if is_bare { text.clone() } else { quote_string(text) });
            format!("{} = {value}", types::quote_name(field.name()))
        };
        (!scope.0.is_empty()).then(|| self.0.iter().zip(&scope.0).map(show).collect::<Vec<_>>().join(", "))
    }

    /// Is true for exactly the rows under `scope`.
    pub fn condition(&self, scope: &Scope) -> Result<Expr> {
        let equal = |(field, value): (&FieldRef, &Option<String>)| match value {
            Some(_) => Ok(column(field.name()).eq(literal(field, value)?)),
            None => Ok(column(field.name()).is_null()),
        };
        let conditions = self.0.iter().zip(&scope.0).map(equal).collect::<Result<Vec<_>>>()?;
        Ok(conditions.into_iter().reduce(Expr::and).unwrap_or(lit(true)))
    }

    /// Fails where `plan`, which is not optimized, equates a partition column with a parameter of another value.
    pub fn check_arguments(
        &self,
        scope: &Scope,
        (planner, plan): (&Planner, &LogicalPlan),
        arguments: &Arguments,
    ) -> Result<()> {
        for (field, named) in self.0.iter().zip(&scope.0) {
            let Some(position) = plan.schema().index_of_column_by_name(None, field.name()) else { continue };
            let Some(demand) = equalities::demand(plan, position, &literal(field, named)?) else { continue };
            let is_read = |key: &String| demand.exists(|part| Ok(parameters::key_of(part).as_ref() == Some(key)));
            if let Some((key, text)) = arguments.iter().find(|(key, _)| is_read(key).unwrap_or(false))
                && planner.is_false(demand.clone())
            {
                let (name, partition) = (field.name(), self.show(scope).unwrap_or_default());
                return Err(Error::new(format!(
                    "the query equates `{name}` with the parameter '{key}', which is {}, but the partition is ({partition})",
                    quote_string(text)
                ))
                .hint(format!("SET {key} to the partition's value")));
            }
        }
        Ok(())
    }
}

impl Scope {
    pub fn key(&self) -> String {
        serde_json::json!(self.0).to_string()
    }

    pub fn contains(&self, other: &Self) -> bool {
        other.0.starts_with(&self.0)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.contains(other) || other.contains(self)
    }

    /// Waits until no refresh of an overlapping scope runs, in any process, and keeps them out.
    pub async fn lock(&self, table: &Table) -> Result<Vec<Lock>> {
        let mut locks = Vec::new();
        for depth in 0..=self.0.len() {
            locks.push(lock(table, &Self(self.0[..depth].to_vec()).key(), depth < self.0.len()).await?);
        }
        Ok(locks)
    }
}

/// Where the state of the ledger's entry with this key lies.
pub fn state_store(table: &Table, key: &str) -> Store {
    Arc::new(PrefixStore::new(Arc::clone(table.store()), state_folder(key)))
}

/// Within its table.
pub fn state_folder(key: &str) -> String {
    format!("{REFRESH_FOLDER}/state/{}", digest(key))
}

pub struct Lock {
    file: Arc<File>,
    _heartbeat: Option<AbortOnDropHandle<()>>,
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = self.file.unlock();
    }
}

/// For a lock that only saves work, since a commit checks what it rests on. A paused holder is passed over.
pub async fn lock(table: &Table, key: &str, is_shared: bool) -> Result<Lock> {
    lock_unless_silent(table, key, is_shared, SILENCE).await
}

/// For a change that nothing else guards.
pub async fn lock_firmly(table: &Table, key: &str) -> Result<Lock> {
    lock_unless_silent(table, key, false, Duration::MAX).await
}

async fn lock_unless_silent(table: &Table, key: &str, is_shared: bool, silence: Duration) -> Result<Lock> {
    let own = table.folder().join(REFRESH_FOLDER);
    let path = own.join("locks").join(digest(key));
    let failed = |cause| Error::io(format_args!("lock `{}`", path.display()), &cause);
    // The table's own folder is not made, so that a dropped table stays gone.
    [&own, &own.join("locks")].map(Path::new).iter().for_each(|folder| drop(fs::create_dir(folder)));
    let (file, since) =
        (Arc::new(File::options().append(true).create(true).open(&path).map_err(failed)?), Instant::now());
    let is_silent = || {
        let age = file.metadata().and_then(|about| about.modified()).ok().and_then(|at| at.elapsed().ok());
        since.elapsed() > FIRST_SIGN && age.is_some_and(|age| age > silence)
    };
    loop {
        match if is_shared { file.try_lock_shared() } else { file.try_lock() } {
            Ok(()) => break,
            Err(TryLockError::WouldBlock) if is_silent() => return Ok(Lock { file, _heartbeat: None }),
            Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(5)).await,
            Err(TryLockError::Error(cause)) => return Err(failed(cause)),
        }
    }
    let (beating, _) = (Arc::clone(&file), file.set_modified(SystemTime::now()));
    // On threads that no refresh keeps busy.
    let heartbeat = network::runtime()?.spawn(async move {
        loop {
            tokio::time::sleep(HEARTBEAT).await;
            let _ = beating.set_modified(SystemTime::now());
        }
    });
    Ok(Lock { file, _heartbeat: Some(AbortOnDropHandle::new(heartbeat)) })
}
