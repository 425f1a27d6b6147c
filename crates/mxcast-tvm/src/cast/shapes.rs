//! The types and shapes of results, so that Python can allocate them without knowing the rules.

use mxcast::{Direction, Format, Result};
use mxcast_core::groups::{GRANULE, Split};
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
        recipe.packing().transpose.into(),
        recipe.pad_scales.into(),
        options.group_align.into(),
        text(format.data_dtype().name()),
        text(scale_type.dtype().name()),
    ]))
}

/// From `shape of x, backward, members, rows vary, columns vary, the rows if they are known`: whether
/// the room that scales need depends on those rows. Then the shapes of the values, the six buffers
/// (`None` for those that the options leave out), dbias and its workspace.
pub(super) fn shapes(options: &Options, arguments: &mut Arguments) -> Result<Array<Any>> {
    // A negative size becomes a huge one, which the core refuses.
    let x: Vec<_> = arguments.value::<Array<i64>>("shape")?.iter().map(|n| n as usize).collect();
    let backward = arguments.value("backward")?;
    let count: Option<usize> = arguments.value("the number of members")?;
    let mut vary = |name| arguments.value(name).map(|vary: bool| vary.then_some(()));
    let (rows, cols) = (vary("rows vary")?, vary("columns vary")?);
    let align = [options.group_align.max(1), GRANULE];
    let split = count.map(|count| Split { count: count.max(1), rows, cols, align });
    let input =
        InputShape { activation: options.activation, backward, split, ..InputShape::new(&x)? };

    let values = input.values();
    let mut buffers = input.buffers(&options.recipe, options.track_amax);
    if let Some(sizes) = arguments.list("group_sizes")? {
        // Python has had `check_sizes` look at them.
        let sizes: Vec<_> = sizes.into_iter().map(|size| size as usize).collect();
        buffers.fit_scales(&options.recipe, &sizes, values.cols);
    }
    let BufferShapes { data, scale, amax } = buffers;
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
    let shapes = dims.into_iter().map(|dims| dims.map(shape).map(Shape::from).into());
    Ok([values.is_ragged().into()].into_iter().chain(shapes).collect())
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
    let buffers = Direction::ALL.iter().flat_map(|&way| layout::coverage(recipe.packing(), way));
    Ok([f64::from(recipe.range()).into()].into_iter().chain(buffers.map(row)).collect())
}

fn text(name: &str) -> Any {
    tvm_ffi::String::from(name).into()
}
