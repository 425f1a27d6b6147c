//! Plain loops over arrays, which the compiler turns into whatever vectors the target has.

use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

use super::{LANES, Register};

/// Elsewhere a fused multiply-add is a call into a library.
const HAS_FMA: bool = cfg!(any(target_arch = "aarch64", target_feature = "fma"));

#[derive(Clone, Copy)]
#[repr(align(16))]
pub(super) struct Portable([u32; LANES]);

/// Defines methods by what they do to one lane, whose type is given.
macro_rules! lanewise {
    ($($method:ident($first:ident $(, $rest:ident)*): $lane:ty = $body:expr;)+) => {$(
        #[inline(always)]
        fn $method(mut self, $($rest: Self),*) -> Self {
            for i in 0..LANES {
                let $first: $lane = bytemuck::cast(self.0[i]);
                $(let $rest: $lane = bytemuck::cast($rest.0[i]);)*
                self.0[i] = bytemuck::cast::<$lane, u32>($body);
            }
            self
        }
    )+};
}

impl Register for Portable {
    #[inline(never)]
    fn enable<T>(stage: impl FnOnce() -> T) -> T {
        stage()
    }

    #[inline(always)]
    fn splat(bits: u32) -> Self {
        Self([bits; LANES])
    }

    #[inline(always)]
    fn from_u32s(lanes: [u32; LANES]) -> Self {
        Self(lanes)
    }

    #[inline(always)]
    fn from_u16s(lanes: [u16; LANES]) -> Self {
        Self(lanes.map(u32::from))
    }

    #[inline(always)]
    fn from_u8s(lanes: [u8; LANES]) -> Self {
        Self(lanes.map(u32::from))
    }

    #[inline(always)]
    fn from_f16s(lanes: [u16; LANES]) -> Self {
        let mut floats = [0.0; LANES];
        lanes.reinterpret_cast::<f16>().convert_to_f32_slice(&mut floats);
        Self(bytemuck::cast(floats))
    }

    #[inline(always)]
    fn to_u32s(self) -> [u32; LANES] {
        self.0
    }

    #[inline(always)]
    fn to_u16s(self) -> [u16; LANES] {
        self.0.map(|lane| lane as u16)
    }

    #[inline(always)]
    fn to_u8s(self) -> [u8; LANES] {
        self.0.map(|lane| lane as u8)
    }

    #[inline(always)]
    fn to_f16s(self) -> [u16; LANES] {
        let mut halves = [f16::ZERO; LANES];
        halves.convert_from_f32_slice(bytemuck::cast_slice(&self.0));
        halves.map(f16::to_bits)
    }

    lanewise! {
        add(a, b): f32 = a + b;
        sub(a, b): f32 = a - b;
        mul(a, b): f32 = a * b;
        mul_add(a, b, c): f32 = if HAS_FMA { a.mul_add(b, c) } else { a * b + c };
        div(a, b): f32 = a / b;
        min(a, b): f32 = if a < b { a } else { b };
        max(a, b): f32 = if a > b { a } else { b };
        if_less(a, b, yes, no): f32 = if a < b { yes } else { no };
        if_at_most(a, b, yes, no): f32 = if a <= b { yes } else { no };
        truncate(a): f32 = f32::from_bits(a as u32);
        int_add(a, b): i32 = a.wrapping_add(b);
        int_min(a, b): i32 = a.min(b);
        int_max(a, b): i32 = a.max(b);
        and(a, b): u32 = a & b;
        or(a, b): u32 = a | b;
        xor(a, b): u32 = a ^ b;
    }

    #[inline(always)]
    fn wide_mul(self, factor: u32) -> [Self; 2] {
        let products = self.0.map(|lane| u64::from(lane) * u64::from(factor));
        [Self(products.map(|both| both as u32)), Self(products.map(|both| (both >> 32) as u32))]
    }

    #[inline(always)]
    fn shl(self, bits: u32) -> Self {
        Self(self.0.map(|lane| lane << bits))
    }

    #[inline(always)]
    fn shr(self, bits: u32) -> Self {
        Self(self.0.map(|lane| lane >> bits))
    }

    #[inline(always)]
    fn look_up(self, nibble: usize, table: &[u16; 16]) -> Self {
        Self(self.0.map(|lane| u32::from(table[(lane >> (4 * nibble)) as usize % 16]) << 16))
    }

    #[inline(always)]
    fn transpose(rows: [Self; LANES]) -> [Self; LANES] {
        std::array::from_fn(|j| Self(std::array::from_fn(|i| rows[i].0[j])))
    }
}
