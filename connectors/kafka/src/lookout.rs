//! Watches the topics of readers that have rested their consumers, with one request for all of them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use freshet_api::{Result, source::TableFilter};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::{
    link::Link,
    position::{Offset, Partition},
    startup::is_recreated,
    table_name,
};

const LOOK_EVERY: Duration = Duration::from_millis(250);

/// A reader that has read all of its partitions to their ends.
pub struct Sleeper {
    pub filter: TableFilter,
    pub ends: BTreeMap<Partition, Offset>,
    /// How many more partitions its topics have, which other members of its group read.
    pub others: usize,
    pub discovery_interval: Duration,
}

/// Holds `Some` while its thread runs: those who have come since the last look.
#[derive(Default)]
pub struct Lookout(Mutex<Option<Vec<Watched>>>);

struct Watched {
    sleeper: Sleeper,
    /// Dropping it wakes the reader.
    alarm: oneshot::Sender<()>,
}

/// Returns once there may be something to read, or something is amiss.
pub async fn rest(link: &Arc<Link>, sleeper: Sleeper) {
    let (alarm, woken) = oneshot::channel();
    let is_first = {
        let mut arrivals = link.lookout.0.lock();
        let is_first = arrivals.is_none();
        arrivals.get_or_insert_default().push(Watched { sleeper, alarm });
        is_first
    };
    if is_first {
        let own = Arc::clone(link);
        if std::thread::Builder::new().name("kafka-lookout".into()).spawn(move || keep_watch(&own)).is_err() {
            link.lookout.0.lock().take();
        }
    }
    let _ = woken.await;
}

fn keep_watch(link: &Link) {
    let (mut watched, mut discovered) = (Vec::<Watched>::new(), Instant::now());
    loop {
        std::thread::sleep(LOOK_EVERY);
        watched.retain(|own| !own.alarm.is_closed());
        {
            let mut arrivals = link.lookout.0.lock();
            watched.extend(arrivals.iter_mut().flat_map(std::mem::take));
            if watched.is_empty() {
                *arrivals = None;
                return;
            }
        }
        let mut outcome = wake_for_records(link, &mut watched);
        // A topic that is gone fails the request for offsets, and should wake its own readers alone.
        if outcome.is_err() || watched.iter().any(|own| discovered.elapsed() >= own.sleeper.discovery_interval) {
            let before = watched.len();
            let explained = |watched: &[_]| if watched.len() < before { Ok(()) } else { outcome };
            outcome = wake_for_topics(link, &mut watched).and_then(|()| explained(&watched));
            discovered = Instant::now();
        }
        if outcome.is_err() {
            watched.clear();
        }
    }
}

fn wake_for_records(link: &Link, watched: &mut Vec<Watched>) -> Result<()> {
    let partitions: BTreeSet<_> = watched.iter().flat_map(|own| own.sleeper.ends.keys()).collect();
    let ends = link.offsets(&partitions.into_iter().cloned().collect::<Vec<_>>(), rdkafka::Offset::End)?;
    watched.retain(|own| own.sleeper.ends.iter().all(|(partition, end)| ends.get(partition) == Some(&end.next)));
    Ok(())
}

fn wake_for_topics(link: &Link, watched: &mut Vec<Watched>) -> Result<()> {
    let topics: Vec<_> =
        link.topics()?.into_iter().map(|(topic, numbers)| (table_name(&topic), numbers.len())).collect();
    let read: BTreeSet<_> = watched.iter().flat_map(|own| own.sleeper.ends.keys()).map(|own| &*own.topic).collect();
    let ids = link.topic_ids(&read.into_iter().collect::<Vec<_>>())?;
    watched.retain(|Watched { sleeper, .. }| {
        let partitions: usize = topics.iter().filter(|(name, _)| (sleeper.filter)(name)).map(|(_, count)| count).sum();
        let is_same = |(partition, end): (&Partition, &Offset)| {
            ids.get(&partition.topic).is_some_and(|id| !is_recreated(end.topic_id, *id))
        };
        partitions == sleeper.ends.len() + sleeper.others && sleeper.ends.iter().all(is_same)
    });
    Ok(())
}
