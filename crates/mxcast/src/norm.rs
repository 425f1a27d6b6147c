//! A norm and its cast, into new memory on the CPU.

use mxcast_core::request::{Norm, Quantize};
use mxcast_core::{NormKind, Recipe, Result, Stream, Tensor};

use crate::dispatch::run;
use crate::quantized::Quantized;

/// The result of [`quantize_norm`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Normalized {
    /// The normalised values.
    pub q: Quantized,
    /// One for each row: `1 / sqrt(variance + eps)`.
    pub rstd: Vec<f32>,
    /// One for each row of a LayerNorm; empty for RMSNorm.
    pub mean: Vec<f32>,
}

/// Normalises each row of `x`, which is on the CPU, and casts the result.
///
/// ```
/// use mxcast::{Format, NormKind, Tensor};
///
/// let (x, weight) = (Tensor::new(&[4.0_f32; 64], &[2, 32])?, Tensor::new(&[3.0_f32; 32], &[32])?);
/// let result = mxcast::quantize_norm(x, NormKind::Rms, weight, None, 0.0, Format::Mxfp8)?;
/// assert_eq!(result.rstd, [0.25; 2]);
/// assert_eq!(mxcast::dequantize::<f32>(&result.q)?, [3.0; 64]);
/// # Ok::<(), mxcast::Error>(())
/// ```
///
/// For a residual, a zero-centred weight or a GPU, pass a [`Quantize`] with a [`Norm`] to [`run`]:
///
/// ```
/// use mxcast::{Format, Norm, NormKind, Quantize, Quantized, Stream, Tensor};
///
/// let (x, weight) = (Tensor::new(&[1.0_f32; 32], &[1, 32])?, Tensor::new(&[1.0_f32; 32], &[32])?);
/// let (mut hidden, mut rstd) = ([7.0_f32; 32], [0.0_f32]);
/// let mut norm = Norm::new(NormKind::Rms, weight, Tensor::new_mut(&mut rstd, &[1])?);
/// let residual = Some(Tensor::new_mut(&mut hidden, &[1, 32])?);
/// (norm.residual, norm.residual_out, norm.eps) = (residual, residual, 0.0);
///
/// let mut q = Quantized::zeros(x.shape(), Format::Nvfp4)?;
/// let mut request = Quantize::new(x, q.recipe(), q.buffers_mut());
/// request.norm = Some(norm);
/// mxcast::run(&request, Stream::DEFAULT)?;
/// assert_eq!((hidden, rstd), ([8.0; 32], [0.125]));
/// # Ok::<(), mxcast::Error>(())
/// ```
pub fn quantize_norm(
    x: Tensor,
    kind: NormKind,
    weight: Tensor,
    bias: Option<Tensor>,
    eps: f32,
    recipe: impl Into<Recipe>,
) -> Result<Normalized> {
    let mut q = Quantized::for_input(&x.into(), recipe.into(), "quantize_norm")?;
    // A norm of no columns is refused, however many rows it has.
    let rows = [if x.is_empty() { 0 } else { x.matrix().0 }];
    let has_mean = kind == NormKind::Layer;
    let (mut rstd, mut mean) = (vec![0.0; rows[0]], vec![0.0; if has_mean { rows[0] } else { 0 }]);
    let mut norm = Norm::new(kind, weight, Tensor::new_mut(&mut rstd, &rows)?);
    norm.mean = has_mean.then(|| Tensor::new_mut(&mut mean, &rows)).transpose()?;
    (norm.bias, norm.eps) = (bias, eps);
    let mut request = Quantize::new(x, q.recipe(), q.buffers_mut());
    request.norm = Some(norm);
    run(&request, Stream::DEFAULT)?;
    Ok(Normalized { q, rstd, mean })
}
