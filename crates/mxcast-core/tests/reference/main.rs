//! The reference against arithmetic that owes it nothing: examples worked out by hand, formulas in
//! float64, and brute force.

mod groups;
mod plans;
mod rows;
mod scales;

use mxcast_core::job::Plan;
use mxcast_core::request::{Buffers, Dequantize, Quantize, Request};
use mxcast_core::shapes::Dims;
use mxcast_core::{Recipe, Tensor, reference};

fn run<'a>(request: &impl Request<'a>) {
    let mut plan = Plan::default();
    request.plan(&mut plan).unwrap();
    // SAFETY: the plan is for the CPU, and `request` still borrows its tensors.
    plan.jobs().for_each(|job| unsafe { reference::run(job) });
}

/// A cast of `x`, with no output yet.
fn request<'a>(x: &'a [f32], shape: &'a [usize], recipe: impl Into<Recipe>) -> Quantize<'a> {
    Quantize::new(Tensor::new(x, shape).unwrap(), recipe, Buffers::default())
}

/// The one copy that a cast makes, and its values once they are decoded.
#[derive(Debug, PartialEq)]
struct Stored {
    data: Vec<u8>,
    scale: Vec<u8>,
    scale_shape: [usize; 2],
    amax: Vec<f32>,
    decoded: Vec<f32>,
}

/// Marks the bytes that a cast leaves alone.
const UNWRITTEN: u8 = 0xAA;

/// Runs `request` into buffers of the shapes that front ends allocate.
fn cast(request: Quantize) -> Stored {
    let Quantize { input, recipe, .. } = request;
    let (shapes, side) = (input.shape().buffers(&recipe, false), usize::from(recipe.columnwise));
    let [data_shape, scale_shape] =
        [shapes.data, shapes.scale].map(|dims| dims[side].map(Dims::matrix).unwrap());
    let [mut data, mut scale] = [data_shape, scale_shape].map(|[a, b]| vec![UNWRITTEN; a * b]);
    let (amax_shape, shape) =
        ([shapes.amax[side].unwrap_or(0)], <[usize; 2]>::from(input.matrix()));
    let (mut amax, mut decoded) = (vec![0.0; amax_shape[0]], vec![0.0; shape[0] * shape[1]]);

    let mut request = request;
    let output = &mut request.output;
    let parts =
        [Tensor::new_mut(&mut data, &data_shape), Tensor::new_mut(&mut scale, &scale_shape)];
    match recipe.columnwise {
        false => [output.data, output.scale] = parts.map(Result::ok),
        true => [output.columnwise_data, output.columnwise_scale] = parts.map(Result::ok),
    }
    output.amax = Tensor::new_mut(&mut amax, &amax_shape).ok().filter(|amax| !amax.is_empty());
    run(&request);
    let values = Tensor::new_mut(&mut decoded, &shape).unwrap();
    let mut decode = Dequantize::new(request.output, recipe, values);
    decode.groups = input.groups;
    run(&decode);
    Stored { data, scale, scale_shape, amax, decoded }
}

/// Repeatable values between -2 and 2, most of them near zero.
fn noise(len: usize, seed: u64) -> Vec<f32> {
    let value = |index: usize| {
        let bytes = reference::random::bytes([seed, 0], index as u64);
        let uniform =
            |at: usize| f32::from(i16::from_le_bytes([bytes[at], bytes[at + 1]])) / 65536.0;
        uniform(0) + uniform(2) + uniform(4) + uniform(6)
    };
    (0..len).map(value).collect()
}

#[track_caller]
fn assert_close(found: &[f32], expected: impl IntoIterator<Item = f64>, tolerance: f64) {
    let expected: Vec<_> = expected.into_iter().collect();
    assert_eq!(found.len(), expected.len());
    for (index, (&found, expected)) in found.iter().zip(expected).enumerate() {
        let error = (f64::from(found) - expected).abs();
        assert!(error <= tolerance * expected.abs().max(1.0), "[{index}] {found}, not {expected}");
    }
}
