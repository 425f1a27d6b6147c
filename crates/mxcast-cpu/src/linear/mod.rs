//! The product of tokens and a quantized weight.
//!
//! The tokens of each expert are cut into *batches*, and the weight's rows into *bands*. A thread
//! takes one band of one batch at a time. It widens the batch to float32 in scratch of its own,
//! and computes every sum of the band from start to end, so the number of threads changes no bit.
//!
//! | Stage | Module |
//! |---|---|
//! | decode 128 columns of a quantized row | `step` |
//! | widen a token, in the order in which the weight decodes | `tokens` |
//! | multiply a few tokens by weights that never leave the registers | `gemv` |
//! | multiply many tokens by weights that are decoded into the cache | `gemm` |
//! | apply the tensor scales and the bias, and round | `epilogue` |

mod epilogue;
mod gemm;
mod gemv;
mod step;
mod tokens;

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use mxcast_core::groups::Member;
use mxcast_core::linear::Linear;

use crate::simd::{LANES, Register};
use crate::threads;
use gemm::Gemm;
use gemv::Gemv;

/// The rows of a band. Its decoded columns and its sums stay in the second cache.
const BAND: usize = 96;
/// The tokens of a batch, at most. Decoding the weight once for so many costs next to nothing.
const BATCH_TOKENS: usize = 256;
/// The values of a batch, at most, unless one vector of tokens has more.
const BATCH_VALUES: usize = 1 << 20;
/// The multiplications that take about as long as casting one element.
const PRODUCTS_PER_ELEMENT: usize = 4;

/// Consecutive tokens of one expert.
struct Batch {
    expert: Member,
    tokens: Range<usize>,
}

/// Runs a job whose tensors are borrowed.
pub(crate) unsafe fn run<R: Register>(job: &Linear) {
    struct Shared<'a>(&'a Linear);

    // SAFETY: threads only read the job's inputs, and each task writes its own part of the output.
    unsafe impl Sync for Shared<'_> {}

    let products = (job.tokens * job.outputs()).saturating_mul(job.extent.cols);
    let (shared, tickets) = (&Shared(job), AtomicUsize::new(0));
    threads::together(products / PRODUCTS_PER_ELEMENT, &|_| {
        let Shared(job) = *shared;
        // SAFETY: passed on from the caller.
        unsafe { work::<R>(job, &|| tickets.fetch_add(1, Ordering::Relaxed)) }
    });
}

/// Does the tasks whose numbers `take` gives out. They count the bands of all batches in order.
unsafe fn work<R: Register>(job: &Linear, take: &dyn Fn() -> usize) {
    let (outputs, mut ticket, mut passed) = (job.outputs(), take(), 0);
    let bands = outputs.div_ceil(BAND);
    let (mut gemv, mut gemm) = (Gemv::<R>::new(), Gemm::<R>::new());
    // SAFETY: the caller vouches for the job. Batches and bands are inside its tensors.
    unsafe {
        for batch in batches(job) {
            if ticket < passed + bands {
                let few = gemv.load(job, &batch);
                if !few {
                    gemm.load(job, &batch);
                }
                while ticket < passed + bands {
                    let first = (ticket - passed) * BAND;
                    let rows = first..outputs.min(first + BAND);
                    match few {
                        true => gemv.multiply(job, &batch, rows),
                        false => gemm.multiply(job, &batch, rows),
                    }
                    ticket = take();
                }
            }
            passed += bands;
        }
    }
}

/// The batches of a job for the CPU. An expert's are about equally long.
unsafe fn batches(job: &Linear) -> impl Iterator<Item = Batch> {
    let longest = (BATCH_VALUES / job.extent.cols.max(1)).clamp(LANES, BATCH_TOKENS);
    // SAFETY: passed on from the caller.
    unsafe { job.experts() }.flat_map(move |(expert, tokens)| {
        let count = tokens.len().div_ceil(longest).max(1);
        let len = tokens.len().div_ceil(count).max(1).next_multiple_of(LANES);
        cut(tokens, len).map(move |tokens| Batch { expert, tokens })
    })
}

/// `range` in pieces of `len`. The last may be shorter.
#[inline(always)]
fn cut(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(len).map(move |first| first..end.min(first + len))
}
