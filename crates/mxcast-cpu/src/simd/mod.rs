//! Vectors of 16 lanes, and the choice of the instructions behind them.
//!
//! Each [`Register`] type is private to this module, and [`Isa::panel`] names one only if the
//! processor has its instructions. That is why their methods are safe.

mod portable;
mod vector;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::cell::Cell;
use std::fmt;

pub(crate) use vector::Vector;

/// The 32-bit lanes of a vector.
pub(crate) const LANES: usize = 16;

/// The largest [`Register::ACCUMULATORS`].
pub(crate) const MOST_ACCUMULATORS: usize = 12;

/// Compiles `$body` with the instructions of the register `$R`. They reach only what is inlined
/// into it, so every function on vectors either starts a stage or is `#[inline(always)]`.
macro_rules! stage {
    ($R:ty, $body:expr) => {
        <$R>::enable(
            #[inline(always)]
            move || $body,
        )
    };
}

/// Evaluates `$body` for each vector of the columns `$range`, with its first column as `$col` and
/// its length as `$count`. That is a constant for all but a ragged last one.
macro_rules! for_vectors {
    ($range:expr, |$col:ident, $count:ident| $body:expr) => {{
        let std::ops::Range { start, end } = $range;
        let (whole, rest) = ((end - start) / LANES, (end - start) % LANES);
        for index in 0..whole {
            let ($col, $count) = (start + index * LANES, LANES);
            $body;
        }
        if rest > 0 {
            let ($col, $count) = (end - rest, rest);
            $body;
        }
    }};
}

/// What an instruction set provides. Lanes have no type: each method says how it reads them.
pub(crate) trait Register: Copy {
    /// Whether a stage may use the instructions of AVX2.
    #[cfg(target_arch = "x86_64")]
    const HAS_AVX2: bool = false;

    /// The vectors of running sums that leave room for two operands in the processor's registers.
    const ACCUMULATORS: usize = MOST_ACCUMULATORS / 2;

    /// Calls `stage` with this register's instructions enabled.
    fn enable<T>(stage: impl FnOnce() -> T) -> T;

    fn splat(bits: u32) -> Self;
    fn from_u32s(lanes: [u32; LANES]) -> Self;
    fn from_u16s(lanes: [u16; LANES]) -> Self;
    fn from_u8s(lanes: [u8; LANES]) -> Self;
    /// Widens halves to floats.
    fn from_f16s(lanes: [u16; LANES]) -> Self;
    fn to_u32s(self) -> [u32; LANES];
    /// The lanes, which must fit.
    fn to_u16s(self) -> [u16; LANES];
    /// The lanes, which must fit.
    fn to_u8s(self) -> [u8; LANES];
    /// Rounds floats to halves.
    fn to_f16s(self) -> [u16; LANES];

    fn add(self, other: Self) -> Self;
    fn sub(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    /// `self * factor + addend`, with one rounding if the processor can do that, else with two.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    fn div(self, other: Self) -> Self;
    /// `self` if it is less, else `other`: so `other` if either is NaN.
    fn min(self, other: Self) -> Self;
    /// `self` if it is greater, else `other`: so `other` if either is NaN.
    fn max(self, other: Self) -> Self;
    /// `if self < other { yes } else { no }`
    fn if_less(self, other: Self, yes: Self, no: Self) -> Self;
    /// `if self <= other { yes } else { no }`
    fn if_at_most(self, other: Self, yes: Self, no: Self) -> Self;
    /// The whole parts of floats, as integers, which must fit.
    fn truncate(self) -> Self;

    /// Wraps around.
    fn int_add(self, other: Self) -> Self;
    /// Of signed integers.
    fn int_min(self, other: Self) -> Self;
    /// Of signed integers.
    fn int_max(self, other: Self) -> Self;
    /// The low and the high halves of unsigned products.
    fn wide_mul(self, factor: u32) -> [Self; 2];
    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    fn xor(self, other: Self) -> Self;
    fn shl(self, bits: u32) -> Self;
    /// Shifts zeros in.
    fn shr(self, bits: u32) -> Self;

    /// Widens the bfloat16 of `table` that each lane names by its nibble `nibble`; 0 is the lowest.
    fn look_up(self, nibble: usize, table: &[u16; 16]) -> Self;

    /// Lane `j` of row `i` becomes lane `i` of row `j`.
    fn transpose(rows: [Self; LANES]) -> [Self; LANES];
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction, and it never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    let _ = address;
}

/// Work that is written once for all registers.
pub(crate) trait Kernel {
    /// Does the work. The implementer says when that is safe.
    unsafe fn run<R: Register>(&self);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Level {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    Portable,
}

/// An instruction set that this processor has. All cast to the same bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(Level);

thread_local! {
    static FORCED: Cell<Option<Isa>> = const { Cell::new(None) };
}

impl Isa {
    /// All of them, the fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        let levels = [
            #[cfg(target_arch = "x86_64")]
            (Level::Avx512, x86::avx512::is_available()),
            #[cfg(target_arch = "x86_64")]
            (Level::Avx2, x86::avx2::is_available()),
            (Level::Portable, true),
        ];
        levels.into_iter().filter_map(|(level, available)| available.then_some(Self(level)))
    }

    /// The one that this thread's jobs use.
    pub fn current() -> Self {
        FORCED.get().or_else(|| Self::available().next()).unwrap_or(Self(Level::Portable))
    }

    /// Makes this thread's later jobs use this one, for tests and benchmarks.
    pub fn force(self) {
        FORCED.set(Some(self));
    }

    /// Runs `kernel` with this one's register, under the kernel's own conditions.
    pub(crate) unsafe fn run(self, kernel: &impl Kernel) {
        // SAFETY: passed on from the caller.
        unsafe {
            match self.0 {
                #[cfg(target_arch = "x86_64")]
                Level::Avx512 => kernel.run::<x86::avx512::Avx512>(),
                #[cfg(target_arch = "x86_64")]
                Level::Avx2 => kernel.run::<x86::avx2::Avx2>(),
                Level::Portable => kernel.run::<portable::Portable>(),
            }
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => "avx512",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => "avx2",
            Level::Portable => "portable",
        })
    }
}
