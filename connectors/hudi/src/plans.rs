//! The Avro documents on the timeline. Each schema has just the fields that we write; Hudi has defaults for the rest.

use std::collections::BTreeMap;

use freshet_api::Result;
use freshet_storage::avro::{self, Schema};
use serde_json::{Value, json};

use crate::{state::Group, style::Name};

const CLEANING_POLICY: &str = "KEEP_LATEST_COMMITS";

fn record(name: &str, fields: &[(&str, Value)]) -> Value {
    let field = |(name, kind): &(&str, Value)| match kind[0] == "null" {
        true => json!({"name": name, "type": kind, "default": null}),
        false => json!({"name": name, "type": kind}),
    };
    let fields: Vec<_> = fields.iter().map(field).collect();
    json!({"type": "record", "name": name, "namespace": "org.apache.hudi.avro.model", "fields": fields})
}

/// Hudi casts these to Java's own strings.
fn text() -> Value {
    json!({"type": "string", "avro.java.string": "String"})
}

fn maybe(kind: impl Into<Value>) -> Value {
    json!(["null", kind.into()])
}

fn list(items: Value) -> Value {
    json!({"type": "array", "items": items})
}

fn map(values: Value) -> Value {
    json!({"type": "map", "values": values, "avro.java.string": "String"})
}

fn version() -> (&'static str, Value) {
    ("version", json!(["int", "null"]))
}

fn file(schema: &Value, value: Value) -> Result<Vec<u8>> {
    let schema = Schema::new(schema)?;
    Ok(schema.file(&[], &[schema.datum(avro::from_json(value))?]))
}

/// File names by their partition.
fn by_partition<'a>(paths: &[&'a str]) -> BTreeMap<&'a str, Vec<&'a str>> {
    let mut partitions = BTreeMap::<_, Vec<_>>::new();
    for name in paths.iter().filter_map(|path| Name::of(path)) {
        partitions.entry(name.partition).or_default().push(name.file);
    }
    partitions
}

fn slice_fields() -> Vec<(&'static str, Value)> {
    let names = ["dataFilePath", "fileId", "partitionPath"].map(|name| (name, maybe(text())));
    names.into_iter().chain([("deltaFilePaths", maybe(list(text())))]).collect()
}

fn slice(group: &Group) -> Result<Value> {
    let (name, logs) = (group.name()?, group.logs.iter().filter_map(|log| Some(Name::of(&log.path)?.file)));
    Ok(json!({
        "baseInstantTime": name.instant(), "dataFilePath": name.file, "deltaFilePaths": logs.collect::<Vec<_>>(),
        "fileId": name.group, "partitionPath": name.partition,
    }))
}

pub fn compaction(groups: &[&Group]) -> Result<Vec<u8>> {
    let operation =
        record("HoodieCompactionOperation", &[slice_fields(), vec![("baseInstantTime", maybe(text()))]].concat());
    let operations = groups.iter().map(|group| slice(group)).collect::<Result<Vec<_>>>()?;
    let schema = record("HoodieCompactionPlan", &[("operations", maybe(list(operation))), version()]);
    file(&schema, json!({"operations": operations, "version": 2}))
}

/// For a `replacecommit`. Clustering lists the groups that become one each.
pub fn replacement(operation: &str, clustered: &[Vec<&Group>]) -> Result<Vec<u8>> {
    let slices = ("slices", maybe(list(record("HoodieSliceInfo", &slice_fields()))));
    let inputs = ("inputGroups", maybe(list(record("HoodieClusteringGroup", &[slices]))));
    let plan = ("clusteringPlan", maybe(record("HoodieClusteringPlan", &[inputs])));
    let schema = record("HoodieRequestedReplaceMetadata", &[("operationType", maybe(text())), plan, version()]);
    let mut inputs = Vec::new();
    for groups in clustered {
        inputs.push(json!({"slices": groups.iter().map(|group| slice(group)).collect::<Result<Vec<_>>>()?}));
    }
    let plan = (!inputs.is_empty()).then(|| json!({"inputGroups": inputs}));
    file(&schema, json!({"operationType": operation, "clusteringPlan": plan, "version": 1}))
}

fn deletion_fields() -> Vec<(&'static str, Value)> {
    vec![("partitionPath", text()), ("successDeleteFiles", list(text())), ("failedDeleteFiles", list(text()))]
}

fn deletions(paths: &[&str]) -> Value {
    let describe = |(partition, files): (&str, Vec<&str>)| {
        let described = json!({
            "partitionPath": partition, "policy": CLEANING_POLICY, "deletePathPatterns": files,
            "successDeleteFiles": files, "failedDeleteFiles": [], "isPartitionDeleted": false,
        });
        (partition.to_owned(), described)
    };
    Value::Object(by_partition(paths).into_iter().map(describe).collect())
}

fn totals() -> Vec<(&'static str, Value)> {
    vec![("timeTakenInMillis", "long".into()), ("totalFilesDeleted", "int".into()), version()]
}

fn clean_metadata() -> Value {
    // The last is optional in Hudi's schema, but its sync with a metastore fails on NULL.
    let own = vec![("policy", text()), ("deletePathPatterns", list(text())), ("isPartitionDeleted", maybe("boolean"))];
    let fields = [deletion_fields(), own].concat();
    let partitions = ("partitionMetadata", map(record("HoodieCleanPartitionMetadata", &fields)));
    record(
        "HoodieCleanMetadata",
        &[totals(), vec![("startCleanTime", text()), ("earliestCommitToRetain", text()), partitions]].concat(),
    )
}

pub fn clean_plan(paths: &[&str]) -> Result<Vec<u8>> {
    let files = ("filesToBeDeletedPerPartition", maybe(map(list(text()))));
    let plan = json!({"policy": CLEANING_POLICY, "filesToBeDeletedPerPartition": by_partition(paths), "version": 1});
    file(&record("HoodieCleanerPlan", &[("policy", text()), files, version()]), plan)
}

pub fn clean(instant: &str, earliest_kept: &str, paths: &[&str]) -> Result<Vec<u8>> {
    let outcome = json!({
        "startCleanTime": instant, "timeTakenInMillis": crate::timeline::age(instant).as_millis() as i64,
        "totalFilesDeleted": paths.len(), "earliestCommitToRetain": earliest_kept,
        "partitionMetadata": deletions(paths), "version": 2,
    });
    file(&clean_metadata(), outcome)
}

fn instant_info() -> Value {
    record("HoodieInstantInfo", &[("commitTime", text()), ("action", text())])
}

fn rollback_metadata() -> Value {
    let fields = vec![
        ("startRollbackTime", text()),
        ("commitsRollback", list(text())),
        ("partitionMetadata", map(record("HoodieRollbackPartitionMetadata", &deletion_fields()))),
        ("instantsRollback", list(instant_info())),
    ];
    record("HoodieRollbackMetadata", &[totals(), fields].concat())
}

/// The plan and the outcome.
pub fn rollback(instant: &str, undone: &str, action: &str, paths: &[&str]) -> Result<[Vec<u8>; 2]> {
    let target = json!({"commitTime": undone, "action": action});
    let requests = ("RollbackRequests", maybe(list(record("HoodieRollbackRequest", &[("partitionPath", text())]))));
    let plan = record("HoodieRollbackPlan", &[("instantToRollback", maybe(instant_info())), requests, version()]);
    let outcome = json!({
        "startRollbackTime": instant, "timeTakenInMillis": 0, "totalFilesDeleted": paths.len(), "commitsRollback": [undone],
        "partitionMetadata": deletions(paths), "instantsRollback": [target], "version": 1,
    });
    Ok([
        file(&plan, json!({"instantToRollback": target, "RollbackRequests": [], "version": 1}))?,
        file(&rollback_metadata(), outcome)?,
    ])
}

/// That of an entry of the archive.
pub fn archived() -> Result<Schema> {
    let names = ["fileId", "path", "prevCommit", "partitionPath"].map(|name| (name, maybe(text())));
    let counts = ["numWrites", "numDeletes", "numUpdateWrites", "numInserts", "totalWriteBytes", "fileSizeInBytes"];
    let stat = record("HoodieWriteStat", &[&names[..], &counts.map(|name| (name, maybe("long")))].concat());
    let commit = |stat: Value| {
        let stats = ("partitionToWriteStats", maybe(map(list(stat))));
        vec![stats, ("extraMetadata", maybe(map(text()))), ("operationType", maybe(text()))]
    };
    let replace =
        [commit("HoodieWriteStat".into()), vec![("partitionToReplaceFileIds", maybe(map(list(text()))))]].concat();
    let fields = [
        ("hoodieCommitMetadata", maybe(record("HoodieCommitMetadata", &commit(stat)))),
        ("hoodieReplaceCommitMetadata", maybe(record("HoodieReplaceCommitMetadata", &replace))),
        ("hoodieCleanMetadata", maybe(clean_metadata())),
        ("hoodieRollbackMetadata", maybe(rollback_metadata())),
        ("commitTime", maybe(text())),
        ("actionType", maybe(text())),
        ("actionState", maybe(text())),
        ("stateTransitionTime", maybe(text())),
    ];
    Schema::new(&record("HoodieArchivedMetaEntry", &fields))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clean_says_that_its_partitions_stay() {
        let instant = "20250309100000000";
        let bytes = clean(instant, instant, &[&format!("p=a/group-0_0-0-0_{instant}.parquet")]).unwrap();
        let outcome = avro::records("clean", &bytes).unwrap().remove(0);
        let partitions = avro::Record::of(outcome.0["partitionMetadata"].clone());
        let partition = avro::Record::of(partitions.0["p=a"].clone());
        assert_eq!(partition.0["isPartitionDeleted"], avro::Value::Union(1, Box::new(avro::Value::Boolean(false))));
    }
}
