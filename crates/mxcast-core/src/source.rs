//! What a pass reads, and how that becomes its values.

use crate::config::TransformConfig;
use crate::groups::{Extent, Member};
use crate::norm::{Norm, NormConfig, Residual};
use crate::{Activation, ActivationParameters, Float, Format};

/// Rows in memory.
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    /// The first element.
    pub data: *const u8,
    /// The elements from one row to the next.
    pub stride: usize,
}

impl Matrix {
    /// The rows of one member, whose elements have type `dtype`.
    pub fn of_member(&self, extent: &Extent, member: &Member, dtype: Float) -> Self {
        let (first, stride) = match extent.cols_vary() {
            true => (member.first_element, member.cols),
            false => (member.first_row * self.stride, self.stride),
        };
        Self { data: self.data.wrapping_add(first * dtype.bytes()), stride }
    }
}

/// A matrix of values, computed from the input on the fly.
///
/// | Activation | `grad` | Columns of `input` | Value |
/// |---|---|---|---|
/// | none | | `cols` | `x` |
/// | plain | | `cols` | `f(x)` |
/// | plain | `cols` wide | `cols` | `grad f'(x)` |
/// | gated | | `2 cols` | `f(x) u(g)` |
/// | gated | `cols / 2` wide | `cols` | `f'(x) grad u(g)`, then `u'(g) f(x) grad` |
#[derive(Clone, Copy, Debug)]
pub struct Source {
    /// The shape of the values. Columns do not vary under a gated activation.
    pub extent: Extent,
    /// The type of `input` and `grad`; float32 if the input is decoded.
    pub dtype: Float,
    /// The input of the activation, or the values themselves.
    pub input: Matrix,
    /// The gradient of the activation's output, for a backward pass.
    pub grad: Option<Matrix>,
    /// The fused activation.
    pub activation: Option<Activation>,
    /// Its constants.
    pub parameters: ActivationParameters,
    /// If not zero, a gated activation's `x` and `g` take turns along a row, this many columns at a
    /// time, and so do their gradients. It is a multiple of 32 that divides the width of each.
    pub gate_interleave: usize,
    /// What else is done to the input. Columns do not vary under any.
    pub transform: Option<Transform>,
}

/// A step of a [`Source`] that differs from row to row. Rows count through the whole of a group.
#[derive(Clone, Copy, Debug)]
pub enum Transform {
    /// Multiplies the values by one factor a row. A backward pass multiplies `grad` instead.
    Factors {
        /// The factors.
        values: Floats,
        /// In a backward pass, receives each row's sum of `grad` times the activation's output.
        gradient: Option<Floats>,
    },
    /// Normalises the rows of one matrix.
    Norm(Norm),
    /// Takes the input as the elements of rowwise MXFP8, with these compact scales.
    #[allow(missing_docs, reason = "the variant describes its fields")]
    Decode { format: Format, scales: Matrix },
}

/// An aligned array of any of the unquantized types.
#[derive(Clone, Copy, Debug)]
pub struct Floats {
    /// The first element.
    pub data: *mut u8,
    /// Its type.
    pub dtype: Float,
}

impl Transform {
    /// What selects its code.
    #[inline]
    pub fn config(&self) -> TransformConfig {
        match *self {
            Self::Factors { gradient, .. } => {
                TransformConfig::Factors { gradient: gradient.is_some() }
            }
            Self::Norm(Norm { config, .. }) => TransformConfig::Norm(config),
            Self::Decode { format, .. } => TransformConfig::Decode(format),
        }
    }
}

impl Source {
    /// Whether the pass adds up each row, for a norm's statistics or the gradient of factors. In a
    /// plan, such a pass [stays in rows](crate::config::PassConfig::stays_in_rows).
    #[inline]
    pub fn reduces_rows(&self) -> bool {
        self.transform.as_ref().is_some_and(|transform| transform.config().reduces_rows())
    }

    /// The same values, for a pass that follows the one that reduced the rows.
    pub fn once_reduced(mut self) -> Self {
        match &mut self.transform {
            Some(Transform::Factors { gradient, .. }) => *gradient = None,
            Some(Transform::Norm(norm)) => {
                norm.config = NormConfig { measures: false, residual: false, ..norm.config };
                if let Some(Residual { sum, .. }) = norm.residual.take() {
                    self.input = Matrix { data: sum, stride: self.extent.cols };
                }
            }
            Some(Transform::Decode { .. }) | None => {}
        }
        self
    }

    /// The columns of `input` that hold a gated activation's `x` and `g`, for column `col` of its
    /// output, which is `width` wide. A backward pass puts their gradients in the same columns.
    #[inline]
    pub fn gate_columns(&self, col: usize, width: usize) -> [usize; 2] {
        match self.gate_interleave {
            0 => [col, width + col],
            turn => [0, turn].map(|offset| col + col / turn * turn + offset),
        }
    }

    /// The rows that one partial column sum covers.
    pub fn chunk_rows(&self) -> usize {
        chunk_rows(self.activation.filter(|_| self.grad.is_some()), self.extent.split.is_some())
    }
}

/// The rows that one partial column sum covers, in a pass that takes this activation's derivative.
/// These are TransformerEngine's numbers for the calls that it has; registered kernels count on them.
pub const fn chunk_rows(derivative: Option<Activation>, grouped: bool) -> usize {
    match derivative {
        Some(activation) if !grouped || activation.is_gated() => 64,
        _ => 128,
    }
}
