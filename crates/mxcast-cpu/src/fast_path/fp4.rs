//! FP4 codes. Under one scale, a code is the number of thresholds that the magnitude exceeds.
//!
//! Whatever the scale, the bits of the thresholds lie about 64 apart, so a shift tells which one
//! is near, and one comparison decides. Counted from the bits of the third:
//!
//! | Tie | 0.25 | 0.75 | 1.25 | 1.75 | 2.5 | 3.5 | 5 |
//! |---|---|---|---|---|---|---|---|
//! | Its threshold | under -280 | -104 to -75 | 0 | 49 to 75 | 128 | 177 to 203 | 256 |
//! | It decides from | | -106 | -42 | 22 | 86 | 150 | 214 |

use std::arch::x86_64::*;

use bytemuck::cast;
use mxcast_core::minifloat::E2M1;

use super::{Sixteen, Stretch, magnitudes, prefetch_after, signs};
use crate::simd::{LANES, Register, Vector};

/// The bits from where the stretches of 64 begin to the third threshold.
const LEAD: u32 = 170;

/// The thresholds of each scale byte. They serve zeros under any scale, and other values where the
/// thresholds are normal numbers.
pub(super) struct Thresholds {
    /// For each code but the last, the largest bfloat16 that gets no higher one.
    limits: [[u16; 8]; 256],
    /// Where the stretches begin, in both halves of a word.
    origins: [u32; 256],
}

impl Thresholds {
    pub fn new() -> Self {
        Self { limits: [[0; 8]; 256], origins: [0; 256] }
    }

    /// Sets those of the scale bytes from `first` on.
    #[inline(always)]
    pub fn set<R: Register>(&mut self, first: usize, multipliers: Vector<R>) {
        const STEP: u32 = 1 << 16;
        for code in 0..E2M1.largest_code {
            let tie = (E2M1.decode(code) + E2M1.decode(code + 1)) / 2.0;
            let highest = if code % 2 == 0 { tie } else { tie.next_down() };
            // The quotient and the products are rounded, so either neighbour may be the one.
            let guess = (tie / multipliers).min(f32::MAX) & !(STEP - 1);
            let mut found = guess.int_add(STEP.wrapping_neg());
            for x in [guess, guess.int_add(STEP)] {
                found = (x * multipliers).if_at_most(highest, x, found);
            }
            for (limits, found) in self.limits[first..].iter_mut().zip((found >> 16).0.to_u16s()) {
                limits[usize::from(code)] = found;
            }
        }
        for scale in first..first + LANES {
            self.origins[scale] = u32::from(self.limits[scale][2]).saturating_sub(LEAD) * 0x1_0001;
        }
    }

    /// Encodes the blocks of `stretch`, whose scale bytes are `scales`.
    #[inline(always)]
    pub unsafe fn encode(
        &self,
        block_size: usize,
        stretch: &mut Stretch,
        scales: &[u8],
        to: &mut [[u8; 32]],
    ) {
        let per_block = block_size / 16;
        let fours =
            stretch.values.as_chunks::<4>().0.iter().zip(scales.chunks_exact(4 / per_block));
        // SAFETY: passed on from the caller.
        unsafe {
            for ((values, scales), to) in fours.zip(to) {
                stretch.look_ahead(1);
                prefetch_after(to);
                let mut bytes = [_mm256_setzero_si256(); 2];
                for half in 0..2 {
                    let [a, b] = [2 * half, 2 * half + 1];
                    let codes = _mm256_packus_epi16(
                        self.count(values[a], scales[a / per_block]),
                        self.count(values[b], scales[b / per_block]),
                    );
                    let signs = _mm256_srli_epi16::<4>(signs(values[a], values[b]));
                    // The first of each two codes, plus 16 times the second.
                    let weights = _mm256_set1_epi16(0x1001);
                    bytes[half] = _mm256_maddubs_epi16(_mm256_or_si256(codes, signs), weights);
                }
                let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
                *to = cast(_mm256_permutevar8x32_epi32(
                    _mm256_packus_epi16(bytes[0], bytes[1]),
                    order,
                ));
            }
        }
    }

    #[inline(always)]
    unsafe fn count(&self, values: Sixteen, scale: u8) -> __m256i {
        // SAFETY: passed on from the caller.
        unsafe {
            let (x, scale) = (magnitudes(values), usize::from(scale));
            let above = _mm256_subs_epu16(x, _mm256_set1_epi32(self.origins[scale] as i32));
            let near = _mm256_min_epu16(_mm256_srli_epi16::<6>(above), _mm256_set1_epi16(6));
            // The places of that threshold's two bytes.
            let places = _mm256_mullo_epi16(near, _mm256_set1_epi16(0x0202));
            let places = _mm256_add_epi16(places, _mm256_set1_epi16(0x0100));
            let limit = _mm256_shuffle_epi8(cast([self.limits[scale]; 2]), places);
            _mm256_sub_epi16(near, _mm256_cmpgt_epi16(x, limit))
        }
    }
}
