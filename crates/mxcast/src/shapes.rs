//! What to allocate for a cast.

use mxcast_core::groups::Extent;
use mxcast_core::layout::{data_shape, scale_shape};
use mxcast_core::request::{Groups, Input};
use mxcast_core::{DType, Device, Direction, Format, Recipe, Result, Tensor};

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
        let null = std::ptr::null_mut();
        // SAFETY: a view with a null pointer claims no memory.
        let x = unsafe { Tensor::from_raw_parts(null, DType::F32, shape, None, Device::Cpu)? };
        Self::of(&x.into(), recipe)
    }

    /// The shapes for `input`, which may have a gated activation or groups. The scales of a group
    /// are one flat row, and so is its data unless the members stack into one matrix.
    pub fn of(input: &Input, recipe: impl Into<Recipe>) -> Result<Self> {
        let recipe = recipe.into();
        recipe.check_storage()?;
        let (rows, cols) = input.matrix();
        let extent = Groups::checked_extent(&input.groups, rows, cols)?;
        let [(data, scale, amax), (columnwise_data, columnwise_scale, columnwise_amax)] =
            [Direction::Rowwise, Direction::Columnwise].map(|direction| {
                let (format, wanted) = (recipe.format, recipe.has(direction));
                let amaxes = extent.amax_len(direction, recipe.row_scaled);
                (
                    wanted.then(|| data(format, direction, &extent)),
                    wanted.then(|| scales(&recipe, direction, &extent)),
                    (wanted && format.has_tensor_scale()).then_some([amaxes]),
                )
            });
        Ok(Self { data, scale, columnwise_data, columnwise_scale, amax, columnwise_amax })
    }
}

fn data(format: Format, direction: Direction, extent: &Extent) -> [usize; 2] {
    match extent.stacks(format, direction) {
        true => data_shape(format, direction, extent.rows, extent.cols),
        false => [1, format.data_bytes(extent.rows * extent.cols)],
    }
}

fn scales(recipe: &Recipe, direction: Direction, extent: &Extent) -> [usize; 2] {
    match extent.split {
        None => scale_shape(recipe.format, direction, extent.rows, extent.cols),
        Some(_) => [1, extent.scale_bytes(recipe.format, direction)],
    }
}
