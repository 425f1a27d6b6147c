//! The kernel that adds up partial column sums: `sum_bias` of `utility.cuh`.

use mxcast_core::{Result, job};

use super::arguments::{Address, Extent, Floats, address};
use super::stub::Stub;
use super::utility::{self, THREADS};
use crate::function::{Function, Queue};

/// The partial sums that a thread loads at once.
const SUMS_IN_FLIGHT: usize = 16;

arguments! {
    SumBiasArguments { extent: Extent, partial_sums: Address, output: Floats, chunk_rows: u32, slices: u32 }
}

pub(super) fn stub() -> Stub {
    let mut stub = utility::stub::<SumBiasArguments>("sum_bias");
    stub.definitions += &format!("\nstatic_assert(SUMS_IN_FLIGHT == {SUMS_IN_FLIGHT});");
    stub
}

pub(super) fn launch(kernel: &Function, job: &job::SumBias, queue: Queue) -> Result<()> {
    // Enough threads share a column for each to load its partial sums at once.
    let chunks = job.extent.rows / job.extent.count().max(1) / job.chunk_rows;
    let slices = chunks.div_ceil(SUMS_IN_FLIGHT).next_power_of_two().min(32);
    let across = job.extent.cols.div_ceil(THREADS as usize / slices);
    let arguments = SumBiasArguments {
        extent: Extent::of(&job.extent, across),
        partial_sums: address(job.partial_sums),
        output: Floats::of(job::Floats { data: job.output, dtype: job.dtype }),
        chunk_rows: job.chunk_rows as u32,
        slices: slices as u32,
    };
    queue.launch(kernel, job.extent.count() * across, &arguments)
}
