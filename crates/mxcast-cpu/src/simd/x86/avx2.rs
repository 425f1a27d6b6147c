//! Two 256-bit registers.

use std::arch::x86_64::*;

use bytemuck::cast;

use crate::simd::{LANES, Register};

pub(in crate::simd) fn is_available() -> bool {
    is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("f16c")
        && is_x86_feature_detected!("fma")
}

#[derive(Clone, Copy)]
pub(in crate::simd) struct Avx2([__m256i; 2]);

/// Evaluates `$body` with each name bound to its first half, and then to its second.
macro_rules! halves {
    ($($name:ident = $pair:expr),+ => $body:expr) => {
        [{ $(let $name = cast($pair[0]);)+ cast($body) }, { $(let $name = cast($pair[1]);)+ cast($body) }]
    };
}

/// Defines methods that are one intrinsic, whatever the type of its registers.
macro_rules! binary {
    ($($method:ident = $intrinsic:ident),+) => {intrinsics! {$(
        fn $method(self, other: Self) -> Self =
            Self(halves!(a = self.0, b = other.0 => $intrinsic(a, b)));
    )+}};
}

impl Avx2 {
    #[inline(always)]
    fn select<const TEST: i32>(self, other: Self, yes: Self, no: Self) -> Self {
        // SAFETY: this register is used only where its instructions are available.
        Self(unsafe {
            halves!(a = self.0, b = other.0, yes = yes.0, no = no.0 =>
                _mm256_blendv_ps(no, yes, _mm256_cmp_ps::<TEST>(a, b)))
        })
    }
}

/// [`Register::look_up`] for eight lanes. The compiler shares most steps among the eight nibbles.
#[inline(always)]
fn look_up_half(lanes: __m256i, nibble: usize, table: &[u16; 16]) -> __m256i {
    /// The first two bytes of every lane, and then the last two. Unpacking puts them back.
    const APART: [u8; 16] = [0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15];
    let (mut lows, mut highs) = ([0; 16], [0; 16]);
    for i in 0..16 {
        [lows[i], highs[i]] = table[i].to_le_bytes();
    }
    // SAFETY: this register is used only where its instructions are available.
    unsafe {
        let bytes = _mm256_shuffle_epi8(lanes, cast([APART; 2]));
        let bytes = if nibble & 1 == 0 { bytes } else { _mm256_srli_epi16::<4>(bytes) };
        let indices = _mm256_and_si256(bytes, _mm256_set1_epi8(0x0F));
        let low = _mm256_shuffle_epi8(cast([lows; 2]), indices);
        let high = _mm256_shuffle_epi8(cast([highs; 2]), indices);
        let pairs = match nibble & 4 {
            0 => _mm256_unpacklo_epi8(low, high),
            _ => _mm256_unpackhi_epi8(low, high),
        };
        match nibble & 2 {
            0 => _mm256_slli_epi32::<16>(pairs),
            _ => _mm256_and_si256(pairs, _mm256_set1_epi32(-1 << 16)),
        }
    }
}

/// Transposes 8 x 8 lanes.
#[inline(always)]
fn transpose_quarter(mut rows: [__m256i; 8]) -> [__m256i; 8] {
    exchange!(rows, 2, _mm256_unpacklo_epi32, _mm256_unpackhi_epi32);
    exchange!(rows, 1, _mm256_unpacklo_epi32, _mm256_unpackhi_epi32);
    exchange!(rows, 4, _mm256_permute2x128_si256::<0x20>, _mm256_permute2x128_si256::<0x31>);
    rows
}

impl Register for Avx2 {
    const HAS_AVX2: bool = true;

    #[inline(always)]
    fn enable<T>(stage: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,f16c,fma")]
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
        fn splat(bits: u32) -> Self = Self([_mm256_set1_epi32(bits as i32); 2]);
        fn from_u16s(lanes: [u16; LANES]) -> Self =
            Self(halves!(a = cast::<_, [__m128i; 2]>(lanes) => _mm256_cvtepu16_epi32(a)));
        fn from_u8s(lanes: [u8; LANES]) -> Self = Self(halves!(a = cast::<_, [i64; 2]>(lanes) =>
            _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(a))));
        fn from_f16s(lanes: [u16; LANES]) -> Self =
            Self(halves!(a = cast::<_, [__m128i; 2]>(lanes) => _mm256_cvtph_ps(a)));
        fn to_u16s(self) -> [u16; LANES] =
            cast(_mm256_permute4x64_epi64::<0xD8>(_mm256_packus_epi32(self.0[0], self.0[1])));
        fn to_u8s(self) -> [u8; LANES] = {
            let [low, high]: [__m128i; 2] = cast(self.to_u16s());
            cast(_mm_packus_epi16(low, high))
        };
        fn to_f16s(self) -> [u16; LANES] = cast::<[__m128i; 2], _>(
            halves!(a = self.0 => _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a)));
        fn mul_add(self, factor: Self, addend: Self) -> Self =
            Self(halves!(a = self.0, b = factor.0, c = addend.0 => _mm256_fmadd_ps(a, b, c)));
        fn truncate(self) -> Self = Self(halves!(a = self.0 => _mm256_cvttps_epi32(a)));
        fn wide_mul(self, factor: u32) -> [Self; 2] = {
            let (mut low, mut high, factor) = (self, self, _mm256_set1_epi32(factor as i32));
            for i in 0..2 {
                let even = _mm256_mul_epu32(self.0[i], factor);
                let odd = _mm256_mul_epu32(_mm256_srli_epi64::<32>(self.0[i]), factor);
                low.0[i] = _mm256_blend_epi32::<0xAA>(even, _mm256_slli_epi64::<32>(odd));
                high.0[i] = _mm256_blend_epi32::<0xAA>(_mm256_srli_epi64::<32>(even), odd);
            }
            [low, high]
        };
        fn shl(self, bits: u32) -> Self =
            Self(halves!(a = self.0, n = Self::splat(bits).0 => _mm256_sllv_epi32(a, n)));
        fn shr(self, bits: u32) -> Self =
            Self(halves!(a = self.0, n = Self::splat(bits).0 => _mm256_srlv_epi32(a, n)));
    }

    binary!(add = _mm256_add_ps, sub = _mm256_sub_ps, mul = _mm256_mul_ps, div = _mm256_div_ps);
    binary!(min = _mm256_min_ps, max = _mm256_max_ps);
    binary!(int_add = _mm256_add_epi32, int_min = _mm256_min_epi32, int_max = _mm256_max_epi32);
    binary!(and = _mm256_and_si256, or = _mm256_or_si256, xor = _mm256_xor_si256);

    #[inline(always)]
    fn if_less(self, other: Self, yes: Self, no: Self) -> Self {
        self.select::<_CMP_LT_OQ>(other, yes, no)
    }

    #[inline(always)]
    fn if_at_most(self, other: Self, yes: Self, no: Self) -> Self {
        self.select::<_CMP_LE_OQ>(other, yes, no)
    }

    #[inline(always)]
    fn look_up(self, nibble: usize, table: &[u16; 16]) -> Self {
        Self([look_up_half(self.0[0], nibble, table), look_up_half(self.0[1], nibble, table)])
    }

    #[inline(always)]
    fn transpose(rows: [Self; LANES]) -> [Self; LANES] {
        let mut columns = rows;
        macro_rules! quarters {
            ($(($down:literal, $across:literal)),+) => {$(
                let mut quarter = [rows[0].0[0]; 8];
                for i in 0..8 {
                    quarter[i] = rows[8 * $down + i].0[$across];
                }
                quarter = transpose_quarter(quarter);
                for i in 0..8 {
                    columns[8 * $across + i].0[$down] = quarter[i];
                }
            )+};
        }
        quarters!((0, 0), (1, 0), (0, 1), (1, 1));
        columns
    }
}
