//! What selects a kernel. Shapes, pointers, seeds, masks and constants are not here: they are
//! arguments of the kernel.

use crate::layout::Packing;
use crate::linear::LinearConfig;
use crate::norm::NormConfig;
use crate::{Activation, Direction, ErrorMetric, Float, Format, ScaleRounding, ScaleType};

/// The identity of the kernel that runs a [`Job`](crate::job::Job) of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "each variant is documented at its job")]
pub enum KernelConfig {
    Pass(PassConfig),
    Decode(DecodeConfig),
    Linear(LinearConfig),
    Relayout { ragged: bool },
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
    /// Whether a gated activation's two inputs alternate along a row.
    pub interleaved: bool,
    /// What else is done to the input. Only factors go with an activation.
    pub transform: Option<TransformConfig>,
    /// Whether the input is a group of matrices.
    pub grouped: bool,
    /// Whether that group is [ragged](crate::groups::Extent::is_ragged).
    pub ragged: bool,
    /// Whether partial column sums are written.
    pub dbias: bool,
    /// Whether the amax of the values is accumulated.
    pub amax: bool,
    /// See [`Pass::finds_amax`](crate::job::Pass::finds_amax). It excludes `dbias` and `amax`.
    pub finds_amax: bool,
    /// Where the values go.
    pub epilogue: EpilogueConfig,
}

impl PassConfig {
    /// A pass that feeds one matrix, as it is, to `epilogue`.
    pub const fn new(dtype: Float, epilogue: EpilogueConfig) -> Self {
        Self {
            dtype,
            activation: None,
            backward: false,
            interleaved: false,
            transform: None,
            grouped: false,
            ragged: false,
            dbias: false,
            amax: false,
            finds_amax: false,
            epilogue,
        }
    }

    /// Whether what becomes of a value depends on its row alone.
    #[inline]
    pub fn stays_in_rows(&self) -> bool {
        !self.dbias
            && match self.epilogue {
                EpilogueConfig::Nothing | EpilogueConfig::Values(_) => true,
                EpilogueConfig::Blocks(scheme) => !scheme.columnwise && !scheme.block_2d,
                _ => false,
            }
    }
}

/// The kind of a [`Transform`](crate::job::Transform).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "each variant is documented at its transform")]
pub enum TransformConfig {
    Factors { gradient: bool },
    Norm(NormConfig),
    Decode(Format),
}

impl TransformConfig {
    /// Whether it adds up each row, and stores the result.
    #[inline]
    pub fn reduces_rows(self) -> bool {
        matches!(
            self,
            Self::Factors { gradient: true } | Self::Norm(NormConfig { measures: true, .. })
        )
    }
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
    /// False for the FP4 formats, which have no choice.
    pub transpose: bool,
    pub search: bool,
    /// Whether the search weights the columns of the rowwise copy.
    pub importance: bool,
}

impl Scheme {
    /// What says where each element and compact scale is.
    #[inline]
    pub fn packing(&self) -> Packing {
        Packing { format: self.format, transpose: self.transpose }
    }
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
    /// Whether it is columnwise FP8 that is stored transposed.
    pub transpose: bool,
    /// Whether it is a group of matrices.
    pub grouped: bool,
    /// Whether that group is [ragged](crate::groups::Extent::is_ragged).
    pub ragged: bool,
    /// The type that is written.
    pub dtype: Float,
}

impl DecodeConfig {
    /// What says where each element and compact scale is.
    #[inline]
    pub fn packing(&self) -> Packing {
        Packing { format: self.format, transpose: self.transpose }
    }
}
