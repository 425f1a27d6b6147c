//! The operations of `nvte.h` and `mxcast.h`, under the names that the headers give their arguments.

mod activation;
mod amax;
mod hadamard;
mod linear;
mod norm;
mod quantize;
mod scaled;
mod swizzle;
mod utility;

use mxcast::Result;

use crate::handles::TensorHandle;
use crate::pointers::array;
use crate::translate::Operand;

/// Pairs each of `inputs` with its output.
///
/// # Safety
/// Both arrays must be null or hold `count` handles.
unsafe fn pairs(
    inputs: *const TensorHandle,
    outputs: *const TensorHandle,
    count: usize,
) -> Result<impl Iterator<Item = (Operand, Operand)>> {
    // SAFETY: passed on from the caller.
    unsafe {
        let inputs = Operand::each("inputs", inputs, count)?;
        Ok(inputs.into_iter().zip(Operand::each("outputs", outputs, count)?))
    }
}

/// Pairs each run of `splits[i]` rows of `input` with its output.
///
/// # Safety
/// Both arrays must be null or hold `count` elements.
unsafe fn split_pairs(
    input: TensorHandle,
    outputs: *const TensorHandle,
    splits: *const usize,
    count: usize,
) -> Result<Vec<(Operand, Operand)>> {
    // SAFETY: passed on from the caller.
    unsafe {
        let members = input.named("input")?.split(array("splits", splits, count)?)?;
        Ok(members.zip(Operand::each("outputs", outputs, count)?).collect())
    }
}
