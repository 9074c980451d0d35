//! Where reading a partition begins: at its stored position, if the data is still there, or as the options say.

use freshet_api::{Error, Result, source::ON_DATA_LOSS};

use crate::{
    cluster::Cluster,
    link::Offsets,
    position::{Offset, Partition, TopicId},
    settings::Startup,
};

/// What a partition holds now.
#[derive(Clone, Copy)]
pub struct Extent {
    pub first: i64,
    pub end: i64,
    pub topic_id: Option<TopicId>,
}

pub fn is_recreated(stored: Option<TopicId>, current: Option<TopicId>) -> bool {
    stored.zip(current).is_some_and(|(stored, current)| stored != current)
}

/// The offset to go on from. Lost data is an error unless `accepts_loss`.
pub fn resume(partition: &Partition, stored: Offset, extent: Extent, accepts_loss: bool) -> Result<i64> {
    let (next, Extent { first, end, .. }) = (stored.next, extent);
    let (loss, resume_at) = if is_recreated(stored.topic_id, extent.topic_id) {
        (format!("the topic was deleted and created again, so anything it had from offset {next} on is lost"), first)
    } else if next < first {
        (format!("offsets {next} to {} were removed before they were read", first - 1), first)
    } else if next > end {
        // Without ids, a topic that was created again looks the same as a truncated log.
        let resume_at = if extent.topic_id.is_some() { end } else { first };
        (format!("offsets {end} to {} are gone: the log now ends before the stored position", next - 1), resume_at)
    } else {
        return Ok(next);
    };
    if !accepts_loss {
        return Err(Error::new(format!("{partition}: {loss}")).hint(format!(
            "set '{}' = 'continue' on the source to accept the gap and go on from offset {resume_at}",
            ON_DATA_LOSS.key
        )));
    }
    tracing::warn!("{partition}: {loss}; going on from offset {resume_at}");
    Ok(resume_at)
}

/// The offsets that the startup mode gives. A partition that is left out starts at its beginning.
pub fn configured(cluster: &Cluster, partitions: &[Partition], ends: &Offsets) -> Result<Offsets> {
    let first_ends = cluster.first_ends.lock().clone().unwrap_or_default();
    Ok(match &cluster.settings.startup {
        _ if partitions.is_empty() => Offsets::new(),
        Startup::Earliest => Offsets::new(),
        Startup::Latest => first_ends,
        Startup::Timestamp(millis) => {
            let mut offsets = ends.clone();
            offsets.extend(cluster.offsets(partitions, rdkafka::Offset::Offset(*millis))?);
            offsets
        }
        Startup::Specific(offsets) => {
            if let Some(number) = offsets.keys().find(|number| !ends.keys().any(|known| known.number == **number)) {
                return Err(Error::new(format!(
                    "'scan.startup.specific-offsets' names partition {number}, which does not exist"
                )));
            }
            let is_past_end = |partition: &&Partition| offsets.get(&partition.number) > ends.get(partition);
            if let Some(partition) = partitions.iter().find(is_past_end) {
                return Err(Error::new(format!("'scan.startup.specific-offsets' is past the end of {partition}")));
            }
            partitions
                .iter()
                .filter_map(|partition| Some((partition.clone(), *offsets.get(&partition.number)?)))
                .collect()
        }
        Startup::Group => {
            let committed = cluster.group_offsets(partitions)?;
            let without = partitions.iter().find(|partition| !committed.contains_key(partition));
            match (cluster.settings.properties.reset.as_str(), without) {
                ("latest", _) => first_ends.into_iter().chain(committed).collect(),
                ("none", Some(partition)) => {
                    return Err(Error::new(format!("the group has no offset for {partition}"))
                        .hint("set 'properties.auto.offset.reset' to 'earliest' or 'latest'"));
                }
                _ => committed,
            }
        }
    })
}
