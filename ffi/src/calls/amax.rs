//! The largest magnitudes of a tensor, of its members, or of its rows and columns.

use mxcast::{Error, Result};

use super::split_pairs;
use crate::handles::{ConfigHandle, GroupHandle, Slot, TensorHandle};
use crate::translate::{FindAmax, Operand};
use crate::types::{Mode, RawStream};

fn compute_amax(
    input: Operand,
    output: Operand,
    config: ConfigHandle,
    stream: RawStream,
) -> Result<()> {
    if input.parts.mode != Mode::UNQUANTIZED {
        return Err(input.parts.mode.refuse(input.name, "the values must be unquantized"));
    }
    if ![Mode::UNQUANTIZED, Mode::NVFP4].contains(&output.parts.mode) {
        return Err(output.parts.mode.refuse(output.name, "this format has no amax to compute"));
    }
    let (amax, count) = (output.buffer(Slot::Amax), output.group.map_or(1, |group| group.count));
    if amax.shape.len() != count {
        let rule = format_args!("it must have {count} element(s)");
        return Err(Error::shape(output.label(Slot::Amax), amax.shape.sizes(), rule));
    }
    let config = config.get_or_default("config")?;
    let noop = config.noop.if_given("the noop tensor")?;
    let row_factors = config.row_factors.unless_null("row_factors")?;
    FindAmax { first_only: true, noop, row_factors, ..FindAmax::default() }
        .run(input, output, stream)
}

c_functions! {
    fn nvte_compute_amax | mxcast_compute_amax(
        input: TensorHandle, output: TensorHandle, stream: RawStream,
    ) {
        compute_amax(input.named("input")?, output.named("output")?, ConfigHandle::NULL, stream)
    }

    fn nvte_compute_amax_with_config | mxcast_compute_amax_with_config(
        input: TensorHandle, output: TensorHandle, config: ConfigHandle, stream: RawStream,
    ) {
        compute_amax(input.named("input")?, output.named("output")?, config, stream)
    }

    fn nvte_group_compute_amax_with_config | mxcast_group_compute_amax_with_config(
        input: GroupHandle, output: GroupHandle, config: ConfigHandle, stream: RawStream,
    ) {
        compute_amax(input.named("input")?, output.named("output")?, config, stream)
    }

    fn nvte_group_amax_graph_safe | mxcast_group_amax_graph_safe(
        input: GroupHandle, output: GroupHandle, stream: RawStream,
    ) {
        FindAmax::default().run(input.named("input")?, output.named("output")?, stream)
    }

    fn nvte_group_amax | mxcast_group_amax(
        input: TensorHandle,
        outputs: *const TensorHandle,
        splits: *const usize,
        count: usize,
        stream: RawStream,
    ) {
        // SAFETY: the caller's arrays have `count` elements.
        let pairs = unsafe { split_pairs(input, outputs, splits, count)? };
        FindAmax::default().run_all(&pairs, stream)
    }

    fn nvte_group_nvfp4_compute_amax | mxcast_group_nvfp4_compute_amax(
        input: TensorHandle,
        outputs: *const TensorHandle,
        splits: *const usize,
        count: usize,
        stream: RawStream,
    ) {
        // SAFETY: the caller's arrays have `count` elements.
        let pairs = unsafe { split_pairs(input, outputs, splits, count)? };
        FindAmax { row_scaled: true, ..FindAmax::default() }.run_all(&pairs, stream)
    }
}
