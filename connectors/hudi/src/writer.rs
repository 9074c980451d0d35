//! A table's one writer, and the instant that it is working on.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{Read, Write},
    time::{Duration, Instant},
};

use freshet_api::{Error, Result, sink::StagedFile};
use freshet_storage::{Store, exact_path, remove_all, save, store_error};
use freshet_table::Location;
use object_store::PutMode;
use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard};

use crate::{
    lease::{Completion, Lease},
    style::in_partition,
    timeline::{self, COMMIT, DELTA_COMMIT},
};

/// For a writer that is just ending.
const PATIENCE: Duration = Duration::from_secs(2);
const PARTITIONS_REMEMBERED: usize = 10_000;

pub struct Writer {
    pub location: Location,
    /// That of a commit which changes rows.
    pub action: &'static str,
    claim: Mutex<Option<Claim>>,
}

pub struct Pending {
    pub instant: String,
    pub action: &'static str,
    /// The paths that have been handed out.
    begun: HashSet<String>,
}

pub struct Claim {
    pub store: Store,
    pub name: String,
    pub lease: Option<Lease>,
    _lock: File,
    /// The latest instant of any kind, and the latest that was there before this writer began its own.
    pub last_instant: String,
    pub last_inherited: String,
    pub last_commit: String,
    pub pending: Option<Pending>,
    /// A commit that is decided, and may not be on the timeline yet.
    pub completion: Option<Completion>,
    /// Set while a step is under way, so that one which fails or is cancelled is undone before the next.
    pub needs_recovery: bool,
    /// Whether a dead writer's last files can no longer be lying about.
    pub is_swept: bool,
    /// It has removed what the versions up to this one retired.
    pub cleaned: u64,
    partitions: HashSet<String>,
}

pub fn second_writer(name: &str) -> Error {
    Error::new(format!("the Hudi table `{name}` has another writer")).hint(
        "a Hudi table takes one writer at a time; suspend the pipeline that feeds it, or wait for the other to end",
    )
}

/// Also returns the name that the lock has on every run.
async fn lock(location: &Location) -> Result<(File, String)> {
    let (path, since) = (location.folder.join("writer.lock"), Instant::now());
    let failed = |cause| Error::io(format_args!("lock `{}`", path.display()), &cause);
    // The table's own folder is not made, so that a dropped table stays gone.
    let _ = fs::create_dir(&location.folder);
    let mut file = File::options().read(true).append(true).create(true).open(&path).map_err(failed)?;
    loop {
        match file.try_lock() {
            Ok(()) => break,
            Err(fs::TryLockError::Error(cause)) => return Err(failed(cause)),
            Err(_) if since.elapsed() > PATIENCE => return Err(second_writer(&location.name)),
            Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
        }
    }
    let mut name = String::new();
    if file.read_to_string(&mut name).map_err(failed)? == 0 {
        name = uuid::Uuid::new_v4().to_string();
        file.write_all(name.as_bytes()).map_err(failed)?;
    }
    Ok((file, name))
}

impl Writer {
    pub fn new(location: &Location, merges_on_read: bool) -> Self {
        let location = Location { recent: None, ..location.clone() };
        Self { location, action: if merges_on_read { DELTA_COMMIT } else { COMMIT }, claim: Mutex::default() }
    }

    /// Becomes the writer if need be, with nothing left over from a failure.
    pub async fn claim(&self) -> Result<MappedMutexGuard<'_, Claim>> {
        let mut slot = self.claim.lock().await;
        if slot.is_none() {
            *slot = Some(Claim::new(&self.location).await?);
        }
        let mut claim = MutexGuard::try_map(slot, Option::as_mut).map_err(|_| Error::internal("no claim"))?;
        if claim.needs_recovery {
            claim.recover().await?;
        }
        Ok(claim)
    }

    /// Also gives up what has been staged.
    pub async fn start_over(&self) -> Result<()> {
        self.claim.lock().await.iter_mut().for_each(|claim| claim.needs_recovery |= claim.pending.is_some());
        self.claim().await.map(drop)
    }

    /// The path of a new file group's base file, in the next commit.
    pub async fn begin_file(&self, partition: &str) -> Result<String> {
        let mut claim = self.claim().await?;
        claim.needs_recovery = true;
        claim.begin(self.action, Vec::new()).await?;
        claim.needs_recovery = false;
        claim.base_path(partition, None).await
    }

    pub async fn has_begun(&self, files: &[StagedFile]) -> bool {
        let slot = self.claim.lock().await;
        let pending = slot.as_ref().filter(|claim| !claim.needs_recovery).and_then(|claim| claim.pending.as_ref());
        files.iter().all(|file| pending.is_some_and(|pending| pending.begun.contains(&file.path)))
    }
}

impl Claim {
    async fn new(location: &Location) -> Result<Self> {
        let (lock, holder) = lock(location).await?;
        let (lease, completion) = match location.is_remote {
            true => Lease::take(&location.store, &holder).await?.map(|(lease, completion)| (Some(lease), completion)),
            false => Some((None, None)),
        }
        .ok_or_else(|| second_writer(&location.name))?;
        Ok(Self {
            store: location.store.clone(),
            name: location.name.clone(),
            lease,
            _lock: lock,
            last_instant: String::new(),
            last_inherited: String::new(),
            last_commit: String::new(),
            pending: None,
            completion,
            needs_recovery: true,
            is_swept: false,
            cleaned: 0,
            partitions: HashSet::new(),
        })
    }

    /// Fails if someone else has taken the table over.
    pub async fn confirm(&self) -> Result<()> {
        match &self.lease {
            Some(lease) if !lease.confirm(self.completion.as_ref()).await? => Err(second_writer(&self.name)),
            _ => Ok(()),
        }
    }

    pub fn next_instant(&mut self) -> String {
        self.last_instant = timeline::instant_after(&self.last_instant);
        self.last_instant.clone()
    }

    /// Puts an instant on the timeline as requested and inflight, and returns its time. One that is pending already
    /// keeps its time, and becomes this kind.
    pub async fn begin(&mut self, action: &'static str, plan: Vec<u8>) -> Result<String> {
        let (instant, begun, former) = match self.pending.take() {
            Some(Pending { instant, action, begun }) => (instant, begun, Some(action)),
            None => (self.next_instant(), HashSet::new(), None),
        };
        if former != Some(action) {
            let [requested, inflight, _] = timeline::paths(&instant, action);
            // Hudi reads a clean's plan from either state.
            let in_flight = if action == timeline::CLEAN { plan.clone() } else { Vec::new() };
            save(&self.store, &requested, plan).await?;
            save(&self.store, &inflight, in_flight).await?;
            if let Some(former) = former {
                remove_all(&self.store, &timeline::paths(&instant, former)[..2]).await?;
            }
        }
        self.pending = Some(Pending { instant: instant.clone(), action, begun });
        Ok(instant)
    }

    fn pending(&mut self) -> Result<&mut Pending> {
        self.pending.as_mut().ok_or_else(|| Error::internal("no instant has begun"))
    }

    /// For the pending instant, in a new group or in the one with this id.
    pub async fn base_path(&mut self, partition: &str, group: Option<&str>) -> Result<String> {
        let Pending { instant, begun, .. } = self.pending()?;
        let group = group.map_or_else(|| format!("{}-0", uuid::Uuid::new_v4()), String::from);
        let path = in_partition(partition, &format!("{group}_{}-0-0_{instant}.parquet", begun.len()));
        begun.insert(path.clone());
        let depth = partition.split_terminator('/').count();
        let text = format!("commitTime={instant}\npartitionDepth={depth}\n");
        if !self.partitions.contains(partition) {
            let marker = exact_path(&in_partition(partition, ".hoodie_partition_metadata"))?;
            match self.store.put_opts(&marker, text.into(), PutMode::Create.into()).await {
                Ok(_) | Err(object_store::Error::AlreadyExists { .. }) => {}
                Err(cause) => return Err(store_error("mark a Hudi partition", &cause)),
            }
            if self.partitions.len() >= PARTITIONS_REMEMBERED {
                self.partitions.clear();
            }
            self.partitions.insert(partition.into());
        }
        Ok(path)
    }

    /// Completes the pending commit. Readers take every file with its instant for a part of it, so only `kept` stay.
    pub async fn complete(&mut self, text: String, kept: HashSet<&str>) -> Result<String> {
        let Pending { instant, action, begun } = self.pending.take().ok_or_else(|| Error::internal("no instant"))?;
        let unused: Vec<_> = begun.iter().filter(|path| !kept.contains(path.as_str())).collect();
        remove_all(&self.store, &unused).await?;
        let [.., path] = timeline::paths(&instant, action);
        self.completion = Some(Completion { instant: instant.clone(), path, text });
        self.confirm().await?;
        self.finish_completion().await?;
        self.needs_recovery = false;
        Ok(instant)
    }

    pub async fn finish_completion(&mut self) -> Result<()> {
        if let Some(Completion { instant, path, text }) = &self.completion {
            save(&self.store, path, text.clone()).await?;
            self.last_commit.clone_from(instant);
        }
        self.forget_completion().await;
        Ok(())
    }

    pub async fn forget_completion(&mut self) {
        self.completion = None;
        if let Some(lease) = &self.lease {
            lease.forget_completion().await;
        }
    }
}
