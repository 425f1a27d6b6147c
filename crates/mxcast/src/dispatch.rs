//! The path of every call: validate, choose a kernel, run, record.

use std::ffi::c_void;
use std::ptr;

use mxcast_core::job::{Gather, Job, Plan, Stage};
use mxcast_core::request::{Input, Request};
use mxcast_core::{Result, Stream, Tensor};
use mxcast_cuda::Successor;

use crate::backend::choice::{self, Served};
use crate::key::Key;
use crate::processor::Processor;
use crate::record::Dispatch;
use crate::switch::opted_in;

/// Runs `request` on the device of its tensors.
///
/// On the CPU the work is done when this returns. On a GPU it is queued on `stream`, may be
/// captured in a CUDA graph, and leaves the current device as it was. Once its kernels are loaded,
/// a call allocates nothing, unless the strides of its input call for a copy.
///
/// ```
/// use mxcast::{Buffers, Format, Quantize, Stream, Tensor};
///
/// let (values, mut data, mut scale) = ([448.0_f32; 32], [0_u8; 32], [0_u8; 1]);
/// let mut output = Buffers::default();
/// output.data = Some(Tensor::new_mut(&mut data, &[1, 32])?);
/// output.scale = Some(Tensor::new_mut(&mut scale, &[1, 1])?);
/// let x = Tensor::new(&values, &[1, 32])?;
/// mxcast::run(&Quantize::new(x, Format::Mxfp8, output), Stream::DEFAULT)?;
/// assert_eq!((data, scale), ([0x7E; 32], [127]));
/// # Ok::<(), mxcast::Error>(())
/// ```
///
/// # Errors
/// If an argument breaks a rule or a kernel cannot be built, nothing is written.
#[inline(always)]
pub fn run<'a>(request: &impl Request<'a>, stream: Stream) -> Result<()> {
    let is_strided = |input: &Input<'a>| {
        let needs_copy = |tensor| input.needs_copy(tensor);
        needs_copy(&input.x)
            || input.grad.as_ref().is_some_and(needs_copy)
            || request.residual().is_some_and(needs_copy)
    };
    if request.input().is_some_and(is_strided) {
        return run_on_copies(*request, stream);
    }
    let mut plan = Plan::default();
    request.plan(&mut plan)?;
    execute(&plan, &Processor::enter(plan.device(), stream)?)
}

/// Runs `request` on row-major copies of those inputs that cannot be read in place.
#[cold]
fn run_on_copies<'a, R: Request<'a>>(request: R, stream: Stream) -> Result<()> {
    // Validation comes before any allocation, so it sees stand-ins, at addresses beyond all memory.
    let mut nowhere = 1 << 62;
    let rehearsal = with_copies(request, |tensor| {
        nowhere += tensor.bytes();
        Ok(ptr::without_provenance_mut(nowhere))
    })?;
    let mut plan = Plan::default();
    rehearsal.plan(&mut plan)?;

    let processor = Processor::enter(plan.device(), stream)?;
    // What follows a copy is another copy or the plan, which may begin with a registered kernel.
    let next = if opted_in() { Successor::Unknown } else { Successor::BuiltIn };
    let mut copies = Vec::new();
    let request = with_copies(request, |&input| {
        let mut copy = processor.scratch(input.bytes())?;
        let output = copy.as_mut_ptr();
        copies.push(copy);
        // SAFETY: the input passed validation, and the copy has its size and device.
        unsafe { processor.run(&Job::Gather(Gather { input, output }), next)? };
        Ok(output.cast())
    })?;
    let mut plan = Plan::default();
    request.plan(&mut plan)?;
    execute(&plan, &processor)
}

/// `request` with each input that needs a copy replaced by the row-major one that `copy` places.
fn with_copies<'a, R: Request<'a>>(
    mut request: R,
    mut copy: impl FnMut(&Tensor<'a>) -> Result<*mut c_void>,
) -> Result<R> {
    let Some(&original) = request.input() else { return Ok(request) };
    for tensor in request.strided_mut().into_iter().flatten() {
        if original.needs_copy(tensor) {
            let (dtype, shape, device) = (tensor.dtype(), tensor.shape(), tensor.device());
            // SAFETY: the caller runs the request only if these are real copies that outlive it.
            *tensor = unsafe { Tensor::from_raw_parts(copy(tensor)?, dtype, shape, None, device)? };
        }
    }
    Ok(request)
}

/// Runs a plan whose tensors are still borrowed, and records what ran.
fn execute(plan: &Plan, processor: &Processor) -> Result<()> {
    let main = plan.job(Stage::Main);
    let site = main.map(|job| processor.site(job));
    let served = match main.zip(site) {
        None => Served::Not("there was nothing to cast"),
        // SAFETY: the plan is valid, and for this processor.
        Some((job, site)) if opted_in() => unsafe { choice::offer(plan, job, site, processor)? },
        Some(_) => Served::Not("registered kernels are switched off"),
    };
    let key = site.map_or(Key::NONE, |site| site.key);
    let dispatch = match served {
        Served::By { backend, reason } => {
            Dispatch { backend, reason, key }.record();
            return Ok(());
        }
        Served::Not(reason) | Served::Partly(reason) => {
            Dispatch { backend: processor.name(), reason, key }
        }
    };
    if main.is_some_and(Job::is_cast) {
        dispatch.warn_of_fallback();
    }
    // SAFETY: the plan is valid, and for this processor. The key is that of its main job.
    unsafe {
        match plan.only_job() {
            Some(only) => processor.run_keyed(only, key, Successor::Unknown)?,
            None if matches!(served, Served::Partly(_)) => processor.run_all(plan.resumed())?,
            None => processor.run_plan(plan)?,
        }
    }
    match processor.caveat() {
        None => dispatch.record(),
        Some(caveat) => dispatch.with_caveat(caveat).record(),
    }
    Ok(())
}
