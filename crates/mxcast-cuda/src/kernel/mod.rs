//! The host's half of the built-in kernels, whose device half is in `kernels/`.
//!
//! Each kind of kernel has one file, with its arguments, its launch shape, the [`Stub`] that
//! instantiates it and the launch itself.

#[macro_use]
mod arguments;

mod decode;
mod gather;
mod linear;
mod pass;
pub(crate) mod probe;
mod relayout;
mod stub;
mod sum_bias;
mod utility;
mod walk;

use mxcast_core::config::KernelConfig;
use mxcast_core::job::{Job, Plan};
use mxcast_core::{Result, Stream};

pub(crate) use self::arguments::Argument;
use self::decode::DecodeShape;
use self::pass::PassShape;
pub(crate) use self::stub::{ENTRY, Stub};
use crate::function::{Function, Queue};
use crate::{Context, Gpu, Successor, Target};

macro_rules! headers {
    ($($name:literal)+) => {
        &[$((concat!($name, ".cuh"), include_str!(concat!("../../kernels/", $name, ".cuh")))),+]
    };
}

/// The name and text of everything that a stub can include.
pub(crate) const HEADERS: &[(&str, &str)] = headers!(
    "activation" "bands" "common" "decode" "epilogue" "hadamard" "hopper" "linear" "linear_mma"
    "linear_wgmma" "member" "memory" "minifloat" "pass" "probe" "ptx" "quantize" "random"
    "relayout" "run" "scale" "search" "side" "source" "team" "thread_tile" "transform" "utility"
    "warp_tile" "whole_rows" "widen"
);

/// A configuration's kernel, loaded and with its launch shape. It is never unloaded.
#[derive(Clone, Copy, Debug)]
pub struct Kernel(&'static Loaded);

#[derive(Debug)]
enum Loaded {
    Pass(Function, PassShape),
    Decode(Function, DecodeShape),
    Linear(Box<linear::Kernels>),
    /// One whose launch shape follows from the job alone.
    Utility(Function),
}

/// Everything that jobs of `config` can launch on `target`.
pub(crate) fn stubs(config: &KernelConfig, target: &Target) -> Vec<Stub> {
    vec![match config {
        KernelConfig::Linear(config) => return linear::stubs(config, target),
        KernelConfig::Pass(config) => pass::stub(config),
        KernelConfig::Decode(config) => decode::stub(config),
        &KernelConfig::Relayout { ragged } => relayout::stub(ragged),
        KernelConfig::SumBias => sum_bias::stub(),
        KernelConfig::Clear => utility::clear_stub(),
        KernelConfig::Upload => utility::upload_stub(),
        KernelConfig::Gather => gather::stub(),
        KernelConfig::Offsets => utility::offsets_stub(),
    }]
}

impl Gpu {
    /// One job that does all of `plan` faster than its jobs would, if there is one.
    #[inline]
    pub fn fuse<'a>(&self, plan: &Plan<'a>) -> Option<Job<'a>> {
        let in_bands = || plan.with_gradient_fused().filter(|pass| pass::suits_bands(self, pass));
        plan.fused(pass::small_matrix(self)).or_else(|| in_bands().map(Job::Pass))
    }
}

impl Context {
    /// The kernel of `config` for this device, from the cubin cache or NVRTC. Each call loads it
    /// anew, so callers keep the result. It may be called during graph capture.
    pub fn load(&self, config: &KernelConfig) -> Result<Kernel> {
        let only = || self.function(&stubs(config, &self.gpu().target())[0]);
        Ok(Kernel(Box::leak(Box::new(match config {
            KernelConfig::Pass(config) => Loaded::Pass(only()?, PassShape::of(config)),
            KernelConfig::Decode(config) => Loaded::Decode(only()?, DecodeShape::of(config)),
            KernelConfig::Linear(_) => Loaded::Linear(Box::default()),
            _ => Loaded::Utility(only()?),
        }))))
    }

    /// Queues `job` on `stream`. This takes no lock and does not wait, except that a product loads
    /// the kernel of each tile when it first needs it.
    ///
    /// # Safety
    /// `kernel` must have been [loaded](Self::load) on this device for the job's configuration, and
    /// the job's memory must be this device's and stay valid until the job is done.
    #[inline]
    pub unsafe fn launch(
        &self,
        kernel: Kernel,
        job: &Job,
        stream: Stream,
        next: Successor,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the memory of the job, which is all that is launched here.
        let queue = unsafe { Queue::new(self, stream, next) };
        match (kernel.0, job) {
            (Loaded::Pass(kernel, shape), Job::Pass(job)) => {
                pass::launch(kernel, shape, job, queue)
            }
            (Loaded::Decode(kernel, shape), Job::Decode(job)) => {
                decode::launch(kernel, shape, job, queue)
            }
            (Loaded::Linear(kernels), Job::Linear(job)) => kernels.launch(job, queue),
            (Loaded::Utility(kernel), Job::Relayout(job)) => relayout::launch(kernel, job, queue),
            (Loaded::Utility(kernel), Job::SumBias(job)) => sum_bias::launch(kernel, job, queue),
            (Loaded::Utility(kernel), Job::Gather(job)) => gather::launch(kernel, job, queue),
            (Loaded::Utility(kernel), Job::Clear(job)) => utility::clear(kernel, job, queue),
            (Loaded::Utility(kernel), Job::Upload(job)) => utility::upload(kernel, job, queue),
            (Loaded::Utility(kernel), Job::Offsets(job)) => utility::offsets(kernel, job, queue),
            _ => unreachable!("the kernel was loaded for another kind of job"),
        }
    }
}
