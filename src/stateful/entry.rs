//! What the last checkpoint of a stateful pipeline rested on. It is stored like a position, in the commit of the rows.

use std::{collections::BTreeMap, time::Duration};

use freshet_api::{
    Result,
    progress::{Advance, Position, Progress},
};
use serde::{Deserialize, Serialize};

use super::arrivals::Arrivals;
use crate::{dynamic::origins::SourceVersion, incremental::StateFiles, sql::ast::SqlType};

const FORMAT: u32 = 1;
const SPLIT: &str = "state:";
/// State is kept for up to this part of its time to live longer.
const EPOCHS_PER_LIFETIME: u32 = 4;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// Digests of the query's text, and of the plan that the state is for.
    pub query: String,
    pub plan: String,
    pub inputs: Vec<Read>,
    pub state: StateFiles,
    /// Those that have not expired, the oldest first.
    pub epochs: Vec<Epoch>,
    /// The number of the latest epoch.
    pub epoch: u64,
    /// If so, the inputs no longer amount to the result.
    pub has_expired: bool,
    /// Whether the sink has other rows too, or cannot be emptied.
    pub is_guest: bool,
    pub written: Option<Written>,
}

/// How far an input has been read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Read {
    #[serde(flatten)]
    pub table: SourceVersion,
    pub arrivals: Arrivals,
    /// The rows that arrived up to this moment have expired.
    pub floor: i64,
}

/// A span of time whose rows and state expire together.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Epoch {
    pub number: u64,
    started_at_micros: i64,
    ended_at_micros: i64,
    /// The last arrival in each input, by its id.
    pub arrivals: BTreeMap<String, i64>,
}

/// Where the state has a copy of the result, by which a guest can take its rows back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Written {
    pub node: usize,
    /// Each with its name there, and in the sink.
    pub columns: Vec<(String, String, SqlType)>,
}

impl Entry {
    pub fn read(progress: &Progress) -> Result<Option<Self>> {
        progress.get(SPLIT).map(|position| position.state(FORMAT)).transpose()
    }

    pub fn is_its_split(split: &str) -> bool {
        split == SPLIT
    }

    /// It takes the place of all the positions that the pipeline had.
    pub fn advance(&self, earlier: &Progress) -> Result<Advance> {
        let own = Position::new("(state)".into(), String::new(), FORMAT, self)?;
        Ok(earlier.keys().map(|split| (split.clone(), None)).chain([(SPLIT.into(), Some(own))]).collect())
    }

    pub fn input(&self, id: &str) -> Option<&Read> {
        self.inputs.iter().find(|read| read.table.id == id)
    }

    /// How many of the epochs have outlived `lifetime`.
    pub fn due_epochs(&self, lifetime: Option<Duration>, now_micros: i64) -> usize {
        let is_due =
            |epoch: &&Epoch| lifetime.is_some_and(|own| epoch.ended_at_micros + own.as_micros() as i64 <= now_micros);
        self.epochs.iter().take_while(is_due).count()
    }

    /// Puts the rows that the inputs have gained into the latest epoch, or into a new one.
    pub fn note_arrivals(&mut self, lifetime: Option<Duration>, now_micros: i64) {
        let length = lifetime.map_or(i64::MAX, |own| (own / EPOCHS_PER_LIFETIME).as_micros() as i64);
        let latest = self.epochs.pop_if(|epoch| now_micros - epoch.started_at_micros < length);
        self.epoch += u64::from(latest.is_none());
        self.epochs.push(Epoch {
            number: self.epoch,
            started_at_micros: latest.map_or(now_micros, |epoch| epoch.started_at_micros),
            ended_at_micros: now_micros,
            arrivals: self.inputs.iter().map(|read| (read.table.id.clone(), read.arrivals.last)).collect(),
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_epoch_expires_a_lifetime_after_its_last_checkpoint() {
        let (mut entry, lifetime) = (Entry::default(), Some(Duration::from_micros(100)));
        [0, 20, 30, 50, 200].into_iter().for_each(|now| entry.note_arrivals(lifetime, now));
        assert_eq!(entry.epochs.iter().map(|epoch| epoch.ended_at_micros).collect::<Vec<_>>(), [20, 50, 200]);
        assert_eq!([119, 120, 150, 300].map(|now| entry.due_epochs(lifetime, now)), [0, 1, 2, 3]);
        assert_eq!(entry.due_epochs(None, i64::MAX), 0);
    }

    #[test]
    fn an_entry_of_a_later_release_is_refused() {
        let position = Position::new("(state)".into(), String::new(), FORMAT + 1, &Entry::default()).unwrap();
        assert!(Entry::read(&[(SPLIT.into(), position)].into()).unwrap_err().to_string().contains("upgrade Freshet"));
    }
}
