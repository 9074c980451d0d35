//! Dates and times. Instants are seen in the session's zone.

mod arithmetic;
mod clocks;
mod conversions;
mod java_pattern;
mod moment;
mod parts;
mod zoned;

use arrow::array::ArrayRef;
use datafusion::logical_expr::ScalarUDF;
use freshet_api::types::Zone;

use self::moment::Offsets;
pub use self::zoned::mended;
use super::{
    call::Call,
    function::{Forms, Function, Returns},
};

pub fn functions(zone: &Zone, each_chunk: bool) -> Vec<Function> {
    let groups = [
        arithmetic::functions(zone),
        clocks::functions(zone, each_chunk),
        conversions::functions(zone),
        parts::functions(zone),
    ];
    groups.into_iter().flatten().collect()
}

pub fn local_time(zone: &Zone) -> ScalarUDF {
    conversions::to_timestamp(zone).into()
}

pub fn instant(zone: &Zone) -> ScalarUDF {
    conversions::to_timestamp_ltz(zone).into()
}

pub fn multiply_interval() -> ScalarUDF {
    arithmetic::multiply_interval().into()
}

fn in_zone(
    zone: &Zone,
    name: &'static str,
    forms: Forms,
    returns: impl Into<Returns>,
    body: impl Fn(&Call, &Offsets) -> Result<ArrayRef, String> + Send + Sync + 'static,
) -> Function {
    let zone = zone.clone();
    Function::new(name, forms, returns, move |call| body(call, &Offsets::new(zone.clone())))
}
