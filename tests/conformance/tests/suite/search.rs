//! The search for each block's best scale.

use mxcast::Format::{self, Mxfp4, Nvfp4};
use mxcast::ScaleRounding;
use mxcast_conformance::fill::{self, Fill};
use mxcast_conformance::{AmaxMode, Cast, Shape, Source, check};
use mxcast_core::Float::{self, BF16, F16, F32};

use crate::*;

const FLOOR: Setting = |cast| cast.recipe.scale_rounding = Some(ScaleRounding::Floor);

fn searching(dtype: Float, format: Format, settings: &[Setting]) -> Cast {
    kind(dtype, format, &[settings, &[SEARCH]].concat())
}

/// The search costs the reference ten casts, so its shapes are small.
fn cast(dtype: Float, format: Format, settings: &[Setting]) {
    let kind = searching(dtype, format, settings);
    let (whole, others) = match kind.source.groups {
        None => (
            Shape::matrices(&[(128, 128), (3, 4096)]),
            Shape::matrices(&[(1, 32), (5, 7), (33, 40), (130, 50), (18, 274), (0, 32)]),
        ),
        Some(_) if kind.source.group_align == 1 => (
            vec![Shape::ragged(1, &[3, 0, 130], 1, 64)],
            vec![Shape::ragged(1, &[17, 1, 33], 0, 40), Shape::ragged(3, &[6, 0, 3], 7, 274)],
        ),
        Some(_) => (
            vec![Shape::sized((256, 64), &[128, 0, 128], &[])],
            vec![Shape::uniform(3, (33, 40)), Shape::uniform(2, (5, 274))],
        ),
    };
    check(kind.in_shapes(whole).into_iter().map(Cast::aligned).chain(kind.in_shapes(others)));
}

tests! { cast:
    nvfp4(BF16, Nvfp4, &[]);
    nvfp4_importance(BF16, Nvfp4, &[IMPORTANCE, GIVEN_AMAX, SWIZZLE]);
    nvfp4_ue5m3(F32, Nvfp4, &[UE5M3, IMPORTANCE, GIVEN_AMAX]);
    nvfp4_per_row(F16, Nvfp4, &[ROW_SCALED, IMPORTANCE]);
    nvfp4_per_line(BF16, Nvfp4, &[ROW_SCALED, COLUMNS_TOO]);
    nvfp4_two_copies(BF16, Nvfp4, &[COLUMNS_TOO, IMPORTANCE, GROUPED, SWIZZLE]);
    nvfp4_hadamard(BF16, Nvfp4, &[COLUMNS_ONLY, HADAMARD, GIVEN_AMAX]);
    nvfp4_ragged(BF16, Nvfp4, &[RAGGED, IMPORTANCE, GIVEN_AMAX]);
    nvfp4_backward(BF16, Nvfp4, &[REGLU, BACKWARD, IMPORTANCE, GIVEN_AMAX]);
    mxfp4(BF16, Mxfp4, &[]);
    mxfp4_importance(F32, Mxfp4, &[IMPORTANCE, FLOOR, SWIZZLE, TRACKED_AMAX]);
    mxfp4_two_copies(F16, Mxfp4, &[COLUMNS_TOO, IMPORTANCE]);
    mxfp4_ragged(BF16, Mxfp4, &[RAGGED, COLUMNS_ONLY]);
    mxfp4_interleaved(BF16, Mxfp4, &[REGLU, BACKWARD, INTERLEAVED, IMPORTANCE, GROUPED]);
}

/// Blocks of a few values that several scales hold exactly, so that their errors tie at zero.
const EXACT: Fill = Fill("exact under several scales", |spot| {
    let block = fill::Spot { col: spot.col / 32, ..spot }.noise(1);
    let choices = [0.0, 1.0, 2.0, 4.0, 3.0, 6.0, 1.5];
    let value = choices[(spot.noise(1) % (1 + block % 7)) as usize];
    spot.of(value * 2_f32.powi((block >> 8) as i32 % 8 - 6))
});

/// Row `r` lies in the binade `r`, so the candidates run into both ends of the codes.
const EVERY_BINADE: Fill = Fill("every binade", |spot| {
    spot.of((f64::from(spot.normal()).clamp(-1.99, 1.99) * 2_f64.powi(spot.row as i32 - 150)) as f32)
});

fn sweep(dtype: Float, format: Format, settings: &[Setting], cols: usize) {
    let kind = searching(dtype, format, settings);
    let amaxes: &[_] = match format {
        Nvfp4 => &[2688.0, 21.0, 0.0, 1e-38, 7e-36, 1e30, f32::MAX, f32::INFINITY, f32::NAN],
        _ => &[0.0],
    };
    let fills = fill::ALL.iter().chain(&[EXACT]).map(|&fill| (fill, 32));
    let sources = fills.chain([(EVERY_BINADE, 278)]);
    check(sources.flat_map(|(fill, rows)| {
        let kind = kind.clone();
        amaxes.iter().map(move |&amax| Cast {
            source: Source { fill, ..kind.source.shaped((rows, cols)) },
            amax: if format == Nvfp4 { AmaxMode::Number(amax) } else { kind.amax },
            ..kind.clone()
        })
    }));
}

tests! { sweep:
    small_nvfp4(BF16, Nvfp4, &[], 32);
    small_ue5m3_importance(F32, Nvfp4, &[UE5M3, IMPORTANCE], 32);
    small_mxfp4_importance(F32, Mxfp4, &[IMPORTANCE, FLOOR, SWIZZLE, TRACKED_AMAX], 96);
    every_kind_of_value_nvfp4(BF16, Nvfp4, &[IMPORTANCE, SWIZZLE], 96);
    every_kind_of_value_mxfp4(BF16, Mxfp4, &[], 256);
}
