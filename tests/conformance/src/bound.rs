//! The float64 product of decoded values, and how far an output may be from it.

use mxcast_core::Float;

use crate::{Buffer, POISON, Verdict};

/// The range of float32's normal numbers.
const TINY: f64 = f32::MIN_POSITIVE as f64;
const HUGE: f64 = f32::MAX as f64;

/// What one output must be.
#[derive(Clone, Copy, Debug)]
pub enum Expectation {
    /// What it was before the call.
    Untouched,
    /// NaN if this is, and else not finite.
    NotFinite(f64),
    /// Within the second number of the first.
    Near(f64, f64),
    /// Anything: a weight or a sum is too large for float32, so the bound says nothing.
    Unbounded,
}

/// One row of either operand, in float64.
pub struct ExactRow {
    /// The values without their tensor scale.
    values: Vec<f64>,
    scale: f64,
    /// The columns whose values are not normal float32 numbers. The bound leaves them out.
    subnormal: Vec<usize>,
    overflows: bool,
}

impl ExactRow {
    pub(crate) fn new(values: Vec<f64>, scale: f64) -> Self {
        let is_subnormal = |&col: &usize| values[col] != 0.0 && (values[col] * scale).abs() < TINY;
        let subnormal = (0..values.len()).filter(is_subnormal).collect();
        let overflows = values.iter().any(|value| value.is_finite() && value.abs() > HUGE);
        Self { values, scale, subnormal, overflows }
    }

    /// The manual's bound: eps |y| + 2^-15 sum |x| |w|, and what underflows in float32 or `dtype`.
    pub fn times(&self, x: &Self, bias: f64, dtype: Float) -> Expectation {
        let (mut sum, mut magnitude) = (0.0, 0.0);
        for (x, w) in x.values.iter().zip(&self.values) {
            sum += x * w;
            magnitude += (x * w).abs();
        }
        let scale = self.scale * x.scale;
        let y = sum * scale + bias;
        if self.overflows || x.overflows {
            return Expectation::Unbounded;
        } else if !y.is_finite() {
            return Expectation::NotFinite(y);
        } else if magnitude * self.scale.max(scale).max(1.0) > HUGE / 2.0 {
            return Expectation::Unbounded;
        }
        let epsilon = dtype.widen(dtype.narrow(1.0) + 1) - 1.0;
        let subnormal = self.subnormal.iter().chain(&x.subnormal);
        let left_out: f64 = subnormal.map(|&col| (x.values[col] * self.values[col]).abs()).sum();
        let underflow = x.values.len() as f64 * TINY * scale.max(x.scale).max(1.0);
        let slack =
            (magnitude / 32768.0 + left_out) * scale + underflow + f64::from(dtype.widen(1));
        Expectation::Near(y, f64::from(epsilon) * y.abs() + slack)
    }
}

/// Compares each value of `out` with its expectation.
pub fn judge(what: &str, expectations: &[Expectation], out: &Buffer) -> Verdict {
    let (dtype, values) = (Float::of(out.dtype).expect("a buffer of values"), out.values());
    assert_eq!(expectations.len(), values.len(), "{what}");
    let unbounded = expectations.iter().filter(|each| matches!(each, Expectation::Unbounded));
    assert!(2 * unbounded.count() <= values.len(), "the bound says too little about this case");
    let largest = f64::from(dtype.widen(dtype.narrow(f32::INFINITY) - 1));
    let poison = dtype.widen(u32::from_le_bytes([POISON; 4]) >> (32 - out.dtype.bits()));
    let is_wrong = |&index: &usize| match (expectations[index], f64::from(values[index])) {
        (Expectation::Untouched, found) => found != poison.into(),
        (Expectation::NotFinite(y), found) => found.is_finite() || y.is_nan() && !found.is_nan(),
        (Expectation::Near(y, bound), found) if found.is_infinite() => {
            y * found.signum() + bound < largest
        }
        (Expectation::Near(y, bound), found) => found.is_nan() || (found - y).abs() > bound,
        (Expectation::Unbounded, _) => false,
    };
    let wrong: Vec<_> = (0..values.len()).filter(is_wrong).collect();
    let Some(&last) = wrong.last() else { return Ok(()) };
    let place = |index| (index / out.shape[1], index % out.shape[1]);
    let describe =
        |&i: &usize| format!("{:?} {:e}, not {:?}", place(i), values[i], expectations[i]);
    let first: Vec<_> = wrong.iter().take(4).map(describe).collect();
    let (count, len) = (wrong.len(), values.len());
    Err(format!(
        "{what}: {count} of {len} are wrong (last: {:?}); {}",
        place(last),
        first.join("; ")
    ))
}
