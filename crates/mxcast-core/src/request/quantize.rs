//! The cast itself.

use std::ptr;

use super::operands::{Access, Operands};
use super::unquantized::check_rotatable;
use super::{Activate, Amax, Buffers, DBias, Input, Request, has_input};
use crate::job::{Blocks, Epilogue, Job, Pass, Plan, RngState, Side, Source, Stage};
use crate::{Checked, DType, Direction, Recipe, Refusal, Tensor};

/// Casts values to a block-scaled format.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Quantize<'a> {
    /// The values.
    pub input: Input<'a>,
    /// The format and its options.
    pub recipe: Recipe,
    /// Where the result goes.
    pub output: Buffers<'a>,
    /// Where the amax comes from.
    pub amax: Amax<'a>,
    /// NVFP4: round elements stochastically, from this state.
    pub rng: Option<Rng<'a>>,
    /// TransformerEngine's bf16 `[16, 16]` form of the recipe's Hadamard mask, which it replaces.
    /// The amaxes must be supplied.
    #[doc(hidden)]
    pub hadamard_matrix: Option<Tensor<'a>>,
    /// Also sum the columns.
    pub dbias: Option<DBias<'a>>,
    /// One float32 that is read when the cast runs. If it is 1, nothing is written.
    pub noop: Option<Tensor<'a>>,
}

/// The seed and offset of stochastic rounding. They are read and never advanced.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Rng<'a> {
    /// The seed, then the offset.
    Numbers(u64, u64),
    /// The same as two int64 on the input's device.
    Tensor(Tensor<'a>),
}

impl<'a> Quantize<'a> {
    /// A cast that computes any amax it needs.
    #[inline]
    pub fn new(
        input: impl Into<Input<'a>>,
        recipe: impl Into<Recipe>,
        output: Buffers<'a>,
    ) -> Self {
        Self {
            input: input.into(),
            recipe: recipe.into(),
            output,
            amax: Amax::Compute,
            rng: None,
            hadamard_matrix: None,
            dbias: None,
            noop: None,
        }
    }

    /// The rules that tie options to the input.
    #[inline]
    fn check_source(&self, source: &Source) -> Checked {
        let Self { input, recipe, .. } = self;
        if recipe.hadamard.is_some() {
            check_rotatable(source, &input.x)?;
        }
        let (half, block) = (source.extent.cols / 2, recipe.format.block_size());
        if input.is_gated() && input.grad.is_some() && !half.is_multiple_of(block) {
            let rule = format_args!(
                "each half of a gated backward pass must be whole blocks of {block}, not {half}"
            );
            return Err(Refusal::shape("x", input.x.shape(), rule));
        }
        if self.noop.is_some() && (input.activation.is_some() || self.dbias.is_some()) {
            let fused = if self.dbias.is_some() { "dbias" } else { "activation" };
            return Err(Refusal::conflict("noop", fused, "a fused call cannot be skipped"));
        }
        Ok(())
    }

    /// The copy in `direction`, if the recipe asks for it.
    #[inline(always)]
    fn side(
        &self,
        direction: Direction,
        source: &Source,
        operands: &mut Operands,
    ) -> Checked<Option<Side>> {
        if !self.recipe.has(direction) {
            return Ok(None);
        }
        self.output.side(&self.recipe, direction, &source.extent, Access::Write, operands).map(Some)
    }

    #[inline]
    fn rng_state(&self, operands: &mut Operands) -> Checked<RngState> {
        let (data, value) = match &self.rng {
            None => (ptr::null_mut(), [0; 2]),
            Some(Rng::Numbers(seed, offset)) => (ptr::null_mut(), [*seed, *offset]),
            Some(Rng::Tensor(state)) => {
                (operands.array("rng", state, DType::I64, 2, Access::Read)?, [0; 2])
            }
        };
        Ok(RngState { data: data.cast(), value })
    }

    #[inline]
    fn hadamard_matrix(&self, operands: &mut Operands) -> Checked<*const u8> {
        let Some(matrix) = &self.hadamard_matrix else { return Ok(ptr::null()) };
        if matches!(self.amax, Amax::Compute) {
            let reason = "that pass takes a mask";
            return Err(Refusal::conflict("hadamard_matrix", "a computed amax", reason));
        }
        Ok(operands.array("hadamard_matrix", matrix, DType::BF16, 16 * 16, Access::Read)?)
    }

    /// Casts a group as if it were one matrix, so that its scales are not padded member by member.
    ///
    /// Amaxes and column sums are still per member. They move to the first of the two requests,
    /// which need not run if it has neither.
    #[doc(hidden)]
    pub fn as_one_matrix(mut self) -> Checked<(Activate<'a>, Self)> {
        let mut totals = Activate::new(self.input, None);
        (totals.amax, totals.dbias) = (self.output.amax.take(), self.dbias.take());
        self.input.groups = None;
        if totals.amax.is_some() && (self.noop.is_some() || matches!(self.amax, Amax::Compute)) {
            let option = if self.noop.is_some() { "noop" } else { "compute_amax" };
            let reason =
                "the amaxes of members whose rows are no multiple of 128 can only be raised";
            return Err(Refusal::conflict(option, "amax", reason));
        }
        Ok((totals, self))
    }
}

impl<'a> Request<'a> for Quantize<'a> {
    has_input!();

    fn plan(&self, plan: &mut Plan<'a>) -> Checked {
        let Self { input, recipe, .. } = self;
        let scheme = recipe.scheme(self.rng.is_some())?;
        let operands = &mut Operands::new();
        let source = input.source(operands)?;
        self.check_source(&source)?;

        let mut blocks = Blocks {
            scheme,
            rowwise: self.side(Direction::Rowwise, &source, operands)?,
            columnwise: self.side(Direction::Columnwise, &source, operands)?,
            range: recipe.range(),
            hadamard_mask: recipe.hadamard.unwrap_or(0),
            hadamard_matrix: self.hadamard_matrix(operands)?,
            rng: self.rng_state(operands)?,
        };
        let mut pass = Pass::of(source, operands.noop(&self.noop)?);
        let sum = self
            .dbias
            .as_ref()
            .map(|dbias| dbias.attach(input, &mut pass, operands))
            .transpose()?;
        if recipe.format.has_tensor_scale() {
            self.plan_tensor_scale(&pass, &mut blocks, operands, plan)?;
        } else {
            self.track_amax(&mut pass, operands, plan)?;
        }
        if !source.extent.is_empty() || blocks.sides().any(|(_, side)| !side.record.is_null()) {
            plan.set(Stage::Main, Job::Pass(Pass { epilogue: Epilogue::Blocks(blocks), ..pass }));
        }
        plan.set_sum(sum);
        plan.place(operands.device())
    }
}
