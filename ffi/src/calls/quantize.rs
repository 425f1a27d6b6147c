//! Casts without an activation, and back.

use mxcast::Result;

use super::{pairs, split_pairs};
use crate::handles::{ConfigHandle, GroupHandle, TensorHandle};
use crate::translate::{Cast, Operand, Requantize, dequantize};
use crate::types::{Mode, RawStream};

fn quantize_all(
    pairs: impl Iterator<Item = (Operand, Operand)>,
    config: ConfigHandle,
    stream: RawStream,
) -> Result<()> {
    let mut casts: Vec<_> = pairs.map(|(input, output)| Cast::new(input, output)).collect();
    casts.iter_mut().try_for_each(|cast| cast.config(config).map(drop))?;
    Cast::run_all(&casts, stream)
}

c_functions! {
    fn nvte_quantize | mxcast_quantize(
        input: TensorHandle, output: TensorHandle, stream: RawStream,
    ) {
        Cast::new(input.named("input")?, output.named("output")?).run(stream)
    }

    fn nvte_quantize_noop | mxcast_quantize_noop(
        input: TensorHandle, output: TensorHandle, noop: TensorHandle, stream: RawStream,
    ) {
        Cast::new(input.named("input")?, output.named("output")?).noop(noop).run(stream)
    }

    fn nvte_quantize_v2 | mxcast_quantize_v2(
        input: TensorHandle, output: TensorHandle, config: ConfigHandle, stream: RawStream,
    ) {
        Cast::new(input.named("input")?, output.named("output")?).config(config)?.run(stream)
    }

    fn nvte_quantize_dbias | mxcast_quantize_dbias(
        input: TensorHandle,
        output: TensorHandle,
        dbias: TensorHandle,
        workspace: TensorHandle,
        stream: RawStream,
    ) {
        Cast::new(input.named("input")?, output.named("output")?)
            .dbias(dbias.named("dbias")?, workspace)
            .run(stream)
    }

    fn nvte_dequantize | mxcast_dequantize(
        input: TensorHandle, output: TensorHandle, stream: RawStream,
    ) {
        dequantize(input.named("input")?, output.named("output")?, stream)
    }

    fn nvte_group_quantize | mxcast_group_quantize(
        input: GroupHandle, output: GroupHandle, config: ConfigHandle, stream: RawStream,
    ) {
        Cast::new(input.named("input")?, output.named("output")?).config(config)?.run(stream)
    }

    fn nvte_group_quantize_dbias | mxcast_group_quantize_dbias(
        input: GroupHandle,
        output: GroupHandle,
        dbias: GroupHandle,
        workspace: TensorHandle,
        config: ConfigHandle,
        stream: RawStream,
    ) {
        Cast::new(input.named("input")?, output.named("output")?)
            .config(config)?
            .dbias(dbias.named("dbias")?, workspace)
            .run(stream)
    }

    fn nvte_group_dequantize | mxcast_group_dequantize(
        input: GroupHandle, output: GroupHandle, stream: RawStream,
    ) {
        dequantize(input.named("input")?, output.named("output")?, stream)
    }

    fn nvte_group_requantize | mxcast_group_requantize(
        input: TensorHandle,
        output: TensorHandle,
        offsets: TensorHandle,
        dequantized: TensorHandle,
        _config: ConfigHandle,
        stream: RawStream,
    ) {
        let (offsets, dequantized) = (offsets.named("offsets")?, dequantized.if_given("dequantized")?);
        Requantize::new(input.named("input")?, output.named("output")?, offsets, dequantized)?
            .run(stream)?;
        // SAFETY: the caller lets this call change the output, and it reads no tensor again.
        unsafe { output.get_mut("output")? }.swizzled = true;
        Ok(())
    }

    fn nvte_multi_tensor_quantize | mxcast_multi_tensor_quantize(
        inputs: *const TensorHandle,
        outputs: *const TensorHandle,
        config: ConfigHandle,
        count: usize,
        stream: RawStream,
    ) {
        // SAFETY: the caller's arrays have `count` elements.
        quantize_all(unsafe { pairs(inputs, outputs, count)? }, config, stream)
    }

    fn nvte_group_nvfp4_quantize_with_amax | mxcast_group_nvfp4_quantize_with_amax(
        input: TensorHandle,
        outputs: *const TensorHandle,
        splits: *const usize,
        count: usize,
        config: ConfigHandle,
        stream: RawStream,
    ) {
        // SAFETY: the caller's arrays have `count` elements.
        let mut pairs = unsafe { split_pairs(input, outputs, splits, count)? };
        // The output of an empty member need not be set up.
        pairs.retain(|(member, _)| member.matrix().0 > 0);
        if let Some((_, output)) = pairs.iter().find(|(_, output)| output.parts.mode != Mode::NVFP4) {
            return Err(output.parts.mode.refuse(output.name, "this call casts to NVFP4"));
        }
        quantize_all(pairs.into_iter(), config, stream)
    }
}
