//! The few lines of C++ that turn a configuration into a kernel.

use mxcast_core::config::{DecodeConfig, KernelConfig, PassConfig, Scheme, SinkConfig};
use mxcast_core::{Format, ScaleType};

use super::tuning::{DecodeShape, PassShape, UTILITY_THREADS, Walk};
use super::{ENTRY, arguments};
use crate::Arch;

/// What differs between stubs.
struct Parts {
    header: &'static str,
    definitions: String,
    /// The device function that does the work.
    function: String,
    /// The name and size of its argument.
    argument: (&'static str, usize),
    /// The threads of a block, and the blocks that must fit on a multiprocessor.
    bounds: (u32, u32),
}

/// The whole translation unit of one kernel.
pub(crate) fn stub(config: &KernelConfig, arch: &Arch) -> String {
    macro_rules! utility {
        ($header:literal, $function:literal, $argument:ident) => {
            Parts {
                header: $header,
                definitions: format!("static_assert(THREADS == {UTILITY_THREADS});"),
                function: $function.to_owned(),
                argument: (stringify!($argument), size_of::<arguments::$argument>()),
                bounds: (UTILITY_THREADS, 1),
            }
        };
    }
    let Parts {
        header,
        definitions,
        function,
        argument: (argument, size),
        bounds: (threads, blocks),
    } = match config {
        KernelConfig::Pass(config) => pass(config),
        KernelConfig::Decode(config) => decode(config),
        KernelConfig::Relayout => utility!("relayout", "relayout", RelayoutArguments),
        KernelConfig::SumBias => utility!("utility", "sum_bias", SumBiasArguments),
        KernelConfig::Clear => utility!("utility", "clear", ClearArguments),
        KernelConfig::Upload => utility!("utility", "upload", UploadArguments),
        KernelConfig::Gather => utility!("utility", "gather", GatherArguments),
        KernelConfig::Offsets => utility!("utility", "offsets", OffsetsArguments),
    };
    let Arch { sm, fp8, fp4, e8m0, .. } = arch;
    let entry = ENTRY.to_string_lossy();
    format!(
        "#define ARCH {sm}
#define HAS_FP8 {fp8}
#define HAS_FP4 {fp4}
#define HAS_E8M0 {e8m0}
#include \"{header}.cuh\"

{definitions}

static_assert(sizeof({argument}) == {size}, \"the host and the device disagree\");

extern \"C\" __global__ void __launch_bounds__({threads}, {blocks})
{entry}(const __grid_constant__ {argument} arguments) {{
  {function}(arguments);
}}
"
    )
}

/// The members that say how a format is stored.
fn storage(format: Format, scale_type: ScaleType, swizzle: bool, row_scaled: bool) -> String {
    let (element, block) = (format.element_dtype(), format.block_size());
    format!(
        "using Element = {element:?};
  using ScaleType = {scale_type:?};
  static constexpr int BLOCK = {block};
  static constexpr bool SWIZZLE = {swizzle}, ROW_SCALED = {row_scaled};"
    )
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

/// The end of the name of a walk's function, and its constants.
fn walk(walk: Walk) -> (&'static str, String) {
    match walk {
        Walk::Rows { step, .. } => ("rows", format!("STEP = {step}")),
        Walk::Tiles { rows, cols } => ("tiles", format!("TILE_ROWS = {rows}, TILE_COLS = {cols}")),
    }
}

fn pass(config: &PassConfig) -> Parts {
    let PassConfig { dtype, backward, grouped, dbias, amax, .. } = *config;
    let function = config.activation.map_or("Identity".to_owned(), |activation| {
        let gate =
            activation.gate().map(|gate| format!(", true, gate::{gate:?}")).unwrap_or_default();
        format!("Activation<{backward}, curve::{:?}{gate}>", activation.curve())
    });
    let (sink, only_reduces) = match config.sink {
        SinkConfig::Nothing => ("Discard<Config>".to_owned(), true),
        SinkConfig::Blocks(_) => ("Quantize<Config, Scheme>".to_owned(), false),
        SinkConfig::Values(_) => ("Values<Config>".to_owned(), false),
        SinkConfig::RotatedValues => ("RotatedValues<Config>".to_owned(), false),
        SinkConfig::RotatedAmax => ("RotatedAmax<Config>".to_owned(), true),
        SinkConfig::LineAmax { rows, columns } => {
            (format!("LineAmax<Config, {rows}, {columns}>"), true)
        }
    };
    let value = if let SinkConfig::Values(value) = config.sink { value } else { dtype };
    let scheme =
        if let SinkConfig::Blocks(blocks) = &config.sink { scheme(blocks) } else { String::new() };

    let shape = PassShape::of(config);
    let PassShape { depth, batch, band, prefetch, .. } = shape;
    let threads = shape.threads();
    let (walk, sizes) = walk(shape.walk);
    // FP4 finds the amax of a 2D block by shuffles, so a warp must hold all of its lines.
    let lines = match config.sink {
        SinkConfig::Blocks(it) if it.block_2d && it.format.is_fp4() => it.format.block_size(),
        _ => 1,
    };
    Parts {
        header: "pass",
        definitions: format!(
            "{scheme}struct Config {{
  using Input = {dtype:?};
  using Value = {value:?};
  using Function = {function};
  static constexpr bool GROUPED = {grouped}, DBIAS = {dbias}, AMAX = {amax}, BACKWARDS = {only_reduces};
  static constexpr bool PREFETCH = {prefetch};
  static constexpr int THREADS = {threads}, DEPTH = {depth}, BATCH = {batch}, WARP_LINES = {lines};
  static constexpr int BAND = {band}, {sizes};
}};"
        ),
        function: format!("walk_{walk}<Config, {sink}>"),
        argument: ("PassArguments", size_of::<arguments::PassArguments>()),
        bounds: (threads, (65536 / shape.registers / threads).max(1)),
    }
}

fn decode(config: &DecodeConfig) -> Parts {
    let DecodeConfig { direction, grouped, dtype, .. } = config;
    let storage = storage(config.format, config.scale_type, config.swizzle, config.row_scaled);
    let shape = DecodeShape::of(config);
    let (threads, depth, (walk, sizes)) = (shape.threads(), shape.depth, walk(shape.walk));
    Parts {
        header: "decode",
        definitions: format!(
            "struct Config {{
  {storage}
  using Output = {dtype:?};
  static constexpr Direction DIRECTION = Direction::{direction:?};
  static constexpr bool GROUPED = {grouped};
  static constexpr int THREADS = {threads}, DEPTH = {depth}, {sizes};
}};"
        ),
        function: format!("decode_{walk}<Config>"),
        argument: ("DecodeArguments", size_of::<arguments::DecodeArguments>()),
        bounds: (threads, 1),
    }
}
