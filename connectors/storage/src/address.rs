//! A place with what it takes to open it, here or in another process.

use freshet_api::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::{Store, place::Place, s3};

#[derive(Clone)]
pub struct Address {
    pub place: Place,
    pub s3: s3::Settings,
}

/// It may hold keys, so it has no form for messages.
#[derive(Serialize, Deserialize)]
pub struct SentAddress {
    place: Place,
    s3: s3::SentSettings,
}

impl Address {
    pub fn open(&self) -> Result<Store> {
        self.place.open(&self.s3)
    }

    pub fn join(&self, part: &str) -> Self {
        Self { place: self.place.join(part), s3: self.s3.clone() }
    }

    /// A receiver that a daemon's client has named gets no keys but a client's.
    pub async fn send(&self, is_named_by_client: bool) -> Result<SentAddress> {
        let Some(folder) = self.place.folder() else {
            return Ok(SentAddress { place: self.place.clone(), s3: self.s3.send(is_named_by_client).await? });
        };
        let folder =
            std::path::absolute(folder).map_err(|cause| Error::io(format_args!("find `{}`", self.place), &cause))?;
        Ok(SentAddress { place: Place::Folder(folder), s3: s3::SentSettings::default() })
    }
}

impl SentAddress {
    pub fn place(&self) -> &Place {
        &self.place
    }

    pub fn open(&self) -> Result<Store> {
        self.place.open(&self.s3.receive()?)
    }
}
