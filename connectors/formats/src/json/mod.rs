//! JSON: a record is one object, or an array of objects.

mod build;
pub mod frame;
mod keys;
pub mod outline;
mod scan;
mod study;
pub mod write;

use std::borrow::Cow;

use freshet_api::{Result, shape::Shape, source::Fault};

use crate::driver::TextFormat;

pub struct Json;

impl TextFormat for Json {
    type Builder<'a> = build::Rows<'a>;

    fn builder<'a>(&'a self, shape: &'a Shape, capacity: usize) -> Result<Self::Builder<'a>> {
        build::Rows::new(shape, capacity)
    }

    fn study(&self, shape: &mut Cow<Shape>, record: &str) -> Result<(), Fault> {
        study::record(shape, record)
    }
}
