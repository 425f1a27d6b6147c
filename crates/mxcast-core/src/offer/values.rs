//! The inputs of trials: finite, the same every time, and hard on rounding.

use std::ops::Range;

use crate::Format;
use crate::minifloat::power_of_two;

/// Values come in squares of this side, so that blocks of both directions have one character.
const SQUARE: usize = 32;

/// One value of a matrix. Each square is multiplied by two to the power of one of `exponents`.
pub(super) fn value(
    [rows, cols]: [usize; 2],
    index: usize,
    seed: u32,
    exponents: Range<i32>,
) -> f32 {
    let (row, col) = (index / cols, index % cols);
    if rows > 1024 && row == rows * 3 / 4 && col % (cols / 2) == 5 {
        // The amax of a tall matrix lies far down, once in each half, so that a kernel must look there.
        return 2.25 * power_of_two(exponents.end - 1);
    }
    let square = (row / SQUARE * cols.div_ceil(SQUARE) + col / SQUARE) as u32;
    let (random, uniform) = (mix(index as u32 * 4 + seed), uniform(index, seed));
    // Sixteenths fall on ties. Their largest is one that E2M1 or FP8 reaches exactly, which is
    // where a scale steps up.
    let sixteenths = |largest: f32| (uniform * largest * 16.0).round() / 16.0;
    let value = match square % 7 {
        1 => sixteenths(1.5),
        2 => sixteenths(1.75),
        3 => 0.0,
        // Far below the block's largest, down to the subnormal elements.
        4 => uniform * power_of_two(-((random % 32) as i32)),
        _ => uniform * 2.0,
    };
    value * power_of_two(exponents.end - 1 - (mix(square) % exponents.len() as u32) as i32)
}

/// A number from -1 to 1. Seeds below 4 give independent ones.
pub(super) fn uniform(index: usize, seed: u32) -> f32 {
    (mix(index as u32 * 4 + seed) >> 8) as f32 / (1 << 23) as f32 - 1.0
}

/// A byte of finite elements, like `byte`.
pub(super) fn finite(format: Format, byte: u8) -> u8 {
    let element = format.element();
    match format.packs_pairs() {
        true => byte,
        false => (byte & element.sign) | (byte & !element.sign).min(element.largest_code),
    }
}

/// Scrambles the bits of a counter.
pub(super) fn mix(counter: u32) -> u32 {
    (0..3).fold(counter, |bits, _| (bits ^ bits >> 15).wrapping_mul(0x9E37_79B1))
}
