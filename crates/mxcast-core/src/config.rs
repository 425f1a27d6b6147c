//! What selects a kernel. Shapes, pointers, seeds, masks and constants are not here: they are
//! arguments of the kernel.

use crate::linear::LinearConfig;
use crate::{Activation, Direction, ErrorMetric, Float, Format, ScaleRounding, ScaleType};

/// The identity of the kernel that runs a [`Job`](crate::job::Job) of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "each variant is documented at its job")]
pub enum KernelConfig {
    Pass(PassConfig),
    Decode(DecodeConfig),
    Linear(LinearConfig),
    Relayout,
    SumBias,
    Clear,
    Upload,
    Gather,
    Offsets,
}

/// The stages of one pass over an input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PassConfig {
    /// The type of the input.
    pub dtype: Float,
    /// The fused activation.
    pub activation: Option<Activation>,
    /// Whether the activation's derivative is taken. False without an activation.
    pub backward: bool,
    /// Whether the input is a group of matrices.
    pub grouped: bool,
    /// Whether partial column sums are written.
    pub dbias: bool,
    /// Whether the amax of the values is accumulated.
    pub amax: bool,
    /// Where the values go.
    pub epilogue: EpilogueConfig,
}

/// The kind of a [`Epilogue`](crate::job::Epilogue).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "each variant is documented at its epilogue")]
pub enum EpilogueConfig {
    Nothing,
    Blocks(Scheme),
    Values(Float),
    RotatedValues,
    RotatedAmax,
    LineAmax { rows: bool, columns: bool },
}

/// A legal [`Recipe`](crate::Recipe), with its defaults resolved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the fields are documented at the recipe")]
pub struct Scheme {
    pub format: Format,
    pub rowwise: bool,
    pub columnwise: bool,
    pub swizzle: bool,
    pub block_2d: bool,
    /// `Up` for NVFP4, which does not use it.
    pub scale_rounding: ScaleRounding,
    pub scale_type: ScaleType,
    pub four_over_six: Option<ErrorMetric>,
    pub four_over_six_fast: bool,
    pub row_scaled: bool,
    pub hadamard: bool,
    /// Whether elements are rounded stochastically.
    pub stochastic: bool,
}

/// What a dequantize reads and writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DecodeConfig {
    /// The format that is read.
    pub format: Format,
    /// The type of its scales.
    pub scale_type: ScaleType,
    /// The copy that is read.
    pub direction: Direction,
    /// Whether its scales are swizzled.
    pub swizzle: bool,
    /// Whether each line has its own amax.
    pub row_scaled: bool,
    /// Whether it went through the Hadamard transform, which is undone. Only columnwise NVFP4 can.
    pub rotated: bool,
    /// Whether it is a group of matrices.
    pub grouped: bool,
    /// The type that is written.
    pub dtype: Float,
}
