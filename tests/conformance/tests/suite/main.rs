//! Every request and option of mxcast against the scalar reference, on one device.
//!
//! A GPU compiles a kernel for each configuration, so options are covered in pairs, and each
//! configuration meets many run-time arguments. Tests under `huge` need gigabytes. Those
//! named `small_*` are few and light enough for an emulated GPU.

/// Declares one test per line, each a call of `$function`.
macro_rules! tests {
    ($function:ident: $($name:ident($($argument:expr),*);)+) => {$(
        #[test]
        fn $name() {
            $function($($argument),*)
        }
    )+};
}

mod dequantize;
mod factors;
mod fused;
mod groups;
mod huge;
mod huge_tail;
mod linear;
mod norm;
mod options;
mod own_amax;
mod plain;
mod ragged;
mod rows;
mod search;
mod transpose;
mod unquantized;
mod utility;
mod values;

use mxcast::{Format, Recipe};
use mxcast_conformance::{AmaxMode, Cast, Grouping, Source};
use mxcast_core::Float;

/// Which copies a cast makes.
type Directions = (bool, bool);
const ROWWISE: Directions = (true, false);
const COLUMNWISE: Directions = (false, true);
const BOTH: Directions = (true, true);
const DIRECTIONS: &[Directions] = &[ROWWISE, COLUMNWISE, BOTH];

fn recipe(format: Format, directions: Directions, swizzle: bool) -> Recipe {
    let mut recipe = Recipe::new(format);
    ((recipe.rowwise, recipe.columnwise), recipe.swizzle) = (directions, swizzle);
    recipe
}

/// Something that a test turns on in a cast.
type Setting = fn(&mut Cast);
const SWIZZLE: Setting = |cast| cast.recipe.swizzle = true;
const COLUMNS_TOO: Setting = |cast| cast.recipe.columnwise = true;
const COLUMNS_ONLY: Setting = |cast| (cast.recipe.rowwise, cast.recipe.columnwise) = COLUMNWISE;
const TRANSPOSE: Setting = |cast| cast.recipe.transpose = true;
const BLOCK_2D: Setting = |cast| cast.recipe.block_2d = true;
const HADAMARD: Setting = |cast| cast.recipe.hadamard = Some(Recipe::HADAMARD_MASK);
const ROW_SCALED: Setting = |cast| cast.recipe.row_scaled = true;
const UE5M3: Setting = |cast| cast.recipe.scale_type = Some(mxcast::ScaleType::UE5M3);
const FOUR_OVER_SIX: Setting = |cast| cast.recipe.four_over_six = Some(mxcast::ErrorMetric::Mse);
const STOCHASTIC: Setting = |cast| cast.rng = Some([0, 0]);
const SEARCH: Setting = |cast| cast.recipe.search = true;
const IMPORTANCE: Setting = |cast| cast.importance = true;
const GIVEN_AMAX: Setting = |cast| cast.amax = AmaxMode::Number(9.0);
const TRACKED_AMAX: Setting = |cast| cast.amax = AmaxMode::Compute;
const DBIAS: Setting = |cast| cast.source.dbias = true;
const GROUPED: Setting = |cast| cast.source.groups = Some(Grouping::uniform(1));
const RAGGED: Setting = |cast| {
    GROUPED(cast);
    cast.source.group_align = 1;
};
const INTERLEAVED: Setting = |cast| cast.source.gate_interleave = 32;
const BACKWARD: Setting = |cast| cast.source.backward = true;
// These activations are exact in every backend.
const REGLU: Setting = |cast| cast.source.activation = Some(mxcast::Activation::Reglu);
const SRELU: Setting = |cast| cast.source.activation = Some(mxcast::Activation::Srelu);
// This one is not.
const SWIGLU: Setting = |cast| cast.source.activation = Some(mxcast::Activation::Swiglu);

/// The kernel that casts `dtype` to `format` under `settings`. It has no shape yet.
fn kind(dtype: Float, format: Format, settings: &[Setting]) -> Cast {
    let mut cast = Cast::new(Source::kind(dtype, false), format);
    settings.iter().for_each(|set| set(&mut cast));
    cast
}
