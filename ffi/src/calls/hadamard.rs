//! The random Hadamard transform of the NVFP4 recipe. It applies to the transposed values only, so
//! the first of the two masks is unused.

use std::ffi::c_int;

use mxcast::{Hadamard, Result};

use crate::handles::{ConfigHandle, TensorHandle};
use crate::translate::{Cast, FindAmax, Memory, Operand, Roles, run};
use crate::types::{Mode, RawStream};

fn rotate_and_cast(
    input: TensorHandle,
    output: Operand,
    matrix: TensorHandle,
    config: ConfigHandle,
    stream: RawStream,
) -> Result<()> {
    if output.parts.mode != Mode::NVFP4 {
        return Err(output.parts.mode.refuse(output.name, "the Hadamard transform is for NVFP4"));
    }
    Cast::new(input.named("input")?, output)
        .config(config)?
        .hadamard_matrix(matrix.named("hadamard_matrix")?)
        .run(stream)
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
        let pass = FindAmax { hadamard: Some(transposed_mask as u16), ..FindAmax::default() };
        pass.run(input.named("input")?, output.named("output")?, stream)
    }

    fn nvte_quantize_with_hadamard_transform | mxcast_quantize_with_hadamard_transform(
        input: TensorHandle,
        output: TensorHandle,
        matrix: TensorHandle,
        config: ConfigHandle,
        stream: RawStream,
    ) {
        rotate_and_cast(input, output.named("output")?, matrix, config, stream)
    }

    fn nvte_hadamard_transform_cast_fusion_columnwise | mxcast_hadamard_transform_cast_fusion_columnwise(
        input: TensorHandle,
        output: TensorHandle,
        matrix: TensorHandle,
        config: ConfigHandle,
        stream: RawStream,
    ) {
        rotate_and_cast(input, output.named("output")?.transposed(), matrix, config, stream)
    }
}
