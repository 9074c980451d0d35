//! `freshet serve`.

mod clients;
mod guards;
pub mod harness;
mod http;
mod lifecycle;
mod load;
mod protocol;
mod standby;
