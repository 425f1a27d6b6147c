//! The search for the FP4 block scale that leaves the least squared error.

use std::ops::RangeInclusive;

use super::block::{self, Scale, TensorScale};
use crate::ScaleType;
use crate::minifloat::{E2M1, decode_e8m0, power_of_two};

/// The codes that are tried, as distances from the usual one, and the codes that they must be among.
pub const fn neighbours(scale_type: ScaleType) -> (RangeInclusive<i32>, RangeInclusive<i32>) {
    match scale_type.minifloat() {
        None => (-1..=1, 0..=254),
        Some(minifloat) => (-3..=7, 1..=minifloat.largest_code as i32),
    }
}

/// A power of two that brings `amax` near 1, so that squared errors neither overflow nor vanish.
pub fn unit(amax: f32) -> f32 {
    power_of_two(127 - ((amax.to_bits() >> 23) as i32).clamp(1, 253))
}

/// The best scale for `values`, whose `weights` are 1 if there are none.
///
/// Errors are those of the values that dequantizing gives. Only a smaller error wins, so a tie goes
/// to the `usual` scale and otherwise to the lowest code, and a block with a NaN keeps its scale.
pub fn best(
    values: &[f32],
    weights: Option<&[f32]>,
    usual: Scale,
    scale_type: ScaleType,
    tensor: TensorScale,
) -> Scale {
    let unit = unit(block::amax(values.iter().copied()));
    let error = |scale: Scale| {
        let factor = match scale_type.minifloat() {
            None => decode_e8m0(scale.code),
            Some(minifloat) => tensor.factor(scale.code, minifloat),
        };
        let term = |i: usize| {
            let x = values.get(i).map_or(0.0, |x| x.abs());
            let d = (E2M1.decode(E2M1.encode(x * scale.multiplier)) * factor - x) * unit;
            weights.map_or(d * d, |weights| d * d * weights.get(i).unwrap_or(&0.0))
        };
        // Each 16 are added in order. A ragged block counts as padded with zeros.
        let run = |first: usize| (first..first + 16).fold(0.0, |sum, i| sum + term(i));
        if scale_type == ScaleType::E8M0 { run(0) + run(16) } else { run(0) }
    };
    let (distances, codes) = neighbours(scale_type);
    let candidates = distances
        .map(|distance| i32::from(usual.code) + distance)
        .filter(|code| codes.contains(code))
        .map(|code| match scale_type.minifloat() {
            None => Scale { code: code as u8, multiplier: power_of_two(127 - code) },
            Some(minifloat) => tensor.of_code(code as u8, minifloat),
        });
    let mut best = (usual, error(usual));
    for (scale, error) in candidates.map(|scale| (scale, error(scale))) {
        if error < best.1 {
            best = (scale, error);
        }
    }
    best.0
}
