//! The cast: forward, backward, and after a norm.
//!
//! All three take these `*inputs`, of which any at the end can be left out:
//! `x, amax, global_scale, columnwise_amax, rng, noop, importance, *source, whether scales fit`.

use mxcast::{Amax, Norm, Quantize, Result};

use super::arguments::Arguments;
use super::operations::{input, run};
use super::options::Options;

/// The number of `*buffers`.
const BUFFERS: usize = 6;

/// `*inputs; *buffers`
pub(super) fn forward(options: &Options, arguments: &mut Arguments) -> Result<()> {
    let outputs = &mut arguments.split_off_outputs(BUFFERS);
    let request = request(options, arguments, outputs)?;
    run(&request, &request.input.x)
}

/// `*inputs; *buffers, dbias, workspace, row_factors_grad`
pub(super) fn backward(options: &Options, arguments: &mut Arguments) -> Result<()> {
    let outputs = &mut arguments.split_off_outputs(BUFFERS + 3);
    let mut request = request(options, arguments, outputs)?;
    request.dbias = outputs.dbias()?;
    request.row_factors_grad = outputs.optional("row_factors_grad")?;
    run(&request, &request.input.x)
}

/// `norm, eps, zero_centered, weight, bias, residual, *inputs; *buffers, residual_out, rstd, mean`
pub(super) fn norm(options: &Options, arguments: &mut Arguments) -> Result<()> {
    let outputs = &mut arguments.split_off_outputs(BUFFERS + 3);
    let kind = arguments.value::<tvm_ffi::String>("norm")?.parse()?;
    let (eps, zero_centered) = (arguments.value("eps")?, arguments.value("zero_centered")?);
    let weight = arguments.tensor("weight")?;
    let (bias, residual) = (arguments.optional("bias")?, arguments.optional("residual")?);
    let mut request = request(options, arguments, outputs)?;
    let residual_out = outputs.optional("residual_out")?;
    let mut norm = Norm::new(kind, weight, outputs.tensor("rstd")?);
    (norm.eps, norm.zero_centered, norm.bias) = (eps, zero_centered, bias);
    (norm.residual, norm.residual_out) = (residual, residual_out);
    norm.mean = outputs.optional("mean")?;
    request.norm = Some(norm);
    run(&request, &request.input.x)
}

#[inline(always)]
fn request<'a>(
    options: &Options,
    inputs: &mut Arguments<'a>,
    outputs: &mut Arguments<'a>,
) -> Result<Quantize<'a>> {
    let x = inputs.tensor("x")?;
    let (amax, global_scale) = (inputs.amax("amax")?, inputs.amax("global_scale")?);
    let amax = Amax::from_arguments(amax, inputs.amax("columnwise_amax")?, &options.recipe)?;
    let (rng, noop) = (inputs.rng()?, inputs.optional("noop")?);
    let importance = inputs.optional("importance")?;
    let mut request = Quantize::new(input(x, options, inputs)?, options.recipe, outputs.buffers()?);
    if let Some(groups) = &mut request.input.groups {
        groups.scales_fit = inputs.value("whether scales fit")?;
    }
    request.amax = amax.or_global_scale(global_scale)?;
    (request.rng, request.noop, request.importance) = (rng, noop, importance);
    Ok(request)
}
