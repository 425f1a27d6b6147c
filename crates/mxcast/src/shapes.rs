//! What to allocate for a cast.

use mxcast_core::request::{Groups, Input};
use mxcast_core::shapes::{BufferShapes, Dims, InputShape};
use mxcast_core::{Recipe, Result};

/// The shape of each of the [`Buffers`](crate::Buffers) that a cast fills, or `None` if it needs
/// no such buffer. Data and scales are counted in bytes, and amaxes in `f32`.
///
/// ```
/// use mxcast::{Format, Shapes};
///
/// let shapes = Shapes::new(&[3, 11, 96], Format::Nvfp4)?;
/// assert_eq!(shapes.data, Some([33, 48]));
/// assert_eq!(shapes.scale, Some([128, 8]));
/// assert_eq!(shapes.amax, Some([1]));
/// assert_eq!(shapes.columnwise_data, None);
/// # Ok::<(), mxcast::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shapes {
    /// The rowwise elements.
    pub data: Option<[usize; 2]>,
    /// The rowwise scales, padded.
    pub scale: Option<[usize; 2]>,
    /// The columnwise elements.
    pub columnwise_data: Option<[usize; 2]>,
    /// The columnwise scales, padded.
    pub columnwise_scale: Option<[usize; 2]>,
    /// NVFP4: the amax of the rowwise copy.
    pub amax: Option<[usize; 1]>,
    /// NVFP4: the amax of the columnwise copy.
    pub columnwise_amax: Option<[usize; 1]>,
}

impl Shapes {
    /// The shapes for a tensor of `shape`. All dimensions but the last count as rows.
    pub fn new(shape: &[usize], recipe: impl Into<Recipe>) -> Result<Self> {
        Self::for_input(InputShape::new(shape)?, recipe.into())
    }

    /// The shapes for `input`, which may have a gated activation or groups. The scales of a group
    /// are one flat row, and so is its data unless the members stack into one matrix.
    pub fn of(input: &Input, recipe: impl Into<Recipe>) -> Result<Self> {
        let (rows, cols) = input.matrix();
        Groups::checked_extent(&input.groups, rows, cols)?;
        Self::for_input(input.shape(), recipe.into())
    }

    fn for_input(input: InputShape, recipe: Recipe) -> Result<Self> {
        recipe.check_storage()?;
        let BufferShapes { data, scale, amax } = input.buffers(&recipe, false);
        let [data, columnwise_data] = data.map(|dims| dims.map(Dims::matrix));
        let flat_if_grouped = |dims: Dims| match dims.matrix() {
            [rows, cols] if input.split.is_some() => [1, rows * cols],
            shape => shape,
        };
        let [scale, columnwise_scale] = scale.map(|dims| dims.map(flat_if_grouped));
        let [amax, columnwise_amax] = amax.map(|len| len.map(|len| [len]));
        Ok(Self { data, scale, columnwise_data, columnwise_scale, amax, columnwise_amax })
    }
}
