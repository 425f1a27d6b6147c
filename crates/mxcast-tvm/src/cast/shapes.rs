//! The types and shapes of results, so that Python can allocate them without knowing the rules.

use mxcast::{Direction, Format, Result};
use mxcast_core::groups::Split;
use mxcast_core::layout::{self, Coverage, TILE_BLOCKS, TILE_LINES};
use mxcast_core::shapes::{BufferShapes, Dims, InputShape};
use tvm_ffi::{Any, Array, Shape};

use super::arguments::Arguments;
use super::options::Options;

/// The options that say how bytes are read, after defaults; then the types of data and scales.
pub(super) fn storage(options: &Options, _: &mut Arguments) -> Result<Array<Any>> {
    let recipe = &options.recipe;
    recipe.check_storage()?;
    let (format, scale_type) = (recipe.format, recipe.resolved_scale_type());
    Ok(Array::new(vec![
        text(format.name()),
        recipe.rowwise.into(),
        recipe.columnwise.into(),
        recipe.swizzle.into(),
        text(scale_type.name()),
        format.has_tensor_scale().then(|| recipe.resolved_scale_bound()).into(),
        recipe.row_scaled.into(),
        recipe.hadamard.into(),
        text(format.data_dtype().name()),
        text(scale_type.dtype().name()),
    ]))
}

/// From `shape of x, backward, members, rows vary, columns vary`, the shapes of: the values, the
/// six buffers (`None` for those that the options leave out), dbias and its workspace.
pub(super) fn shapes(options: &Options, arguments: &mut Arguments) -> Result<Array<Option<Shape>>> {
    // A negative size becomes a huge one, which the core refuses.
    let x: Vec<_> = arguments.value::<Array<i64>>("shape")?.iter().map(|n| n as usize).collect();
    let backward = arguments.value("backward")?;
    let count: Option<usize> = arguments.value("the number of members")?;
    let mut vary = |name| arguments.value(name).map(|vary: bool| vary.then_some(()));
    let (rows, cols) = (vary("rows vary")?, vary("columns vary")?);
    let split = count.map(|count| Split::new(count.max(1), rows, cols));
    let input =
        InputShape { activation: options.activation, backward, split, ..InputShape::new(&x)? };

    let values = input.values();
    let BufferShapes { data, scale, amax } = input.buffers(&options.recipe, options.track_amax);
    let [amax, columnwise_amax] = amax.map(|len| len.map(Dims::Flat));
    let dims = [
        Some(Dims::RowsOfInput([values.rows, values.cols])),
        data[0],
        scale[0],
        data[1],
        scale[1],
        amax,
        columnwise_amax,
        Some(count.map_or(Dims::Flat(values.cols), |count| Dims::Matrix([count, values.cols]))),
        Some(Dims::Matrix(input.dbias_workspace())),
    ];
    let shape = |dims: Dims| dims.beside(&x).into_iter().map(|n| n as i64).collect::<Vec<_>>();
    Ok(dims.into_iter().map(|dims| dims.map(shape).map(Shape::from)).collect())
}

/// For each format, its name, block size and element bits; before them, the lines and blocks of a
/// tile of scales. PyTorch needs these to work out shapes whose sizes are symbolic.
pub(super) fn geometry(_: &Options, _: &mut Arguments) -> Result<Array<Any>> {
    let row = |format: &Format| {
        let (block, bits) = (format.block_size(), format.element_bits());
        Array::new(vec![text(format.name()), block.into(), bits.into()]).into()
    };
    Ok([TILE_LINES.into(), TILE_BLOCKS.into()]
        .into_iter()
        .chain(Format::ALL.iter().map(row))
        .collect())
}

/// The amax at which a tensor's scale is 1. Then, for the data and the compact scales of each copy:
/// the rows and columns of the values that share a byte, and whether the bytes are transposed.
pub(super) fn coverage(options: &Options, _: &mut Arguments) -> Result<Array<Any>> {
    let recipe = &options.recipe;
    let row = |Coverage { per_byte: (rows, cols), transposed }| {
        Array::<Any>::new(vec![rows.into(), cols.into(), transposed.into()]).into()
    };
    let buffers = Direction::ALL.iter().flat_map(|&way| layout::coverage(recipe.format, way));
    Ok([f64::from(recipe.range()).into()].into_iter().chain(buffers.map(row)).collect())
}

fn text(name: &str) -> Any {
    tvm_ffi::String::from(name).into()
}
