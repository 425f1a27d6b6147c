//! The kernel that dequantizes: `decode.cuh`.

use mxcast_core::config::DecodeConfig;
use mxcast_core::{Direction, Result, job};

use super::arguments::{Address, Extent, Side, address};
use super::stub::{Stub, storage};
use super::walk::{Grid, Raster, Walk};
use crate::function::{Function, Queue};

/// The columns of a thread.
const WIDTH: u32 = 8;

arguments! {
    DecodeArguments { extent: Extent, side: Side, output: Address, raster: Raster, inverse_range: f32, aligned: u32 }
    RotatedDecodeArguments { decode: DecodeArguments, mask: u64 }
}

/// The launch shape of a dequantize. It was measured on an H100.
#[derive(Clone, Copy, Debug)]
pub(super) struct DecodeShape {
    walk: Walk,
    /// The rows of one thread, which has [`WIDTH`] columns.
    depth: u32,
}

impl DecodeShape {
    pub fn of(config: &DecodeConfig) -> Self {
        let (walk, depth) = match config.direction {
            Direction::Rowwise if !config.grouped => (
                Walk::Rows {
                    threads: if config.format.packs_pairs() { 128 } else { 256 },
                    step: 1,
                },
                2,
            ),
            // Low tiles are the fuller in members of any size.
            direction if config.ragged && !config.packing().transposes(direction) => {
                (Walk::Tiles { rows: 32, cols: 512 }, 8)
            }
            Direction::Rowwise if !config.format.packs_pairs() => {
                (Walk::Tiles { rows: 64, cols: 128 }, 4)
            }
            // A rotation is undone on whole blocks. This shape was not measured against others.
            _ if config.rotated => (Walk::Tiles { rows: 128, cols: 128 }, 16),
            // Transposed FP4 needs 8 rows to fill a word.
            _ => (Walk::Tiles { rows: 128, cols: 128 }, 8),
        };
        Self { walk, depth }
    }
}

pub(super) fn stub(config: &DecodeConfig) -> Stub {
    let DecodeConfig { direction, grouped, ragged, dtype, .. } = config;
    let storage = storage(config.packing(), config.scale_type, config.swizzle, config.row_scaled);
    let shape = DecodeShape::of(config);
    let (threads, depth, (walk, sizes)) =
        (shape.walk.threads(WIDTH * shape.depth), shape.depth, shape.walk.source());
    let name = format!("{config:?}");
    let stub = if config.rotated {
        Stub::new::<RotatedDecodeArguments>(name, "decode", "decode_rotated<Config>", threads)
    } else {
        Stub::new::<DecodeArguments>(name, "decode", format!("decode_{walk}<Config>"), threads)
    };
    Stub {
        definitions: format!(
            "struct Config {{
  {storage}
  using Output = {dtype:?};
  static constexpr Direction DIRECTION = Direction::{direction:?};
  static constexpr bool GROUPED = {grouped}, RAGGED = {ragged};
  static constexpr int THREADS = {threads}, DEPTH = {depth}, {sizes};
}};"
        ),
        ..stub
    }
}

pub(super) fn launch(
    kernel: &Function,
    shape: &DecodeShape,
    job: &job::Decode,
    queue: Queue,
) -> Result<()> {
    let (whole, format) = (&job.extent, job.config.format);
    let Grid { blocks, extent, raster } = match shape.walk {
        Walk::Tiles { rows, cols } => Grid::of_scaled_tiles(whole, rows, cols, &job.side.scales),
        Walk::Rows { threads, .. } | Walk::WholeRows { threads } => {
            let height = whole.rows.div_ceil(shape.depth as usize);
            Grid::of_rows(whole, height, whole.cols.div_ceil(WIDTH as usize), threads)
        }
    };
    // The length of a stored line, and a thread's share of it.
    let (length, share) = match job.config.packing().transposes(job.config.direction) {
        true => (whole.multiples().0, shape.depth as usize),
        false => (whole.multiples().1, WIDTH as usize),
    };
    let arguments = DecodeArguments {
        extent,
        side: Side::of(&job.side, whole),
        output: address(job.output),
        raster,
        inverse_range: 1.0 / job.range,
        aligned: (length.is_multiple_of(share)
            && job.side.data.addr().is_multiple_of(format.data_bytes(share)))
        .into(),
    };
    if job.config.rotated {
        let mask = job.hadamard_mask.into();
        return queue.launch(kernel, blocks, &RotatedDecodeArguments { decode: arguments, mask });
    }
    queue.launch(kernel, blocks, &arguments)
}
