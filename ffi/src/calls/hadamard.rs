//! The random Hadamard transform of the NVFP4 recipe. It applies to the transposed values only, so
//! the first of the two masks is unused.

use std::ffi::c_int;

use mxcast::{Hadamard, Result};

use super::split_pairs;
use crate::handles::{ConfigHandle, GroupHandle, TensorHandle};
use crate::translate::{Cast, FindAmax, Memory, Operand, Roles, run};
use crate::types::{Mode, RawStream};

/// The pass that finds the amax of the values, and that of their transform.
fn amaxes(transposed_mask: c_int) -> FindAmax {
    FindAmax { hadamard: Some(transposed_mask as u16), ..FindAmax::default() }
}

/// The cast whose columnwise copy is transformed.
fn rotated(
    input: Operand,
    output: Operand,
    matrix: TensorHandle,
    config: ConfigHandle,
) -> Result<Cast> {
    if output.parts.mode != Mode::NVFP4 {
        return Err(output.parts.mode.refuse(output.name, "the Hadamard transform is for NVFP4"));
    }
    Ok(*Cast::new(input, output).config(config)?.hadamard_matrix(matrix.named("hadamard_matrix")?))
}

/// Casts each member that has rows. The output of an empty one need not be set up.
fn rotate_members(
    pairs: impl IntoIterator<Item = (Operand, Operand)>,
    matrix: TensorHandle,
    config: ConfigHandle,
    stream: RawStream,
) -> Result<()> {
    let pairs = pairs.into_iter().filter(|(member, _)| member.matrix().0 > 0);
    let casts = pairs.map(|(member, output)| rotated(member, output, matrix, config));
    Cast::run_all(&casts.collect::<Result<Vec<_>>>()?, stream)
}

c_functions! {
    fn nvte_hadamard_transform | mxcast_hadamard_transform(
        input: TensorHandle,
        output: TensorHandle,
        _mask: c_int,
        transposed_mask: c_int,
        stream: RawStream,
    ) {
        let (input, output) = (input.named("input")?, output.named("output")?);
        let request = Memory::settle(|memory| {
            Ok(Hadamard::new(input.values(memory)?, output.values(memory)?, transposed_mask as u16))
        })?;
        let values = [Some(("x", &input)), Some(("out", &output)), None];
        run(&request, &Roles { values, quantized: None }, stream)
    }

    fn nvte_hadamard_transform_amax | mxcast_hadamard_transform_amax(
        input: TensorHandle,
        output: TensorHandle,
        _mask: c_int,
        transposed_mask: c_int,
        stream: RawStream,
    ) {
        amaxes(transposed_mask).run(input.named("input")?, output.named("output")?, stream)
    }

    fn nvte_quantize_with_hadamard_transform | mxcast_quantize_with_hadamard_transform(
        input: TensorHandle,
        output: TensorHandle,
        matrix: TensorHandle,
        config: ConfigHandle,
        stream: RawStream,
    ) {
        rotated(input.named("input")?, output.named("output")?, matrix, config)?.run(stream)
    }

    fn nvte_hadamard_transform_cast_fusion_columnwise | mxcast_hadamard_transform_cast_fusion_columnwise(
        input: TensorHandle,
        output: TensorHandle,
        matrix: TensorHandle,
        config: ConfigHandle,
        stream: RawStream,
    ) {
        let (input, output) = (input.named("input")?, output.named("output")?);
        rotated(input, output.transposed(), matrix, config)?.run(stream)
    }

    fn nvte_group_hadamard_transform_amax | mxcast_group_hadamard_transform_amax(
        input: TensorHandle,
        outputs: *const TensorHandle,
        splits: *const usize,
        count: usize,
        _mask: c_int,
        transposed_mask: c_int,
        stream: RawStream,
    ) {
        // SAFETY: the caller's arrays have `count` elements.
        let pairs = unsafe { split_pairs(input, outputs, splits, count)? };
        amaxes(transposed_mask).run_all(&pairs, stream)
    }

    fn nvte_group_hadamard_transform_amax_graph_safe
        | mxcast_group_hadamard_transform_amax_graph_safe(
        input: GroupHandle,
        output: GroupHandle,
        _mask: c_int,
        transposed_mask: c_int,
        stream: RawStream,
    ) {
        amaxes(transposed_mask).run(input.named("input")?, output.named("output")?, stream)
    }

    fn nvte_group_hadamard_transform_cast_fusion | mxcast_group_hadamard_transform_cast_fusion(
        input: TensorHandle,
        outputs: *const TensorHandle,
        matrix: TensorHandle,
        splits: *const usize,
        count: usize,
        config: ConfigHandle,
        _workspace: TensorHandle,
        stream: RawStream,
    ) {
        // SAFETY: the caller's arrays have `count` elements.
        let pairs = unsafe { split_pairs(input, outputs, splits, count)? };
        rotate_members(pairs, matrix, config, stream)
    }

    fn nvte_group_hadamard_transform_cast_fusion_columnwise
        | mxcast_group_hadamard_transform_cast_fusion_columnwise(
        input: TensorHandle,
        outputs: *const TensorHandle,
        matrix: TensorHandle,
        splits: *const usize,
        count: usize,
        config: ConfigHandle,
        stream: RawStream,
    ) {
        // SAFETY: the caller's arrays have `count` elements.
        let pairs = unsafe { split_pairs(input, outputs, splits, count)? };
        let pairs = pairs.into_iter().map(|(member, output)| (member, output.transposed()));
        rotate_members(pairs, matrix, config, stream)
    }

    fn nvte_group_hadamard_transform_cast_fusion_graph_safe
        | mxcast_group_hadamard_transform_cast_fusion_graph_safe(
        input: GroupHandle,
        output: GroupHandle,
        matrix: TensorHandle,
        config: ConfigHandle,
        _workspace: TensorHandle,
        stream: RawStream,
    ) {
        rotated(input.named("input")?, output.named("output")?, matrix, config)?.run(stream)
    }
}
