//! RMSNorm and LayerNorm, with the cast that follows them.

use std::ffi::c_int;

use mxcast::Result;
use mxcast_core::NormKind;

use crate::handles::{ConfigHandle, Slot, TensorHandle};
use crate::pointers::Text;
use crate::translate::{Cast, NormOperands};
use crate::types::{RawStream, TypeCode};

/// Answers a call that only asks for its workspace, and says whether this was one.
///
/// A norm needs no workspace, but an empty one is how TransformerEngine's callers ask. So the
/// answer is one byte, which makes their second call differ from the first.
fn answers_query(workspace: TensorHandle) -> Result<bool> {
    let buffer = workspace.named("workspace")?.buffer(Slot::RowwiseData);
    let is_query = buffer.data.is_null() || buffer.shape.len() == 0;
    if is_query {
        // SAFETY: the caller lets this call change the workspace, and it reads no tensor again.
        unsafe { workspace.get_mut("workspace")? }.describe_workspace(TypeCode::U8, &[1]);
    }
    Ok(is_query)
}

/// TransformerEngine's norm, with no bias, residual or mean.
fn plain(
    kind: NormKind,
    weight: TensorHandle,
    zero_centered: bool,
    eps: f32,
    rstd: TensorHandle,
) -> Result<NormOperands> {
    Ok(NormOperands {
        kind,
        weight: weight.named("weight")?,
        bias: None,
        zero_centered,
        eps,
        residual: None,
        residual_out: None,
        mean: None,
        rstd: rstd.named("rstd")?,
        packs_scales: true,
    })
}

c_functions! {
    fn nvte_rmsnorm_fwd | mxcast_rmsnorm_fwd(
        input: TensorHandle,
        weight: TensorHandle,
        eps: f32,
        output: TensorHandle,
        rstd: TensorHandle,
        workspace: TensorHandle,
        _multiprocessors: c_int,
        zero_centered: bool,
        stream: RawStream,
    ) {
        if answers_query(workspace)? {
            return Ok(());
        }
        let norm = plain(NormKind::Rms, weight, zero_centered, eps, rstd)?;
        Cast::new(input.named("input")?, output.named("output")?).norm(norm).run(stream)
    }

    fn nvte_layernorm_fwd | mxcast_layernorm_fwd(
        input: TensorHandle,
        weight: TensorHandle,
        bias: TensorHandle,
        eps: f32,
        output: TensorHandle,
        mean: TensorHandle,
        rstd: TensorHandle,
        workspace: TensorHandle,
        _multiprocessors: c_int,
        zero_centered: bool,
        stream: RawStream,
    ) {
        if answers_query(workspace)? {
            return Ok(());
        }
        let norm = NormOperands {
            bias: bias.unless_null("bias")?,
            mean: Some(mean.named("mean")?),
            ..plain(NormKind::Layer, weight, zero_centered, eps, rstd)?
        };
        Cast::new(input.named("input")?, output.named("output")?).norm(norm).run(stream)
    }

    fn mxcast_norm(
        kind: Text,
        input: TensorHandle,
        residual: TensorHandle,
        weight: TensorHandle,
        bias: TensorHandle,
        eps: f32,
        zero_centered: c_int,
        output: TensorHandle,
        residual_out: TensorHandle,
        mean: TensorHandle,
        rstd: TensorHandle,
        config: ConfigHandle,
        stream: RawStream,
    ) {
        let norm = NormOperands {
            bias: bias.unless_null("bias")?,
            residual: residual.unless_null("residual")?,
            residual_out: residual_out.unless_null("residual_out")?,
            mean: mean.unless_null("mean")?,
            packs_scales: false,
            ..plain(kind.get("norm")?.parse()?, weight, zero_centered != 0, eps, rstd)?
        };
        Cast::new(input.named("input")?, output.named("output")?)
            .config(config)?
            .norm(norm)
            .run(stream)
    }
}

/// In TransformerEngine this switches a rounding in cuDNN's norms alone, and mxcast runs none.
#[unsafe(no_mangle)]
extern "C" fn nvte_enable_zero_centered_gamma_in_weight_dtype(_enabled: bool) {}
