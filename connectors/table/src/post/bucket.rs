//! A post's terms in a bucket: small objects, each written again by its holder with a rising count.

use freshet_api::{Error, Result};
use freshet_storage::{Store, exact_path, fetch, list_all, remove_all, save, store_error};
use object_store::PutMode;
use serde::{Deserialize, Serialize};

use super::Term;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    /// Tells the object from a rival's, where the reply to its creation was lost.
    #[serde(default)]
    holder: String,
    /// `None` once it is given up.
    #[serde(default)]
    beat: Option<u64>,
}

#[derive(Clone)]
pub struct Bucket {
    store: Store,
    folder: String,
}

pub struct HeldObject {
    bucket: Bucket,
    number: u64,
    holder: String,
}

impl Bucket {
    pub fn new(store: Store, folder: String) -> Self {
        Self { store, folder }
    }

    fn path(&self, number: u64) -> String {
        format!("{}/{number}.json", self.folder)
    }

    async fn numbers(&self) -> Result<Vec<u64>> {
        let files = list_all(&self.store, Some(&self.folder)).await?;
        Ok(files.iter().filter_map(|file| file.location.filename()?.strip_suffix(".json")?.parse().ok()).collect())
    }

    pub async fn latest(&self) -> Result<Option<Term>> {
        let Some(number) = self.numbers().await?.into_iter().max() else { return Ok(None) };
        let path = self.path(number);
        // A successor may have just removed it.
        let Some(text) = fetch(&self.store, &path).await? else { return Ok(Some(Term { number, pulse: Some(0) })) };
        let damaged = |cause| Error::new(format!("the table's `{path}` is damaged: {cause}")).hint("delete it");
        match serde_json::from_slice(&text).map_err(damaged)? {
            Stored { version, .. } if version > VERSION => {
                Err(Error::newer_format(format_args!("the table's `{path}`"), version, VERSION))
            }
            Stored { beat, .. } => Ok(Some(Term { number, pulse: beat.map(u128::from) })),
        }
    }

    pub async fn begin(&self, number: u64) -> Result<Option<HeldObject>> {
        let held = HeldObject { bucket: self.clone(), number, holder: uuid::Uuid::new_v4().to_string() };
        let (path, text) = (exact_path(&self.path(number))?, held.text(Some(0))?);
        match self.store.put_opts(&path, text.into(), PutMode::Create.into()).await {
            Err(object_store::Error::AlreadyExists { .. }) => return Ok(None),
            created => drop(created.map_err(|cause| store_error(format_args!("write `{path}`"), &cause))?),
        }
        let numbers = self.numbers().await?;
        let earlier: Vec<_> = numbers.iter().filter(|other| **other < number).map(|other| self.path(*other)).collect();
        let _ = remove_all(&self.store, earlier).await;
        Ok(numbers.iter().all(|other| *other <= number).then_some(held))
    }
}

impl HeldObject {
    fn text(&self, beat: Option<u64>) -> Result<Vec<u8>> {
        serde_json::to_vec(&Stored { version: VERSION, holder: self.holder.clone(), beat }).map_err(Error::internal)
    }

    /// Without a `count`, it gives the post up. Returns `false` if a later term has begun.
    pub async fn beat(&self, count: Option<u64>) -> Result<bool> {
        let latest = self.bucket.numbers().await?.into_iter().max();
        // Nothing is written where a table has been dropped.
        if latest == Some(self.number) {
            save(&self.bucket.store, &self.bucket.path(self.number), self.text(count)?).await?;
        }
        Ok(latest <= Some(self.number))
    }
}
