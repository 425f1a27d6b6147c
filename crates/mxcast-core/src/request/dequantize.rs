//! Calls that read a quantized tensor.

use super::buffers::scale_layout;
use super::operands::{Access, Operands, float_of, required};
use super::unquantized::check_whole_runs;
use super::{Buffers, Groups, Request};
use crate::config::DecodeConfig;
use crate::groups::Extent;
use crate::job::{Decode, Job, Plan, Relayout, Scales, Side, Stage};
use crate::{Checked, Direction, Recipe, Tensor};

/// Turns a quantized tensor back into values, from its rowwise copy if the recipe has one.
///
/// A columnwise copy that went through the Hadamard transform is rotated back.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Dequantize<'a> {
    /// The quantized tensor. NVFP4 without an amax has a tensor scale of 1, unless it is row-scaled.
    pub input: Buffers<'a>,
    /// How it was made. Only the options that say how bytes are read matter.
    pub recipe: Recipe,
    /// Its division into members.
    pub groups: Option<Groups<'a>>,
    /// Receives the values, and gives their shape.
    pub output: Tensor<'a>,
}

impl<'a> Dequantize<'a> {
    /// Decodes `input` into `output`.
    pub fn new(input: Buffers<'a>, recipe: impl Into<Recipe>, output: Tensor<'a>) -> Self {
        Self { input, recipe: recipe.into(), groups: None, output }
    }

    /// Checks that every copy in `input` could be decoded into values of `shape`.
    #[doc(hidden)]
    pub fn check(
        input: &Buffers,
        recipe: Recipe,
        groups: Option<Groups>,
        shape: &[usize],
    ) -> Checked {
        recipe.check_storage()?;
        let (rows, cols) = crate::tensor::checked_matrix(shape)?;
        let operands = &mut Operands::new();
        let extent = Groups::extent(&groups, rows, cols, operands)?;
        if recipe.rowwise {
            stored_side(input, &recipe, &extent, operands)?;
        }
        if recipe.columnwise {
            if recipe.hadamard.is_some() {
                check_whole_runs("the tensor", shape, &extent)?;
            }
            stored_side(input, &Recipe { rowwise: false, ..recipe }, &extent, operands)?;
        }
        Ok(())
    }
}

impl<'a> Request<'a> for Dequantize<'a> {
    fn plan(&self, plan: &mut Plan<'a>) -> Checked {
        let Self { input, recipe, output, .. } = self;
        recipe.check_storage()?;
        let direction = if recipe.rowwise { Direction::Rowwise } else { Direction::Columnwise };
        let dtype = float_of("out", output)?;
        let (rows, cols) = output.matrix();
        let operands = &mut Operands::new();
        let values = operands.claim("out", output, Access::Write)?;
        let extent = Groups::extent(&self.groups, rows, cols, operands)?;
        let hadamard = recipe.hadamard.filter(|_| direction == Direction::Columnwise);
        if hadamard.is_some() {
            check_whole_runs("out", output.shape(), &extent)?;
        }
        let side = stored_side(input, recipe, &extent, operands)?;
        let config = DecodeConfig {
            format: recipe.format,
            scale_type: recipe.resolved_scale_type(),
            direction,
            swizzle: recipe.swizzle,
            row_scaled: recipe.row_scaled,
            rotated: hadamard.is_some(),
            transpose: direction == Direction::Columnwise && recipe.packing().transpose,
            grouped: self.groups.is_some(),
            ragged: extent.is_ragged(),
            dtype,
        };
        if !extent.is_empty() {
            let (range, hadamard_mask) = (recipe.range(), hadamard.unwrap_or(0));
            let decode = Decode { config, extent, side, range, hadamard_mask, output: values };
            plan.set(Stage::Main, Job::Decode(decode));
        }
        plan.place(operands.device())
    }
}

/// Claims the copy that is decoded, with its amaxes: the rowwise one if the recipe has it.
#[inline(always)]
fn stored_side(
    input: &Buffers,
    recipe: &Recipe,
    extent: &Extent,
    operands: &mut Operands,
) -> Checked<Side> {
    let direction = if recipe.rowwise { Direction::Rowwise } else { Direction::Columnwise };
    let mut side = input.side(recipe, direction, extent, Access::Read, operands)?;
    if recipe.format.has_tensor_scale() {
        let columnwise_amax = input.columnwise_amax.filter(|_| !recipe.rowwise);
        let amax = input
            .amax
            .filter(|_| recipe.rowwise || (columnwise_amax.is_none() && !recipe.row_scaled));
        if recipe.row_scaled && !extent.is_empty() {
            let name = direction.orient("amax", "columnwise_amax").0;
            required(name, &amax.or(columnwise_amax), "row_scaled")?;
        }
        let used = Buffers { amax, columnwise_amax, ..Buffers::default() };
        let amaxes = used.amaxes(recipe.row_scaled, extent, Access::Read, operands)?;
        side.amax.data = amaxes[usize::from(amax.is_none())];
    }
    Ok(side)
}

/// Moves scales between the compact and the swizzled order, and zeroes their padding.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Swizzle<'a> {
    /// The scales.
    pub input: Tensor<'a>,
    /// How they were made. Its `swizzle` says which order they are in now.
    pub recipe: Recipe,
    /// The copy that they belong to.
    pub direction: Direction,
    /// The rows and columns of the values that were quantized.
    pub matrix: (usize, usize),
    /// Their division into members.
    pub groups: Option<Groups<'a>>,
    /// Receives the scales in the other order.
    pub output: Tensor<'a>,
}

impl<'a> Swizzle<'a> {
    /// Reorders `input` into `output`.
    pub fn new(
        input: Tensor<'a>,
        recipe: impl Into<Recipe>,
        direction: Direction,
        matrix: (usize, usize),
        output: Tensor<'a>,
    ) -> Self {
        Self { input, recipe: recipe.into(), direction, matrix, groups: None, output }
    }
}

impl<'a> Request<'a> for Swizzle<'a> {
    fn plan(&self, plan: &mut Plan<'a>) -> Checked {
        let Self { recipe, direction, matrix: (rows, cols), .. } = *self;
        recipe.check_storage()?;
        crate::tensor::checked_matrix(&[rows, cols])?;
        let operands = &mut Operands::new();
        // Scales alone can be moved for members of any width.
        let extent = match &self.groups {
            Some(groups) => groups.divide(rows, cols, groups.align, operands)?,
            None => Extent { rows, cols, split: None },
        };
        let mut scales = |name, tensor, swizzle, access| -> Checked<Scales> {
            let recipe = &Recipe { swizzle, columnwise: true, ..recipe };
            let layout = scale_layout(name, tensor, recipe, direction, &extent, operands)?;
            Ok(Scales { data: operands.claim(name, tensor, access)?, layout, len: tensor.len() })
        };
        let from = scales("scale", &self.input, recipe.swizzle, Access::Read)?;
        let to = scales("out", &self.output, !recipe.swizzle, Access::Write)?;
        if !extent.is_empty() {
            plan.set(
                Stage::Main,
                Job::Relayout(Relayout { format: recipe.format, direction, extent, from, to }),
            );
        }
        plan.place(operands.device())
    }
}
