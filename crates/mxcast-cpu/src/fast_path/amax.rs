//! The largest magnitudes of a band, and of the blocks of a stretch.

use std::arch::x86_64::*;

use bytemuck::cast;
use mxcast_core::job::Source;

use super::{SPARE, STRETCH, Stretch, magnitudes};
use crate::region::Region;
use crate::simd::Register;

/// The blocks whose amaxes are found together.
pub(super) const GROUP: usize = 8;

/// The amax of `band`, unless it holds NaN. The source must be that of a running pass.
pub(super) unsafe fn of_band<R: Register>(source: &Source, band: Region) -> Option<f32> {
    stage!(R, {
        // SAFETY: passed on from the caller.
        unsafe {
            let (mut largest, mut spare) = (_mm256_setzero_si256(), SPARE);
            for row in 0..band.rows {
                for col in (0..band.cols).step_by(STRETCH) {
                    let mut stretch = Stretch::new::<R>(source, band, row, col, &mut spare);
                    for values in stretch.values.as_chunks::<2>().0 {
                        stretch.look_ahead(1);
                        let of_pair =
                            _mm256_max_epu16(magnitudes(values[0]), magnitudes(values[1]));
                        largest = _mm256_max_epu16(largest, of_pair);
                    }
                }
            }
            let bits = cast::<_, [u16; 16]>(largest).into_iter().fold(0, u16::max);
            Some(f32::from_bits(u32::from(bits) << 16)).filter(|amax| !amax.is_nan())
        }
    })
}

/// Finds the amax of each block of `stretch`, and returns the largest, unless anything is not finite or
/// an amax lies between zero and `least`.
#[inline(always)]
pub(super) unsafe fn of_blocks(
    stretch: &mut Stretch,
    block_size: usize,
    least: f32,
    amaxes: &mut [f32],
) -> Option<f32> {
    let per_block = block_size / 16;
    // SAFETY: passed on from the caller.
    unsafe {
        // Taking one off turns zero into the largest number.
        let (mut largest, mut below_least) = (_mm256_setzero_si256(), _mm256_set1_epi32(-1));
        let groups = stretch.values.chunks_exact(GROUP * per_block);
        for (values, amaxes) in groups.zip(amaxes.as_chunks_mut::<GROUP>().0) {
            stretch.look_ahead(GROUP * per_block / 4);
            let mut blocks = [_mm256_setzero_si256(); GROUP];
            for i in 0..GROUP * per_block {
                blocks[i / per_block] =
                    _mm256_max_epu16(blocks[i / per_block], magnitudes(values[i]));
            }
            let found = largest_of_each(blocks);
            *amaxes = cast(found);
            largest = _mm256_max_epu32(largest, found);
            below_least =
                _mm256_min_epu32(below_least, _mm256_sub_epi32(found, _mm256_set1_epi32(1)));
        }
        let largest = f32::from_bits(cast::<_, [u32; 8]>(largest).into_iter().fold(0, u32::max));
        let below_least = cast::<_, [u32; 8]>(below_least).into_iter().fold(u32::MAX, u32::min);
        (largest.is_finite() && below_least >= least.to_bits() - 1).then_some(largest)
    }
}

/// The largest of each vector's magnitudes, as float32: a transposition that halves at each step.
#[inline(always)]
unsafe fn largest_of_each([a, b, c, d, e, f, g, h]: [__m256i; GROUP]) -> __m256i {
    // SAFETY: passed on from the caller.
    unsafe {
        macro_rules! fold {
            ($low:expr, $high:expr; $(($first:ident, $second:ident)),+) => {
                [$(_mm256_max_epu16($low($first, $second), $high($first, $second))),+]
            };
        }
        let [a, b, c, d] =
            fold!(_mm256_unpacklo_epi32, _mm256_unpackhi_epi32; (a, b), (c, d), (e, f), (g, h));
        let [a, b] = fold!(_mm256_unpacklo_epi64, _mm256_unpackhi_epi64; (a, b), (c, d));
        let [pairs] = fold!(_mm256_blend_epi32::<0xF0>, _mm256_permute2x128_si256::<0x21>; (a, b));
        _mm256_slli_epi32::<16>(_mm256_max_epu16(pairs, _mm256_srli_epi32::<16>(pairs)))
    }
}
