//! Turns stored codes and their scales into `f32`.

use std::iter::zip;
use std::sync::LazyLock;

use bytemuck::{cast_slice, cast_slice_mut};
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use mxcast::Format;
use mxcast_core::minifloat::{E2M1, E4M3, E5M2, decode_e8m0};
use safetensors::Dtype;

use super::Stored;
use crate::Result;
use crate::scheme::GlobalScale;

/// How a tensor of FP8 or FP4 codes, which is a stack of matrices, stands for values.
#[derive(Clone, Copy)]
pub struct Encoding<'a> {
    /// Whether a byte holds two E2M1 codes.
    pub is_packed: bool,
    pub scales: &'a Stored,
    /// The rows and columns that share a scale.
    pub block: [usize; 2],
    /// The shape of each matrix, unpacked.
    pub matrix: [usize; 2],
    /// NVFP4's second level: one value, or one for each matrix, and whether it divides.
    pub global: Option<(&'a Stored, bool)>,
}

/// The buffers for decoding.
#[derive(Default)]
pub struct Decoder {
    pub raw: Vec<u16>,
    scales: Vec<f32>,
}

impl Encoding<'_> {
    pub fn fp4_format(&self) -> Option<Format> {
        self.is_packed.then_some(if self.global.is_some() { Format::Nvfp4 } else { Format::Mxfp4 })
    }

    /// The global scale of the matrix that holds the element `index`.
    pub fn global_scale(&self, index: usize) -> Result<Option<GlobalScale>> {
        let Some((tensor, divides)) = self.global else { return Ok(None) };
        let (matrix, mut value) = (index / (self.matrix[0] * self.matrix[1]), [0; 4]);
        tensor.read(4 * (matrix % tensor.len()), &mut value)?;
        Ok(Some(GlobalScale { value: f32::from_le_bytes(value), divides }))
    }

    /// Decodes the elements of `codes` from `start` on.
    pub fn decode(
        &self,
        codes: &Stored,
        mut start: usize,
        mut values: &mut [f32],
        decoder: &mut Decoder,
    ) -> Result<()> {
        match self.is_packed {
            true => unpack(codes, start, values, &mut decoder.raw)?,
            false => widen(codes, start, values, &mut decoder.raw)?,
        }
        let ([rows, cols], [block_rows, block_cols]) = (self.matrix, self.block);
        let global = self.global_scale(start)?;
        // Scales that follow the elements' order are read for many rows at once.
        let in_order = block_rows == 1 && cols.is_multiple_of(block_cols);
        while !values.is_empty() {
            let (row, col) = (start / cols, start % cols);
            let len = if in_order { values.len() } else { values.len().min(cols - col) };
            let (line, rest) = values.split_at_mut(len);
            let scale_row = row / rows * rows.div_ceil(block_rows) + row % rows / block_rows;
            let blocks = col / block_cols..(col + len).div_ceil(block_cols);
            let first = scale_row * cols.div_ceil(block_cols) + blocks.start;
            decoder.scales.resize(blocks.len(), 0.0);
            // A stack may have one scale for all its matrices.
            widen(self.scales, first % self.scales.len(), &mut decoder.scales, &mut decoder.raw)?;

            let (head, tail) = line.split_at_mut(len.min(block_cols - col % block_cols));
            for (block, &scale) in
                zip([head].into_iter().chain(tail.chunks_mut(block_cols)), &decoder.scales)
            {
                let scale = global.map_or(scale, |global| global.apply(scale));
                block.iter_mut().for_each(|value| *value *= scale);
            }
            (start, values) = (start + len, rest);
        }
        Ok(())
    }
}

/// Reads `values` from the element `start` of a tensor of E2M1 pairs, whose low nibble comes first.
fn unpack(tensor: &Stored, start: usize, values: &mut [f32], raw: &mut Vec<u16>) -> Result<()> {
    let table: [f32; 16] = std::array::from_fn(|code| E2M1.decode(code as u8));
    let len = (start % 2 + values.len()).div_ceil(2);
    raw.resize(raw.len().max(len), 0);
    let bytes: &mut [u8] = &mut cast_slice_mut(raw)[..len];
    tensor.read(start / 2, bytes)?;
    for (value, index) in zip(values, start % 2..) {
        *value = table[usize::from(bytes[index / 2] >> (index % 2 * 4) & 15)];
    }
    Ok(())
}

/// Reads `values` from the element `start` of a tensor of floats, FP8 or E8M0, as which
/// plain bytes count.
pub fn widen(tensor: &Stored, start: usize, values: &mut [f32], raw: &mut Vec<u16>) -> Result<()> {
    static TABLES: LazyLock<[[f32; 256]; 3]> = LazyLock::new(|| {
        let decoders: [fn(u8) -> f32; 3] = [|c| E4M3.decode(c), |c| E5M2.decode(c), decode_e8m0];
        decoders.map(|decode| std::array::from_fn(|code| decode(code as u8)))
    });
    const { assert!(cfg!(target_endian = "little"), "safetensors files are little-endian") };

    let size = tensor.dtype.bitsize() / 8;
    if tensor.dtype == Dtype::F32 {
        return tensor.read(start * size, cast_slice_mut(values));
    }
    if raw.len() < values.len() {
        raw.resize(values.len(), 0);
    }
    let raw = &mut raw[..values.len()];
    tensor.read(start * size, &mut cast_slice_mut(raw)[..values.len() * size])?;
    let look_up = |values: &mut [f32], table: &[f32; 256]| {
        let codes: &[u8] = cast_slice(raw);
        zip(values, codes).for_each(|(value, &code)| *value = table[usize::from(code)]);
    };
    match tensor.dtype {
        Dtype::BF16 => {
            zip(values, &*raw).for_each(|(v, &bits)| *v = f32::from_bits(u32::from(bits) << 16));
        }
        Dtype::F16 => raw.reinterpret_cast::<half::f16>().convert_to_f32_slice(values),
        Dtype::F8_E4M3 => look_up(values, &TABLES[0]),
        Dtype::F8_E5M2 => look_up(values, &TABLES[1]),
        Dtype::F8_E8M0 | Dtype::U8 => look_up(values, &TABLES[2]),
        other => unreachable!("a weight of type {other}"),
    }
    Ok(())
}
