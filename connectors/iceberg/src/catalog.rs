//! A REST catalog's namespaces and tables.

use std::{collections::BTreeMap, sync::Arc};

use freshet_api::{Error, Options, Result};
use freshet_storage::{address::Address, s3};
use freshet_table::Definition;
use http::{Method, StatusCode};
use serde_json::{Value, json};

use crate::{
    Found,
    field_ids::FieldIds,
    metadata::{self, Metadata},
    options::{self, DLF_OPTIONS, ICEBERG_OPTIONS, Signing},
    partitioning::Spec,
    rest::Rest,
    schema,
};

pub struct Catalog {
    pub(crate) rest: Arc<Rest>,
    pub(crate) options: Options,
}

fn route(steps: &[&str]) -> Vec<String> {
    ["namespaces"].iter().chain(steps).map(|step| (*step).into()).collect()
}

fn creation(name: &str, definition: &Definition) -> Result<Value> {
    let columns = FieldIds::default().assign(&definition.columns, &|name| Some(name.into()));
    let mut properties = metadata::properties(definition);
    properties.extend(metadata::FIRST_PROPERTIES.map(|(key, value)| (key.into(), value.into())));
    Ok(json!({
        "name": name,
        "schema": schema::to_json(0, &columns, &definition.key)?,
        "partition-spec": Spec::new(&definition.partition_by, &columns)?,
        "properties": properties,
    }))
}

/// Refuses a table that Iceberg cannot hold.
pub fn check(definition: &Definition) -> Result<()> {
    creation("", definition).map(drop)
}

impl Signing {
    pub fn options(self) -> &'static [&'static freshet_api::OptionSpec] {
        if self == Self::SigV4 { DLF_OPTIONS } else { ICEBERG_OPTIONS }
    }
}

impl Catalog {
    /// Nothing is sent yet.
    pub fn new(options: &Options, signing: Signing) -> Result<Self> {
        let address = options::address(options)?;
        let auth = options::auth(options, signing, &address)?;
        s3::Settings::new(options)?;
        Ok(Self {
            rest: Arc::new(Rest::new(address, options.text(&options::WAREHOUSE)?, auth)),
            options: options.clone(),
        })
    }

    pub fn is_from_client(&self) -> bool {
        self.options.iter().any(|entry| entry.is_from_client)
    }

    /// Those at the top.
    pub async fn namespaces(&self) -> Result<Vec<String>> {
        let listed = self.rest.list(&route(&[]), "namespaces").await?;
        Ok(listed.iter().filter_map(|levels| Some(levels[0].as_str()?.into())).collect())
    }

    /// It may exist.
    pub async fn create_namespace(&self, name: &str) -> Result<()> {
        match self
            .rest
            .call(Method::POST, &route(&[]), &[], Some(&json!({"namespace": [name], "properties": {}})))
            .await?
        {
            reply if reply.status == StatusCode::CONFLICT => Ok(()),
            reply => self.rest.accepted(&format!("create the namespace `{name}`"), reply).map(drop),
        }
    }

    pub async fn drop_namespace(&self, name: &str) -> Result<()> {
        match self.rest.call(Method::DELETE, &route(&[name]), &[], None).await? {
            reply if reply.status == StatusCode::NOT_FOUND => Ok(()),
            reply => self.rest.accepted(&format!("drop the namespace `{name}`"), reply).map(drop),
        }
    }

    /// `None` if there is no such namespace.
    pub async fn properties(&self, namespace: &str) -> Result<Option<BTreeMap<String, String>>> {
        let reply = self.rest.get(&route(&[namespace])).await?;
        Ok(reply.map(|reply| serde_json::from_value(reply["properties"].clone()).unwrap_or_default()))
    }

    /// Without a value, it is removed.
    pub async fn set_property(&self, namespace: &str, key: &str, value: Option<&str>) -> Result<()> {
        let change = match value {
            Some(value) => json!({"removals": [], "updates": {key: value}}),
            None => json!({"removals": [key], "updates": {}}),
        };
        let reply = self.rest.call(Method::POST, &route(&[namespace, "properties"]), &[], Some(&change)).await?;
        self.rest.accepted(&format!("store a property of the namespace `{namespace}`"), reply).map(drop)
    }

    /// Where a namespace's tables go, if it or the catalog's `warehouse` says.
    pub async fn location(&self, namespace: &str) -> Result<Option<String>> {
        let own = self.properties(namespace).await?.and_then(|mut properties| properties.remove("location"));
        let warehouse =
            self.options.text(&options::WAREHOUSE)?.filter(|text| text.contains(":/") || text.starts_with('/'));
        Ok(own.or(warehouse.map(|warehouse| format!("{}/{namespace}", warehouse.trim_end_matches('/')))))
    }

    /// For files that are no Iceberg table.
    pub async fn open_location(&self, location: &str) -> Result<Address> {
        self.open(location, None).await
    }

    pub async fn tables(&self, namespace: &str) -> Result<Vec<String>> {
        let listed = self.rest.list(&route(&[namespace, "tables"]), "identifiers").await?;
        Ok(listed.iter().filter_map(|table| Some(table["name"].as_str()?.into())).collect())
    }

    async fn found(&self, route: Vec<String>, reply: &Value) -> Result<Found> {
        let about = |error: Error| error.context(format_args!("table `{}.{}`", route[1], route[3]));
        let metadata = Metadata::of(reply).map_err(about)?;
        let address = self.open(&metadata.stored.location, Some((&route, reply))).await.map_err(about)?;
        Ok(Found { store: address.open().map_err(about)?, address, rest: Arc::clone(&self.rest), route, metadata })
    }

    pub async fn load(&self, namespace: &str, name: &str) -> Result<Option<Found>> {
        let route = route(&[namespace, "tables", name]);
        match self.rest.get(&route).await? {
            Some(reply) => self.found(route, &reply).await.map(Some),
            None => Ok(None),
        }
    }

    /// Returns `None` if someone else has created it first.
    pub async fn create(&self, namespace: &str, name: &str, definition: &Definition) -> Result<Option<Found>> {
        let reply = self
            .rest
            .call(Method::POST, &route(&[namespace, "tables"]), &[], Some(&creation(name, definition)?))
            .await?;
        match reply.status {
            StatusCode::CONFLICT if reply.was_repeated => self.load(namespace, name).await,
            StatusCode::CONFLICT if self.load(namespace, name).await?.is_some() => Ok(None),
            _ => {
                let created = self.rest.accepted(&format!("create the table `{name}`"), reply)?;
                let found = self.found(route(&[namespace, "tables", name]), &created).await;
                // One whose files we cannot reach would only be in the way.
                if found.as_ref().is_err_and(|error| !error.is_transient()) {
                    let _ = self.drop_table(namespace, name).await;
                }
                found.map(Some)
            }
        }
    }

    /// The catalog removes the table's files, if it is willing to.
    pub async fn drop_table(&self, namespace: &str, name: &str) -> Result<()> {
        let route = route(&[namespace, "tables", name]);
        let drop_it = async |purges: &str| match self
            .rest
            .call(Method::DELETE, &route, &[("purgeRequested", purges)], None)
            .await?
        {
            reply if reply.status == StatusCode::NOT_FOUND => Ok(()),
            reply => self.rest.accepted(&format!("drop the table `{name}`"), reply).map(drop),
        };
        match drop_it("true").await {
            Err(refusal) if !refusal.is_transient() => {
                drop_it("false").await?;
                tracing::warn!("the table `{name}` is dropped, and its files stay: {}", refusal.message());
                Ok(())
            }
            outcome => outcome,
        }
    }
}
