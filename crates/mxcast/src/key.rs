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
    use std::collections::HashSet;

    use itertools::iproduct;
    use mxcast_core::config::{DecodeConfig, EpilogueConfig, PassConfig, Scheme};
    use mxcast_core::linear::{LinearConfig, Storage};
    use mxcast_core::{
        Activation, Direction, ErrorMetric, Float, Format, Recipe, ScaleRounding, ScaleType,
    };

    use super::*;

    const BOTH: [bool; 2] = [false, true];

    fn optional<T: Copy>(values: &[T]) -> Vec<Option<T>> {
        values.iter().copied().map(Some).chain([None]).collect()
    }

    /// Every scheme that the core accepts.
    fn schemes() -> HashSet<Scheme> {
        let layouts = iproduct!(Format::ALL, BOTH, BOTH, BOTH, BOTH);
        let (roundings, metrics) = (optional(ScaleRounding::ALL), optional(ErrorMetric::ALL));
        let options = iproduct!(roundings, ScaleType::ALL, metrics, BOTH, BOTH, BOTH, BOTH);
        let scheme = |(layout, options)| {
            let (&format, rowwise, columnwise, swizzle, block_2d) = layout;
            let (rounding, &scale_type, metric, fast, row_scaled, hadamard, stochastic) = options;
            let mut r = Recipe::new(format);
            (r.rowwise, r.columnwise, r.swizzle, r.block_2d) =
                (rowwise, columnwise, swizzle, block_2d);
            (r.scale_rounding, r.scale_type, r.row_scaled) =
                (rounding, Some(scale_type), row_scaled);
            (r.four_over_six, r.four_over_six_fast) = (metric, fast);
            r.hadamard = bool::then_some(hadamard, 0);
            r.scheme(stochastic).ok()
        };
        iproduct!(layouts, options).filter_map(scheme).collect()
    }

    fn configs() -> impl Iterator<Item = KernelConfig> {
        let mut epilogues = vec![
            EpilogueConfig::Nothing,
            EpilogueConfig::RotatedValues,
            EpilogueConfig::RotatedAmax,
        ];
        epilogues.extend(Float::ALL.iter().copied().map(EpilogueConfig::Values));
        epilogues.extend(
            iproduct!(BOTH, BOTH).map(|(rows, columns)| EpilogueConfig::LineAmax { rows, columns }),
        );
        epilogues.extend(schemes().into_iter().map(EpilogueConfig::Blocks));
        let passes =
            iproduct!(Float::ALL, optional(Activation::ALL), BOTH, BOTH, BOTH, BOTH, epilogues)
                .map(|(&dtype, activation, backward, grouped, dbias, amax, epilogue)| {
                    KernelConfig::Pass(PassConfig {
                        activation,
                        backward: backward && activation.is_some(),
                        grouped,
                        dbias,
                        amax,
                        ..PassConfig::new(dtype, epilogue)
                    })
                });
        let decodes = iproduct!(
            Format::ALL,
            ScaleType::ALL,
            Direction::ALL,
            BOTH,
            BOTH,
            BOTH,
            BOTH,
            Float::ALL
        )
        .map(
            |(&format, &scale_type, &direction, swizzle, row_scaled, rotated, grouped, &dtype)| {
                KernelConfig::Decode(DecodeConfig {
                    format,
                    scale_type,
                    direction,
                    swizzle,
                    row_scaled,
                    rotated,
                    transpose: false,
                    grouped,
                    ragged: false,
                    dtype,
                })
            },
        );
        let storages: Vec<_> = iproduct!(Format::ALL, ScaleType::ALL, BOTH, BOTH)
            .map(|(&format, &scale_type, swizzle, row_scaled)| Storage {
                format,
                scale_type,
                swizzle,
                row_scaled,
            })
            .collect();
        let products = iproduct!(storages.clone(), optional(&storages), BOTH, Float::ALL).map(
            |(weight, quantized_x, experts, &dtype)| {
                KernelConfig::Linear(LinearConfig { weight, quantized_x, experts, dtype })
            },
        );
        use KernelConfig::{Clear, Gather, Offsets, Relayout, SumBias, Upload};
        passes
            .chain(decodes)
            .chain(products)
            .chain([Relayout, SumBias, Clear, Upload, Gather, Offsets])
    }

    #[test]
    fn different_configurations_never_share_a_key() {
        let mut taken = vec![false; 1 << CONFIG_BITS];
        taken[Key::NONE.get() as usize] = true;
        let (mut count, mut largest) = (0, 0);
        for config in configs() {
            let index = Key::new(&config, 0).get() as usize;
            assert!(!std::mem::replace(&mut taken[index], true), "{config:?} shares its key");
            (count, largest) = (count + 1, largest.max(index));
        }
        assert!(count > 200_000, "only {count} configurations were tried");
        assert!(largest <= KernelConfig::COUNT as usize, "the bound that is asserted must hold");
    }

    #[test]
    fn the_architecture_has_a_field_of_its_own() {
        for (config, sm) in configs().step_by(97).zip([80, 90, 100, 121, 255].into_iter().cycle()) {
            let key = Key::new(&config, sm).get();
            assert_eq!(key >> CONFIG_BITS, sm);
            assert_eq!(key % (1 << CONFIG_BITS), Key::new(&config, 0).get());
        }
    }
}
