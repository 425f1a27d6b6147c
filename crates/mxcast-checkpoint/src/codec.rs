//! Casts one window of weights, or decodes it, through the dispatcher.
//!
//! Rows are whole blocks and scales are not padded, so a run of blocks may be cut into any rows.

use std::ops::Range;

use mxcast::{Amax, AmaxValue, Buffers, Dequantize, Format, Quantize, Recipe, Stream, Tensor};
use mxcast_core::reference::block::TensorScale;

use crate::read::Stored;
use crate::scheme::GlobalScale;
use crate::{Distortion, Result};

/// Folds a run of blocks into many short rows, which the CPU casts side by side.
fn fold(len: usize) -> [usize; 2] {
    let cols = 1 << len.trailing_zeros().min(7);
    [len / cols, cols]
}

/// What a loader divides NVFP4 weights by: the very factor that the cast multiplied them by.
pub fn gain(recipe: &Recipe, amax: f32) -> f32 {
    TensorScale::new(amax, recipe.range()).gain
}

/// A quantized window, as a checkpoint stores it.
#[derive(Default)]
pub struct Codes {
    pub data: Vec<u8>,
    pub scales: Vec<u8>,
    decoded: Vec<f32>,
}

impl Codes {
    /// Makes room for a matrix, and gives the shapes of the data and the scales.
    fn resize(&mut self, format: Format, [rows, cols]: [usize; 2]) -> [[usize; 2]; 2] {
        self.data.resize(format.data_bytes(rows * cols), 0);
        self.scales.resize(rows * cols / format.block_size(), 0);
        [[rows, format.data_bytes(cols)], [rows, cols / format.block_size()]]
    }

    /// Reads a range of elements from the tensors of data and scales that hold them.
    pub fn read(
        &mut self,
        format: Format,
        [data, scales]: [&Stored; 2],
        range: Range<usize>,
    ) -> Result<()> {
        self.resize(format, fold(range.len()));
        data.read(format.data_bytes(range.start), &mut self.data)?;
        scales.read(range.start / format.block_size(), &mut self.scales)
    }

    /// Casts `values`. NVFP4 takes the `amax` of the whole tensor and its siblings.
    pub fn encode(&mut self, values: &[f32], recipe: &Recipe, amax: Option<f32>) -> Result<()> {
        self.encode_weighted(values, recipe, amax, None)
    }

    /// The same. If the search is given the `importance` of each column, `values` are whole rows.
    pub fn encode_weighted(
        &mut self,
        values: &[f32],
        recipe: &Recipe,
        amax: Option<f32>,
        importance: Option<&[f32]>,
    ) -> Result<()> {
        let shape =
            importance.map_or(fold(values.len()), |row| [values.len() / row.len(), row.len()]);
        let shapes = self.resize(recipe.format, shape);
        let output = buffers(&mut self.data, &mut self.scales, &shapes)?;
        let mut request = Quantize::new(Tensor::new(values, &shape)?, *recipe, output);
        request.importance = importance.map(|row| Tensor::new(row, &shape[1..])).transpose()?;
        if let Some(amax) = amax {
            request.amax = Amax::Given { rowwise: AmaxValue::Number(amax), columnwise: None };
        }
        Ok(mxcast::run(&request, Stream::DEFAULT)?)
    }

    /// Decodes the window as a loader would, and compares it with `original`.
    pub fn distortion(
        &mut self,
        original: &[f32],
        format: Format,
        global_scale: Option<GlobalScale>,
    ) -> Result<Distortion> {
        let shape = fold(original.len());
        let shapes = self.resize(format, shape);
        self.decoded.resize(original.len(), 0.0);
        let input = buffers(&mut self.data, &mut self.scales, &shapes)?;
        let output = Tensor::new_mut(&mut self.decoded, &shape)?;
        mxcast::run(&Dequantize::new(input, format, output), Stream::DEFAULT)?;
        Ok(Distortion::between(
            original,
            &self.decoded,
            global_scale.map_or(1.0, GlobalScale::factor),
        ))
    }
}

fn buffers<'a>(
    data: &'a mut [u8],
    scales: &'a mut [u8],
    [data_shape, scale_shape]: &'a [[usize; 2]; 2],
) -> Result<Buffers<'a>> {
    let mut buffers = Buffers::default();
    buffers.data = Some(Tensor::new_mut(data, data_shape)?);
    buffers.scale = Some(Tensor::new_mut(scales, scale_shape)?);
    Ok(buffers)
}
