//! Sample casts, which `doctor` runs and `warmup` only plans.

use std::fmt;

use mxcast::{
    Activate, Activation, Amax, AmaxValue, Buffers, DBias, DType, Dequantize, Device, Groups,
    Hadamard, Input, Norm, NormKind, Quantize, Recipe, Request, Result, Rng, Shapes, Tensor,
};
use mxcast_core::Float;
use mxcast_core::norm::NormConfig;

/// The shape of every sample's input: several tiles, the last of them ragged.
pub const SHAPE: [usize; 2] = [160, 320];
const ROWS: &[usize; 1] = &[SHAPE[0]];
const COLUMNS: &[usize; 1] = &[SHAPE[1]];

/// Enough memory for the tensors of any sample.
pub const ARENA_BYTES: usize = 2 << 20;

/// Takes a sample's requests, in order.
pub trait Runner {
    fn run<'a>(&mut self, request: &impl Request<'a>) -> Result<()>;
}

/// A kind of cast: everything about a call that selects its kernels.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub recipe: Recipe,
    pub dtype: Float,
    pub activation: Option<Activation>,
    pub backward: bool,
    pub dbias: bool,
    pub interleaved: bool,
    /// With row factors, whether their gradient is taken.
    pub row_factors: Option<bool>,
    /// The plan decides which of its jobs measures.
    pub norm: Option<NormConfig>,
    /// The type of the input's elements, if it is MXFP8.
    pub quantized_input: Option<DType>,
    /// In a group, whether members can have any number of rows.
    pub group: Option<bool>,
    pub stochastic: bool,
    pub importance: bool,
    /// Whether the caller gives NVFP4 its amax, or an MX cast raises one without clearing it.
    pub given_amax: bool,
    /// Whether an MX or unquantized output comes with its amax.
    pub track_amax: bool,
    /// Whether the values are stored as they are, not in the recipe's format.
    pub unquantized: bool,
}

impl Sample {
    /// A plain cast.
    pub fn new(recipe: Recipe, dtype: Float) -> Self {
        Self {
            recipe,
            dtype,
            activation: None,
            backward: false,
            dbias: false,
            interleaved: false,
            row_factors: None,
            norm: None,
            quantized_input: None,
            group: None,
            stochastic: false,
            importance: false,
            given_amax: false,
            track_amax: false,
            unquantized: false,
        }
    }

    /// Passes the cast to `runner`, then its way back to the input's type and to float32.
    /// The input is the arena's first tensor.
    pub fn run(&self, arena: &mut Arena, runner: &mut impl Runner) -> Result<()> {
        let (recipe, dtype) = (self.recipe, self.dtype.dtype());
        let mut input = Input::from(arena.tensor(self.quantized_input.unwrap_or(dtype), &SHAPE)?);
        input.activation = self.activation;
        input.gate_interleave = if self.interleaved { 32 } else { 0 };
        input.row_factors = arena.optional(DType::F32, self.row_factors.and(Some(ROWS)))?;
        input.groups = self.group.map(|_| Groups::uniform(2));
        if let (Some(groups), Some(true)) = (&mut input.groups, self.group) {
            // Every option takes multiples of 16.
            (groups.rows, groups.align) = (Some(arena.tensor(DType::I64, &[2])?), 16);
        }
        let activated = <[usize; 2]>::from(input.matrix());
        input.grad = arena.optional(dtype, self.backward.then_some(&activated))?;

        let values = <[usize; 2]>::from(input.matrix());
        let members = [input.groups.map_or(1, |groups| groups.count)];
        let (sums, workspace) = ([members[0], values[1]], input.dbias_workspace_shape());
        let sums = arena.optional(dtype, self.dbias.then_some(&sums))?;
        let workspace = arena.optional(DType::F32, self.dbias.then_some(&workspace))?;
        let dbias = sums.zip(workspace).map(|(sums, workspace)| DBias::new(sums, workspace));
        let tracked = arena.optional(DType::F32, self.track_amax.then_some(&members))?;
        let norm = self.norm.map(|config| arena.norm(config, &input.x)).transpose()?;
        let factors_grad =
            arena.optional(DType::F32, (self.row_factors == Some(true)).then_some(ROWS))?;

        if self.unquantized {
            let output = arena.tensor(dtype, &values)?;
            if let Some(mask) = recipe.hadamard {
                return runner.run(&Hadamard::new(input, output, mask));
            }
            let mut request = Activate::new(input, Some(output));
            (request.amax, request.dbias) = (tracked, dbias);
            (request.norm, request.row_factors_grad) = (norm, factors_grad);
            return runner.run(&request);
        }

        let shapes = Shapes::of(&input, recipe)?;
        let mut buffers = arena.buffers(&shapes)?;
        buffers.amax = buffers.amax.or(tracked);
        let mut request = Quantize::new(input, recipe, buffers);
        (request.dbias, request.rng) = (dbias, self.stochastic.then_some(Rng::Numbers(1, 0)));
        (request.norm, request.row_factors_grad) = (norm, factors_grad);
        request.importance = arena.optional(DType::F32, self.importance.then_some(COLUMNS))?;
        request.input_scale =
            arena.optional(DType::E8M0, self.quantized_input.and(Some(&SHAPE)))?;
        if self.given_amax {
            let amax = AmaxValue::Number(1.0);
            request.amax = match recipe.format.has_tensor_scale() {
                true => Amax::Given { rowwise: amax, columnwise: Some(amax) },
                false => Amax::InPlace,
            };
        }
        runner.run(&request)?;
        [dtype, DType::F32].into_iter().try_for_each(|dtype| {
            let mut request = Dequantize::new(buffers, recipe, arena.tensor(dtype, &values)?);
            request.groups = input.groups;
            runner.run(&request)
        })
    }
}

/// The format, the input's type and the layout.
impl fmt::Display for Sample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Recipe { format, rowwise, columnwise, swizzle, .. } = self.recipe;
        write!(f, "{} to {format}", self.dtype)?;
        [(rowwise, "rowwise"), (columnwise, "columnwise"), (swizzle, "swizzled")]
            .into_iter()
            .filter(|&(set, _)| set)
            .try_for_each(|(_, name)| write!(f, ", {name}"))
    }
}

/// Hands out tensors from one stretch of memory.
pub struct Arena {
    base: *mut u8,
    used: usize,
    device: Device,
}

impl Arena {
    /// # Safety
    /// If requests over its tensors are run, `base` must be [`ARENA_BYTES`] of `device`'s memory
    /// that nothing else uses until they are done.
    pub unsafe fn new(base: *mut u8, device: Device) -> Self {
        Self { base, used: 0, device }
    }

    fn tensor<'a>(&mut self, dtype: DType, shape: &'a [usize]) -> Result<Tensor<'a>> {
        let data = self.base.wrapping_add(self.used).cast();
        // SAFETY: the tensor has this part of the arena to itself, or the assertion fails.
        let tensor = unsafe { Tensor::from_raw_parts(data, dtype, shape, None, self.device)? };
        self.used += tensor.bytes().next_multiple_of(256);
        assert!(self.used <= ARENA_BYTES, "the arena holds any sample");
        Ok(tensor)
    }

    fn optional<'a, const RANK: usize>(
        &mut self,
        dtype: DType,
        shape: Option<&'a [usize; RANK]>,
    ) -> Result<Option<Tensor<'a>>> {
        shape.map(|shape| self.tensor(dtype, shape)).transpose()
    }

    fn norm<'a>(&mut self, config: NormConfig, x: &Tensor<'a>) -> Result<Norm<'a>> {
        let NormConfig { kind, weight_dtype, bias, zero_centered, measures: _, residual } = config;
        let weight = self.tensor(weight_dtype.dtype(), COLUMNS)?;
        let mut norm = Norm::new(kind, weight, self.tensor(DType::F32, ROWS)?);
        norm.mean = self.optional(DType::F32, (kind == NormKind::Layer).then_some(ROWS))?;
        (norm.bias, norm.zero_centered) = (bias.then_some(weight), zero_centered);
        if residual {
            norm.residual = Some(self.tensor(x.dtype(), x.shape())?);
            norm.residual_out = norm.residual;
        }
        Ok(norm)
    }

    fn buffers<'a>(&mut self, shapes: &'a Shapes) -> Result<Buffers<'a>> {
        let mut buffers = Buffers::default();
        buffers.data = self.optional(DType::U8, shapes.data.as_ref())?;
        buffers.scale = self.optional(DType::U8, shapes.scale.as_ref())?;
        buffers.amax = self.optional(DType::F32, shapes.amax.as_ref())?;
        buffers.columnwise_data = self.optional(DType::U8, shapes.columnwise_data.as_ref())?;
        buffers.columnwise_scale = self.optional(DType::U8, shapes.columnwise_scale.as_ref())?;
        buffers.columnwise_amax = self.optional(DType::F32, shapes.columnwise_amax.as_ref())?;
        Ok(buffers)
    }
}
