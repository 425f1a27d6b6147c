//! Groups whose members have any number of rows.

use mxcast::Format::{self, Mxfp4, Mxfp8, Mxfp8E5m2, Nvfp4};
use mxcast::{DType, Recipe};
use mxcast_conformance::{Buffer, Case, Cast, Chooser, Grouping, ScaleShape, Shape, Source, check};
use mxcast_core::Float::{self, BF16, F16, F32};

use crate::dequantize::{self, relayouts};
use crate::factors::GRADIENT;
use crate::groups::{equals_its_members, stays_inside};
use crate::unquantized::{activate, amaxes, rotate};
use crate::*;

fn ragged(dtype: Float, format: Format, settings: &[Setting]) -> Cast {
    kind(dtype, format, &[settings, &[RAGGED]].concat())
}

fn cast(dtype: Float, format: Format, settings: &[Setting]) {
    let kind = ragged(dtype, format, settings);
    let experts =
        [Shape::ragged(1, &[1, 0, 40, 131, 7], 3, 256), Shape::ragged(1, &[2, 1], 0, 4096)];
    let aligned = kind.in_shapes(experts.into()).into_iter().map(Cast::aligned);
    check(aligned.chain(kind.in_usual_shapes()));
}

tests! { cast:
    mxfp8(BF16, Mxfp8, &[]);
    mxfp8_swizzled(BF16, Mxfp8, &[SWIZZLE]);
    mxfp8_columnwise(F16, Mxfp8, &[COLUMNS_ONLY]);
    mxfp8_two_copies(BF16, Mxfp8, &[COLUMNS_TOO, SWIZZLE, TRACKED_AMAX]);
    mxfp8_transposed(BF16, Mxfp8, &[COLUMNS_TOO, TRANSPOSE]);
    mxfp8_2d(F32, Mxfp8, &[COLUMNS_TOO, BLOCK_2D]);
    mxfp8_dbias(BF16, Mxfp8, &[DBIAS]);
    mxfp8_swiglu(BF16, Mxfp8, &[SWIGLU, SWIZZLE]);
    mxfp8_backward_dbias(BF16, Mxfp8, &[REGLU, BACKWARD, DBIAS, COLUMNS_TOO]);
    e5m2_tracked(F32, Mxfp8E5m2, &[TRACKED_AMAX]);
    mxfp4(F16, Mxfp4, &[SWIZZLE]);
    mxfp4_two_copies(BF16, Mxfp4, &[COLUMNS_TOO]);
    nvfp4_given(BF16, Nvfp4, &[GIVEN_AMAX, SWIZZLE]);
    nvfp4_own(BF16, Nvfp4, &[]);
    nvfp4_per_row(BF16, Nvfp4, &[ROW_SCALED, SWIZZLE]);
    nvfp4_per_line(F16, Nvfp4, &[ROW_SCALED, COLUMNS_TOO]);
    nvfp4_columnwise(BF16, Nvfp4, &[COLUMNS_ONLY, SWIZZLE]);
    nvfp4_2d(BF16, Nvfp4, &[COLUMNS_TOO, BLOCK_2D, GIVEN_AMAX]);
    nvfp4_training(BF16, Nvfp4, &[COLUMNS_TOO, HADAMARD, STOCHASTIC, SWIZZLE]);
    nvfp4_stochastic(F32, Nvfp4, &[STOCHASTIC, GIVEN_AMAX]);
}

fn members(format: Format, settings: &[Setting]) {
    let kind = ragged(BF16, format, settings);
    let divisions =
        [Shape::ragged(2, &[2, 0, 130, 66, 128], 3, 72), Shape::ragged(2, &[64, 2], 0, 192)];
    check(divisions.map(|shape| {
        let cast = Cast { source: kind.source.shaped(shape), ..kind.clone() };
        let members = cast.source.members();
        Case::from(cast.clone()).audited(move |_, found| equals_its_members(&cast, &members, found))
    }));
}

tests! { members:
    mxfp8_equals_its_members(Mxfp8, &[COLUMNS_TOO, SWIZZLE, TRACKED_AMAX]);
    transposed_equals_its_members(Mxfp8, &[COLUMNS_TOO, TRANSPOSE]);
    mxfp4_equals_its_members(Mxfp4, &[COLUMNS_TOO]);
    nvfp4_equals_its_members(Nvfp4, &[ROW_SCALED, SWIZZLE]);
    columnwise_nvfp4_equals_its_members(Nvfp4, &[COLUMNS_TOO, BLOCK_2D]);
}

/// A tile of rows then spans many members, and each member has many tiles of padding.
#[test]
fn many_members() {
    let sizes: Vec<_> =
        (0..2100).map(|i| [1, 0, 2, 1, 0][i % 5] + i64::from(i % 701 == 9) * 150).collect();
    let shapes = vec![Shape::ragged(1, &sizes, 200, 32), Shape::ragged(1, &[1; 256], 0, 512)];
    let kinds = [ragged(BF16, Mxfp8, &[SWIZZLE]), ragged(BF16, Nvfp4, &[])];
    check(kinds.iter().flat_map(|kind| kind.in_shapes(shapes.clone())));
}

#[test]
fn values() {
    check(activate(&Source::ragged_kind(BF16), Some(F16), true));
}

#[test]
fn dbias_alone() {
    check(activate(&Source { dbias: true, ..Source::ragged_kind(F32) }, None, false));
}

#[test]
fn hadamard() {
    rotate(&[Source::ragged_kind(BF16)]);
}

tests! { amaxes:
    amax_of_each_member(&[Source::ragged_kind(BF16)], false, None);
    amax_of_each_line(&[Source::ragged_kind(F16)], true, None);
    amax_after_hadamard(&[Source::ragged_kind(BF16)], false, Some(Recipe::HADAMARD_MASK));
}

/// Widths that vary, over rows that are no whole tiles. Only decoding and swizzling take them.
fn several_widths() -> Vec<Shape> {
    vec![
        Shape::sized((48, 512), &[], &[128, 0, 256]),
        Shape::sized((144, 384), &[], &[256, 128]),
        Shape { align: 16, ..Shape::sized((1, 31_000), &[16, 0, 144, 32], &[256, 128, 128, 0]) },
    ]
}

fn decode(dtype: Float, format: Format, settings: &[Setting]) {
    let Cast { source, recipe, .. } = ragged(dtype, format, settings);
    let mut shapes = Shape::usual_ragged_groups();
    if !recipe.row_scaled {
        shapes.extend(several_widths());
    }
    if !recipe.row_scaled && (recipe.rowwise || !format.packs_pairs()) {
        shapes.push(Shape::sized((1, 300), &[], &[128, 128]));
        shapes.push(Shape::sized((131, 256), &[], &[0, 128, 128]));
    }
    check(dequantize::in_shapes(&source, recipe, shapes));
}

tests! { decode:
    decode_mxfp8(BF16, Mxfp8, &[]);
    decode_mxfp8_columnwise(F32, Mxfp8, &[COLUMNS_ONLY]);
    decode_e5m2_columnwise(BF16, Mxfp8E5m2, &[COLUMNS_ONLY, SWIZZLE]);
    decode_mxfp8_transposed(F16, Mxfp8, &[COLUMNS_ONLY, TRANSPOSE]);
    decode_mxfp4(F32, Mxfp4, &[SWIZZLE]);
    decode_nvfp4(BF16, Nvfp4, &[SWIZZLE]);
    decode_nvfp4_per_row(F16, Nvfp4, &[ROW_SCALED]);
    decode_nvfp4_per_column(BF16, Nvfp4, &[COLUMNS_ONLY, ROW_SCALED, SWIZZLE]);
    decode_nvfp4_hadamard(BF16, Nvfp4, &[COLUMNS_ONLY, HADAMARD]);
}

fn relayout(swizzled: bool) {
    let mut shapes = [Shape::usual_ragged_groups(), several_widths()].concat();
    let any_width = |shape| Shape { align: 1, ..shape };
    shapes.extend([
        any_width(Shape::sized((128, 300), &[], &[1, 0, 130, 65, 64])),
        any_width(Shape::sized((37, 200), &[], &[33, 160, 7])),
        any_width(Shape::sized((1, 30_000), &[5, 129, 0, 64, 1], &[130, 70, 9, 0, 1000])),
    ]);
    let choose = &mut Chooser::new("ragged relayout");
    let sources = Source::ragged_kind(BF16).in_shapes(choose, (1, 1), shapes);
    let mut recipes = [Mxfp8, Nvfp4, Mxfp8].map(|format| recipe(format, BOTH, swizzled));
    recipes[2].transpose = true;
    check(relayouts(&sources, &recipes, choose));
}

tests! { relayout:
    swizzle(false);
    unswizzle(true);
}

/// One cast by each way in which a GPU walks over a ragged group.
fn walks() -> [Cast; 7] {
    [
        ragged(BF16, Mxfp8, &[SWIZZLE]),
        ragged(BF16, Mxfp8, &[COLUMNS_TOO, SWIZZLE, TRACKED_AMAX]),
        ragged(BF16, Mxfp8, &[COLUMNS_TOO, TRANSPOSE]),
        ragged(BF16, Mxfp8, &[DBIAS]),
        ragged(BF16, Mxfp8, &[GRADIENT, SRELU, COLUMNS_TOO]),
        ragged(BF16, Nvfp4, &[ROW_SCALED, SWIZZLE]),
        ragged(BF16, Nvfp4, &[COLUMNS_ONLY, SWIZZLE]),
    ]
}

#[test]
fn bad_sizes_stay_inside_the_guard_bands() {
    let most = i64::from(i32::MAX) - 1;
    let bad: [&[i64]; 11] = [
        &[128, 256, 128],
        &[2, 298, 2],
        &[1 << 40, 2, 0],
        &[(1 << 32) + 2, -(1 << 32), 2],
        &[i64::MAX, i64::MAX, 4],
        // In 32 bits, these sums wrap around to a few rows.
        &[most, most, 6, 130],
        &[&[most, most, 4], &[2; 60][..]].concat(),
        &[-2, 256, 30],
        &[30, i64::MIN, 30],
        &[1, 1, 297],
        // More members have rows than sizes that are multiples of 2 allow.
        &[1; 300],
    ];
    for (sizes, kind) in bad.into_iter().flat_map(|sizes| walks().map(|kind| (sizes, kind))) {
        // The gradient's cluster needs several tiles across.
        let cols = if kind.source.backward { 672 } else { 96 };
        let shape = Shape { align: 2, ..Shape::sized((300, cols), sizes, &[]) };
        let cast = Cast { source: kind.source.shaped(shape), ..kind };
        stays_inside(&cast, Case::from(cast.clone()).buffers, "group_");
    }
}

/// A caller who says that the scales fit may be wrong.
#[test]
fn short_scales_stay_inside_the_guard_bands() {
    let cuts: [fn(usize) -> usize; 4] = [|len| len - 1, |len| len - 512, |len| len / 2 + 3, |_| 1];
    for (cut, kind) in cuts.into_iter().flat_map(|cut| walks().map(|kind| (cut, kind))) {
        let groups =
            Some(Grouping { dtype: DType::I32, ..Grouping::sized(&[2, 130, 0, 128], &[]) });
        let source = Source { groups, group_align: 2, ..kind.source.shaped((260, 128)) };
        let cast = Cast { source, scale_shape: ScaleShape::Tight, ..kind };
        let shorten = |buffer: Buffer| match buffer.name.ends_with("scale") {
            true => Buffer::poisoned(buffer.name, buffer.dtype, &[cut(buffer.bytes.len())]),
            false => buffer,
        };
        let buffers = Case::from(cast.clone()).buffers.into_iter().map(shorten).collect();
        stays_inside(&cast, buffers, "scales of this group need");
    }
}

fn small(format: Format, settings: &[Setting]) {
    let shapes = vec![Shape::ragged(1, &[3, 0, 130, 7], 5, 64), Shape::ragged(3, &[33, 3], 0, 40)];
    check(ragged(BF16, format, settings).in_shapes(shapes));
}

tests! { small:
    small_mxfp8(Mxfp8, &[SWIZZLE]);
    small_nvfp4_two_copies(Nvfp4, &[COLUMNS_TOO, BLOCK_2D, GIVEN_AMAX]);
}
