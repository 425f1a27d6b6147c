//! The scales of 16 blocks at once. Each rule is that of the reference's `block` module.

use mxcast_core::groups::Member;
use mxcast_core::job::GlobalAmax;
use mxcast_core::{Direction, ErrorMetric, Float, ScaleRounding};

use crate::codec::{Codec, E2M1, E4M3, biased_power_of_two};
use crate::region::Lines;
use crate::simd::{Register, Vector};
use crate::values::widen;

/// The scales of one block of each line.
#[derive(Clone, Copy)]
pub(crate) struct Scale<R> {
    /// The bytes that are stored.
    pub code: Vector<R>,
    /// What each element is multiplied by before it is encoded.
    pub multiplier: Vector<R>,
}

impl<R: Register> Scale<R> {
    /// The scales of MX blocks whose largest magnitudes are `amax`.
    #[inline(always)]
    pub fn mx(amax: Vector<R>, element: Codec, rounding: ScaleRounding) -> Self {
        let code = if rounding == ScaleRounding::Up {
            let ideal = amax * (1.0 / element.largest);
            let above = (ideal.int_add(0x7F_FFFF) >> 23).int_min(254);
            // Code 0 is 2^-127, which lies halfway through the subnormals.
            ideal.if_at_most(1 << 22, 0, above)
        } else {
            let half_step =
                u32::from(rounding == ScaleRounding::Even) << (22 - element.kind.fraction_bits);
            (amax.int_add(half_step) >> 23)
                .int_add(element.largest_exponent.wrapping_neg())
                .int_max(0)
        };
        Self { code, multiplier: mx_multiplier(code) }
    }
}

/// The inverses of MX scales: those whose codes are 254 - `code`.
#[inline(always)]
pub(crate) fn mx_multiplier<R: Register>(code: Vector<R>) -> Vector<R> {
    biased_power_of_two((code ^ u32::MAX).int_add(255))
}

/// The amax that each of `lines` is relative to, or its gain. `amax` must be that of a running job.
#[inline(always)]
pub(crate) unsafe fn global_amax<R: Register>(
    amax: &GlobalAmax,
    member: &Member,
    direction: Direction,
    lines: Lines,
    per_line: bool,
) -> Vector<R> {
    let first = member.first_amax(direction, per_line);
    // SAFETY: the array has an amax for each member, or for each line.
    unsafe {
        match per_line && !amax.data.is_null() {
            true => widen(amax.data.add(first + lines.first).cast(), Float::F32, lines.count),
            false => Vector::splat(amax.get(first)),
        }
    }
}

/// NVFP4's second level of scale, for each line.
#[derive(Clone, Copy)]
pub(crate) struct TensorScale<R> {
    amax: Vector<R>,
    range: f32,
    gain: Vector<R>,
    inverse_gain: Vector<R>,
}

/// How 4over6 compares its candidates.
#[derive(Clone, Copy)]
pub(crate) struct FourOverSix {
    pub metric: ErrorMetric,
    pub fast: bool,
    pub block_2d: bool,
}

impl<R: Register> TensorScale<R> {
    /// The scale that maps each amax to `range`. `given` are the amaxes, or else their gains.
    #[inline(always)]
    pub fn new(given: Vector<R>, is_gain: bool, range: f32) -> Self {
        let (amax, gain) = if is_gain { (range / given, given) } else { (given, range / given) };
        let gain = gain.min(f32::MAX);
        let gain = amax.abs().if_at_most(0.0, 1.0, gain.abs().if_at_most(0.0, 1.0, gain));
        Self { amax, range, gain, inverse_gain: 1.0 / gain }
    }

    /// The multipliers of blocks whose scales have these values.
    #[inline(always)]
    pub fn multiplier(self, scale: Vector<R>) -> Vector<R> {
        (1.0 / (scale * self.inverse_gain)).min(f32::MAX)
    }

    /// What the elements of blocks whose scales have these values are multiplied by when decoded.
    #[inline(always)]
    pub fn factor(self, scale: Vector<R>) -> Vector<R> {
        scale * self.amax * (1.0 / self.range)
    }

    #[inline(always)]
    fn nearest(self, ideal: Vector<R>, scale_type: Codec) -> Scale<R> {
        Scale {
            code: scale_type.encode(ideal) & 0xFF,
            multiplier: self.multiplier(scale_type.round(ideal)),
        }
    }

    /// The scales of blocks whose largest magnitudes are `amax`.
    #[inline(always)]
    pub fn block(self, amax: Vector<R>, scale_type: Codec) -> Scale<R> {
        self.nearest((amax * (self.gain * (1.0 / 6.0))).min(f32::MAX), scale_type)
    }

    /// The better of the scales that map `amax` to 6 and to 4.
    #[inline(always)]
    pub fn four_over_six(
        self,
        amax: Vector<R>,
        values: &[Vector<R>],
        rule: FourOverSix,
    ) -> Scale<R> {
        let ideal = amax / 6.0 * self.gain;
        let six = self.nearest(ideal.min(E4M3.largest), E4M3);
        let four = self.nearest((ideal * 1.5).min(E4M3.largest), E4M3);
        let errors = [self.error(values, four, rule), self.error(values, six, rule)];
        Scale {
            code: errors[0].if_less(errors[1], four.code, six.code),
            multiplier: errors[0].if_less(errors[1], four.multiplier, six.multiplier),
        }
    }

    #[inline(always)]
    fn error(self, values: &[Vector<R>], scale: Scale<R>, rule: FourOverSix) -> Vector<R> {
        let (mut sum, step) = (Vector::<R>::zero(), E4M3.decode(scale.code));
        for &x in values {
            let scaled = E2M1.round(x * scale.multiplier) * step;
            let difference = match rule.fast {
                true => scaled - x * self.gain,
                false => scaled * self.amax / self.range - x,
            };
            let squared = rule.metric == ErrorMetric::Mse;
            sum = sum + if squared { difference * difference } else { difference.abs() };
        }
        if rule.block_2d { Vector::splat(sum.sum()) } else { sum }
    }
}
