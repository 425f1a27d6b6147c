//! Operators over a [`Register`], so that vector formulas read like scalar ones.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, RangeInclusive, Shl, Shr, Sub};

use bytemuck::cast;

use super::{LANES, Register};

const SIGN: u32 = 1 << 31;

/// Sixteen lanes. Arithmetic operators read them as floats, and bitwise ones as integers.
/// An `f32` or `u32` operand stands for its bits in every lane.
#[derive(Clone, Copy)]
pub(crate) struct Vector<R>(pub R);

/// What can be an operand of a vector.
pub(crate) trait Operand<R>: Copy {
    fn register(self) -> R;
}

impl<R: Register> Operand<R> for Vector<R> {
    #[inline(always)]
    fn register(self) -> R {
        self.0
    }
}

impl<R: Register> Operand<R> for f32 {
    #[inline(always)]
    fn register(self) -> R {
        R::splat(self.to_bits())
    }
}

impl<R: Register> Operand<R> for u32 {
    #[inline(always)]
    fn register(self) -> R {
        R::splat(self)
    }
}

macro_rules! operators {
    ($($trait:ident::$method:ident = $op:ident),+) => {$(
        impl<R: Register, T: Operand<R>> $trait<T> for Vector<R> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: T) -> Self {
                Self(self.0.$op(other.register()))
            }
        }

        impl<R: Register> $trait<Vector<R>> for f32 {
            type Output = Vector<R>;

            #[inline(always)]
            fn $method(self, other: Vector<R>) -> Vector<R> {
                Vector(R::splat(self.to_bits()).$op(other.0))
            }
        }
    )+};
}

operators!(Add::add = add, Sub::sub = sub, Mul::mul = mul, Div::div = div);
operators!(BitAnd::bitand = and, BitOr::bitor = or, BitXor::bitxor = xor);

impl<R: Register> Shl<u32> for Vector<R> {
    type Output = Self;

    #[inline(always)]
    fn shl(self, bits: u32) -> Self {
        Self(self.0.shl(bits))
    }
}

impl<R: Register> Shr<u32> for Vector<R> {
    type Output = Self;

    #[inline(always)]
    fn shr(self, bits: u32) -> Self {
        Self(self.0.shr(bits))
    }
}

impl<R: Register> Neg for Vector<R> {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        self ^ SIGN
    }
}

/// Methods that [`Register`] documents.
macro_rules! methods {
    ($($method:ident($($operand:ident),+)),+) => {$(
        #[inline(always)]
        pub fn $method(self, $($operand: impl Operand<R>),+) -> Self {
            Self(self.0.$method($($operand.register()),+))
        }
    )+};
}

impl<R: Register> Vector<R> {
    methods!(min(other), max(other), if_less(other, yes, no), if_at_most(other, yes, no));
    methods!(int_add(other), int_min(other), int_max(other), mul_add(factor, addend));

    #[inline(always)]
    pub fn splat(value: impl Operand<R>) -> Self {
        Self(value.register())
    }

    #[inline(always)]
    pub fn zero() -> Self {
        Self(R::splat(0))
    }

    #[inline(always)]
    pub fn from_array(lanes: [f32; LANES]) -> Self {
        Self(R::from_u32s(cast(lanes)))
    }

    #[inline(always)]
    pub fn to_array(self) -> [f32; LANES] {
        cast(self.0.to_u32s())
    }

    /// The first lanes of `values`.
    #[inline(always)]
    pub fn load(values: &[f32]) -> Self {
        Self::from_array(*values.first_chunk().expect("a whole vector"))
    }

    /// Overwrites the first lanes of `values`.
    #[inline(always)]
    pub fn store(self, values: &mut [f32]) {
        *values.first_chunk_mut().expect("a whole vector") = self.to_array();
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        self & !SIGN
    }

    /// The low and the high halves of unsigned products.
    #[inline(always)]
    pub fn wide_mul(self, factor: u32) -> [Self; 2] {
        let [low, high] = self.0.wide_mul(factor);
        [Self(low), Self(high)]
    }

    /// The sign bit alone.
    #[inline(always)]
    pub fn sign(self) -> Self {
        self & SIGN
    }

    /// Limits the lanes to a range. NaN stays.
    #[inline(always)]
    pub fn clamp(self, low: f32, high: f32) -> Self {
        Self::splat(low).max(Self::splat(high).min(self))
    }

    /// `if self.is_nan() { yes } else { no }`
    #[inline(always)]
    pub fn if_nan(self, yes: impl Operand<R>, no: impl Operand<R>) -> Self {
        self.if_at_most(self, no, yes)
    }

    /// `if range.contains(self) { yes } else { no }`, for small integers.
    #[inline(always)]
    pub fn if_among(self, range: &RangeInclusive<i32>, yes: Self, no: Self) -> Self {
        // Read as floats, small positive integers keep their order, and negative ones are NaN.
        let above_start = self.int_add(range.start().wrapping_neg() as u32);
        above_start.if_at_most((range.end() - range.start()) as u32, yes, no)
    }

    /// The bits of `self` under `mask`, and those of `other` elsewhere.
    #[inline(always)]
    pub fn merge(self, mask: u32, other: Self) -> Self {
        (self & mask) | (other & !mask)
    }

    /// Raises a running amax by `values`, skipping NaN.
    #[inline(always)]
    pub fn raise(self, values: Self) -> Self {
        values.abs().max(self)
    }

    /// The largest lane of an amax.
    #[inline(always)]
    pub fn largest(self) -> f32 {
        f32::from_bits(self.0.to_u32s().into_iter().fold(0, u32::max))
    }

    /// The sum of the lanes, added as a tree.
    #[inline(always)]
    pub fn sum(self) -> f32 {
        let mut lanes = self.to_array();
        for half in [8, 4, 2, 1] {
            for i in 0..half {
                lanes[i] += lanes[i + half];
            }
        }
        lanes[0]
    }

    /// The first `count` lanes, and zeros.
    #[inline(always)]
    pub fn first(self, count: usize) -> Self {
        const INDICES: [f32; LANES] =
            [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
        Self::from_array(INDICES).if_less(count as f32, self, 0.0)
    }

    /// Lane `j` of row `i` becomes lane `i` of row `j`.
    #[inline(always)]
    pub fn transpose(mut rows: [Self; LANES]) -> [Self; LANES] {
        let mut registers = [rows[0].0; LANES];
        for i in 0..LANES {
            registers[i] = rows[i].0;
        }
        registers = R::transpose(registers);
        for i in 0..LANES {
            rows[i].0 = registers[i];
        }
        rows
    }
}
