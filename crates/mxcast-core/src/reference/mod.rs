//! The scalar reference: the arithmetic of every job, written to be read rather than to be fast.
//!
//! Each `+ - * /` here is one IEEE operation. Backends match it bit for bit, except in activations
//! that use `exp` or `tanh` and in the order of sums: of columns, of rows and of products.

pub mod activation;
pub mod block;
mod decode;
pub mod hadamard;
mod linear;
mod memory;
mod pass;
pub mod random;
pub mod search;
mod source;
mod utility;

pub(crate) use self::linear::magnitudes;
pub(crate) use self::memory::element_index;
pub(crate) use self::source::values as pass_values;
use crate::job::Job;

/// Runs `job` on this thread.
///
/// # Safety
/// The job must come from a plan for the CPU whose tensors are still borrowed.
pub unsafe fn run(job: &Job) {
    // SAFETY: passed on from the caller.
    unsafe {
        match job {
            Job::Pass(job) => pass::run(job),
            Job::Decode(job) => decode::run(job),
            Job::Linear(job) => linear::run(job),
            Job::Relayout(job) => utility::relayout(job),
            Job::SumBias(job) => utility::sum_bias(job),
            Job::Clear(job) => utility::clear(job),
            Job::Upload(job) => utility::upload(job),
            Job::Gather(job) => utility::gather(job),
            Job::Offsets(job) => utility::offsets(job),
        }
    }
}
