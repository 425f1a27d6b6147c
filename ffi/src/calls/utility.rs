//! Zeroing a tensor, and turning the sizes of a group's members into offsets.

use std::ffi::c_int;

use mxcast::{DType, Result};
use mxcast_core::request::{RunningSums, Zero};

use crate::handles::{Slot, TensorHandle};
use crate::pointers::array;
use crate::translate::{Memory, Operand, Roles, run, run_all};
use crate::types::RawStream;

/// The running sums of `sizes`, from zero.
fn running_sums<'a>(
    sizes: &'a Operand,
    output: &'a Operand,
    memory: &mut Memory,
) -> Result<(RunningSums<'a>, Roles<'a>)> {
    let values = [Some(("sizes", sizes)), Some(("offsets", output)), None];
    let (sizes, output) =
        (sizes.view(Slot::RowwiseData, memory)?, output.view(Slot::RowwiseData, memory)?);
    let request = RunningSums { sizes, factors: None, stride: 1, leading_zero: true, output };
    Ok((request, Roles { values, quantized: None }))
}

c_functions! {
    fn nvte_zero_tensor | mxcast_zero_tensor(tensor: TensorHandle, stream: RawStream) {
        if tensor.is_null() {
            return Ok(());
        }
        let tensor = tensor.named("tensor")?;
        let request = Memory::settle(|memory| {
            Ok(Zero([tensor.pointed(Slot::RowwiseData, memory)?, tensor.pointed(Slot::Amax, memory)?]))
        })?;
        run(&request, &Roles { quantized: Some(&tensor), ..Roles::default() }, stream)
    }

    fn nvte_splits_to_offsets | mxcast_splits_to_offsets(
        sizes: *const i64, offsets: *mut i64, count: usize, stride: i64, stream: RawStream,
    ) {
        let shapes = [[count], [count.saturating_add(1)]];
        let request = Memory::settle(|memory| {
            // SAFETY: the caller's arrays have `count` and `count + 1` elements.
            let (sizes, output) = unsafe {
                let sizes = memory.view_raw("sizes", sizes.cast_mut().cast(), DType::I64, &shapes[0])?;
                (sizes, memory.view_raw("offsets", offsets.cast(), DType::I64, &shapes[1])?)
            };
            Ok(RunningSums { sizes, factors: None, stride, leading_zero: true, output })
        })?;
        run(&request, &Roles::default(), stream)
    }

    fn nvte_splits_to_offsets_2d | mxcast_splits_to_offsets_2d(
        first_dims: TensorHandle, last_dims: TensorHandle, offsets: TensorHandle, stream: RawStream,
    ) {
        let (first_dims, last_dims) = (first_dims.named("first_dims")?, last_dims.named("last_dims")?);
        let offsets = offsets.named("offsets")?;
        let (request, roles) = Memory::settle(|memory| {
            let (request, roles) = running_sums(&first_dims, &offsets, memory)?;
            let factors = Some(last_dims.view(Slot::RowwiseData, memory)?);
            Ok((RunningSums { factors, ..request }, roles))
        })?;
        run(&request, &roles, stream)
    }

    fn nvte_splits_to_offsets_multi | mxcast_splits_to_offsets_multi(
        sizes: TensorHandle,
        outputs: *const TensorHandle,
        strides: *const i64,
        leading_zero: *const c_int,
        count: usize,
        stream: RawStream,
    ) {
        let sizes = sizes.named("sizes")?;
        // SAFETY: the caller's arrays have `count` elements.
        let (outputs, strides, zeros) = unsafe {
            let outputs = Operand::each("outputs", outputs, count)?;
            (outputs, array("strides", strides, count)?, array("leading_zero", leading_zero, count)?)
        };
        let requests: Vec<_> = Memory::settle(|memory| {
            let each = |(output, (&stride, &zero))| {
                let (request, roles) = running_sums(&sizes, output, memory)?;
                Ok((RunningSums { stride, leading_zero: zero != 0, ..request }, roles))
            };
            outputs.iter().zip(strides.iter().zip(zeros)).map(each).collect()
        })?;
        run_all(&requests, stream)
    }
}
