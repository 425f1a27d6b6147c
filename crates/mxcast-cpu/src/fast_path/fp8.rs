//! FP8 codes. An MX scale only moves the exponent, so a normal code is a rounded difference of bits.

use std::arch::x86_64::*;

use bytemuck::cast;
use mxcast_core::Float;

use super::{Sixteen, Stretch, magnitudes, prefetch_after, signs};
use crate::codec::Codec;
use crate::scale::mx_multiplier;
use crate::simd::{LANES, Register, Vector};
use crate::values::widen;

/// Encodes the blocks of `stretch`, whose scale bytes are `scales`.
#[inline(always)]
pub(super) unsafe fn encode<R: Register>(
    element: Codec,
    stretch: &mut Stretch,
    scales: &[u8],
    to: &mut [[u8; 32]],
) {
    let kind = element.kind;
    // Codes are counted from this many binades too low. What is smaller still becomes zero.
    let spare = kind.fraction_bits as i16 + 1;
    let (excess, lowest_normal) = ((spare << kind.fraction_bits) as i8, 1 << kind.fraction_bits);
    let dropped = 7 - kind.fraction_bits as i32;
    // SAFETY: passed on from the caller.
    unsafe {
        let shift = _mm_cvtsi32_si128(dropped);
        for (index, ((values, &scale), to)) in
            stretch.values.as_chunks::<2>().0.iter().zip(scales).zip(to).enumerate()
        {
            if index % 2 == 0 {
                stretch.look_ahead(1);
                prefetch_after(to);
            }
            let binade = (i16::from(scale) - kind.bias as i16 - spare).max(1);
            // With the last bit that is kept, nearly half a step rounds ties to even.
            let origin = _mm256_set1_epi16((binade << 7) - ((1 << (dropped - 1)) - 1));
            let mut counts = [magnitudes(values[0]), magnitudes(values[1])];
            for x in &mut counts {
                let odd = _mm256_and_si256(_mm256_srl_epi16(*x, shift), _mm256_set1_epi16(1));
                *x = _mm256_srl_epi16(_mm256_subs_epu16(_mm256_add_epi16(*x, odd), origin), shift);
            }
            let counts = _mm256_packus_epi16(counts[0], counts[1]);

            // Adding 127 moves the counts from 1 on to the bottom of the signed bytes.
            let moved = _mm256_add_epi8(counts, _mm256_set1_epi8(i8::MAX));
            let first_normal = _mm256_set1_epi8(i8::MAX.wrapping_add(excess + lowest_normal));
            if _mm256_movemask_epi8(_mm256_cmpgt_epi8(first_normal, moved)) != 0 {
                *to = with_subnormals::<R>(element, values, scale);
                continue;
            }
            let codes = _mm256_subs_epu8(counts, _mm256_set1_epi8(excess));
            let codes = _mm256_min_epu8(codes, _mm256_set1_epi8(kind.largest_code as i8));
            let codes = _mm256_or_si256(codes, signs(values[0], values[1]));
            *to = cast(_mm256_permute4x64_epi64::<0xD8>(codes));
        }
    }
}

/// Encodes a block that spans more binades than the normal codes do.
#[inline(always)]
fn with_subnormals<R: Register>(element: Codec, values: &[Sixteen; 2], scale: u8) -> [u8; 32] {
    let (multiplier, mut codes) = (mx_multiplier(Vector::splat(u32::from(scale))), [[0; LANES]; 2]);
    for i in 0..2 {
        // SAFETY: the array holds a whole vector.
        let x = unsafe { widen::<R>(values[i].as_ptr(), Float::BF16, LANES) };
        codes[i] = (element.encode(x * multiplier) & 0xFF).0.to_u8s();
    }
    cast(codes)
}
