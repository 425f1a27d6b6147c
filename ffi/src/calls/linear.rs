//! Products with quantized weights.

use crate::handles::{GroupHandle, TensorHandle};
use crate::translate::Product;
use crate::types::RawStream;

c_functions! {
    fn mxcast_linear(
        x: TensorHandle,
        w: TensorHandle,
        bias: TensorHandle,
        out: TensorHandle,
        stream: RawStream,
    ) {
        let (x, w, bias) = (x.named("x")?, w.named("w")?, bias.if_given("bias")?);
        Product { x, w, bias, group_sizes: None, out: out.named("out")? }.run(stream)
    }

    fn mxcast_group_linear(
        x: TensorHandle,
        w: GroupHandle,
        bias: TensorHandle,
        group_sizes: TensorHandle,
        out: TensorHandle,
        stream: RawStream,
    ) {
        let (x, w, bias) = (x.named("x")?, w.named("w")?, bias.if_given("bias")?);
        let group_sizes = Some(group_sizes.named("group_sizes")?);
        Product { x, w, bias, group_sizes, out: out.named("out")? }.run(stream)
    }
}
