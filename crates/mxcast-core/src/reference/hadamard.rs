//! The 16-point Hadamard transform.

use crate::Float;

/// `y[j] = bf16(Σ x[i] / 4 * (-1)^(bit i of mask + popcount(i & j)))`.
///
/// Every backend adds in this order: butterflies of width 1, 2, 4 and 8. The sum starts from +0,
/// so it is never -0.
pub fn rotate(values: &mut [f32; 16], mask: u16) {
    weigh(values, mask);
    butterflies(values);
    *values = values.map(|value| Float::BF16.round(value));
}

/// The inverse of [`rotate`], for the elements of one FP4 block.
///
/// Every sum of such elements is exact, so a backend may add in any order. No result is -0.
pub(super) fn rotate_back(elements: &mut [f32; 16], mask: u16) {
    butterflies(elements);
    weigh(elements, mask);
}

fn weigh(values: &mut [f32; 16], mask: u16) {
    for (i, value) in values.iter_mut().enumerate() {
        *value = *value * if mask >> i & 1 == 1 { -0.25 } else { 0.25 } + 0.0;
    }
}

fn butterflies(values: &mut [f32; 16]) {
    for width in [1, 2, 4, 8] {
        for i in (0..16).filter(|i| i & width == 0) {
            (values[i], values[i + width]) =
                (values[i] + values[i + width], values[i] - values[i + width]);
        }
    }
}
