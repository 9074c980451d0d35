//! The daemon on real Kafka: killed under load, and at rest.

use std::{
    sync::{
        Arc, RwLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    thread::sleep,
    time::Duration,
};

use serde_json::json;
use tokio_postgres::{NoTls, SimpleQueryMessage};

use crate::{kafka::broker::Topic, support::*};

const TABLES: &str = "
    CREATE DYNAMIC TABLE IF NOT EXISTS groups WITH (freshness = 'upstream') AS SELECT id % 10 AS g, count(*) AS n FROM t GROUP BY id % 10;
    CREATE DYNAMIC TABLE IF NOT EXISTS total WITH (freshness = 'upstream') AS SELECT sum(n) AS n FROM groups;
    CREATE DYNAMIC TABLE IF NOT EXISTS timed WITH (freshness = '1 second') AS SELECT max(id) AS id FROM t;
    CREATE DYNAMIC TABLE IF NOT EXISTS parts PARTITIONED BY (g) AS
    SELECT id % 10 AS g, sum(id) AS ids FROM t WHERE id % 10 = CAST(SESSION_CONFIGS()['dt.args.g'] AS BIGINT) GROUP BY id % 10;";

#[derive(Default)]
struct Crowd {
    url: RwLock<String>,
    answers: AtomicUsize,
    is_done: AtomicBool,
}

/// Five of them refresh a partition each, and the others check that no row is there twice.
async fn client(number: usize, crowd: Arc<Crowd>) {
    let sql = match number {
        0..5 => format!("SET dt.args.g = {number}; REFRESH DYNAMIC TABLE parts PARTITION (g = {number}); SELECT 0"),
        _ => format!("SELECT count(*) - count(DISTINCT id) FROM t WHERE id % 50 = {number}"),
    };
    while !crowd.is_done.load(Relaxed) {
        let url = format!("{}/default?user=u", crowd.url.read().unwrap());
        tokio::time::sleep(Duration::from_millis(100)).await;
        let Ok((client, connection)) = tokio_postgres::connect(&url, NoTls).await else { continue };
        tokio::spawn(connection);
        while !crowd.is_done.load(Relaxed) {
            match client.simple_query(&sql).await {
                Ok(messages) => assert!(
                    matches!(&messages[messages.len() - 2], SimpleQueryMessage::Row(row) if row.get(0) == Some("0"))
                ),
                Err(error) if error.as_db_error().is_none() => break,
                Err(error) => panic!("{error:?}"),
            }
            crowd.answers.fetch_add(1, Relaxed);
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn killed_under_load_with_fifty_clients_it_has_every_row_once() {
    let (project, topic, crowd) = (Project::new(), Topic::new(3), Arc::new(Crowd::default()));
    topic.send_ids(0, 0..100);
    project.pipeline_file("a", &(topic.sync("").replace("50ms", "300ms") + TABLES));
    let (mut daemon, runtime) = (project.serve(), tokio::runtime::Runtime::new().unwrap());
    daemon.counts("parts", 0);
    *crowd.url.write().unwrap() = daemon.url();
    let clients: Vec<_> = (0..50).map(|number| runtime.spawn(client(number, Arc::clone(&crowd)))).collect();
    let producing = Arc::clone(&crowd);
    let producer = std::thread::spawn(move || {
        let mut sent = 100;
        while !producing.is_done.load(Relaxed) {
            topic.send_ids((sent % 3) as i32, sent..sent + 100);
            sent += 100;
            sleep(Duration::from_millis(100));
        }
        sent
    });
    for pause in pauses(1500).take(8) {
        let before = crowd.answers.load(Relaxed);
        eventually(|| crowd.answers.load(Relaxed) >= before + 50);
        sleep(pause);
        assert!(!daemon.live.log().contains("error"), "{}", daemon.live.log());
        drop(daemon);
        daemon = project.serve();
        *crowd.url.write().unwrap() = daemon.url();
    }
    crowd.is_done.store(true, Relaxed);
    let sent = producer.join().unwrap();
    runtime.block_on(futures::future::try_join_all(clients)).unwrap();

    assert_eq!(
        daemon.rows("WAIT FOR PIPELINE t; SELECT count(*), count(DISTINCT id), max(id) FROM t"),
        json!([[sent, sent, sent - 1]])
    );
    daemon.comes_to("SELECT * FROM total, timed", json!([[sent, sent - 1]]));
    daemon.counts("parts", 5);
    for table in ["groups", "total", "timed", "parts"] {
        assert_eq!(daemon.rows(&format!("VERIFY TABLE {table}")), json!([["ok", 0, 0]]), "{table}");
    }
    daemon.live.stop();
}

#[test]
#[ignore = "needs Kafka; run scripts/test"]
fn readers_that_rest_wake_for_records_partitions_topics_and_losses() {
    let (project, topics) = (Project::new(), [(); 4].map(|()| Topic::new(1)));
    for (topic, name) in topics.iter().zip(["records", "partitions", "topics", "losses"]) {
        topic.send_ids(0, 0..2);
        project
            .pipeline_file(name, &topic.sync("").replace(" t WITH", &format!(" {name} WITH")).replace("_` ", "_.*` "));
    }
    let daemon = project.serve();
    daemon.counts("topics", 2);
    let open_files = || {
        daemon
            .get("/metrics")
            .lines()
            .find_map(|line| line.strip_prefix("freshet_open_files ")?.parse::<u32>().ok())
            .unwrap()
    };
    let busy = open_files();
    eventually(|| open_files() < busy * 2 / 3);
    sleep(Duration::from_secs(3));

    let [records, partitions, topics, losses] = topics;
    records.send_ids(0, 2..3);
    partitions.grow(2).send_ids(1, 2..3);
    Topic::named(&format!("{}later", topics.name), 1, &[]).send_ids(0, 2..3);
    losses.recreate(&[]).send_ids(0, 5..7);
    for name in ["records", "partitions", "topics"] {
        daemon.comes_to(&format!("SELECT id FROM {name} ORDER BY id"), json!([[0], [1], [2]]));
    }
    daemon.reaches("losses", "failed");
}
