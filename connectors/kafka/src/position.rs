//! A partition's stored position.

use std::sync::Arc;

use freshet_api::{
    Result,
    progress::{Position, SplitId},
};
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Partition {
    pub topic: String,
    pub number: i32,
}

impl std::fmt::Display for Partition {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "topic {}, partition {}", self.topic, self.number)
    }
}

impl Partition {
    /// The cluster's id is part of it, and not its address, which may change.
    pub fn split(&self, cluster: &str) -> SplitId {
        format!("kafka:{cluster}/{}/{}", self.topic, self.number)
    }

    pub fn from_split(split: &str, cluster: &str) -> Option<Self> {
        let (topic, number) =
            split.strip_prefix("kafka:")?.strip_prefix(cluster)?.strip_prefix('/')?.split_once('/')?;
        Some(Self { topic: topic.into(), number: number.parse().ok()? })
    }
}

/// The id that a broker gives a topic, which a topic created again under the same name does not share.
pub type TopicId = [i64; 2];

/// Which record of a partition this is. One that takes the offset of a lost record comes from a later leader.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct RecordId {
    pub offset: i64,
    pub epoch: Option<i32>,
}

impl RecordId {
    /// Whether the log that has `self` below the position is not the one in which `last` was read last.
    pub fn replaces(self, last: Self) -> bool {
        self.offset >= last.offset && last.epoch.is_some() && self.epoch > last.epoch
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Offset {
    /// The first offset that has not been read.
    pub next: i64,
    /// Brokers before 2.8 have none.
    pub topic_id: Option<TopicId>,
    /// The record that was read last. A reader begins with it, to see that it is still there.
    #[serde(default)]
    pub last: Option<RecordId>,
}

impl Offset {
    pub fn read(position: &Position) -> Result<Self> {
        position.state(VERSION)
    }

    pub fn position(self, topic: &str) -> Result<Arc<Position>> {
        Position::new(crate::table_name(topic).to_string(), format!("offset {}", self.next), VERSION, &self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_position_without_its_last_record_is_read() {
        let stored =
            Position::new("t".into(), String::new(), VERSION, &serde_json::json!({"next": 3, "topic_id": null}));
        let offset = Offset::read(&stored.unwrap()).unwrap();
        assert!(offset.next == 3 && offset.last.is_none());
    }
}
