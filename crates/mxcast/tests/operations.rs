//! Protocol 2 from Rust, on the calls that Python cannot make.

use mxcast::backend::{Argument, Failure, OperationConfig, OperationKernel, Outcome, Setting};
use mxcast::{
    Activate, Activation, Amax, AmaxValue, Buffers, ComputeAmax, DBias, DType, Dequantize,
    Direction, Error, Format, Groups, Hadamard, Input, Norm, NormKind, Quantize, Quantized, Recipe,
    Request, Stream, Swizzle, Tensor, bf16, last_dispatch,
};
use mxcast_core::dl;

/// A kernel's arguments by name.
struct Named<'a>(&'a OperationConfig, &'a [Argument<'a>]);

impl<'a> Named<'a> {
    fn get(&self, name: &str) -> Option<Argument<'a>> {
        Some(self.1[self.0.position(name)?])
    }

    fn tensor(&self, name: &str) -> Option<Tensor<'a>> {
        // SAFETY: the dispatcher's views are valid during the call.
        Some(unsafe { dl::view(name, self.get(name)?.tensor()?) }.unwrap())
    }

    fn integer(&self, name: &str) -> Option<i64> {
        if let Argument::Integer(integer) = self.get(name)? { Some(integer) } else { None }
    }

    fn amax(&self, name: &str) -> Option<AmaxValue<'a>> {
        match self.get(&format!("{name}_value")) {
            Some(Argument::Number(value)) => Some(AmaxValue::Number(value)),
            _ => self.tensor(name).map(AmaxValue::Tensor),
        }
    }
}

/// A correct kernel: it hands its arguments back to mxcast.
fn forward(k: &Named) -> mxcast::Result<()> {
    let Some(x) = k.tensor("x").or(k.tensor("x_data")) else { return forward_stored(k) };
    let mut input = Input::from(x);
    input.groups = k.integer("members").map(|count| Groups::uniform(count as usize));
    let mask = k.integer("hadamard").unwrap_or(0) as u16;
    match k.0.operation {
        "hadamard_transform" => run(&Hadamard::new(input, k.tensor("out").unwrap(), mask)),
        "amax" => {
            let mut request = ComputeAmax::new(input, None);
            (request.columnwise_amax, request.hadamard) = (k.tensor("columnwise_amax"), Some(mask));
            run(&request)
        }
        "norm" => {
            let Some(Argument::Number(eps)) = k.get("eps") else { panic!("it measures") };
            let mut norm =
                Norm::new(NormKind::Layer, k.tensor("weight").unwrap(), k.tensor("rstd").unwrap());
            (norm.mean, norm.eps) = (k.tensor("mean"), eps);
            let mut request = Activate::new(input, k.tensor("out"));
            request.norm = Some(norm);
            run(&request)
        }
        "activate" if k.get("row_factors_grad").is_some() => {
            (input.activation, input.grad) = (Some(Activation::Silu), k.tensor("grad"));
            input.row_factors = k.tensor("row_factors");
            let mut request = Activate::new(input, k.tensor("out"));
            request.row_factors_grad = k.tensor("row_factors_grad");
            run(&request)
        }
        "activate" => {
            let shape = [input.matrix().1];
            let (mut sums, mut request) = (vec![bf16::ZERO; shape[0]], Activate::new(input, None));
            let sums = Tensor::new_mut(&mut sums, &shape)?;
            request.dbias = Some(DBias::new(sums, k.tensor("workspace").unwrap()));
            run(&request)
        }
        _ => {
            let (mut recipe, mut output) = (Recipe::new(Format::Nvfp4), Buffers::default());
            recipe.columnwise = k.0.option("columnwise") == Some(Setting::Flag(true));
            recipe.hadamard = k.0.option("hadamard").map(|_| mask);
            [output.data, output.scale, output.columnwise_data, output.columnwise_scale] =
                ["data", "scale", "columnwise_data", "columnwise_scale"].map(|name| k.tensor(name));
            let mut request = Quantize::new(input, recipe, output);
            let (rowwise, columnwise) = (k.amax("amax").unwrap(), k.amax("columnwise_amax"));
            request.amax = Amax::Given { rowwise, columnwise };
            request.hadamard_matrix = k.tensor("hadamard_matrix");
            request.input_scale = k.tensor("x_scale");
            run(&request)
        }
    }
}

/// The same for a ragged group of rowwise MXFP8, whose members differ in width.
fn forward_stored(k: &Named) -> mxcast::Result<()> {
    let mut groups = Groups::by_rows(k.tensor("group_sizes").unwrap());
    (groups.cols, groups.align) = (k.tensor("group_columns"), 1);
    let mut buffers = Buffers::default();
    (buffers.data, buffers.scale) = (k.tensor("data"), k.tensor("scale"));
    let out = k.tensor("out").unwrap();
    if k.0.operation == "dequantize" {
        let mut request = Dequantize::new(buffers, Format::Mxfp8, out);
        request.groups = Some(groups);
        return run(&request);
    }
    let shape = ["rows", "columns"].map(|name| k.integer(name).unwrap() as usize);
    let mut request =
        Swizzle::new(buffers.scale.unwrap(), Format::Mxfp8, Direction::Rowwise, shape.into(), out);
    request.groups = Some(groups);
    run(&request)
}

fn run<'a>(request: &impl Request<'a>) -> mxcast::Result<()> {
    mxcast::run(request, Stream::DEFAULT)
}

fn factory(config: &OperationConfig) -> Result<Option<Box<dyn OperationKernel>>, Failure> {
    let config = config.clone();
    Ok(Some(Box::new(move |arguments: &[Argument]| {
        forward(&Named(&config, arguments))?;
        Ok(Outcome::Ran)
    })))
}

const SHAPE: [usize; 2] = [64, 48];

/// Checks that `call` gives the same through a verified kernel, in a backend of this name.
#[track_caller]
fn assert_served<T: PartialEq + std::fmt::Debug>(
    name: &str,
    call: impl Fn(Tensor) -> mxcast::Result<T>,
) {
    mxcast::register_operation_backend(name, factory).unwrap();
    let values: Vec<_> = (0..64 * 48).map(|i| bf16::from_f32((i as f32).sin())).collect();
    let [found, expected] = [(name, name), ("builtin", "cpu")].map(|(name, backend)| {
        let _selection = mxcast::use_backend(name).unwrap();
        let result = call(Tensor::new(&values, &SHAPE).unwrap()).unwrap();
        assert_eq!(last_dispatch().unwrap().backend, backend);
        result
    });
    assert_eq!(found, expected);
}

#[test]
fn nvfp4_whose_amax_is_in_no_tensor() {
    assert_served("no amax", |x| {
        let mut q = Quantized::zeros(&SHAPE, Format::Nvfp4)?;
        let mut request = Quantize::new(x, Format::Nvfp4, q.buffers_mut());
        (request.amax, request.output.amax) = (Amax::InPlace, None);
        run(&request).map(|()| q)
    });
}

#[test]
fn a_hadamard_matrix_and_an_amax_for_each_copy() {
    let signs: Vec<_> =
        (0..256).map(|i| bf16::from_f32(((i / 16 % 3) as f32 - 0.5) / 2.0)).collect();
    assert_served("matrix", |x| {
        let mut recipe = Recipe::new(Format::Nvfp4);
        (recipe.columnwise, recipe.hadamard) = (true, Some(0));
        let (mut q, amax) = (Quantized::zeros(&SHAPE, recipe)?, [1.0_f32]);
        let mut request = Quantize::new(x, recipe, q.buffers_mut());
        (request.output.amax, request.output.columnwise_amax) = (None, None);
        let rowwise = AmaxValue::Tensor(Tensor::new(&amax, &[1])?);
        request.amax = Amax::Given { rowwise, columnwise: Some(AmaxValue::Number(3.0)) };
        request.hadamard_matrix = Some(Tensor::new(&signs, &[16, 16])?);
        run(&request).map(|()| q)
    });
}

#[test]
fn column_sums_alone() {
    assert_served("sums", |x| {
        let (mut sums, mut workspace) = (vec![bf16::ZERO; 48], vec![0.0_f32; 48]);
        let mut request = Activate::new(x, None);
        let workspace = Tensor::new_mut(&mut workspace, &[1, 48])?;
        request.dbias = Some(DBias::new(Tensor::new_mut(&mut sums, &[48])?, workspace));
        run(&request).map(|()| sums)
    });
}

#[test]
fn a_grouped_transform_and_its_amax() {
    fn halves(x: Tensor) -> Input {
        let mut input = Input::from(x);
        input.groups = Some(Groups::uniform(2));
        input
    }
    assert_served("transform", |x| {
        let mut out = vec![bf16::ZERO; 64 * 48];
        run(&Hadamard::new(halves(x), Tensor::new_mut(&mut out, &[64 * 48])?, 0x0FF0)).map(|()| out)
    });
    assert_served("rotated amax", |x| {
        let (mut amax, mut request) = ([0.0_f32; 2], ComputeAmax::new(halves(x), None));
        request.columnwise_amax = Some(Tensor::new_mut(&mut amax, &[2])?);
        request.hadamard = Some(0x0FF0);
        run(&request).map(|()| amax)
    });
}

#[test]
fn a_norm_that_is_not_cast() {
    let weight: Vec<_> = (0..48).map(|i| i as f32 / 8.0).collect();
    assert_served("norm", |x| {
        let (mut out, mut rstd, mut mean) = (vec![0.0_f32; 64 * 48], [0.0_f32; 64], [0.0_f32; 64]);
        let mut norm = Norm::new(
            NormKind::Layer,
            Tensor::new(&weight, &[48])?,
            Tensor::new_mut(&mut rstd, &[64])?,
        );
        norm.mean = Some(Tensor::new_mut(&mut mean, &[64])?);
        let mut request = Activate::new(x, Some(Tensor::new_mut(&mut out, &SHAPE)?));
        request.norm = Some(norm);
        run(&request).map(|()| (out, rstd, mean))
    });
}

#[test]
fn the_gradient_of_row_factors_alone() {
    assert_served("factors", |x| {
        let (mut input, mut sums) = (Input::from(x), [bf16::ZERO; 64]);
        (input.activation, input.grad) = (Some(Activation::Silu), Some(x));
        input.row_factors = Some(Tensor::new(&[0.5_f32; 64], &[64])?);
        let mut request = Activate::new(input, None);
        request.row_factors_grad = Some(Tensor::new_mut(&mut sums, &[64])?);
        run(&request).map(|()| sums)
    });
}

#[test]
fn a_cast_of_values_that_are_quantized_already() {
    assert_served("requantize", |_| {
        let (codes, scales) =
            ((0..64 * 48).map(|i| (i % 120) as u8).collect::<Vec<_>>(), [120_u8; 128]);
        let data = codes.as_ptr().cast_mut().cast();
        // SAFETY: there is a code for each element, and they are only read.
        let x = unsafe {
            Tensor::from_raw_parts(data, DType::E4M3, &SHAPE, None, mxcast::Device::Cpu)?
        };
        let mut q = Quantized::zeros(&SHAPE, Format::Nvfp4)?;
        let mut request = Quantize::new(x, Format::Nvfp4, q.buffers_mut());
        request.input_scale = Some(Tensor::new(&scales, &[64, 2])?);
        run(&request).map(|()| q)
    });
}

#[test]
fn stored_members_of_any_height_and_several_widths() {
    const WHOLE: [usize; 2] = [1, 5 * 128 + 3 * 256];
    let mut groups = Groups::by_rows(Tensor::new(&[5_i64, 3], &[2]).unwrap());
    (groups.cols, groups.align) = (Tensor::new(&[128_i64, 256], &[2]).ok(), 1);
    let bytes: Vec<_> = (0..128 * (4 + 8)).map(|i| (i % 23 + 100) as u8).collect();
    let scale = Tensor::new(&bytes, &[128 * (4 + 8)]).unwrap();
    assert_served("decode", |_| {
        let (mut out, mut buffers) = (vec![0.0_f32; WHOLE[1]], Buffers::default());
        (buffers.data, buffers.scale) =
            (Some(Tensor::new(&bytes[..WHOLE[1]], &WHOLE)?), Some(scale));
        let mut request =
            Dequantize::new(buffers, Format::Mxfp8, Tensor::new_mut(&mut out, &WHOLE)?);
        request.groups = Some(groups);
        run(&request).map(|()| out)
    });
    assert_served("swizzle", |_| {
        let mut out = vec![0_u8; bytes.len()];
        let to = Tensor::new_mut(&mut out, scale.shape())?;
        let mut request = Swizzle::new(scale, Format::Mxfp8, Direction::Rowwise, WHOLE.into(), to);
        request.groups = Some(groups);
        run(&request).map(|()| out)
    });
}

#[test]
fn a_selected_backend_that_does_not_serve_is_an_error() {
    assert!(matches!(mxcast::use_backend("strict"), Err(Error::Unavailable(_))));
    mxcast::register_operation_backend("strict", factory).unwrap();
    assert!(mxcast::backends().contains(&"strict"));
    let (values, mut amax) = (vec![2.0_f32; 16], [5.0_f32]);
    let mut request = Activate::new(Tensor::new(&values, &[16]).unwrap(), None);
    request.amax = Tensor::new_mut(&mut amax, &[1]).ok();

    let selection = mxcast::use_backend("strict").unwrap();
    let message = run(&request).unwrap_err().to_string();
    assert!(message.contains("strict: a call that only raises an amax"), "{message}");
    drop(selection);
    run(&request).unwrap();
    assert_eq!(amax, [5.0]);
}
