//! Activations whose output is multiplied by a factor for each row.

use mxcast::Activation::{Srelu, Swiglu};

use crate::handles::{GroupHandle, TensorHandle};
use crate::translate::Cast;
use crate::types::RawStream;

/// Exports forward passes. A row gives the names, the kind of handle, any constants, the argument
/// that interleaves the gate if there is one, and the method of [`Cast`] that sets the activation.
macro_rules! forward {
    ($($($name:ident)|+ ($handle:ty $(, $constant:ident)* $(; $interleave:ident)?)
        => $method:ident $arguments:tt;)+) => {
        c_functions! {$(
            fn $($name)|+ (
                input: $handle, row_factors: TensorHandle, output: $handle,
                $($constant: f32,)* $($interleave: i64,)? stream: RawStream,
            ) {
                Cast::new(input.named("input")?, output.named("output")?)
                    .$method $arguments
                    $(.gate_interleave($interleave)?)?
                    .row_factors(Some(row_factors.named("row_factors")?), None)
                    .run(stream)
            }
        )+}
    };
}

/// Exports backward passes of single tensors, from rows like those of [`forward`].
macro_rules! backward {
    ($($($name:ident)|+ ($($constant:ident),* $(; $interleave:ident)?)
        => $method:ident $arguments:tt;)+) => {
        c_functions! {$(
            fn $($name)|+ (
                grad: TensorHandle, input: TensorHandle, row_factors: TensorHandle,
                output: TensorHandle, row_factors_grad: TensorHandle,
                $($constant: f32,)* $($interleave: i64,)? stream: RawStream,
            ) {
                let factors = Some(row_factors.named("row_factors")?);
                Cast::new(input.named("input")?, output.named("output")?)
                    .$method $arguments
                    $(.gate_interleave($interleave)?)?
                    .row_factors(factors, row_factors_grad.unless_null("row_factors_grad")?)
                    .grad(grad.named("grad")?)
                    .run(stream)
            }
        )+}
    };
}

forward! {
    nvte_scaled_srelu | mxcast_scaled_srelu(TensorHandle) => activation(Srelu);
    nvte_scaled_swiglu | mxcast_scaled_swiglu(TensorHandle; interleave) => activation(Swiglu);
    nvte_scaled_situglu | mxcast_scaled_situglu(TensorHandle, beta1, beta2; interleave)
        => situglu(beta1, beta2);
    nvte_scaled_clamped_swiglu
        | mxcast_scaled_clamped_swiglu(TensorHandle, limit, alpha, offset; interleave)
        => clamped_swiglu(limit, alpha, offset);
    nvte_group_scaled_swiglu | mxcast_group_scaled_swiglu(GroupHandle) => activation(Swiglu);
    nvte_group_scaled_clamped_swiglu
        | mxcast_group_scaled_clamped_swiglu(GroupHandle, limit, alpha, offset)
        => clamped_swiglu(limit, alpha, offset);
}

backward! {
    nvte_scaled_dsrelu | mxcast_scaled_dsrelu() => activation(Srelu);
    nvte_scaled_dswiglu | mxcast_scaled_dswiglu(; interleave) => activation(Swiglu);
    nvte_scaled_dsituglu | mxcast_scaled_dsituglu(beta1, beta2; interleave)
        => situglu(beta1, beta2);
    nvte_scaled_clamped_dswiglu | mxcast_scaled_clamped_dswiglu(limit, alpha, offset; interleave)
        => clamped_swiglu(limit, alpha, offset);
}
