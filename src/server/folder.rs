//! The daemon's folder of pipeline files. They are applied in the order of their names, and none holds up another.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use freshet_api::{Error, Result, error::some_of};
use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use crate::{Script, Session, engine::Applied};

/// After this long without a step forward, a file goes on in the background and the next one starts.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Folder {
    path: PathBuf,
    /// Each file of the last round, with its error.
    outcomes: Mutex<BTreeMap<PathBuf, Option<String>>>,
}

type Application = BoxFuture<'static, (PathBuf, Result<()>)>;

/// One pass over the files, of which the slow ones may still be going on.
pub struct Round {
    folder: Arc<Folder>,
    session: Session,
    applied: Arc<Applied>,
    slow: FuturesUnordered<Application>,
    /// They failed while an earlier file was going on, whose tables they may need.
    hasty: Vec<PathBuf>,
}

impl Folder {
    pub fn open(path: PathBuf) -> Result<Self> {
        let folder = Self { path, outcomes: Mutex::default() };
        folder.files().map(|_| folder)
    }

    fn files(&self) -> Result<Vec<PathBuf>> {
        let listed = std::fs::read_dir(&self.path).and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
        let mut files: Vec<PathBuf> = listed
            .map_err(|cause| Error::io(format_args!("list the pipeline files in `{}`", self.path.display()), &cause))?;
        let is_hidden = |file: &Path| file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        files.retain(|file| file.extension().is_some_and(|end| end.eq_ignore_ascii_case("sql")) && !is_hidden(file));
        files.sort();
        Ok(files)
    }

    pub fn outcomes(&self) -> BTreeMap<PathBuf, Option<String>> {
        self.outcomes.lock().clone()
    }

    pub async fn apply(self: &Arc<Self>, session: &Session) -> Result<Round> {
        let (files, (applied, slow, hasty)) = (self.files()?, Default::default());
        self.outcomes.lock().retain(|file, _| files.contains(file));
        let mut round = Round { folder: Arc::clone(self), session: session.clone(), applied, slow, hasty };
        for file in files {
            round.apply(file).await;
        }
        Ok(round)
    }
}

impl Round {
    async fn apply(&mut self, file: PathBuf) {
        let (session, applied, own) = (self.session.clone(), Arc::clone(&self.applied), file.clone());
        let work = tokio::spawn(async move { session.apply_file(&Script::from_file(own)?, &applied).await });
        let name = file.display().to_string();
        let mut application =
            AbortOnDropHandle::new(work).map(|done| (file, done.map_err(Error::from).flatten())).boxed();
        loop {
            tokio::select! {
                (file, outcome) = &mut application => return self.report(file, outcome),
                () = self.applied.progress.notified() => {}
                () = tokio::time::sleep(PATIENCE) => break,
            }
        }
        tracing::warn!("{name}: it is held up, and goes on in the background");
        self.slow.push(application);
    }

    fn report(&mut self, file: PathBuf, outcome: Result<()>) {
        match &outcome {
            Ok(()) => tracing::info!("{}: applied", file.display()),
            Err(error) => {
                tracing::error!("{}", error.clone().context(file.display()));
                self.hasty.extend((!self.slow.is_empty()).then(|| file.clone()));
            }
        }
        self.folder.outcomes.lock().insert(file, outcome.err().map(|error| error.to_string()));
    }

    pub async fn finish(mut self) {
        while let Some((file, outcome)) = self.slow.next().await {
            let mut later: Vec<_> = self.hasty.extract_if(.., |other| *other > file).collect();
            later.sort();
            self.report(file, outcome);
            for file in later {
                self.apply(file).await;
            }
        }
        match self.session.pipelines_outside(&self.applied) {
            Ok(names) if names.is_empty() => {}
            Ok(names) => tracing::warn!(
                "no file in `{}` has started the registered pipelines {}; they stay until DROP PIPELINE",
                self.folder.path.display(),
                some_of(names)
            ),
            Err(error) => tracing::error!("{error}"),
        }
    }
}
