//! The arguments of a norm.

use mxcast::Result;
use mxcast_core::NormKind;
use mxcast_core::request::Norm;

use super::{Memory, Operand};

/// A norm as C gives it. But for the last, the fields are those of the core's [`Norm`].
#[derive(Clone, Copy)]
pub struct NormOperands {
    pub kind: NormKind,
    pub weight: Operand,
    pub bias: Option<Operand>,
    pub zero_centered: bool,
    pub eps: f32,
    pub residual: Option<Operand>,
    pub residual_out: Option<Operand>,
    pub mean: Option<Operand>,
    pub rstd: Operand,
    /// Whether compact MXFP8 scales lie as TransformerEngine's norms leave them: with no padding
    /// between their rows, even in a buffer that is labelled as padded.
    pub packs_scales: bool,
}

impl NormOperands {
    /// The norm of an input with so many `rows`.
    pub fn views(&self, rows: usize, memory: &mut Memory) -> Result<Norm<'_>> {
        let mut norm =
            Norm::new(self.kind, self.weight.values(memory)?, self.rstd.per_row(rows, memory)?);
        (norm.zero_centered, norm.eps) = (self.zero_centered, self.eps);
        norm.bias = Operand::values_of(&self.bias, memory)?;
        norm.residual = Operand::values_of(&self.residual, memory)?;
        norm.residual_out = Operand::values_of(&self.residual_out, memory)?;
        norm.mean = self.mean.as_ref().map(|mean| mean.per_row(rows, memory)).transpose()?;
        Ok(norm)
    }
}
