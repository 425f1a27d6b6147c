//! The ways in which thread blocks cover a matrix, and the grid that each takes.

use bytemuck::Zeroable;
use mxcast_core::groups::{self, GRANULE};
use mxcast_core::job::Scales;
use mxcast_core::layout::{TILE_BLOCKS, TILE_LINES};

use super::arguments::Extent;

arguments! {
    Raster { width: u64, reciprocal: u64 }
}

/// How a thread block covers the matrix.
#[derive(Clone, Copy, Debug)]
pub(super) enum Walk {
    /// In the order of memory. A thread's rows are `step` apart.
    Rows { threads: u32, step: u32 },
    /// One tile. A thread's rows are neighbours.
    Tiles { rows: u32, cols: u32 },
    /// One row with at most this many threads, or several short ones. A thread's runs are in one row.
    WholeRows { threads: u32 },
}

impl Walk {
    pub fn threads(self, values_each: u32) -> u32 {
        match self {
            Self::Rows { threads, .. } | Self::WholeRows { threads } => threads,
            Self::Tiles { rows, cols } => rows * cols / values_each,
        }
    }

    /// The end of the name of its device function, and its constants.
    pub fn source(self) -> (&'static str, String) {
        match self {
            Self::Rows { step, .. } => ("rows", format!("STEP = {step}")),
            Self::WholeRows { .. } => ("whole_rows", "STEP = 1".to_owned()),
            Self::Tiles { rows, cols } => {
                ("tiles", format!("TILE_ROWS = {rows}, TILE_COLS = {cols}"))
            }
        }
    }
}

/// The thread blocks of a walk, and the arguments by which each finds its place.
pub(super) struct Grid {
    pub blocks: usize,
    pub extent: Extent,
    pub raster: Raster,
}

impl Grid {
    /// The tiles that cover `whole` with its padding. The first `skipped` columns get none.
    #[inline]
    pub fn of_tiles(whole: &groups::Extent, rows: u32, cols: u32, skipped: usize) -> Self {
        let across = (whole.cols.next_multiple_of(GRANULE) - skipped).div_ceil(cols as usize);
        Self::of_bands(whole, rows, cols, across)
    }

    /// So many blocks `across` each band of tiles.
    #[inline]
    pub fn of_bands(whole: &groups::Extent, rows: u32, cols: u32, across: usize) -> Self {
        let (rows, cols) = (rows as usize, cols as usize);
        let down = |height: usize| height.next_multiple_of(GRANULE).div_ceil(rows);
        let blocks = match whole.member_rows() {
            _ if whole.cols_vary() => whole.rows * whole.cols / (rows * cols),
            Some(height) => whole.count() * down(height) * across,
            None if whole.is_ragged() => whole.padded_rows(rows) / rows * across,
            None => down(whole.rows) * across,
        };
        Self { blocks, extent: Extent::of(whole, across), raster: Raster::zeroed() }
    }

    /// The same for a job that takes ragged members of several widths. Nothing but the room for
    /// their `scales` bounds their tiles, which are at least 128 wide and at most that tall.
    pub fn of_scaled_tiles(whole: &groups::Extent, rows: u32, cols: u32, scales: &Scales) -> Self {
        let mut grid = Self::of_tiles(whole, rows, cols, 0);
        if whole.cols_vary() && whole.is_ragged() {
            let squares = scales.len / (TILE_LINES * TILE_BLOCKS);
            grid.blocks = squares * (GRANULE / rows as usize);
        }
        grid
    }

    /// The blocks of `threads` that lay `width` threads across each of `height` rows.
    ///
    /// Threads find their row by multiplying with the width's reciprocal. That is exact while
    /// `2 height width²` fits in 64 bits, which the core's limit on the number of values ensures.
    #[inline]
    pub fn of_rows(whole: &groups::Extent, height: usize, width: usize, threads: u32) -> Self {
        // The reciprocal of 1 has too many bits.
        let width = width.max(2);
        Self {
            blocks: (height * width).div_ceil(threads as usize),
            extent: Extent::of(whole, 1),
            raster: Raster { width: width as u64, reciprocal: u64::MAX / width as u64 + 1 },
        }
    }
}
