//! Commits an edit as a snapshot, on the condition that nothing has come in between.

use std::sync::Arc;

use freshet_api::{Error, Result};
use freshet_storage::{remove_all, save};
use freshet_table::{Edit, Transaction};
use http::{Method, StatusCode};
use serde_json::json;

use crate::{
    Iceberg,
    manifest::{Content, Making},
    metadata::{self, Metadata},
    schema,
    snapshot::Changes,
    style::{Stats, own_file_name},
};

impl Iceberg {
    pub(crate) async fn publish_edit(&mut self, change: &Transaction<'_>, edit: &Edit) -> Result<bool> {
        let metadata = Arc::clone(&self.metadata);
        let (columns, stored) = (self.next_columns(change, !edit.rewrites_all)?, &metadata.stored);
        let (mut schema, mut updates) = (metadata.schema.clone(), Vec::new());
        if columns != metadata.columns {
            let id =
                stored.schemas.iter().filter_map(|schema| schema["schema-id"].as_i64()).max().unwrap_or_default() + 1;
            schema = schema::to_json(id, &columns, &metadata.definition.key)?;
            schema::keep_identifiers(&metadata.schema, &columns, &mut schema);
            let mut last_id = stored.last_column_id;
            schema::walk(&columns, "", &mut |_, field| last_id = last_id.max(schema::id_of(field)));
            // The catalog gives a schema that the table has had before its old id.
            let is_same = |old: &&serde_json::Value| {
                schema::identifiers(old) == schema::identifiers(&schema)
                    && schema::from_json(old).is_ok_and(|old| old == columns)
            };
            match stored.schemas.iter().find(is_same) {
                Some(old) => schema = old.clone(),
                None => updates.push(json!({"action": "add-schema", "schema": schema, "last-column-id": last_id})),
            }
            let id = if updates.is_empty() { schema["schema-id"].clone() } else { json!(-1) };
            updates.push(json!({"action": "set-current-schema", "schema-id": id}));
        }
        let id = (uuid::Uuid::new_v4().as_u64_pair().1 & (u64::MAX >> 2)) as i64;
        let making = Making {
            metadata: &metadata,
            id,
            sequence: stored.last_sequence_number as i64 + 1,
            schema: &schema,
            columns: &metadata.with_dropped_sources(&columns),
        };
        let mut changes = Changes::default();
        for file in &edit.added {
            let partition = metadata.spec.parse(&file.partition, &columns)?;
            changes.added.push(making.entry(
                file,
                Content::Data,
                metadata.spec.spec_id,
                partition,
                Stats::of(file).record(),
            ));
        }
        if !edit.dropped.is_empty() || !edit.thinned.is_empty() {
            self.remove_rows(&making, change, edit, &mut changes).await?;
        }
        let manifests = self.write_manifests(&making, &mut changes).await?;
        let summary = self.summary(change, edit, &changes, &manifests).await?;
        let list = format!("metadata/{}", own_file_name(&metadata, "-list.avro"));
        save(&self.home.store, &list, making.list(&manifests)?).await?;

        let parent = metadata.current().map(|parent| parent.snapshot_id);
        let mut snapshot = json!({
            "snapshot-id": id, "sequence-number": making.sequence, "schema-id": schema["schema-id"],
            "timestamp-ms": chrono::Utc::now().timestamp_millis().max(stored.last_updated_ms),
            "manifest-list": metadata.absolute(&list), "summary": summary,
        });
        parent.into_iter().for_each(|parent| snapshot["parent-snapshot-id"] = parent.into());
        let mut main = stored.refs.get("main").cloned().unwrap_or_else(|| json!({"type": "branch"}));
        (main["action"], main["ref-name"], main["snapshot-id"]) = ("set-snapshot-ref".into(), "main".into(), id.into());
        updates.extend([json!({"action": "add-snapshot", "snapshot": snapshot}), main]);
        updates.extend(property_updates(&metadata, change));
        let requirements = [
            json!({"type": "assert-ref-snapshot-id", "ref": "main", "snapshot-id": parent}),
            json!({"type": "assert-current-schema-id", "current-schema-id": stored.current_schema_id}),
            json!({"type": "assert-last-assigned-field-id", "last-assigned-field-id": stored.last_column_id}),
            json!({"type": "assert-default-spec-id", "default-spec-id": stored.default_spec_id}),
        ];
        if self.commit(&requirements, &updates, |now| now.snapshot(Some(id)).is_some()).await? {
            self.remember_list(metadata.absolute(&list), Arc::new(manifests));
            return Ok(true);
        }
        let _ = remove_all(&self.home.store, changes.written.into_iter().chain([list])).await;
        Ok(false)
    }

    /// Returns `false` if a requirement fails. Where a reply was lost, `has_landed` tells from the table's state.
    pub(crate) async fn commit(
        &mut self,
        requirements: &[serde_json::Value],
        updates: &[serde_json::Value],
        has_landed: impl Fn(&Metadata) -> bool + Send,
    ) -> Result<bool> {
        let (home, before) = (Arc::clone(&self.home), Arc::clone(&self.metadata));
        let requirements =
            [&[json!({"type": "assert-table-uuid", "uuid": before.stored.table_uuid})], requirements].concat();
        let identifier = json!({"namespace": [home.route[1]], "name": home.route[3]});
        let body = json!({"identifier": identifier, "requirements": requirements, "updates": updates});
        let reply = home.rest.call(Method::POST, &home.route, &[], Some(&body)).await?;
        if reply.status.is_success() {
            self.take_on(Metadata::of(&reply.body).map_err(|error| home.about(error))?);
            return Ok(true);
        }
        if !freshet_table::Format::refresh(self).await? {
            return Err(Error::new(format!("the table `{}` was dropped meanwhile", home.name)));
        }
        let (now, then) = (&self.metadata.stored, &before.stored);
        if has_landed(&self.metadata) {
            Ok(true)
        } else if reply.was_repeated
            && self.metadata.snapshot(then.current_snapshot_id).is_none()
            && before.current().is_some()
        {
            // Our snapshot may have expired along with its parent.
            Err(Error::transient(format!("cannot tell whether a commit to `{}` has landed", home.name)))
        } else if (now.last_updated_ms, now.last_sequence_number) != (then.last_updated_ms, then.last_sequence_number) {
            Ok(false)
        } else if reply.status == StatusCode::CONFLICT {
            Err(Error::transient(format!("the catalog puts a commit to `{}` off: {}", home.name, reply.reason())))
        } else {
            home.rest.accepted(&format!("commit to `{}`", home.name), reply).map(|_| false)
        }
    }
}

fn property_updates(metadata: &Metadata, change: &Transaction<'_>) -> Vec<serde_json::Value> {
    let old = metadata::properties(&metadata.definition);
    let mut new = metadata::properties(&change.applied_to(metadata.definition.clone()));
    let removals: Vec<_> = old.keys().filter(|key| !new.contains_key(*key)).collect();
    new.retain(|key, value| old.get(key) != Some(value));
    new.extend(change.fence.map(|fence| (fence.app_id.into(), fence.to.to_string())));
    let set = (!new.is_empty()).then(|| json!({"action": "set-properties", "updates": new}));
    set.into_iter()
        .chain((!removals.is_empty()).then(|| json!({"action": "remove-properties", "removals": removals})))
        .collect()
}
