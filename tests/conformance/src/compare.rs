//! The ways in which two results may be equal, and the words for how they are not.

use mxcast::Format;
use mxcast_core::Float;

use crate::{Buffer, Tolerance, Verdict};

/// How far the value of an activation that uses `exp` or `tanh` may be off, for inputs of the
/// order of 1. It is absolute because such curves subtract nearly equal numbers.
pub(crate) const CURVE_SLACK: f32 = 1.0 / 65536.0;

/// How far a float32 sum of `len` terms may be off, as a share of the sum of their magnitudes. Up to
/// 20,000 terms, it is less than half of an average term.
pub(crate) fn sum_tolerance(len: usize) -> f32 {
    (16.0 + (len as f32).sqrt()) * f32::EPSILON
}

/// Describes the first few of `differences`, if there are more than `allowed`.
pub(crate) fn at_most(
    allowed: usize,
    what: &str,
    len: usize,
    differences: impl Iterator<Item = usize>,
    describe: impl Fn(usize) -> String,
) -> Verdict {
    let differences: Vec<_> = differences.collect();
    if differences.len() <= allowed {
        return Ok(());
    }
    let first: Vec<_> = differences.iter().take(6).map(|&index| describe(index)).collect();
    let (count, last) = (differences.len(), differences[differences.len() - 1]);
    Err(format!("{what}: {count} of {len} differ (last: {last}); want/got {}", first.join(", ")))
}

/// Demands equal bytes.
pub fn same_bytes(what: &str, expected: &[u8], found: &[u8]) -> Verdict {
    assert_eq!(expected.len(), found.len(), "{what}");
    if expected == found {
        return Ok(());
    }
    let describe = |i| format!("[{i}] {:02X}/{:02X}", expected[i], found[i]);
    at_most(0, what, found.len(), (0..found.len()).filter(|&i| expected[i] != found[i]), describe)
}

/// Demands that each value is within `bound(index, larger magnitude)` of the expected one.
pub(crate) fn close_values(
    what: &str,
    expected: &[f32],
    found: &[f32],
    bound: impl Fn(usize, f32) -> f32,
) -> Verdict {
    let close = |i: usize| {
        let (a, b) = (expected[i], found[i]);
        let distance = (a - b).abs();
        a.to_bits() == b.to_bits()
            || distance.is_finite() && distance <= bound(i, a.abs().max(b.abs()))
    };
    let describe = |i| format!("[{i}] {:e}/{:e}", expected[i], found[i]);
    at_most(0, what, found.len(), (0..found.len()).filter(|&i| !close(i)), describe)
}

/// Demands that at most 0.5% of the codes differ, plus `spare` for the sake of small tensors.
/// `format` is that of packed elements, whose zeros are equal; a scale of zero is padding.
pub(crate) fn few_codes_differ(
    expected: &Buffer,
    found: &Buffer,
    format: Option<Format>,
    spare: usize,
) -> Verdict {
    let codes = |buffer: &Buffer| -> Vec<u8> {
        let Some(format) = format else { return buffer.bytes.clone() };
        let unsigned_zero = |code| if code == format.element().sign { 0 } else { code };
        let split =
            |&byte: &u8| if format.packs_pairs() { [byte & 15, byte >> 4] } else { [byte, 0] };
        let per_byte = 8 / format.element_dtype().bits();
        let codes = buffer.bytes.iter().flat_map(|byte| split(byte).into_iter().take(per_byte));
        codes.map(unsigned_zero).collect()
    };
    let (name, a, b) = (found.name, codes(expected), codes(found));
    let differences = (0..a.len()).filter(|&i| a[i] != b[i]);
    let describe = |i| format!("[{i}] {:02X}/{:02X}", a[i], b[i]);
    let in_padding = differences.clone().filter(|&i| format.is_none() && a[i] == 0);
    at_most(0, name, a.len(), in_padding, describe)?;
    at_most(a.len() / 200 + spare, name, a.len(), differences, describe)
}

/// Applies a buffer's own tolerance.
pub(crate) fn within_tolerance(expected: &Buffer, found: &Buffer) -> Verdict {
    let what = format!("{} {:?} {}", found.name, found.shape, found.dtype);
    match &found.tolerance {
        Tolerance::Any => Ok(()),
        Tolerance::Exact => same_bytes(&format!("bytes of {what}"), &expected.bytes, &found.bytes),
        Tolerance::Close(dtype, slack) => {
            let (epsilon, smallest) = match dtype {
                Float::F32 => (f32::EPSILON, 0.0),
                Float::F16 => (1.0 / 1024.0, dtype.widen(1)),
                Float::BF16 => (1.0 / 128.0, 0.0),
            };
            close_values(&what, &expected.values(), &found.values(), |index, magnitude| {
                (magnitude * epsilon).max(smallest) + slack[index % slack.len()]
            })
        }
    }
}
