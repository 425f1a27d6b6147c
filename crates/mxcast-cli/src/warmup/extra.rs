//! The options that `--with` names.

use clap::ValueEnum;
use mxcast::{DType, ErrorMetric, NormKind, Recipe, ScaleRounding, ScaleType};
use mxcast_core::Float;
use mxcast_core::norm::NormConfig;

use crate::sample::Sample;

/// An option that needs kernels of its own. Each applies to the samples of those before it.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Extra {
    Grouped,
    GroupAlign,
    Dbias,
    TrackAmax,
    #[value(name = "block_2d")]
    Block2d,
    ScaleRounding,
    RowScaled,
    FourOverSix,
    Hadamard,
    Stochastic,
    Ue5m3,
    Transpose,
    Search,
    Importance,
    GateInterleave,
    RowFactors,
    RmsNorm,
    LayerNorm,
    Residual,
    NormBias,
    ZeroCentered,
    WeightDtype,
    Unquantized,
    Requantize,
    Linear,
    QuantizedX,
    All,
}

impl Extra {
    /// `sample` with each setting of this option but the default.
    pub fn variants(self, sample: Sample) -> Vec<Sample> {
        let with = |change: &dyn Fn(&mut Recipe)| {
            let mut recipe = sample.recipe;
            change(&mut recipe);
            Sample { recipe, ..sample }
        };
        let new_norm = |kind| {
            let (weight_dtype, measures) = (sample.dtype, true);
            let norm = NormConfig {
                kind,
                weight_dtype,
                bias: false,
                zero_centered: false,
                measures,
                residual: false,
            };
            sample.norm.map_or(vec![Sample { norm: Some(norm), ..sample }], |_| Vec::new())
        };
        let with_norm = |change: &dyn Fn(NormConfig) -> NormConfig| {
            Vec::from_iter(sample.norm.map(|norm| Sample { norm: Some(change(norm)), ..sample }))
        };
        match self {
            Self::Grouped => vec![Sample { group: Some(false), ..sample }],
            Self::GroupAlign if sample.group.is_some() => Vec::new(),
            Self::GroupAlign => vec![Sample { group: Some(true), ..sample }],
            Self::Dbias => vec![Sample { dbias: true, ..sample }],
            Self::TrackAmax => vec![Sample { track_amax: true, ..sample }],
            Self::Stochastic => vec![Sample { stochastic: true, ..sample }],
            Self::Unquantized => vec![Sample { unquantized: true, ..sample }],
            Self::Block2d => vec![with(&|recipe| recipe.block_2d = true)],
            Self::RowScaled => vec![with(&|recipe| recipe.row_scaled = true)],
            Self::Hadamard => vec![with(&|recipe| recipe.hadamard = Some(Recipe::HADAMARD_MASK))],
            Self::Ue5m3 => vec![with(&|recipe| recipe.scale_type = Some(ScaleType::UE5M3))],
            Self::ScaleRounding => (ScaleRounding::ALL.iter())
                .map(|&rounding| with(&|recipe| recipe.scale_rounding = Some(rounding)))
                .collect(),
            Self::FourOverSix => (ErrorMetric::ALL.iter())
                .flat_map(|&metric| [(Some(metric), false), (Some(metric), true)])
                .map(|mode| {
                    with(&|recipe| (recipe.four_over_six, recipe.four_over_six_fast) = mode)
                })
                .collect(),
            Self::Transpose if sample.recipe.format.packs_pairs() => Vec::new(),
            Self::Transpose => vec![with(&|recipe| recipe.transpose = true)],
            Self::Search => vec![with(&|recipe| recipe.search = true)],
            Self::Importance if sample.recipe.search => Vec::new(),
            Self::Importance => {
                vec![Sample { importance: true, ..with(&|recipe| recipe.search = true) }]
            }
            Self::GateInterleave => vec![Sample { interleaved: true, ..sample }],
            Self::RowFactors => {
                [false, true].map(|grad| Sample { row_factors: Some(grad), ..sample }).into()
            }
            Self::RmsNorm => new_norm(NormKind::Rms),
            Self::LayerNorm => new_norm(NormKind::Layer),
            Self::Residual => with_norm(&|norm| NormConfig { residual: true, ..norm }),
            Self::NormBias => with_norm(&|norm| NormConfig { bias: true, ..norm }),
            Self::ZeroCentered => with_norm(&|norm| NormConfig { zero_centered: true, ..norm }),
            Self::WeightDtype => (Float::ALL.iter().filter(|&&dtype| dtype != sample.dtype))
                .flat_map(|&weight_dtype| with_norm(&|norm| NormConfig { weight_dtype, ..norm }))
                .collect(),
            Self::Requantize => [DType::E4M3, DType::E5M2]
                .map(|dtype| Sample { quantized_input: Some(dtype), ..sample })
                .into(),
            Self::Linear | Self::QuantizedX | Self::All => Vec::new(),
        }
    }
}
