//! Where each scale is stored.
//!
//! A *line* is a row of a rowwise cast or a column of a columnwise one. A scale belongs to one
//! block of one line.

use crate::{Direction, Format};

/// A GEMM reads scales in tiles of this many lines ...
pub const TILE_LINES: usize = 128;
/// ... by this many blocks. Scale tensors are padded to whole tiles.
pub const TILE_BLOCKS: usize = 4;

/// A format, with the one choice that moves its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packing {
    /// The format.
    pub format: Format,
    /// See [`Recipe::transpose`](crate::Recipe::transpose).
    pub transpose: bool,
}

impl Packing {
    /// Whether the data of `direction` is stored transposed. FP4's pairs must lie along the block.
    #[inline]
    pub const fn transposes(self, direction: Direction) -> bool {
        (self.transpose || self.format.packs_pairs()) && matches!(direction, Direction::Columnwise)
    }

    fn is_block_major(self, direction: Direction) -> bool {
        direction == Direction::Columnwise && !self.transposes(direction)
    }
}

/// TransformerEngine's packing.
impl From<Format> for Packing {
    #[inline]
    fn from(format: Format) -> Self {
        Self { format, transpose: false }
    }
}

/// The order of scales in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// Compact, at `line * stride + block`.
    LineMajor {
        /// The bytes from one line to the next.
        stride: usize,
    },
    /// Compact, at `block * stride + line`: columnwise MXFP8 that is not transposed.
    BlockMajor {
        /// The bytes from one block to the next.
        stride: usize,
    },
    /// In the 512-byte tiles that block-scaled GEMMs read.
    Swizzled,
}

/// The extent and order of one matrix's scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScaleLayout {
    /// The lines that have data.
    pub lines: usize,
    /// The blocks of a line that have data.
    pub blocks: usize,
    /// The lines that are written. Those past `lines` are zeros.
    pub padded_lines: usize,
    /// The blocks of a line that are written. Those past `blocks` are zeros.
    pub padded_blocks: usize,
    /// Their order.
    pub order: Order,
}

impl ScaleLayout {
    /// The standard layout for a `rows` x `cols` matrix.
    #[inline(always)]
    pub fn new(
        packing: impl Into<Packing>,
        direction: Direction,
        rows: usize,
        cols: usize,
        swizzled: bool,
    ) -> Self {
        let (packing, (lines, length)) = (packing.into(), direction.orient(rows, cols));
        let blocks = packing.format.blocks(length);
        let padded_lines = lines.next_multiple_of(TILE_LINES);
        let padded_blocks = blocks.next_multiple_of(TILE_BLOCKS);
        let order = if swizzled {
            Order::Swizzled
        } else if packing.is_block_major(direction) {
            Order::BlockMajor { stride: padded_lines }
        } else {
            Order::LineMajor { stride: padded_blocks }
        };
        Self { lines, blocks, padded_lines, padded_blocks, order }
    }

    /// The layout within a compact tensor of another `shape`, if all real scales fit in it.
    #[inline]
    pub fn within(self, shape: [usize; 2]) -> Option<Self> {
        let ([lines, blocks], order) = match self.order {
            Order::LineMajor { .. } => (shape, Order::LineMajor { stride: shape[1] }),
            Order::BlockMajor { .. } => {
                ([shape[1], shape[0]], Order::BlockMajor { stride: shape[1] })
            }
            Order::Swizzled => return None,
        };
        (lines >= self.lines && blocks >= self.blocks).then_some(Self {
            padded_lines: self.padded_lines.min(lines),
            padded_blocks: self.padded_blocks.min(blocks),
            order,
            ..self
        })
    }

    /// The shape of a compact tensor that holds what is written.
    #[inline]
    fn shape(&self) -> [usize; 2] {
        match self.order {
            Order::BlockMajor { .. } => [self.padded_blocks, self.padded_lines],
            _ => [self.padded_lines, self.padded_blocks],
        }
    }

    /// The same without padding.
    pub fn unpadded_shape(&self) -> [usize; 2] {
        Self { padded_lines: self.lines, padded_blocks: self.blocks, ..*self }.shape()
    }

    /// The number of scales that are written, padding included.
    pub fn bytes(&self) -> usize {
        self.padded_lines * self.padded_blocks
    }

    /// Whether any of them is padding.
    pub fn has_padding(&self) -> bool {
        self.bytes() != self.lines * self.blocks
    }

    /// The position of one scale.
    #[inline]
    pub fn offset(&self, line: usize, block: usize) -> usize {
        match self.order {
            Order::LineMajor { stride } => line * stride + block,
            Order::BlockMajor { stride } => block * stride + line,
            Order::Swizzled => {
                let tile =
                    line / TILE_LINES * (self.padded_blocks / TILE_BLOCKS) + block / TILE_BLOCKS;
                tile * 512 + line % 32 * 16 + line % TILE_LINES / 32 * 4 + block % TILE_BLOCKS
            }
        }
    }
}

/// The padded shape of the scale tensor of a `rows` x `cols` matrix, compact or swizzled.
#[inline]
pub fn scale_shape(
    packing: impl Into<Packing>,
    direction: Direction,
    rows: usize,
    cols: usize,
) -> [usize; 2] {
    ScaleLayout::new(packing, direction, rows, cols, false).shape()
}

/// The shape of the data of a `rows` x `cols` matrix, in bytes.
#[inline]
pub fn data_shape(
    packing: impl Into<Packing>,
    direction: Direction,
    rows: usize,
    cols: usize,
) -> [usize; 2] {
    let packing @ Packing { format, .. } = packing.into();
    if packing.transposes(direction) {
        [cols, format.data_bytes(rows)]
    } else {
        [rows, format.data_bytes(cols)]
    }
}

/// Which values each byte of a matrix of data, or of compact scales, belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Coverage {
    /// The rows and columns of the values that share a byte.
    pub per_byte: (usize, usize),
    /// Whether a row of bytes belongs to a column of values.
    pub transposed: bool,
}

/// The coverage of a copy's data, and that of its compact scales.
pub fn coverage(packing: impl Into<Packing>, direction: Direction) -> [Coverage; 2] {
    let packing @ Packing { format, .. } = packing.into();
    let per_data_byte = if format.packs_pairs() { 2 } else { 1 };
    [per_data_byte, format.block_size()].map(|length| Coverage {
        per_byte: direction.orient(1, length),
        transposed: packing.transposes(direction),
    })
}
