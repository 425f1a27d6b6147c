//! The tensors that hold a quantized result, and the shapes that they must have.

use std::ptr;

use super::operands::{Access, Operands, required};
use crate::groups::Extent;
use crate::job::{GlobalAmax, Scales, Side};
use crate::layout::{ScaleLayout, data_shape, scale_shape};
use crate::{Checked, DType, Device, Direction, Recipe, Refusal, Tensor};

/// The parts of a quantized tensor. Data and scales have their own types, or uint8.
///
/// Compact scales may have any two-dimensional shape that holds them; swizzled ones need the room
/// of the padded shape. The buffers of a group are flat, and need only be large enough.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Buffers<'a> {
    /// The rowwise elements.
    pub data: Option<Tensor<'a>>,
    /// The rowwise scales.
    pub scale: Option<Tensor<'a>>,
    /// The columnwise elements. Those of the FP4 formats are transposed.
    pub columnwise_data: Option<Tensor<'a>>,
    /// The columnwise scales.
    pub columnwise_scale: Option<Tensor<'a>>,
    /// Float32: one amax per member, or per row if row-scaled.
    pub amax: Option<Tensor<'a>>,
    /// NVFP4: the amax of the columnwise copy. If it is absent, `amax` serves both.
    pub columnwise_amax: Option<Tensor<'a>>,
}

impl Buffers<'_> {
    /// Claims the data and scales of one direction. The side has no amax yet.
    #[inline(always)]
    pub(super) fn side(
        &self,
        recipe: &Recipe,
        direction: Direction,
        extent: &Extent,
        access: Access,
        operands: &mut Operands,
    ) -> Checked<Side> {
        let parts = match direction {
            Direction::Rowwise => [("data", &self.data), ("scale", &self.scale)],
            Direction::Columnwise => [
                ("columnwise_data", &self.columnwise_data),
                ("columnwise_scale", &self.columnwise_scale),
            ],
        };
        claim_side(parts, recipe, direction, extent, access, operands)
    }

    /// Claims both amaxes, as (rowwise, columnwise). One tensor passed twice counts as the first.
    #[inline]
    pub(super) fn amaxes(
        &self,
        per_line: bool,
        extent: &Extent,
        access: Access,
        operands: &mut Operands,
    ) -> Checked<[*mut f32; 2]> {
        if per_line && extent.cols_vary() {
            let reason = "it needs members of one width";
            return Err(Refusal::conflict("row_scaled", "group_columns", reason));
        }
        let len = |direction| extent.amax_len(direction, per_line);
        let rowwise = operands.floats("amax", &self.amax, len(Direction::Rowwise), access)?;
        if !per_line && self.columnwise_amax.is_some_and(|amax| amax.data() == rowwise.cast()) {
            return Ok([rowwise, ptr::null_mut()]);
        }
        Ok([
            rowwise,
            operands.floats(
                "columnwise_amax",
                &self.columnwise_amax,
                len(Direction::Columnwise),
                access,
            )?,
        ])
    }
}

/// Claims one copy's data and scales, each under the name beside it.
#[inline(always)]
pub(super) fn claim_side(
    [(data_name, data), (scale_name, scale)]: [(&'static str, &Option<Tensor>); 2],
    recipe: &Recipe,
    direction: Direction,
    extent: &Extent,
    access: Access,
    operands: &mut Operands,
) -> Checked<Side> {
    let data = required(data_name, data, direction.name())?;
    let scale = required(scale_name, scale, direction.name())?;
    check_data(data_name, data, recipe, direction, extent)?;
    let layout = scale_layout(scale_name, scale, recipe, direction, extent, operands)?;
    Ok(Side {
        data: operands.claim(data_name, data, access)?,
        scales: Scales {
            data: operands.claim(scale_name, scale, access)?,
            layout,
            len: scale.len(),
        },
        // An amax equal to the range makes the tensor's scale 1.
        amax: GlobalAmax { data: ptr::null(), value: recipe.range(), is_gain: false },
        record: ptr::null_mut(),
    })
}

#[inline(always)]
fn check_data(
    name: &str,
    data: &Tensor,
    recipe: &Recipe,
    direction: Direction,
    extent: &Extent,
) -> Checked {
    let (format, Extent { rows, cols, .. }) = (recipe.format, *extent);
    let (found, element) = (data.dtype(), format.element_dtype());
    if found != element && found != DType::U8 && found != format.data_dtype() {
        let rule = format_args!("{format} data must be {element} or uint8");
        return Err(Refusal::dtype(name, found, rule));
    }
    let (row_multiple, col_multiple) = extent.multiples();
    let length = direction.orient(row_multiple, col_multiple).1;
    if format.packs_pairs() && length % 2 == 1 && !extent.is_empty() {
        if direction == Direction::Columnwise && extent.rows_vary() {
            let rule = format_args!("columnwise {format} packs pairs of rows, so it must be even");
            return Err(Refusal::value("group_align", length, rule));
        }
        let rule = format_args!(
            "{direction} {format} packs pairs along a dimension that must be even, not {length}"
        );
        return Err(Refusal::shape("the tensor", &[rows, cols], rule));
    }
    if extent.split.is_some() {
        // An odd capacity ends in an element that no FP4 member can have.
        let bytes = format.data_bytes(rows * cols);
        let rule = format_args!("the {direction} data of this group needs {bytes} bytes");
        return match data.len() * found.bits() >= bytes * 8 {
            true => Ok(()),
            false => Err(Refusal::shape(name, data.shape(), rule)),
        };
    }
    let fits = match rows * cols * element.bits() {
        bits if data.len() * found.bits() != bits => false,
        0 => true,
        _ if recipe.packing().transposes(direction) => {
            data.shape().first().map_or(1, |&first| first) == cols
        }
        _ => data.matrix().0 == rows,
    };
    if !fits {
        let [outer, bytes] = data_shape(recipe.packing(), direction, rows, cols);
        let inner = bytes * 8 / found.bits();
        let rule = format_args!(
            "{direction} {format} data of {rows} x {cols} values is [{outer}, {inner}] of {found}"
        );
        return Err(Refusal::shape(name, data.shape(), rule));
    }
    Ok(())
}

/// The layout that `scale` holds, in the order that the recipe names.
#[inline(always)]
pub(super) fn scale_layout(
    name: &str,
    scale: &Tensor,
    recipe: &Recipe,
    direction: Direction,
    extent: &Extent,
    operands: &Operands,
) -> Checked<ScaleLayout> {
    let (format, Extent { rows, cols, .. }) = (recipe.format, *extent);
    let standard = ScaleLayout::new(recipe.packing(), direction, rows, cols, recipe.swizzle);
    if extent.is_empty() {
        return Ok(standard);
    }
    let dtype = recipe.resolved_scale_type().dtype();
    if scale.dtype() != dtype && scale.dtype() != DType::U8 {
        let rule = format_args!("these scales must be {dtype} or uint8");
        return Err(Refusal::dtype(name, scale.dtype(), rule));
    }
    if extent.split.is_some() {
        if !recipe.pad_scales {
            let reason = "each member's scales are padded";
            return Err(Refusal::conflict("`pad_scales`=false", "group_sizes", reason));
        }
        let bytes = match (extent.is_ragged(), operands.device()) {
            (false, _) => extent.scale_bytes(format, direction),
            // SAFETY: the sizes are on the call's device.
            (true, Some(Device::Cpu)) => unsafe { extent.members() }
                .last()
                .map_or(0, |member| member.end_of_scales(format, direction)),
            // See `Scales::len`.
            (true, _) => 0,
        };
        let rule = format_args!("the {direction} scales of this group need {bytes} bytes");
        return if scale.len() >= bytes {
            Ok(standard)
        } else {
            Err(Refusal::shape(name, scale.shape(), rule))
        };
    }
    let padded = || scale_shape(recipe.packing(), direction, rows, cols);
    let layout = match *scale.shape() {
        [outer, inner] if recipe.swizzle => {
            (outer >= padded()[0] && inner >= padded()[1]).then_some(standard)
        }
        [outer, inner] => standard.within([outer, inner]),
        _ => (scale.len() == standard.bytes()).then_some(standard),
    };
    layout.ok_or_else(|| {
        let padded = padded();
        let rule = format_args!(
            "the {direction} {format} scales of {rows} x {cols} values are {padded:?}"
        );
        Refusal::shape(name, scale.shape(), rule)
    })
}
