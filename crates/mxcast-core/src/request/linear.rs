//! The product of tokens and a quantized weight.

use std::ptr;

use super::buffers::claim_side;
use super::operands::{Access, Operands, check_alignment, float_of, required};
use super::{Buffers, Groups, Input, Request};
use crate::groups::{Extent, Integers};
use crate::job::{Clear, Job, Plan, Side, Stage};
use crate::linear::{self, LinearConfig, Storage, Tokens};
use crate::tensor::checked_matrix;
use crate::{Checked, Device, Direction, Float, Recipe, Refusal, Tensor};

/// A borrowed quantized tensor, with all that is needed to read it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct QuantizedView<'a> {
    /// Its parts. NVFP4 without an amax has a tensor scale of 1, unless it is row-scaled.
    pub buffers: Buffers<'a>,
    /// How it was made. Only the options that say how bytes are read matter.
    pub recipe: Recipe,
    /// The shape of its values.
    pub shape: &'a [usize],
    /// Its division into members.
    pub groups: Option<Groups<'a>>,
}

/// What a [`Linear`] multiplies by its weight. Make it `from` a [`Tensor`] or a [`QuantizedView`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "a warm call must not allocate")]
pub enum LinearInput<'a> {
    /// Bfloat16 or float16 at any strides, or float32 on the CPU. It takes no activation or groups.
    Values(Input<'a>),
    /// The rowwise copy of a quantized tensor that has no groups.
    Quantized(QuantizedView<'a>),
}

/// Computes `x @ w.T + bias`, and reads the rowwise copy of `w` where it is.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Linear<'a> {
    /// `[..., K]`. Each of its rows is a token.
    pub x: LinearInput<'a>,
    /// `[N, K]`, or `E` experts of that shape that were cast as [`Groups::uniform`].
    pub w: QuantizedView<'a>,
    /// `[N]`, or `[E, N]` for experts, in the type of the output.
    pub bias: Option<Tensor<'a>>,
    /// For experts: the number of tokens of each, as int64 or int32. Those of one expert follow
    /// those of the one before, and the output's rows past their sum are left alone.
    ///
    /// Counts on the CPU are checked. Counts on a GPU are never read by the host; wrong ones give
    /// meaningless output, but no access out of bounds.
    pub group_sizes: Option<Tensor<'a>>,
    /// Zeroes the output first, so that no row of a new tensor stays uninitialised.
    #[doc(hidden)]
    pub clear_output: bool,
    /// Contiguous `[..., N]`, in the type of `x` unless that is quantized.
    pub output: Tensor<'a>,
}

impl<'a> QuantizedView<'a> {
    /// A tensor without groups.
    pub fn new(buffers: Buffers<'a>, recipe: impl Into<Recipe>, shape: &'a [usize]) -> Self {
        Self { buffers, recipe: recipe.into(), shape, groups: None }
    }

    /// Claims the rowwise copy, whose names are those of the whole, its data, scales and amax.
    #[inline(always)]
    fn rowwise(
        &self,
        [name, data_name, scale_name, amax_name]: [&'static str; 4],
        operands: &mut Operands,
    ) -> Checked<(Side, Extent)> {
        let Self { buffers: Buffers { data, scale, amax, .. }, recipe, .. } = self;
        recipe.check_storage()?;
        if !recipe.rowwise {
            let rule = "the product needs a rowwise copy, whose blocks run along K";
            return Err(Refusal::value(name, "only columnwise", rule));
        }
        let (rows, cols) = checked_matrix(self.shape)?;
        let extent = Groups::extent(&self.groups, rows, cols, operands)?;
        let parts = [(data_name, data), (scale_name, scale)];
        let mut side =
            claim_side(parts, recipe, Direction::Rowwise, &extent, Access::Read, operands)?;
        // The amax of no values means nothing, and a sum of no products must stay zero.
        if recipe.format.has_tensor_scale() && !extent.is_empty() {
            if recipe.row_scaled {
                required(amax_name, amax, "row_scaled")?;
            }
            let len = extent.amax_len(Direction::Rowwise, recipe.row_scaled);
            side.amax.data = operands.floats(amax_name, amax, len, Access::Read)?;
        }
        Ok((side, extent))
    }
}

impl<'a> From<Tensor<'a>> for LinearInput<'a> {
    #[inline]
    fn from(x: Tensor<'a>) -> Self {
        Self::Values(x.into())
    }
}

impl<'a> From<QuantizedView<'a>> for LinearInput<'a> {
    fn from(x: QuantizedView<'a>) -> Self {
        Self::Quantized(x)
    }
}

impl<'a> LinearInput<'a> {
    /// The shape of the values.
    pub fn shape(&self) -> &'a [usize] {
        match self {
            Self::Values(input) => input.x.shape(),
            Self::Quantized(view) => view.shape,
        }
    }

    /// Claims the tokens, and gives their number.
    #[inline(always)]
    fn claim(&self, operands: &mut Operands) -> Checked<(Tokens, usize)> {
        match self {
            Self::Values(
                input @ Input { activation: None, row_factors: None, groups: None, .. },
            ) => {
                let source = input.source(operands)?;
                check_alignment("x", &input.x)?;
                Ok((Tokens::Values(source.input), source.extent.rows))
            }
            Self::Quantized(view @ QuantizedView { groups: None, .. }) => {
                let (side, extent) =
                    view.rowwise(["x", "x.data", "x.scale", "x.amax"], operands)?;
                Ok((Tokens::Quantized { side, range: view.recipe.range() }, extent.rows))
            }
            Self::Values(Input { activation: Some(activation), .. }) => {
                let first = format_args!("`activation` {activation}");
                Err(Refusal::conflict(first, "a linear product", "it fuses none"))
            }
            Self::Values(Input { row_factors: Some(_), .. }) => {
                Err(Refusal::conflict("row_factors", "a linear product", "it fuses none"))
            }
            _ => {
                let rule = "it must be one tensor, whose rows `group_sizes` shares out";
                Err(Refusal::value("x", "a group", rule))
            }
        }
    }
}

impl<'a> Linear<'a> {
    /// Multiplies `x` by one weight, with no bias.
    pub fn new(
        x: impl Into<LinearInput<'a>>,
        w: impl Into<QuantizedView<'a>>,
        output: Tensor<'a>,
    ) -> Self {
        Self {
            x: x.into(),
            w: w.into(),
            bias: None,
            group_sizes: None,
            clear_output: false,
            output,
        }
    }

    /// Checks that the weight is one matrix, or experts that come with their counts.
    #[inline(always)]
    fn check_division(&self) -> Checked {
        const CAST_EXPERTS: &str =
            "experts are [E, N, K], cast as a group with N rows in each member";
        match (&self.w.groups, &self.group_sizes) {
            (None, None) if self.w.shape.len() == 2 => Ok(()),
            (None, None) => {
                let rule = format_args!("one weight is [N, K], and {CAST_EXPERTS}");
                Err(Refusal::shape("w", self.w.shape, rule))
            }
            (None, Some(_)) => {
                Err(Refusal::conflict("group_sizes", "a `w` that has no groups", CAST_EXPERTS))
            }
            (Some(Groups { count, rows: None, cols: None, .. }), counts) => {
                if matches!(*self.w.shape, [experts, _, _] if experts != *count) {
                    let rule = format_args!("it has {count} members, but {CAST_EXPERTS}");
                    return Err(Refusal::shape("w", self.w.shape, rule));
                }
                required("group_sizes", counts, "a `w` of experts").map(drop)
            }
            (Some(_), _) => Err(Refusal::value("w", "a group whose sizes vary", CAST_EXPERTS)),
        }
    }

    /// The type of the output.
    #[inline(always)]
    fn dtype(&self) -> Checked<Float> {
        let (name, tensor) = match &self.x {
            LinearInput::Values(input) => ("x", &input.x),
            LinearInput::Quantized(_) => ("out", &self.output),
        };
        let dtype = float_of(name, tensor)?;
        // An `x` without columns may have no device, but the output of every job has one.
        if dtype == Float::F32 && self.output.device() != Device::Cpu {
            return Err(Refusal::dtype(name, dtype, "on a GPU it must be bfloat16 or float16"));
        }
        Ok(dtype)
    }

    /// Checks the counts of `tokens` tokens, which must be on the CPU, and gives their sum.
    #[doc(hidden)]
    pub fn sum_counts(counts: impl Iterator<Item = i64>, tokens: usize) -> Checked<usize> {
        let mut sum = 0_u128;
        for (index, count) in counts.enumerate() {
            sum += u128::try_from(count).map_err(|_| {
                let name = format_args!("`group_sizes`[{index}]");
                Refusal::value(name, count, "a number of tokens cannot be negative")
            })?;
        }
        usize::try_from(sum).ok().filter(|&sum| sum <= tokens).ok_or_else(|| {
            let rule = format_args!("`x` has only {tokens} rows");
            Refusal::value("the sum of `group_sizes`", sum, rule)
        })
    }
}

impl<'a> Request<'a> for Linear<'a> {
    fn plan(&self, plan: &mut Plan<'a>) -> Checked {
        let Self { w, .. } = self;
        self.check_division()?;
        let (dtype, operands) = (self.dtype()?, &mut Operands::new());
        let (weight, extent) = w.rowwise(["w", "w.data", "w.scale", "w.amax"], operands)?;
        if self.x.shape().last() != Some(&extent.cols) {
            let rule = format_args!(
                "its last dimension must be {}, the K of `w`, which has shape {:?}",
                extent.cols, w.shape
            );
            return Err(Refusal::shape("x", self.x.shape(), rule));
        }
        let (x, tokens) = self.x.claim(operands)?;
        let (experts, outputs) = (extent.count(), extent.rows / extent.count());
        let counts = self.group_sizes.as_ref();
        let counts = counts.map(|counts| claim_counts(counts, experts, tokens, operands));
        let counts = counts.transpose()?;
        let bias = match &self.bias {
            Some(bias) => {
                claim_rows("bias", bias, dtype, (experts, outputs), Access::Read, operands)?
            }
            None => ptr::null_mut(),
        };
        let output =
            claim_rows("out", &self.output, dtype, (tokens, outputs), Access::Write, operands)?;

        if !self.output.is_empty() {
            if self.clear_output {
                let ranges = [(output, self.output.bytes()), (ptr::null_mut(), 0)];
                plan.set(Stage::Clear, Job::Clear(Clear { ranges, noop: ptr::null() }));
            }
            let config = LinearConfig {
                weight: Storage::of(&w.recipe),
                quantized_x: match &self.x {
                    LinearInput::Values(_) => None,
                    LinearInput::Quantized(view) => Some(Storage::of(&view.recipe)),
                },
                experts: counts.is_some(),
                dtype,
            };
            let range = w.recipe.range();
            let job =
                linear::Linear { config, x, tokens, weight, extent, range, counts, bias, output };
            plan.set(Stage::Main, Job::Linear(job));
        }
        plan.place(operands.device())
    }

    fn input(&self) -> Option<&Input<'a>> {
        if let LinearInput::Values(input) = &self.x { Some(input) } else { None }
    }

    fn strided_mut(&mut self) -> [Option<&mut Tensor<'a>>; 3] {
        let LinearInput::Values(input) = &mut self.x else { return [None, None, None] };
        [Some(&mut input.x), input.grad.as_mut(), None]
    }
}

/// Claims a count for each expert, and checks them if the host can read them.
fn claim_counts(
    counts: &Tensor,
    experts: usize,
    tokens: usize,
    operands: &mut Operands,
) -> Checked<Integers> {
    if counts.len() != experts {
        let rule = format_args!("it needs a count for each of the {experts} experts of `w`");
        return Err(Refusal::shape("group_sizes", counts.shape(), rule));
    }
    let integers = operands.integers("group_sizes", counts, experts, Access::Read)?;
    if counts.device() == Device::Cpu {
        // SAFETY: the counts were just claimed, on the CPU.
        Linear::sum_counts((0..experts).map(|index| unsafe { integers.get(index) }), tokens)?;
    }
    Ok(integers)
}

/// Claims a contiguous tensor of `rows` rows, with a value for each of the `N` outputs.
#[inline(always)]
fn claim_rows(
    name: &'static str,
    tensor: &Tensor,
    dtype: Float,
    (rows, cols): (usize, usize),
    access: Access,
    operands: &mut Operands,
) -> Checked<*mut u8> {
    if tensor.matrix() != (rows, cols) {
        let rule = format_args!("it must be {rows} row(s) of {cols}, the N of `w`");
        return Err(Refusal::shape(name, tensor.shape(), rule));
    }
    operands.array(name, tensor, dtype.dtype(), tensor.len(), access)
}
