//! The product with a quantized weight, into a new vector on the CPU.

use mxcast_core::request::{Linear, LinearInput, QuantizedView};
use mxcast_core::{Error, Result, Scalar, Stream, Tensor};

use crate::dispatch::run;
use crate::quantized::Quantized;

/// `x @ w.T + bias` in row-major order, for an `x` of `[..., K]` and a `w` of `[N, K]`.
///
/// `x` is a [`Tensor`] of `T` on the CPU, or a [`Quantized`]. The weight is never widened.
///
/// ```
/// use mxcast::{Format, Tensor};
///
/// let weights: Vec<f32> = [[1.0; 32], [-0.5; 32]].concat();
/// let w = mxcast::quantize(Tensor::new(&weights, &[2, 32])?, Format::Mxfp4)?;
/// let x = Tensor::new(&[2.0_f32; 32], &[1, 32])?;
/// assert_eq!(mxcast::linear(x, &w, Some(&[0.0_f32, 1.0]))?, [64.0, -31.0]);
/// # Ok::<(), mxcast::Error>(())
/// ```
///
/// For experts, a GPU or an output of your own, pass a [`Linear`] to [`run`].
pub fn linear<'a, T: Scalar>(
    x: impl Into<LinearInput<'a>>,
    w: &Quantized,
    bias: Option<&[T]>,
) -> Result<Vec<T>> {
    let x = x.into();
    let tokens = x.shape().iter().rev().skip(1).product();
    let shape = [tokens, w.shape().first().copied().unwrap_or(0)];
    let mut values = Vec::new();
    let len = shape[0].saturating_mul(shape[1]);
    values.try_reserve_exact(len).map_err(|_| {
        Error::Unavailable(format!("out of memory: the product has shape {shape:?}"))
    })?;
    values.resize(len, T::default());
    let bias_shape = [bias.map_or(0, <[T]>::len)];
    let mut request = Linear::new(x, w, Tensor::new_mut(&mut values, &shape)?);
    request.bias = bias.map(|bias| Tensor::new(bias, &bias_shape)).transpose()?;
    run(&request, Stream::DEFAULT)?;
    Ok(values)
}

impl<'a> From<&'a Quantized> for QuantizedView<'a> {
    fn from(q: &'a Quantized) -> Self {
        Self::new(q.buffers(), q.recipe(), q.shape())
    }
}

impl<'a> From<&'a Quantized> for LinearInput<'a> {
    fn from(q: &'a Quantized) -> Self {
        QuantizedView::from(q).into()
    }
}
