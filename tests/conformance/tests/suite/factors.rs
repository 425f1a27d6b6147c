//! A factor for each row and its gradient, interleaved gates, and an input that is itself quantized.

use mxcast::Activation::{ClampedSwiglu, Gelu, Situglu};
use mxcast::Format::{self, Mxfp4, Mxfp8, Mxfp8E5m2, Nvfp4};
use mxcast_conformance::{Cast, Chooser, Factors, Shape, Source, check};
use mxcast_core::Float::{self, BF16, F16, F32};

use crate::unquantized::store;
use crate::*;

const FACTORS: Setting = |cast| cast.source.factors = Some(Factors { dtype: F32, gradient: None });
pub const GRADIENT: Setting = |cast| {
    cast.source.backward = true;
    cast.source.factors = Some(Factors { dtype: F32, gradient: Some(F32) });
};
const CLAMPED: Setting = |cast| {
    (cast.source.activation, cast.source.parameters.limit) = (Some(ClampedSwiglu), 1.25);
};
const SITUGLU: Setting = |cast| cast.source.activation = Some(Situglu);
const GELU: Setting = |cast| cast.source.activation = Some(Gelu);

/// The usual shapes, and rows as wide as a pass that adds them up can meet.
fn shapes(kind: &Source) -> Vec<Shape> {
    let mut shapes = kind.usual_shapes(true);
    match kind.groups {
        None => shapes.extend(Shape::matrices(&[
            (0, 64),
            (3, 4096),
            (34, 7200),
            (2, 16384),
            (1, 66_000),
        ])),
        Some(_) if kind.group_align == 1 => shapes.push(Shape::ragged(1, &[2, 0, 1], 1, 4096)),
        Some(_) => shapes.push(Shape::uniform(2, (2, 4096))),
    }
    shapes
}

/// The types of the factors and of their gradient are not part of the kernel, so they take turns.
fn retype(source: &mut Source, index: usize) {
    if let Some(factors) = &mut source.factors {
        factors.dtype = Float::ALL[index % 3];
        factors.gradient = factors.gradient.map(|_| Float::ALL[index / 2 % 3]);
    }
}

fn check_in(kind: &Cast, shapes: Vec<Shape>) {
    check(kind.in_shapes(shapes).into_iter().enumerate().map(|(index, mut cast)| {
        retype(&mut cast.source, index);
        cast
    }));
}

fn cast(dtype: Float, format: Format, settings: &[Setting]) {
    let kind = kind(dtype, format, settings);
    check_in(&kind, shapes(&kind.source));
}

tests! { cast:
    alone_mxfp8(BF16, Mxfp8, &[FACTORS]);
    alone_nvfp4_two_copies(F32, Nvfp4, &[FACTORS, COLUMNS_TOO, GROUPED]);
    forward_mxfp8(BF16, Mxfp8, &[FACTORS, SWIGLU, SWIZZLE]);
    forward_mxfp8_two_copies(BF16, Mxfp8, &[FACTORS, REGLU, COLUMNS_TOO, GROUPED, SWIZZLE]);
    forward_mxfp8_interleaved(BF16, Mxfp8, &[FACTORS, REGLU, INTERLEAVED, RAGGED]);
    forward_e5m2_columnwise(F16, Mxfp8E5m2, &[FACTORS, SRELU, COLUMNS_ONLY, TRACKED_AMAX]);
    forward_mxfp4(F32, Mxfp4, &[FACTORS, CLAMPED, INTERLEAVED]);
    forward_nvfp4_per_row(BF16, Nvfp4, &[FACTORS, REGLU, ROW_SCALED, RAGGED, SWIZZLE]);
    forward_nvfp4_hadamard(BF16, Nvfp4, &[FACTORS, REGLU, COLUMNS_TOO, HADAMARD, GROUPED]);
    backward_mxfp8(BF16, Mxfp8, &[FACTORS, REGLU, BACKWARD]);
    backward_nvfp4_dbias(F16, Nvfp4, &[FACTORS, SRELU, BACKWARD, GIVEN_AMAX, DBIAS, GROUPED]);
    gradient_mxfp8(BF16, Mxfp8, &[GRADIENT, SWIGLU, SWIZZLE]);
    gradient_mxfp8_interleaved(BF16, Mxfp8, &[GRADIENT, REGLU, INTERLEAVED, RAGGED, TRACKED_AMAX]);
    gradient_mxfp8_dbias(BF16, Mxfp8, &[GRADIENT, REGLU, INTERLEAVED, COLUMNS_TOO, DBIAS, GROUPED]);
    gradient_mxfp8_transposed(BF16, Mxfp8, &[GRADIENT, REGLU, COLUMNS_TOO, TRANSPOSE, RAGGED]);
    gradient_mxfp8_two_copies(BF16, Mxfp8, &[GRADIENT, REGLU, COLUMNS_TOO, TRACKED_AMAX]);
    gradient_mxfp8_two_copies_grouped(BF16, Mxfp8, &[GRADIENT, SWIGLU, COLUMNS_TOO, GROUPED, SWIZZLE]);
    gradient_mxfp8_two_copies_ragged(F16, Mxfp8, &[GRADIENT, REGLU, INTERLEAVED, COLUMNS_TOO, RAGGED]);
    gradient_e5m2_columnwise(F32, Mxfp8E5m2, &[GRADIENT, SRELU, COLUMNS_ONLY]);
    gradient_nvfp4_two_copies(BF16, Nvfp4, &[GRADIENT, REGLU, GIVEN_AMAX, COLUMNS_TOO, SWIZZLE]);
    gradient_mxfp4_search(F32, Mxfp4, &[GRADIENT, SRELU, COLUMNS_TOO, SEARCH, GROUPED]);
    gradient_mxfp4(F32, Mxfp4, &[GRADIENT, SRELU, GROUPED]);
    gradient_nvfp4_own(BF16, Nvfp4, &[GRADIENT, REGLU]);
    gradient_nvfp4_per_row(F16, Nvfp4, &[GRADIENT, REGLU, ROW_SCALED, GROUPED]);
    gradient_nvfp4_2d(BF16, Nvfp4, &[GRADIENT, REGLU, INTERLEAVED, GIVEN_AMAX, BLOCK_2D, COLUMNS_TOO]);
    interleaved_forward(BF16, Nvfp4, &[REGLU, INTERLEAVED, GIVEN_AMAX, COLUMNS_TOO]);
    interleaved_backward(F32, Mxfp8, &[REGLU, INTERLEAVED, BACKWARD, DBIAS]);
}

fn unquantized(dtype: Float, settings: &[Setting], output: Option<Float>) {
    let kind = kind(dtype, Mxfp8, settings).source;
    let choose = &mut Chooser::new(kind.to_string());
    let sources = kind.in_shapes(choose, (1, 1), shapes(&kind));
    check(sources.into_iter().enumerate().map(|(index, mut source)| {
        retype(&mut source, index);
        store(source, output, choose.one(&[0, 0, 4]), None)
    }));
}

tests! { unquantized:
    values_forward(BF16, &[FACTORS, SWIGLU], Some(BF16));
    values_forward_interleaved(F16, &[FACTORS, SITUGLU, INTERLEAVED, RAGGED], Some(F32));
    values_backward(F32, &[FACTORS, GELU, BACKWARD, GROUPED], Some(F32));
    values_gradient(BF16, &[GRADIENT, REGLU], Some(BF16));
    values_gradient_interleaved(BF16, &[GRADIENT, CLAMPED, INTERLEAVED, GROUPED], Some(BF16));
    values_gradient_ragged(F32, &[GRADIENT, SRELU, RAGGED], Some(F16));
    values_gradient_dbias(F16, &[GRADIENT, REGLU, DBIAS], Some(F16));
    gradient_alone(BF16, &[GRADIENT, SWIGLU], None);
}

#[test]
fn gradient_in_a_group_too_short_for_any_member() {
    let kind = kind(BF16, Mxfp8, &[GRADIENT, SRELU, COLUMNS_TOO, RAGGED]);
    check_in(&kind, vec![Shape::ragged(16, &[0, 0], 8, 1024)]);
}

#[test]
fn gradient_of_rows_with_no_columns() {
    let source = kind(BF16, Mxfp8, &[GRADIENT, REGLU]).source.shaped((5, 0));
    check([store(source, Some(BF16), 0, None)]);
}

fn requantize(stored_as: Format, format: Format, settings: &[Setting]) {
    let mut kind = kind(F32, format, settings);
    kind.source.stored_as = Some(stored_as);
    check(kind.in_usual_shapes());
}

tests! { requantize:
    requantize_columnwise(Mxfp8, Mxfp8, &[COLUMNS_ONLY, GROUPED, SWIZZLE]);
    requantize_e5m2(Mxfp8E5m2, Mxfp8, &[COLUMNS_TOO, RAGGED]);
    requantize_to_nvfp4(Mxfp8, Nvfp4, &[]);
}

fn small(format: Format, settings: &[Setting]) {
    let kind = kind(BF16, format, settings);
    check_in(
        &kind,
        match kind.source.groups {
            None => Shape::matrices(&[(5, 7), (33, 128), (35, 960), (3, 2304)]),
            Some(_) => {
                vec![Shape::ragged(1, &[3, 0, 30], 2, 128), Shape::ragged(1, &[1, 2], 0, 1168)]
            }
        },
    );
}

tests! { small:
    small_forward(Mxfp8, &[FACTORS, REGLU, INTERLEAVED, RAGGED]);
    small_gradient(Mxfp8, &[GRADIENT, SWIGLU, SWIZZLE]);
    small_gradient_two_copies(Mxfp8, &[GRADIENT, REGLU, COLUMNS_TOO]);
}
