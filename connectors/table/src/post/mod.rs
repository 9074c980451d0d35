//! Which of several daemons does a job that takes only one. Correct results never depend on it: commits are fenced.
//!
//! A post is held in numbered *terms*, each a file that only one process can create. The holder of the latest keeps
//! changing its file. Another begins the next term once that holder is gone, or has been silent for a while. No two
//! clocks are compared.

mod bucket;
mod folder;
mod tenure;

use std::{
    path::Path,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use freshet_api::Result;
use freshet_storage::digest;
use tokio::sync::Mutex;

pub use self::tenure::Tenure;
use self::{bucket::Bucket, folder::Folder, tenure::Seat};
use crate::Table;

const POSTS: &str = "_posts";
const SILENCE: Duration = Duration::from_secs(10);

/// The latest term, as someone other than its holder sees it.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Term {
    number: u64,
    /// Changes while its holder runs. `None` once that is known to be gone.
    pulse: Option<u128>,
}

pub struct Post {
    /// For a table in a bucket, this only shows whether a holder on this machine still lives.
    folder: Folder,
    bucket: Option<Bucket>,
    watch: Mutex<Watch>,
}

#[derive(Default)]
struct Watch {
    /// What was last seen, and when.
    last: Option<(Term, Instant)>,
    silence: Duration,
    tenure: Weak<Tenure>,
}

fn place_of(name: &str) -> String {
    format!("{POSTS}/{:016x}", digest::of_name(name))
}

impl Table {
    /// The post of the job that writes this table under `name`.
    pub fn post(&self, name: &str) -> Post {
        let name = format!("{}/{name}", self.id());
        let bucket = self.is_remote().then(|| Bucket::new(self.side_store(), place_of(&name)));
        Post { bucket, ..Post::in_folder(self.folder(), &name) }
    }
}

impl Post {
    pub fn in_folder(folder: &Path, name: &str) -> Self {
        Self { folder: Folder::new(folder.join(place_of(name))), bucket: None, watch: Mutex::default() }
    }

    /// How long to wait between two tries.
    pub fn pause(&self) -> Duration {
        Duration::from_millis(if self.bucket.is_some() { 2000 } else { 500 })
    }

    async fn latest(&self) -> Result<Option<Term>> {
        let local = self.folder.latest()?;
        let Some(bucket) = &self.bucket else { return Ok(local) };
        let has_died = |term: &Term| local == Some(Term { number: term.number, pulse: None });
        Ok(bucket.latest().await?.map(|term| Term { pulse: term.pulse.filter(|_| !has_died(&term)), ..term }))
    }

    /// `None` while another has it, unless the caller `insists`. Those who share this value share one tenure.
    /// Before the post passes from a holder that has been seen at work, `prepare` must succeed.
    pub async fn try_take(
        &self,
        insists: bool,
        prepare: impl Future<Output = Result<()>>,
    ) -> Result<Option<Arc<Tenure>>> {
        let mut watch = self.watch.lock().await;
        if let Some(tenure) = watch.tenure.upgrade().filter(|tenure| !tenure.is_lost()) {
            return Ok(Some(tenure));
        }
        let latest = self.latest().await?;
        let held = latest.filter(|term| term.pulse.is_some());
        if let Some(term) = held {
            watch.silence = match watch.last.replace((term, Instant::now())) {
                // Time in which this process was itself paused or cut off says nothing of the holder.
                Some((last, at)) if last == term => watch.silence + at.elapsed().min(2 * self.pause()),
                _ => Duration::ZERO,
            };
            if watch.silence < SILENCE && !insists {
                return Ok(None);
            }
        }
        if watch.last.is_some() {
            prepare.await?;
        }
        let Some(seat) = self.begin(latest.map_or(1, |term| term.number + 1)).await? else { return Ok(None) };
        let tenure = Arc::new(Tenure::new(seat, held.is_some())?);
        *watch = Watch { tenure: Arc::downgrade(&tenure), ..Watch::default() };
        Ok(Some(tenure))
    }

    /// `None` if another has begun this term, or a later one.
    async fn begin(&self, number: u64) -> Result<Option<Seat>> {
        let Some(bucket) = &self.bucket else { return Ok(self.folder.begin(number)?.map(Seat::Folder)) };
        let Some(term) = bucket.begin(number).await? else { return Ok(None) };
        Ok(Some(Seat::Bucket { term, _sign_of_life: self.folder.begin(number).ok().flatten() }))
    }
}

#[cfg(test)]
mod tests {
    use object_store::memory::InMemory;

    use super::*;

    async fn take(post: &Post, insists: bool) -> Option<Arc<Tenure>> {
        post.try_take(insists, async { Ok(()) }).await.unwrap()
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn a_post_has_one_holder_until_it_is_given_up_or_seized() {
        for store in [None, Some(Arc::new(InMemory::new()))] {
            let folder = std::env::temp_dir().join(uuid::Uuid::new_v4().to_string());
            std::fs::create_dir(&folder).unwrap();
            let [first, second] = [(); 2].map(|()| Post {
                bucket: store.clone().map(|store| Bucket::new(store, place_of("job"))),
                ..Post::in_folder(&folder, "job")
            });
            let tenure = take(&first, false).await.unwrap();
            assert!(take(&second, false).await.is_none());
            assert!(Arc::ptr_eq(&tenure, &take(&first, false).await.unwrap()));
            drop(tenure);

            let inherited = take(&second, false).await.unwrap();
            let seized = take(&first, true).await.unwrap();
            assert_eq!((inherited.is_seized, seized.is_seized), (false, true));
            assert_eq!(inherited.keep(std::future::pending::<()>()).await, None);
            drop(inherited);
            assert_eq!(seized.keep(async { 7 }).await, Some(7));
            assert!(take(&second, false).await.is_none());
            std::fs::remove_dir_all(folder).unwrap();
        }
    }
}
