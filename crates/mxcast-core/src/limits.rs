//! The sizes that a GPU takes. Its kernels keep rows and columns in 32 bits, and offsets in 64.
//!
//! Every job of a plan is checked before the first is queued, so a refusal writes nothing.

use crate::job::{Blocks, Epilogue, Job, Scales};
use crate::layout::Order;
use crate::linear::{Linear, Tokens};
use crate::{Checked, Refusal};

pub(crate) const DIMENSION_BITS: u32 = 31;
/// More values than any GPU has memory for. Below this, thread numbers divide exactly by a width.
const ELEMENT_BITS: u32 = 38;

#[inline(always)]
pub(crate) fn check_for_gpu(job: &Job) -> Checked {
    let Some(extent) = job.extent() else { return Ok(()) };
    below("the number of rows", extent.member_rows().unwrap_or(extent.rows), DIMENSION_BITS)?;
    if !extent.cols_vary() {
        below("the number of columns", extent.cols, DIMENSION_BITS)?;
    }
    below("the number of values", extent.rows * extent.cols, ELEMENT_BITS)?;
    match job {
        Job::Linear(linear) => product(linear),
        // A walk of whole rows numbers those of all members together.
        Job::Pass(pass) if extent.split.is_some() && pass.source.reduces_rows() => {
            below("the number of rows", extent.rows, DIMENSION_BITS)
        }
        _ if extent.split.is_some() => Ok(()),
        Job::Pass(pass) => match &pass.epilogue {
            Epilogue::Blocks(Blocks { rowwise, columnwise, .. }) => {
                if let Some(side) = rowwise {
                    stride(&side.scales)?;
                }
                if let Some(side) = columnwise { stride(&side.scales) } else { Ok(()) }
            }
            _ => Ok(()),
        },
        Job::Decode(decode) => stride(&decode.side.scales),
        Job::Relayout(relayout) => stride(&relayout.from).and(stride(&relayout.to)),
        _ => Ok(()),
    }
}

/// What a product has besides the shape of its weight.
#[inline(always)]
fn product(job: &Linear) -> Checked {
    below("the number of tokens", job.tokens, DIMENSION_BITS)?;
    below("the number of values of `x`", job.tokens * job.extent.cols, ELEMENT_BITS)?;
    below("the number of values of `out`", job.tokens * job.outputs(), ELEMENT_BITS)?;
    if let Tokens::Quantized { side, .. } = &job.x {
        stride(&side.scales)?;
    }
    stride(&job.weight.scales)
}

#[inline(always)]
fn stride(scales: &Scales) -> Checked {
    match scales.layout.order {
        Order::LineMajor { stride } | Order::BlockMajor { stride } => {
            below("the width of the scales", stride, DIMENSION_BITS)
        }
        Order::Swizzled => Ok(()),
    }
}

#[inline(always)]
fn below(name: &'static str, value: usize, bits: u32) -> Checked {
    match value >> bits {
        0 => Ok(()),
        _ => Err(Refusal::value(name, value, format_args!("on a GPU it must be below 2^{bits}"))),
    }
}
