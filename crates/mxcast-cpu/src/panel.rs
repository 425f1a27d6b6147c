//! Sixteen lines of a tile, side by side.

use mxcast_core::{Direction, Float};

use crate::region::{Lines, SIDE};
use crate::simd::{LANES, Register, Vector};
use crate::tile::{PADDING, Tile};
use crate::values::{narrow, round};

/// Vector `i` holds element `i` of each line.
pub(crate) struct Panel<R>(pub [Vector<R>; SIDE]);

impl<R: Register> Panel<R> {
    pub fn new() -> Self {
        Self([Vector::zero(); SIDE])
    }

    /// The squares of [`LANES`] positions that hold the first `len`.
    #[inline(always)]
    fn squares(&mut self, len: usize) -> &mut [[Vector<R>; LANES]] {
        &mut self.0.as_chunks_mut().0[..len.div_ceil(LANES)]
    }

    /// Copies `lines` out of a tile, with their padding.
    pub fn cut(&mut self, tile: &Tile, direction: Direction, lines: Lines) {
        let (first, len) = (lines.in_tile, lines.len.next_multiple_of(PADDING));
        stage!(R, {
            for (index, square) in self.squares(len).iter_mut().enumerate() {
                let (row, col) = direction.orient(first, index * LANES);
                let mut rows = [Vector::zero(); LANES];
                for i in 0..LANES {
                    rows[i] = tile.get(row + i, col);
                }
                *square =
                    if direction == Direction::Rowwise { Vector::transpose(rows) } else { rows };
            }
        });
    }

    /// Copies `lines` into a tile.
    pub fn paste(&mut self, tile: &mut Tile, direction: Direction, lines: Lines) {
        stage!(R, {
            for (index, &square) in self.squares(lines.len).iter().enumerate() {
                let (row, col) = direction.orient(lines.in_tile, index * LANES);
                let rows = if direction == Direction::Rowwise {
                    Vector::transpose(square)
                } else {
                    square
                };
                for i in 0..LANES {
                    tile.set(row + i, col, rows[i]);
                }
            }
        });
    }

    /// Writes `lines` as bfloat16, where each has `len` elements and they are `pitch` bytes apart.
    pub unsafe fn write_bf16(&mut self, lines: Lines, first: *mut u8, pitch: usize) {
        stage!(R, {
            for (index, &square) in self.squares(lines.len).iter().enumerate() {
                let (pieces, done) = (Vector::transpose(square), index * LANES);
                for line in 0..lines.count {
                    // SAFETY: the caller vouches for the lines.
                    unsafe {
                        narrow(
                            first.add(line * pitch + 2 * done),
                            Float::BF16,
                            lines.len - done,
                            pieces[line],
                        )
                    };
                }
            }
        });
    }

    /// Applies the Hadamard transform to the first `len` positions, in the reference's order.
    pub fn rotate(&mut self, len: usize, mask: u16) {
        stage!(R, {
            for square in self.squares(len) {
                let mut x = *square;
                weigh(&mut x, mask);
                butterflies(&mut x);
                for i in 0..LANES {
                    square[i] = round(x[i], Float::BF16);
                }
            }
        });
    }

    /// The largest magnitude of each line, over the first `len` positions.
    pub fn amaxes(&mut self, len: usize) -> [f32; LANES] {
        stage!(R, {
            let mut amaxes = Vector::zero();
            for square in self.squares(len) {
                amaxes = amaxes.max(amax(square));
            }
            amaxes.to_array()
        })
    }
}

/// Undoes the Hadamard transform of one block's elements in each lane.
#[inline(always)]
pub(crate) fn rotate_back<R: Register>(elements: &mut [Vector<R>; LANES], mask: u16) {
    butterflies(elements);
    weigh(elements, mask);
}

#[inline(always)]
fn weigh<R: Register>(x: &mut [Vector<R>; LANES], mask: u16) {
    for i in 0..LANES {
        x[i] = x[i] * if mask >> i & 1 == 1 { -0.25 } else { 0.25 } + 0.0;
    }
}

#[inline(always)]
fn butterflies<R: Register>(x: &mut [Vector<R>; LANES]) {
    for step in 0..4 {
        for pair in 0..LANES / 2 {
            let i = (pair >> step << (step + 1)) + pair % (1 << step);
            let j = i + (1 << step);
            (x[i], x[j]) = (x[i] + x[j], x[i] - x[j]);
        }
    }
}

/// The largest magnitude of each lane, among a multiple of four vectors.
#[inline(always)]
pub(crate) fn amax<R: Register>(values: &[Vector<R>]) -> Vector<R> {
    let mut amaxes = [Vector::zero(); 4];
    for four in values.as_chunks::<4>().0 {
        for i in 0..4 {
            amaxes[i] = amaxes[i].raise(four[i]);
        }
    }
    amaxes[0].max(amaxes[1]).max(amaxes[2].max(amaxes[3]))
}
