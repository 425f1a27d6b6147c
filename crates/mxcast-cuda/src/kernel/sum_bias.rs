//! The kernel that adds up partial column sums: `sum_bias` of `utility.cuh`.

use mxcast_core::{Float, Result, job};

use super::arguments::{Address, Extent, address};
use super::stub::Stub;
use super::utility::{self, THREADS};
use crate::function::{Function, Queue};

/// The partial sums that a thread loads at once.
const SUMS_IN_FLIGHT: usize = 16;

arguments! {
    SumBiasArguments { extent: Extent, partial_sums: Address, output: Address, chunk_rows: u32, slices: u16, dtype: u16 }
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
        output: address(job.output),
        chunk_rows: job.chunk_rows as u32,
        slices: slices as u16,
        dtype: match job.dtype {
            Float::F32 => 0,
            Float::F16 => 1,
            Float::BF16 => 2,
        },
    };
    queue.launch(kernel, job.extent.count() * across, &arguments)
}
