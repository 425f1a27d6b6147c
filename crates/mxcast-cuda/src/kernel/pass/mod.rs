//! The kernel of a pass: `pass.cuh`, `whole_rows.cuh` and `bands.cuh`.

mod arguments;
mod shape;
mod stub;

use bytemuck::Zeroable;
use mxcast_core::groups::GRANULE;
use mxcast_core::job::{self, Epilogue};
use mxcast_core::{Activation, Result};

use self::arguments::PassArguments;
pub(super) use self::shape::PassShape;
use self::shape::RUN;
pub(super) use self::stub::stub;
use super::arguments::address;
use super::walk::{Grid, Walk};
use crate::Gpu;
use crate::function::{Function, Queue};

/// The most thread blocks that work together on an amax or on the sums of rows.
#[inline]
fn cluster(gpu: &Gpu) -> u32 {
    if gpu.clusters && gpu.target().path.sm >= 90 { 8 } else { 1 }
}

/// The most values whose amax a cast finds faster by itself than through two more launches.
#[inline]
pub(super) fn small_matrix(gpu: &Gpu) -> usize {
    if cluster(gpu) > 1 { 1 << 18 } else { 1 << 16 }
}

/// Whether a walk of bands keeps the GPU busy: there are many of them, or each is soon done.
#[inline]
pub(super) fn suits_bands(gpu: &Gpu, pass: &job::Pass) -> bool {
    let (whole, blocks) = (&pass.source.extent, cluster(gpu) as usize);
    whole.cols <= 1024 * blocks || whole.rows * blocks >= 64 * gpu.multiprocessors as usize
}

/// Whether a team with room for so many `runs` holds a row of `width`, if the inputs are aligned.
fn can_hold(pass: &job::Pass, width: usize, runs: u32) -> bool {
    let output = match &pass.epilogue {
        Epilogue::Blocks(job::Blocks { rowwise: Some(side), .. }) => side.data.addr(),
        Epilogue::Values { data, .. } => data.addr(),
        _ => 0,
    };
    (1..=(runs * RUN) as usize).contains(&width)
        && width.is_multiple_of(2 * RUN as usize)
        && output.is_multiple_of(16)
}

#[inline]
pub(super) fn launch(
    kernel: &Function,
    shape: &PassShape,
    pass: &job::Pass,
    mut queue: Queue,
) -> Result<()> {
    let job::Source { extent: whole, activation, grad, .. } = &pass.source;
    // A gated backward pass makes both halves of the columns from one read.
    let makes_halves = grad.is_some() && activation.is_some_and(Activation::is_gated);
    let skipped = if makes_halves { whole.cols / 2 } else { 0 };
    // What a walk along rows covers: the padding of the scales too.
    let (rows, cols) = match &pass.epilogue {
        Epilogue::Blocks(job::Blocks { scheme, rowwise: Some(side), .. }) => (
            side.scales.layout.padded_lines,
            side.scales.layout.padded_blocks * scheme.format.block_size(),
        ),
        _ => (whole.rows, whole.cols),
    };
    let (mut arguments, mut can_align) = (PassArguments::zeroed(), true);
    let Grid { blocks, extent, raster } = match shape.walk {
        Walk::Tiles { rows, cols } if shape.sums_rows => {
            let span = whole.cols.next_multiple_of(GRANULE) - skipped;
            let tiles = span.div_ceil(cols as usize);
            // The fewest blocks that need no more turns.
            let blocks = tiles.div_ceil(tiles.div_ceil(cluster(queue.context.gpu()) as usize));
            arguments.span = span as u32;
            queue = queue.in_clusters_of(blocks as u32);
            Grid::of_bands(whole, rows, cols, blocks)
        }
        Walk::Tiles { rows, cols } => {
            let mut grid = Grid::of_tiles(whole, rows, cols, skipped);
            if shape.band > 1 {
                let band = shape.band as usize * grid.extent.tiles_across as usize;
                grid.blocks = grid.blocks.next_multiple_of(band);
            }
            grid
        }
        Walk::Rows { threads, step } => {
            // Four lanes share their scales' stores, so they must not straddle rows.
            let width = (cols - skipped).div_ceil(RUN as usize).max(1).next_multiple_of(4);
            let height = rows.div_ceil((shape.depth * step) as usize) * step as usize;
            let mut grid = Grid::of_rows(whole, height, width, threads);
            if pass.finds_amax {
                // One block has as many loads in flight as a few rows need.
                let is_few = whole.rows.div_ceil(shape.batch as usize) * width <= threads as usize;
                arguments.cluster = if is_few { 1 } else { cluster(queue.context.gpu()) };
                grid.blocks = grid.blocks.next_multiple_of(arguments.cluster as usize);
                queue = queue.in_clusters_of(arguments.cluster);
            }
            grid
        }
        Walk::WholeRows { .. } => {
            let span = (cols - skipped).next_multiple_of(4 * RUN as usize);
            let (team, threads) = shape.team(whole, span, queue.context.gpu().multiprocessors);
            arguments.span = span as u32;
            queue = queue.with_threads(threads);
            can_align = can_hold(pass, whole.cols - skipped, team * shape.depth);
            Grid::of_rows(whole, whole.rows, team as usize, threads)
        }
    };
    (arguments.extent, arguments.raster) = (extent, raster);
    arguments.source.fill(&pass.source, whole.cols - skipped);
    arguments.source.aligned &= u32::from(can_align);
    arguments.epilogue.fill(&pass.epilogue, &pass.source);
    arguments.amax = pass.amax.map(|amax| address(amax));
    (arguments.partial_sums, arguments.noop) = (address(pass.partial_sums), address(pass.noop));
    queue.launch(kernel, blocks, &arguments)
}
