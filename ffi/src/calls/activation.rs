//! Activations, forward and backward, with the cast that follows them.

use mxcast::Activation::{self, *};
use mxcast::{Error, Result};

use crate::handles::{ConfigHandle, GroupHandle, TensorHandle};
use crate::pointers::Text;
use crate::translate::Cast;
use crate::types::RawStream;

/// What clamped SwiGLU adds to its gate, before `_v2` made that an argument.
const FIRST_OFFSET: f32 = 1.0;

/// Exports forward passes. A row gives the names, the kind of handle, any constants, and the
/// method of [`Cast`] that sets the activation.
macro_rules! forward {
    ($($($name:ident)|+ ($handle:ty $(, $constant:ident)*) => $method:ident $arguments:tt;)+) => {
        c_functions! {$(
            fn $($name)|+ (input: $handle, output: $handle, $($constant: f32,)* stream: RawStream) {
                let mut cast = Cast::new(input.named("input")?, output.named("output")?);
                cast.$method $arguments.run(stream)
            }
        )+}
    };
}

/// Exports backward passes, from rows like those of [`forward`].
macro_rules! backward {
    ($($($name:ident)|+ ($handle:ty $(, $constant:ident)*) => $method:ident $arguments:tt;)+) => {
        c_functions! {$(
            fn $($name)|+ (
                grad: $handle, input: $handle, output: $handle, $($constant: f32,)* stream: RawStream,
            ) {
                let mut cast = Cast::new(input.named("input")?, output.named("output")?);
                cast.$method $arguments.grad(grad.named("grad")?).run(stream)
            }
        )+}
    };
}

/// Exports backward passes that also sum the columns.
macro_rules! backward_with_dbias {
    ($($($name:ident)|+ ($handle:ty) => $activation:ident;)+) => {
        c_functions! {$(
            fn $($name)|+ (
                grad: $handle, input: $handle, output: $handle, dbias: $handle,
                workspace: TensorHandle, stream: RawStream,
            ) {
                Cast::new(input.named("input")?, output.named("output")?)
                    .activation($activation)
                    .grad(grad.named("grad")?)
                    .dbias(dbias.named("dbias")?, workspace)
                    .run(stream)
            }
        )+}
    };
}

forward! {
    nvte_gelu | mxcast_gelu(TensorHandle) => activation(Gelu);
    nvte_silu | mxcast_silu(TensorHandle) => activation(Silu);
    nvte_relu | mxcast_relu(TensorHandle) => activation(Relu);
    nvte_qgelu | mxcast_qgelu(TensorHandle) => activation(Qgelu);
    nvte_srelu | mxcast_srelu(TensorHandle) => activation(Srelu);
    nvte_glu | mxcast_glu(TensorHandle) => activation(Glu);
    nvte_geglu | mxcast_geglu(TensorHandle) => activation(Geglu);
    nvte_swiglu | mxcast_swiglu(TensorHandle) => activation(Swiglu);
    nvte_reglu | mxcast_reglu(TensorHandle) => activation(Reglu);
    nvte_qgeglu | mxcast_qgeglu(TensorHandle) => activation(Qgeglu);
    nvte_sreglu | mxcast_sreglu(TensorHandle) => activation(Sreglu);
    nvte_situglu | mxcast_situglu(TensorHandle, beta1, beta2) => situglu(beta1, beta2);
    nvte_clamped_swiglu | mxcast_clamped_swiglu(TensorHandle, limit, alpha)
        => clamped_swiglu(limit, alpha, FIRST_OFFSET);
    nvte_clamped_swiglu_v2 | mxcast_clamped_swiglu_v2(TensorHandle, limit, alpha, offset)
        => clamped_swiglu(limit, alpha, offset);
    nvte_group_gelu | mxcast_group_gelu(GroupHandle) => activation(Gelu);
    nvte_group_silu | mxcast_group_silu(GroupHandle) => activation(Silu);
    nvte_group_relu | mxcast_group_relu(GroupHandle) => activation(Relu);
    nvte_group_qgelu | mxcast_group_qgelu(GroupHandle) => activation(Qgelu);
    nvte_group_srelu | mxcast_group_srelu(GroupHandle) => activation(Srelu);
}

backward! {
    nvte_dgelu | mxcast_dgelu(TensorHandle) => activation(Gelu);
    nvte_dsilu | mxcast_dsilu(TensorHandle) => activation(Silu);
    nvte_drelu | mxcast_drelu(TensorHandle) => activation(Relu);
    nvte_dqgelu | mxcast_dqgelu(TensorHandle) => activation(Qgelu);
    nvte_dsrelu | mxcast_dsrelu(TensorHandle) => activation(Srelu);
    nvte_dglu | mxcast_dglu(TensorHandle) => activation(Glu);
    nvte_dgeglu | mxcast_dgeglu(TensorHandle) => activation(Geglu);
    nvte_dswiglu | mxcast_dswiglu(TensorHandle) => activation(Swiglu);
    nvte_dreglu | mxcast_dreglu(TensorHandle) => activation(Reglu);
    nvte_dqgeglu | mxcast_dqgeglu(TensorHandle) => activation(Qgeglu);
    nvte_dsreglu | mxcast_dsreglu(TensorHandle) => activation(Sreglu);
    nvte_dsituglu | mxcast_dsituglu(TensorHandle, beta1, beta2) => situglu(beta1, beta2);
    nvte_clamped_dswiglu | mxcast_clamped_dswiglu(TensorHandle, limit, alpha)
        => clamped_swiglu(limit, alpha, FIRST_OFFSET);
    nvte_clamped_dswiglu_v2 | mxcast_clamped_dswiglu_v2(TensorHandle, limit, alpha, offset)
        => clamped_swiglu(limit, alpha, offset);
    nvte_group_dgelu | mxcast_group_dgelu(GroupHandle) => activation(Gelu);
    nvte_group_dsilu | mxcast_group_dsilu(GroupHandle) => activation(Silu);
    nvte_group_drelu | mxcast_group_drelu(GroupHandle) => activation(Relu);
    nvte_group_dqgelu | mxcast_group_dqgelu(GroupHandle) => activation(Qgelu);
    nvte_group_dsrelu | mxcast_group_dsrelu(GroupHandle) => activation(Srelu);
}

backward_with_dbias! {
    nvte_quantize_dbias_dgelu | mxcast_quantize_dbias_dgelu(TensorHandle) => Gelu;
    nvte_quantize_dbias_dsilu | mxcast_quantize_dbias_dsilu(TensorHandle) => Silu;
    nvte_quantize_dbias_drelu | mxcast_quantize_dbias_drelu(TensorHandle) => Relu;
    nvte_quantize_dbias_dqgelu | mxcast_quantize_dbias_dqgelu(TensorHandle) => Qgelu;
    nvte_quantize_dbias_dsrelu | mxcast_quantize_dbias_dsrelu(TensorHandle) => Srelu;
    nvte_group_quantize_dbias_dgelu | mxcast_group_quantize_dbias_dgelu(GroupHandle) => Gelu;
    nvte_group_quantize_dbias_dsilu | mxcast_group_quantize_dbias_dsilu(GroupHandle) => Silu;
    nvte_group_quantize_dbias_drelu | mxcast_group_quantize_dbias_drelu(GroupHandle) => Relu;
    nvte_group_quantize_dbias_dqgelu | mxcast_group_quantize_dbias_dqgelu(GroupHandle) => Qgelu;
    nvte_group_quantize_dbias_dsrelu | mxcast_group_quantize_dbias_dsrelu(GroupHandle) => Srelu;
}

fn by_name(activation: Text) -> Result<Option<Activation>> {
    activation.optional("activation")?.map(str::parse).transpose()
}

/// Exports the passes that take any activation by name, and a config, over one kind of handle.
macro_rules! general {
    ($handle:ty, $forward:ident, $backward:ident) => {
        c_functions! {
            fn $forward(
                activation: Text,
                input: $handle,
                output: $handle,
                config: ConfigHandle,
                stream: RawStream,
            ) {
                Cast::new(input.named("input")?, output.named("output")?)
                    .config(config)?
                    .activation(by_name(activation)?)
                    .run(stream)
            }

            fn $backward(
                activation: Text,
                grad: $handle,
                input: $handle,
                output: $handle,
                dbias: $handle,
                workspace: TensorHandle,
                config: ConfigHandle,
                stream: RawStream,
            ) {
                let (activation, grad) = (by_name(activation)?, grad.named("grad")?);
                let values = match activation {
                    Some(_) => input.named("input")?,
                    None if input.is_null() => grad,
                    None => return Err(Error::conflict("input", "a null activation", "nothing would read it")),
                };
                let mut cast = Cast::new(values, output.named("output")?);
                cast.config(config)?.activation(activation);
                if activation.is_some() {
                    cast.grad(grad);
                }
                if !dbias.is_null() {
                    cast.dbias(dbias.named("dbias")?, workspace);
                }
                cast.run(stream)
            }
        }
    };
}

general!(TensorHandle, mxcast_forward, mxcast_backward);
general!(GroupHandle, mxcast_group_forward, mxcast_group_backward);
