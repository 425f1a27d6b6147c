//! What consumers ask of a cast: transposed FP8, a global scale, and scales with no padding.

use mxcast::Format::{self, Mxfp4, Mxfp8, Mxfp8E5m2, Nvfp4};
use mxcast_conformance::{
    AmaxMode, Case, Cast, Chooser, ScaleShape, Shape, Source, Target, check, fill, same_bytes,
};
use mxcast_core::Float::{self, BF16, F16, F32};

use crate::dequantize::{self, relayouts};
use crate::*;

fn transposed(dtype: Float, format: Format, settings: &[Setting]) -> Cast {
    kind(dtype, format, &[settings, &[COLUMNS_TOO, TRANSPOSE]].concat())
}

fn cast(dtype: Float, format: Format, settings: &[Setting]) {
    let kind = transposed(dtype, format, settings);
    let whole = match kind.source.groups {
        None => Shape::matrices(&[(256, 128), (160, 192)]),
        Some(_) => vec![Shape::sized((384, 128), &[256, 128], &[])],
    };
    check(kind.in_shapes(whole).into_iter().map(Cast::aligned).chain(kind.in_usual_shapes()));
}

tests! { cast:
    alone(BF16, Mxfp8, &[COLUMNS_ONLY]);
    swizzled(BF16, Mxfp8, &[SWIZZLE]);
    e5m2(F32, Mxfp8E5m2, &[TRACKED_AMAX]);
    square_blocks(F16, Mxfp8, &[BLOCK_2D]);
    grouped(BF16, Mxfp8, &[GROUPED]);
    grouped_and_swizzled(F16, Mxfp8E5m2, &[GROUPED, COLUMNS_ONLY, SWIZZLE]);
    fused_forward(BF16, Mxfp8, &[SWIGLU]);
    fused_backward(BF16, Mxfp8, &[REGLU, BACKWARD, DBIAS, GROUPED, SWIZZLE]);
    no_change_to_fp4(BF16, Mxfp4, &[]);
}

fn equals_the_cast_of_the_transpose(settings: &[Setting]) {
    let kind = transposed(BF16, Mxfp8, settings);
    check([(33, 40), (256, 130), (1, 1)].map(|(rows, cols)| {
        let rowwise = recipe(Mxfp8, ROWWISE, kind.recipe.swizzle);
        let cast = Cast { source: kind.source.shaped((rows, cols)), ..kind.clone() };
        Case::from(cast).audited(move |_, found| {
            let (x, _) = found["x"].bytes.as_chunks::<2>();
            let mut other = Case::from(Cast::new(Source::new(cols, rows, BF16), rowwise));
            let elements = (0..rows * cols).flat_map(|i| x[i % rows * cols + i / rows]);
            other.buffers[0].bytes = elements.collect();
            let other = other.observe(Target::Reference)?;
            same_bytes("data", &other["data"].bytes, &found["columnwise_data"].bytes)?;
            same_bytes("scales", &other["scale"].bytes, &found["columnwise_scale"].bytes)
        })
    }));
}

tests! { equals_the_cast_of_the_transpose:
    compact_equals_the_cast_of_the_transpose(&[COLUMNS_ONLY]);
    swizzled_equals_the_cast_of_the_transpose(&[SWIZZLE]);
}

fn decode(dtype: Float, format: Format, settings: &[Setting]) {
    let Cast { source, recipe, .. } = transposed(dtype, format, settings);
    check(dequantize::variations(&source, recipe));
}

tests! { decode:
    decode_compact(BF16, Mxfp8, &[COLUMNS_ONLY]);
    decode_swizzled(F32, Mxfp8E5m2, &[COLUMNS_ONLY, SWIZZLE]);
    decode_grouped(F16, Mxfp8, &[COLUMNS_ONLY, GROUPED]);
    decode_the_rowwise_copy(BF16, Mxfp8, &[]);
}

#[test]
fn swizzle_and_back() {
    let choose = &mut Chooser::new("transposed relayout");
    let sources = [false, true].map(|g| Source::kind(BF16, g).variations(choose, (1, 1), false));
    let recipes = [&[][..], &[SWIZZLE]].map(|settings| transposed(BF16, Mxfp8, settings).recipe);
    check(relayouts(&sources.concat(), &recipes, choose));
}

/// 333.3 is not 2688 over any float32, so it shows a cast that goes by way of the amax.
const GAINS: [f32; 9] = [1.0, 333.3, 448.0, 0.0137, 1e-45, 1e-38, 7e-36, 1e30, f32::MAX];

fn global_scale(dtype: Float, settings: &[Setting]) {
    let kind = kind(dtype, Nvfp4, settings);
    let shape = match kind.source.groups {
        None => Shape::from((32, 96)),
        Some(_) => Shape::uniform(3, (16, 64)),
    };
    // Nobody checks the gains in a tensor.
    let tensors = GAINS.into_iter().chain([0.0, f32::INFINITY]).map(AmaxMode::GainTensor);
    let modes = tensors.chain(GAINS.map(AmaxMode::GainNumber)).enumerate();
    check(modes.flat_map(|(index, amax)| {
        [fill::SPECIAL, fill::EXTREME].map(|fill| {
            let source = Source { fill, ..kind.source.shaped(shape.clone()) };
            Cast { source, amax, two_amaxes: index % 2 == 0, ..kind.clone() }
        })
    }));
}

tests! { global_scale:
    small_global_scale(BF16, &[]);
    global_scale_of_two_copies(F32, &[COLUMNS_TOO]);
    global_scale_of_members(BF16, &[GROUPED, COLUMNS_TOO, SWIZZLE]);
    global_scale_of_a_rotated_copy(BF16, &[COLUMNS_ONLY, HADAMARD]);
    global_scale_with_four_over_six(BF16, &[FOUR_OVER_SIX]);
    global_scale_with_search(BF16, &[SEARCH]);
    global_scale_with_ue5m3(BF16, &[UE5M3]);
}

#[test]
fn global_scale_of_an_empty_tensor() {
    let modes = [AmaxMode::GainNumber(333.3), AmaxMode::GainTensor(333.3)];
    check(modes.map(|amax| Cast { amax, ..Cast::new(Source::new(0, 64, BF16), Nvfp4) }));
}

#[test]
fn unpadded_scales() {
    let kinds = [
        kind(BF16, Mxfp8, &[]),
        kind(BF16, Nvfp4, &[]),
        kind(BF16, Mxfp8, &[COLUMNS_TOO]),
        transposed(BF16, Mxfp8, &[COLUMNS_ONLY]),
    ];
    let shapes = [(1, 70_016), (2, 32), (130, 96), (3000, 32), (64, 4128)];
    check(kinds.iter().flat_map(|kind| {
        shapes.map(|shape| {
            let mut cast = Cast { source: kind.source.shaped(shape), ..kind.clone() };
            (cast.recipe.pad_scales, cast.scale_shape) = (false, ScaleShape::Tight);
            cast
        })
    }));
}

#[test]
fn small_transposed() {
    let shapes = Shape::matrices(&[(128, 64), (33, 40), (160, 130)]);
    check(transposed(BF16, Mxfp8, &[SWIZZLE]).in_shapes(shapes));
}
