//! Several processes that run one pipeline, each on some of its source's splits.
//!
//! The source's own servers deal the splits out. That only saves work: two members may read one split at once, and
//! the sink's commit decides whose rows count.

use std::{collections::BTreeSet, sync::Arc};

use async_trait::async_trait;
use tokio::sync::watch;

use crate::{Result, progress::SplitId};

pub type Splits = Arc<BTreeSet<SplitId>>;

/// Dropping it leaves the group too, without waiting.
#[async_trait]
pub trait Membership: Send + Sync {
    /// What is this member's to read now, which at first is nothing.
    fn share(&self) -> Result<Share>;

    /// Spares the others the wait for this member's time-out.
    async fn leave(self: Box<Self>);
}

/// A split passes to another member once every clone of this is dropped, so its holder has time to commit.
#[derive(Clone)]
pub struct Share {
    pub splits: Splits,
    ending: watch::Receiver<Option<Ending>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The member has another share now.
    Changed,
    /// The group has gone on without the member, so others are reading its splits already.
    Lost,
}

impl Share {
    pub fn new(splits: Splits, ending: watch::Receiver<Option<Ending>>) -> Self {
        Self { splits, ending }
    }

    pub fn is_lost(&self) -> bool {
        *self.ending.borrow() == Some(Ending::Lost)
    }

    pub async fn ended(&mut self) -> Ending {
        self.ending.wait_for(Option::is_some).await.ok().and_then(|ending| *ending).unwrap_or(Ending::Lost)
    }
}
