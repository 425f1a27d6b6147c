//! The arithmetic of one block: its scale, and the code of each element.

use crate::minifloat::{E2M1, E4M3, Minifloat, power_of_two};
use crate::{ErrorMetric, ScaleRounding};

/// The largest magnitude among `values`, skipping NaN.
pub fn amax(values: impl IntoIterator<Item = f32>) -> f32 {
    values
        .into_iter()
        .map(f32::abs)
        .fold(0.0, |amax, value| if value > amax { value } else { amax })
}

/// A block's scale.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scale {
    /// The byte that is stored.
    pub code: u8,
    /// What each element is multiplied by before it is encoded.
    pub multiplier: f32,
}

/// The scale of an MX block whose largest magnitude is `amax`.
pub fn mx_scale(amax: f32, element: Minifloat, rounding: ScaleRounding) -> Scale {
    let below = |bits: u32| ((bits >> 23) as i32 - element.largest_exponent()).max(0);
    let exponent = match rounding {
        ScaleRounding::Up => {
            let bits = (amax * (1.0 / element.largest())).to_bits();
            let (field, fraction) = (bits >> 23, bits & 0x7F_FFFF);
            // Code 0 is 2^-127, which lies halfway through the subnormals.
            let above = if field == 0 { fraction > 0x40_0000 } else { fraction != 0 };
            (field + u32::from(above)).min(254) as i32
        }
        ScaleRounding::Floor => below(amax.to_bits()),
        ScaleRounding::Even => below(amax.to_bits() + (1 << (22 - element.fraction_bits))),
    };
    Scale { code: exponent as u8, multiplier: power_of_two(127 - exponent) }
}

/// NVFP4's scale for the whole tensor, and the block scales under it.
#[derive(Clone, Copy, Debug)]
pub struct TensorScale {
    /// The tensor's amax.
    pub amax: f32,
    /// What it is mapped to.
    pub range: f32,
    /// Their quotient, kept finite and above zero.
    pub gain: f32,
}

impl TensorScale {
    /// The scale that maps `amax` to `range`.
    pub fn new(amax: f32, range: f32) -> Self {
        Self::guarded(amax, range, range / amax)
    }

    /// The scale with this `gain`.
    pub fn of_gain(gain: f32, range: f32) -> Self {
        Self::guarded(range / gain, range, gain)
    }

    fn guarded(amax: f32, range: f32, gain: f32) -> Self {
        let gain = gain.min(f32::MAX);
        Self { amax, range, gain: if amax == 0.0 || gain == 0.0 { 1.0 } else { gain } }
    }

    /// The scale nearest to `ideal`.
    fn nearest(&self, ideal: f32, scale_type: Minifloat) -> Scale {
        self.of_code(scale_type.encode(ideal), scale_type)
    }

    /// The scale that is stored as `code`.
    pub fn of_code(&self, code: u8, scale_type: Minifloat) -> Scale {
        Scale {
            code,
            multiplier: (1.0 / (scale_type.decode(code) * (1.0 / self.gain))).min(f32::MAX),
        }
    }

    /// What the elements of a block with this scale `code` are multiplied by when they are decoded.
    pub fn factor(&self, code: u8, scale_type: Minifloat) -> f32 {
        scale_type.decode(code) * self.amax * (1.0 / self.range)
    }

    /// The scale of a block whose largest magnitude is `amax`.
    pub fn block(&self, amax: f32, scale_type: Minifloat) -> Scale {
        self.nearest((amax * (self.gain * (1.0 / 6.0))).min(f32::MAX), scale_type)
    }

    /// The two scales that 4over6 tries: those that map `amax` to 6 and to 4.
    pub fn candidates(&self, amax: f32) -> [Scale; 2] {
        let ideal = amax / 6.0 * self.gain;
        [ideal, ideal * 1.5].map(|ideal| self.nearest(ideal.min(448.0), E4M3))
    }

    /// The error that `scale` leaves in `values`, summed in order.
    pub fn error(&self, values: &[f32], scale: Scale, metric: ErrorMetric, fast: bool) -> f32 {
        values.iter().fold(0.0, |sum, &x| {
            let scaled = E2M1.decode(E2M1.encode(x * scale.multiplier)) * E4M3.decode(scale.code);
            let difference =
                if fast { scaled - x * self.gain } else { scaled * self.amax / self.range - x };
            sum + match metric {
                ErrorMetric::Mae => difference.abs(),
                ErrorMetric::Mse => difference * difference,
            }
        })
    }
}

/// Adds the errors of a 2D block's lines as a tree.
pub fn tree_sum(mut errors: [f32; 16]) -> f32 {
    for half in [8, 4, 2, 1] {
        for k in 0..half {
            errors[k] += errors[k + half];
        }
    }
    errors[0]
}

/// The E2M1 code of `value`, rounded away from zero with a probability of its distance from the
/// value below, in 256ths of a step.
pub fn encode_stochastic(value: f32, random: u8) -> u8 {
    if value.is_nan() {
        return E2M1.nan_code;
    }
    // The magnitude's place among the codes, in 256ths. Each product is exact.
    let y = value.abs().min(E2M1.largest());
    let place = ((y * 512.0) as u32).min((y * 256.0) as u32 + 512).min((y * 128.0) as u32 + 1024);
    let code = ((place + u32::from(random)) / 256) as u8;
    if value.is_sign_negative() { code | E2M1.sign } else { code }
}
