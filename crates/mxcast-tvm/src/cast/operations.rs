//! One function per request. Each reads its arguments in the order that Python passes them.

use mxcast::{
    Activate, ComputeAmax, Dequantize, Device, Direction, Groups, Hadamard, Input, Recipe, Request,
    Result, Stream, Swizzle, Tensor,
};
use mxcast_core::groups::GRANULE;
use mxcast_core::request::Store;
use tvm_ffi::DLDeviceType;
use tvm_ffi_sys::TVMFFIEnvGetStream;

use super::arguments::Arguments;
use super::options::Options;

/// `*buffers, *groups; out`
pub(super) fn dequantize(options: &Options, arguments: &mut Arguments) -> Result<()> {
    let (buffers, groups) = (arguments.buffers()?, arguments.groups(options.group_align)?);
    let mut request = Dequantize::new(buffers, options.recipe, arguments.tensor("out")?);
    request.groups = groups;
    run(&request, &request.output)
}

/// `scale, columnwise_scale, rows, cols, *groups; scale, columnwise_scale`
pub(super) fn swizzle(options: &Options, arguments: &mut Arguments) -> Result<()> {
    let scales = [arguments.optional("scale")?, arguments.optional("columnwise_scale")?];
    let matrix = (arguments.value("rows")?, arguments.value("cols")?);
    // This request applies the alignment to columns too, where a cast asks for 128 whatever it is.
    let is_coarse = options.group_align > GRANULE && options.group_align.is_multiple_of(GRANULE);
    let groups = arguments.groups(if is_coarse { GRANULE } else { options.group_align })?;
    for (&direction, scale) in Direction::ALL.iter().zip(scales) {
        if let Some((scale, output)) = scale.zip(arguments.optional("out")?) {
            let mut request = Swizzle::new(scale, options.recipe, direction, matrix, output);
            request.groups = groups;
            run(&request, &scale)?;
        }
    }
    Ok(())
}

/// `x, *source, noop; amax, columnwise_amax`
pub(super) fn amax(options: &Options, arguments: &mut Arguments) -> Result<()> {
    let recipe = &options.recipe;
    recipe.scheme(false)?;
    let input = input(arguments.tensor("x")?, options, arguments)?;
    let noop = arguments.optional("noop")?;
    let mut request = ComputeAmax::new(input, arguments.optional("amax")?);
    request.columnwise_amax = arguments.optional("columnwise_amax")?;
    (request.row_scaled, request.hadamard) = (recipe.row_scaled, recipe.hadamard);
    request.noop = noop;
    run(&request, &input.x)
}

/// `x, *source; out, dbias, workspace, row_factors_grad`
pub(super) fn activate(options: &Options, arguments: &mut Arguments) -> Result<()> {
    let input = input(arguments.tensor("x")?, options, arguments)?;
    let mut request = Activate::new(input, arguments.optional("out")?);
    request.dbias = arguments.dbias()?;
    request.row_factors_grad = arguments.optional("row_factors_grad")?;
    run(&request, &input.x)
}

/// `x; out`
pub(super) fn hadamard(options: &Options, arguments: &mut Arguments) -> Result<()> {
    let mask = options.recipe.hadamard.unwrap_or(Recipe::HADAMARD_MASK);
    let x = arguments.tensor("x")?;
    run(&Hadamard::new(x, arguments.tensor("out")?, mask), &x)
}

/// `*buffers, *groups, rows, cols`
pub(super) fn check_stored(options: &Options, arguments: &mut Arguments) -> Result<()> {
    let (buffers, groups) = (arguments.buffers()?, arguments.groups(options.group_align)?);
    let shape = [arguments.value("rows")?, arguments.value("cols")?];
    Ok(Dequantize::check(&buffers, options.recipe, groups, &shape)?)
}

/// `rows, cols, group_sizes, group_columns`
pub(super) fn check_sizes(options: &Options, arguments: &mut Arguments) -> Result<()> {
    let (rows, cols) = (arguments.value("rows")?, arguments.value("cols")?);
    let (sizes, columns) = (arguments.list("group_sizes")?, arguments.list("group_columns")?);
    Groups::check_lists([sizes.as_deref(), columns.as_deref()], options.group_align, rows, cols)
}

/// `sizes; out`
pub(super) fn store_sizes(_: &Options, arguments: &mut Arguments) -> Result<()> {
    let values = arguments.list("group_sizes")?.unwrap_or_default();
    let output = arguments.tensor("out")?;
    run(&Store { values: &values, output }, &output)
}

/// Reads the `*source` of `x`, which is `row_factors, grad, *groups`.
#[inline(always)]
pub(super) fn input<'a>(
    x: Tensor<'a>,
    options: &Options,
    arguments: &mut Arguments<'a>,
) -> Result<Input<'a>> {
    let mut input = Input::from(x);
    (input.activation, input.parameters) = (options.activation, options.parameters);
    input.gate_interleave = options.gate_interleave;
    input.row_factors = arguments.optional("row_factors")?;
    input.grad = arguments.optional("grad")?;
    input.groups = arguments.groups(options.group_align)?;
    Ok(input)
}

/// Runs `request` on the stream that the caller's framework has made current on `tensor`'s device.
#[inline]
pub(super) fn run<'a>(request: &impl Request<'a>, tensor: &Tensor) -> Result<()> {
    let stream = match tensor.device() {
        // SAFETY: the look-up has no preconditions, and a stream lives while it is current.
        Device::Cuda(ordinal) => unsafe {
            Stream::from_raw(TVMFFIEnvGetStream(DLDeviceType::kDLCUDA as i32, ordinal as i32))
        },
        _ => Stream::DEFAULT,
    };
    mxcast::run(request, stream)
}
