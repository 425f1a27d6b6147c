//! The small floating-point types, a vector at a time.

use mxcast_core::minifloat::{self, Minifloat, power_of_two};

use crate::simd::{Register, Vector};

const EXPONENT: u32 = 0x7F80_0000;

pub(crate) const E4M3: Codec = Codec::new(minifloat::E4M3);
pub(crate) const E5M2: Codec = Codec::new(minifloat::E5M2);
pub(crate) const UE5M3: Codec = Codec::new(minifloat::UE5M3);
pub(crate) const E2M1: Codec = Codec::new(minifloat::E2M1);

/// Evaluates `$body` with the element type of `$format` as the constant `$codec`, and its block
/// size as the constant `$block`.
macro_rules! for_format {
    ($format:expr, $codec:ident, $block:ident, $body:expr) => {
        for_format!(@match $format, $codec, $block, $body,
            Mxfp8: E4M3, Mxfp8E5m2: E5M2, Nvfp4: E2M1, Mxfp4: E2M1)
    };
    (@match $format:expr, $codec:ident, $block:ident, $body:expr, $($name:ident: $element:ident),+) => {
        match $format {
            $(mxcast_core::Format::$name => {
                const $codec: $crate::codec::Codec = $crate::codec::$element;
                const $block: usize = mxcast_core::Format::$name.block_size();
                $body
            })+
            other => unreachable!("the CPU backend has no codec for {other}"),
        }
    };
}
pub(crate) use for_format;

/// The constants of one type.
#[derive(Clone, Copy)]
pub(crate) struct Codec {
    pub kind: Minifloat,
    /// The width of a code.
    pub bits: u32,
    pub largest: f32,
    pub largest_exponent: u32,
    smallest_normal: f32,
    /// The finite value that would have NaN's code.
    nan_stand_in: f32,
    /// The bits of a float32's fraction that the type lacks.
    dropped: u32,
    /// Added to a power of two to make [`rounder`](Self::rounder).
    rounder_offset: u32,
}

impl Codec {
    const fn new(kind: Minifloat) -> Self {
        let (dropped, lowest) = (23 - kind.fraction_bits, (128 - kind.bias) as u32);
        Self {
            kind,
            bits: if kind.sign == 8 { 4 } else { 8 },
            largest: kind.largest(),
            largest_exponent: kind.largest_exponent() as u32,
            smallest_normal: power_of_two(1 - kind.bias),
            nan_stand_in: f32::from_bits(
                ((kind.nan_code as u32) << dropped) + ((lowest - 1) << 23),
            ),
            dropped,
            // The low bits are even, so they move no tie. They cancel the bias in `encode`.
            rounder_offset: (dropped << 23)
                + ((lowest + dropped) << kind.fraction_bits).wrapping_neg() % 256,
        }
    }

    /// Limits `x` to the type's range. NaN becomes the positive value that has its code.
    #[inline(always)]
    fn saturate<R: Register>(self, x: Vector<R>) -> Vector<R> {
        if self.nan_stand_in == self.largest {
            x.min(self.largest).max(-self.largest)
        } else {
            x.clamp(-self.largest, self.largest).min(self.nan_stand_in)
        }
    }

    /// The start of the binade of `x`. Subnormals are spaced like the lowest one.
    #[inline(always)]
    fn binade<R: Register>(self, x: Vector<R>) -> Vector<R> {
        (x & EXPONENT).int_max(self.smallest_normal)
    }

    /// A float32 whose last bit is worth the type's spacing at `x`, so that adding it rounds.
    #[inline(always)]
    fn rounder<R: Register>(self, x: Vector<R>) -> Vector<R> {
        self.binade(x).int_add(self.rounder_offset)
    }

    /// The nearest codes, in the low bits of each lane. The other bits are arbitrary.
    #[inline(always)]
    pub fn encode<R: Register>(self, x: Vector<R>) -> Vector<R> {
        let x = self.saturate(x);
        // The sum counts steps in its low bits, and binades in its exponent.
        let sum = x.abs() + self.rounder(x);
        let magnitude = sum.int_add(sum >> self.dropped);
        (x >> (32 - self.bits)).merge(self.kind.sign.into(), magnitude)
    }

    /// The values of the nearest codes, for an `x` that is not NaN unless the type lacks one.
    #[inline(always)]
    pub fn round<R: Register>(self, x: Vector<R>) -> Vector<R> {
        let x = self.saturate(x);
        let magnitude = x.abs() + self.rounder(x) - self.rounder(x);
        if self.kind.sign == 0 { magnitude } else { magnitude | x.sign() }
    }

    /// [`round`](Self::round) in fewer steps, for an `x` that is not negative.
    #[inline(always)]
    pub fn round_magnitude<R: Register>(self, x: Vector<R>) -> Vector<R> {
        let x = x.min(self.largest);
        x + self.rounder(x) - self.rounder(x)
    }

    /// The values of the codes in the low bits of each lane.
    #[inline(always)]
    pub fn decode<R: Register>(self, codes: Vector<R>) -> Vector<R> {
        let unsigned = ((1 << self.bits) - 1) & !u32::from(self.kind.sign);
        let rebias = ((127 - self.kind.bias) as u32) << 23;
        let as_normal = ((codes & unsigned) << self.dropped).int_add(rebias);
        // A subnormal has no leading one and twice the weight. Only then is the second less.
        let mut magnitude = as_normal.min(as_normal.int_add(1 << 23) - self.smallest_normal);
        if self.nan_stand_in != self.largest {
            let beyond = match self.kind.infinity_code {
                Some(_) => magnitude.if_at_most(magnitude & EXPONENT, f32::INFINITY, f32::NAN),
                None => Vector::splat(f32::NAN),
            };
            magnitude = magnitude.if_at_most(self.largest, magnitude, beyond);
        }
        if self.kind.sign == 0 { magnitude } else { magnitude | (codes << (32 - self.bits)).sign() }
    }
}

/// One of the two E2M1 values around `x`: the outer one with a probability of the distance from
/// the inner one. `random` is uniform from 0 to 255.
#[inline(always)]
pub(crate) fn round_stochastically<R: Register>(x: Vector<R>, random: Vector<R>) -> Vector<R> {
    let x = E2M1.saturate(x);
    // The magnitude's place among the codes, in 256ths.
    let fine = Vector((x.abs() * 512.0).0.truncate());
    let place = fine.int_min((fine >> 1).int_add(512)).int_min((fine >> 2).int_add(1024));
    E2M1.decode(place.int_add(random) >> 8) | x.sign()
}

/// 2^(`codes` - 127), for codes up to 254.
#[inline(always)]
pub(crate) fn biased_power_of_two<R: Register>(codes: Vector<R>) -> Vector<R> {
    (codes << 23).int_max(power_of_two(-127))
}
