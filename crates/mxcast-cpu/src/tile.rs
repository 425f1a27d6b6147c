//! A thread's working copy of part of a matrix, as float32.

use std::cell::Cell;
use std::ops::Range;

use mxcast_core::Float;

use crate::region::{Region, SIDE};
use crate::simd::{LANES, Register, Vector};
use crate::values::{for_dtype, round, size, write, write_row};

/// The longest block. Edges are padded to it, so that every block is whole.
pub(crate) const PADDING: usize = 32;

/// The spare vector takes a store that overhangs, and spreads a column over the cache's sets.
const PITCH: usize = SIDE + LANES;

/// Values, in rows. Outside the region that was last filled, they are left over from others.
#[repr(C, align(64))]
pub(crate) struct Tile([[f32; PITCH]; SIDE]);

/// The codes of a tile, in rows.
#[repr(C, align(64))]
pub(crate) struct CodeTile(pub [[u8; SIDE]; SIDE]);

/// Calls `work` with this thread's tiles, which are too large for a stranger's stack.
pub(crate) fn with_tiles(work: impl FnOnce(&mut Tile, &mut CodeTile)) {
    type Tiles = Box<(Tile, CodeTile)>;
    thread_local!(static KEPT: Cell<Option<Tiles>> = const { Cell::new(None) });

    #[cold]
    fn allocate() -> Tiles {
        let layout = std::alloc::Layout::new::<(Tile, CodeTile)>();
        // SAFETY: the layout is not empty.
        let memory = unsafe { std::alloc::alloc_zeroed(layout) };
        if memory.is_null() {
            std::alloc::handle_alloc_error(layout);
        }
        // SAFETY: the memory has this type's layout, and zeros are valid numbers.
        unsafe { Box::from_raw(memory.cast()) }
    }

    // A thread that is exiting keeps nothing.
    let mut tiles = KEPT.try_with(Cell::take).ok().flatten().unwrap_or_else(allocate);
    work(&mut tiles.0, &mut tiles.1);
    let _ = KEPT.try_with(|kept| kept.set(Some(tiles)));
}

impl Tile {
    #[inline(always)]
    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.0[row]
    }

    /// The vector whose first element is at `row` and `col`.
    #[inline(always)]
    pub fn get<R: Register>(&self, row: usize, col: usize) -> Vector<R> {
        Vector::load(&self.0[row % SIDE][col % SIDE..])
    }

    #[inline(always)]
    pub fn set<R: Register>(&mut self, row: usize, col: usize, values: Vector<R>) {
        values.store(&mut self.0[row % SIDE][col % SIDE..]);
    }

    /// Surrounds the values of `region` with zeros, up to whole panels and blocks.
    pub fn pad(&mut self, Region { rows, cols, member, first_row, .. }: Region) {
        let padded_cols = cols.next_multiple_of(PADDING);
        if cols < padded_cols {
            self.0[..rows].iter_mut().for_each(|row| row[cols..padded_cols].fill(0.0));
        }
        if first_row + rows == member.rows {
            let below = &mut self.0[rows..rows.next_multiple_of(PADDING)];
            below.iter_mut().for_each(|row| row[..padded_cols].fill(0.0));
        }
    }

    /// Rounds the values of `region` to `dtype`.
    pub fn round<R: Register>(&mut self, region: Region, dtype: Float) {
        stage!(R, {
            for_dtype!(dtype, {
                for row in 0..region.rows {
                    for col in (0..region.cols).step_by(LANES) {
                        self.set(row, col, round::<R>(self.get(row, col), dtype));
                    }
                }
            })
        });
    }

    /// The largest magnitude in a rectangle, whose columns are widened to whole vectors.
    pub fn amax<R: Register>(&self, rows: Range<usize>, cols: Range<usize>) -> f32 {
        stage!(R, {
            let mut amax = Vector::<R>::zero();
            for row in rows {
                let mut of_row = Vector::zero();
                for col in cols.clone().step_by(LANES) {
                    of_row = of_row.raise(self.get(row, col));
                }
                amax = amax.max(of_row);
            }
            amax.largest()
        })
    }

    /// Writes the sums of `rows` to the `cols` floats at `sums`.
    pub unsafe fn sum_columns<R: Register>(&self, rows: Range<usize>, cols: usize, sums: *mut f32) {
        stage!(R, {
            for col in (0..cols).step_by(LANES) {
                // Two short chains of additions lose less than a long one.
                let mut sum = Vector::<R>::zero();
                for first in rows.clone().step_by(LANES) {
                    let mut part = Vector::<R>::zero();
                    for row in first..rows.end.min(first + LANES) {
                        part = part + self.get(row, col);
                    }
                    sum = sum + part;
                }
                // SAFETY: the caller vouches for `cols` floats.
                unsafe { write(sums.add(col).cast(), 4 * (cols - col), sum.to_array()) };
            }
        });
    }

    /// Writes `region` to its place in `output`, a contiguous tensor that holds its member.
    pub unsafe fn store<R: Register>(&self, region: Region, output: *mut u8, dtype: Float) {
        stage!(R, {
            for row in 0..region.rows {
                let first = region.first_element() + row * region.member.cols;
                // SAFETY: the row is inside the member.
                unsafe {
                    write_row::<R>(
                        output.add(first * size(dtype)),
                        dtype,
                        region.cols,
                        &self.0[row],
                    )
                };
            }
        });
    }
}
