//! NVFP4 that finds its own amax, for the tensor or for each row. A GPU does that in the same launch
//! as the cast, if the tensor is small or the amax is a row's.

use mxcast::Format::Nvfp4;
use mxcast_conformance::{AmaxMode, Buffer, Case, Cast, Shape, Source, check, fill};
use mxcast_core::Float::{self, BF16, F16, F32};

use crate::*;

/// The case, with its largest value at element `index`, where only one thread finds it.
fn with_peak(mut cast: Cast, index: usize) -> Case {
    cast.source.fill = fill::NORMAL;
    let (label, dtype) = (format!("{cast}; peak at {index}"), cast.source.dtype);
    let mut buffers = Case::from(cast.clone()).buffers;
    let peak = &dtype.narrow(-77.0).to_le_bytes()[..dtype.bytes()];
    buffers[0].bytes[index * peak.len()..][..peak.len()].copy_from_slice(peak);
    Case::new(label, buffers, move |views, target| target.run(&cast.request(views)))
}

/// Sizes on each side of those at which one launch may give way to two.
fn around(bits: u32) {
    let (kind, len) = (kind(BF16, Nvfp4, &[SWIZZLE]), 1_usize << bits);
    let shapes = [(len / 4096, 4096), (len / 4096 + 1, 4096), (1, len - 2), (len / 96, 96)];
    let casts = kind.in_shapes(Shape::matrices(&shapes));
    check(casts.into_iter().enumerate().map(|(nth, cast)| {
        let last = cast.source.rows * cast.source.cols - 1;
        with_peak(if nth < 2 { cast.aligned() } else { cast }, [last, 0, last, last / 2][nth])
    }));
}

tests! { around:
    around_2_15_values(15);
    around_2_16_values(16);
    around_2_17_values(17);
    around_2_18_values(18);
}

#[test]
fn the_peak_is_found_anywhere() {
    let kinds = [kind(BF16, Nvfp4, &[SWIZZLE]), kind(BF16, Nvfp4, &[ROW_SCALED, SWIZZLE])];
    let places = |len: usize| (0..9).map(move |step| (len - 1) * step / 8);
    check(kinds.iter().flat_map(|kind| {
        [(2, 7168), (3, 1002)].into_iter().flat_map(move |(rows, cols)| {
            let cast = Cast { source: kind.source.shaped((rows, cols)), ..kind.clone() };
            places(rows * cols).map(move |index| with_peak(cast.clone(), index))
        })
    }));
}

/// Rows that share a warp, that fill registers, and that are too long for them.
const WHOLE: &[(usize, usize)] =
    &[(1, 16), (129, 32), (127, 128), (21, 416), (16, 4096), (3, 7168), (2, 16384), (2, 16416)];
const ODD: &[(usize, usize)] =
    &[(0, 64), (5, 0), (1, 2), (300, 6), (33, 40), (22, 258), (2, 16390)];

fn cast(dtype: Float, settings: &[Setting]) {
    let kind = kind(dtype, Nvfp4, settings);
    let (whole, odd) = match kind.source.groups {
        None => (Shape::matrices(WHOLE), Shape::matrices(ODD)),
        Some(_) => (
            vec![Shape::sized((300, 256), &[128, 0, 128], &[]), Shape::uniform(3, (2, 4096))],
            kind.source.usual_shapes(true),
        ),
    };
    check(kind.in_shapes(whole).into_iter().map(Cast::aligned).chain(kind.in_shapes(odd)));
}

tests! { cast:
    tensor(BF16, &[]);
    tensor_of_float32(F32, &[SWIZZLE, UE5M3]);
    tensor_stochastic(F16, &[STOCHASTIC]);
    tensor_reglu(BF16, &[REGLU, SWIZZLE]);
    tensor_swiglu(BF16, &[SWIGLU]);
    tensor_backward(BF16, &[REGLU, BACKWARD, FOUR_OVER_SIX]);
    per_row(BF16, &[ROW_SCALED]);
    per_row_of_float32(F32, &[ROW_SCALED, SWIZZLE, UE5M3]);
    per_row_stochastic(F16, &[ROW_SCALED, STOCHASTIC]);
    per_row_swiglu(BF16, &[ROW_SCALED, SWIGLU, SWIZZLE]);
    per_row_backward(BF16, &[ROW_SCALED, REGLU, BACKWARD, FOUR_OVER_SIX]);
    per_row_grouped(BF16, &[ROW_SCALED, GROUPED, SWIZZLE]);
    per_row_grouped_reglu(F16, &[ROW_SCALED, GROUPED, REGLU, INTERLEAVED]);
}

/// A few very long rows are shared out among thread blocks, in a launch of their own.
#[test]
fn long_and_many_rows() {
    let shapes = Shape::matrices(&[(2, 65536), (2, 65552), (9000, 16), (70_000, 2), (300, 2048)]);
    check(kind(BF16, Nvfp4, &[ROW_SCALED, SWIZZLE]).in_shapes(shapes));
}

/// What the amax held before must not matter, unless the call is skipped and it must stay.
#[test]
fn noop_and_stale_amaxes() {
    let spare = Shape::sized((300, 64), &[128, 0, 128], &[]);
    let casts = [
        (kind(BF16, Nvfp4, &[]), Shape::from((16, 512))),
        (kind(BF16, Nvfp4, &[ROW_SCALED]), Shape::from((16, 512))),
        (kind(BF16, Nvfp4, &[ROW_SCALED, GROUPED, SWIZZLE]), spare),
        (kind(BF16, Nvfp4, &[ROW_SCALED, RAGGED, SWIZZLE]), Shape::ragged(1, &[3, 0, 9], 140, 64)),
    ];
    check(casts.iter().flat_map(|(kind, shape)| {
        [(None, f32::NAN), (Some(0.0), -1.0), (Some(1.0), 5.0)].map(|(noop, stale)| {
            let source = kind.source.shaped(shape.clone());
            let mut case =
                Case::from(Cast { source, noop, amax: AmaxMode::Compute, ..kind.clone() });
            let amax = case.buffers.iter_mut().find(|buffer| buffer.name == "amax").unwrap();
            *amax = Buffer::floats("amax", vec![stale; amax.shape[0]]);
            case
        })
    }));
}

fn small(settings: &[Setting]) {
    let kind = kind(BF16, Nvfp4, settings);
    check(fill::ALL.iter().chain(&[fill::ZERO]).zip([(33, 40), (3, 2048)].iter().cycle()).map(
        |(&fill, &shape)| Cast {
            source: Source { fill, ..kind.source.shaped(shape) },
            ..kind.clone()
        },
    ));
}

tests! { small:
    small_tensor(&[SWIZZLE]);
    small_per_row(&[ROW_SCALED]);
}
