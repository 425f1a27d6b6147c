//! The template arguments of a pass.

use mxcast_core::config::{EpilogueConfig, PassConfig, Scheme, TransformConfig};
use mxcast_core::norm::NormConfig;
use mxcast_core::reference::search;
use mxcast_core::{Direction, NormKind};

use super::PassShape;
use super::arguments::PassArguments;
use crate::kernel::stub::{Stub, storage};
use crate::kernel::walk::Walk;

pub(in crate::kernel) fn stub(config: &PassConfig) -> Stub {
    let PassConfig {
        dtype, backward, interleaved, grouped, ragged, dbias, amax, finds_amax, ..
    } = *config;
    let transform = transform(config.transform);
    let copies = config.activation.is_none() && config.transform.is_none();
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
    let (header, walk, holds_amax) = match shape.walk {
        Walk::WholeRows { .. } => (walk, walk, true),
        _ if shape.sums_rows => ("bands", "bands", false),
        _ => ("pass", walk, finds_amax),
    };
    // A cast that transposes finds the amax of a 2D block by shuffles, so a warp must hold it all.
    let lines = match config.epilogue {
        EpilogueConfig::Blocks(it)
            if it.block_2d && it.packing().transposes(Direction::Columnwise) =>
        {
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
  using Transform = {transform};
  static constexpr bool COPIES = {copies}, INTERLEAVED = {interleaved};
  static constexpr bool GROUPED = {grouped}, RAGGED = {ragged}, DBIAS = {dbias}, AMAX = {amax};
  static constexpr bool FINDS_AMAX = {finds_amax}, HOLDS_AMAX = {holds_amax};
  static constexpr bool FROM_END = {only_reduces}, PREFETCH = {prefetch};
  static constexpr int THREADS = {threads}, DEPTH = {depth}, BATCH = {batch}, WARP_LINES = {lines};
  static constexpr int BAND = {band}, {sizes};
}};"
        ),
        resident_blocks: (65536 / shape.registers / threads).max(1),
        ..Stub::new::<PassArguments>(name, header, entry, threads)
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
        search,
        importance,
        ..
    } = scheme;
    let storage = storage(scheme.packing(), scheme.scale_type, scheme.swizzle, scheme.row_scaled);
    let metric = scheme.four_over_six.map_or("None".to_owned(), |metric| format!("{metric:?}"));
    let (distances, codes) = search::neighbours(scheme.scale_type);
    let ((first, last), (lowest, highest)) = (distances.into_inner(), codes.into_inner());
    format!(
        "struct Scheme {{
  {storage}
  static constexpr bool ROWWISE = {rowwise}, COLUMNWISE = {columnwise}, BLOCK_2D = {block_2d};
  static constexpr bool HADAMARD = {hadamard}, STOCHASTIC = {stochastic}, FAST_ERROR = {four_over_six_fast};
  static constexpr ScaleRounding ROUNDING = ScaleRounding::{scale_rounding:?};
  static constexpr ErrorMetric METRIC = ErrorMetric::{metric};
  static constexpr bool SEARCH = {search}, IMPORTANCE = {importance};
  static constexpr int FIRST_DISTANCE = {first}, LAST_DISTANCE = {last}, FIRST_CODE = {lowest}, LAST_CODE = {highest};
}};

"
    )
}

fn transform(config: Option<TransformConfig>) -> String {
    match config {
        None => "NoTransform".to_owned(),
        Some(TransformConfig::Factors { gradient }) => format!("Factors<{gradient}>"),
        Some(TransformConfig::Decode(format)) => format!("Decoded<{:?}>", format.element_dtype()),
        Some(TransformConfig::Norm(config)) => {
            let NormConfig { kind, weight_dtype, bias, zero_centered, measures, residual } = config;
            let layer = kind == NormKind::Layer;
            format!(
                "Norm<{layer}, {weight_dtype:?}, {bias}, {zero_centered}, {measures}, {residual}>"
            )
        }
    }
}
