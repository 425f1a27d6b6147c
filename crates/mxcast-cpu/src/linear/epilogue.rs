//! Turns sums into outputs: applies the tensor scales and the bias, and rounds.

use std::ops::Range;

use mxcast_core::groups::Member;
use mxcast_core::linear::Linear;

use crate::simd::{LANES, Register, Vector};
use crate::values::{narrow, size, widen};

/// Finishes up to one vector of outputs, for any token of one expert.
pub(super) struct Epilogue<'a, R> {
    job: &'a Linear,
    rows: Range<usize>,
    scales: Vector<R>,
    bias: Vector<R>,
}

impl<'a, R: Register> Epilogue<'a, R> {
    /// `rows` must be rows of `expert`, in a running job.
    #[inline(always)]
    pub unsafe fn new(job: &'a Linear, expert: &Member, rows: Range<usize>) -> Self {
        let (Linear { config, weight, range, .. }, mut scales) = (job, [0.0; LANES]);
        // SAFETY: the caller vouches for the rows, and a bias has an element for each.
        unsafe {
            for lane in 0..rows.len() {
                scales[lane] =
                    config.weight.tensor_scale(weight, *range, expert, rows.start + lane);
            }
            let first = (expert.first_row + rows.start) * size(config.dtype);
            let bias = match job.bias.is_null() {
                true => Vector::zero(),
                false => widen(job.bias.add(first), config.dtype, rows.len()),
            };
            Self { job, rows, scales: Vector::from_array(scales), bias }
        }
    }

    /// Writes the outputs of a token of the job, given a sum for each row.
    #[inline(always)]
    pub unsafe fn write(&self, token: usize, sums: Vector<R>) {
        let (Self { job, rows, .. }, dtype) = (self, self.job.config.dtype);
        let first = (token * job.outputs() + rows.start) * size(dtype);
        // SAFETY: the caller vouches for the token.
        unsafe {
            let values = sums * self.scales * job.token_scale(token) + self.bias;
            narrow(job.output.add(first), dtype, rows.len(), values);
        }
    }
}
