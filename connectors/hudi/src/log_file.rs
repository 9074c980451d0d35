//! The blocks of log files and of the archive.

use bytes::Bytes;
use freshet_storage::avro::{put_bytes, put_long};

const MAGIC: &[u8] = b"#HUDI#";
const LOG_VERSION: u32 = 1;
const CONTENT_VERSION: u32 = 3;

#[derive(Clone, Copy)]
pub enum Block {
    Delete = 1,
    Avro = 3,
    Parquet = 5,
}

#[derive(Clone, Copy)]
pub enum Header {
    Instant = 0,
    Schema = 2,
}

fn put_sized(bytes: &[u8], out: &mut Vec<u8>) {
    out.extend((bytes.len() as u32).to_be_bytes());
    out.extend_from_slice(bytes);
}

#[derive(Default)]
pub struct LogFile(pub Vec<Bytes>);

impl LogFile {
    pub fn size(&self) -> u64 {
        self.0.iter().map(|bytes| bytes.len() as u64).sum()
    }

    /// Returns where the content starts.
    pub fn push(&mut self, kind: Block, headers: &[(Header, &str)], content: Vec<Bytes>) -> u64 {
        let content_size: u64 = content.iter().map(|bytes| bytes.len() as u64).sum();
        let mut head = [LOG_VERSION, kind as u32, headers.len() as u32].map(u32::to_be_bytes).concat();
        for (key, value) in headers {
            head.extend((*key as u32).to_be_bytes());
            put_sized(value.as_bytes(), &mut head);
        }
        head.extend(content_size.to_be_bytes());
        // An empty footer, and a length by which the file can be read backwards.
        let length = head.len() as u64 + content_size + 4 + 8;
        let tail = [&0u32.to_be_bytes()[..], &(length + MAGIC.len() as u64).to_be_bytes()].concat();
        self.0.push([MAGIC, &length.to_be_bytes(), &head].concat().into());
        let start = self.size();
        self.0.extend(content.into_iter().chain([tail.into()]));
        start
    }

    pub fn push_deletes(&mut self, instant: &str, partition: &str, keys: &[String]) {
        let mut list = Vec::new();
        put_long(keys.len() as i64, &mut list);
        for key in keys {
            for text in [key, partition] {
                put_long(1, &mut list);
                put_bytes(text.as_bytes(), &mut list);
            }
            // The ordering value that always wins: the union's integer, and 0.
            [2, 0].into_iter().for_each(|number| put_long(number, &mut list));
        }
        list.push(0);
        let mut content = CONTENT_VERSION.to_be_bytes().to_vec();
        put_sized(&list, &mut content);
        self.push(Block::Delete, &[(Header::Instant, instant)], vec![content.into()]);
    }

    pub fn push_records(&mut self, schema: &str, records: &[Vec<u8>]) {
        let mut content = [CONTENT_VERSION, records.len() as u32].map(u32::to_be_bytes).concat();
        records.iter().for_each(|record| put_sized(record, &mut content));
        self.push(Block::Avro, &[(Header::Schema, schema)], vec![content.into()]);
    }
}

impl From<LogFile> for object_store::PutPayload {
    fn from(file: LogFile) -> Self {
        file.0.into_iter().collect()
    }
}
