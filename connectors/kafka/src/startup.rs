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
    go_on(partition, &loss, resume_at, accepts_loss).map(|()| resume_at)
}

fn go_on(partition: &Partition, loss: &str, resume_at: i64, accepts_loss: bool) -> Result<()> {
    if !accepts_loss {
        return Err(Error::new(format!("{partition}: {loss}")).hint(format!(
            "set '{}' = 'continue' on the source to accept the gap and go on from offset {resume_at}",
            ON_DATA_LOSS.key
        )));
    }
    tracing::warn!("{partition}: {loss}; going on from offset {resume_at}");
    Ok(())
}

/// Where a new leader's log parts from the one that was read. The client tells that only in words.
pub fn divergence(reason: &str) -> Option<i64> {
    let (_, rest) = reason.split_once("log truncation detected at")?.1.split_once("broker end offset is ")?;
    rest.split(' ').next()?.parse().ok()
}

/// A truncated log may have grown past `next` again, and then its offsets do not show the loss. `from` is where it was
/// cut, if that is known.
pub fn check_divergence(partition: &Partition, from: Option<i64>, next: i64, accepts_loss: bool) -> Result<()> {
    let offsets = match from {
        Some(from) if from >= next => return Ok(()),
        Some(from) => format!("offsets {from} to {}", next - 1),
        None => format!("the last offsets before {next}"),
    };
    let loss = format!("the log has dropped {offsets} after they were read, and the records in their place are missed");
    go_on(partition, &loss, next, accepts_loss)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_that_is_truncated_below_the_position_is_a_loss() {
        let reason = "Partition log truncation detected at offset 5 (leader epoch 0): broker end offset is 2 \
                      (offset leader epoch 0). Reset to INVALID.: Local: Partition log truncation detected (broker 1)";
        assert_eq!((divergence(reason), divergence("Broker: Offset out of range")), (Some(2), None));
        let check =
            |next, accepts| check_divergence(&Partition { topic: "t".into(), number: 0 }, Some(2), next, accepts);
        assert!(check(5, false).unwrap_err().to_string().contains("offsets 2 to 4"));
        assert!(check(5, true).is_ok() && check(2, false).is_ok());
    }
}
