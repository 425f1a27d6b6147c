//! A kernel's identity in 32 bits.
//!
//! The top byte is the architecture. The rest numbers the configurations: independent options are
//! the digits of a mixed-radix number, and alternatives take ranges one after the other.

use std::fmt;

use mxcast_core::config::{DecodeConfig, KernelConfig, PassConfig, Scheme, SinkConfig};
use mxcast_core::{Activation, Direction, ErrorMetric, Float, Format, ScaleRounding, ScaleType};

/// Identifies a configuration on an architecture.
///
/// Two keys of one process are equal if and only if one kernel serves both. Shapes, pointers, seeds
/// and constants are no part of a key. How its bits are packed may change in any release.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(u32);

const CONFIG_BITS: u32 = 24;

/// Where each range begins. Jobs without options come first, and passes take all that is left.
const FIRST_DECODE: u32 = 32;
const FIRST_PASS: u32 = 1 << 14;
/// The same among a pass's sinks.
const FIRST_VALUES: u32 = 16;
const FIRST_BLOCKS: u32 = 32;

impl Key {
    /// Stands for a call that had nothing to cast. No configuration has it.
    pub(crate) const NONE: Self = Self(0);

    /// The key of `config` on the architecture `sm`, which is 0 for the CPU.
    #[inline(always)]
    pub(crate) fn new(config: &KernelConfig, sm: u32) -> Self {
        let index = match config {
            KernelConfig::Relayout => 1,
            KernelConfig::SumBias => 2,
            KernelConfig::Clear => 3,
            KernelConfig::Upload => 4,
            KernelConfig::Gather => 5,
            KernelConfig::Offsets => 6,
            KernelConfig::Decode(decode) => FIRST_DECODE + decode_index(decode),
            KernelConfig::Pass(pass) => FIRST_PASS + pass_index(pass),
        };
        Self(sm << CONFIG_BITS | index)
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

/// An option with few values, numbered from zero.
trait Digit: Copy {
    const RADIX: u32;
    fn value(self) -> u32;
}

macro_rules! digits {
    ($($type:ty),+) => {$(
        impl Digit for $type {
            const RADIX: u32 = Self::ALL.len() as u32;
            fn value(self) -> u32 {
                self as u32
            }
        }
    )+};
}

digits!(Activation, Direction, ErrorMetric, Float, Format, ScaleRounding, ScaleType);

impl Digit for bool {
    const RADIX: u32 = 2;
    fn value(self) -> u32 {
        self.into()
    }
}

impl<T: Digit> Digit for Option<T> {
    const RADIX: u32 = T::RADIX + 1;
    fn value(self) -> u32 {
        self.map_or(0, |digit| digit.value() + 1)
    }
}

#[inline]
fn append<T: Digit>(number: u32, digit: T) -> u32 {
    number * T::RADIX + digit.value()
}

/// The number that begins with `$head`, which may be of any size, and goes on with the digits.
macro_rules! number {
    ($head:expr; $($digit:expr),+) => {{
        let number = $head;
        $(let number = append(number, $digit);)+
        number
    }};
}

// These functions name every field, so that a new option cannot be left out of the key.

#[inline]
fn decode_index(config: &DecodeConfig) -> u32 {
    let DecodeConfig { format, scale_type, direction, swizzle, row_scaled, grouped, dtype } =
        *config;
    number!(0; format, scale_type, direction, swizzle, row_scaled, grouped, dtype)
}

#[inline(always)]
fn pass_index(config: &PassConfig) -> u32 {
    let PassConfig { dtype, activation, backward, grouped, dbias, amax, ref sink } = *config;
    let sink = match *sink {
        SinkConfig::LineAmax { rows, columns } => number!(0; rows, columns),
        SinkConfig::Nothing => 4,
        SinkConfig::RotatedValues => 5,
        SinkConfig::RotatedAmax => 6,
        SinkConfig::Values(dtype) => FIRST_VALUES + dtype.value(),
        SinkConfig::Blocks(ref scheme) => FIRST_BLOCKS + scheme_index(scheme),
    };
    number!(sink; dtype, activation, backward, grouped, dbias, amax)
}

/// A legal scheme leaves the options of the other family of formats at their defaults.
#[inline(always)]
fn scheme_index(scheme: &Scheme) -> u32 {
    let Scheme {
        format,
        rowwise,
        columnwise,
        swizzle,
        block_2d,
        scale_rounding,
        scale_type,
        four_over_six,
        four_over_six_fast,
        row_scaled,
        hadamard,
        stochastic,
    } = *scheme;
    let own = if format.is_mx() {
        number!(0; format, scale_rounding)
    } else {
        number!(0; scale_type, four_over_six, four_over_six_fast, row_scaled, hadamard, stochastic)
    };
    number!(own; format.is_mx(), rowwise, columnwise, swizzle, block_2d)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use itertools::iproduct;
    use mxcast_core::Recipe;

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
        let mut sinks =
            vec![SinkConfig::Nothing, SinkConfig::RotatedValues, SinkConfig::RotatedAmax];
        sinks.extend(Float::ALL.iter().copied().map(SinkConfig::Values));
        sinks.extend(
            iproduct!(BOTH, BOTH).map(|(rows, columns)| SinkConfig::LineAmax { rows, columns }),
        );
        sinks.extend(schemes().into_iter().map(SinkConfig::Blocks));
        let passes =
            iproduct!(Float::ALL, optional(Activation::ALL), BOTH, BOTH, BOTH, BOTH, sinks).map(
                |(&dtype, activation, backward, grouped, dbias, amax, sink)| {
                    KernelConfig::Pass(PassConfig {
                        dtype,
                        activation,
                        backward,
                        grouped,
                        dbias,
                        amax,
                        sink,
                    })
                },
            );
        let decodes =
            iproduct!(Format::ALL, ScaleType::ALL, Direction::ALL, BOTH, BOTH, BOTH, Float::ALL)
                .map(|(&format, &scale_type, &direction, swizzle, row_scaled, grouped, &dtype)| {
                    KernelConfig::Decode(DecodeConfig {
                        format,
                        scale_type,
                        direction,
                        swizzle,
                        row_scaled,
                        grouped,
                        dtype,
                    })
                });
        use KernelConfig::{Clear, Gather, Offsets, Relayout, SumBias, Upload};
        passes.chain(decodes).chain([Relayout, SumBias, Clear, Upload, Gather, Offsets])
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
        assert!(largest < 1 << (CONFIG_BITS - 2), "there should be room for two more flags");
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
