//! What a call can add up along each row: a norm's statistics, or the gradient of row factors.

use std::ptr;

use super::Input;
use super::operands::{Access, Operands, required};
use crate::job::{Matrix, Source, Transform};
use crate::norm::{self, NormConfig, Residual};
use crate::{Checked, NormKind, Refusal, Tensor};

/// Normalises each row of a call's input, before it is cast or stored.
///
/// With `s = x + residual`, rounded to the type of `x`, the values are
/// `(s - mean) * rstd * weight + bias`. A cast rounds them to that type too, as if they were stored.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Norm<'a> {
    /// RMSNorm or LayerNorm.
    pub kind: NormKind,
    /// One float32, float16 or bfloat16 for each column.
    pub weight: Tensor<'a>,
    /// One for each column, of the weight's type.
    pub bias: Option<Tensor<'a>>,
    /// Multiply by `1 + weight` instead.
    pub zero_centered: bool,
    /// Added to the variance. The default is 1e-6.
    pub eps: f32,
    /// Added to `x` first. It has the type, rows and columns of `x`.
    pub residual: Option<Tensor<'a>>,
    /// Receives that sum, and is needed with a residual. It may be `residual` itself.
    pub residual_out: Option<Tensor<'a>>,
    /// Receives one float32 for each row: `1 / sqrt(variance + eps)`.
    pub rstd: Tensor<'a>,
    /// Receives one float32 for each row. LayerNorm needs it, and RMSNorm has none.
    pub mean: Option<Tensor<'a>>,
}

impl<'a> Norm<'a> {
    /// A norm with no bias and no residual. LayerNorm still needs its [`mean`](Self::mean).
    pub fn new(kind: NormKind, weight: Tensor<'a>, rstd: Tensor<'a>) -> Self {
        Self {
            kind,
            weight,
            bias: None,
            zero_centered: false,
            eps: 1e-6,
            residual: None,
            residual_out: None,
            rstd,
            mean: None,
        }
    }

    fn check(&self, input: &Input) -> Checked {
        let other = match input {
            Input { activation: Some(_), .. } => Some("activation"),
            Input { row_factors: Some(_), .. } => Some("row_factors"),
            Input { groups: Some(_), .. } => Some("group_sizes"),
            _ => None,
        };
        if let Some(other) = other {
            return Err(Refusal::conflict("norm", other, "a norm takes one plain matrix"));
        }
        if input.x.matrix().1 == 0 {
            return Err(Refusal::shape("x", input.x.shape(), "a norm needs at least one column"));
        }
        if !(self.eps >= 0.0 && self.eps.is_finite()) {
            return Err(Refusal::value("eps", self.eps, "it must be finite, and zero or more"));
        }
        match self.kind {
            NormKind::Layer => required("mean", &self.mean, "norm layer").map(drop),
            NormKind::Rms if self.mean.is_some() => {
                Err(Refusal::conflict("mean", "`norm` rms", "only a layer norm has one"))
            }
            NormKind::Rms => Ok(()),
        }
    }

    fn claim(&self, input: &Input, operands: &mut Operands) -> Checked<Transform> {
        self.check(input)?;
        let (rows, cols) = input.x.matrix();
        let weight = operands.any_floats("weight", &self.weight, cols, Access::Read)?;
        let bias = match &self.bias {
            Some(bias) => operands.array("bias", bias, weight.dtype.dtype(), cols, Access::Read)?,
            None => ptr::null_mut(),
        };
        Ok(Transform::Norm(norm::Norm {
            config: NormConfig {
                kind: self.kind,
                weight_dtype: weight.dtype,
                bias: self.bias.is_some(),
                zero_centered: self.zero_centered,
                measures: true,
                residual: self.residual.is_some(),
            },
            weight: weight.data,
            bias,
            rstd: operands.floats("rstd", &Some(self.rstd), rows, Access::Write)?,
            mean: operands.floats("mean", &self.mean, rows, Access::Write)?,
            eps: self.eps,
            residual: self.residual(input, operands)?,
        }))
    }

    fn residual(&self, input: &Input, operands: &mut Operands) -> Checked<Option<Residual>> {
        if self.residual.is_none() && self.residual_out.is_none() {
            return Ok(None);
        }
        let addend = required("residual", &self.residual, "residual_out")?;
        let out = required("residual_out", &self.residual_out, "residual")?;
        for (name, tensor) in [("residual", addend), ("residual_out", out)] {
            if tensor.dtype() != input.x.dtype() {
                let rule = format_args!("it must be that of `x`, {}", input.x.dtype());
                return Err(Refusal::dtype(name, tensor.dtype(), rule));
            }
            if tensor.matrix() != input.x.matrix() {
                let rule = format_args!("it must be that of `x`, {:?}", input.x.shape());
                return Err(Refusal::shape(name, tensor.shape(), rule));
            }
        }
        let sum = operands.claim("residual_out", out, Access::Write)?;
        let is_in_place = addend.data() == out.data()
            && addend.device() == out.device()
            && addend.is_contiguous();
        let addend = match is_in_place {
            true => Matrix { data: sum, stride: out.matrix().1 },
            false => input.rows_of("residual", addend, operands)?,
        };
        Ok(Some(Residual { addend, sum }))
    }
}

/// Adds a request's `norm` and `row_factors_grad` to the `source` of its `input`.
#[inline(always)]
pub(super) fn attach(
    norm: &Option<Norm>,
    row_factors_grad: &Option<Tensor>,
    input: &Input,
    source: &mut Source,
    operands: &mut Operands,
) -> Checked {
    if let Some(norm) = norm {
        if let Some(Transform::Decode { .. }) = source.transform {
            return Err(Refusal::conflict("norm", "a quantized `x`", "it is only decoded"));
        }
        source.transform = Some(norm.claim(input, operands)?);
    }
    let Some(output) = row_factors_grad else { return Ok(()) };
    required("grad", &input.grad, "row_factors_grad")?;
    required("row_factors", &input.row_factors, "row_factors_grad")?;
    if let Some(Transform::Factors { gradient, .. }) = &mut source.transform {
        let rows = source.extent.rows;
        *gradient = Some(operands.any_floats("row_factors_grad", output, rows, Access::Write)?);
    }
    Ok(())
}
