//! Widens the rows of `x` to float32.

use std::array;

use mxcast_core::groups::Extent;
use mxcast_core::linear::{Linear, Tokens};

use super::step::{Rows, STEP, Spare, for_encoding, place};
use crate::simd::Register;
use crate::values::{read_row, size};

/// Reads the tokens of a running job, a step at a time and without their tensor scale.
pub(super) struct TokenReader<'a> {
    job: &'a Linear,
    /// For each value of a step that has been read, the place where the weight has that column.
    pub places: [u8; STEP],
}

impl<'a> TokenReader<'a> {
    pub fn new(job: &'a Linear) -> Self {
        let mut places = array::from_fn(|col| place(job.config.weight.format, col) as u8);
        if let Some(storage) = job.config.quantized_x {
            for (col, to) in places.into_iter().enumerate() {
                places[place(storage.format, col)] = to;
            }
        }
        Self { job, places }
    }

    /// Reads a step that begins inside the token. Past the token's end are zeros.
    pub unsafe fn read<R: Register>(&self, token: usize, index: usize, to: &mut [f32; STEP]) {
        let Linear { config, x, extent: Extent { cols, .. }, .. } = self.job;
        // SAFETY: the caller vouches for the token and the step.
        stage!(R, unsafe {
            match x {
                Tokens::Values(x) => {
                    let first = (token * x.stride + index * STEP) * size(config.dtype);
                    let len = STEP.min(cols - index * STEP);
                    to[len..].fill(0.0);
                    read_row::<R>(x.data.add(first), config.dtype, len, to);
                }
                Tokens::Quantized { side, .. } => {
                    let storage = config.x_storage();
                    let extent = self.job.x_extent();
                    let row = Rows::new(storage, side, &extent, &self.job.x_member()).row(token);
                    for_encoding!(
                        storage,
                        ENCODING,
                        row.step(ENCODING, index, &mut Spare::new()).decode::<R>(to)
                    );
                }
            }
        });
    }
}
