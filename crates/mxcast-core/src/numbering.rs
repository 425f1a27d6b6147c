//! A number for every [`KernelConfig`], with few numbers left unused.
//!
//! Independent options are the digits of a mixed-radix number. Alternatives, such as the kinds of
//! job, take ranges one after the other, so the range that a number lies in is its tag.

use crate::config::{
    DecodeConfig, EpilogueConfig, KernelConfig, PassConfig, Scheme, TransformConfig,
};
use crate::linear::{LinearConfig, Storage};
use crate::norm::{NormConfig, NormKind};
use crate::{Activation, Direction, ErrorMetric, Float, Format, ScaleRounding, ScaleType, Scaling};

/// A type whose values are numbered from zero.
pub trait Numbered: Copy {
    /// Every number is below this.
    const COUNT: u32;
    /// Different values have different numbers.
    fn number(self) -> u32;
}

/// Numbers a type from its alternatives: each is a pattern, and the digits that it binds.
/// Patterns name every field, so that a new option cannot be left out.
macro_rules! numbered {
    ($type:ty { $($pattern:pat => [$($digit:ident: $kind:ty),*],)+ }) => {
        impl Numbered for $type {
            const COUNT: u32 = 0 $(+ 1 $(* <$kind>::COUNT)*)+;

            #[inline(always)]
            #[allow(irrefutable_let_patterns, unused, reason = "a struct has one alternative")]
            fn number(self) -> u32 {
                // This fails to compile if an alternative is missing.
                match self { $($pattern => {})+ }
                let mut first = 0;
                $(
                    if let $pattern = self {
                        let number = 0;
                        $(let number = number * <$kind>::COUNT + <$kind>::number($digit);)*
                        return first + number;
                    }
                    first += 1 $(* <$kind>::COUNT)*;
                )+
                unreachable!()
            }
        }
    };
}

numbered!(KernelConfig {
    Self::Relayout { ragged } => [ragged: bool],
    Self::SumBias => [],
    Self::Clear => [],
    Self::Upload => [],
    Self::Gather => [],
    Self::Offsets => [],
    Self::Decode(config) => [config: DecodeConfig],
    Self::Linear(config) => [config: LinearConfig],
    Self::Pass(config) => [config: PassConfig],
});

numbered!(DecodeConfig {
    Self {
        format, scale_type, direction, swizzle, row_scaled, rotated, transpose, grouped, ragged, dtype
    } => [
        format: Format, scale_type: ScaleType, direction: Direction, swizzle: bool,
        row_scaled: bool, rotated: bool, transpose: bool, grouped: bool, ragged: bool, dtype: Float
    ],
});

numbered!(LinearConfig {
    Self { weight, quantized_x, experts, dtype } =>
        [weight: Storage, quantized_x: Option<Storage>, experts: bool, dtype: Float],
});

numbered!(Storage {
    Self { format, scale_type, swizzle, row_scaled } =>
        [format: Format, scale_type: ScaleType, swizzle: bool, row_scaled: bool],
});

/// A legal [`PassConfig`], with the options that exclude each other as alternatives.
#[derive(Clone, Copy)]
struct DensePass {
    epilogue: EpilogueConfig,
    dtype: Float,
    source: DenseSource,
    /// Whether the group is ragged, if it is a group.
    group: Option<bool>,
    totals: Totals,
}

#[derive(Clone, Copy)]
enum DenseSource {
    Plain(Option<TransformConfig>),
    /// `factors` says whether their gradient is taken, if there are any.
    Activated {
        activation: Activation,
        backward: bool,
        interleaved: bool,
        factors: Option<bool>,
    },
}

#[derive(Clone, Copy)]
enum Totals {
    Beside { dbias: bool, amax: bool },
    OwnAmax,
}

numbered!(DensePass {
    Self { epilogue, dtype, source, group, totals } => [
        epilogue: EpilogueConfig, dtype: Float, source: DenseSource, group: Option<bool>,
        totals: Totals
    ],
});

numbered!(DenseSource {
    Self::Plain(transform) => [transform: Option<TransformConfig>],
    Self::Activated { activation, backward, interleaved, factors } =>
        [activation: Activation, backward: bool, interleaved: bool, factors: Option<bool>],
});

numbered!(TransformConfig {
    Self::Factors { gradient } => [gradient: bool],
    Self::Norm(config) => [config: NormConfig],
    Self::Decode(format) => [format: Format],
});

numbered!(NormConfig {
    Self { kind, weight_dtype, bias, zero_centered, measures, residual } => [
        kind: NormKind, weight_dtype: Float, bias: bool, zero_centered: bool, measures: bool,
        residual: bool
    ],
});

numbered!(Totals {
    Self::Beside { dbias, amax } => [dbias: bool, amax: bool],
    Self::OwnAmax => [],
});

impl Numbered for PassConfig {
    const COUNT: u32 = DensePass::COUNT;

    #[inline(always)]
    fn number(self) -> u32 {
        let Self {
            dtype,
            activation,
            backward,
            interleaved,
            transform,
            grouped,
            ragged,
            dbias,
            amax,
            finds_amax,
            epilogue,
        } = self;
        let source = activation.map_or(DenseSource::Plain(transform), |activation| {
            let factors = transform.map(TransformConfig::reduces_rows);
            DenseSource::Activated { activation, backward, interleaved, factors }
        });
        let totals = if finds_amax { Totals::OwnAmax } else { Totals::Beside { dbias, amax } };
        DensePass { epilogue, dtype, source, group: grouped.then_some(ragged), totals }.number()
    }
}

numbered!(EpilogueConfig {
    Self::Nothing => [],
    Self::RotatedValues => [],
    Self::RotatedAmax => [],
    Self::LineAmax { rows, columns } => [rows: bool, columns: bool],
    Self::Values(dtype) => [dtype: Float],
    Self::Blocks(scheme) => [scheme: Scheme],
});

/// A legal [`Scheme`], with only those options that can differ from their defaults.
#[derive(Clone, Copy)]
struct Dense {
    family: Family,
    /// The one direction, or `None` for both.
    only: Option<Direction>,
    swizzle: bool,
    block_2d: bool,
}

#[derive(Clone, Copy)]
enum Family {
    /// The option is FP8's `transpose`, or FP4's search with or without importance.
    PowerOfTwo(Format, ScaleRounding, Option<bool>),
    TwoLevel {
        wide_scales: bool,
        rounding: Rounding,
        row_scaled: bool,
        hadamard: bool,
    },
}

#[derive(Clone, Copy)]
enum Rounding {
    Nearest,
    Stochastic,
    FourOverSix { metric: ErrorMetric, fast: bool },
    Search { importance: bool },
}

numbered!(Dense {
    Self { family, only, swizzle, block_2d } =>
        [family: Family, only: Option<Direction>, swizzle: bool, block_2d: bool],
});

numbered!(Family {
    Self::PowerOfTwo(format, rounding, option) =>
        [format: Format, rounding: ScaleRounding, option: Option<bool>],
    Self::TwoLevel { wide_scales, rounding, row_scaled, hadamard } =>
        [wide_scales: bool, rounding: Rounding, row_scaled: bool, hadamard: bool],
});

numbered!(Rounding {
    Self::Nearest => [],
    Self::Stochastic => [],
    Self::FourOverSix { metric, fast } => [metric: ErrorMetric, fast: bool],
    Self::Search { importance } => [importance: bool],
});

impl Numbered for Scheme {
    const COUNT: u32 = Dense::COUNT;

    #[inline(always)]
    fn number(self) -> u32 {
        let Self {
            format,
            rowwise,
            columnwise,
            swizzle,
            block_2d,
            scale_rounding,
            scale_type,
            four_over_six,
            four_over_six_fast: fast,
            row_scaled,
            hadamard,
            stochastic,
            transpose,
            search,
            importance,
        } = self;
        let family = match format.scaling() {
            Scaling::PowerOfTwo(_) => Family::PowerOfTwo(
                format,
                scale_rounding,
                (transpose || search).then_some(importance),
            ),
            // One format is of this kind. A second would need a digit here.
            Scaling::TwoLevel => Family::TwoLevel {
                wide_scales: scale_type == ScaleType::UE5M3,
                rounding: match four_over_six {
                    Some(metric) => Rounding::FourOverSix { metric, fast },
                    None if stochastic => Rounding::Stochastic,
                    None if search => Rounding::Search { importance },
                    None => Rounding::Nearest,
                },
                row_scaled,
                hadamard,
            },
        };
        let first = if rowwise { Direction::Rowwise } else { Direction::Columnwise };
        Dense { family, only: (rowwise != columnwise).then_some(first), swizzle, block_2d }.number()
    }
}

macro_rules! digits {
    ($($type:ty),+) => {$(
        impl Numbered for $type {
            const COUNT: u32 = Self::ALL.len() as u32;

            #[inline(always)]
            fn number(self) -> u32 {
                self as u32
            }
        }
    )+};
}

digits!(Activation, Direction, ErrorMetric, Float, Format, NormKind, ScaleRounding, ScaleType);

impl Numbered for bool {
    const COUNT: u32 = 2;

    #[inline(always)]
    fn number(self) -> u32 {
        self.into()
    }
}

impl<T: Numbered> Numbered for Option<T> {
    const COUNT: u32 = T::COUNT + 1;

    #[inline(always)]
    fn number(self) -> u32 {
        self.map_or(0, |value| value.number() + 1)
    }
}
