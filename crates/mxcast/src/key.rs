//! A kernel's identity in 32 bits.
//!
//! The top byte is the architecture, and the rest is the configuration's number in the core.

use std::fmt;

use mxcast_core::config::KernelConfig;
use mxcast_core::numbering::Numbered;

/// Identifies a configuration on an architecture.
///
/// Two keys of one process are equal if and only if one kernel serves both. Shapes, pointers, seeds
/// and constants are no part of a key. How its bits are packed may change in any release.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(u32);

const CONFIG_BITS: u32 = 24;

const _: () = assert!(KernelConfig::COUNT < 1 << CONFIG_BITS, "the configurations outgrew the key");

impl Key {
    /// Stands for a call that had nothing to cast. No configuration has it.
    pub(crate) const NONE: Self = Self(0);

    /// The key of `config` on the architecture `sm`, which is 0 for the CPU.
    #[inline(always)]
    pub(crate) fn new(config: &KernelConfig, sm: u32) -> Self {
        Self(sm << CONFIG_BITS | (1 + config.number()))
    }

    /// The key as a number.
    pub const fn get(self) -> u32 {
        self.0
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#010x}", self.0)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{HashMap, HashSet};

    use mxcast_core::config::{DecodeConfig, EpilogueConfig, PassConfig, Scheme, TransformConfig};
    use mxcast_core::linear::{LinearConfig, Storage};
    use mxcast_core::norm::NormConfig;
    use mxcast_core::{
        Activation, Direction, ErrorMetric, Float, Format, NormKind, Recipe, ScaleRounding,
        ScaleType,
    };

    use super::*;

    /// A counter, whose digits make one choice after another.
    struct Choices(usize);

    impl Choices {
        fn of<T: Copy>(&mut self, values: &[T]) -> T {
            let value = values[self.0 % values.len()];
            self.0 /= values.len();
            value
        }

        fn flag(&mut self) -> bool {
            self.of(&[false, true])
        }

        fn optional<T: Copy>(&mut self, values: &[T]) -> Option<T> {
            let value = values.get(self.0 % (values.len() + 1)).copied();
            self.0 /= values.len() + 1;
            value
        }
    }

    /// All that `build` can make. It must take the same choices every time.
    fn every<T: Eq + std::hash::Hash>(build: impl Fn(&mut Choices) -> Option<T>) -> Vec<T> {
        let attempt = |counter| {
            let mut choices = Choices(counter);
            Some(build(&mut choices)).filter(|_| choices.0 == 0)
        };
        (0..).map_while(attempt).flatten().collect::<HashSet<_>>().into_iter().collect()
    }

    /// Any scheme that the core accepts.
    fn scheme(c: &mut Choices) -> Option<Scheme> {
        let mut r = Recipe::new(c.of(Format::ALL));
        (r.rowwise, r.columnwise, r.swizzle, r.block_2d) = (c.flag(), c.flag(), c.flag(), c.flag());
        (r.scale_rounding, r.scale_type) =
            (c.optional(ScaleRounding::ALL), Some(c.of(ScaleType::ALL)));
        (r.four_over_six, r.four_over_six_fast) = (c.optional(ErrorMetric::ALL), c.flag());
        (r.row_scaled, r.hadamard, r.transpose) = (c.flag(), c.optional(&[0]), c.flag());
        let search = c.optional(&[false, true]);
        r.search = search.is_some();
        Some(Scheme { importance: search == Some(true), ..r.scheme(c.flag()).ok()? })
    }

    /// Any pass, but for its epilogue.
    fn pass(c: &mut Choices, transforms: &[TransformConfig]) -> Option<PassConfig> {
        let (activation, transform) = (c.optional(Activation::ALL), c.optional(transforms));
        let (group, totals) = (c.optional(&[false, true]), c.optional(&[0, 1, 2, 3]));
        let config = PassConfig {
            dtype: c.of(Float::ALL),
            activation,
            backward: c.flag() && activation.is_some(),
            interleaved: c.flag() && activation.is_some(),
            transform,
            grouped: group.is_some(),
            ragged: group == Some(true),
            dbias: matches!(totals, Some(1 | 3)),
            amax: matches!(totals, Some(2 | 3)),
            finds_amax: totals.is_none(),
            epilogue: EpilogueConfig::Nothing,
        };
        let suits_activation = matches!(transform, None | Some(TransformConfig::Factors { .. }));
        (activation.is_none() || suits_activation).then_some(config)
    }

    /// Every source with a few epilogues, and every epilogue with a few sources.
    fn passes() -> impl Iterator<Item = PassConfig> {
        let mut transforms = every(|c| {
            let (kind, weight_dtype) = (c.of(NormKind::ALL), c.of(Float::ALL));
            let [bias, zero_centered, measures, residual] =
                [c.flag(), c.flag(), c.flag(), c.flag()];
            Some(TransformConfig::Norm(NormConfig {
                kind,
                weight_dtype,
                bias,
                zero_centered,
                measures,
                residual,
            }))
        });
        transforms.extend([false, true].map(|gradient| TransformConfig::Factors { gradient }));
        transforms.extend(Format::ALL.iter().copied().map(TransformConfig::Decode));

        use EpilogueConfig::{Blocks, LineAmax, Nothing, RotatedAmax, RotatedValues, Values};
        let mut epilogues = vec![Nothing, RotatedValues, RotatedAmax];
        epilogues.extend(every(|c| Some(Values(c.of(Float::ALL)))));
        epilogues.extend(every(|c| Some(LineAmax { rows: c.flag(), columns: c.flag() })));
        epilogues.extend(every(|c| scheme(c).map(Blocks)));
        let mut passes = every(|c| pass(c, &transforms));
        // Neighbours at both ends show whether one digit can carry into the next.
        passes.sort_by_key(|pass| pass.number());
        epilogues.sort_by_key(|epilogue| epilogue.number());
        fn ends<T: Copy>(all: &[T]) -> Vec<T> {
            [&all[..3], &all[all.len() - 3..]].concat()
        }
        [(ends(&passes), epilogues.clone()), (passes, ends(&epilogues))].into_iter().flat_map(
            |(passes, epilogues)| {
                every(|c| Some(PassConfig { epilogue: c.of(&epilogues), ..c.of(&passes) }))
            },
        )
    }

    fn decode(c: &mut Choices) -> Option<DecodeConfig> {
        Some(DecodeConfig {
            format: c.of(Format::ALL),
            scale_type: c.of(ScaleType::ALL),
            direction: c.of(Direction::ALL),
            swizzle: c.flag(),
            row_scaled: c.flag(),
            rotated: c.flag(),
            transpose: c.flag(),
            grouped: c.flag(),
            ragged: c.flag(),
            dtype: c.of(Float::ALL),
        })
    }

    fn product(c: &mut Choices) -> Option<LinearConfig> {
        let [weight, x] = [(); 2].map(|()| {
            let (format, scale_type) = (c.of(Format::ALL), c.of(ScaleType::ALL));
            Storage { format, scale_type, swizzle: c.flag(), row_scaled: c.flag() }
        });
        Some(LinearConfig {
            weight,
            quantized_x: c.optional(&[x]),
            experts: c.flag(),
            dtype: c.of(Float::ALL),
        })
    }

    #[test]
    fn different_configurations_never_share_a_key() {
        use KernelConfig::{
            Clear, Decode, Gather, Linear, Offsets, Pass, Relayout, SumBias, Upload,
        };
        let configs = (passes().map(Pass))
            .chain(every(decode).into_iter().map(Decode))
            .chain(every(product).into_iter().map(Linear))
            .chain([false, true].map(|ragged| Relayout { ragged }))
            .chain([SumBias, Clear, Upload, Gather, Offsets]);
        let mut owners = HashMap::new();
        for config in configs {
            let key = Key::new(&config, 0);
            assert!((1..=KernelConfig::COUNT).contains(&key.get()), "{config:?} is out of bounds");
            assert_eq!(*owners.entry(key).or_insert(config), config, "they share a key");
        }
        assert!(owners.len() > 70_000, "only {} configurations were tried", owners.len());
    }

    #[test]
    fn the_architecture_has_a_field_of_its_own() {
        let configs = every(decode).into_iter().map(KernelConfig::Decode);
        for (config, sm) in configs.zip([80, 90, 100, 121, 255].into_iter().cycle()) {
            let key = Key::new(&config, sm).get();
            assert_eq!(key >> CONFIG_BITS, sm);
            assert_eq!(key % (1 << CONFIG_BITS), Key::new(&config, 0).get());
        }
    }
}
