//! Throttling, timeouts and lost replies.

use serde_json::json;

use super::{
    lake::{Lake, variable},
    proxy::{Fault, Proxy},
};
use crate::support::*;

in_lakes!([delta_on_s3, hudi_on_s3, iceberg] [no_statement_is_lost_or_repeated, a_pipeline_outlasts_an_outage]);

fn behind_proxy(lake: &mut Lake, plan: impl Fn(usize, &str) -> Option<Fault> + Send + Sync + 'static) -> Proxy {
    let server = variable(if lake.format == "iceberg" { "ICEBERG" } else { "S3" });
    let proxy = Proxy::new(server.clone(), plan);
    lake.options = lake.options.replace(&server, &proxy.address);
    proxy
}

fn no_statement_is_lost_or_repeated(mut lake: Lake) {
    let writes = std::sync::atomic::AtomicUsize::new(0);
    let proxy = behind_proxy(&mut lake, move |number, line| {
        let faults = [Fault::LoseReply, Fault::Refuse(503), Fault::FailAfter];
        match line.starts_with("GET") || line.starts_with("HEAD") {
            true => (number % 23 == 0).then_some(Fault::Refuse([429, 408][number % 2])),
            // Each write fails once.
            false => {
                let count = writes.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
                count.is_multiple_of(2).then(|| faults[count / 2 % 3])
            }
        }
    });
    let inserts: String = (1..=6).map(|id| format!("INSERT INTO t VALUES ({id});")).collect();
    lake.run(&format!("CREATE TABLE t (id INT) WITH (@); {inserts} DELETE FROM t WHERE id = 2"));
    assert!(proxy.count("") > 30);
    lake.assert_holds([1, 3, 4, 5, 6].map(|id| json!({"id": id})).into());
}

fn a_pipeline_outlasts_an_outage(mut lake: Lake) {
    let is_down = std::sync::Arc::new(std::sync::atomic::AtomicBool::new(false));
    let switch = |down| is_down.store(down, std::sync::atomic::Ordering::Relaxed);
    let seen = is_down.clone();
    // All that is sent is carried out, and the pipeline never hears of it.
    let _proxy = behind_proxy(&mut lake, move |_, line| {
        let is_commit = line.starts_with("POST")
            || ["_delta_log", "deltacommit "].iter().any(|part| line.starts_with("PUT") && line.contains(part));
        let is_lost = is_commit || (line.starts_with("GET") && line.contains("_delta_log/00000000000000000002"));
        (is_lost && seen.load(std::sync::atomic::Ordering::Relaxed)).then_some(Fault::FailAfter)
    });
    lake.append(EVENTS, numbered(0..3));
    lake.run(&sync("@"));
    let live = lake.start(&sync("@"));
    switch(true);
    lake.append(EVENTS, numbered(3..6));
    live.says("does not answer");
    switch(false);
    lake.append(EVENTS, numbered(6..9));
    eventually(|| lake.count() >= 9);
    live.stop();
    lake.assert_holds((0..9).map(|id| json!({"id": id})).collect());
}
