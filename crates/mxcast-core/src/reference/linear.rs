//! The product with a quantized weight, in the three steps that [`crate::linear`] lists.

use super::memory::{element_index, read, read_code, write};
use crate::Direction::Rowwise;
use crate::groups::Member;
use crate::job::{Scales, Side};
use crate::linear::{Linear, LinearConfig, Storage, Tokens};
use crate::minifloat::decode_e8m0;

pub(super) unsafe fn run(job: &Linear) {
    let (dtype, outputs) = (job.config.dtype, job.outputs());
    // SAFETY: the caller vouches for the job, whose bias has an element for each row.
    unsafe {
        for_each_product(
            job,
            |value| value,
            |token, row, product| {
                let bias = if job.bias.is_null() { 0.0 } else { read(job.bias, dtype, row) };
                write(job.output, dtype, token * outputs + row % outputs, product + bias);
            },
        );
    }
}

/// The sum of |x| |w| for each output that a job for the CPU writes. Errors are relative to it.
pub(crate) unsafe fn magnitudes(job: &Linear) -> Vec<Option<f32>> {
    let outputs = job.outputs();
    let mut sums = vec![None; job.tokens * outputs];
    // SAFETY: passed on from the caller.
    unsafe {
        for_each_product(job, f32::abs, |token, row, sum| {
            sums[token * outputs + row % outputs] = Some(sum.abs());
        });
    }
    sums
}

/// Calls `emit` with each token, each row of its expert, and the scaled product of the two after
/// `map`. Rows are counted through all experts.
unsafe fn for_each_product(
    job: &Linear,
    map: fn(f32) -> f32,
    mut emit: impl FnMut(usize, usize, f32),
) {
    let Linear { config: LinearConfig { weight: storage, .. }, weight, extent, range, .. } = job;
    let mapped = |values: Vec<f32>| -> Vec<f32> { values.into_iter().map(map).collect() };
    // SAFETY: the caller vouches for the job, whose buffers hold every expert and every token.
    unsafe {
        for (expert, tokens) in job.experts().filter(|(_, tokens)| !tokens.is_empty()) {
            let x: Vec<_> = tokens.clone().map(|token| mapped(read_token(job, token))).collect();
            let scales = weight.scales.of_member(extent, &expert, storage.format, Rowwise);
            for row in 0..expert.rows {
                let w = mapped(read_row(*storage, weight, &scales, &expert, row));
                let scale = storage.tensor_scale(weight, *range, &expert, row);
                for (token, x) in tokens.clone().zip(&x) {
                    emit(
                        token,
                        expert.first_row + row,
                        dot(x, &w) * scale * job.token_scale(token),
                    );
                }
            }
        }
    }
}

/// Adds by halves, so that the error hardly grows with the length.
fn dot(x: &[f32], w: &[f32]) -> f32 {
    if x.len() <= 32 {
        return x.iter().zip(w).fold(0.0, |sum, (x, w)| sum + x * w);
    }
    let half = x.len() / 2;
    dot(&x[..half], &w[..half]) + dot(&x[half..], &w[half..])
}

/// One row of `x`, without its tensor scale.
unsafe fn read_token(job: &Linear, token: usize) -> Vec<f32> {
    // SAFETY: the caller vouches for the job and the token.
    unsafe {
        match &job.x {
            Tokens::Values(x) => (0..job.extent.cols)
                .map(|col| read(x.data, job.config.dtype, token * x.stride + col))
                .collect(),
            Tokens::Quantized { side, .. } => {
                read_row(job.config.x_storage(), side, &side.scales, &job.x_member(), token)
            }
        }
    }
}

/// Each element of one row of `member`, times its block's scale.
unsafe fn read_row(
    storage: Storage,
    side: &Side,
    scales: &Scales,
    member: &Member,
    row: usize,
) -> Vec<f32> {
    let Storage { format, scale_type, .. } = storage;
    let value = |col| {
        // SAFETY: the caller vouches for the row, and for the scales as those of its member.
        let (code, scale) = unsafe {
            (
                read_code(side.data, format, element_index(format, Rowwise, member, row, col)),
                *scales.data.add(scales.layout.offset(row, col / format.block_size())),
            )
        };
        let scale = scale_type.minifloat().map_or(decode_e8m0(scale), |kind| kind.decode(scale));
        format.element().decode(code) * scale
    };
    (0..member.cols).map(value).collect()
}
