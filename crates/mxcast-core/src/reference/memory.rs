//! Single elements of a job's buffers.

use crate::job::SKIP;
use crate::layout::Packing;
use crate::{Direction, Float, Format, groups::Member};

/// Reads element `index` of an array that need not be aligned.
pub(super) unsafe fn read(data: *const u8, dtype: Float, index: usize) -> f32 {
    // SAFETY: the caller vouches for the element.
    dtype.widen(unsafe {
        match dtype {
            Float::F32 => data.cast::<u32>().add(index).read_unaligned(),
            Float::F16 | Float::BF16 => data.cast::<u16>().add(index).read_unaligned().into(),
        }
    })
}

/// Rounds `value` into element `index` of an array that need not be aligned.
pub(super) unsafe fn write(data: *mut u8, dtype: Float, index: usize, value: f32) {
    let bits = dtype.narrow(value);
    // SAFETY: the caller vouches for the element.
    unsafe {
        match dtype {
            Float::F32 => data.cast::<u32>().add(index).write_unaligned(bits),
            Float::F16 | Float::BF16 => data.cast::<u16>().add(index).write_unaligned(bits as u16),
        }
    }
}

/// Whether a noop flag, which may be null, says to write nothing.
pub(super) unsafe fn is_skipped(noop: *const f32) -> bool {
    // SAFETY: the caller vouches for the flag.
    unsafe { noop.as_ref() == Some(&SKIP) }
}

/// The index, among a side's packed elements, of one position of one line.
pub(crate) fn element_index(
    packing: impl Into<Packing>,
    direction: Direction,
    member: &Member,
    line: usize,
    position: usize,
) -> usize {
    let (row, col) = direction.orient(line, position);
    let within = if packing.into().transposes(direction) {
        col * member.rows + row
    } else {
        row * member.cols + col
    };
    member.first_element + within
}

/// Reads a packed element. Of two FP4 elements, the first is the low nibble.
pub(super) unsafe fn read_code(data: *const u8, format: Format, index: usize) -> u8 {
    // SAFETY: the caller vouches for the element.
    let byte = unsafe { *data.add(format.data_bytes(index)) };
    if format.packs_pairs() { byte >> (index % 2 * 4) & 0xF } else { byte }
}

/// Writes a packed element. The first of an FP4 pair must be written before the second.
pub(super) unsafe fn write_code(data: *mut u8, format: Format, index: usize, code: u8) {
    // SAFETY: the caller vouches for the element.
    unsafe {
        let byte = data.add(format.data_bytes(index));
        *byte = if format.packs_pairs() && index % 2 == 1 { *byte | code << 4 } else { code };
    }
}
