//! Passes whose results are not quantized: activations, the Hadamard transform and amaxes.

use super::operands::{Access, Operands, float_of};
use super::{Buffers, DBias, Input, Norm, Request, has_input, rows};
use crate::groups::Extent;
use crate::job::{Clear, Epilogue, Job, Pass, Plan, Source, Stage};
use crate::{Checked, DType, Direction, Float, Refusal, Tensor};

/// Stores values unquantized, sums their columns, or both.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Activate<'a> {
    /// The values.
    pub input: Input<'a>,
    /// Receives them, as float32, float16 or bfloat16.
    pub output: Option<Tensor<'a>>,
    /// One float32 per member, raised to the amax of the stored values.
    pub amax: Option<Tensor<'a>>,
    /// Also sum the columns.
    pub dbias: Option<DBias<'a>>,
    /// Normalise the rows of the input first.
    pub norm: Option<Norm<'a>>,
    /// In a backward pass, receives the gradient of the input's `row_factors`, in any float type.
    pub row_factors_grad: Option<Tensor<'a>>,
}

impl<'a> Activate<'a> {
    /// Stores the values in `output`, if there is one.
    pub fn new(input: impl Into<Input<'a>>, output: Option<Tensor<'a>>) -> Self {
        Self {
            input: input.into(),
            output,
            amax: None,
            dbias: None,
            norm: None,
            row_factors_grad: None,
        }
    }
}

impl<'a> Request<'a> for Activate<'a> {
    has_input!(norm);

    fn plan(&self, plan: &mut Plan<'a>) -> Checked {
        let operands = &mut Operands::new();
        let mut source = self.input.source(operands)?;
        rows::attach(&self.norm, &self.row_factors_grad, &self.input, &mut source, operands)?;
        let mut pass = Pass::of(source, std::ptr::null());
        if let Some(output) = &self.output {
            let dtype = float_of("out", output)?;
            let (rows, cols) = self.input.matrix();
            // A group's output may be flat, and larger.
            let holds_group = self.input.groups.is_some() && output.len() >= rows * cols;
            if output.matrix() != (rows, cols) && !holds_group {
                let rule = format_args!("it must be {rows} rows of {cols}");
                return Err(Refusal::shape("out", output.shape(), rule));
            }
            pass.epilogue =
                Epilogue::Values { data: operands.claim("out", output, Access::Write)?, dtype };
        }
        pass.amax[0] = operands.floats("amax", &self.amax, source.extent.count(), Access::Write)?;
        let sum = self
            .dbias
            .as_ref()
            .map(|dbias| dbias.attach(&self.input, &mut pass, operands))
            .transpose()?;
        plan.set_pass(Stage::Main, pass);
        plan.set_sum(sum);
        if source.reduces_rows() {
            plan.reduce_rows_once(&source);
        }
        plan.place(operands.device())
    }
}

/// Transposes bfloat16 values and applies the 16-point Hadamard transform along the new rows.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Hadamard<'a> {
    /// The values, with a multiple of 16 rows.
    pub input: Input<'a>,
    /// Receives `[columns, rows]` bfloat16.
    pub output: Tensor<'a>,
    /// Bit `i` negates input `i` of each transform.
    pub mask: u16,
}

impl<'a> Hadamard<'a> {
    /// Transforms `input` into `output`.
    pub fn new(input: impl Into<Input<'a>>, output: Tensor<'a>, mask: u16) -> Self {
        Self { input: input.into(), output, mask }
    }
}

impl<'a> Request<'a> for Hadamard<'a> {
    has_input!();

    fn plan(&self, plan: &mut Plan<'a>) -> Checked {
        let operands = &mut Operands::new();
        let source = self.input.source(operands)?;
        check_rotatable(&source, &self.input.x)?;
        let (output, (rows, cols)) = (&self.output, self.input.matrix());
        if output.dtype() != DType::BF16 {
            let rule = "the hadamard transform gives bfloat16";
            return Err(Refusal::dtype("out", output.dtype(), rule));
        }
        // Callers label this buffer with the shape before or after the transpose, in any rank.
        if output.len() != rows * cols {
            let rule = format_args!("it must hold [{cols}, {rows}]");
            return Err(Refusal::shape("out", output.shape(), rule));
        }
        let epilogue = Epilogue::RotatedValues {
            data: operands.claim("out", output, Access::Write)?,
            mask: self.mask,
        };
        plan.set_pass(Stage::Main, Pass { epilogue, ..Pass::of(source, std::ptr::null()) });
        plan.place(operands.device())
    }
}

/// Finds the largest magnitude among values, skipping NaN. Without values it is zero.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ComputeAmax<'a> {
    /// The values.
    pub input: Input<'a>,
    /// Receives one float32 per member.
    pub amax: Option<Tensor<'a>>,
    /// Receives the same for the columnwise copy.
    pub columnwise_amax: Option<Tensor<'a>>,
    /// Find one amax per row and one per column instead.
    pub row_scaled: bool,
    /// Take the columnwise amax after the Hadamard transform with this mask.
    pub hadamard: Option<u16>,
    /// One float32 that is read when the pass runs. If it is 1, nothing is written.
    pub noop: Option<Tensor<'a>>,
}

impl<'a> ComputeAmax<'a> {
    /// Writes the amax of `input` to `amax`, if there is one.
    pub fn new(input: impl Into<Input<'a>>, amax: Option<Tensor<'a>>) -> Self {
        Self {
            input: input.into(),
            amax,
            columnwise_amax: None,
            row_scaled: false,
            hadamard: None,
            noop: None,
        }
    }
}

impl<'a> Request<'a> for ComputeAmax<'a> {
    has_input!();

    fn plan(&self, plan: &mut Plan<'a>) -> Checked {
        let Self { amax, columnwise_amax, row_scaled, hadamard, .. } = *self;
        let operands = &mut Operands::new();
        let source = self.input.source(operands)?;
        if amax.is_none() && columnwise_amax.is_none() {
            let rule = "the result needs `amax` or `columnwise_amax`";
            return Err(Refusal::value("amax", "missing", rule));
        }
        if hadamard.is_some() {
            if row_scaled {
                let reason = "the transform has one amax for the tensor";
                return Err(Refusal::conflict("row_scaled", "hadamard", reason));
            }
            check_rotatable(&source, &self.input.x)?;
        }
        let buffers = Buffers { amax, columnwise_amax, ..Buffers::default() };
        let outputs = buffers.amaxes(row_scaled, &source.extent, Access::Write, operands)?;
        if hadamard.is_some() && columnwise_amax.is_some() && outputs[1].is_null() {
            let rule = "the rotated copy has an amax of its own";
            return Err(Refusal::value("columnwise_amax", "in the same memory as `amax`", rule));
        }
        plan_amax(
            Pass::of(source, operands.noop(&self.noop)?),
            outputs,
            row_scaled,
            hadamard,
            Stage::Main,
            plan,
        );
        plan.place(operands.device())
    }
}

/// Plans the jobs that overwrite the rowwise and columnwise amaxes in `outputs`.
pub(super) fn plan_amax(
    mut pass: Pass,
    outputs: [*mut f32; 2],
    per_line: bool,
    hadamard: Option<u16>,
    stage: Stage,
    plan: &mut Plan,
) {
    let [rows, columns] = outputs;
    let range = |amax: *mut f32, direction| {
        let len = if amax.is_null() { 0 } else { pass.source.extent.amax_len(direction, per_line) };
        (amax.cast(), len * size_of::<f32>())
    };
    let ranges = [range(rows, Direction::Rowwise), range(columns, Direction::Columnwise)];
    if ranges.iter().any(|&(_, bytes)| bytes > 0) {
        plan.set(Stage::Clear, Job::Clear(Clear { ranges, noop: pass.noop }));
    }
    match hadamard {
        _ if per_line => pass.epilogue = Epilogue::LineAmax { rows, columns },
        Some(mask) if !columns.is_null() => {
            pass.amax[0] = rows;
            pass.epilogue = Epilogue::RotatedAmax { amax: columns, mask };
        }
        _ => pass.amax = if rows.is_null() { [columns, rows] } else { outputs },
    }
    plan.set_pass(stage, pass);
}

/// The rules of the Hadamard transform.
pub(super) fn check_rotatable(source: &Source, x: &Tensor) -> Checked {
    if source.dtype != Float::BF16 {
        return Err(Refusal::dtype("x", source.dtype, "hadamard needs bfloat16"));
    }
    check_whole_runs("x", x.shape(), &source.extent)
}

/// The transform takes 16 rows at a time.
pub(super) fn check_whole_runs(name: &'static str, shape: &[usize], extent: &Extent) -> Checked {
    match extent.multiples().0 {
        rows if rows.is_multiple_of(16) => Ok(()),
        align if extent.rows_vary() => {
            Err(Refusal::value("group_align", align, "hadamard needs a multiple of 16"))
        }
        rows => {
            let rule = format_args!("hadamard needs a multiple of 16 rows, not {rows}");
            Err(Refusal::shape(name, shape, rule))
        }
    }
}
