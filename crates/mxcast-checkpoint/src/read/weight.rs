//! Weights, read as `f32` one window at a time, however they are stored.

use std::iter::zip;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use mxcast::Format;
use mxcast_core::Float;

use super::Stored;
use super::decode::{Decoder, Encoding, widen};
use crate::{Result, workers};

/// Elements in a window: few enough that all stages of a cast work in the L2 cache.
const WINDOW: usize = 1 << 15;
/// A transposed matrix takes one read per column and window, so its windows are larger.
const TRANSPOSED_WINDOW: usize = 1 << 19;

/// A view of a stored tensor as matrices: all of them, or one expert's projection.
#[derive(Clone, Copy)]
pub struct Weight<'a> {
    pub tensor: &'a Stored,
    /// How the tensor's codes stand for values, unless it holds plain floats.
    pub encoding: Option<Encoding<'a>>,
    /// The number of matrices, which follow one another in the tensor.
    pub count: usize,
    pub shape: [usize; 2],
    /// Where the first element is in the tensor, and the steps to the next row and column.
    first: usize,
    strides: [usize; 2],
}

/// The buffers that a thread reads into.
#[derive(Default)]
pub struct Window {
    values: Vec<f32>,
    column: Vec<f32>,
    decoder: Decoder,
}

impl<'a> Weight<'a> {
    /// All of a tensor of `f32`, `f16` or `bf16`.
    pub fn of_floats(tensor: &'a Stored) -> Option<Self> {
        tensor.float().map(|_| Self::whole(tensor, &tensor.shape, None))
    }

    /// All of a tensor, whose elements have this shape once they are unpacked.
    pub(super) fn whole(
        tensor: &'a Stored,
        shape: &[usize],
        encoding: Option<Encoding<'a>>,
    ) -> Self {
        let (count, rows, cols) = match *shape {
            _ if tensor.bytes == 0 => (1, 0, 1),
            [ref stack @ .., rows, cols] => (stack.iter().product(), rows, cols),
            _ => (1, 1, tensor.len()),
        };
        Self { tensor, encoding, count, shape: [rows, cols], first: 0, strides: [cols, 1] }
    }

    /// One of the matrices.
    pub fn matrix(self, index: usize) -> Self {
        Self { count: 1, first: self.first + index * self.matrix_len(), ..self }
    }

    /// Each matrix, transposed.
    pub fn transposed(self) -> Self {
        let ([rows, cols], [row_stride, col_stride]) = (self.shape, self.strides);
        Self { shape: [cols, rows], strides: [col_stride, row_stride], ..self }
    }

    /// Some rows of a single matrix: `rows` of them, `step` apart, from `start` on.
    pub fn rows(self, start: usize, step: usize, rows: usize) -> Self {
        let [row_stride, col_stride] = self.strides;
        let (first, strides) = (self.first + start * row_stride, [step * row_stride, col_stride]);
        Self { first, strides, shape: [rows, self.shape[1]], ..self }
    }

    pub fn len(&self) -> usize {
        self.count * self.matrix_len()
    }

    pub fn matrix_len(&self) -> usize {
        self.shape[0] * self.shape[1]
    }

    /// The size in the file of so many elements.
    pub fn stored_bytes(&self, elements: usize) -> usize {
        let is_packed = self.encoding.is_some_and(|encoding| encoding.is_packed);
        if is_packed { elements / 2 } else { elements * self.tensor.dtype.bitsize() / 8 }
    }

    fn is_contiguous(&self) -> bool {
        self.strides == [self.shape[1], 1]
    }

    /// The FP4 format that the weights are stored in, if its blocks run along this view's rows.
    pub fn fp4_format(&self) -> Option<Format> {
        self.encoding.filter(|_| self.strides[1] == 1)?.fp4_format()
    }

    /// Where a single matrix starts in the tensor, if it is stored in one piece.
    pub fn contiguous_start(&self) -> Option<usize> {
        (self.is_contiguous() && self.count == 1).then_some(self.first)
    }

    /// Ranges of elements, in row-major order. They never cut a block, nor span two matrices.
    pub fn windows(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        self.windows_in_steps_of(1)
    }

    /// The same, in which each window but a matrix's last is a multiple of `step` elements.
    pub fn windows_in_steps_of(&self, step: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let size = if self.strides[1] == 1 { WINDOW } else { TRANSPOSED_WINDOW };
        let (len, size) = (self.matrix_len(), size.next_multiple_of(step));
        (0..self.count).flat_map(move |matrix| {
            workers::windows(len, size).map(move |r| matrix * len + r.start..matrix * len + r.end)
        })
    }

    pub fn read<'w>(&self, range: Range<usize>, window: &'w mut Window) -> Result<&'w [f32]> {
        let Window { values, column, decoder } = window;
        values.resize(range.len(), 0.0);
        let ([_, cols], [row_stride, col_stride]) = (self.shape, self.strides);
        let place = |index: usize| {
            let within = index % self.matrix_len();
            self.first + (index - within) + within / cols * row_stride + within % cols * col_stride
        };
        if self.is_contiguous() {
            self.read_run(self.first + range.start, values, decoder)?;
        } else if col_stride == 1 {
            let (mut index, mut rest) = (range.start, &mut values[..]);
            while !rest.is_empty() {
                let (row, later) = rest.split_at_mut(rest.len().min(cols - index % cols));
                self.read_run(place(index), row, decoder)?;
                (index, rest) = (index + row.len(), later);
            }
        } else {
            // Each of the window's first `cols` elements heads one of its columns.
            for (head, index) in range.clone().take(cols).enumerate() {
                column.resize((range.end - 1 - index) / cols * row_stride + 1, 0.0);
                self.read_run(place(index), column, decoder)?;
                let places = values[head..].iter_mut().step_by(cols);
                zip(places, column.iter().step_by(row_stride)).for_each(|(to, &from)| *to = from);
            }
        }
        Ok(values)
    }

    /// The [`amax`] of a window. Plain floats need not be widened for it.
    pub fn amax(&self, range: Range<usize>, window: &mut Window) -> Result<f32> {
        let Some(float) = self.tensor.float().filter(|_| self.is_contiguous()) else {
            return Ok(amax(cast_slice(self.read(range, window)?), Float::F32));
        };
        window.values.resize(range.len(), 0.0);
        let bytes = &mut cast_slice_mut(&mut window.values)[..self.stored_bytes(range.len())];
        self.tensor.read(self.stored_bytes(self.first + range.start), bytes)?;
        Ok(amax(bytes, float))
    }

    /// Decodes consecutive elements of the tensor.
    fn read_run(&self, start: usize, values: &mut [f32], decoder: &mut Decoder) -> Result<()> {
        match &self.encoding {
            Some(encoding) => encoding.decode(self.tensor, start, values, decoder),
            None => widen(self.tensor, start, values, &mut decoder.raw),
        }
    }
}

/// The largest magnitude among stored floats, or NaN if there is one. Magnitudes order as their bits.
pub fn amax(bytes: &[u8], float: Float) -> f32 {
    let bits = if float == Float::F32 {
        let elements = bytes.as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes));
        elements.fold(0, |largest, bits| largest.max(bits & i32::MAX)) as u32
    } else {
        let elements = bytes.as_chunks().0.iter().map(|&bytes| i16::from_le_bytes(bytes));
        elements.fold(0, |largest, bits| largest.max(bits & i16::MAX)) as u32
    };
    float.widen(bits)
}
