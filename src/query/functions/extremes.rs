//! `min` and `max`. With `GROUP BY`, DataFusion's lose values around a NaN, and never reach an infinity.

use std::{cmp::Ordering, sync::Arc};

use arrow::{
    array::ArrowNativeTypeOp,
    datatypes::{ArrowPrimitiveType, DataType, FieldRef, Float32Type, Float64Type},
};
use datafusion::{
    common::Result,
    functions_aggregate::min_max::{max_udaf, min_udaf},
    logical_expr::{
        Accumulator, AggregateUDF, AggregateUDFImpl, GroupsAccumulator, ReversedUDAF, Signature,
        function::{AccumulatorArgs, StateFieldsArgs},
        utils::AggregateOrderSensitivity,
    },
};
use datafusion_functions_aggregate_common::aggregate::groups_accumulator::prim_op::PrimitiveGroupsAccumulator;

#[derive(Debug, PartialEq, Eq, Hash)]
struct Extreme {
    built_in: Arc<AggregateUDF>,
    /// How a value compares with the one that it replaces.
    wins: Ordering,
}

pub fn min() -> AggregateUDF {
    Extreme { built_in: min_udaf(), wins: Ordering::Less }.into()
}

pub fn max() -> AggregateUDF {
    Extreme { built_in: max_udaf(), wins: Ordering::Greater }.into()
}

fn in_total_order<T: ArrowPrimitiveType + Send>(wins: Ordering) -> Box<dyn GroupsAccumulator> {
    let keep = move |best: &mut T::Native, value: T::Native| {
        if value.compare(*best) == wins {
            *best = value;
        }
    };
    let start = if wins == Ordering::Less { T::Native::MAX_TOTAL_ORDER } else { T::Native::MIN_TOTAL_ORDER };
    Box::new(PrimitiveGroupsAccumulator::<T, _>::new(&T::DATA_TYPE, keep).with_starting_value(start))
}

impl AggregateUDFImpl for Extreme {
    fn name(&self) -> &str {
        self.built_in.name()
    }

    fn signature(&self) -> &Signature {
        self.built_in.signature()
    }

    fn coerce_types(&self, arguments: &[DataType]) -> Result<Vec<DataType>> {
        self.built_in.coerce_types(arguments)
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        self.built_in.return_type(arguments)
    }

    fn state_fields(&self, arguments: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        self.built_in.state_fields(StateFieldsArgs { ordering_fields: &[], ..arguments })
    }

    fn accumulator(&self, arguments: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        self.built_in.accumulator(arguments)
    }

    fn create_sliding_accumulator(&self, arguments: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        self.built_in.create_sliding_accumulator(arguments)
    }

    fn groups_accumulator_supported(&self, arguments: AccumulatorArgs) -> bool {
        self.built_in.groups_accumulator_supported(arguments)
    }

    fn create_groups_accumulator(&self, arguments: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>> {
        match arguments.return_field.data_type() {
            DataType::Float32 => Ok(in_total_order::<Float32Type>(self.wins)),
            DataType::Float64 => Ok(in_total_order::<Float64Type>(self.wins)),
            _ => self.built_in.create_groups_accumulator(arguments),
        }
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    fn reverse_expr(&self) -> ReversedUDAF {
        ReversedUDAF::Identical
    }
}
