//! How scales are chosen and stored: the search, a global scale, no padding, and a transposed copy.

use mxcast_core::Format::{self, Mxfp4, Mxfp8, Nvfp4};
use mxcast_core::Tensor;
use mxcast_core::job::Plan;
use mxcast_core::request::{Amax, AmaxValue, Quantize, Request};

use crate::{Stored, cast, noise, request};

/// One unpadded row. NVFP4's tensor scale is 1.
fn of_row(format: Format, x: &[f32], search: bool, importance: Option<&[f32]>) -> Stored {
    let shape = [x.len()];
    let mut request = request(x, &shape, format);
    (request.recipe.search, request.recipe.pad_scales) = (search, false);
    request.importance = importance.map(|weights| Tensor::new(weights, &shape).unwrap());
    if format == Nvfp4 {
        request.amax = Amax::GlobalScale(AmaxValue::Number(1.0));
    }
    cast(request)
}

#[test]
fn searches_by_hand() {
    let found = |format, x: &[f32], search, importance| {
        let stored = of_row(format, x, search, importance);
        (stored.scale[0], stored.decoded)
    };
    // The usual scale, 0.6875, holds none of these, and 1 holds them all.
    let x = [4.0, 3.0, 2.0, 1.0];
    assert_eq!(found(Nvfp4, &x, false, None), (0x33, vec![4.125, 2.75, 2.0625, 1.03125]));
    assert_eq!(found(Nvfp4, &x, true, None), (0x38, x.to_vec()));
    // Scales of 1 and of 1.5 both hold these, so the usual one stays.
    assert_eq!(found(Nvfp4, &[6.0, 3.0], true, None).0, 0x38);
    // Only 1.875 counts. The usual scale misses it, and of 0.9375, 1.25 and 1.875 the lowest wins.
    assert_eq!(found(Nvfp4, &[6.0, 1.875], true, Some(&[0.0, 1.0])).0, 0x37);
    assert_eq!(found(Nvfp4, &[0.0, -0.0], true, None).0, 0);
    assert_eq!(found(Nvfp4, &[4.0, 3.0, 2.0, f32::NAN], true, None).0, 0x33);

    // Halving the scale clips 4 to 3, and saves 0.25 from zero. Importance decides between them.
    let x = [4.0, 0.25];
    assert_eq!(found(Mxfp4, &x, true, None), (127, vec![4.0, 0.0]));
    assert_eq!(found(Mxfp4, &x, true, Some(&[1.0, 16.0])), (127, vec![4.0, 0.0]));
    assert_eq!(found(Mxfp4, &x, true, Some(&[1.0, 17.0])), (126, vec![3.0, 0.25]));
    assert_eq!(found(Mxfp4, &x, true, Some(&[0.0, 0.0])).0, 127);
}

#[test]
fn the_search_finds_what_brute_force_does() {
    let e4m3 = |code: i32| f64::from(8 + code % 8) * 2_f64.powi(code / 8 - 10);
    let e8m0 = |code: i32| 2_f64.powi(code - 127);
    let formats = [(Nvfp4, -3..=7, e4m3 as fn(i32) -> f64), (Mxfp4, -1..=1, e8m0)];
    let x: Vec<_> = noise(8192, 7).iter().map(|x| x * 40.0).collect();
    let importance: Vec<_> = noise(x.len(), 8).iter().map(|w| w.powi(4)).collect();
    for ((format, distances, scale_of), weights) in
        formats.iter().flat_map(|format| [None, Some(&importance[..])].map(|w| (format, w)))
    {
        let [usual, best] = [of_row(*format, &x, false, None), of_row(*format, &x, true, weights)];
        for (block, &code) in usual.scale.iter().enumerate() {
            let error = |distance: &dyn Fn(usize) -> f64| -> f64 {
                let columns = (block * format.block_size()..).take(format.block_size());
                columns.map(|i| distance(i).powi(2) * weights.map_or(1.0, |w| w[i].into())).sum()
            };
            let under = |scale: f64| {
                let grid = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0].map(|element| element * scale);
                let gaps = |i: usize| grid.map(|value| (value - f64::from(x[i].abs())).abs());
                error(&|i| gaps(i).into_iter().fold(f64::MAX, f64::min))
            };
            let errors = distances.clone().map(|step| under(scale_of(i32::from(code) + step)));
            let least = errors.fold(f64::MAX, f64::min);
            let found = error(&|i| f64::from(best.decoded[i]) - f64::from(x[i]));
            assert!(
                (found / least - 1.0).abs() < 1e-4,
                "{format} block {block}: {found}, not {least}"
            );
        }
        assert_ne!(usual.scale, best.scale);
    }
}

/// Squared errors would overflow, or vanish, at these magnitudes.
#[test]
fn the_search_is_the_same_at_any_magnitude() {
    let x = noise(2048, 9);
    for format in [Nvfp4, Mxfp4] {
        let elements = [0, -100, 100].map(|exponent| {
            let x: Vec<_> = x.iter().map(|x| x * 2_f32.powi(exponent)).collect();
            let mut request = request(&x, &[16, 128], format);
            request.recipe.search = true;
            cast(request).data
        });
        assert!(elements.iter().all(|data| *data == elements[0]), "{format}");
    }
}

#[test]
fn importance_on_the_host_is_checked() {
    for weight in [-1.0, f32::NAN, f32::INFINITY] {
        let (weights, mut data, mut scale) = ([1.0, weight], [0_u8], [0_u8]);
        let mut request = request(&[0.0; 2], &[1, 2], Mxfp4);
        request.output.data = Tensor::new_mut(&mut data, &[1, 1]).ok();
        request.output.scale = Tensor::new_mut(&mut scale, &[1, 1]).ok();
        (request.recipe.search, request.importance) = (true, Tensor::new(&weights, &[2]).ok());
        let text = request.plan(&mut Plan::default()).unwrap_err().to_string();
        assert!(text.starts_with(&format!("importance[1] is {weight}")), "{text}");
    }
}

/// Under a gain of 4, a block whose largest value is 3 has the scale 2, and elements twice its values.
#[test]
fn a_global_scale_by_hand() {
    let mut request = request(&[3.0, -1.5, 0.25, 1.0], &[1, 4], Nvfp4);
    request.amax = Amax::GlobalScale(AmaxValue::Number(4.0));
    let Stored { data, scale, amax, decoded, .. } = cast(request);
    assert_eq!((data, scale[0], amax), (vec![0xD7, 0x41], 0x40, vec![672.0]));
    assert_eq!(decoded, [3.0, -1.5, 0.25, 1.0]);
}

#[test]
fn a_transposed_copy_is_the_cast_of_the_transpose() {
    const SHAPE: [usize; 2] = [70, 33];
    let x = noise(SHAPE[0] * SHAPE[1], 10);
    let transpose: Vec<_> = (0..x.len()).map(|i| x[i % 70 * 33 + i / 70]).collect();
    for (pad_scales, swizzle, scale_shape) in
        [(true, false, [128, 4]), (true, true, [128, 4]), (false, false, [33, 3])]
    {
        let [mut columns, mut rows]: [Quantize; 2] =
            [request(&x, &SHAPE, Mxfp8), request(&transpose, &[33, 70], Mxfp8)];
        (rows.recipe.pad_scales, rows.recipe.swizzle) = (pad_scales, swizzle);
        columns.recipe = rows.recipe;
        let recipe = &mut columns.recipe;
        (recipe.rowwise, recipe.columnwise, recipe.transpose) = (false, true, true);
        let [columns, rows] = [columns, rows].map(cast);
        assert_eq!((&columns.data, &columns.scale), (&rows.data, &rows.scale));
        assert_eq!((columns.scale_shape, rows.scale_shape), (scale_shape, scale_shape));
        assert!((0..x.len()).all(|i| columns.decoded[i % 70 * 33 + i / 70] == rows.decoded[i]));
    }
}
