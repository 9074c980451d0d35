//! JSON text. Numbers keep their spelling.

mod building;
mod document;
mod path;
mod picking;

use super::function::Function;

pub fn functions() -> Vec<Function> {
    building::functions().into_iter().chain(picking::functions()).collect()
}
