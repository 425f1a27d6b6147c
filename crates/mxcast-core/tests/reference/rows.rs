//! Norms, and the factors of rows.

use half::bf16;
use mxcast_core::Format::Mxfp8;
use mxcast_core::request::{Activate, Buffers, Input, Norm, Quantize};
use mxcast_core::{Activation, DType, Device, NormKind, Tensor};

use crate::{assert_close, cast, noise, request, run};

fn view<'a>(values: &'a [f32], shape: &'a [usize]) -> Option<Tensor<'a>> {
    Some(Tensor::new(values, shape).unwrap())
}

fn view_mut<'a>(values: &'a mut [f32], shape: &'a [usize]) -> Option<Tensor<'a>> {
    Some(Tensor::new_mut(values, shape).unwrap())
}

/// The values, means and reciprocal deviations of a norm of `x`. RMSNorm leaves the means zero.
fn normalise(
    kind: NormKind,
    x: &[f32],
    [weight, bias]: [&[f32]; 2],
    zero_centered: bool,
    eps: f32,
) -> [Vec<f32>; 3] {
    let shape = [x.len() / weight.len(), weight.len()];
    let (per_row, per_column) = shape.split_at(1);
    let [mut out, mut mean, mut rstd] = [x.len(), shape[0], shape[0]].map(|len| vec![0.0; len]);
    let mut norm =
        Norm::new(kind, view(weight, per_column).unwrap(), view_mut(&mut rstd, per_row).unwrap());
    (norm.bias, norm.zero_centered, norm.eps) = (view(bias, per_column), zero_centered, eps);
    norm.mean = view_mut(&mut mean, per_row).filter(|_| kind == NormKind::Layer);
    let mut request = Activate::new(view(x, &shape).unwrap(), view_mut(&mut out, &shape));
    request.norm = Some(norm);
    run(&request);
    [out, mean, rstd]
}

#[test]
fn norms_by_hand() {
    let affine: [&[f32]; 2] = [&[1.0, 2.0, -1.0, 0.0], &[0.0, 0.5, 0.0, 3.0]];
    // The mean square is 60 / 4 = 15, and eps makes it 16.
    let [out, _, rstd] = normalise(NormKind::Rms, &[1.0, -3.0, 5.0, 5.0], affine, false, 1.0);
    assert_eq!((out, rstd), (vec![0.25, -1.0, -1.25, 3.0], vec![0.25]));
    // The mean is 11, the variance is 3, and the weights count as 2, 3, 0 and 1.
    let found = normalise(NormKind::Layer, &[10.0, 14.0, 10.0, 10.0], affine, true, 1.0);
    assert_eq!(found, [vec![-1.0, 5.0, 0.0, 2.5], vec![11.0], vec![0.5]]);
}

#[test]
fn norms_in_float64() {
    for (&kind, cols) in NormKind::ALL.iter().flat_map(|kind| [1, 7, 4099].map(|n| (kind, n))) {
        let x: Vec<_> = noise(3 * cols, 1).iter().map(|x| x + 1.5).collect();
        let (weight, bias) = (noise(cols, 2), noise(cols, 3));
        let [out, means, rstds] = normalise(kind, &x, [&weight, &bias], false, 1e-5);
        for (index, row) in x.chunks(cols).enumerate() {
            let row = || row.iter().map(|&x| f64::from(x));
            let mean = if kind == NormKind::Layer { row().sum::<f64>() / cols as f64 } else { 0.0 };
            let variance = row().map(|x| (x - mean).powi(2)).sum::<f64>() / cols as f64;
            let rstd = (variance + 1e-5).powf(-0.5);
            assert_close(&[means[index], rstds[index]], [mean, rstd], 3e-7);
            let affine = |(col, x): (usize, f64)| {
                (x - mean) * rstd * f64::from(weight[col]) + f64::from(bias[col])
            };
            assert_close(&out[index * cols..][..cols], row().enumerate().map(affine), 1e-6);
        }
    }
}

/// In bfloat16, 256 + 1 is 256, so the mean square is 2^16 and the normalised values are the weights.
/// The second, 1.0625 + 2^-12, lies above the middle between two codes only until it is rounded.
#[test]
fn the_sum_and_then_the_value_are_rounded_as_if_stored() {
    let (x, mut residual) = ([bf16::from_f32(256.0); 2], [bf16::ONE; 2]);
    let (weight, mut rstd) = ([448.0, 1.0625 + 1.0 / 4096.0], [0.0]);
    let mut norm =
        Norm::new(NormKind::Rms, view(&weight, &[2]).unwrap(), view_mut(&mut rstd, &[1]).unwrap());
    norm.residual = Tensor::new_mut(&mut residual, &[1, 2]).ok();
    (norm.residual_out, norm.eps) = (norm.residual, 0.0);
    let mut request = Quantize::new(Tensor::new(&x, &[1, 2]).unwrap(), Mxfp8, Buffers::default());
    request.norm = Some(norm);
    assert_eq!(cast(request).decoded, [448.0, 1.0]);
    assert_eq!((residual, rstd), (x, [1.0 / 256.0]));
}

const ROWS: usize = 3;
const WIDTH: usize = 128;

/// Scaled SwiGLU of one row, whose inputs and gates take turns `turn` columns at a time.
fn swiglu(row: &[f64], factor: f64, turn: usize) -> Vec<f64> {
    let pairs = row.chunks(2 * turn).flat_map(|pair| pair[..turn].iter().zip(&pair[turn..]));
    pairs.map(|(x, g)| x / (1.0 + (-x).exp()) * g * factor).collect()
}

#[test]
fn scaled_activations_and_their_gradients_in_float64() {
    let (x, grad, factors) =
        (noise(ROWS * 2 * WIDTH, 4), noise(ROWS * WIDTH, 5), [0.25, -0.7, 0.0]);
    for gate_interleave in [0, 32, 64] {
        let (mut out, mut dx, mut dfactors) =
            (vec![0.0; grad.len()], vec![0.0; x.len()], [0.0; ROWS]);
        let mut input = Input::from(view(&x, &[ROWS, 2 * WIDTH]).unwrap());
        (input.activation, input.gate_interleave) = (Some(Activation::Swiglu), gate_interleave);
        input.row_factors = view(&factors, &[ROWS]);
        run(&Activate::new(input, view_mut(&mut out, &[ROWS, WIDTH])));
        input.grad = view(&grad, &[ROWS, WIDTH]);
        let mut backward = Activate::new(input, view_mut(&mut dx, &[ROWS, 2 * WIDTH]));
        backward.row_factors_grad = view_mut(&mut dfactors, &[ROWS]);
        run(&backward);

        let turn = if gate_interleave == 0 { WIDTH } else { gate_interleave };
        for (index, row) in x.chunks(2 * WIDTH).enumerate() {
            // The row, and then its factor.
            let point: Vec<_> =
                row.iter().chain([&factors[index]]).map(|&x| f64::from(x)).collect();
            let forward = |point: &[f64]| swiglu(&point[..2 * WIDTH], point[2 * WIDTH], turn);
            let slope = |along: usize| {
                let loss = |step: f64| -> f64 {
                    let mut point = point.clone();
                    point[along] += step;
                    let outputs = forward(&point).into_iter();
                    outputs.zip(&grad[index * WIDTH..]).map(|(y, &grad)| y * f64::from(grad)).sum()
                };
                (loss(1e-5) - loss(-1e-5)) / 2e-5
            };
            assert_close(&out[index * WIDTH..][..WIDTH], forward(&point), 1e-6);
            assert_close(&dx[index * 2 * WIDTH..][..2 * WIDTH], (0..2 * WIDTH).map(slope), 1e-6);
            assert_close(&[dfactors[index]], [slope(2 * WIDTH)], 1e-6);
        }
    }
}

#[test]
fn a_quantized_input_is_cast_as_its_decoded_values() {
    let (x, shape) = (noise(40 * 72, 6), [40, 72]);
    let stored = cast(request(&x, &shape, Mxfp8));
    let mut columnwise = request(&stored.decoded, &shape, Mxfp8);
    (columnwise.recipe.rowwise, columnwise.recipe.columnwise) = (false, true);
    let expected = cast(columnwise);

    let data = stored.data.as_ptr().cast_mut().cast();
    // SAFETY: `stored` holds these bytes to the end, and nothing writes to an input.
    let elements = unsafe { Tensor::from_raw_parts(data, DType::E4M3, &shape, None, Device::Cpu) };
    columnwise.input.x = elements.unwrap();
    columnwise.input_scale = Tensor::new(&stored.scale, &stored.scale_shape).ok();
    assert_eq!(cast(columnwise), expected);
}
