//! The smallest kernels of `utility.cuh`: clearing bytes, uploading integers and running sums.

use mxcast_core::{Result, job};

use super::arguments::{Address, Argument, Integers, address};
use super::stub::Stub;
use crate::function::{Function, Queue};

/// The threads of a block.
pub(super) const THREADS: u32 = 256;
/// The integers that one launch uploads.
const UPLOAD_LEN: usize = THREADS as usize;

arguments! {
    ClearArguments { data: [Address; 2], bytes: [u64; 2], noop: Address }
    UploadArguments { output: Integers, first: u64, count: u64, values: [i64; UPLOAD_LEN] }
    OffsetsArguments { sizes: Integers, factors: Integers, output: Integers, count: u64, stride: i64, leading_zero: u64, inverse: u64 }
}

/// The kernel that calls one of the header's functions.
pub(super) fn stub<A: Argument>(function: &str) -> Stub {
    let name = A::NAME.trim_end_matches("Arguments").to_owned();
    let definitions = format!("static_assert(THREADS == {THREADS});");
    Stub { definitions, ..Stub::new::<A>(name, "utility", function, THREADS) }
}

pub(super) fn clear_stub() -> Stub {
    stub::<ClearArguments>("clear")
}

pub(super) fn clear(kernel: &Function, job: &job::Clear, queue: Queue) -> Result<()> {
    let [a, b] = job.ranges;
    let arguments = ClearArguments {
        data: [address(a.0), address(b.0)],
        bytes: [a.1 as u64, b.1 as u64],
        noop: address(job.noop),
    };
    queue.launch(kernel, a.1.max(b.1).div_ceil(16 * THREADS as usize), &arguments)
}

pub(super) fn upload_stub() -> Stub {
    stub::<UploadArguments>("upload")
}

pub(super) fn upload(kernel: &Function, job: &job::Upload, queue: Queue) -> Result<()> {
    job.values.chunks(UPLOAD_LEN).enumerate().try_for_each(|(index, chunk)| {
        let mut arguments = UploadArguments {
            output: Integers::of(Some(job.output)),
            first: (index * UPLOAD_LEN) as u64,
            count: chunk.len() as u64,
            values: [0; UPLOAD_LEN],
        };
        arguments.values[..chunk.len()].copy_from_slice(chunk);
        let is_last = (index + 1) * UPLOAD_LEN >= job.values.len();
        if is_last { queue } else { queue.with_more_to_come() }.launch(kernel, 1, &arguments)
    })
}

pub(super) fn offsets_stub() -> Stub {
    stub::<OffsetsArguments>("offsets")
}

pub(super) fn offsets(kernel: &Function, job: &job::Offsets, queue: Queue) -> Result<()> {
    let arguments = OffsetsArguments {
        sizes: Integers::of(Some(job.sizes)),
        factors: Integers::of(job.factors),
        output: Integers::of(Some(job.output)),
        count: job.count as u64,
        stride: job.stride,
        leading_zero: job.leading_zero.into(),
        inverse: job.inverse.into(),
    };
    queue.launch(kernel, 1, &arguments)
}
