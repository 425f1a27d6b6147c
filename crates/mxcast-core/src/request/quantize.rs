//! The cast itself.

use std::ptr;

use super::operands::{Access, Operands};
use super::unquantized::check_rotatable;
use super::{Activate, Amax, Buffers, DBias, Input, Norm, Request, has_input, rows};
use crate::job::{Blocks, Epilogue, Job, Pass, Plan, RngState, Side, Source, Stage};
use crate::{Checked, DType, Device, Direction, Recipe, Refusal, Tensor};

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
    /// Normalise the rows of the input first.
    pub norm: Option<Norm<'a>>,
    /// In a backward pass, receives the gradient of the input's `row_factors`, in any float type.
    pub row_factors_grad: Option<Tensor<'a>>,
    /// One float32 for each column, zero or more, by which [`Recipe::search`] weights the squared
    /// errors of the rowwise copy. On a GPU they are not checked.
    pub importance: Option<Tensor<'a>>,
    /// Makes `x` the elements of rowwise MXFP8, with these compact scales for the whole.
    #[doc(hidden)]
    pub input_scale: Option<Tensor<'a>>,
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
            norm: None,
            row_factors_grad: None,
            importance: None,
            input_scale: None,
        }
    }

    /// The rules that tie options to the input.
    #[inline(always)]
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
        if self.noop.is_some()
            && (input.activation.is_some() || self.dbias.is_some() || self.norm.is_some())
        {
            let fused = match self {
                Self { dbias: Some(_), .. } => "dbias",
                Self { norm: Some(_), .. } => "norm",
                _ => "activation",
            };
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

    /// Nobody reads sizes that are on a GPU, so the scales of a ragged group must suit any.
    #[cold]
    fn check_room(
        &self,
        direction: Direction,
        side: &Side,
        source: &Source,
        operands: &Operands,
    ) -> Checked {
        let is_known = operands.device() == Some(Device::Cpu)
            || self.input.groups.is_some_and(|groups| groups.scales_fit);
        let bytes = source.extent.scale_bytes(self.recipe.format, direction);
        if is_known || side.scales.len >= bytes {
            return Ok(());
        }
        let name = direction.orient("scale", "columnwise_scale").0;
        let rule = format_args!("with `group_sizes` on a GPU, the worst case needs {bytes} bytes");
        Err(Refusal::value(name, format_args!("{} bytes", side.scales.len), rule))
    }

    #[cold]
    fn importance(
        &self,
        importance: &Tensor,
        source: &Source,
        operands: &mut Operands,
    ) -> Checked<*const f32> {
        let clash = match &self.recipe {
            Recipe { search: false, .. } => Some(("`search`=false", "only the search uses it")),
            Recipe { rowwise: false, .. } => Some(("rowwise=false", "it guides the rowwise copy")),
            _ => source.extent.cols_vary().then_some(("group_columns", "it has one width")),
        };
        if let Some((other, reason)) = clash {
            return Err(Refusal::conflict("importance", other, reason));
        }
        let cols = source.extent.cols;
        let weights = operands.floats("importance", &Some(*importance), cols, Access::Read)?;
        for col in 0..if importance.device() == Device::Cpu { cols } else { 0 } {
            // SAFETY: as many floats were just claimed, on the CPU.
            let weight = unsafe { *weights.add(col) };
            if !(weight >= 0.0 && weight.is_finite()) {
                let name = format_args!("`importance`[{col}]");
                return Err(Refusal::value(name, weight, "it must be finite, and zero or more"));
            }
        }
        Ok(weights)
    }

    #[inline(always)]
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

    #[inline(always)]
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
    has_input!(norm);

    /// Every arm applies the same rules. Most casts take one of the first two, which are compiled
    /// without the rules of absent options, and so keep the job in registers until it is stored.
    fn plan(&self, plan: &mut Plan<'a>) -> Checked {
        match (self.is_plain(), self.recipe.format.has_tensor_scale()) {
            (true, false) => self.apply_rules::<true>(false, plan),
            (true, true) => self.apply_rules::<true>(true, plan),
            (false, _) => self.plan_with_options(plan),
        }
    }
}

impl<'a> Quantize<'a> {
    /// Whether it is the cast of one matrix, as it is.
    #[inline(always)]
    fn is_plain(&self) -> bool {
        let Self { input, recipe, .. } = self;
        matches!(input, Input { activation: None, grad: None, gate_interleave: 0, .. })
            && matches!(input, Input { row_factors: None, groups: None, .. })
            && matches!(self, Self { rng: None, hadamard_matrix: None, dbias: None, .. })
            && matches!(self, Self { norm: None, row_factors_grad: None, importance: None, .. })
            && self.input_scale.is_none()
            && recipe.hadamard.is_none()
    }

    #[inline(never)]
    fn plan_with_options(&self, plan: &mut Plan<'a>) -> Checked {
        self.apply_rules::<false>(self.recipe.format.has_tensor_scale(), plan)
    }

    #[inline(always)]
    fn apply_rules<const IS_PLAIN: bool>(
        &self,
        has_tensor_scale: bool,
        plan: &mut Plan<'a>,
    ) -> Checked {
        let Self { input, recipe, .. } = self;
        let mut scheme = recipe.scheme(self.rng.is_some())?;
        scheme.importance = self.importance.is_some();
        let operands = &mut Operands::new();
        let mut source = match &self.input_scale {
            None => input.source(operands)?,
            Some(scale) => input.decoded(scale, operands)?,
        };
        if !IS_PLAIN {
            rows::attach(&self.norm, &self.row_factors_grad, input, &mut source, operands)?;
            self.check_source(&source)?;
        }

        let mut blocks = Blocks {
            scheme,
            rowwise: self.side(Direction::Rowwise, &source, operands)?,
            columnwise: self.side(Direction::Columnwise, &source, operands)?,
            range: recipe.range(),
            hadamard_mask: recipe.hadamard.unwrap_or(0),
            hadamard_matrix: self.hadamard_matrix(operands)?,
            rng: self.rng_state(operands)?,
            importance: match &self.importance {
                None => ptr::null(),
                Some(importance) => self.importance(importance, &source, operands)?,
            },
        };
        if !IS_PLAIN && source.extent.is_ragged() {
            for (direction, side) in blocks.sides() {
                self.check_room(direction, side, &source, operands)?;
            }
        }
        let mut pass = Pass::of(source, operands.noop(&self.noop)?);
        if !IS_PLAIN && let Some(dbias) = &self.dbias {
            plan.set_sum(Some(dbias.attach(input, &mut pass, operands)?));
        }
        if has_tensor_scale {
            self.plan_tensor_scale(&pass, &mut blocks, operands, plan)?;
        } else {
            self.track_amax(&mut pass, operands, plan)?;
        }
        if !source.extent.is_empty() || blocks.sides().any(|(_, side)| !side.record.is_null()) {
            plan.set(Stage::Main, Job::Pass(Pass { epilogue: Epilogue::Blocks(blocks), ..pass }));
        }
        if !IS_PLAIN && source.reduces_rows() {
            plan.reduce_rows_once(&source);
        }
        plan.place(operands.device())
    }
}
