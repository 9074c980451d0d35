//! How far a pipeline has read: a position for each split, which is a file, a partition or the like.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Error, Result};

/// Names a physical source, whichever catalog or pattern led to it. It starts with its connector's prefix.
pub type SplitId = String;

pub type Progress = BTreeMap<SplitId, Arc<Position>>;

/// The splits that moved. `None` forgets a split, as when its file has been renamed.
pub type Advance = BTreeMap<SplitId, Option<Arc<Position>>>;

/// Where reading a split resumes. Only the connector that made it looks inside `state`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// The source table, for people.
    pub table: String,
    /// The position, for people.
    pub label: String,
    /// It lies inside a snapshot, so the rows so far are not what the source ever held.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_partial: bool,
    version: u32,
    state: String,
}

impl Position {
    pub fn new(table: String, label: String, version: u32, state: &impl Serialize) -> Result<Arc<Self>> {
        let state = serde_json::to_string(state).map_err(Error::internal)?;
        Ok(Arc::new(Self { table, label, is_partial: false, version, state }))
    }

    pub fn partial(self: Arc<Self>, is_partial: bool) -> Arc<Self> {
        Arc::new(Self { is_partial, ..Arc::unwrap_or_clone(self) })
    }

    /// The connector's state, unless it is newer than `known_version`.
    pub fn state<T: DeserializeOwned>(&self, known_version: u32) -> Result<T> {
        let what = format!("the stored position of `{}`", self.table);
        if self.version > known_version {
            return Err(Error::newer_format(what, self.version, known_version));
        }
        serde_json::from_str(&self.state).map_err(|cause| Error::new(format!("{what} is damaged: {cause}")))
    }
}

/// The source table whose snapshot is under way, if there is one.
pub fn unfinished_snapshot(progress: &Progress) -> Option<&str> {
    progress.values().find(|position| position.is_partial).map(|position| &*position.table)
}

pub fn apply(progress: &mut Progress, advance: &Advance) {
    for (split, position) in advance {
        match position {
            Some(position) => progress.insert(split.clone(), Arc::clone(position)),
            None => progress.remove(split),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_position_from_a_later_release_is_refused() {
        let position = Position::new("db.t".into(), "offset 7".into(), 2, &7).unwrap();
        assert_eq!(position.state::<u64>(2).unwrap(), 7);
        assert!(position.state::<u64>(1).unwrap_err().to_string().contains("upgrade Freshet"));
    }
}
