//! A quantized tensor as a recipe and buffers.

use std::cell::OnceCell;

use mxcast::{
    Buffers, DType, Dequantize, Direction, Error, Format, Groups, Recipe, Result, Tensor,
};
use mxcast_core::groups::GRANULE;
use mxcast_core::layout::{Packing, ScaleLayout, scale_shape};

use super::{Memory, Operand, Roles, run};
use crate::handles::Slot;
use crate::types::{Mode, RawStream, TypeCode, product};

/// How closely the labels of scale tensors are checked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Labels {
    /// The scales' own type, and exactly the padded shape or, if compact, the unpadded one.
    Exact,
    /// The scales' own type, and any shape that holds them.
    AnyShape,
    /// Any type too. TransformerEngine's wrapper labels the scales of its constructor float32.
    Loose,
    /// Any type and shape. The buffer begins with the unpadded scales, whatever its label says.
    Ignored,
}

/// The slots of one direction's data and scales.
#[inline]
pub fn slots(direction: Direction) -> (Slot, Slot) {
    match direction {
        Direction::Rowwise => (Slot::RowwiseData, Slot::RowwiseScaleInv),
        Direction::Columnwise => (Slot::ColumnwiseData, Slot::ColumnwiseScaleInv),
    }
}

/// A tensor or group in a block-scaled format.
pub struct Quantized {
    pub operand: Operand,
    /// The options that the tensor carries.
    pub recipe: Recipe,
    /// The rows and columns of its values.
    matrix: (usize, usize),
    /// The shapes of its scales, once a view has needed them.
    scale_shapes: [OnceCell<[usize; 2]>; 2],
}

impl Quantized {
    /// A tensor whose data gives its directions and element type.
    #[inline(always)]
    pub fn new(operand: Operand) -> Result<Self> {
        let mut this = Self::of_scales(operand)?;
        let recipe = &mut this.recipe;
        let dtype = |slot| operand.has(slot).then(|| operand.buffer(slot).dtype);
        let (rowwise, columnwise) = (dtype(Slot::RowwiseData), dtype(Slot::ColumnwiseData));
        (recipe.rowwise, recipe.columnwise) = (rowwise.is_some(), columnwise.is_some());
        recipe.transpose &= recipe.columnwise;
        let Some(first) = rowwise.or(columnwise) else {
            let rule = "it needs rowwise data, columnwise data or both";
            return Err(Error::value(operand.name, "without data", rule));
        };
        if recipe.format == Format::Mxfp8 && first.known() == Some(DType::E5M2) {
            recipe.format = Format::Mxfp8E5m2;
        }
        let (format, element) = (recipe.format, recipe.format.element_dtype());
        let check = |slot, found: Option<TypeCode>| match found {
            Some(found) if found.known() != Some(element) => {
                let rule = format_args!("{format} data must be {element}");
                Err(Error::dtype(operand.label(slot), found, rule))
            }
            _ => Ok(()),
        };
        check(Slot::RowwiseData, rowwise)?;
        check(Slot::ColumnwiseData, columnwise)?;
        Ok(this)
    }

    /// A tensor of which only the scales matter.
    #[inline(always)]
    pub fn of_scales(operand: Operand) -> Result<Self> {
        let parts = operand.parts;
        let format = parts.mode.format().ok_or_else(|| {
            parts.mode.refuse(operand.name, "a quantized tensor must be MXFP8, NVFP4 or MXFP4")
        })?;
        let mut recipe = Recipe::new(format);
        (recipe.swizzle, recipe.row_scaled) = (parts.swizzled, parts.row_scaled);
        recipe.transpose = parts.mode == Mode::MXFP8_TRANSPOSED;
        if format.has_tensor_scale() {
            recipe.scale_type = Some(parts.nvfp4_scale_type());
            recipe.scale_bound = parts.scale_bound;
        }
        let (rows, cols) = operand.matrix();
        if rows
            .max(1)
            .checked_mul(cols.max(1))
            .is_none_or(|len| len > isize::MAX as usize / GRANULE)
        {
            return Err(Error::shape(operand.name, &[rows, cols], "no tensor is so large"));
        }
        Ok(Self { operand, recipe, matrix: (rows, cols), scale_shapes: Default::default() })
    }

    /// What places its scales. The recipe's own answer needs to know the directions.
    #[inline]
    pub fn packing(&self) -> Packing {
        Packing { format: self.recipe.format, transpose: self.recipe.transpose }
    }

    #[inline]
    fn is_empty(&self) -> bool {
        self.matrix.0 == 0 || self.matrix.1 == 0
    }

    /// Whether this is a group that TransformerEngine treats as one tall matrix: MXFP8 members of
    /// one shape, whose scales are not whole tiles. A group with an `align` is never one.
    #[inline]
    pub fn is_tall(&self) -> bool {
        self.operand.group.is_some_and(|group| {
            let (rows, _) = self.matrix;
            self.operand.parts.mode == Mode::MXFP8
                && group.count > 1
                && group.align.is_none()
                && !group.varies()
                && rows.is_multiple_of(group.count)
                && !(rows / group.count).is_multiple_of(GRANULE)
        })
    }

    /// The rows that a group's scales have room for, if they are fewer than its logical shape has.
    ///
    /// TransformerEngine never touches the rows after the last member, so its callers may allocate
    /// none. The scales' length is then the only sign of where the buffers end.
    #[inline]
    pub fn allocated_rows(&self) -> Option<usize> {
        let (Self { operand, recipe, .. }, (rows, cols)) = (self, self.matrix);
        operand
            .group
            .filter(|group| group.only_rows_vary() && group.align.is_none() && cols > 0)?;
        let room = |&direction: &Direction| {
            let per_granule = product(&scale_shape(self.packing(), direction, GRANULE, cols));
            (operand.buffer(slots(direction).1).shape.len() / per_granule).saturating_mul(GRANULE)
        };
        let stored = Direction::ALL.iter().filter(|&&direction| recipe.has(direction));
        let allocated = stored.map(room).min().filter(|room| (1..rows).contains(room))?;
        // If sizes on the host need more, the scales are too short, and the core says so.
        let members = operand.members(&mut Memory::default()).ok()?;
        Groups::checked_extent(&members, allocated, cols).is_ok().then_some(allocated)
    }

    /// Checks that the scales of `direction` are there, and returns their type.
    #[inline(always)]
    pub fn scale_dtype(&self, direction: Direction, labels: Labels) -> Result<DType> {
        let (operand, (_, slot)) = (&self.operand, slots(direction));
        let (found, dtype) =
            (operand.buffer(slot).dtype, self.recipe.resolved_scale_type().dtype());
        match labels {
            _ if self.is_empty() => Ok(dtype),
            _ if !operand.has(slot) => Err(operand.missing(slot)),
            Labels::Exact | Labels::AnyShape if found.known() != Some(dtype) => {
                let rule = format_args!("these {} scales must be {dtype}", self.recipe.format);
                Err(Error::dtype(operand.label(slot), found, rule))
            }
            _ => Ok(dtype),
        }
    }

    /// The scales of a tensor, or of a group that is one tall matrix.
    #[inline(always)]
    pub fn matrix_scales(
        &self,
        direction: Direction,
        labels: Labels,
        memory: &mut Memory,
    ) -> Result<Tensor<'_>> {
        let dtype = self.scale_dtype(direction, labels)?;
        let (operand, (_, slot)) = (&self.operand, slots(direction));
        let (buffer, (rows, cols)) = (operand.buffer(slot), self.matrix);
        let padded = || scale_shape(self.packing(), direction, rows, cols);
        let unpadded =
            || ScaleLayout::new(self.packing(), direction, rows, cols, false).unpadded_shape();
        match buffer.shape.sizes() {
            _ if self.is_empty() || operand.group.is_some() => {}
            found if labels == Labels::Exact && found != padded() && found != unpadded() => {
                let (padded, unpadded) = (padded(), unpadded());
                let rule = format_args!(
                    "the scales of {rows} x {cols} values must be {padded:?} or, if compact, {unpadded:?}"
                );
                return Err(Error::shape(operand.label(slot), found, rule));
            }
            [_, _] if labels != Labels::Ignored => {
                return memory.view_as(operand.label(slot), buffer, dtype);
            }
            _ => {}
        }
        let shape = self.scale_shapes[direction as usize]
            .get_or_init(|| if labels == Labels::Ignored { unpadded() } else { padded() });
        memory.window(operand.label(slot), buffer, Some(dtype), 0, shape)
    }

    /// The flat scales of a group.
    pub fn group_scales(
        &self,
        direction: Direction,
        memory: &mut Memory,
    ) -> Result<Tensor<'static>> {
        self.scale_dtype(direction, Labels::AnyShape)?;
        self.operand.view(slots(direction).1, memory)
    }

    /// The data and scales of one direction.
    #[inline(always)]
    fn side(
        &self,
        direction: Direction,
        labels: Labels,
        memory: &mut Memory,
    ) -> Result<[Option<Tensor<'_>>; 2]> {
        let (operand, (slot, _)) = (&self.operand, slots(direction));
        let [data, scales] = match operand.group {
            None => [operand.view(slot, memory)?, self.matrix_scales(direction, labels, memory)?],
            Some(_) if self.is_tall() => [
                operand.whole_group(slot, memory)?,
                self.matrix_scales(direction, Labels::AnyShape, memory)?,
            ],
            Some(_) if operand.is_cut() => {
                [operand.whole_group(slot, memory)?, self.group_scales(direction, memory)?]
            }
            Some(_) => [operand.view(slot, memory)?, self.group_scales(direction, memory)?],
        };
        Ok([Some(data), Some(scales)])
    }

    /// Fills `buffers` with the data and scales of the recipe's directions, and NVFP4's amaxes.
    #[inline(always)]
    pub fn fill<'a>(
        &'a self,
        buffers: &mut Buffers<'a>,
        labels: Labels,
        memory: &mut Memory,
    ) -> Result<()> {
        let Self { operand, recipe, .. } = self;
        if recipe.rowwise {
            [buffers.data, buffers.scale] = self.side(Direction::Rowwise, labels, memory)?;
        }
        if recipe.columnwise {
            [buffers.columnwise_data, buffers.columnwise_scale] =
                self.side(Direction::Columnwise, labels, memory)?;
        }
        if recipe.format.has_tensor_scale() {
            buffers.amax = operand.pointed(Slot::Amax, memory)?;
            buffers.columnwise_amax = operand.pointed(Slot::ColumnwiseAmax, memory)?;
            if recipe.row_scaled && self.matrix.0 == 0 {
                // An amax for each of no rows has no pointer.
                buffers.amax = Some(operand.view(Slot::Amax, memory)?);
            }
        }
        Ok(())
    }
}

/// Decodes a tensor or a group, from its rowwise copy if it has one.
pub fn dequantize(input: Operand, output: Operand, stream: RawStream) -> Result<()> {
    let mut input = Quantized::new(input)?;
    input.recipe.columnwise &= !input.recipe.rowwise;
    if let Some(rows) = input.allocated_rows() {
        output.check_matches(&input.operand, input.matrix)?;
        return dequantize(input.operand.first_rows(rows), output.first_rows(rows), stream);
    }
    if input.is_tall() && input.recipe.swizzle {
        let first = "kNVTEGroupedWithGEMMSwizzledScales";
        let reason = "the scales could be those of one tall matrix, or of each member";
        return Err(Error::conflict(first, "members whose rows are no multiple of 128", reason));
    }
    let request = Memory::settle(|memory| {
        let mut request = Dequantize::new(Buffers::default(), input.recipe, output.values(memory)?);
        output.check_matches(&input.operand, input.matrix)?;
        input.fill(&mut request.input, Labels::Exact, memory)?;
        request.groups = input.operand.members(memory)?.filter(|_| !input.is_tall());
        Ok(request)
    })?;
    let values = [Some(("out", &output)), None, None];
    run(&request, &Roles { values, quantized: Some(&input.operand) }, stream)
}
