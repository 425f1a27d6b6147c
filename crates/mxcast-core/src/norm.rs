//! The norms that can be fused into a pass.

use crate::Float;
use crate::job::Matrix;

named_enum! {
    /// How a row is normalised.
    #[non_exhaustive]
    NormKind as "norm" {
        /// RMSNorm: divided by the root of its mean square.
        Rms = "rms",
        /// LayerNorm: less its mean, and divided by its standard deviation.
        Layer = "layer",
    }
}

/// What selects a norm's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NormConfig {
    /// The kind.
    pub kind: NormKind,
    /// The type of the weight and the bias.
    pub weight_dtype: Float,
    /// Whether a bias is added.
    pub bias: bool,
    /// Whether 1 is added to the weight.
    pub zero_centered: bool,
    /// Whether the pass writes the statistics, and the sum with the residual. Otherwise an earlier
    /// job has, and this one reads them.
    pub measures: bool,
    /// Whether it has a [`Residual`].
    pub residual: bool,
}

/// Normalises each row `s`, into `((s - mean) * rstd) * weight + bias`.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    /// Its options.
    pub config: NormConfig,
    /// One for each column; aligned.
    pub weight: *const u8,
    /// Likewise, or null.
    pub bias: *const u8,
    /// One for each row: `1 / sqrt(variance + eps)`.
    pub rstd: *mut f32,
    /// One for each row, or null for RMSNorm, which takes it as zero.
    pub mean: *mut f32,
    /// See `rstd`.
    pub eps: f32,
    /// Only in a pass that measures.
    pub residual: Option<Residual>,
}

/// Makes the rows `input + addend`, rounded to their type.
#[derive(Clone, Copy, Debug)]
pub struct Residual {
    /// What is added.
    pub addend: Matrix,
    /// Receives the rows, contiguously. It may be `addend` itself.
    pub sum: *mut u8,
}

impl Residual {
    /// Whether the sum replaces what is added, so that the job must not run twice.
    pub fn is_in_place(&self) -> bool {
        self.addend.data == self.sum
    }
}
