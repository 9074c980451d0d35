//! A sum of floats that is rounded only when it is read, so that a value which came and went leaves no trace.

use std::sync::{Arc, LazyLock};

use arrow::{
    array::{ArrayRef, AsArray, Float64Array},
    datatypes::{DataType, Float64Type, Int64Type},
};
use datafusion::{
    common::{Result, ScalarValue, exec_datafusion_err},
    logical_expr::{Accumulator, AggregateUDF, ColumnarValue, Expr, ScalarUDF, Volatility, create_udaf, create_udf},
};
use num_bigint::{BigInt, Sign};

/// The values within this many binary places above the window's own are added without big arithmetic.
const WINDOW_WIDTH: u64 = 60;

/// Every finite float is a whole number of 2^-1074, which is the unit here.
#[derive(Clone, Debug, Default)]
struct Sum {
    /// How many values were NaN, infinite, and negatively infinite.
    specials: [i64; 3],
    total: BigInt,
    /// A further part of the total, and the places that it is shifted by.
    window: (i128, u64),
}

impl Sum {
    fn add(&mut self, value: f64) {
        if !value.is_finite() {
            self.specials[if value.is_nan() { 0 } else { 1 + usize::from(value < 0.0) }] += 1;
            return;
        }
        let (exponent, fraction) = ((value.to_bits() >> 52) & 0x7ff, i128::from(value.to_bits() & ((1 << 52) - 1)));
        let (size, place) = if exponent == 0 { (fraction, 0) } else { (fraction | (1 << 52), exponent - 1) };
        let digits = if value < 0.0 { -size } else { size };
        if self.window.0 == 0 {
            self.window.1 = place.saturating_sub(WINDOW_WIDTH / 2);
        }
        let shift = place.checked_sub(self.window.1).filter(|shift| *shift <= WINDOW_WIDTH);
        match shift.and_then(|shift| self.window.0.checked_add(digits << shift)) {
            Some(sum) => self.window.0 = sum,
            None if digits == 0 => {}
            None => (self.total, self.window) = (self.whole() + (BigInt::from(digits) << place), (0, 0)),
        }
    }

    fn whole(&self) -> BigInt {
        &self.total + (BigInt::from(self.window.0) << self.window.1)
    }

    /// Equal sums have equal bytes: the three counts, the number of trailing zero bits, and the bits above those.
    fn encode(&self) -> Vec<u8> {
        let whole = self.whole();
        let zeros = whole.trailing_zeros().unwrap_or_default();
        let head = self.specials.iter().copied().chain([zeros as i64]).flat_map(i64::to_le_bytes);
        head.chain((whole >> zeros).to_signed_bytes_le()).collect()
    }

    fn merge(&mut self, encoded: &[u8], weight: i64) -> Result<()> {
        let damaged = || exec_datafusion_err!("a stored sum is damaged");
        let (head, digits) = encoded.split_at_checked(32).ok_or_else(damaged)?;
        let head: Vec<_> = head.as_chunks().0.iter().map(|bytes| i64::from_le_bytes(*bytes)).collect();
        self.specials.iter_mut().zip(&head).for_each(|(own, other)| *own += other * weight);
        self.total += (BigInt::from_signed_bytes_le(digits) << u16::try_from(head[3]).map_err(|_| damaged())?) * weight;
        Ok(())
    }

    fn rounded(&self) -> f64 {
        match self.specials.map(|count| count > 0) {
            [true, ..] | [_, true, true] => return f64::NAN,
            [_, true, _] => return f64::INFINITY,
            [_, _, true] => return f64::NEG_INFINITY,
            _ => {}
        }
        let (sign, size) = self.whole().into_parts();
        let dropped = size.bits().saturating_sub(64);
        // The last bit stands for all that were dropped, which settles ties.
        let is_inexact = size.trailing_zeros().is_some_and(|zeros| zeros < dropped);
        let top = (size >> dropped).iter_u64_digits().next().unwrap_or_default() | u64::from(is_inexact);
        let exponent = dropped as i32 - 1074;
        let size = top as f64 * 2f64.powi(exponent / 2) * 2f64.powi(exponent - exponent / 2);
        if sign == Sign::Minus { -size } else { size }
    }
}

impl Accumulator for Sum {
    fn update_batch(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        let [sums, weights] = arguments else {
            arguments[0].as_primitive::<Float64Type>().iter().flatten().for_each(|value| self.add(value));
            return Ok(());
        };
        let mut weighted = sums.as_binary::<i32>().iter().zip(weights.as_primitive::<Int64Type>().values());
        weighted.try_for_each(|(sum, weight)| sum.map_or(Ok(()), |sum| self.merge(sum, *weight)))
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        states[0].as_binary::<i32>().iter().flatten().try_for_each(|sum| self.merge(sum, 1))
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![self.evaluate()?])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(ScalarValue::Binary(Some(self.encode())))
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.total.bits() as usize / 8
    }
}

fn function(name: &str, takes: Vec<DataType>) -> AggregateUDF {
    let (gives, state) = (Arc::new(DataType::Binary), Arc::new(vec![DataType::Binary]));
    create_udaf(name, takes, gives, Volatility::Immutable, Arc::new(|_| Ok(Box::new(Sum::default()))), state)
}

/// Always the same one, so that two calls on one argument are equal.
pub fn of_floats() -> AggregateUDF {
    static FUNCTION: LazyLock<AggregateUDF> = LazyLock::new(|| function("exact_sum", vec![DataType::Float64]));
    FUNCTION.clone()
}

fn sum_of_sums() -> AggregateUDF {
    function("exact_sum_of_sums", vec![DataType::Binary, DataType::Int64])
}

pub fn of_sums(sum: Expr, weight: Expr) -> Expr {
    sum_of_sums().call(vec![sum, weight])
}

pub fn aggregates() -> [AggregateUDF; 2] {
    [of_floats(), sum_of_sums()]
}

pub fn rounded(sum: Expr) -> Expr {
    rounding().call(vec![sum])
}

pub fn rounding() -> ScalarUDF {
    let round = |arguments: &[ColumnarValue]| {
        let one = |encoded| {
            let mut sum = Sum::default();
            sum.merge(encoded, 1).map(|()| sum.rounded())
        };
        let sums = ColumnarValue::values_to_arrays(arguments)?;
        let floats = sums[0].as_binary::<i32>().iter().map(|sum| sum.map(one).transpose());
        Ok(ColumnarValue::Array(Arc::new(floats.collect::<Result<Float64Array>>()?)))
    };
    create_udf("rounded", vec![DataType::Binary], DataType::Float64, Volatility::Immutable, Arc::new(round))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sum(values: &[f64]) -> Sum {
        let mut sum = Sum::default();
        values.iter().for_each(|value| sum.add(*value));
        sum
    }

    #[test]
    fn two_values_round_as_the_processor_rounds_them() {
        let values = [0.0, 0.1, -0.3, 1.0, 1e16, -1e31, 5e-324, 2.2e-308, f64::MAX, f64::EPSILON / 2.0, f64::INFINITY];
        for (a, b) in values.iter().flat_map(|a| values.iter().map(move |b| (*a, *b))) {
            assert_eq!(sum(&[a, b]).rounded(), a + b, "{a} + {b}");
        }
        assert_eq!(sum(&[0.1; 1_000_000]).rounded(), 100_000.0);
    }

    #[test]
    fn what_came_and_went_leaves_no_trace() {
        let mut all = sum(&[0.1, 1e31, f64::NAN, 0.25, f64::NEG_INFINITY]);
        assert!(all.rounded().is_nan());
        all.merge(&sum(&[f64::NEG_INFINITY, f64::NAN, 1e31]).encode(), -1).unwrap();
        assert_eq!((all.rounded(), all.encode()), (0.35, sum(&[0.25, 0.1]).encode()));
    }
}
