//! Tensors past the reach of 32-bit indices and of a grid's second dimension.
//!
//! Only the four corners are filled and read. Each must equal that corner cast by itself.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use mxcast::Direction::{self, Rowwise};
use mxcast::Format::{self, Mxfp8, Nvfp4};
use mxcast::{Amax, Buffers, DType, Dequantize, Groups, Linear, Quantize, QuantizedView};
use mxcast_conformance::fill::SPREAD;
use mxcast_conformance::{
    AmaxMode, Buffer, Case, Cast, Memory, Product, Source, Target, judge, names, same_bytes,
};
use mxcast_core::Float::BF16;
use mxcast_core::layout::{ScaleLayout, TILE_BLOCKS, data_shape, scale_shape};

use crate::{BOTH, Directions, ROWWISE, recipe};

/// These tests take turns, to bound their memory.
pub static TURN: Mutex<()> = Mutex::new(());

/// The first and the last blocks of a dimension.
fn ends(len: usize) -> Vec<Range<usize>> {
    let mut ends = vec![0..len.min(32), len.saturating_sub(32) / 32 * 32..len];
    ends.dedup();
    ends
}

/// The byte ranges of a window of a matrix whose rows are `width` bytes.
fn spans(
    rows: &Range<usize>,
    bytes: Range<usize>,
    width: usize,
) -> impl Iterator<Item = (usize, usize)> {
    rows.clone().map(move |row| (row * width + bytes.start, bytes.len()))
}

fn read(memory: &Memory, spans: impl Iterator<Item = (usize, usize)>) -> Vec<u8> {
    spans.flat_map(|(offset, len)| memory.read(offset, len)).collect()
}

fn corners(rows: usize, cols: usize, format: Format, directions: Directions, swizzle: bool) {
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let (target, recipe) = (Target::under_test()[0], recipe(format, directions, swizzle));
    let (shape, x) = ([rows, cols], Memory::new(target, rows * cols * 2));
    let value_spans =
        |rows, window: &Range<usize>| spans(rows, window.start * 2..window.end * 2, cols * 2);
    let windows: Vec<_> = ends(rows)
        .into_iter()
        .flat_map(|r| ends(cols).into_iter().map(move |c| (r.clone(), c)))
        .collect();
    let alone = |(rows, cols): &(Range<usize>, Range<usize>)| {
        let source = Source::new(rows.len(), cols.len(), BF16);
        let cast = Cast { amax: AmaxMode::Absent, ..Cast::new(source, recipe) };
        let mut case = Case::from(cast.clone());
        case.buffers[0].bytes =
            SPREAD.matrix(rows.len(), cols.len(), BF16, (rows.end ^ cols.start) as u64);
        (cast, case.observe(Target::Reference).unwrap())
    };
    let expected: Vec<_> = windows.iter().map(alone).collect();
    for ((rows, cols), (_, outcome)) in windows.iter().zip(&expected) {
        let lines = outcome["x"].bytes.chunks(cols.len() * 2);
        value_spans(rows, cols).zip(lines).for_each(|((offset, _), line)| x.write(offset, line));
    }

    let sides: Vec<_> = (expected[0].0.directions())
        .map(|direction| {
            let shapes =
                [data_shape, scale_shape].map(|shape| shape(format, direction, rows, cols));
            (direction, shapes.map(|shape| (Memory::new(target, shape[0] * shape[1]), shape)))
        })
        .collect();
    let mut buffers = Buffers::default();
    for (direction, parts) in &sides {
        let tensors =
            parts.each_ref().map(|(memory, shape)| Some(memory.tensor(0, DType::U8, shape, None)));
        match direction {
            Direction::Rowwise => [buffers.data, buffers.scale] = tensors,
            Direction::Columnwise => [buffers.columnwise_data, buffers.columnwise_scale] = tensors,
        }
    }
    let values = x.tensor(0, DType::BF16, &shape, None);
    let mut request = Quantize::new(values, recipe, buffers);
    request.amax = Amax::InPlace;
    target.run(&request).unwrap();
    target.confirm_backend().unwrap();
    target.run(&Dequantize::new(buffers, recipe, values)).unwrap();

    let mut verdicts = Vec::new();
    for (window @ (row_range, col_range), (cast, outcome)) in windows.iter().zip(&expected) {
        let mut compare = |name, expected: &[u8], found: Vec<u8>| {
            verdicts.push(same_bytes(&format!("{name} of {window:?}"), expected, &found));
        };
        for &(direction, [(ref data, [_, width]), (ref scale, _)]) in &sides {
            let [data_name, scale_name, _] = names(direction);
            let (outer, inner) = if mxcast_core::layout::Packing::from(format).transposes(direction)
            {
                (col_range, row_range)
            } else {
                (row_range, col_range)
            };
            let bytes = format.data_bytes(inner.start)..format.data_bytes(inner.end);
            compare(data_name, &outcome[data_name].bytes, read(data, spans(outer, bytes, width)));

            let [whole, small] = [(rows, cols), (row_range.len(), col_range.len())]
                .map(|(rows, cols)| ScaleLayout::new(format, direction, rows, cols, swizzle));
            let (first_line, first) = direction.orient(row_range.start, col_range.start);
            let places =
                (0..small.lines).flat_map(|line| (0..small.blocks).map(move |block| (line, block)));
            let wanted: Vec<_> = places
                .clone()
                .map(|(l, b)| outcome[scale_name].bytes[small.offset(l, b)])
                .collect();
            let offsets = places
                .map(|(l, b)| (whole.offset(first_line + l, first / format.block_size() + b), 1));
            compare(scale_name, &wanted, read(scale, offsets));
        }
        let decoded = cast.decode(outcome, sides[0].0, None);
        let decoded: Vec<_> =
            decoded.iter().flat_map(|&v| (BF16.narrow(v) as u16).to_le_bytes()).collect();
        compare("dequantized values", &decoded, read(&x, value_spans(row_range, col_range)));
    }
    let faults: Vec<_> = verdicts.into_iter().filter_map(Result::err).collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

tests! { corners:
    over_2_31_elements_mxfp8(65537, 32768, Mxfp8, ROWWISE, false);
    over_2_31_elements_nvfp4(65538, 32768, Nvfp4, BOTH, true);
    tall_mxfp8(8_388_640, 32, Mxfp8, BOTH, true);
    tall_nvfp4(8_388_640, 32, Nvfp4, ROWWISE, false);
    wide_mxfp8(32, 8_388_640, Mxfp8, BOTH, false);
    wide_nvfp4(32, 8_388_640, Nvfp4, BOTH, true);
    ragged_mxfp8(7984, 3072, Mxfp8, BOTH, true);
}

/// A product whose weight is too large to fill. Only its first and last rows are, and only their
/// outputs are judged.
fn product(format: Format, swizzle: bool, experts: Option<usize>, [m, n, k]: [usize; 3]) {
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let (target, recipe) = (Target::under_test()[0], recipe(format, ROWWISE, swizzle));
    let (members, layout) =
        (experts.unwrap_or(1), ScaleLayout::new(format, Rowwise, n, k, swizzle));
    let mut product = Product::new(recipe, BF16, [m, n, k]);
    (product.w.members, product.w.amax) = (experts, false);
    // The last expert has all tokens.
    let counts: Vec<_> =
        (1..=members).map(|nth| if nth == members { m as i64 } else { 0 }).collect();
    let (first_row, first_scale) = ((members - 1) * n, (members - 1) * layout.bytes());

    let shapes = [vec![members * n, format.data_bytes(k)], vec![members * layout.bytes()]];
    let [data, scale] = shapes.each_ref().map(|shape| Memory::new(target, shape.iter().product()));
    let rows: Vec<_> = ends(n).into_iter().flatten().collect();
    for &row in &rows {
        data.write((first_row + row) * shapes[0][1], &product.w.row_bytes(first_row + row));
        for (tile, codes) in product.w.row_scales(first_row + row).chunks(TILE_BLOCKS).enumerate() {
            scale.write(first_scale + layout.offset(row, tile * TILE_BLOCKS), codes);
        }
    }
    let [x, counts] =
        [product.x(), Buffer::integers("counts", DType::I64, &counts)].map(|buffer| {
            let memory = Memory::new(target, buffer.bytes.len());
            memory.write(0, &buffer.bytes);
            (memory, buffer.shape)
        });
    let (out, out_shape, w_shape) = (Memory::new(target, m * n * 2), [m, n], product.w.shape());
    let mut buffers = Buffers::default();
    buffers.data = Some(data.tensor(0, DType::U8, &shapes[0], None));
    buffers.scale = Some(scale.tensor(0, DType::U8, &shapes[1], None));
    let mut request = Linear::new(
        x.0.tensor(0, DType::BF16, &x.1, None),
        QuantizedView::new(buffers, recipe, &w_shape),
        out.tensor(0, DType::BF16, &out_shape, None),
    );
    request.w.groups = experts.map(Groups::uniform);
    request.group_sizes = experts.map(|_| counts.0.tensor(0, DType::I64, &counts.1, None));
    target.run(&request).unwrap();
    target.confirm_backend().unwrap();

    let weights: Vec<_> = rows.iter().map(|row| product.w.exact_row(first_row + row)).collect();
    let tokens = product.exact_tokens();
    let expected = tokens.iter().flat_map(|x| weights.iter().map(move |w| w.times(x, 0.0, BF16)));
    let spans = (0..m).flat_map(|token| ends(n).into_iter().map(move |rows| (token, rows)));
    let found =
        read(&out, spans.map(|(token, rows)| ((token * n + rows.start) * 2, rows.len() * 2)));
    let found = Buffer::new("out", DType::BF16, &[m, rows.len()], found);
    judge("the first and last outputs", &expected.collect::<Vec<_>>(), &found).unwrap();
}

tests! { product:
    linear_over_2_32_weights(Nvfp4, false, None, [1, 1_048_650, 4096]);
    linear_over_2_31_bytes(Mxfp8, true, None, [33, 1_048_650, 2048]);
    linear_over_2_32_weights_of_experts(Nvfp4, true, Some(515), [40, 2048, 4096]);
}
