//! The types and shapes of results, so that Python can allocate them without knowing the rules.

use std::ptr;

use mxcast::{DType, Device, Direction, Groups, Input, Recipe, Result, Tensor};
use mxcast_core::groups::{Extent, Integers, Split};
use mxcast_core::layout::{data_shape, scale_shape};
use tvm_ffi::{Any, Array, Shape};

use super::arguments::Arguments;
use super::options::Options;

/// The options that say how bytes are read, after defaults; then the types of data and scales.
pub(super) fn storage(options: &Options, _: &mut Arguments) -> Result<Array<Any>> {
    let recipe = &options.recipe;
    recipe.check_storage()?;
    let (format, scale_type) = (recipe.format, recipe.resolved_scale_type());
    let data = format.data_dtype();
    let text = |name: &str| Any::from(tvm_ffi::String::from(name));
    Ok(Array::new(vec![
        text(format.name()),
        recipe.rowwise.into(),
        recipe.columnwise.into(),
        recipe.swizzle.into(),
        text(scale_type.name()),
        format.has_tensor_scale().then(|| recipe.resolved_scale_bound()).into(),
        recipe.row_scaled.into(),
        recipe.hadamard.into(),
        text(data.name()),
        text(scale_type.dtype().name()),
    ]))
}

/// From `shape of x, backward, members, rows vary, columns vary`, the shapes of: the values, the
/// six buffers (`None` for those that the options leave out), dbias and its workspace.
pub(super) fn shapes(options: &Options, arguments: &mut Arguments) -> Result<Array<Option<Shape>>> {
    let x_shape = dimensions(arguments.value("shape")?);
    let backward: bool = arguments.value("backward")?;
    let count: Option<usize> = arguments.value("the number of members")?;
    let vary: [bool; 2] = [arguments.value("rows vary")?, arguments.value("columns vary")?];

    // The rules ask which tensors there are, and never read them.
    // SAFETY: a view with a null pointer describes no memory.
    let x = unsafe {
        Tensor::from_raw_parts(ptr::null_mut(), DType::F32, &x_shape, None, Device::Cpu)
    }?;
    let mut input = Input::from(x);
    (input.activation, input.grad) = (options.activation, backward.then_some(x));
    input.groups = count.map(|count| {
        let mut groups = Groups::uniform(count);
        groups.rows = vary[0].then_some(x);
        groups
    });
    let (rows, cols) = input.matrix();
    let sizes = vary.map(|vary| vary.then_some(Integers { data: ptr::null_mut(), wide: true }));
    let split = count.map(|count| Split { count: count.max(1), rows: sizes[0], cols: sizes[1] });
    let extent = Extent { rows, cols, split };

    let recipe = &options.recipe;
    let side = |direction| {
        let shapes = recipe.has(direction).then(|| side(recipe, direction, &extent, &x_shape));
        shapes.unzip().into()
    };
    let amax = |direction| {
        let tracked = options.track_amax && direction == Direction::Rowwise;
        let present =
            if recipe.format.has_tensor_scale() { recipe.has(direction) } else { tracked };
        present.then(|| vec![extent.amax_len(direction, recipe.row_scaled)])
    };
    let sides: [[Option<Vec<usize>>; 2]; 2] = [Direction::Rowwise, Direction::Columnwise].map(side);
    let shapes = [Some(with_last(&x_shape, cols))]
        .into_iter()
        .chain(sides.into_iter().flatten())
        .chain([amax(Direction::Rowwise), amax(Direction::Columnwise)])
        .chain([Some(count.into_iter().chain([cols]).collect())])
        .chain([Some(input.dbias_workspace_shape().to_vec())]);
    let signed = |shape: Vec<usize>| shape.into_iter().map(|size| size as i64).collect::<Vec<_>>();
    Ok(shapes.map(|shape| shape.map(signed).map(Shape::from)).collect())
}

/// The shapes of one direction's data and scales. Data keeps the rank of `x` unless it is
/// transposed, and a group's buffers are flat unless the members stack into one matrix.
fn side(
    recipe: &Recipe,
    direction: Direction,
    extent: &Extent,
    x_shape: &[usize],
) -> (Vec<usize>, Vec<usize>) {
    let (format, Extent { rows, cols, split }) = (recipe.format, *extent);
    let transposed = format.transposes(direction);
    let stacks = extent.stacks(format, direction);
    let data = match data_shape(format, direction, rows, cols) {
        _ if !stacks => vec![format.data_bytes(rows * cols)],
        shape if transposed => shape.to_vec(),
        [_, bytes] => with_last(x_shape, bytes),
    };
    let scale = match scale_shape(format, direction, rows, cols) {
        shape if split.is_none() => shape.to_vec(),
        shape if stacks && extent.rows_vary() => shape.to_vec(),
        _ => vec![extent.scale_bytes(format, direction)],
    };
    (data, scale)
}

/// `shape` with another last dimension. A scalar stays one.
fn with_last(shape: &[usize], last: usize) -> Vec<usize> {
    shape.split_last().map_or_else(Vec::new, |(_, outer)| [outer, &[last]].concat())
}

/// A negative size becomes a huge one, which the core refuses.
fn dimensions(shape: Array<i64>) -> Vec<usize> {
    shape.iter().map(|size| size as usize).collect()
}
