//! The instants in `.hoodie`, each with a file for every state that it has reached.

use std::{collections::BTreeMap, time::Duration};

use chrono::{DateTime, NaiveDateTime, Utc};
use freshet_api::Result;
use freshet_storage::{Store, store_error};
use object_store::ObjectMeta;

pub const COMMIT: &str = "commit";
pub const DELTA_COMMIT: &str = "deltacommit";
pub const REPLACE_COMMIT: &str = "replacecommit";
pub const COMPACTION: &str = "compaction";
pub const CLEAN: &str = "clean";
pub const ROLLBACK: &str = "rollback";

const LAYOUT: &str = "%Y%m%d%H%M%S%3f";

pub fn is_instant(text: &str) -> bool {
    matches!(text.len(), 14 | 17) && text.bytes().all(|byte| byte.is_ascii_digit())
}

pub fn millis(instant: &str) -> i64 {
    NaiveDateTime::parse_from_str(&format!("{instant:0<17}"), LAYOUT).map_or(0, |at| at.and_utc().timestamp_millis())
}

pub fn age(instant: &str) -> Duration {
    Duration::from_millis((Utc::now().timestamp_millis() - millis(instant)).max(0) as u64)
}

/// Now, unless the clock is behind `last`.
pub fn instant_after(last: &str) -> String {
    let millis = Utc::now().timestamp_millis().max(millis(last) + 1);
    DateTime::from_timestamp_millis(millis).unwrap_or_default().format(LAYOUT).to_string()
}

/// The paths of an instant's files: requested, inflight and completed.
pub fn paths(instant: &str, action: &str) -> [String; 3] {
    let inflight = if action == COMMIT { "inflight".into() } else { format!("{action}.inflight") };
    let completed = if action == COMPACTION { COMMIT } else { action };
    [format!("{action}.requested"), inflight, completed.into()].map(|ending| format!(".hoodie/{instant}.{ending}"))
}

#[derive(Clone, Default)]
pub struct Instant {
    /// The one that it was completed as, if it was.
    pub action: String,
    pub completed: Option<String>,
    pub earlier_states: Vec<String>,
}

impl Instant {
    pub fn is_commit(&self) -> bool {
        self.completed.is_some() && [COMMIT, DELTA_COMMIT, REPLACE_COMMIT].contains(&&*self.action)
    }
}

pub struct Timeline {
    pub properties: ObjectMeta,
    pub instants: BTreeMap<String, Instant>,
}

impl Timeline {
    /// `None` if there is no table.
    pub async fn list(store: &Store) -> Result<Option<Self>> {
        let listed = store.list_with_delimiter(Some(&".hoodie".into())).await;
        let (mut properties, mut instants) = (None, BTreeMap::<_, Instant>::new());
        for file in listed.map_err(|cause| store_error("list a Hudi timeline", &cause))?.objects {
            let path = file.location.to_string();
            match file.location.filename().and_then(|name| name.split_once('.')).filter(|(time, _)| is_instant(time)) {
                Some((time, ending)) => {
                    let instant = instants.entry(time.to_owned()).or_default();
                    let (action, is_completed) = match ending.split_once('.') {
                        Some((action, _)) => (action, false),
                        None if ending == "inflight" => (COMMIT, false),
                        None => (ending, true),
                    };
                    // A savepoint shares its time with a commit.
                    if action == "savepoint" {
                        instants.insert(
                            format!("{time}.{action}"),
                            Instant { action: action.into(), completed: Some(path), earlier_states: Vec::new() },
                        );
                        continue;
                    }
                    if instant.completed.is_none() {
                        instant.action = action.into();
                    }
                    if is_completed { instant.completed = Some(path) } else { instant.earlier_states.push(path) }
                }
                None if path == crate::PROPERTIES => properties = Some(file),
                None => {}
            }
        }
        instants.retain(|_, instant| !instant.action.is_empty());
        Ok(properties.map(|properties| Self { properties, instants }))
    }

    /// The time and the path of each completed commit, in their order.
    pub fn commits(&self) -> impl DoubleEndedIterator<Item = (&String, &String)> {
        let commits = self.instants.iter().filter(|(_, instant)| instant.is_commit());
        commits.filter_map(|(time, instant)| Some((time, instant.completed.as_ref()?)))
    }

    /// Empty if there is none.
    pub fn last_commit(&self) -> String {
        self.commits().next_back().map(|(time, _)| time.clone()).unwrap_or_default()
    }

    pub fn pending(&self) -> impl Iterator<Item = (&String, &Instant)> {
        self.instants.iter().filter(|(_, instant)| instant.completed.is_none())
    }

    /// What another engine has left there that rules out our writing.
    pub fn obstacle(&self) -> Option<String> {
        let known = [COMMIT, DELTA_COMMIT, REPLACE_COMMIT, COMPACTION, CLEAN, ROLLBACK];
        let unknown = self.instants.values().find(|instant| !known.contains(&&*instant.action))?;
        Some(format!("an instant of the kind `{}`", unknown.action))
    }
}
