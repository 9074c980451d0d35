//! The librdkafka calls that the `rdkafka` crate does not wrap well: the ids of clusters and topics, and consuming in
//! batches. Batches are cheaper than its `poll`, and their errors and end-of-partition marks name a topic and an offset.
#![allow(unsafe_code)]

use std::{
    borrow::Cow,
    collections::HashMap,
    ffi::{CStr, CString, c_char},
    marker::PhantomData,
    ptr::{self, NonNull},
    time::Duration,
};

use rdkafka::{
    bindings as c,
    client::{Client, ClientContext},
    error::RDKafkaErrorCode,
};

use crate::position::{RecordId, TopicId};

/// Frees a librdkafka object when it goes out of scope.
struct Owned<T>(NonNull<T>, unsafe extern "C" fn(*mut T));

impl<T> Owned<T> {
    fn new(object: *mut T, destroy: unsafe extern "C" fn(*mut T)) -> Option<Self> {
        NonNull::new(object).map(|object| Self(object, destroy))
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: every use pairs an object that it owns with that object's destructor.
        unsafe { (self.1)(self.0.as_ptr()) }
    }
}

/// # Safety
/// `start` is null, or valid for `length` items during `'a`.
unsafe fn slice<'a, T>(start: *const T, length: usize) -> Option<&'a [T]> {
    (!start.is_null()).then(|| unsafe { std::slice::from_raw_parts(start, length) })
}

/// # Safety
/// `text` is null, or a C string that lives during `'a`.
unsafe fn text<'a>(text: *const c_char) -> Cow<'a, str> {
    if text.is_null() { "".into() } else { unsafe { CStr::from_ptr(text) }.to_string_lossy() }
}

/// The crate's `fetch_cluster_id` never frees the text, and each commit asks for it.
pub fn cluster_id<C: ClientContext>(client: &Client<C>, timeout: Duration) -> Option<String> {
    // SAFETY: the text is the caller's, and is copied before it is freed.
    unsafe {
        let id = NonNull::new(c::rd_kafka_clusterid(client.native_ptr(), timeout.as_millis() as i32))?;
        let copy = text(id.as_ptr()).into_owned();
        c::rd_kafka_mem_free(client.native_ptr(), id.as_ptr().cast());
        Some(copy)
    }
}

/// The id of each topic that exists, or `None` if `broker` did not answer.
pub fn topic_ids<C: ClientContext>(
    client: &Client<C>,
    broker: i32,
    topics: &[&str],
    timeout: Duration,
) -> Option<HashMap<String, Option<TopicId>>> {
    let names: Vec<_> = topics.iter().filter_map(|topic| CString::new(*topic).ok()).collect();
    let mut pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
    // SAFETY: the client outlives the queue, the names are copied by the call that takes them, and all that is read
    // from the result belongs to the event, which lives to the end of the block.
    unsafe {
        let collection = c::rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), pointers.len());
        let collection = Owned::new(collection, c::rd_kafka_TopicCollection_destroy)?;
        let queue = Owned::new(c::rd_kafka_queue_new(client.native_ptr()), c::rd_kafka_queue_destroy)?;
        let options =
            c::rd_kafka_AdminOptions_new(client.native_ptr(), c::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS);
        let options = Owned::new(options, c::rd_kafka_AdminOptions_destroy)?;
        // Left alone it asks the controller, which not every cluster lets its clients reach.
        c::rd_kafka_AdminOptions_set_broker(options.0.as_ptr(), broker, ptr::null_mut(), 0);
        c::rd_kafka_DescribeTopics(client.native_ptr(), collection.0.as_ptr(), options.0.as_ptr(), queue.0.as_ptr());
        let event = c::rd_kafka_queue_poll(queue.0.as_ptr(), timeout.as_millis() as i32);
        let event = Owned::new(event, c::rd_kafka_event_destroy)?;
        let result = c::rd_kafka_event_DescribeTopics_result(event.0.as_ptr());
        if result.is_null()
            || RDKafkaErrorCode::from(c::rd_kafka_event_error(event.0.as_ptr())) != RDKafkaErrorCode::NoError
        {
            return None;
        }
        let mut count = 0;
        let descriptions = c::rd_kafka_DescribeTopics_result_topics(result, &mut count);
        let found =
            slice(descriptions, count)?.iter().filter(|topic| c::rd_kafka_TopicDescription_error(**topic).is_null());
        let entry = |topic: &*const c::rd_kafka_TopicDescription_t| {
            let id = c::rd_kafka_TopicDescription_topic_id(*topic);
            let id = [c::rd_kafka_Uuid_most_significant_bits(id), c::rd_kafka_Uuid_least_significant_bits(id)];
            (text(c::rd_kafka_TopicDescription_name(*topic)).into_owned(), (id != [0, 0]).then_some(id))
        };
        Some(found.map(entry).collect())
    }
}

/// A consumer's queue of fetched messages.
pub struct Queue<'client> {
    queue: Owned<c::rd_kafka_queue_t>,
    batch: Vec<*mut c::rd_kafka_message_t>,
    client: PhantomData<&'client ()>,
}

impl<'client> Queue<'client> {
    /// `None` for a client without a group.
    pub fn of<C: ClientContext>(client: &'client Client<C>) -> Option<Self> {
        // SAFETY: the queue borrows the client, and so do the messages taken from it.
        let queue =
            Owned::new(unsafe { c::rd_kafka_queue_get_consumer(client.native_ptr()) }, c::rd_kafka_queue_destroy)?;
        Some(Self { queue, batch: Vec::new(), client: PhantomData })
    }

    /// Takes up to `most` messages, waiting for them until `timeout`.
    pub fn take(&mut self, most: usize, timeout: Duration) -> Vec<Message<'client>> {
        self.batch.resize(most, ptr::null_mut());
        let timeout = timeout.as_millis() as i32;
        // SAFETY: the buffer has room for `most` pointers.
        let count =
            unsafe { c::rd_kafka_consume_batch_queue(self.queue.0.as_ptr(), timeout, self.batch.as_mut_ptr(), most) };
        let taken = self.batch.iter().take(count.max(0) as usize);
        taken
            .filter_map(|message| Some(Message(Owned::new(*message, c::rd_kafka_message_destroy)?, PhantomData)))
            .collect()
    }
}

/// A record, or with an error code, news of its partition.
pub struct Message<'client>(Owned<c::rd_kafka_message_t>, PhantomData<&'client ()>);

// SAFETY, for every block below: the message is owned and alive, and what is borrowed from it belongs to it.
impl Message<'_> {
    fn fields(&self) -> &c::rd_kafka_message_t {
        unsafe { self.0.0.as_ref() }
    }

    pub fn error(&self) -> Option<(RDKafkaErrorCode, Cow<'_, str>)> {
        let is_error = self.fields().err != c::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR;
        is_error.then(|| (self.fields().err.into(), unsafe { text(c::rd_kafka_message_errstr(self.fields())) }))
    }

    pub fn topic(&self) -> Cow<'_, str> {
        let topic = self.fields().rkt;
        if topic.is_null() { "".into() } else { unsafe { text(c::rd_kafka_topic_name(topic)) } }
    }

    /// A test that spares looking at the topic's name.
    pub fn shares_partition_with(&self, other: &Self) -> bool {
        (self.fields().rkt, self.partition()) == (other.fields().rkt, other.partition())
    }

    pub fn partition(&self) -> i32 {
        self.fields().partition
    }

    pub fn offset(&self) -> i64 {
        self.fields().offset
    }

    pub fn value(&self) -> Option<&[u8]> {
        unsafe { slice(self.fields().payload.cast(), self.fields().len) }
    }

    pub fn key(&self) -> Option<&[u8]> {
        unsafe { slice(self.fields().key.cast(), self.fields().key_len) }
    }

    pub fn id(&self) -> RecordId {
        let epoch = unsafe { c::rd_kafka_message_leader_epoch(self.fields()) };
        RecordId { offset: self.offset(), epoch: (epoch >= 0).then_some(epoch) }
    }

    /// Milliseconds since 1970, and their kind under Kafka's name for it.
    pub fn timestamp(&self) -> (Option<i64>, &'static str) {
        use c::rd_kafka_timestamp_type_t::*;
        let mut kind = RD_KAFKA_TIMESTAMP_NOT_AVAILABLE;
        let millis = Some(unsafe { c::rd_kafka_message_timestamp(self.fields(), &mut kind) }).filter(|at| *at >= 0);
        match kind {
            RD_KAFKA_TIMESTAMP_CREATE_TIME => (millis, "CreateTime"),
            RD_KAFKA_TIMESTAMP_LOG_APPEND_TIME => (millis, "LogAppendTime"),
            _ => (None, "NoTimestampType"),
        }
    }

    pub fn headers(&self) -> Vec<(Cow<'_, str>, Option<&[u8]>)> {
        let mut headers = ptr::null_mut();
        unsafe { c::rd_kafka_message_headers(self.fields(), &mut headers) };
        let count = if headers.is_null() { 0 } else { unsafe { c::rd_kafka_header_cnt(headers) } };
        let header = |index| {
            let (mut name, mut value, mut size) = (ptr::null(), ptr::null(), 0);
            unsafe {
                c::rd_kafka_header_get_all(headers, index, &mut name, &mut value, &mut size);
                (text(name), slice(value.cast(), size))
            }
        };
        (0..count).map(header).collect()
    }
}
