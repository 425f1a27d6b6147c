//! One 512-bit register.

use std::arch::x86_64::*;

use bytemuck::cast;

use crate::simd::{LANES, MOST_ACCUMULATORS, Register};

pub(in crate::simd) fn is_available() -> bool {
    super::avx2::is_available()
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(in crate::simd) struct Avx512(__m512i);

// SAFETY: the wrapper is transparent, and all bits are valid in what it wraps.
unsafe impl bytemuck::Zeroable for Avx512 {}
// SAFETY: likewise.
unsafe impl bytemuck::Pod for Avx512 {}

/// Defines methods that are one intrinsic, whatever the type of its registers.
macro_rules! binary {
    ($($method:ident = $intrinsic:ident),+) => {intrinsics! {$(
        fn $method(self, other: Self) -> Self = Self(cast($intrinsic(cast(self.0), cast(other.0))));
    )+}};
}

impl Avx512 {
    #[inline(always)]
    fn select<const TEST: i32>(self, other: Self, yes: Self, no: Self) -> Self {
        // SAFETY: this register is used only where its instructions are available.
        Self(unsafe {
            let holds = _mm512_cmp_ps_mask::<TEST>(cast(self.0), cast(other.0));
            _mm512_mask_blend_epi32(holds, no.0, yes.0)
        })
    }
}

impl Register for Avx512 {
    const HAS_AVX2: bool = true;
    const ACCUMULATORS: usize = MOST_ACCUMULATORS;

    #[inline(always)]
    fn enable<T>(stage: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        #[inline(never)]
        fn enabled<T>(stage: impl FnOnce() -> T) -> T {
            stage()
        }
        // SAFETY: this register is used only where its instructions are available.
        unsafe { enabled(stage) }
    }

    #[inline(always)]
    fn from_u32s(lanes: [u32; LANES]) -> Self {
        Self(cast(lanes))
    }

    #[inline(always)]
    fn to_u32s(self) -> [u32; LANES] {
        cast(self.0)
    }

    intrinsics! {
        fn splat(bits: u32) -> Self = Self(_mm512_set1_epi32(bits as i32));
        fn from_u16s(lanes: [u16; LANES]) -> Self = Self(_mm512_cvtepu16_epi32(cast(lanes)));
        fn from_u8s(lanes: [u8; LANES]) -> Self = Self(_mm512_cvtepu8_epi32(cast(lanes)));
        fn from_f16s(lanes: [u16; LANES]) -> Self = Self(cast(_mm512_cvtph_ps(cast(lanes))));
        fn to_u16s(self) -> [u16; LANES] = cast(_mm512_cvtepi32_epi16(self.0));
        fn to_u8s(self) -> [u8; LANES] = cast(_mm512_cvtepi32_epi8(self.0));
        fn to_f16s(self) -> [u16; LANES] =
            cast(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(self.0)));
        fn mul_add(self, factor: Self, addend: Self) -> Self =
            Self(cast(_mm512_fmadd_ps(cast(self.0), cast(factor.0), cast(addend.0))));
        fn look_up(self, nibble: usize, table: &[u16; 16]) -> Self = {
            // The permutation reads only the lowest nibble of each index.
            let indices = self.shr(4 * nibble as u32);
            Self(_mm512_permutexvar_epi32(indices.0, Self::from_u16s(*table).shl(16).0))
        };
        fn truncate(self) -> Self = Self(_mm512_cvttps_epi32(cast(self.0)));
        fn wide_mul(self, factor: u32) -> [Self; 2] = {
            let even = _mm512_mul_epu32(self.0, Self::splat(factor).0);
            let odd = _mm512_mul_epu32(_mm512_srli_epi64::<32>(self.0), Self::splat(factor).0);
            let low = _mm512_mask_blend_epi32(0xAAAA, even, _mm512_slli_epi64::<32>(odd));
            let high = _mm512_mask_blend_epi32(0xAAAA, _mm512_srli_epi64::<32>(even), odd);
            [Self(low), Self(high)]
        };
        fn shl(self, bits: u32) -> Self = Self(_mm512_sllv_epi32(self.0, Self::splat(bits).0));
        fn shr(self, bits: u32) -> Self = Self(_mm512_srlv_epi32(self.0, Self::splat(bits).0));
    }

    binary!(add = _mm512_add_ps, sub = _mm512_sub_ps, mul = _mm512_mul_ps, div = _mm512_div_ps);
    binary!(min = _mm512_min_ps, max = _mm512_max_ps);
    binary!(int_add = _mm512_add_epi32, int_min = _mm512_min_epi32, int_max = _mm512_max_epi32);
    binary!(and = _mm512_and_epi32, or = _mm512_or_epi32, xor = _mm512_xor_epi32);

    #[inline(always)]
    fn if_less(self, other: Self, yes: Self, no: Self) -> Self {
        self.select::<_CMP_LT_OQ>(other, yes, no)
    }

    #[inline(always)]
    fn if_at_most(self, other: Self, yes: Self, no: Self) -> Self {
        self.select::<_CMP_LE_OQ>(other, yes, no)
    }

    #[inline(always)]
    fn transpose(rows: [Self; LANES]) -> [Self; LANES] {
        let mut rows: [__m512i; LANES] = cast(rows);
        exchange!(rows, 2, _mm512_unpacklo_epi32, _mm512_unpackhi_epi32);
        exchange!(rows, 1, _mm512_unpacklo_epi32, _mm512_unpackhi_epi32);
        exchange!(rows, 4, _mm512_shuffle_i32x4::<0x88>, _mm512_shuffle_i32x4::<0xDD>);
        exchange!(rows, 8, _mm512_shuffle_i32x4::<0x88>, _mm512_shuffle_i32x4::<0xDD>);
        cast(rows)
    }
}
