//! Fills a tile with the values of a pass.

use mxcast_core::Format;
use mxcast_core::job::{Floats, Matrix, Source, Transform};
use mxcast_core::minifloat::decode_e8m0;

use crate::codec::for_format;
use crate::region::Region;
use crate::simd::{LANES, Register, Vector};
use crate::tile::Tile;
use crate::values::{prefetch_next, read, read_one, read_row, size};
use crate::{activated, norm};

/// The first element of a rectangle, and the bytes from one of its rows to the next.
#[derive(Clone, Copy)]
pub(crate) struct Rows {
    first: *const u8,
    pitch: usize,
}

impl Rows {
    /// The rows of `region` in `matrix`, from the column `col` on.
    pub fn new(source: &Source, matrix: &Matrix, region: Region, col: usize) -> Self {
        let Matrix { data, stride } = matrix.of_member(&source.extent, region.member, source.dtype);
        let size = size(source.dtype);
        Self {
            first: data.wrapping_add((region.first_row * stride + col) * size),
            pitch: stride * size,
        }
    }

    #[inline(always)]
    pub fn row(self, row: usize) -> *const u8 {
        self.first.wrapping_add(row * self.pitch)
    }
}

/// Computes the values of `region`, unrounded. The source must be that of a running job, and have
/// no rows left to reduce.
pub(crate) unsafe fn fill<R: Register>(tile: &mut Tile, source: &Source, region: Region) {
    // SAFETY: the region is inside its member, and `Source` says which columns its values need.
    unsafe {
        match (source.activation, &source.transform) {
            (None, None) => copy::<R>(tile, source, region),
            (Some(activation), None | Some(Transform::Factors { .. })) => {
                activated::fill::<R>(tile, source, activation, region)
            }
            (None, Some(Transform::Factors { .. })) => {
                copy::<R>(tile, source, region);
                apply_factors::<R>(tile, source, region);
            }
            (None, Some(Transform::Norm(norm))) => {
                copy::<R>(tile, source, region);
                norm::normalise::<R>(tile, norm, region);
            }
            (None, &Some(Transform::Decode { format, scales })) => {
                decode::<R>(tile, format, source.input, scales, region)
            }
            (Some(_), Some(_)) => unreachable!("only factors go with an activation"),
        }
    }
    tile.pad(region);
}

unsafe fn copy<R: Register>(tile: &mut Tile, source: &Source, region: Region) {
    let (input, dtype) = (Rows::new(source, &source.input, region, region.first_col), source.dtype);
    stage!(R, {
        for row in 0..region.rows {
            // SAFETY: the caller vouches for the region.
            unsafe { read_row::<R>(input.row(row), dtype, region.cols, tile.row_mut(row)) };
        }
    });
}

/// The factor of one row of `region`, or 1 if the source has none. It must be that of a running job.
#[inline(always)]
pub(crate) unsafe fn row_factor(source: &Source, region: Region, row: usize) -> f32 {
    let Some(Transform::Factors { values: Floats { data, dtype }, .. }) = source.transform else {
        return 1.0;
    };
    let index = region.member.first_row + region.first_row + row;
    // SAFETY: there is a factor for each row of the whole.
    unsafe { read_one(data.add(index * size(dtype)), dtype) }
}

unsafe fn apply_factors<R: Register>(tile: &mut Tile, source: &Source, region: Region) {
    stage!(R, {
        for row in 0..region.rows {
            // SAFETY: the caller vouches for the region.
            let factor = unsafe { row_factor(source, region, row) };
            for col in (0..region.cols).step_by(LANES) {
                tile.set(row, col, tile.get::<R>(row, col) * factor);
            }
        }
    });
}

/// Reads `region` of rowwise MXFP8, whose `codes` and compact `scales` are those of the whole.
unsafe fn decode<R: Register>(
    tile: &mut Tile,
    format: Format,
    codes: Matrix,
    scales: Matrix,
    region: Region,
) {
    let Region { member, first_row, first_col, rows, cols } = region;
    stage!(R, {
        for_format!(format, ELEMENT, BLOCK, {
            for row in 0..rows {
                let line = member.first_row + first_row + row;
                // SAFETY: the caller vouches for the region, which starts with a block.
                unsafe {
                    let codes = codes.data.add(line * codes.stride + first_col);
                    let scales = scales.data.add(line * scales.stride + first_col / BLOCK);
                    prefetch_next(codes, cols);
                    for_vectors!(0..cols, |col, count| {
                        let codes = Vector(R::from_u8s(read(codes.add(col), count)));
                        let factor = decode_e8m0(*scales.add(col / BLOCK));
                        tile.set(row, col, ELEMENT.decode(codes) * factor);
                    });
                }
            }
        })
    });
}
