//! A stretch of a normalised row, rounded to bfloat16, which the other kernels take as their input.

use mxcast_core::Float;
use mxcast_core::norm::Norm;

use super::{Sixteen, Spare};
use crate::norm::{Affine, Statistics};
use crate::simd::{LANES, Register};
use crate::values::{for_dtype, narrow, widen};

/// Normalises `values`, which start at `col` of a `row` that has been measured.
pub(super) unsafe fn normalise<'a, R: Register>(
    &norm: &Norm,
    row: usize,
    col: usize,
    values: &[Sixteen],
    spare: &'a mut Spare,
) -> &'a [Sixteen] {
    let (dtype, to) =
        (norm.config.weight_dtype, spare[..values.len()].as_mut_ptr().cast::<Sixteen>());
    // SAFETY: the caller vouches for the row and its columns. The loop writes all that is returned.
    stage!(R, unsafe {
        let statistics = Statistics::of_row(&norm, row);
        for_dtype!(dtype, {
            for i in 0..values.len() {
                let affine = Affine::<R>::of_columns(&norm, dtype, col + i * LANES, LANES);
                let x = widen(values[i].as_ptr(), Float::BF16, LANES);
                narrow(to.add(i).cast(), Float::BF16, LANES, affine.normalise(x, statistics));
            }
        });
        std::slice::from_raw_parts(to, values.len())
    })
}
