//! The Flink and Hive functions that DataFusion lacks, or has with another meaning.

mod call;
mod compiled;
mod concat;
mod encodings;
pub mod extremes;
mod function;
mod java_regex;
mod json;
mod numbers;
mod regexps;
mod text;
mod time;
mod urls;

use datafusion::logical_expr::ScalarUDF;
use freshet_api::types::Zone;

pub use self::time::{instant, local_time, mended, multiply_interval};

/// `each_chunk` makes the clock functions tick, where a single query sees one moment.
pub fn all(zone: &Zone, each_chunk: bool) -> Vec<ScalarUDF> {
    let groups = [
        encodings::functions(),
        json::functions(),
        numbers::functions(),
        regexps::functions(),
        text::functions(),
        time::functions(zone, each_chunk),
        urls::functions(),
    ];
    groups.into_iter().flatten().map(ScalarUDF::from).chain([concat::concat_ws()]).collect()
}

pub fn is_ours(function: &ScalarUDF) -> bool {
    function.inner().is::<function::Function>()
}
