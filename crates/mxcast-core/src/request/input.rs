//! What a pass reads: a tensor, the activation fused into it, and its division into members.

use super::Groups;
use super::operands::{Access, Operands, float_of};
use crate::groups::{GRANULE, Split};
use crate::job::{Job, Matrix, Pass, Plan, Source, Stage, SumBias, Transform};
use crate::shapes::InputShape;
use crate::{Activation, ActivationParameters, Checked, DType, Float, Format, Refusal, Tensor};

/// The values that a call works on.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Input<'a> {
    /// A float32, float16 or bfloat16 tensor of any rank and strides. All dimensions but the last
    /// count as rows.
    pub x: Tensor<'a>,
    /// An activation to apply to `x`.
    pub activation: Option<Activation>,
    /// Its constants.
    pub parameters: ActivationParameters,
    /// The gradient of the activation's output. With it, the values are the gradient of `x`.
    pub grad: Option<Tensor<'a>>,
    /// For a gated activation: if not zero, its two inputs take turns along each row of `x`, this
    /// many columns at a time, instead of being its halves. It must be a multiple of 32.
    pub gate_interleave: usize,
    /// One float32, float16 or bfloat16 for each row, which multiplies the activation's output.
    pub row_factors: Option<Tensor<'a>>,
    /// Divides the tensor into members that are cast separately.
    pub groups: Option<Groups<'a>>,
}

impl<'a> From<Tensor<'a>> for Input<'a> {
    #[inline]
    fn from(x: Tensor<'a>) -> Self {
        Self {
            x,
            activation: None,
            parameters: ActivationParameters::default(),
            grad: None,
            gate_interleave: 0,
            row_factors: None,
            groups: None,
        }
    }
}

impl Input<'_> {
    /// The rows and columns of the values. A gated forward pass halves the columns of `x`.
    #[inline(always)]
    pub fn matrix(&self) -> (usize, usize) {
        let values = self.shape().values();
        (values.rows, values.cols)
    }

    /// The shape of the float32 workspace that a [`DBias`] of these values needs.
    pub fn dbias_workspace_shape(&self) -> [usize; 2] {
        self.shape().dbias_workspace()
    }

    /// What the shapes of results depend on.
    #[doc(hidden)]
    #[inline(always)]
    pub fn shape(&self) -> InputShape {
        let split = self.groups.as_ref().map(|groups| Split {
            count: groups.count.max(1),
            rows: groups.rows.map(drop),
            cols: groups.cols.map(drop),
            align: [groups.align.max(1), GRANULE],
        });
        let (matrix, backward) = (self.x.matrix(), self.grad.is_some());
        InputShape { matrix, activation: self.activation, backward, split }
    }

    /// Whether `tensor`, which is `x`, `grad` or a residual, must be copied into row-major order first.
    #[doc(hidden)]
    #[inline]
    pub fn needs_copy(&self, tensor: &Tensor) -> bool {
        // Anything else is refused by validation, before it is read.
        self.stride_in_place(tensor).is_none()
            && Float::of(tensor.dtype()).is_some()
            && !tensor.data().is_null()
    }

    /// The row stride of `tensor`, if a pass can read it where it is.
    #[inline(always)]
    fn stride_in_place(&self, tensor: &Tensor) -> Option<usize> {
        let flat = || self.groups.as_ref().is_some_and(|groups| groups.cols.is_some());
        tensor.row_stride().filter(|&stride| stride == tensor.matrix().1 || !flat())
    }

    pub(super) fn is_gated(&self) -> bool {
        self.activation.is_some_and(Activation::is_gated)
    }

    #[inline(always)]
    pub(super) fn source(&self, operands: &mut Operands) -> Checked<Source> {
        self.source_as(float_of("x", &self.x)?, operands)
    }

    /// The values of `x` as rowwise MXFP8, with these compact scales for the whole.
    #[cold]
    pub(super) fn decoded(&self, scale: &Tensor, operands: &mut Operands) -> Checked<Source> {
        let format = match self.x.dtype() {
            DType::E4M3 => Format::Mxfp8,
            DType::E5M2 => Format::Mxfp8E5m2,
            other => return Err(Refusal::dtype("x", other, "with scales it must be FP8")),
        };
        let has_widths = self.groups.is_some_and(|groups| groups.cols.is_some());
        if self.activation.is_some() || self.row_factors.is_some() || has_widths {
            let others = "`activation`, `row_factors` or `group_columns`";
            return Err(Refusal::conflict("a quantized `x`", others, "it is only decoded"));
        }
        if !self.x.is_contiguous() {
            return Err(Refusal::shape("x", self.x.shape(), "with scales it must be contiguous"));
        }
        let mut source = self.source_as(Float::F32, operands)?;
        let ((rows, cols), (lines, stride)) = (self.x.matrix(), scale.matrix());
        if scale.dtype().bits() != 8 || lines < rows || stride < format.blocks(cols) {
            let rule = format_args!("it must hold a byte for each block of {rows} x {cols} values");
            return Err(Refusal::shape("x.scale", scale.shape(), rule));
        }
        let data = operands.claim("x.scale", scale, Access::Read)?;
        source.transform = Some(Transform::Decode { format, scales: Matrix { data, stride } });
        Ok(source)
    }

    #[inline(always)]
    fn source_as(&self, dtype: Float, operands: &mut Operands) -> Checked<Source> {
        let (rows, cols) = self.matrix();
        let input = self.rows_of("x", &self.x, operands)?;
        if let Some(activation) = self.activation {
            self.check_activation(activation)?;
        }
        let grad = self.grad.as_ref().map(|grad| self.checked_grad(grad, operands)).transpose()?;
        let extent = Groups::extent(&self.groups, rows, cols, operands)?;
        Groups::check_for_pass(&extent)?;
        if self.gate_interleave != 0 {
            self.check_interleave()?;
        }
        let factors = self.row_factors.as_ref().map(|factors| self.factors(factors, operands));
        Ok(Source {
            extent,
            dtype,
            input,
            grad,
            activation: self.activation,
            parameters: self.parameters,
            gate_interleave: self.gate_interleave,
            transform: factors.transpose()?,
        })
    }

    fn check_interleave(&self) -> Checked {
        let (turn, width) = (self.gate_interleave, self.x.matrix().1 / 2);
        if !self.is_gated() {
            let found =
                format_args!("activation {}", self.activation.map_or("None", Activation::name));
            return Err(Refusal::conflict("gate_interleave", found, "it needs a gated one"));
        }
        if !turn.is_multiple_of(32) || !width.is_multiple_of(turn) {
            let rule = format_args!("it must be a multiple of 32 that divides the width, {width}");
            return Err(Refusal::value("gate_interleave", turn, rule));
        }
        Ok(())
    }

    fn factors(&self, factors: &Tensor, operands: &mut Operands) -> Checked<Transform> {
        if self.groups.is_some_and(|groups| groups.cols.is_some()) {
            let reason = "they need members of one width";
            return Err(Refusal::conflict("row_factors", "group_columns", reason));
        }
        let values =
            operands.any_floats("row_factors", factors, self.x.matrix().0, Access::Read)?;
        Ok(Transform::Factors { values, gradient: None })
    }

    #[inline(always)]
    pub(super) fn rows_of(
        &self,
        name: &'static str,
        tensor: &Tensor,
        operands: &mut Operands,
    ) -> Checked<Matrix> {
        let (rows, cols) = tensor.matrix();
        let stride = self.stride_in_place(tensor).unwrap_or_else(|| {
            assert!(
                !self.needs_copy(tensor),
                "the dispatcher copies strided input before planning"
            );
            cols
        });
        let span = if tensor.is_empty() { 0 } else { (rows - 1) * stride + cols };
        let data =
            operands.claim_bytes(name, tensor, span * tensor.dtype().bits() / 8, Access::Read)?;
        Ok(Matrix { data, stride })
    }

    fn check_activation(&self, activation: Activation) -> Checked {
        self.parameters.check()?;
        if activation.is_gated() && !self.x.matrix().1.is_multiple_of(2) {
            let rule = format_args!("{activation} halves the last dimension, which must be even");
            return Err(Refusal::shape("x", self.x.shape(), rule));
        }
        if activation.is_gated() && self.groups.is_some_and(|groups| groups.cols.is_some()) {
            let first = format_args!("activation {activation}");
            let reason = "a gate needs members of one width";
            return Err(Refusal::conflict(first, "group_columns", reason));
        }
        Ok(())
    }

    fn checked_grad(&self, grad: &Tensor, operands: &mut Operands) -> Checked<Matrix> {
        if self.activation.is_none() {
            let reason = "pass a plain gradient as the input";
            return Err(Refusal::conflict("grad", "no activation", reason));
        }
        if grad.dtype() != self.x.dtype() {
            let rule = format_args!("it must be that of `x`, {}", self.x.dtype());
            return Err(Refusal::dtype("grad", grad.dtype(), rule));
        }
        let (rows, cols) = self.x.matrix();
        let cols = if self.is_gated() { cols / 2 } else { cols };
        if grad.matrix() != (rows, cols) {
            let rule = format_args!(
                "for `x` of shape {:?} it must be {rows} rows of {cols}",
                self.x.shape()
            );
            return Err(Refusal::shape("grad", grad.shape(), rule));
        }
        self.rows_of("grad", grad, operands)
    }
}

/// The gradient of a bias: the column sums of a call's values, before they are rounded.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct DBias<'a> {
    /// One row of sums per member, in the input's type.
    pub output: Tensor<'a>,
    /// Float32 scratch of at least [`Input::dbias_workspace_shape`].
    pub workspace: Tensor<'a>,
}

impl<'a> DBias<'a> {
    /// Sums into `output`.
    pub fn new(output: Tensor<'a>, workspace: Tensor<'a>) -> Self {
        Self { output, workspace }
    }

    /// Makes `pass` write partial sums, and returns the job that adds them up.
    pub(super) fn attach(
        &self,
        input: &Input,
        pass: &mut Pass,
        operands: &mut Operands,
    ) -> Checked<SumBias> {
        let Source { extent, dtype, .. } = pass.source;
        if extent.cols_vary() {
            let reason = "sums need members of one width";
            return Err(Refusal::conflict("dbias", "group_columns", reason));
        }
        let output = operands.array(
            "dbias",
            &self.output,
            dtype.dtype(),
            extent.count() * extent.cols,
            Access::Write,
        )?;
        let (workspace, [rows, cols]) = (&self.workspace, input.dbias_workspace_shape());
        if workspace.len() < rows * cols {
            let rule = format_args!("it must hold [{rows}, {cols}] float32");
            return Err(Refusal::shape("workspace", workspace.shape(), rule));
        }
        if !extent.is_empty() {
            pass.partial_sums = operands
                .array("workspace", workspace, DType::F32, workspace.len(), Access::Write)?
                .cast();
        }
        Ok(SumBias {
            extent,
            partial_sums: pass.partial_sums,
            chunk_rows: pass.source.chunk_rows(),
            output,
            dtype,
        })
    }
}

impl Plan<'_> {
    /// Adds `pass` unless it is empty.
    #[inline]
    pub(super) fn set_pass(&mut self, stage: Stage, pass: Pass) {
        if !pass.source.extent.is_empty() {
            self.set(stage, Job::Pass(pass));
        }
    }

    /// Adds `sum` unless it has no columns.
    #[inline(always)]
    pub(super) fn set_sum(&mut self, sum: Option<SumBias>) {
        if let Some(sum) = sum.filter(|sum| sum.extent.cols > 0) {
            self.set(Stage::Finish, Job::SumBias(sum));
        }
    }
}
