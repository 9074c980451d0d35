//! What all the sources of a process share of one server, so that hundreds of them ask it little more than one does.

use std::{
    any::Any,
    collections::HashMap,
    sync::{Arc, LazyLock, Weak},
    time::Duration,
};

use freshet_api::{Options, Result, source::Problem};
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::Instant};

use crate::{Dialect, Listed, claims::Claims, hub::Hub, settings::Settings};

/// How many snapshots are read at once.
const SNAPSHOTS: usize = 4;

type Shared = dyn Any + Send + Sync;

static SHARED: LazyLock<Mutex<HashMap<String, Weak<Shared>>>> = LazyLock::new(Mutex::default);

/// The one of this name that is in use, or else a new one. Connections belong to the runtime that made them.
fn shared<T: Any + Send + Sync>(name: &str, make: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
    let runtime = tokio::runtime::Handle::try_current().map(|runtime| runtime.id()).ok();
    let (key, mut all) = (format!("{} {runtime:?} {name}", std::any::type_name::<T>()), SHARED.lock());
    if let Some(known) = all.get(&key).and_then(|known| known.upgrade()?.downcast().ok()) {
        return Ok(known);
    }
    let made = Arc::new(make()?);
    all.retain(|_, other| other.strong_count() > 0);
    all.insert(key, Arc::downgrade(&(Arc::clone(&made) as Arc<Shared>)));
    Ok(made)
}

/// An answer that those who ask at the same time share.
struct Recent<T>(tokio::sync::Mutex<Option<(Instant, Duration, Arc<T>)>>);

impl<T> Recent<T> {
    /// One that was asked for after `not_before`. With `is_routine`, one that was slow to come may be older.
    async fn get(&self, not_before: Instant, is_routine: bool, ask: impl Future<Output = Result<T>>) -> Result<Arc<T>> {
        let mut last = self.0.lock().await;
        if let Some((asked_at, took, answer)) = &*last
            && (*asked_at >= not_before || (is_routine && asked_at.elapsed() < *took * 20))
        {
            return Ok(Arc::clone(answer));
        }
        let (asked_at, answer) = (Instant::now(), Arc::new(ask.await?));
        *last = Some((asked_at, asked_at.elapsed(), Arc::clone(&answer)));
        Ok(answer)
    }
}

/// The tables, and a position from after they were listed.
pub(crate) struct Survey<D: Dialect> {
    pub tables: Arc<Vec<Listed>>,
    pub head: D::Position,
    pub taken_at: Instant,
}

pub(crate) struct Server<D: Dialect> {
    pub dialect: Arc<D>,
    pub settings: Settings,
    pub snapshots: Semaphore,
    databases: Recent<Vec<String>>,
    tables: Recent<Vec<Listed>>,
    survey: Recent<Survey<D>>,
    problems: Recent<Vec<Problem>>,
}

impl<D: Dialect> Server<D> {
    /// The one that has the same options, if any is in use.
    pub fn open(options: &Options) -> Result<Arc<Self>> {
        let known: Vec<_> = crate::settings::common_options().into_iter().chain(D::options()).collect();
        let own = options.iter().filter(|entry| known.iter().any(|spec| spec.covers(&entry.key)));
        let mut values = own.map(|entry| Ok((&entry.key, entry.resolved()?))).collect::<Result<Vec<_>>>()?;
        values.sort();
        let settings = Settings::new(options, D::DEFAULT_PORT)?;
        shared(&format!("{values:?} {:?}", settings.authorities), || {
            Ok(Self {
                dialect: Arc::new(D::new(&settings, options)?),
                settings,
                snapshots: Semaphore::new(SNAPSHOTS),
                databases: Recent(None.into()),
                tables: Recent(None.into()),
                survey: Recent(None.into()),
                problems: Recent(None.into()),
            })
        })
    }

    pub async fn databases(&self) -> Result<Arc<Vec<String>>> {
        self.databases.get(Instant::now(), false, self.dialect.databases()).await
    }

    pub async fn tables(&self) -> Result<Arc<Vec<Listed>>> {
        self.tables.get(Instant::now(), false, self.dialect.tables()).await
    }

    pub async fn problems(&self) -> Result<Arc<Vec<Problem>>> {
        self.problems.get(Instant::now(), false, self.dialect.problems()).await
    }

    pub async fn survey(&self, not_before: Instant, is_routine: bool) -> Result<Arc<Survey<D>>> {
        let survey = async {
            let taken_at = Instant::now();
            Ok(Survey { tables: self.tables().await?, head: self.dialect.head().await?, taken_at })
        };
        self.survey.get(not_before, is_routine, survey).await
    }

    /// Sources whose options differ share it all the same.
    pub fn hub(&self, slot: &str, claims: &Claims) -> Result<Arc<Hub<D>>> {
        let name = format!("{} {} {slot}", claims.folder.display(), self.dialect.address());
        shared(&name, || Ok(Hub::new(Arc::clone(&self.dialect), slot.into(), claims.clone())))
    }
}
