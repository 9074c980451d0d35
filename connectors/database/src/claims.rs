//! How far each pipeline has come in a slot, so that the server keeps its log for those that are stopped too.
//!
//! A claim is a file in the warehouse. One that is out of date only keeps more of the log. If one is lost, its pipeline
//! may find its position gone, and stops.

use std::{fs, path::PathBuf};

use freshet_api::{Error, Options, Result, source::Identity};
use serde::{Deserialize, Serialize};

use crate::{Dialect, LogPosition, digest};

const VERSION: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Claim {
    version: u32,
    pipeline: String,
    kind: String,
    /// Where it was written, which in a copy of a warehouse is the original's.
    pub file: PathBuf,
    pub address: String,
    pub slot: String,
    /// Those of the source, to reach the server by when the pipeline is dropped.
    pub options: Options,
    /// `None` until it has one, and then nothing of the slot may go.
    position: Option<serde_json::Value>,
}

/// The claims on one server.
#[derive(Clone)]
pub(crate) struct Claims {
    pub folder: PathBuf,
    pub address: String,
}

/// A claim that a failing disk hides would let its slot move on without it.
fn unless_absent<T>(result: std::io::Result<T>, path: &std::path::Path) -> Result<Option<T>> {
    match result {
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some).map_err(|cause| Error::io(format_args!("read `{}`", path.display()), &cause)),
    }
}

/// All in a folder that are of one dialect, with their files.
pub(crate) fn all<D: Dialect>(folder: &std::path::Path) -> Result<Vec<(PathBuf, Claim)>> {
    let mut claims = Vec::new();
    for entry in unless_absent(fs::read_dir(folder), folder)?.into_iter().flatten() {
        let Some(path) = unless_absent(entry, folder)?.map(|entry| entry.path()) else { continue };
        if let Some(claim) = read(&path)?.filter(|claim| claim.kind == D::NAMES[0]) {
            claims.push((path, claim));
        }
    }
    Ok(claims)
}

/// One that a crash has left unfinished counts as lost.
fn read(path: &std::path::Path) -> Result<Option<Claim>> {
    let text =
        unless_absent(fs::read(path), path)?.filter(|_| path.extension().is_some_and(|extension| extension == "json"));
    let Some(claim) = text.and_then(|text| serde_json::from_slice::<serde_json::Value>(&text).ok()) else {
        return Ok(None);
    };
    match claim["version"].as_u64().unwrap_or_default() as u32 {
        version if version > VERSION => {
            Err(Error::newer_format(format_args!("`{}`", path.display()), version, VERSION))
        }
        _ => Ok(serde_json::from_value(claim).ok()),
    }
}

impl Claim {
    pub fn is_of(&self, pipeline: &Identity) -> bool {
        freshet_api::types::same_name(&self.pipeline, &pipeline.name)
    }
}

impl Claims {
    fn path(&self, pipeline: &Identity) -> PathBuf {
        self.folder.join(format!("{}.json", digest(&format!("{} {}", pipeline.name.to_lowercase(), self.address))))
    }

    pub fn slot_of(&self, pipeline: &Identity) -> Result<Option<String>> {
        Ok(read(&self.path(pipeline))?.map(|claim| claim.slot))
    }

    pub fn put<D: Dialect>(
        &self,
        pipeline: &Identity,
        slot: &str,
        options: &Options,
        position: Option<&D::Position>,
    ) -> Result<()> {
        if !D::HAS_SLOTS {
            return Ok(());
        }
        let claim = Claim {
            version: VERSION,
            pipeline: pipeline.name.clone(),
            file: self.path(pipeline),
            kind: D::NAMES[0].into(),
            address: self.address.clone(),
            slot: slot.into(),
            options: options.clone(),
            position: position.map(serde_json::to_value).transpose().map_err(Error::internal)?,
        };
        let (path, text) = (self.path(pipeline), serde_json::to_vec(&claim).map_err(Error::internal)?);
        let draft = path.with_extension(format!("{}-{:?}", std::process::id(), std::thread::current().id()));
        let written = fs::create_dir_all(&self.folder).and_then(|()| {
            let mut private = fs::File::options();
            #[cfg(unix)]
            std::os::unix::fs::OpenOptionsExt::mode(&mut private, 0o600);
            std::io::Write::write_all(&mut private.write(true).create(true).truncate(true).open(&draft)?, &text)?;
            fs::rename(&draft, &path)
        });
        written.map_err(|cause| Error::io(format_args!("write `{}`", path.display()), &cause))
    }

    /// The position that every pipeline of a slot has reached, and the one that is there.
    pub fn earliest<D: Dialect>(&self, slot: &str) -> Option<(D::Position, String)> {
        let claims = D::HAS_SLOTS.then(|| all::<D>(&self.folder).ok())??.into_iter().map(|(_, claim)| claim);
        let own = claims.filter(|claim| claim.slot == slot && claim.address == self.address);
        let positions =
            own.map(|claim| Some((serde_json::from_value::<D::Position>(claim.position?).ok()?, claim.pipeline)));
        positions.reduce(|a, b| a.zip(b).map(|(a, b)| if a.0.covers(&b.0) { b } else { a }))?
    }
}
