//! The kernel that copies a strided tensor into row-major order: `gather` of `utility.cuh`.

use bytemuck::Zeroable;
use mxcast_core::Result;
use mxcast_core::job::Gather;

use super::arguments::{Address, address};
use super::stub::Stub;
use super::utility;
use crate::function::{Function, Queue};

const MOST_DIMENSIONS: usize = 44;
/// The side of the square that a thread block copies.
const TILE: usize = 64;

arguments! {
    GatherArguments {
        input: Address, output: Address, rows: u64, cols: u64, col_stride: i64,
        element_bytes: u32, tiles_across: u32, down_columns: u32, rank: u32,
        sizes: [u64; MOST_DIMENSIONS], strides: [i64; MOST_DIMENSIONS],
    }
}

pub(super) fn stub() -> Stub {
    utility::stub::<GatherArguments>("gather")
}

pub(super) fn launch(
    kernel: &Function,
    Gather { input, output }: &Gather,
    queue: Queue,
) -> Result<()> {
    let element_bytes = input.dtype().bits() / 8;
    let mut arguments = GatherArguments {
        input: address(input.data()),
        output: address(*output),
        element_bytes: element_bytes as u32,
        ..GatherArguments::zeroed()
    };
    // A tensor has at most 2^44 elements, so at most 44 dimensions are longer than one.
    let dimensions = input.shape().iter().zip(input.strides().unwrap_or_default()).rev();
    let mut dimensions = dimensions
        .filter(|&(&size, _)| size > 1)
        .map(|(&size, &stride)| (size, (stride * element_bytes as isize) as i64));
    let (cols, col_stride) = dimensions.next().unwrap_or((1, 0));
    for (index, (size, stride)) in dimensions.enumerate() {
        (arguments.sizes[index], arguments.strides[index]) = (size as u64, stride);
        arguments.rank += 1;
    }
    let (rows, across) = (input.len() / cols, cols.div_ceil(TILE));
    (arguments.rows, arguments.cols, arguments.col_stride) = (rows as u64, cols as u64, col_stride);
    arguments.tiles_across = across as u32;
    arguments.down_columns =
        (arguments.rank > 0 && arguments.strides[0].abs() < col_stride.abs()).into();
    queue.launch(kernel, rows.div_ceil(TILE) * across, &arguments)
}
