//! The two topics of a sink: creating them, and seeing that they are fit and still the same.

use std::{collections::HashMap, time::Duration};

use freshet_api::{Error, Result};
use rdkafka::{
    admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication},
    client::DefaultClientContext,
    error::RDKafkaErrorCode,
};
use tokio::runtime::Handle;

use super::{
    blocking::{Caller, PATIENCE},
    settings::{PROGRESS_TOPIC, SinkSettings, Takes},
};
use crate::{
    link::{self, Link, REQUEST_TIMEOUT},
    position::TopicId,
    startup::is_recreated,
};

const POLICY: &str = "cleanup.policy";
/// Has the broker choose.
const DEFAULT: i32 = -1;
/// The client's own limit, for a topic that does not tell its own.
const USUAL_MESSAGE_LIMIT: usize = 1_000_000;

pub struct Topic {
    pub name: String,
    pub id: Option<TopicId>,
    pub partitions: u32,
    /// The largest batch of messages that it takes, in bytes.
    pub limit: usize,
    policy: Option<String>,
}

impl Topic {
    /// Whether it is still there, among the topics with these `ids`.
    pub fn is_among(&self, ids: &HashMap<String, Option<TopicId>>) -> bool {
        ids.get(&self.name).is_some_and(|id| !is_recreated(self.id, *id))
    }
}

pub fn lost_rows(topic: &str) -> Error {
    Error::new(format!("the topic `{topic}` was deleted, and with it the rows that the pipeline has written"))
        .hint(super::START_OVER)
}

pub fn lost_progress(topic: &str) -> Error {
    Error::new(format!("the pipeline's progress was removed from the topic `{topic}` while it ran"))
        .hint("start it again only if its rows should be written again from the beginning")
}

pub struct Admin<'a> {
    client: AdminClient<DefaultClientContext>,
    settings: &'a SinkSettings,
    link: &'a Link,
    caller: &'a Caller,
}

impl<'a> Admin<'a> {
    pub fn new(settings: &'a SinkSettings, link: &'a Link, caller: &'a Caller) -> Result<Self> {
        let client = settings.properties.config(&[]).create().map_err(link::unusable)?;
        Ok(Self { client, settings, link, caller })
    }

    pub fn target(&self) -> Result<Topic> {
        let is_compacted = self.settings.takes() == Takes::Upserts;
        self.ensure(self.settings.topic(), DEFAULT, if is_compacted { &[(POLICY, "compact")] } else { &[] })
    }

    pub fn progress(&self) -> Result<Topic> {
        // Each start reads the whole topic, whose newest segment is never compacted.
        let topic =
            self.ensure(&self.settings.progress_topic, 1, &[(POLICY, "compact"), ("segment.bytes", "16777216")])?;
        match topic.policy.as_deref() {
            Some("compact") => Ok(topic),
            Some(policy) => Err(Error::new(format!(
                "the progress topic `{}` has the {POLICY} '{policy}', under which it would lose positions",
                topic.name
            ))
            .hint(format!("set its {POLICY} to 'compact', or name another topic in '{}'", PROGRESS_TOPIC.key))),
            None => Err(Error::transient(format!("cannot see whether the topic `{}` is compacted", topic.name))
                .hint("grant the user DescribeConfigs on it")),
        }
    }

    fn ensure(&self, name: &str, partitions: i32, settings: &[(&str, &str)]) -> Result<Topic> {
        let count = || Ok(self.link.topics()?.get(name).map(Vec::len).filter(|count| *count > 0));
        let partitions = match count()? {
            Some(found) => found,
            None => {
                self.create(name, partitions, settings)?;
                let listed = self.caller.retry(PATIENCE, || {
                    std::thread::sleep(Duration::from_millis(50));
                    count()
                })?;
                listed.ok_or_else(|| self.link.unreachable(format!("the new topic `{name}` did not appear")))?
            }
        };
        let id = self.link.topic_ids(&[name])?.get(name).copied().flatten();
        let (asked, options) = ([ResourceSpecifier::Topic(name)], options());
        let described = Handle::current().block_on(self.client.describe_configs(&asked, &options));
        let described = described.map_err(|cause| self.link.unreachable(cause))?;
        let setting = |key| described.first()?.as_ref().ok()?.get(key)?.value.clone();
        let limit = setting("max.message.bytes").and_then(|bytes| bytes.parse().ok()).unwrap_or(USUAL_MESSAGE_LIMIT);
        Ok(Topic { name: name.into(), id, partitions: partitions as u32, limit, policy: setting(POLICY) })
    }

    fn create(&self, name: &str, partitions: i32, settings: &[(&str, &str)]) -> Result<()> {
        use RDKafkaErrorCode::*;
        let topic =
            NewTopic { config: settings.into(), ..NewTopic::new(name, partitions, TopicReplication::Fixed(DEFAULT)) };
        let created = Handle::current().block_on(self.client.create_topics([&topic], &options()));
        match created.map_err(|cause| self.link.unreachable(cause))?.pop() {
            Some(Err((_, cause @ (RequestTimedOut | NotController | ThrottlingQuotaExceeded)))) => {
                Err(self.link.unreachable(cause))
            }
            Some(Err((_, cause))) if cause != TopicAlreadyExists => {
                Err(Error::new(format!("cannot create the topic `{name}`: {cause}"))
                    .hint("create it yourself, or grant the user Create and Describe on it"))
            }
            _ => Ok(()),
        }
    }
}

fn options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(REQUEST_TIMEOUT)).operation_timeout(Some(REQUEST_TIMEOUT / 2))
}
