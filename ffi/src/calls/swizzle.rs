//! Scales to and from the order that GEMMs read.

use mxcast::Result;

use super::pairs;
use crate::handles::{GroupHandle, TensorHandle};
use crate::translate::Reorder;
use crate::translate::Towards::{Compact, Swizzled};
use crate::types::RawStream;

c_functions! {
    fn nvte_swizzle_scaling_factors | mxcast_swizzle_scaling_factors(
        input: TensorHandle, output: TensorHandle, stream: RawStream,
    ) {
        Reorder::new(input.named("input")?, output.named("output")?, Swizzled)?.run(stream)
    }

    fn nvte_swizzle_grouped_scaling_factors | mxcast_swizzle_grouped_scaling_factors(
        input: GroupHandle, output: GroupHandle, stream: RawStream,
    ) {
        let group = Reorder::new(input.named("input")?, output.named("output")?, Swizzled)?;
        Reorder::run_all(&[group], stream)
    }

    fn nvte_unswizzle_scaling_factors | mxcast_unswizzle_scaling_factors(
        input: TensorHandle, output: TensorHandle, stream: RawStream,
    ) {
        Reorder::new(input.named("input")?, output.named("output")?, Compact)?.run(stream)
    }

    fn nvte_unswizzle_grouped_scaling_factors | mxcast_unswizzle_grouped_scaling_factors(
        input: GroupHandle, output: GroupHandle, stream: RawStream,
    ) {
        let group = Reorder::new(input.named("input")?, output.named("output")?, Compact)?;
        Reorder::run_all(&[group], stream)
    }
}

/// Exports calls over arrays of tensors. A row gives the names, and what is done to each pair.
macro_rules! multi_tensor {
    ($($($name:ident)|+ => $reorder:expr;)+) => {
        c_functions! {$(
            fn $($name)|+ (
                inputs: *const TensorHandle, outputs: *const TensorHandle, count: usize,
                stream: RawStream,
            ) {
                // SAFETY: the caller's arrays have `count` elements.
                let pairs = unsafe { pairs(inputs, outputs, count)? };
                Reorder::run_all(&pairs.map($reorder).collect::<Result<Vec<_>>>()?, stream)
            }
        )+}
    };
}

multi_tensor! {
    nvte_multi_tensor_swizzle_scaling_factors | mxcast_multi_tensor_swizzle_scaling_factors
        => |(input, output)| Reorder::new(input, output, Swizzled);
    nvte_multi_tensor_unswizzle_scaling_factors | mxcast_multi_tensor_unswizzle_scaling_factors
        => |(input, output)| Reorder::new(input, output, Compact);
    nvte_multi_tensor_swizzle_scaling_factors_unchecked
        | mxcast_multi_tensor_swizzle_scaling_factors_unchecked
        => |(input, output)| Reorder::new(input, output, Swizzled).map(Reorder::any_shape);
}
