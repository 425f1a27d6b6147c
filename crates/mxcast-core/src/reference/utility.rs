//! The jobs that move or add up small things.

use super::memory::{is_skipped, write};
use crate::job::{Clear, Gather, Offsets, Relayout, SumBias, Upload};

pub(super) unsafe fn relayout(job: &Relayout) {
    let Relayout { format, direction, extent, .. } = *job;
    // SAFETY: the caller vouches for the job, whose tensors hold every member's layout.
    unsafe {
        for member in extent.members() {
            let [from, to] = [job.from, job.to]
                .map(|scales| scales.of_member(&extent, &member, format, direction));
            for line in 0..to.layout.padded_lines {
                for block in 0..to.layout.padded_blocks {
                    let real = line < to.layout.lines && block < to.layout.blocks;
                    let scale =
                        if real { *from.data.add(from.layout.offset(line, block)) } else { 0 };
                    *to.data.add(to.layout.offset(line, block)) = scale;
                }
            }
        }
    }
}

pub(super) unsafe fn sum_bias(job: &SumBias) {
    // SAFETY: the caller vouches for the job: a partial sum per chunk, and an output row per member.
    unsafe {
        for member in job.extent.members() {
            let chunks = (member.first_padded_row / job.chunk_rows..)
                .take(member.rows.div_ceil(job.chunk_rows));
            for col in 0..member.cols {
                let sum = chunks.clone().fold(0.0, |sum, chunk| {
                    sum + f64::from(*job.partial_sums.add(chunk * member.cols + col))
                });
                write(job.output, job.dtype, member.index * member.cols + col, sum as f32);
            }
        }
    }
}

pub(super) unsafe fn clear(job: &Clear) {
    // SAFETY: the caller vouches for the flag and the ranges.
    unsafe {
        if !is_skipped(job.noop) {
            for (data, len) in job.ranges.into_iter().filter(|&(_, len)| len > 0) {
                data.write_bytes(0, len);
            }
        }
    }
}

pub(super) unsafe fn upload(job: &Upload) {
    for (index, &value) in job.values.iter().enumerate() {
        // SAFETY: the output has an element for each value.
        unsafe { job.output.set(index, value) };
    }
}

pub(super) unsafe fn gather(&Gather { input, output }: &Gather) {
    let size = input.dtype().bits() / 8;
    let dimensions = input.shape().iter().zip(input.strides().unwrap_or_default()).rev();
    for index in 0..input.len() {
        let (_, offset) = dimensions.clone().fold((index, 0), |(rest, offset), (&len, &stride)| {
            (rest / len, offset + (rest % len) as isize * stride)
        });
        // SAFETY: `offset` is that of an element of the view, and the output holds them all.
        unsafe {
            input
                .data()
                .cast::<u8>()
                .offset(offset * size as isize)
                .copy_to_nonoverlapping(output.add(index * size), size)
        };
    }
}

pub(super) unsafe fn offsets(job: &Offsets) {
    let mut sum = 0_i64;
    // SAFETY: the caller vouches for `count` sizes and factors, and a place for every sum.
    unsafe {
        if job.inverse {
            for index in 0..job.count {
                let difference = job.sizes.get(index + 1).wrapping_sub(job.sizes.get(index));
                job.output.set(index, difference / job.stride);
            }
            return;
        }
        if job.leading_zero {
            job.output.set(0, 0);
        }
        for index in 0..job.count {
            let factor = job.factors.map_or(1, |factors| factors.get(index));
            sum = sum
                .wrapping_add(job.sizes.get(index).wrapping_mul(factor).wrapping_mul(job.stride));
            job.output.set(index + usize::from(job.leading_zero), sum);
        }
    }
}
