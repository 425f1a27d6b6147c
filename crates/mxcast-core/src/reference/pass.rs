//! A pass: compute each member's values, then reduce, rotate or quantize them.

use std::slice;

use super::block::{self, Scale, TensorScale};
use super::memory::{element_index, is_skipped, write, write_code};
use super::source::{reduce_rows, values};
use super::{hadamard, random, search};
use crate::config::Scheme;
use crate::groups::Member;
use crate::job::{Blocks, Epilogue, Pass, Side, Source};
use crate::{Direction, Float};

/// A matrix as its rows or its columns.
type Lines = Vec<Vec<f32>>;

pub(super) unsafe fn run(pass: &Pass) {
    // SAFETY: the caller vouches for the job, whose buffers hold every member.
    unsafe {
        if is_skipped(pass.noop) {
            return;
        }
        for member in pass.source.extent.members() {
            reduce_rows(&pass.source, &member);
            let mut rows = values(&pass.source, &member);
            if !pass.partial_sums.is_null() {
                write_partial_sums(pass, &member, &rows);
            }
            rows.iter_mut().flatten().for_each(|value| *value = pass.value_dtype().round(*value));
            for amax in pass.amax {
                raise(amax, member.index, rows.iter().flatten());
            }
            drain(pass, &member, &rows);
        }
    }
}

fn columns(member: &Member, rows: &Lines, hadamard_mask: Option<u16>) -> Lines {
    let mut columns: Lines =
        (0..member.cols).map(|col| rows.iter().map(|row| row[col]).collect()).collect();
    if let Some(mask) = hadamard_mask {
        for run in columns.iter_mut().flat_map(|column| column.as_chunks_mut().0) {
            hadamard::rotate(run, mask);
        }
    }
    columns
}

unsafe fn write_partial_sums(pass: &Pass, member: &Member, rows: &Lines) {
    let chunk_rows = pass.source.chunk_rows();
    for (index, chunk) in (member.first_padded_row / chunk_rows..).zip(rows.chunks(chunk_rows)) {
        for col in 0..member.cols {
            let sum = chunk.iter().fold(0.0, |sum, row| sum + f64::from(row[col]));
            // SAFETY: the workspace has a row for every chunk.
            unsafe { *pass.partial_sums.add(index * member.cols + col) = sum as f32 };
        }
    }
}

/// Raises `amaxes[index]` to the amax of `values`, unless the array is null.
unsafe fn raise<'a>(amaxes: *mut f32, index: usize, values: impl IntoIterator<Item = &'a f32>) {
    if !amaxes.is_null() {
        // SAFETY: the caller vouches for the element.
        let amax = unsafe { &mut *amaxes.add(index) };
        // The order of the bits, as in a GPU's atomic maximum.
        let bits =
            (amax.to_bits() as i32).max(block::amax(values.into_iter().copied()).to_bits() as i32);
        *amax = f32::from_bits(bits as u32);
    }
}

/// Feeds a member's rounded values to the epilogue.
unsafe fn drain(pass: &Pass, member: &Member, rows: &Lines) {
    // SAFETY: each of the epilogue's buffers holds this member.
    unsafe {
        let store = |data, dtype, lines: &Lines| {
            for (index, &value) in (member.first_element..).zip(lines.iter().flatten()) {
                write(data, dtype, index, value);
            }
        };
        let raise_each = |amaxes, direction, lines: &Lines| {
            for (index, line) in (member.first_amax(direction, true)..).zip(lines) {
                raise(amaxes, index, line);
            }
        };
        match pass.epilogue {
            Epilogue::Nothing => {}
            Epilogue::Values { data, dtype } => store(data, dtype, rows),
            Epilogue::RotatedValues { data, mask } => {
                store(data, Float::BF16, &columns(member, rows, Some(mask)))
            }
            Epilogue::RotatedAmax { amax, mask } => {
                raise(amax, member.index, columns(member, rows, Some(mask)).iter().flatten())
            }
            Epilogue::LineAmax { rows: of_rows, columns: of_columns } => {
                raise_each(of_rows, Direction::Rowwise, rows);
                raise_each(of_columns, Direction::Columnwise, &columns(member, rows, None));
            }
            Epilogue::Blocks(blocks) => {
                let mask = blocks.host_hadamard_mask();
                for (direction, side) in blocks.sides() {
                    let lines = if direction == Direction::Rowwise {
                        rows
                    } else {
                        &columns(member, rows, mask)
                    };
                    quantize(&pass.source, &blocks, direction, side, member, lines);
                }
            }
        }
    }
}

/// Writes one direction's copy of a member.
unsafe fn quantize(
    source: &Source,
    blocks: &Blocks,
    direction: Direction,
    side: &Side,
    member: &Member,
    lines: &Lines,
) {
    let Blocks { scheme, range, rng, importance, .. } = blocks;
    let (format, size) = (scheme.format, scheme.format.block_size());
    let scales = side.scales.of_member(&source.extent, member, format, direction);
    let first_amax = member.first_amax(direction, scheme.row_scaled);
    // SAFETY: the side holds the member's elements, padded scales and amaxes.
    unsafe {
        if !side.record.is_null() {
            *side.record.add(member.index) = side.amax.tensor_scale(member.index, *range).amax;
        }
        let rng = rng.data.as_ref().unwrap_or(&rng.value);
        for line in 0..scales.layout.padded_lines {
            for block in 0..scales.layout.padded_blocks {
                let stored = scales.data.add(scales.layout.offset(line, block));
                if line >= scales.layout.lines || block >= scales.layout.blocks {
                    *stored = 0;
                    continue;
                }
                // The blocks that share this one's scale: itself, or those of its square.
                let height = if scheme.block_2d { size } else { 1 };
                let sharing = lines.chunks(height).nth(line / height).into_iter().flatten();
                let sharing: Vec<_> =
                    sharing.filter_map(|line| line.chunks(size).nth(block)).collect();
                let index = first_amax + if scheme.row_scaled { line } else { 0 };
                let tensor = side.amax.tensor_scale(index, *range);
                let mut scale = choose_scale(scheme, &sharing, tensor);
                if scheme.search {
                    let weights =
                        (scheme.importance && direction == Direction::Rowwise).then(|| {
                            slice::from_raw_parts(importance.add(block * size), sharing[0].len())
                        });
                    scale = search::best(sharing[0], weights, scale, scheme.scale_type, tensor);
                }
                *stored = scale.code;

                let random = scheme.stochastic.then(|| {
                    random::bytes(*rng, random::subsequence(member, direction, line, block))
                });
                for (i, value) in sharing[line % height].iter().enumerate() {
                    let code = match random {
                        Some(random) => {
                            block::encode_stochastic(value * scale.multiplier, random[i])
                        }
                        None => format.element().encode(value * scale.multiplier),
                    };
                    write_code(
                        side.data,
                        format,
                        element_index(scheme.packing(), direction, member, line, block * size + i),
                        code,
                    );
                }
            }
        }
    }
}

/// The scale that `blocks` share.
fn choose_scale(scheme: &Scheme, blocks: &[&[f32]], tensor: TensorScale) -> Scale {
    let amax = block::amax(blocks.iter().copied().flatten().copied());
    let Some(scale_type) = scheme.scale_type.minifloat() else {
        return block::mx_scale(amax, scheme.format.element(), scheme.scale_rounding);
    };
    let Some(metric) = scheme.four_over_six else { return tensor.block(amax, scale_type) };
    // A ragged block counts as padded with zeros.
    let error = |scale| {
        let of_line = |line: usize| {
            let values: [f32; 16] = std::array::from_fn(|i| {
                blocks.get(line).and_then(|block| block.get(i)).map_or(0.0, |&x| x)
            });
            tensor.error(&values, scale, metric, scheme.four_over_six_fast)
        };
        if scheme.block_2d { block::tree_sum(std::array::from_fn(of_line)) } else { of_line(0) }
    };
    let [six, four] = tensor.candidates(amax);
    if error(four) < error(six) { four } else { six }
}
