//! The shapes of a call's results, worked out before any memory exists.

use crate::groups::{Extent, GRANULE, Split};
use crate::layout::{Packing, ScaleLayout, data_shape, scale_shape};
use crate::tensor::checked_matrix;
use crate::{Activation, Checked, Direction, Recipe, job};

/// All that the shapes of results depend on in an [`Input`](crate::request::Input).
#[derive(Clone, Copy, Debug)]
pub struct InputShape {
    /// The rows and columns of `x`.
    pub matrix: (usize, usize),
    /// The fused activation.
    pub activation: Option<Activation>,
    /// Whether a gradient is given.
    pub backward: bool,
    /// The members, if it is a group.
    pub split: Option<Split<()>>,
}

/// The shape of a buffer of data or scales, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dims {
    /// A group's members, back to back.
    Flat(usize),
    /// Rows and columns.
    Matrix([usize; 2]),
    /// A matrix with the rows of `x`, which can therefore keep the leading dimensions of `x`.
    RowsOfInput([usize; 2]),
}

/// The shapes of [`Buffers`](crate::request::Buffers), each as (rowwise, columnwise). `None` stands
/// for a buffer that the cast leaves out.
#[derive(Clone, Copy, Debug)]
pub struct BufferShapes {
    /// The elements.
    pub data: [Option<Dims>; 2],
    /// The scales, padded unless the recipe says otherwise.
    pub scale: [Option<Dims>; 2],
    /// The number of amaxes.
    pub amax: [Option<usize>; 2],
}

impl InputShape {
    /// A plain tensor of `shape`.
    pub fn new(shape: &[usize]) -> Checked<Self> {
        Ok(Self { matrix: checked_matrix(shape)?, activation: None, backward: false, split: None })
    }

    /// The values that are cast. A gated forward pass halves the columns of `x`.
    #[inline(always)]
    pub fn values(&self) -> Extent<()> {
        let (rows, cols) = self.matrix;
        let halved = !self.backward && self.activation.is_some_and(Activation::is_gated);
        Extent { rows, cols: if halved { cols / 2 } else { cols }, split: self.split }
    }

    /// The buffers of a cast. `track_amax` asks for the amax in a format that needs none.
    pub fn buffers(&self, recipe: &Recipe, track_amax: bool) -> BufferShapes {
        let (format, extent) = (recipe.format, self.values());
        let has_amax = |direction| match format.has_tensor_scale() {
            true => recipe.has(direction),
            false => track_amax && direction == Direction::Rowwise,
        };
        let packing = recipe.packing();
        let scale = |way| match recipe.pad_scales || extent.split.is_some() {
            true => extent.scale_dims(packing, way),
            false => {
                let layout = ScaleLayout::new(packing, way, extent.rows, extent.cols, false);
                Dims::Matrix(layout.unpadded_shape())
            }
        };
        let both = [Direction::Rowwise, Direction::Columnwise];
        BufferShapes {
            data: both.map(|way| recipe.has(way).then(|| extent.data_dims(packing, way))),
            scale: both.map(|way| recipe.has(way).then(|| scale(way))),
            amax: both.map(|way| has_amax(way).then(|| extent.amax_len(way, recipe.row_scaled))),
        }
    }

    /// The float32 workspace that column sums need: one row of partial sums per chunk of rows.
    pub fn dbias_workspace(&self) -> [usize; 2] {
        let extent @ Extent { cols, split, .. } = self.values();
        let chunk_rows =
            job::chunk_rows(self.activation.filter(|_| self.backward), split.is_some());
        // Each member of a group starts on a whole granule.
        let padding = if split.is_some() { GRANULE } else { chunk_rows };
        [extent.padded_rows(padding) / chunk_rows, cols]
    }
}

impl BufferShapes {
    /// Cuts the scales of a ragged group, which have room for any sizes, to what these rows need.
    pub fn fit_scales(&mut self, recipe: &Recipe, rows: &[usize], cols: usize) {
        for (&way, dims) in Direction::ALL.iter().zip(&mut self.scale) {
            let shapes = rows.iter().map(|&rows| scale_shape(recipe.packing(), way, rows, cols));
            match dims {
                Some(Dims::Flat(len)) => *len = shapes.map(|[outer, inner]| outer * inner).sum(),
                Some(Dims::Matrix([outer, _])) => *outer = shapes.map(|[outer, _]| outer).sum(),
                _ => {}
            }
        }
    }
}

impl<Sizes: Copy> Extent<Sizes> {
    /// The shape of one copy's elements.
    #[inline]
    pub(crate) fn data_dims(&self, packing: Packing, direction: Direction) -> Dims {
        match data_shape(packing, direction, self.rows, self.cols) {
            _ if !self.stacks(packing, direction) => {
                Dims::Flat(packing.format.data_bytes(self.rows * self.cols))
            }
            shape if packing.transposes(direction) => Dims::Matrix(shape),
            shape => Dims::RowsOfInput(shape),
        }
    }

    /// The shape of one copy's scales, padded.
    #[inline]
    pub(crate) fn scale_dims(&self, packing: Packing, direction: Direction) -> Dims {
        let of_one_matrix = |rows| Dims::Matrix(scale_shape(packing, direction, rows, self.cols));
        match self.split {
            None => of_one_matrix(self.rows),
            // Stacked members whose rows vary have the scales of one matrix, once each is padded.
            _ if self.rows_vary() && self.stacks(packing, direction) => {
                of_one_matrix(self.padded_rows(GRANULE))
            }
            _ => Dims::Flat(self.scale_bytes(packing.format, direction)),
        }
    }
}

impl Dims {
    /// As two dimensions. A flat buffer is one row.
    pub fn matrix(self) -> [usize; 2] {
        match self {
            Self::Flat(len) => [1, len],
            Self::Matrix(shape) | Self::RowsOfInput(shape) => shape,
        }
    }

    /// In the rank that suits an `x` of this shape. A scalar stays a scalar.
    pub fn beside(self, x: &[usize]) -> Vec<usize> {
        match (self, x) {
            (Self::Flat(len), _) => vec![len],
            (Self::Matrix(shape), _) => shape.to_vec(),
            (Self::RowsOfInput([_, last]), [leading @ .., _]) => [leading, &[last]].concat(),
            (Self::RowsOfInput(_), []) => Vec::new(),
        }
    }
}
