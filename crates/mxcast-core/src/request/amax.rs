//! Where a cast gets its amax: from a pass of its own, from the output, or from the caller.

use std::ptr;

use super::Quantize;
use super::operands::{Access, Operands, required};
use super::unquantized::plan_amax;
use crate::groups::Extent;
use crate::job::{Blocks, Clear, GlobalAmax, Job, Pass, Plan, Stage};
use crate::{Checked, Recipe, Refusal, Tensor};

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
    /// NVFP4: multiply by exactly this gain, which serving engines call the global scale. The
    /// output's amax becomes 2688 divided by it, under the default scale bound.
    GlobalScale(AmaxValue<'a>),
}

/// An amax, or a global scale, that the caller supplies.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum AmaxValue<'a> {
    /// One number for all members.
    Number(f32),
    /// One float32 per member, on the input's device.
    Tensor(Tensor<'a>),
}

impl<'a> Amax<'a> {
    /// From two optional arguments, one for each copy. With neither, the cast computes its own.
    #[doc(hidden)]
    #[inline]
    pub fn from_arguments(
        amax: Option<AmaxValue<'a>>,
        columnwise_amax: Option<AmaxValue<'a>>,
        recipe: &Recipe,
    ) -> Checked<Self> {
        match (amax, columnwise_amax) {
            (None, None) => Ok(Self::Compute),
            (_, Some(_)) if !recipe.columnwise => {
                Err(Refusal::conflict("columnwise_amax", "columnwise=false", "nothing uses it"))
            }
            (Some(rowwise), columnwise) => Ok(Self::Given { rowwise, columnwise }),
            (None, Some(only)) if !recipe.rowwise => {
                Ok(Self::Given { rowwise: only, columnwise: None })
            }
            (None, Some(_)) => {
                Err(Refusal::value("amax", "missing", "give both amaxes, or neither"))
            }
        }
    }

    /// With one more optional argument, which takes the place of the amaxes.
    #[doc(hidden)]
    #[inline]
    pub fn or_global_scale(self, global_scale: Option<AmaxValue<'a>>) -> Checked<Self> {
        match (self, global_scale) {
            (Self::Given { .. }, Some(_)) => {
                Err(Refusal::conflict("global_scale", "amax", "each follows from the other"))
            }
            _ => Ok(global_scale.map_or(self, Self::GlobalScale)),
        }
    }
}

impl AmaxValue<'_> {
    /// Checks it as the amaxes, or the gains, of `count` members.
    fn claim(
        &self,
        name: &'static str,
        is_gain: bool,
        count: usize,
        operands: &mut Operands,
    ) -> Checked<GlobalAmax> {
        match *self {
            Self::Number(value) if is_gain && !(value > 0.0 && value.is_finite()) => {
                Err(Refusal::value(name, value, "it must be finite and above zero"))
            }
            Self::Number(value) if value < 0.0 => {
                Err(Refusal::value(name, value, "a largest magnitude cannot be negative"))
            }
            Self::Number(value) => Ok(GlobalAmax { data: ptr::null(), value, is_gain }),
            Self::Tensor(tensor) => {
                let data = operands.floats(name, &Some(tensor), count, Access::Read)?;
                Ok(GlobalAmax { data, value: 0.0, is_gain })
            }
        }
    }
}

impl Quantize<'_> {
    /// A format with no tensor scale needs no amax, but its cast finds one if the output has room.
    #[inline(always)]
    pub(super) fn track_amax(
        &self,
        pass: &mut Pass,
        operands: &mut Operands,
        plan: &mut Plan,
    ) -> Checked {
        let count = pass.source.extent.count();
        pass.amax[0] = operands.floats("amax", &self.output.amax, count, Access::Write)?;
        match self.amax {
            Amax::Given { .. } => return Err(self.recipe.needs_tensor_scale("amax")),
            Amax::GlobalScale(_) => return Err(self.recipe.needs_tensor_scale("global_scale")),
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
    pub(super) fn plan_tensor_scale(
        &self,
        pass: &Pass,
        blocks: &mut Blocks,
        operands: &mut Operands,
        plan: &mut Plan,
    ) -> Checked {
        let Self { recipe, output, .. } = self;
        let extent = &pass.source.extent;
        match &self.amax {
            Amax::Given { rowwise, columnwise } => {
                return self.use_given_amax(rowwise, columnwise.as_ref(), extent, blocks, operands);
            }
            Amax::GlobalScale(gain) => {
                return self.use_given_amax(gain, None, extent, blocks, operands);
            }
            Amax::Compute | Amax::InPlace => {}
        }
        let computes = recipe.row_scaled || matches!(self.amax, Amax::Compute);
        let access = if computes { Access::Write } else { Access::Read };
        let mut stored = output.amaxes(recipe.row_scaled, extent, access, operands)?;
        if computes {
            let separate = recipe.row_scaled || recipe.hadamard.is_some();
            if recipe.rowwise || (!separate && output.columnwise_amax.is_none()) {
                required("amax", &output.amax, "a computed amax")?;
            }
            if recipe.columnwise && separate && !extent.is_empty() && stored[1].is_null() {
                let rule = "`row_scaled` and `hadamard` need it, apart from `amax`";
                return Err(Refusal::value("columnwise_amax", "missing", rule));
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

    /// Points each copy at the amax that the caller gave, and has the cast record that amax in the
    /// output, where dequantizing looks for it.
    fn use_given_amax(
        &self,
        rowwise: &AmaxValue,
        columnwise: Option<&AmaxValue>,
        extent: &Extent,
        blocks: &mut Blocks,
        operands: &mut Operands,
    ) -> Checked {
        let (Self { recipe, output, .. }, count) = (self, extent.count());
        let is_gain = matches!(self.amax, Amax::GlobalScale(_));
        let name = if is_gain { "global_scale" } else { "amax" };
        if recipe.row_scaled {
            let reason = "each row's amax is computed by the cast";
            return Err(Refusal::conflict(name, "row_scaled", reason));
        }
        if recipe.hadamard.is_some() && recipe.rowwise && columnwise.is_none() {
            let (first, reason) = match is_gain {
                true => (name, "the rotated copy has a scale of its own; give both amaxes instead"),
                false => (
                    "a single amax",
                    "the rotated copy has an amax of its own; give `columnwise_amax` too",
                ),
            };
            return Err(Refusal::conflict(first, "hadamard", reason));
        }
        // The caller may give the output's own amax, which is no overlap. So the output's amaxes
        // are checked apart from the call's other tensors, and claimed below only if written.
        let [_, separate] = output.amaxes(false, extent, Access::Write, &mut Operands::new())?;
        let rowwise_record = output.amax.map(|amax| ("the output's amax", amax));
        let columnwise_record = match output.columnwise_amax {
            Some(amax) if !separate.is_null() => Some(("the output's columnwise_amax", amax)),
            // With no rowwise copy, `amax` is free to hold the columnwise one.
            _ => rowwise_record.filter(|_| !recipe.rowwise),
        };

        let rowwise = rowwise.claim(name, is_gain, count, operands)?;
        let columnwise = match columnwise {
            Some(amax) => amax.claim("columnwise_amax", false, count, operands)?,
            None => rowwise,
        };
        for (side, amax, record) in [
            (&mut blocks.rowwise, rowwise, rowwise_record),
            (&mut blocks.columnwise, columnwise, columnwise_record),
        ] {
            let Some(side) = side else { continue };
            side.amax = amax;
            if let Some((name, record)) = record
                && (is_gain || !ptr::eq(record.data().cast(), amax.data))
            {
                side.record = operands.floats(name, &Some(record), count, Access::Write)?;
            }
        }
        Ok(())
    }
}
