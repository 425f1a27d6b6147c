//! What to allocate for a cast.

use mxcast_core::request::{Groups, Input};
use mxcast_core::shapes::{BufferShapes, Dims, InputShape};
use mxcast_core::{Device, Recipe, Result, Tensor};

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
    /// The rowwise scales, padded unless [`Recipe::pad_scales`] is off.
    pub scale: Option<[usize; 2]>,
    /// The columnwise elements.
    pub columnwise_data: Option<[usize; 2]>,
    /// The columnwise scales, likewise.
    pub columnwise_scale: Option<[usize; 2]>,
    /// NVFP4: the amax of the rowwise copy.
    pub amax: Option<[usize; 1]>,
    /// NVFP4: the amax of the columnwise copy.
    pub columnwise_amax: Option<[usize; 1]>,
}

impl Shapes {
    /// The shapes for a tensor of `shape`. All dimensions but the last count as rows.
    pub fn new(shape: &[usize], recipe: impl Into<Recipe>) -> Result<Self> {
        Self::for_input(InputShape::new(shape)?, recipe.into(), None)
    }

    /// The shapes for `input`, which may have a gated activation or groups. The scales of a group
    /// are one flat row, and so is its data unless the members stack into one matrix.
    ///
    /// Where members need not have a multiple of 128 rows, the scales are exactly those of the
    /// sizes if the input is on the CPU. On a GPU they have room for any sizes.
    ///
    /// ```
    /// use mxcast::{Format, Groups, Input, Shapes, Tensor};
    ///
    /// let mut groups = Groups::by_rows(Tensor::new(&[3_i32, 0, 7], &[3])?);
    /// groups.align = 1;
    /// let mut input = Input::from(Tensor::new(&[1.0_f32; 320], &[10, 32])?);
    /// input.groups = Some(groups);
    /// let shapes = Shapes::of(&input, Format::Mxfp8)?;
    /// assert_eq!((shapes.data, shapes.scale), (Some([10, 32]), Some([1, 2 * 128 * 4])));
    /// # Ok::<(), mxcast::Error>(())
    /// ```
    pub fn of(input: &Input, recipe: impl Into<Recipe>) -> Result<Self> {
        let (rows, cols) = input.matrix();
        let extent = Groups::checked_extent(&input.groups, rows, cols)?;
        let sizes = input.groups.and_then(|groups| groups.rows).filter(|_| !extent.cols_vary());
        let is_on_cpu = |sizes: Tensor| [sizes.device(), input.x.device()] == [Device::Cpu; 2];
        // SAFETY: only rows vary, and their sizes are on the CPU.
        let heights = || unsafe { extent.members() }.map(|member| member.rows).collect();
        let heights = (extent.is_ragged() && sizes.is_some_and(is_on_cpu)).then(heights);
        Self::for_input(input.shape(), recipe.into(), heights)
    }

    /// `heights` are the rows of a ragged group's members, if they are known.
    fn for_input(input: InputShape, recipe: Recipe, heights: Option<Vec<usize>>) -> Result<Self> {
        recipe.check_storage()?;
        let mut shapes = input.buffers(&recipe, false);
        if let Some(heights) = heights {
            shapes.fit_scales(&recipe, &heights, input.values().cols);
        }
        let BufferShapes { data, scale, amax } = shapes;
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
