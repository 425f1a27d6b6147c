//! Dequantizing: each element times its block's factor, rounded once.
//!
//! The elements of a rotated block share their factor, so they are rotated back before they meet it.

use super::hadamard::rotate_back;
use super::memory::{element_index, read_code, write};
use crate::config::DecodeConfig;
use crate::job::Decode;
use crate::minifloat::decode_e8m0;

pub(super) unsafe fn run(job: &Decode) {
    let Decode { config, extent, side, range, hadamard_mask, output } = job;
    let DecodeConfig { format, direction, row_scaled, rotated, .. } = *config;
    // SAFETY: the caller vouches for the job, whose buffers hold every member.
    unsafe {
        for member in extent.members() {
            let scales = side.scales.of_member(extent, &member, format, direction);
            let first_amax = member.first_amax(direction, row_scaled);
            for index in 0..member.rows * member.cols {
                let (line, position) = direction.orient(index / member.cols, index % member.cols);
                let scale =
                    *scales.data.add(scales.layout.offset(line, position / format.block_size()));
                let factor = match config.scale_type.minifloat() {
                    None => decode_e8m0(scale),
                    Some(scale_type) => {
                        let amax = side.amax.get(first_amax + if row_scaled { line } else { 0 });
                        scale_type.decode(scale) * amax * (1.0 / range)
                    }
                };
                let element_at = |position| {
                    let index = element_index(config.packing(), direction, &member, line, position);
                    format.element().decode(read_code(side.data, format, index))
                };
                let element = if rotated {
                    let mut block = std::array::from_fn(|i| element_at(position / 16 * 16 + i));
                    rotate_back(&mut block, *hadamard_mask);
                    block[position % 16]
                } else {
                    element_at(position)
                };
                write(*output, config.dtype, member.first_element + index, element * factor);
            }
        }
    }
}
