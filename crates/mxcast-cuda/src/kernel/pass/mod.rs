//! The kernel of a pass: `pass.cuh`.

mod shape;

use bytemuck::Zeroable;
use mxcast_core::config::{EpilogueConfig, PassConfig, Scheme};
use mxcast_core::job::{self, Epilogue};
use mxcast_core::{Activation, ActivationParameters, Result, groups};

pub(super) use self::shape::PassShape;
use self::shape::RUN;
use super::arguments::{Address, Extent, Matrix, Side, address};
use super::stub::{Stub, storage};
use super::walk::{Grid, Raster, Walk};
use crate::function::{Function, Queue};

arguments! {
    SourceArguments { input: Matrix, grad: Matrix, parameters: [f32; 5], aligned: u32 }
    HadamardSigns { matrix: Address, mask: u64 }
    RngState { data: Address, value: [u64; 2] }
    EpilogueArguments {
        rowwise: Side, columnwise: Side, signs: HadamardSigns, rng: RngState, range: [f32; 3],
        unused: u32,
    }
    PassArguments {
        extent: Extent, source: SourceArguments, epilogue: EpilogueArguments,
        amax: [Address; 2], partial_sums: Address, noop: Address, raster: Raster,
    }
}

pub(super) fn stub(config: &PassConfig) -> Stub {
    let PassConfig { dtype, backward, grouped, dbias, amax, .. } = *config;
    let function = config.activation.map_or("Identity".to_owned(), |activation| {
        let gate =
            activation.gate().map(|gate| format!(", true, gate::{gate:?}")).unwrap_or_default();
        format!("Activation<{backward}, curve::{:?}{gate}>", activation.curve())
    });
    let (epilogue, only_reduces) = match config.epilogue {
        EpilogueConfig::Nothing => ("Discard<Config>".to_owned(), true),
        EpilogueConfig::Blocks(_) => ("Quantize<Config, Scheme>".to_owned(), false),
        EpilogueConfig::Values(_) => ("Values<Config>".to_owned(), false),
        EpilogueConfig::RotatedValues => ("RotatedValues<Config>".to_owned(), false),
        EpilogueConfig::RotatedAmax => ("RotatedAmax<Config>".to_owned(), true),
        EpilogueConfig::LineAmax { rows, columns } => {
            (format!("LineAmax<Config, {rows}, {columns}>"), true)
        }
    };
    let value = if let EpilogueConfig::Values(value) = config.epilogue { value } else { dtype };
    let scheme = if let EpilogueConfig::Blocks(blocks) = &config.epilogue {
        scheme(blocks)
    } else {
        String::new()
    };

    let shape = PassShape::of(config);
    let PassShape { depth, batch, band, prefetch, .. } = shape;
    let threads = shape.threads();
    let (walk, sizes) = shape.walk.source();
    // FP4 finds the amax of a 2D block by shuffles, so a warp must hold all of its lines.
    let lines = match config.epilogue {
        EpilogueConfig::Blocks(it) if it.block_2d && it.format.packs_pairs() => {
            it.format.block_size()
        }
        _ => 1,
    };
    let (name, entry) = (format!("{config:?}"), format!("walk_{walk}<Config, {epilogue}>"));
    Stub {
        definitions: format!(
            "{scheme}struct Config {{
  using Input = {dtype:?};
  using Value = {value:?};
  using Function = {function};
  static constexpr bool GROUPED = {grouped}, DBIAS = {dbias}, AMAX = {amax}, FROM_END = {only_reduces};
  static constexpr bool PREFETCH = {prefetch};
  static constexpr int THREADS = {threads}, DEPTH = {depth}, BATCH = {batch}, WARP_LINES = {lines};
  static constexpr int BAND = {band}, {sizes};
}};"
        ),
        resident_blocks: (65536 / shape.registers / threads).max(1),
        ..Stub::new::<PassArguments>(name, "pass", entry, threads)
    }
}

fn scheme(scheme: &Scheme) -> String {
    let Scheme {
        rowwise,
        columnwise,
        block_2d,
        scale_rounding,
        four_over_six_fast,
        hadamard,
        stochastic,
        ..
    } = scheme;
    let storage = storage(scheme.format, scheme.scale_type, scheme.swizzle, scheme.row_scaled);
    let metric = scheme.four_over_six.map_or("None".to_owned(), |metric| format!("{metric:?}"));
    format!(
        "struct Scheme {{
  {storage}
  static constexpr bool ROWWISE = {rowwise}, COLUMNWISE = {columnwise}, BLOCK_2D = {block_2d};
  static constexpr bool HADAMARD = {hadamard}, STOCHASTIC = {stochastic}, FAST_ERROR = {four_over_six_fast};
  static constexpr ScaleRounding ROUNDING = ScaleRounding::{scale_rounding:?};
  static constexpr ErrorMetric METRIC = ErrorMetric::{metric};
}};

"
    )
}

#[inline]
pub(super) fn launch(
    kernel: &Function,
    shape: &PassShape,
    pass: &job::Pass,
    queue: Queue,
) -> Result<()> {
    let job::Source { extent: whole, activation, grad, .. } = &pass.source;
    // A gated backward pass makes both halves of the columns from one read.
    let makes_halves = grad.is_some() && activation.is_some_and(Activation::is_gated);
    let skipped = if makes_halves { whole.cols / 2 } else { 0 };
    let Grid { blocks, extent, raster } = match shape.walk {
        Walk::Tiles { rows, cols } => {
            let mut grid = Grid::of_tiles(whole, rows, cols, skipped);
            if shape.band > 1 {
                let band = shape.band as usize * grid.extent.tiles_across as usize;
                grid.blocks = grid.blocks.next_multiple_of(band);
            }
            grid
        }
        Walk::Rows { threads, step } => {
            let (rows, cols) = match &pass.epilogue {
                Epilogue::Blocks(job::Blocks { scheme, rowwise: Some(side), .. }) => (
                    side.scales.layout.padded_lines,
                    side.scales.layout.padded_blocks * scheme.format.block_size(),
                ),
                _ => (whole.rows, whole.cols),
            };
            // Four lanes share their scales' stores, so they must not straddle rows.
            let width = (cols - skipped).div_ceil(RUN as usize).max(1).next_multiple_of(4);
            let height = rows.div_ceil((shape.depth * step) as usize) * step as usize;
            Grid::of_rows(whole, height, width, threads)
        }
    };
    let arguments = PassArguments {
        extent,
        source: source(&pass.source, whole.cols - skipped),
        epilogue: epilogue(&pass.epilogue, whole),
        amax: pass.amax.map(|amax| address(amax)),
        partial_sums: address(pass.partial_sums),
        noop: address(pass.noop),
        raster,
    };
    queue.launch(kernel, blocks, &arguments)
}

#[inline]
fn source(source: &job::Source, width: usize) -> SourceArguments {
    let flat = source.extent.cols_vary();
    let is_aligned = |matrix: &job::Matrix| {
        matrix.data.addr().is_multiple_of(16)
            && (flat || (matrix.stride * source.dtype.bytes()).is_multiple_of(16))
    };
    let ActivationParameters { limit, alpha, offset, beta1, beta2, .. } = source.parameters;
    SourceArguments {
        input: Matrix::of(source.input),
        grad: source.grad.map_or(Matrix::zeroed(), Matrix::of),
        parameters: [limit, alpha, offset, beta1, beta2],
        aligned: ((flat || width.is_multiple_of(RUN as usize))
            && is_aligned(&source.input)
            && source.grad.iter().all(is_aligned))
        .into(),
    }
}

#[inline]
fn epilogue(epilogue: &Epilogue, extent: &groups::Extent) -> EpilogueArguments {
    let mut arguments = EpilogueArguments::zeroed();
    let EpilogueArguments { rowwise, columnwise, signs, rng, range, .. } = &mut arguments;
    match *epilogue {
        Epilogue::Nothing => {}
        Epilogue::Values { data, .. } => rowwise.data = address(data),
        Epilogue::RotatedValues { data, mask } => {
            (columnwise.data, signs.mask) = (address(data), mask.into())
        }
        Epilogue::RotatedAmax { amax, mask } => {
            (columnwise.data, signs.mask) = (address(amax), mask.into())
        }
        Epilogue::LineAmax { rows, columns } => {
            (rowwise.data, columnwise.data) = (address(rows), address(columns))
        }
        Epilogue::Blocks(ref blocks) => {
            for (from, to) in [(&blocks.rowwise, rowwise), (&blocks.columnwise, columnwise)] {
                if let Some(from) = from {
                    *to = Side::of(from, extent);
                }
            }
            *signs = HadamardSigns {
                matrix: address(blocks.hadamard_matrix),
                mask: blocks.hadamard_mask.into(),
            };
            *rng = RngState { data: address(blocks.rng.data), value: blocks.rng.value };
            let reciprocal = 1.0 / f64::from(blocks.range);
            *range = [
                blocks.range,
                reciprocal as f32,
                (reciprocal - f64::from(reciprocal as f32)) as f32,
            ];
        }
    }
    arguments
}
