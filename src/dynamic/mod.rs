//! What a dynamic table is, and what its refreshes leave with it. The statements are in `engine::dynamic`.

pub mod commit;
pub mod definition;
pub mod ledger;
pub mod modes;
pub mod origins;
pub mod resource;
pub mod scope;

pub fn now_micros() -> i64 {
    chrono::Utc::now().timestamp_micros()
}
