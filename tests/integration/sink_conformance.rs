//! What every sink must do: with each storage operation failing in turn, every row still arrives once.

use serde_json::{Value, json};

use crate::{
    faults::{Failure, Plan, execute},
    lakes::lake::Lake,
    support::*,
};

/// A new project, and what makes a script write to `sink`: the warehouse's own Delta, or a kind of [`Lake`].
fn project_for(sink: &'static str) -> (Lake, impl Fn(&Lake, &str) -> String) {
    (
        Lake::new(sink),
        move |lake: &Lake, sql: &str| if sink == "delta" { sql.replace('@', &lake.with) } else { lake.script(sql) },
    )
}

/// A run that creates a table, rejects a record, adds a column and rewrites one, with operation `at` failing.
/// Returns the operations.
async fn survives(sink: &'static str, failure: Failure, at: usize) -> Vec<String> {
    let (project, aimed) = project_for(sink);
    project.append(EVENTS, "{\"id\":1,\"v\":1}\nbad\n");
    project.append("src/app/events/b.json", "{\"id\":2,\"v\":2.5,\"late\":true}\nworse\n");
    let script = aimed(&project, &sync("@")).replace("50ms", "1 hour");
    let plan = Plan::new(failure, at);
    let first = execute(&project, Some(&plan), &script).await;
    let log = plan.log.lock().unwrap().clone();
    let context = format!("{failure:?} at {:?}: {first:?}", log.get(at - 1));
    if let Err(error) = first {
        assert!(error.to_string().contains("injected failure"), "{context}");
        execute(&project, None, &script).await.expect(&context);
    }
    let checks = "SELECT * FROM t ORDER BY id; SELECT payload FROM t__rejected ORDER BY 1; \
                  SELECT column_name, new_type FROM system.schema_history ORDER BY id";
    let found = execute(&project, None, &aimed(&project, checks)).await.expect(&context);
    assert_eq!(found, ["1|1.0|", "2|2.5|true", "bad", "worse", "v|DOUBLE", "late|BOOLEAN"], "{context}");
    log
}

/// The same for a run that updates, deletes and widens the rows of a key.
async fn survives_changes(sink: &'static str, failure: Failure, at: usize) -> Vec<String> {
    let (project, aimed) = project_for(sink);
    let script = aimed(&project, &mirror(KEY, "@")).replace("50ms", "1 hour");
    let row = |id: u32, v: Value| json!({"id": id, "v": v});
    project.append(EVENTS, (1..=3).map(|id| change(Value::Null, row(id, id.into()))).collect::<String>());
    execute(&project, None, &script).await.unwrap();
    project.append(EVENTS, change(row(1, 1.into()), row(1, 7.into())) + &change(row(2, 2.into()), Value::Null));
    project.append("src/app/events/b.json", change(row(3, 3.into()), row(4, 2.5.into())));
    let plan = Plan::new(failure, at);
    let first = execute(&project, Some(&plan), &script).await;
    let log = plan.log.lock().unwrap().clone();
    let context = format!("{failure:?} at {:?}: {first:?}", log.get(at - 1));
    if let Err(error) = first {
        assert!(error.to_string().contains("injected failure"), "{context}");
        execute(&project, None, &script).await.expect(&context);
    }
    assert_eq!(
        execute(&project, None, &aimed(&project, "SELECT * FROM t ORDER BY id")).await.expect(&context),
        ["1|7.0", "4|2.5"],
        "{context}"
    );
    log
}

async fn survives_every(sink: &'static str, failure: Failure) {
    let mut at = 1;
    while survives(sink, failure, at).await.len().max(survives_changes(sink, failure, at).await.len()) >= at {
        // On S3 most operations are those that the disk has, at many times the cost.
        at += if sink.ends_with("_on_s3") && failure != Failure::After { 5 } else { 1 };
    }
    assert!(at > 10, "only {at} operations");
}

macro_rules! conforms {
    ($($(#[$needs:meta])? $sink:ident),*) => {$(
        mod $sink {
            use super::{Failure, survives_every};

            #[tokio::test(flavor = "multi_thread")]
            $(#[$needs])?
            async fn survives_each_failed_operation() {
                survives_every(stringify!($sink), Failure::Before).await;
            }

            #[tokio::test(flavor = "multi_thread")]
            $(#[$needs])?
            async fn survives_each_lost_answer() {
                survives_every(stringify!($sink), Failure::After).await;
            }

            #[tokio::test(flavor = "multi_thread")]
            $(#[$needs])?
            async fn survives_a_crash_at_each_operation() {
                survives_every(stringify!($sink), Failure::ForGood).await;
            }
        }
    )*};
}

conforms!(
    delta,
    hudi,
    #[ignore = "needs S3; run scripts/test"]
    delta_on_s3,
    #[ignore = "needs S3; run scripts/test"]
    hudi_on_s3,
    #[ignore = "needs a catalog; run scripts/test"]
    iceberg
);

#[tokio::test(flavor = "multi_thread")]
async fn delta_stores_data_and_progress_before_the_entry_that_names_them() {
    let writes = survives("delta", Failure::After, usize::MAX).await;
    let kinds: Vec<_> = writes.iter().map(|write| write.split(['-', '/']).next().unwrap()).take(5).collect();
    assert_eq!(kinds, ["put _delta_log", "put part", "put part", "put _progress", "put _delta_log"]);
}
