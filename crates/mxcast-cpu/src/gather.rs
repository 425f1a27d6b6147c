//! Copies a strided tensor into row-major order.

use mxcast_core::groups::Extent;
use mxcast_core::job::Gather;

use crate::region::{Region, SIDE, for_each_task};

/// The columns that are copied together. A transposed input gives each its own cache lines, and
/// the next rows find this few still in the cache.
const COLS: usize = 32;

/// Runs a job whose tensors are borrowed.
pub(crate) unsafe fn run(job: &Gather) {
    let (rows, cols) = job.input.matrix();
    // SAFETY: the type has the size of the elements, and each task writes its own.
    unsafe {
        for_each_task(
            &Extent { rows, cols, split: None },
            &|task| match job.input.dtype().bits() {
                16 => copy::<u16>(job, task),
                _ => copy::<u32>(job, task),
            },
        );
    }
}

unsafe fn copy<T: Copy>(&Gather { input, output }: &Gather, task: Region) {
    let (&step, row_strides) = input.strides().and_then(<[_]>::split_last).unwrap_or((&0, &[]));
    let mut starts = [0; SIDE];
    for (row, start) in (task.first_row..).zip(&mut starts[..task.rows]) {
        let dimensions = input.shape().iter().zip(row_strides).rev();
        (_, *start) = dimensions.fold((row, 0), |(rest, offset), (&len, &stride)| {
            (rest / len, offset + (rest % len) as isize * stride)
        });
    }
    for part in task.split(SIDE, COLS) {
        for row in 0..part.rows {
            // SAFETY: these are elements of the view, and the output has a place for each.
            unsafe {
                let from =
                    input.data().cast::<T>().offset(starts[row] + part.first_col as isize * step);
                let to = output.cast::<T>().add(part.first_element() + row * task.member.cols);
                for col in 0..part.cols {
                    to.add(col).write(from.offset(col as isize * step).read_unaligned());
                }
            }
        }
    }
}
