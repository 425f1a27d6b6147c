//! The calls that read values, perhaps through an activation or a norm, and store them or their column sums.

use mxcast::{
    Activate, Activation, ActivationParameters, Amax, AmaxValue, Buffers, DBias, Error, Format,
    Input, Quantize, Recipe, Request, Result, Rng, Tensor,
};
use mxcast_core::Scaling;
use mxcast_core::groups::GRANULE;

use super::quantized::{Labels, Quantized};
use super::rotation::rotate_by;
use super::{Memory, NormOperands, Operand, Roles, run, run_all};
use crate::handles::{CastOptions, ConfigHandle, Slot, TensorHandle};
use crate::types::{Mode, RawStream, TypeCode};

/// What the workspace needs, if the call only asked for that. `None` means that it ran.
type WorkspaceShape = Option<[usize; 2]>;

/// A cast of a tensor or a group. The output's mode, buffers and flags say what it becomes.
#[derive(Clone, Copy)]
pub struct Cast {
    input: Operand,
    output: Operand,
    config: &'static CastOptions,
    noop: TensorHandle,
    activation: Option<Activation>,
    parameters: ActivationParameters,
    gate_interleave: usize,
    grad: Option<Operand>,
    row_factors: Option<Operand>,
    row_factors_grad: Option<Operand>,
    norm: Option<NormOperands>,
    /// The sums, and their workspace.
    dbias: Option<(Operand, TensorHandle)>,
    hadamard_matrix: Option<Operand>,
}

impl Cast {
    #[inline]
    pub fn new(input: Operand, output: Operand) -> Self {
        Self {
            input,
            output,
            config: &CastOptions::NEW,
            noop: TensorHandle::NULL,
            activation: None,
            parameters: ActivationParameters::default(),
            gate_interleave: 0,
            grad: None,
            row_factors: None,
            row_factors_grad: None,
            norm: None,
            dbias: None,
            hadamard_matrix: None,
        }
    }

    /// Takes the options of `config`. Null stands for the defaults.
    #[inline]
    pub fn config(&mut self, config: ConfigHandle) -> Result<&mut Self> {
        self.config = config.get_or_default("config")?;
        self.parameters = self.config.parameters.unwrap_or_default();
        let CastOptions { row_factors, row_factors_grad, noop, .. } = *self.config;
        if !(row_factors.is_null() && row_factors_grad.is_null()) {
            let factors = row_factors.unless_null("row_factors")?;
            self.row_factors(factors, row_factors_grad.unless_null("row_factors_grad")?);
        }
        Ok(self.noop(noop))
    }

    pub fn noop(&mut self, flag: TensorHandle) -> &mut Self {
        self.noop = flag;
        self
    }

    pub fn activation(&mut self, activation: impl Into<Option<Activation>>) -> &mut Self {
        self.activation = activation.into();
        self
    }

    pub fn clamped_swiglu(&mut self, limit: f32, alpha: f32, offset: f32) -> &mut Self {
        let parameters = &mut self.parameters;
        (parameters.limit, parameters.alpha, parameters.offset) = (limit, alpha, offset);
        self.activation(Activation::ClampedSwiglu)
    }

    pub fn situglu(&mut self, beta1: f32, beta2: f32) -> &mut Self {
        (self.parameters.beta1, self.parameters.beta2) = (beta1, beta2);
        self.activation(Activation::Situglu)
    }

    pub fn gate_interleave(&mut self, columns: i64) -> Result<&mut Self> {
        let negative = |_| Error::value("gate_interleave", columns, "it cannot be negative");
        self.gate_interleave = columns.try_into().map_err(negative)?;
        Ok(self)
    }

    /// Sets a factor for each row, and where their gradient goes.
    pub fn row_factors(&mut self, factors: Option<Operand>, grad: Option<Operand>) -> &mut Self {
        [self.row_factors, self.row_factors_grad] =
            [factors, grad].map(|each| Some(each?.for_rows_of(&self.input)));
        self
    }

    pub fn norm(&mut self, norm: NormOperands) -> &mut Self {
        self.norm = Some(norm);
        self
    }

    /// Makes it the activation's backward pass.
    pub fn grad(&mut self, grad: Operand) -> &mut Self {
        self.grad = Some(grad);
        self
    }

    pub fn dbias(&mut self, dbias: Operand, workspace: TensorHandle) -> &mut Self {
        self.dbias = Some((dbias, workspace));
        self
    }

    pub fn hadamard_matrix(&mut self, matrix: Operand) -> &mut Self {
        self.hadamard_matrix = Some(matrix);
        self
    }

    /// Runs it or, if its workspace has no memory yet, says how much that needs.
    #[inline]
    pub fn run(&self, stream: RawStream) -> Result<()> {
        if let (Some(shape), Some((_, workspace))) = (self.run_or_measure(stream)?, &self.dbias) {
            // SAFETY: the caller lets this call change the workspace, and it reads no tensor again.
            unsafe { workspace.get_mut("workspace")? }.describe_workspace(TypeCode::F32, &shape);
        }
        Ok(())
    }

    #[inline(never)]
    fn run_or_measure(&self, stream: RawStream) -> Result<WorkspaceShape> {
        if self.output.parts.mode == Mode::UNQUANTIZED {
            return self.store_unquantized(stream);
        }
        let output = Quantized::new(self.output)?;
        if output.is_tall() {
            return self.quantize_tall(&output, stream);
        }
        if let Some(rows) = output.allocated_rows() {
            return self.first_rows(rows).run_or_measure(stream);
        }
        // This is `Memory::settle`, spelled out so that the large request is never moved.
        let memory = &mut Memory::default();
        let mut request =
            Quantize::new(self.input.values(memory)?, output.recipe, Buffers::default());
        self.complete(&mut request, &output, memory)?;
        if memory.take_wrong_guess() {
            request = self.quantize(&output, memory)?;
        }
        self.submit(&request, request.dbias.is_some(), stream)
    }

    /// The same cast of a group, without the spare rows that follow its first `rows`. An operand
    /// whose rows are not the output's stays as it is, to be refused.
    #[cold]
    fn first_rows(&self, rows: usize) -> Self {
        let cut = |operand: Operand| match operand.matrix().0 == self.output.matrix().0 {
            true => operand.first_rows(rows),
            false => operand,
        };
        let (input, output, grad) = (cut(self.input), cut(self.output), self.grad.map(cut));
        *Self { input, output, grad, ..*self }.row_factors(self.row_factors, self.row_factors_grad)
    }

    /// Runs casts to block-scaled formats, or none of them if one is not valid.
    pub fn run_all(casts: &[Self], stream: RawStream) -> Result<()> {
        let outputs: Vec<_> =
            casts.iter().map(|cast| Quantized::new(cast.output)).collect::<Result<_>>()?;
        let requests: Vec<_> = Memory::settle(|memory| {
            let members = casts.iter().zip(&outputs);
            members
                .map(|(cast, output)| Ok((cast.quantize(output, memory)?, cast.roles())))
                .collect()
        })?;
        run_all(&requests, stream)
    }

    fn rows(&self) -> usize {
        self.input.matrix().0
    }

    #[inline]
    fn roles(&self) -> Roles<'_> {
        let grad = self.grad.as_ref().map(|grad| ("grad", grad));
        let values = [Some(("x", &self.input)), Some(("out", &self.output)), grad];
        Roles { values, quantized: Some(&self.output) }
    }

    /// Adds the activation to the values, and divides them as the output is.
    #[inline(always)]
    fn complete_input<'a>(&'a self, input: &mut Input<'a>, memory: &mut Memory) -> Result<()> {
        (input.activation, input.parameters) = (self.activation, self.parameters);
        input.gate_interleave = self.gate_interleave;
        if let Some(grad) = &self.grad {
            input.grad = Some(grad.values(memory)?);
        }
        if let Some(factors) = &self.row_factors {
            input.row_factors = Some(factors.per_row(self.rows(), memory)?);
        }
        self.output.check_matches(&self.input, input.matrix())?;
        if self.output.group.is_some() {
            input.groups = self.output.members(memory)?;
        }
        Ok(())
    }

    #[inline]
    fn complete_recipe(&self, recipe: &mut Recipe) {
        let config = self.config;
        recipe.block_2d = match recipe.format.scaling() {
            Scaling::PowerOfTwo(_) => config.mx_2d,
            Scaling::TwoLevel => config.nvfp4_2d,
        };
        recipe.scale_rounding = config.scale_rounding;
        recipe.search = config.search;
        recipe.four_over_six = config.four_over_six();
        recipe.four_over_six_fast = config.four_over_six_fast;
    }

    /// The noop flag, which TransformerEngine's fused calls ignore.
    #[inline]
    fn noop_flag(&self) -> Result<Option<Operand>> {
        let fused =
            self.activation.is_some() || self.dbias.is_some() || self.hadamard_matrix.is_some();
        if fused { Ok(None) } else { self.noop.if_given("the noop tensor") }
    }

    #[inline(never)]
    fn quantize<'a>(&'a self, output: &'a Quantized, memory: &mut Memory) -> Result<Quantize<'a>> {
        let mut request =
            Quantize::new(self.input.values(memory)?, output.recipe, Buffers::default());
        self.complete(&mut request, output, memory).map(|()| request)
    }

    /// Fills in a request that has only its values, and the options that the output carries.
    #[inline(always)]
    fn complete<'a>(
        &'a self,
        request: &mut Quantize<'a>,
        output: &'a Quantized,
        memory: &mut Memory,
    ) -> Result<()> {
        let data = |operand: Option<Operand>, memory: &mut Memory| -> Result<Option<Tensor<'a>>> {
            operand.map(|operand| operand.view(Slot::RowwiseData, memory)).transpose()
        };
        self.complete_input(&mut request.input, memory)?;
        self.complete_recipe(&mut request.recipe);
        let format = request.recipe.format;
        output.fill(&mut request.output, self.labels(format), memory)?;
        if !format.has_tensor_scale() {
            request.output.amax = self.output.pointed(Slot::Amax, memory)?;
        }
        request.amax = if self.config.compute_amax { Amax::Compute } else { Amax::InPlace };
        if !self.config.global_scale.is_null() {
            request.amax = self.global_scale(memory)?;
        }
        if !self.config.importance.is_null() {
            request.importance = data(self.config.importance.unless_null("importance")?, memory)?;
        }
        if let Some(norm) = &self.norm {
            request.norm = Some(norm.views(self.rows(), memory)?);
        }
        if let Some(gradient) = &self.row_factors_grad {
            request.row_factors_grad = Some(gradient.per_row(self.rows(), memory)?);
        }
        if !self.noop.is_null() {
            request.noop = data(self.noop_flag()?, memory)?;
        }
        if self.dbias.is_some() {
            request.dbias = self.sums(&request.input, memory)?;
        }
        if self.config.stochastic {
            let state = self.config.rng_state.if_given("kNVTEQuantizationConfigRNGState")?;
            request.rng = Some(data(state, memory)?.map_or(Rng::Numbers(0, 0), Rng::Tensor));
        }
        if let Some(matrix) = &self.hadamard_matrix {
            rotate_by(request, matrix.view(Slot::RowwiseData, memory)?)?;
        }
        Ok(())
    }

    /// What TransformerEngine makes of the labels of the output's scales, in this cast.
    #[inline]
    fn labels(&self, format: Format) -> Labels {
        let output = &self.output;
        // If the width is a multiple of 128, no padding comes between the rows of scales.
        let is_packed = self.norm.as_ref().is_some_and(|norm| norm.packs_scales)
            && output.parts.mode == Mode::MXFP8
            && !output.parts.swizzled
            && !output.matrix().1.is_multiple_of(GRANULE);
        if is_packed {
            Labels::Ignored
        } else if format == Format::Nvfp4 || self.activation.is_some_and(Activation::is_gated) {
            Labels::Exact
        } else {
            Labels::Loose
        }
    }

    fn global_scale(&self, memory: &mut Memory) -> Result<Amax<'static>> {
        if self.config.compute_amax {
            let reason = "both choose the tensor's scale";
            return Err(Error::conflict("global_scale", "mxcast_set_compute_amax", reason));
        }
        let gains = self.config.global_scale.named("global_scale")?;
        Ok(Amax::GlobalScale(AmaxValue::Tensor(gains.view(Slot::RowwiseData, memory)?)))
    }

    /// Casts a group that TransformerEngine [treats as one matrix](Quantized::is_tall).
    #[cold]
    fn quantize_tall(&self, output: &Quantized, stream: RawStream) -> Result<WorkspaceShape> {
        let (request, roles) =
            (Memory::settle(|memory| self.quantize(output, memory))?, self.roles());
        let (totals, cast) = request.as_one_matrix().map_err(|refusal| roles.spell(refusal))?;
        roles.plan(&cast)?;
        if totals.amax.is_some() || self.dbias.is_some() {
            let workspace = self.submit(&totals, totals.dbias.is_some(), stream)?;
            if workspace.is_some() {
                return Ok(workspace);
            }
        }
        run(&cast, &roles, stream).map(|()| None)
    }

    fn store_unquantized(&self, stream: RawStream) -> Result<WorkspaceShape> {
        let options = [
            ("columnwise data", self.output.has(Slot::ColumnwiseData)),
            ("the noop tensor", self.noop_flag()?.is_some()),
            ("stochastic rounding", self.config.stochastic),
            ("mxcast_set_compute_amax", self.config.compute_amax),
            ("mxcast_set_search", self.config.search),
            ("global_scale", !self.config.global_scale.is_null()),
            ("hadamard_matrix", self.hadamard_matrix.is_some()),
        ];
        if let Some((option, _)) = options.into_iter().find(|&(_, set)| set) {
            let output = format_args!("an unquantized {}", self.output.name);
            return Err(Error::conflict(option, output, "it needs a block-scaled scaling mode"));
        }
        let request = Memory::settle(|memory| {
            let output = self.output.values(memory)?;
            let mut request = Activate::new(self.input.values(memory)?, Some(output));
            self.complete_input(&mut request.input, memory)?;
            request.amax = self.output.pointed(Slot::Amax, memory)?;
            request.dbias = self.sums(&request.input, memory)?;
            let (norm, gradient) = (self.norm.as_ref(), self.row_factors_grad.as_ref());
            request.norm = norm.map(|norm| norm.views(self.rows(), memory)).transpose()?;
            request.row_factors_grad =
                gradient.map(|it| it.per_row(self.rows(), memory)).transpose()?;
            Ok(request)
        })?;
        self.submit(&request, request.dbias.is_some(), stream)
    }

    /// The dbias of `input`, unless the call has none or only asks for its workspace.
    #[inline]
    fn sums(&self, input: &Input, memory: &mut Memory) -> Result<Option<DBias<'static>>> {
        let Some((dbias, workspace)) = &self.dbias else { return Ok(None) };
        let (workspace, needed) = (workspace.named("workspace")?, input.dbias_workspace_shape());
        let buffer = workspace.buffer(Slot::RowwiseData);
        // A null workspace asks for its shape. An empty one stays null after the answer, so there
        // the second call is told from the first by the shape that the first one wrote.
        if buffer.data.is_null() && !(needed.contains(&0) && buffer.shape.sizes() == needed) {
            return Ok(None);
        }
        let output = dbias.view(Slot::RowwiseData, memory)?;
        Ok(Some(DBias::new(output, workspace.view(Slot::RowwiseData, memory)?)))
    }

    /// Runs `request`. If the call wants sums and had no room for them, it is only validated.
    #[inline(always)]
    fn submit<'a>(
        &self,
        request: &impl Request<'a>,
        has_sums: bool,
        stream: RawStream,
    ) -> Result<WorkspaceShape> {
        if self.dbias.is_none() || has_sums {
            return run(request, &self.roles(), stream).map(|()| None);
        }
        self.roles().plan(request)?;
        Ok(request.input().map(Input::dbias_workspace_shape))
    }
}
