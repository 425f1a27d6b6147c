//! The search for the FP4 scales that leave the least squared error, in 16 blocks at once.
//!
//! The arithmetic and its order are those of the reference's `search` module.

use mxcast_core::ScaleType;
use mxcast_core::reference::search::neighbours;

use crate::codec::{Codec, E2M1, E4M3, UE5M3, biased_power_of_two};
use crate::panel::amax;
use crate::scale::{Scale, TensorScale, mx_multiplier};
use crate::simd::{LANES, Register, Vector};

/// One block of each line of a panel, with `BLOCK` values.
pub(crate) struct Search<'a, R, const BLOCK: usize> {
    magnitudes: [Vector<R>; BLOCK],
    /// What the squared error at each position is multiplied by.
    weights: &'a [f32; BLOCK],
    /// A power of two that brings each amax near 1, so that squares neither overflow nor vanish.
    unit: Vector<R>,
}

/// Scales that are tried.
#[derive(Clone, Copy)]
struct Candidate<R> {
    scale: Scale<R>,
    /// What the elements are multiplied by when they are decoded.
    factor: Vector<R>,
}

impl<'a, R: Register, const BLOCK: usize> Search<'a, R, BLOCK> {
    #[inline(always)]
    pub fn new(values: &[Vector<R>; BLOCK], weights: &'a [f32; BLOCK]) -> Self {
        let mut magnitudes = *values;
        for i in 0..BLOCK {
            magnitudes[i] = values[i].abs();
        }
        let unit = mx_multiplier((amax(values) >> 23).int_max(1).int_min(253));
        Self { magnitudes, weights, unit }
    }

    /// The best scales near the `usual` codes. Only a smaller error wins, so a tie goes to the usual
    /// scale and otherwise to the lowest code. MX scales do not use `tensor`.
    #[inline(always)]
    pub fn best(
        &self,
        usual: Vector<R>,
        scale_type: ScaleType,
        tensor: TensorScale<R>,
    ) -> Scale<R> {
        let (distances, codes) = neighbours(scale_type);
        let first = Candidate::new(usual, scale_type, tensor);
        let (mut best, mut least) = (first.scale, self.error(first));
        for distance in distances {
            if distance == 0 {
                continue;
            }
            let code = usual.int_add(distance as u32);
            // A code that does not exist is replaced by the usual one, which cannot beat itself.
            let code = code.if_among(&codes, code, usual);
            let candidate = Candidate::new(code, scale_type, tensor);
            let error = self.error(candidate);
            best = Scale {
                code: error.if_less(least, code, best.code),
                multiplier: error.if_less(least, candidate.scale.multiplier, best.multiplier),
            };
            least = error.min(least);
        }
        best
    }

    #[inline(always)]
    fn error(&self, Candidate { scale, factor }: Candidate<R>) -> Vector<R> {
        // Rounding is symmetric, so the sign that a negative amax gives can move to the factor.
        let (multiplier, factor) = (scale.multiplier.abs(), factor ^ scale.multiplier.sign());
        let mut total = Vector::zero();
        for first in (0..BLOCK).step_by(LANES) {
            let mut sum = Vector::<R>::zero();
            for i in first..first + LANES {
                let x = self.magnitudes[i];
                let difference = (E2M1.round_magnitude(x * multiplier) * factor - x) * self.unit;
                sum = sum + difference * difference * self.weights[i];
            }
            total = total + sum;
        }
        total
    }
}

impl<R: Register> Candidate<R> {
    #[inline(always)]
    fn new(code: Vector<R>, scale_type: ScaleType, tensor: TensorScale<R>) -> Self {
        match scale_type {
            ScaleType::E4M3 => Self::under(tensor, code, E4M3),
            ScaleType::UE5M3 => Self::under(tensor, code, UE5M3),
            _ => Self {
                scale: Scale { code, multiplier: mx_multiplier(code) },
                factor: biased_power_of_two(code),
            },
        }
    }

    #[inline(always)]
    fn under(tensor: TensorScale<R>, code: Vector<R>, scale_type: Codec) -> Self {
        let value = scale_type.decode(code);
        Self {
            scale: Scale { code, multiplier: tensor.multiplier(value) },
            factor: tensor.factor(value),
        }
    }
}
