//! Lakes in a bucket.

use serde_json::json;

use super::{
    lake::{Lake, s3_options, variable},
    proxy::{Fault, Proxy},
};
use crate::support::*;

in_lakes!([delta_on_s3] [
    dynamic_tables_and_followers_work_there,
    a_large_file_goes_up_in_parts,
    credentials_come_from_options_or_the_environment,
    what_cannot_work_is_refused_by_name,
    two_warehouses_share_a_table,
]);

fn dynamic_tables_and_followers_work_there(lake: Lake) {
    let script = "CREATE DATABASE IF NOT EXISTS lake.mart; CREATE TABLE IF NOT EXISTS t (id INT, g INT, PRIMARY KEY (id) NOT ENFORCED);
                  CREATE DYNAMIC TABLE IF NOT EXISTS mart.d AS SELECT g, max(id) AS top FROM t GROUP BY g;";
    let follow = "CREATE TABLE IF NOT EXISTS mart.copy AS TABLE t; REFRESH DYNAMIC TABLE mart.d;";
    lake.run(&format!("{script} INSERT INTO t VALUES (1, 1), (2, 1), (3, 2); {follow}"));
    lake.run(&format!("{script} DELETE FROM t WHERE id = 2; INSERT INTO t VALUES (3, 3); {follow}"));
    assert_eq!(lake.rows("SELECT * FROM mart.d ORDER BY g"), json!([[1, 1], [3, 3]]));
    assert_eq!(lake.rows("SELECT * FROM mart.copy ORDER BY id"), json!([[1, 1], [3, 3]]));
    assert_eq!(lake.rows("SELECT mode FROM system.refresh_history ORDER BY id DESC LIMIT 1"), json!([["incremental"]]));
    assert_eq!(lake.rows("VERIFY TABLE mart.d"), json!([["ok", 0, 0]]));
    assert_mentions(&lake.fails("DROP CATALOG lake"), &["still has", "lake.mart.d"]);
    assert_eq!(lake.rows("DROP DATABASE mart CASCADE; SHOW DATABASES; DROP CATALOG lake"), json!([["default"]]));
}

fn a_large_file_goes_up_in_parts(mut lake: Lake) {
    let proxy = Proxy::new(variable("S3"), |_, _| None);
    lake.options = lake.options.replace(&variable("S3"), &proxy.address);
    let mut dice = Dice(1);
    let mut noise = || (0..2500).map(|_| format!("{:08x}", dice.below(1 << 31))).collect::<String>();
    lake.append(EVENTS, (0..1200).map(|id| format!("{}\n", json!({"id": id, "text": noise()}))).collect::<String>());
    lake.run(&format!("SET 'execution.runtime-mode' = 'batch'; {CATALOG} CREATE TABLE t AS TABLE src.app.events"));
    assert!(proxy.count("partNumber=") >= 2 && proxy.count("uploads") == 1);
    assert_eq!(lake.rows("SELECT count(DISTINCT text), sum(length(text)) FROM t"), json!([[1200, 24_000_000]]));
}

fn credentials_come_from_options_or_the_environment(mut lake: Lake) {
    lake.run("CREATE TABLE t (id INT); INSERT INTO t VALUES (1)");
    lake.options =
        lake.options.replace("s3.access-key", "s3.access-key-id").replace("s3.secret-key", "s3.secret-access-key");
    assert_eq!(lake.rows("SELECT * FROM t"), json!([[1]]));
    lake.options = lake.options.split(", 's3.").next().unwrap().into();
    assert_mentions(&lake.fails("SELECT * FROM t"), &["no credentials for the bucket `lake`", "s3.use-instance-role"]);
    let variables =
        [("AWS_ENDPOINT_URL", "S3"), ("AWS_ACCESS_KEY_ID", "S3_KEY"), ("AWS_SECRET_ACCESS_KEY", "S3_SECRET")];
    let mut command = lake.command(&["sql", "--format", "json", "-e", &lake.script("SELECT * FROM t")]);
    assert_eq!(Project::finish(command.envs(variables.map(|(name, own)| (name, variable(own))))).out, "{\"id\":1}\n");
}

fn what_cannot_work_is_refused_by_name(lake: Lake) {
    let refusal = |options: String| {
        lake.project.fails(&format!(
            "CREATE OR REPLACE CATALOG l WITH (type = lake, {options}); CREATE TABLE l.default.t (id INT)"
        ))
    };
    let (good, secret) = (format!("warehouse = '{}', {}", lake.location, s3_options()), variable("S3_SECRET"));
    let wrong = refusal(good.replace(&secret, "wrong-secret"));
    assert_mentions(&wrong, &["`lake` refuses the credentials", "SignatureDoesNotMatch", "s3.secret-key"]);
    assert!(!wrong.contains("wrong-secret"));
    assert_mentions(&refusal(good.replace("s3://lake", "s3://absent")), &["the bucket `absent` does not exist"]);
    let proxy = Proxy::new(variable("S3"), |_, line| line.starts_with("PUT").then_some(Fault::Refuse(200)));
    assert_mentions(&refusal(good.replace(&variable("S3"), &proxy.address)), &["ignores conditional puts"]);
}

fn two_warehouses_share_a_table(lake: Lake) {
    lake.run("CREATE TABLE t (id INT)");
    std::thread::scope(|threads| {
        for first in [0, 10] {
            let script =
                lake.script(&(first..first + 10).map(|id| format!("INSERT INTO t VALUES ({id});")).collect::<String>());
            threads.spawn(move || Project::new().run(&script));
        }
    });
    lake.assert_holds((0..20).map(|id| json!({"id": id})).collect());
}
