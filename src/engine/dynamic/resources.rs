//! `CREATE`, `DROP` and `SHOW WAREHOUSES`.

use std::sync::Arc;

use freshet_api::{Error, Options, Result, error::some_of, options::units::show_size, types::same_name};

use crate::{
    dynamic::resource::{LOCAL, Resource, SERVERLESS},
    engine::{Rows, Session},
    sql::ast::{Ident, IfExists},
};

impl Session {
    pub(in crate::engine) fn resource_named(&self, name: &str) -> Result<Arc<Resource>> {
        if let Some(resource) = self.shared.resources.built_in(name) {
            return Ok(resource);
        }
        let created = self.warehouse.store.resources()?;
        match created.iter().find(|(other, _)| same_name(other, name)) {
            Some((name, options)) => self.shared.resources.named(name, options),
            None => {
                let names = [SERVERLESS, LOCAL].into_iter().chain(created.iter().map(|(name, _)| &**name));
                Err(Error::new(format!("the computing resource `{name}` does not exist"))
                    .hint(format!("make it with CREATE WAREHOUSE, or name one of {}", some_of(names))))
            }
        }
    }

    pub(super) fn create_resource(&self, name: &Ident, if_exists: IfExists, options: &Options) -> Result<()> {
        if name.text.is_empty() || self.shared.resources.built_in(&name.text).is_some() {
            return Err(Error::new(format!("`{name}` cannot name a new warehouse"))
                .hint("choose another name")
                .at(name.span));
        }
        self.shared.resources.size(options)?;
        match (self.warehouse.store.resources()?.into_iter().find(|(other, _)| name.is(other)), if_exists) {
            (Some(_), IfExists::Fail) => Err(Error::new(format!("the warehouse `{name}` already exists"))
                .hint("write IF NOT EXISTS to keep it, or CREATE OR REPLACE WAREHOUSE to change it")
                .at(name.span)),
            (Some((_, stored)), IfExists::Keep) => {
                if !stored.reads_like(options) {
                    tracing::warn!(
                        "the warehouse `{name}` exists with different options, which stay; CREATE OR REPLACE WAREHOUSE would change them"
                    );
                }
                Ok(())
            }
            _ => self.warehouse.store.put_resource(&name.text, options),
        }
    }

    pub(super) fn drop_resource(&mut self, name: &Ident, may_be_absent: bool) -> Result<()> {
        if !self.warehouse.store.resources()?.iter().any(|(other, _)| name.is(other)) {
            let error =
                Error::new(format!("no warehouse `{name}` has been created")).hint("SHOW WAREHOUSES lists them");
            return if may_be_absent { Ok(()) } else { Err(error.at(name.span)) };
        }
        let mut users = self.warehouse.store.dynamic_tables()?;
        users.retain(|table| table.scheduled_resource().is_ok_and(|resource| name.is(&resource)));
        if !users.is_empty() {
            let users = some_of(users.iter().map(|table| &table.name));
            return Err(Error::new(format!("the warehouse `{name}` is used by {users}"))
                .hint("first ALTER DYNAMIC TABLE .. SET (computing_resource = ..)")
                .at(name.span));
        }
        self.resource.take_if(|current| name.is(current));
        self.warehouse.store.remove_resource(&name.text)
    }

    pub(super) fn list_resources(&self) -> Result<Rows> {
        let built_in = [SERVERLESS, LOCAL].map(|name| (name.to_owned(), Options::default()));
        let row = |(name, options): (String, Options)| {
            let size = self.shared.resources.size(&options)?;
            let scheduler = size.cluster.map(|cluster| cluster.scheduler.to_string());
            Ok([Some(name), Some(size.parallelism.to_string()), Some(show_size(size.memory)), scheduler])
        };
        let rows =
            built_in.into_iter().chain(self.warehouse.store.resources()?).map(row).collect::<Result<Vec<_>>>()?;
        Ok(Rows::of_text(["name", "parallelism", "memory", "scheduler"], rows))
    }
}
