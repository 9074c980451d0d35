//! What every source must do: resumed from the position after any record, it sends exactly the records after it.

use std::{path::Path, sync::Arc};

use arrow::{
    array::{AsArray, Int64Array, RecordBatch},
    datatypes::{DataType, Int64Type},
};
use freshet_api::{
    Options,
    options::Entry,
    progress::{self, Progress},
    shape::{Limits, Rules, Shape},
    source::{Connector, Event, Outlet, ReadRequest, Source, Start},
    types::{self, Zone},
};

use crate::support::*;

pub const RECORDS: usize = 6;

pub fn open(connector: &dyn Connector, options: &[(&str, &str)]) -> Arc<dyn Source> {
    connector.open_table(&options.iter().map(|(key, value)| Entry::new(key, *value, Path::new(""))).collect()).unwrap()
}

/// Each record's id, with the progress once it is taken.
async fn read(source: &Arc<dyn Source>, mut progress: Progress) -> (Vec<(i64, Progress)>, Progress) {
    let request = ReadRequest {
        pipeline: None,
        is_sole: true,
        needs_total_order: true,
        progress: Arc::new(progress.clone()),
        start: Start::Configured,
        follow: false,
        max_record_size: 1 << 20,
        declared_columns: Vec::new(),
        declared_key: Vec::new(),
        metadata_keys: Vec::new(),
        share: None,
        read_ahead: 1 << 20,
    };
    let rules = Rules::open(Limits::from_options(&Options::default()).unwrap(), Zone::parse("UTC").unwrap());
    let shape = Arc::new(Shape::new(&vec![types::nullable("id", DataType::Int64)].into(), Arc::new(rules)));
    let ((outlet, mut events), mut records) = (Outlet::channel(1), Vec::new());
    let reader = tokio::spawn(Arc::clone(source).read(request, outlet));
    while let Some(event) = events.recv().await {
        match event {
            Event::Progress(advance) | Event::Idle(advance) => progress::apply(&mut progress, &advance),
            Event::Lag(_) => {}
            Event::Records(chunk) => {
                assert!(chunk.advance(0).unwrap().is_empty());
                for record in 0..chunk.record_count() {
                    let decoded = chunk.decode(&shape, &[record]).unwrap();
                    assert_eq!(decoded.records, [record], "{}", chunk.position(record));
                    progress::apply(&mut progress, &chunk.advance(record + 1).unwrap());
                    records.push((decoded.rows.column(0).as_primitive::<Int64Type>().value(0), progress.clone()));
                }
            }
        }
    }
    reader.await.unwrap().unwrap();
    (records, progress)
}

/// `source` holds the ids from 0 to [`RECORDS`].
pub async fn conforms(source: Arc<dyn Source>) {
    let (records, at_end) = read(&source, Progress::new()).await;
    for (taken, (_, progress)) in records.iter().enumerate() {
        let (rest, _) = read(&source, progress.clone()).await;
        let mut ids: Vec<_> = records[..=taken].iter().chain(&rest).map(|(id, _)| *id as usize).collect();
        ids.sort();
        assert_eq!(ids, (0..RECORDS).collect::<Vec<_>>(), "resumed after {} records", taken + 1);
    }
    assert_eq!((records.len(), read(&source, at_end).await.0.len()), (RECORDS, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn files_of_every_kind_conform() {
    fn csv(ids: std::ops::Range<usize>) -> String {
        ids.fold("A title\nid;note\n".into(), |text, id| text + &format!("{id};\"two\nlines\"\r\n"))
    }
    fn parquet(ids: std::ops::Range<usize>) -> Vec<u8> {
        let rows =
            RecordBatch::try_from_iter([("id", Arc::new(Int64Array::from_iter_values(ids.map(|id| id as i64))) as _)])
                .unwrap();
        let mut writer = datafusion::parquet::arrow::ArrowWriter::try_new(Vec::new(), rows.schema(), None).unwrap();
        writer.write(&rows).unwrap();
        writer.into_inner().unwrap()
    }
    type Content = fn(std::ops::Range<usize>) -> Vec<u8>;
    let kinds: [(&str, Content); 6] = [
        ("json", |ids| numbered(ids).into()),
        ("json", |ids| format!("\u{feff}[{}]", numbered(ids).trim_end().replace('\n', ",")).into()),
        ("json.gz", |ids| gzip(numbered(ids).as_bytes())),
        ("csv", |ids| csv(ids).into()),
        ("csv", |ids| utf16(&csv(ids))),
        ("parquet", parquet),
    ];
    for (extension, content) in kinds {
        let project = Project::new();
        project.write(&format!("in/a.{extension}"), content(0..RECORDS / 2));
        project.write(&format!("in/b.{extension}"), content(RECORDS / 2..RECORDS));
        conforms(open(&freshet_filesystem::Filesystem, &[("path", project.path("in").to_str().unwrap())])).await;
    }
}
