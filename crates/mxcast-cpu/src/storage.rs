//! Moves the codes and scales of panels to and from their places in a quantized tensor.

use mxcast_core::groups::{Extent, Member};
use mxcast_core::job::{Relayout, Scales, Side};
use mxcast_core::layout::{Order, Packing, TILE_BLOCKS};
use mxcast_core::{Direction, Format};

use crate::region::{Lines, Region, SIDE, for_each_task};
use crate::simd::{LANES, Register, Vector, prefetch};
use crate::tile::CodeTile;
use crate::values::{prefetch_next, read, write};

/// The blocks of a panel, when they are shortest.
pub(crate) const MOST_BLOCKS: usize = SIDE / 16;

/// The bytes of a vector.
const VECTOR: usize = 4 * LANES;

/// The scale bytes of a panel: one vector for each block.
type ScaleCodes<R> = [Vector<R>; MOST_BLOCKS];

/// A quantized panel.
pub(crate) struct Packed<R> {
    /// Vector `i` holds bytes `4 i` to `4 i + 3` of each line.
    pub words: [Vector<R>; SIDE / 4],
    pub scales: ScaleCodes<R>,
}

impl<R: Register> Packed<R> {
    pub fn new() -> Self {
        Self { words: [Vector::zero(); SIDE / 4], scales: [Vector::zero(); MOST_BLOCKS] }
    }
}

/// The elements of one member in one direction. Its methods need those of a running job.
#[derive(Clone, Copy)]
pub(crate) struct Elements {
    first: *mut u8,
    format: Format,
    /// The bytes of a stored row.
    pitch: usize,
    /// Whether lines run across stored rows: columnwise FP8 that is not transposed. Such panels are
    /// 16 bytes wide, so they are collected in a [`CodeTile`].
    across: bool,
    /// The bytes from a panel to the same panel of the next tile.
    ahead: usize,
}

impl Elements {
    pub fn new(side: &Side, member: &Member, packing: Packing, direction: Direction) -> Self {
        let (format, transposed) = (packing.format, packing.transposes(direction));
        let pitch = format.data_bytes(if transposed { member.rows } else { member.cols });
        Self {
            first: side.data.wrapping_add(format.data_bytes(member.first_element)),
            format,
            pitch,
            across: direction == Direction::Columnwise && !transposed,
            ahead: if transposed { SIDE * pitch } else { format.data_bytes(SIDE) },
        }
    }

    /// The first byte of `lines`, and the bytes of each.
    #[inline(always)]
    fn place(self, lines: Lines) -> (*mut u8, usize) {
        let offset = lines.first * self.pitch + self.format.data_bytes(lines.start);
        (self.first.wrapping_add(offset), self.format.data_bytes(lines.len))
    }

    /// The stored rows of `region` that pass through a [`CodeTile`].
    fn collected_rows(self, region: Region) -> impl Iterator<Item = *mut u8> {
        let rows = region.first_row..region.first_row + if self.across { region.rows } else { 0 };
        rows.map(move |row| self.first.wrapping_add(row * self.pitch + region.first_col))
    }

    /// Writes a panel. After a tile's last, call [`flush`](Self::flush).
    pub unsafe fn store<R: Register>(self, packed: &Packed<R>, lines: Lines, codes: &mut CodeTile) {
        stage!(R, {
            if self.across {
                for word in 0..lines.len.div_ceil(4) {
                    for byte in 0..4 {
                        let row = (packed.words[word] >> (8 * byte as u32)) & 0xFF;
                        codes.0[4 * word + byte].as_chunks_mut().0[lines.in_tile / LANES] =
                            row.0.to_u8s();
                    }
                }
                return;
            }
            let (first, bytes) = self.place(lines);
            for (index, &words) in
                packed.words.as_chunks().0[..bytes.div_ceil(VECTOR)].iter().enumerate()
            {
                let (pieces, done) = (Vector::transpose(words), index * VECTOR);
                // The usual case has a loop of its own, which keeps the pieces in registers.
                let whole = lines.count == LANES && bytes - done >= VECTOR;
                // SAFETY: the lines are inside the member.
                unsafe {
                    match whole {
                        true => self.write_pieces(first.add(done), pieces, LANES, VECTOR),
                        false => {
                            self.write_pieces(first.add(done), pieces, lines.count, bytes - done)
                        }
                    }
                }
            }
        });
    }

    #[inline(always)]
    unsafe fn write_pieces<R: Register>(
        self,
        to: *mut u8,
        pieces: [Vector<R>; LANES],
        count: usize,
        bytes: usize,
    ) {
        for line in 0..count {
            let to = to.wrapping_add(line * self.pitch);
            prefetch(to.wrapping_add(self.ahead));
            // SAFETY: passed on from the caller.
            unsafe { write(to, bytes, pieces[line].0.to_u32s()) };
        }
    }

    /// Writes what the panels of `region` have left in `codes`.
    pub unsafe fn flush(self, region: Region, codes: &CodeTile) {
        for (to, &row) in self.collected_rows(region).zip(&codes.0) {
            prefetch_next(to, SIDE);
            // SAFETY: the region is inside the member.
            unsafe { write(to, region.cols, row) };
        }
    }

    /// Prepares `codes` for loading the panels of `region`.
    pub unsafe fn fetch(self, region: Region, codes: &mut CodeTile) {
        for (from, row) in self.collected_rows(region).zip(&mut codes.0) {
            prefetch_next(from, SIDE);
            // SAFETY: the region is inside the member.
            *row = unsafe { read(from, region.cols) };
        }
    }

    /// Reads a panel. What lies outside `lines` is arbitrary.
    pub unsafe fn load<R: Register>(self, packed: &mut Packed<R>, lines: Lines, codes: &CodeTile) {
        stage!(R, {
            if self.across {
                for word in 0..lines.len.div_ceil(4) {
                    let mut bytes = Vector::zero();
                    for byte in 0..4 {
                        let row = codes.0[4 * word + byte].as_chunks().0[lines.in_tile / LANES];
                        bytes = bytes | (Vector(R::from_u8s(row)) << (8 * byte as u32));
                    }
                    packed.words[word] = bytes;
                }
                return;
            }
            let (first, bytes) = self.place(lines);
            for (index, words) in
                packed.words.as_chunks_mut().0[..bytes.div_ceil(VECTOR)].iter_mut().enumerate()
            {
                for line in 0..lines.count {
                    let from = first.wrapping_add(line * self.pitch + index * VECTOR);
                    prefetch(from.wrapping_add(self.ahead));
                    // SAFETY: the line is inside the member.
                    words[line] =
                        Vector(R::from_u32s(unsafe { read(from, bytes - index * VECTOR) }));
                }
                *words = Vector::transpose(*words);
            }
        });
    }
}

/// The scales of one member in one direction. Its methods need those of a running job.
#[derive(Clone, Copy)]
pub(crate) struct ScaleBytes {
    scales: Scales,
    block_size: usize,
}

impl ScaleBytes {
    pub fn new(
        scales: &Scales,
        extent: &Extent,
        member: &Member,
        format: Format,
        direction: Direction,
    ) -> Self {
        Self {
            scales: scales.of_member(extent, member, format, direction),
            block_size: format.block_size(),
        }
    }

    /// The first block of `lines`, and how many of its blocks are below `end`.
    #[inline(always)]
    fn blocks(&self, lines: Lines, end: usize) -> (usize, usize) {
        let shift = self.block_size.trailing_zeros();
        (lines.start >> shift, (SIDE >> shift).min(end - (lines.start >> shift)))
    }

    #[inline(always)]
    fn at(&self, line: usize, block: usize) -> *mut u8 {
        self.scales.data.wrapping_add(self.scales.layout.offset(line, block))
    }

    /// The bytes between the lines of a panel, if each has [`TILE_BLOCKS`] blocks together.
    /// Otherwise the lines of each block are together.
    #[inline(always)]
    fn line_step(&self) -> Option<usize> {
        let layout = &self.scales.layout;
        (!matches!(layout.order, Order::BlockMajor { .. })).then(|| layout.offset(1, 0))
    }

    /// Writes the scales of a panel, and the padding that borders on it.
    pub unsafe fn store<R: Register>(&self, codes: &mut ScaleCodes<R>, lines: Lines) {
        let layout = &self.scales.layout;
        stage!(R, {
            codes[self.blocks(lines, layout.blocks).1..].fill(Vector::zero());
            if lines.count < LANES {
                for codes in &mut *codes {
                    *codes = codes.first(lines.count);
                }
            }
            let is_last = lines.first + lines.count == layout.lines;
            let end = if is_last { layout.padded_lines } else { lines.first + LANES };
            for first in (lines.first..end).step_by(LANES) {
                // SAFETY: these lines are in the padded layout.
                unsafe {
                    self.write(codes, Lines { first, count: LANES.min(end - first), ..lines })
                };
                *codes = [Vector::zero(); MOST_BLOCKS];
            }
        });
    }

    #[inline(always)]
    unsafe fn write<R: Register>(&self, codes: &ScaleCodes<R>, lines: Lines) {
        let (first, count) = self.blocks(lines, self.scales.layout.padded_blocks);
        let Some(step) = self.line_step() else {
            for block in 0..count {
                // SAFETY: the caller vouches for the lines, and the block is in the layout.
                unsafe {
                    write(self.at(lines.first, first + block), lines.count, codes[block].0.to_u8s())
                };
            }
            return;
        };
        for block in (0..count).step_by(TILE_BLOCKS) {
            let [a, b, c, d] = codes.as_chunks().0[block / TILE_BLOCKS];
            let words = (a | (b << 8) | (c << 16) | (d << 24)).0.to_u32s();
            let to = self.at(lines.first, first + block);
            for line in 0..lines.count {
                // SAFETY: likewise.
                unsafe { write(to.add(line * step), count - block, words[line]) };
            }
        }
    }

    /// Reads the scales of a panel, and no padding. What lies outside `lines` is arbitrary.
    pub unsafe fn load<R: Register>(&self, codes: &mut ScaleCodes<R>, lines: Lines) {
        let (first, count) = self.blocks(lines, self.scales.layout.blocks);
        stage!(R, {
            let Some(step) = self.line_step() else {
                for block in 0..count {
                    // SAFETY: the lines and the block are in the layout.
                    codes[block] = Vector(R::from_u8s(unsafe {
                        read(self.at(lines.first, first + block), lines.count)
                    }));
                }
                return;
            };
            for block in (0..count).step_by(TILE_BLOCKS) {
                let (from, mut words) = (self.at(lines.first, first + block), [0; LANES]);
                for line in 0..lines.count {
                    // SAFETY: likewise.
                    words[line] = unsafe { read(from.add(line * step), count - block) };
                }
                for byte in 0..TILE_BLOCKS {
                    codes[block + byte] = (Vector(R::from_u32s(words)) >> (8 * byte as u32)) & 0xFF;
                }
            }
        });
    }
}

/// Runs a job whose tensors are borrowed.
pub(crate) unsafe fn relayout<R: Register>(job: &Relayout) {
    let Relayout { format, direction, extent, .. } = *job;
    let work = |task: Region| {
        let [from, to] = [job.from, job.to]
            .map(|scales| ScaleBytes::new(&scales, &extent, task.member, format, direction));
        let mut codes = [Vector::<R>::zero(); MOST_BLOCKS];
        for lines in task.split(SIDE, SIDE).flat_map(|tile| tile.panels(direction)) {
            // SAFETY: the lines are inside the member.
            unsafe {
                from.load(&mut codes, lines);
                to.store(&mut codes, lines);
            }
        }
    };
    // SAFETY: each task writes its own scales, and the padding beside them.
    unsafe { for_each_task(&extent, &work) };
}
