//! RMSNorm and LayerNorm, fused into every kind of pass.

use mxcast::Format::{self, Mxfp4, Mxfp8, Mxfp8E5m2, Nvfp4};
use mxcast_conformance::Placement::{Aligned, Reversed, Transposed};
use mxcast_conformance::{
    Case, Cast, Chooser, Normalizer, Residual, Shape, Source, Target, check, fill,
};
use mxcast_core::Float::{self, BF16, F16, F32};
use mxcast_core::NormKind::{Layer, Rms};
use mxcast_core::request::Norm;

use crate::unquantized::store;
use crate::*;

const RMS: Setting = |cast| cast.source.norm = Some(Normalizer::new(Rms, cast.source.dtype));
const LAYER: Setting = |cast| cast.source.norm = Some(Normalizer::new(Layer, cast.source.dtype));
const BIAS: Setting = |cast| options(cast).bias = true;
const ZERO_CENTERED: Setting = |cast| options(cast).zero_centered = true;
const F32_WEIGHT: Setting = |cast| options(cast).weight_dtype = F32;
const F16_WEIGHT: Setting = |cast| options(cast).weight_dtype = F16;
const BF16_WEIGHT: Setting = |cast| options(cast).weight_dtype = BF16;

fn options(cast: &mut Cast) -> &mut Normalizer {
    cast.source.norm.as_mut().expect("the kind of norm is set first")
}

/// Whole blocks at aligned addresses, which a GPU holds in registers up to 16384 columns. Narrow
/// rows share a warp, and wide ones take several.
const WHOLE: &[(usize, usize)] =
    &[(129, 32), (127, 128), (21, 416), (14, 1024), (7, 2880), (3, 7168), (2, 16384), (2, 16416)];

/// Any widths, at any addresses.
const ODD: &[(usize, usize)] =
    &[(0, 64), (1, 1), (300, 7), (1, 48), (129, 40), (22, 257), (5, 1024), (3, 4099), (2, 16391)];

/// A columnwise copy needs height more than width.
const TALL: &[(usize, usize)] = &[(128, 128), (130, 160), (32, 1056)];

fn casts(kind: &Cast, whole: &[(usize, usize)], odd: &[(usize, usize)]) -> Vec<Cast> {
    let aligned = kind.in_shapes(Shape::matrices(whole)).into_iter().map(Cast::aligned);
    aligned.chain(kind.in_shapes(Shape::matrices(odd))).collect()
}

fn cast(dtype: Float, format: Format, settings: &[Setting]) {
    let kind = kind(dtype, format, settings);
    check(match kind.recipe.columnwise || kind.recipe.block_2d {
        true => casts(&kind, TALL, &ODD[..7]),
        false => casts(&kind, WHOLE, ODD),
    });
}

tests! { cast:
    rms_mxfp8(BF16, Mxfp8, &[RMS]);
    rms_mxfp8_swizzled(BF16, Mxfp8, &[RMS, SWIZZLE]);
    rms_mxfp8_tracked(F16, Mxfp8, &[RMS, ZERO_CENTERED, TRACKED_AMAX]);
    rms_e5m2(F32, Mxfp8E5m2, &[RMS, BIAS, BF16_WEIGHT]);
    rms_mxfp4(BF16, Mxfp4, &[RMS, F32_WEIGHT, SWIZZLE]);
    rms_nvfp4_given(BF16, Nvfp4, &[RMS, GIVEN_AMAX, SWIZZLE]);
    rms_nvfp4_own(BF16, Nvfp4, &[RMS]);
    rms_nvfp4_per_row(BF16, Nvfp4, &[RMS, ROW_SCALED, SWIZZLE]);
    rms_nvfp4_stochastic(BF16, Nvfp4, &[RMS, GIVEN_AMAX, STOCHASTIC]);
    rms_nvfp4_four_over_six(F16, Nvfp4, &[RMS, ROW_SCALED, FOUR_OVER_SIX]);
    layer_mxfp8(BF16, Mxfp8, &[LAYER, BIAS, SWIZZLE]);
    layer_mxfp8_tracked(F32, Mxfp8, &[LAYER, BIAS, ZERO_CENTERED, TRACKED_AMAX]);
    layer_mxfp4(F16, Mxfp4, &[LAYER, F32_WEIGHT]);
    layer_nvfp4_given(F16, Nvfp4, &[LAYER, BIAS, GIVEN_AMAX, UE5M3]);
    layer_nvfp4_own(F32, Nvfp4, &[LAYER, ZERO_CENTERED, F16_WEIGHT, SWIZZLE]);
    layer_nvfp4_per_row(F32, Nvfp4, &[LAYER, BIAS, ROW_SCALED]);

    rms_mxfp8_two_copies(BF16, Mxfp8, &[RMS, COLUMNS_TOO, SWIZZLE]);
    rms_mxfp8_transposed(BF16, Mxfp8, &[RMS, COLUMNS_ONLY, TRANSPOSE, TRACKED_AMAX]);
    rms_mxfp8_2d(BF16, Mxfp8, &[RMS, BLOCK_2D]);
    rms_mxfp8_dbias(BF16, Mxfp8, &[RMS, DBIAS]);
    rms_nvfp4_hadamard(BF16, Nvfp4, &[RMS, COLUMNS_TOO, HADAMARD, SWIZZLE]);
    rms_nvfp4_per_line(BF16, Nvfp4, &[RMS, COLUMNS_TOO, ROW_SCALED]);
    rms_nvfp4_search(BF16, Nvfp4, &[RMS, COLUMNS_TOO, GIVEN_AMAX, SEARCH, IMPORTANCE]);
    layer_mxfp8_two_copies(F32, Mxfp8, &[LAYER, BIAS, ZERO_CENTERED, COLUMNS_TOO, TRACKED_AMAX]);
    layer_nvfp4_2d(BF16, Nvfp4, &[LAYER, BIAS, F32_WEIGHT, COLUMNS_TOO, BLOCK_2D]);
    layer_mxfp4_columnwise(F16, Mxfp4, &[LAYER, F32_WEIGHT, COLUMNS_ONLY]);
}

/// Each side of every width at which a kernel might deal out a row differently.
fn every_width(format: Format, settings: &[Setting]) {
    let steps = (5..=14).flat_map(|bits| [2 << bits, 3 << bits]).filter(|&cols| cols <= 32768);
    let whole = steps.flat_map(|cols| [cols - 32, cols, cols + 32]);
    let whole: Vec<_> = whole.map(|cols| ((2048 / cols).max(1) + 1, cols)).collect();
    let odd: Vec<_> =
        (1..=34).chain([63, 65, 72, 80, 136, 2056, 70_001]).map(|cols| (2, cols)).collect();
    check(casts(&kind(BF16, format, settings), &whole, &odd));
}

tests! { every_width:
    every_width_rms_mxfp8(Mxfp8, &[RMS, SWIZZLE]);
    every_width_layer_mxfp8(Mxfp8, &[LAYER, BIAS, SWIZZLE]);
    every_width_rms_nvfp4_per_row(Nvfp4, &[RMS, ROW_SCALED, SWIZZLE]);
}

/// More rows than a GPU has thread blocks at once, or a CPU has in one task.
#[test]
fn many_rows() {
    let kinds =
        [kind(BF16, Mxfp8, &[RMS, SWIZZLE]), kind(BF16, Nvfp4, &[RMS, ROW_SCALED, SWIZZLE])];
    check(
        kinds
            .iter()
            .flat_map(|kind| casts(kind, &[(9000, 32), (257, 2048), (270, 7168)], &[(70_000, 2)])),
    );
}

/// A GPU takes the variance from the sum of squares, until the mean is too large for that.
#[test]
fn small_and_large_means() {
    let fill =
        fill::Fill("shifted", |spot| spot.of(spot.normal() + 1.5_f32.powi(spot.row as i32 - 8)));
    let kinds = [BF16, F16, F32].map(|dtype| kind(dtype, Mxfp8, &[LAYER, BIAS]));
    let casts = kinds.iter().flat_map(|kind| casts(kind, &[(32, 64), (32, 2112)], &[(32, 19)]));
    check(casts.map(|cast| Cast { source: Source { fill, ..cast.source }, ..cast }));
}

#[test]
fn strided_input_and_residual() {
    check([(Transposed, Reversed), (Reversed, Aligned), (Aligned, Reversed)].map(|(x, addend)| {
        let mut cast = kind(BF16, Mxfp8, &[RMS]);
        options(&mut cast).residual = Residual::Apart(addend, Aligned);
        cast.source = Source { placement: x, fill: fill::TOKENS, ..cast.source.shaped((37, 96)) };
        cast
    }));
}

fn unquantized(dtype: Float, settings: &[Setting], output: Option<Float>, tracks_amax: bool) {
    let kind = kind(dtype, Mxfp8, settings).source;
    let choose = &mut Chooser::new(kind.to_string());
    let [whole, odd] = [WHOLE, ODD].map(|all| kind.in_shapes(choose, (1, 1), Shape::matrices(all)));
    let aligned = whole.into_iter().map(|source| (source.aligned(), 0));
    let sources = aligned.chain(odd.into_iter().zip([0, 4].into_iter().cycle()));
    check(sources.map(|(source, shift)| {
        store(source, output, shift, tracks_amax.then(|| vec![choose.one(&[0.0, 0.5, 1e6])]))
    }));
}

tests! { unquantized:
    rms_to_bf16(BF16, &[RMS], Some(BF16), false);
    rms_to_f32(F16, &[RMS, ZERO_CENTERED, F32_WEIGHT], Some(F32), true);
    layer_to_bf16(F32, &[LAYER, BIAS], Some(BF16), true);
    layer_to_f16(BF16, &[LAYER, BIAS, ZERO_CENTERED], Some(F16), false);
    statistics_alone(BF16, &[LAYER], None, false);
}

fn small(dtype: Float, format: Format, settings: &[Setting]) {
    let (whole, odd) = ([(21, 64), (5, 1056), (2, 4096)], [(21, 40), (1, 1), (3, 1030)]);
    check(casts(&kind(dtype, format, settings), &whole, &odd));
}

tests! { small:
    small_rms_mxfp8(BF16, Mxfp8, &[RMS, SWIZZLE]);
    small_rms_nvfp4_per_row(BF16, Nvfp4, &[RMS, ROW_SCALED, SWIZZLE]);
    small_layer_nvfp4(F16, Nvfp4, &[LAYER, BIAS, GIVEN_AMAX, UE5M3]);
    small_layer_two_copies(F32, Mxfp8, &[LAYER, BIAS, ZERO_CENTERED, COLUMNS_TOO, TRACKED_AMAX]);
}

/// Checks a norm whose request is spoilt for every target but the reference.
fn check_spoilt(spoil: fn(&mut Norm)) {
    let mut cast = kind(BF16, Mxfp8, &[RMS]);
    cast.source = Source { fill: fill::NORMAL, ..cast.source.shaped((2, 1024)) };
    check([Case::from(cast.clone()).calling(move |views, target| {
        let mut request = cast.request(views);
        request.norm.iter_mut().filter(|_| target != Target::Reference).for_each(spoil);
        target.run(&request)
    })]);
}

#[test]
#[should_panic(expected = "statistics: 2 of 2 differ")]
fn the_suite_sees_a_variance_that_is_off_by_one_part_in_50_000() {
    check_spoilt(|norm| norm.eps += 2e-5);
}

#[test]
#[should_panic(expected = "given its own statistics")]
fn the_suite_sees_wrong_bytes_under_right_statistics() {
    check_spoilt(|norm| norm.bias = Some(norm.weight));
}
