//! The values at which rounding rules turn.

use mxcast::Format::{self, Mxfp4, Mxfp8, Mxfp8E5m2, Nvfp4};
use mxcast::{Direction, ErrorMetric, Recipe, ScaleRounding, ScaleType};
use mxcast_conformance::fill::{self, Fill, Spot};
use mxcast_conformance::{AmaxMode, Case, Cast, Source, check};
use mxcast_core::Float::{self, BF16, F16, F32};

use crate::{BOTH, ROWWISE, recipe};

/// The diagonals of the 32 x 32 squares hold the 2^15 magnitudes of a 16-bit type. The other
/// elements are no larger than the diagonal's, so each is the maximum of a block both ways.
const EVERY_MAXIMUM: Fill = Fill("every maximum", |spot| {
    let Spot { row, col, .. } = spot;
    let maximum = ((row / 32 * 32 + col / 32) * 32 + (row % 32).min(col % 32)) as u32;
    let noise = spot.noise(1) as u32;
    let drop = if row % 32 == col % 32 { 0 } else { (noise >> 4) % (64 << (noise & 7)) };
    maximum.saturating_sub(drop) | if noise & 8 == 0 { spot.sign() } else { 0 }
});

fn every_maximum(format: Format, dtype: Float) {
    let source = Source { fill: EVERY_MAXIMUM, ..Source::new(1024, 1024, dtype) };
    let amax = if format.has_tensor_scale() { AmaxMode::Number(300.0) } else { AmaxMode::Absent };
    check(
        [ROWWISE, BOTH]
            .map(|way| Cast { amax, ..Cast::new(source.clone(), recipe(format, way, false)) }),
    );
}

tests! { every_maximum:
    every_bf16_maximum_mxfp8(Mxfp8, BF16);
    every_bf16_maximum_e5m2(Mxfp8E5m2, BF16);
    every_bf16_maximum_nvfp4(Nvfp4, BF16);
    every_bf16_maximum_mxfp4(Mxfp4, BF16);
    every_f16_maximum_mxfp8(Mxfp8, F16);
    every_f16_maximum_nvfp4(Nvfp4, F16);
}

/// Each row's maximum is in another binade, and each block's lies next to a step of the scale.
#[test]
fn float32_maxima_around_each_scale_step() {
    let fill = Fill("scale steps", |spot| {
        let block = spot.col as u32 / 32;
        let step = [0, 0x40_0000, 0x60_0000, 0x70_0000, 0x78_0000][block as usize / 4];
        let maximum = ((spot.row as u32) << 23 | step).saturating_sub(1) + block % 4;
        maximum.saturating_sub(spot.col as u32 % 32 * 0x12_3457)
    });
    let source = Source { fill, ..Source::new(255, 20 * 32, F32) };
    let (up, even, floor) = (ScaleRounding::Up, ScaleRounding::Even, ScaleRounding::Floor);
    let pairs =
        [(Mxfp8, up), (Mxfp8E5m2, up), (Mxfp4, up), (Mxfp4, even), (Mxfp8, even), (Mxfp8, floor)];
    check(pairs.map(|(format, rounding)| {
        let mut cast = Cast::new(source.clone(), format);
        cast.recipe.scale_rounding = Some(rounding);
        cast
    }));
}

/// Each block begins with the largest element, which makes its scale 1. The rest are the points
/// halfway between two codes and the codes themselves, with their neighbours.
fn ties(format: Format) {
    let element = format.element();
    let mut values = Vec::new();
    for code in 0..element.largest_code {
        let tie = (element.decode(code) + element.decode(code + 1)) / 2.0;
        let around = |value: f32, ulps| f32::from_bits(value.to_bits().wrapping_add_signed(ulps));
        let near_tie = (-2..=2).map(|ulps| around(tie, ulps));
        let below_code = (-6..=0).map(|ulps| around(element.decode(code + 1), ulps));
        values.extend(near_tie.chain(below_code).flat_map(|v| [v, -v]));
    }
    let blocks = values.chunks(15).flat_map(|chunk| {
        let padded = chunk.iter().copied().chain(std::iter::repeat(-0.0));
        [element.largest()].into_iter().chain(padded.take(31))
    });
    let bytes: Vec<u8> = blocks.flat_map(f32::to_le_bytes).collect();
    let mut cast = Cast::new(Source::new(bytes.len() / 128, 32, F32), format);
    cast.amax = AmaxMode::Absent;
    let mut case = Case::from(cast);
    case.buffers[0].bytes = bytes;
    check([case]);
}

tests! { ties:
    ties_mxfp8(Mxfp8);
    ties_e5m2(Mxfp8E5m2);
    ties_nvfp4(Nvfp4);
    ties_mxfp4(Mxfp4);
}

const ZEROS: Fill = Fill("zeros", |spot| if spot.col % 3 == 0 { spot.sign() } else { 0 });
const ONE_ZERO_BLOCK: Fill =
    Fill("one zero block", |spot| if spot.row == 0 && spot.col < 16 { 0 } else { spot.of(1e-3) });

fn every_fill(format: Format) {
    let fills = fill::ALL.iter().chain(&[ZEROS, ONE_ZERO_BLOCK]);
    let kinds = [(BF16, ROWWISE), (BF16, BOTH), (F16, BOTH), (F32, ROWWISE)];
    check(fills.flat_map(|&fill| {
        kinds.map(|(dtype, way)| {
            Cast::new(Source { fill, ..Source::new(128, 256, dtype) }, recipe(format, way, false))
        })
    }));
}

tests! { every_fill:
    nan_inf_zero_subnormal_mxfp8(Mxfp8);
    nan_inf_zero_subnormal_e5m2(Mxfp8E5m2);
    nan_inf_zero_subnormal_nvfp4(Nvfp4);
    nan_inf_zero_subnormal_mxfp4(Mxfp4);
}

#[test]
fn nvfp4_under_any_amax() {
    let [plain, mut wide, mut searching] = [Recipe::new(Nvfp4); 3];
    wide.scale_type = Some(ScaleType::UE5M3);
    searching.four_over_six = Some(ErrorMetric::Mse);
    let amaxes =
        [0.0, 1e-45, 1e-38, 7e-36, 1e-4, 0.6, 2688.0, 1e30, f32::MAX, f32::INFINITY, f32::NAN];
    let fills = [fill::SPECIAL, fill::EXTREME, ZEROS, ONE_ZERO_BLOCK];
    let sources = fills.map(|fill| Source { fill, ..Source::new(64, 128, BF16) });
    let casts =
        [plain, wide, searching].map(|recipe| sources.clone().map(|s| Cast::new(s, recipe)));
    check(
        casts.as_flattened().iter().flat_map(|cast| {
            amaxes.map(|amax| Cast { amax: AmaxMode::Number(amax), ..cast.clone() })
        }),
    );
}

/// From an amax near 2^114, the factor on the elements is about to lose bits.
#[test]
fn either_rounding_under_a_huge_amax() {
    let amaxes = [0.0, 1e-38, 0.6, 1e34, 3e36, f32::MAX, f32::INFINITY, f32::NAN];
    let huge =
        Fill("huge", |spot| spot.of(((spot.row * 131 + spot.col * 17) % 251) as f32 * 1.3e36));
    let fills = [fill::SPECIAL, fill::EXTREME, huge];
    let sources =
        [BF16, F32].map(|dtype| fills.map(|fill| Source { fill, ..Source::new(256, 512, dtype) }));
    check(sources.as_flattened().iter().flat_map(|source| {
        let cast = Cast::new(source.clone(), Nvfp4);
        let with =
            |rng| amaxes.map(|amax| Cast { amax: AmaxMode::Number(amax), rng, ..cast.clone() });
        [with(None), with(Some([2, 5]))].concat()
    }));
}

#[test]
fn stochastic_rounding_is_unbiased() {
    let fill = Fill("6 and 2.5", |spot| spot.of(if spot.col % 16 == 0 { 6.0 } else { 2.5 }));
    let source = Source { fill, ..Source::new(1024, 1056, BF16) };
    let cast = Cast { rng: Some([42, 7]), amax: AmaxMode::Absent, ..Cast::new(source, Nvfp4) };
    check([Case::from(cast.clone()).audited(move |_, found| {
        let values = cast.decode(found, Direction::Rowwise, None);
        let rounded: Vec<f32> = values.chunks(16).flat_map(|block| &block[1..]).copied().collect();
        let mean = rounded.iter().map(|&v| f64::from(v)).sum::<f64>() / rounded.len() as f64;
        let fair = rounded.iter().all(|&v| v == 2.0 || v == 3.0) && (mean - 2.5).abs() < 0.01;
        fair.then_some(()).ok_or(format!("2.5 must become 2 or 3, evenly; the mean is {mean}"))
    })]);
}
