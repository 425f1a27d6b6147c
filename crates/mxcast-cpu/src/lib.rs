//! The vector and threaded CPU kernels of mxcast.
//!
//! Threads share out a matrix as *tasks*, and walk each in *tiles* of at most 128 x 128 values.
//! A tile is cut into *panels*: 16 lines side by side, one in each lane of a vector. The lines are
//! columns, or rows after a transposition. A block's amax, scale, error and random bits then need
//! no lane but their own, and one piece of code serves every direction, format and option.
//!
//! | Stage | Module |
//! |---|---|
//! | share out tasks | `region`, `threads` |
//! | add up rows, where a pass needs that first | `reduce` |
//! | read values, apply the activation or the norm | `values`, `source`, `activated`, `activation`, `norm` |
//! | sum, round, cut into panels | `tile`, `panel` |
//! | choose scales, encode | `scale`, `search`, `codec`, `random`, `quantize` |
//! | store data and scales | `storage` |
//!
//! `pass` strings these together, and `decode` runs them backwards. On x86-64, `fast_path` has
//! kernels of its own for the commonest jobs. `linear`, the product with a quantized weight, has
//! stages of its own.
//!
//! This crate is internal. Its stable parts are those that the `mxcast` crate documents.

// Kernels index their arrays: an iterator's closure may be compiled without the vector features.
#![allow(clippy::needless_range_loop)]

#[macro_use]
mod simd;

mod activated;
mod activation;
mod codec;
mod decode;
#[cfg_attr(not(target_arch = "x86_64"), path = "fast_path/none.rs")]
mod fast_path;
mod float_mode;
mod gather;
mod linear;
mod norm;
mod panel;
mod pass;
mod quantize;
mod random;
mod reduce;
mod region;
mod scale;
mod search;
mod source;
mod storage;
mod threads;
mod tile;
mod values;

use mxcast_core::job::Job;
use mxcast_core::reference;

pub use simd::Isa;
use simd::{Kernel, Register};

/// Runs `job` to completion.
///
/// # Safety
/// The job must come from a plan for the CPU whose tensors are still borrowed.
pub unsafe fn run(job: &Job) {
    // SAFETY: passed on from the caller.
    float_mode::with_default(|| unsafe { Isa::current().run(job) });
}

impl Kernel for Job<'_> {
    unsafe fn run<R: Register>(&self) {
        // SAFETY: passed on from the caller.
        unsafe {
            match self {
                Job::Pass(job) => pass::run::<R>(job),
                Job::Decode(job) => decode::run::<R>(job),
                Job::Linear(job) => linear::run::<R>(job),
                Job::Relayout(job) => storage::relayout::<R>(job),
                Job::Gather(job) => gather::run(job),
                // These touch a few numbers for each member, or for each chunk of rows.
                Job::SumBias(_) | Job::Clear(_) | Job::Upload(_) | Job::Offsets(_) => {
                    reference::run(self)
                }
            }
        }
    }
}
