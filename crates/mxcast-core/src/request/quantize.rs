//! The cast itself.

use std::ptr;

use super::operands::{Access, Operands, required};
use super::unquantized::{check_rotatable, plan_amax};
use super::{Buffers, DBias, Input, Request, has_input};
use crate::job::{Blocks, Clear, GlobalAmax, Job, Pass, Plan, RngState, Side, Sink, Source, Stage};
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

/// The role of the amax, the largest magnitude among the values.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub enum Amax<'a> {
    /// Compute it into the output's amax, which the MX formats may leave out.
    #[default]
    Compute,
    /// TransformerEngine's way. NVFP4 reads the output's amax, and has a tensor scale of 1 without
    /// one. The MX formats raise it. Row-scaled NVFP4 computes it.
    InPlace,
    /// NVFP4: use this, and copy it to the output's amax.
    Given {
        /// The amax.
        rowwise: AmaxValue<'a>,
        /// The amax of the columnwise copy, if it differs.
        columnwise: Option<AmaxValue<'a>>,
    },
}

/// An amax that the caller supplies.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum AmaxValue<'a> {
    /// One number for all members.
    Number(f32),
    /// One float32 per member, on the input's device.
    Tensor(Tensor<'a>),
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
            return Err(Refusal::conflict(
                "hadamard_matrix",
                "a computed amax",
                "that pass takes a mask",
            ));
        }
        Ok(operands.array("hadamard_matrix", matrix, DType::BF16, 16 * 16, Access::Read)?)
    }

    /// A format with no tensor scale needs no amax, but its cast finds one if the output has room.
    #[inline(always)]
    fn track_amax(&self, pass: &mut Pass, operands: &mut Operands, plan: &mut Plan) -> Checked {
        let count = pass.source.extent.count();
        pass.amax[0] = operands.floats("amax", &self.output.amax, count, Access::Write)?;
        match self.amax {
            Amax::Given { .. } => return Err(self.recipe.needs_tensor_scale("amax")),
            Amax::Compute if !pass.amax[0].is_null() => {
                let ranges =
                    [(pass.amax[0].cast(), count * size_of::<f32>()), (ptr::null_mut(), 0)];
                plan.set(Stage::Clear, Job::Clear(Clear { ranges, noop: pass.noop }));
            }
            _ => {}
        }
        Ok(())
    }

    /// Points each copy at the amax that gives its tensor scale, and plans the pass that finds it.
    #[inline]
    fn plan_tensor_scale(
        &self,
        pass: &Pass,
        blocks: &mut Blocks,
        operands: &mut Operands,
        plan: &mut Plan,
    ) -> Checked {
        let Self { recipe, output, .. } = self;
        if let Amax::Given { rowwise, columnwise } = &self.amax {
            return self.use_given_amax(
                [Some(rowwise), columnwise.as_ref()],
                pass,
                blocks,
                operands,
            );
        }
        let computes = recipe.row_scaled || matches!(self.amax, Amax::Compute);
        let access = if computes { Access::Write } else { Access::Read };
        let mut stored = output.amaxes(recipe.row_scaled, &pass.source.extent, access, operands)?;
        if computes {
            let separate = recipe.row_scaled || recipe.hadamard.is_some();
            if recipe.rowwise || (!separate && output.columnwise_amax.is_none()) {
                required("amax", &output.amax, "a computed amax")?;
            }
            if recipe.columnwise
                && separate
                && !pass.source.extent.is_empty()
                && stored[1].is_null()
            {
                return Err(Refusal::value(
                    "columnwise_amax",
                    "missing",
                    "`row_scaled` and `hadamard` need it, apart from `amax`",
                ));
            }
            if recipe.row_scaled && !recipe.columnwise {
                stored[1] = ptr::null_mut();
            }
            plan_amax(
                Pass::of(pass.source, pass.noop),
                stored,
                recipe.row_scaled,
                recipe.hadamard,
                Stage::Prepare,
                plan,
            );
        }
        let columnwise = if stored[1].is_null() { stored[0] } else { stored[1] };
        for (side, data) in [(&mut blocks.rowwise, stored[0]), (&mut blocks.columnwise, columnwise)]
        {
            if let Some(side) = side {
                side.amax.data = data;
            }
        }
        Ok(())
    }

    fn use_given_amax(
        &self,
        given: [Option<&AmaxValue>; 2],
        pass: &Pass,
        blocks: &mut Blocks,
        operands: &mut Operands,
    ) -> Checked {
        let Self { recipe, output, .. } = self;
        let extent = &pass.source.extent;
        if recipe.row_scaled {
            return Err(Refusal::conflict(
                "amax",
                "row_scaled",
                "each row's amax is computed by the cast",
            ));
        }
        if recipe.hadamard.is_some() && recipe.rowwise && given[1].is_none() {
            let reason = "the rotated copy has an amax of its own; give `columnwise_amax` too";
            return Err(Refusal::conflict("a single amax", "hadamard", reason));
        }
        let mut stored = output.amaxes(false, extent, Access::Write, &mut Operands::new())?;
        if !recipe.rowwise && stored[1].is_null() {
            stored.swap(0, 1);
        }
        let mut amaxes = [GlobalAmax { data: ptr::null(), value: 0.0 }; 2];
        for (index, name) in ["amax", "columnwise_amax"].into_iter().enumerate() {
            match given[index] {
                None => amaxes[index] = amaxes[0],
                Some(&AmaxValue::Number(value)) if value < 0.0 => {
                    return Err(Refusal::value(
                        name,
                        value,
                        "a largest magnitude cannot be negative",
                    ));
                }
                Some(&AmaxValue::Number(value)) => amaxes[index].value = value,
                Some(&AmaxValue::Tensor(tensor)) => {
                    amaxes[index].data =
                        operands.floats(name, &Some(tensor), extent.count(), Access::Read)?;
                }
            }
        }
        let outputs = [
            ("the output's amax", &output.amax),
            ("the output's columnwise_amax", &output.columnwise_amax),
        ];
        for (index, side) in [&mut blocks.rowwise, &mut blocks.columnwise].into_iter().enumerate() {
            let Some(side) = side else { continue };
            side.amax = amaxes[index];
            // An amax that is already in its place needs no copy.
            let place = outputs
                .iter()
                .find(|(_, amax)| amax.is_some_and(|amax| amax.data() == stored[index].cast()));
            if let Some((name, amax)) = place.filter(|_| side.amax.data != stored[index]) {
                side.record = operands.floats(name, amax, extent.count(), Access::Write)?;
            }
        }
        Ok(())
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
            plan.set(Stage::Main, Job::Pass(Pass { sink: Sink::Blocks(blocks), ..pass }));
        }
        plan.set_sum(sum);
        plan.place(operands.device())
    }
}
