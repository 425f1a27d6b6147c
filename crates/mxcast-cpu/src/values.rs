//! Rows of float32, float16 and bfloat16 in the caller's memory, which need not be aligned.

use bytemuck::Pod;
use mxcast_core::Float;

use crate::simd::{LANES, Register, Vector, prefetch};

/// The NaN that every backend writes, once narrowed.
const NAN: u32 = 0x7FFF_FFFF;

/// Reads a `T`, of which only the first `bytes` need exist. The rest is zero.
#[inline(always)]
pub(crate) unsafe fn read<T: Pod>(from: *const u8, bytes: usize) -> T {
    // SAFETY: the caller vouches for `bytes`, and any bits make a `T`.
    unsafe {
        if bytes >= size_of::<T>() {
            return from.cast::<T>().read_unaligned();
        }
        let mut padded = T::zeroed();
        from.copy_to_nonoverlapping((&raw mut padded).cast(), bytes);
        padded
    }
}

/// Writes `value`, or as much of it as fits in `bytes`.
#[inline(always)]
pub(crate) unsafe fn write<T: Pod>(to: *mut u8, bytes: usize, value: T) {
    // SAFETY: the caller vouches for `bytes`, and a `T` has no padding.
    unsafe {
        if bytes >= size_of::<T>() {
            return to.cast::<T>().write_unaligned(value);
        }
        let spilled = value;
        to.copy_from_nonoverlapping((&raw const spilled).cast(), bytes);
    }
}

/// Asks for the `bytes` that follow as many at `row`: the same row of the next tile.
#[inline(always)]
pub(crate) fn prefetch_next(row: *const u8, bytes: usize) {
    for line in 0..bytes.div_ceil(64) {
        prefetch(row.wrapping_add(bytes + 64 * line));
    }
}

/// Evaluates `$body` with `$dtype` as a constant, so that loops in it do not branch on the type.
macro_rules! for_dtype {
    ($dtype:ident, $body:expr) => {
        match $dtype {
            Float::F32 => {
                let $dtype = Float::F32;
                $body
            }
            Float::F16 => {
                let $dtype = Float::F16;
                $body
            }
            Float::BF16 => {
                let $dtype = Float::BF16;
                $body
            }
        }
    };
}
pub(crate) use for_dtype;

/// The size of one element, as a constant where `dtype` is one.
#[inline(always)]
pub(crate) fn size(dtype: Float) -> usize {
    if matches!(dtype, Float::F32) { 4 } else { 2 }
}

/// Reads a vector of which only `count` elements need exist.
#[inline(always)]
pub(crate) unsafe fn widen<R: Register>(from: *const u8, dtype: Float, count: usize) -> Vector<R> {
    // SAFETY: the caller vouches for the elements.
    unsafe {
        match dtype {
            Float::F32 => Vector(R::from_u32s(read(from, 4 * count))),
            Float::F16 => Vector(R::from_f16s(read(from, 2 * count))),
            Float::BF16 => Vector(R::from_u16s(read(from, 2 * count))) << 16,
        }
    }
}

/// Reads one element.
#[inline(always)]
pub(crate) unsafe fn read_one(from: *const u8, dtype: Float) -> f32 {
    // SAFETY: the caller vouches for the element.
    dtype.widen(unsafe {
        match dtype {
            Float::F32 => read(from, 4),
            Float::F16 | Float::BF16 => read::<u16>(from, 2).into(),
        }
    })
}

/// Rounds and writes at most `count` elements.
#[inline(always)]
pub(crate) unsafe fn narrow<R: Register>(to: *mut u8, dtype: Float, count: usize, x: Vector<R>) {
    // SAFETY: the caller vouches for the elements.
    unsafe {
        match dtype {
            Float::F32 => write(to, 4 * count, x.if_nan(NAN, x).0.to_u32s()),
            Float::F16 => write(to, 2 * count, x.if_nan(NAN, x).0.to_f16s()),
            Float::BF16 => write(to, 2 * count, (carry_into_bf16(x) >> 16).0.to_u16s()),
        }
    }
}

/// The nearest values of type `dtype`.
#[inline(always)]
pub(crate) fn round<R: Register>(x: Vector<R>, dtype: Float) -> Vector<R> {
    match dtype {
        Float::F32 => x,
        Float::F16 => Vector(R::from_f16s(x.0.to_f16s())),
        Float::BF16 => carry_into_bf16(x) & 0xFFFF_0000,
    }
}

/// Makes the upper half of each lane its nearest bfloat16, ties to even.
#[inline(always)]
fn carry_into_bf16<R: Register>(x: Vector<R>) -> Vector<R> {
    x.if_nan(NAN, x.int_add(0x7FFF).int_add((x >> 16) & 1))
}

/// Widens `len` elements into `to`, and pads them with zeros to a whole vector.
#[inline(always)]
pub(crate) unsafe fn read_row<R: Register>(
    from: *const u8,
    dtype: Float,
    len: usize,
    to: &mut [f32],
) {
    let (whole, rest) = (len / LANES * LANES, len % LANES);
    for_dtype!(dtype, {
        prefetch_next(from, len * size(dtype));
        for (i, to) in to[..whole].as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
            // SAFETY: these elements are among the `len` that the caller vouches for.
            unsafe { widen::<R>(from.add(i * LANES * size(dtype)), dtype, LANES) }.store(to);
        }
    });
    if rest > 0 {
        // SAFETY: these are the last of them.
        unsafe { widen::<R>(from.add(whole * size(dtype)), dtype, rest) }.store(&mut to[whole..]);
    }
}

/// Rounds and writes the first `len` of `from`, which is padded to a whole vector.
#[inline(always)]
pub(crate) unsafe fn write_row<R: Register>(to: *mut u8, dtype: Float, len: usize, from: &[f32]) {
    let (whole, rest) = (len / LANES * LANES, len % LANES);
    for_dtype!(dtype, {
        prefetch_next(to, len * size(dtype));
        for (i, from) in from[..whole].as_chunks::<LANES>().0.iter().enumerate() {
            // SAFETY: these elements are among the `len` that the caller vouches for.
            unsafe {
                narrow::<R>(to.add(i * LANES * size(dtype)), dtype, LANES, Vector::load(from))
            };
        }
    });
    if rest > 0 {
        // SAFETY: these are the last of them.
        unsafe {
            narrow::<R>(to.add(whole * size(dtype)), dtype, rest, Vector::load(&from[whole..]))
        };
    }
}
