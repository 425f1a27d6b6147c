//! RMSNorm and LayerNorm: the statistics of a row, and the values that follow from them.

use mxcast_core::Float;
use mxcast_core::job::{Matrix, Source};
use mxcast_core::norm::{Norm, Residual};

use crate::reduce::sum_row;
use crate::region::Region;
use crate::simd::{LANES, Register, Vector};
use crate::source::Rows;
use crate::tile::Tile;
use crate::values::{for_dtype, narrow, size, widen};

/// Adding this changes no bit. Adding the positive zero would change a negative one.
const NOTHING: f32 = -0.0;

/// Writes the statistics of `band`, which has whole rows, and their sums with any residual.
/// The arguments must be those of a running pass.
pub(crate) unsafe fn measure<R: Register>(source: &Source, norm: &Norm, band: Region) {
    let (dtype, cols) = (source.dtype, band.cols);
    let rows = |matrix: &Matrix| Rows::new(source, matrix, band, 0);
    let (input, summed) = (rows(&source.input), rows(&source.once_reduced().input));
    let addend = norm.residual.as_ref().map(|Residual { addend, .. }| rows(addend));
    for row in 0..band.rows {
        let (values, index) = (summed.row(row), band.first_row + row);
        // SAFETY: the input, the residual, their sum and the statistics all have this row.
        unsafe {
            if let Some(addend) = addend {
                add::<R>([input.row(row), addend.row(row)], values.cast_mut(), dtype, cols);
            }
            let mut mean = 0.0;
            if !norm.mean.is_null() {
                mean = moment::<R, 1>(values, dtype, cols, 0.0);
                *norm.mean.add(index) = mean;
            }
            let variance = moment::<R, 2>(values, dtype, cols, mean);
            *norm.rstd.add(index) = 1.0 / (variance + norm.eps).sqrt();
        }
    }
}

/// Writes the rounded sums of two rows of `cols` elements. `sum` may be one of them.
unsafe fn add<R: Register>([a, b]: [*const u8; 2], sum: *mut u8, dtype: Float, cols: usize) {
    stage!(R, {
        for_dtype!(dtype, {
            for_vectors!(0..cols, |col, count| {
                let at = col * size(dtype);
                // SAFETY: the caller vouches for the rows.
                unsafe {
                    let total =
                        widen::<R>(a.add(at), dtype, count) + widen(b.add(at), dtype, count);
                    narrow(sum.add(at), dtype, count, total);
                }
            })
        })
    });
}

/// The mean of `x - centre` or of its square, over a row of `cols` elements.
unsafe fn moment<R: Register, const POWER: u32>(
    row: *const u8,
    dtype: Float,
    cols: usize,
    centre: f32,
) -> f32 {
    stage!(R, {
        for_dtype!(dtype, {
            sum_row!(R, cols, |col, count| {
                // SAFETY: the caller vouches for the row.
                let x = unsafe { widen::<R>(row.add(col * size(dtype)), dtype, count) } - centre;
                if POWER == 2 { x * x } else { x }
            })
        })
    }) / cols as f32
}

/// The statistics of one row.
#[derive(Clone, Copy)]
pub(crate) struct Statistics {
    mean: f32,
    rstd: f32,
}

impl Statistics {
    /// Reads those of a row that has been measured.
    #[inline(always)]
    pub unsafe fn of_row(norm: &Norm, row: usize) -> Self {
        // SAFETY: the caller vouches for the row.
        unsafe {
            let mean = if norm.mean.is_null() { 0.0 } else { *norm.mean.add(row) };
            Self { mean, rstd: *norm.rstd.add(row) }
        }
    }
}

/// The weights and biases of one vector of columns.
#[derive(Clone, Copy)]
pub(crate) struct Affine<R> {
    weight: Vector<R>,
    bias: Vector<R>,
}

impl<R: Register> Affine<R> {
    /// Reads those from `col` on, of which only `count` need exist. `dtype` is the weight's, which
    /// a caller can make a constant.
    #[inline(always)]
    pub unsafe fn of_columns(norm: &Norm, dtype: Float, col: usize, count: usize) -> Self {
        let (at, centre) =
            (col * size(dtype), if norm.config.zero_centered { 1.0 } else { NOTHING });
        // SAFETY: the caller vouches for the columns.
        unsafe {
            Self {
                weight: widen::<R>(norm.weight.add(at), dtype, count) + centre,
                bias: match norm.bias.is_null() {
                    true => Vector::splat(NOTHING),
                    false => widen(norm.bias.add(at), dtype, count),
                },
            }
        }
    }

    /// The normalised values of `x`, unrounded.
    #[inline(always)]
    pub fn normalise(self, x: Vector<R>, Statistics { mean, rstd }: Statistics) -> Vector<R> {
        (x - mean) * rstd * self.weight + self.bias
    }
}

/// Normalises `region` in `tile`. Its rows must have been measured.
pub(crate) unsafe fn normalise<R: Register>(tile: &mut Tile, &norm: &Norm, region: Region) {
    let Region { first_row, first_col, rows, cols, .. } = region;
    // SAFETY: the norm has statistics for each row of the region, and weights for each column.
    stage!(R, unsafe {
        for col in (0..cols).step_by(LANES) {
            let count = LANES.min(cols - col);
            let affine =
                Affine::<R>::of_columns(&norm, norm.config.weight_dtype, first_col + col, count);
            for row in 0..rows {
                let statistics = Statistics::of_row(&norm, first_row + row);
                tile.set(row, col, affine.normalise(tile.get(row, col), statistics));
            }
        }
    });
}
