//! The source of a pass: its arguments, their values in a trial, and the error that it may have.

use super::Access::{Read, Update, Write};
use super::trial::{Pair, Trial, Verdict, step};
use super::values::{finite, mix, uniform};
use super::{Description, View};
use crate::activation::Curve;
use crate::job::{Floats, Matrix, Source, Transform};
use crate::minifloat::power_of_two;
use crate::norm::{Norm, NormConfig, Residual};
use crate::{ActivationParameters, DType, Float};

/// The error of a sum, relative to the sum of magnitudes. Each of the two kernels gets half.
pub(super) const SUM_ERROR: f32 = power_of_two(-17);
/// The error of an inexact activation where its terms cancel, for values of ordinary size.
pub(super) const CANCELLATION: f32 = power_of_two(-19);
/// The error of a normalised value of ordinary size, of a mean, and of each term of a gradient.
const ROW_ERROR: f32 = power_of_two(-15);

impl Source {
    fn is_gated(&self) -> bool {
        self.activation.is_some_and(|activation| activation.is_gated())
    }

    /// The columns of the input and of the gradient.
    pub(super) fn widths(&self) -> [usize; 2] {
        let cols = self.extent.cols;
        match (self.is_gated(), self.grad) {
            (false, _) => [cols, cols],
            (true, None) => [2 * cols, cols],
            (true, Some(_)) => [cols, cols / 2],
        }
    }

    /// The tensors of the source, which come first among the arguments.
    pub(super) fn describe(&mut self, d: &mut Description) {
        let [input_cols, grad_cols] = self.widths();
        let Self { extent, dtype, input, grad, activation, transform, .. } = self;
        let (rows, dtype) = (extent.rows, *dtype);
        let values = |cols| View::matrix(dtype.dtype(), [rows, cols]);
        d.choice("activation", activation.map(|activation| activation.name()));
        d.flag("backward", grad.is_some());
        d.require_width(grad_cols);
        if let Some(grad) = grad {
            d.input("grad", grad, values(grad_cols));
        }
        if !matches!(transform, Some(Transform::Decode { .. })) {
            d.input("x", input, values(input_cols));
        }
        match transform {
            None => {}
            Some(Transform::Norm(norm)) => describe_norm(norm, dtype, [rows, input_cols], d),
            Some(Transform::Factors { values, gradient }) => {
                let both = [
                    ("row_factors", Some(values), Read),
                    ("row_factors_grad", gradient.as_mut(), Write),
                ];
                for (name, floats, access) in both {
                    let Some(Floats { data, dtype }) = floats else { continue };
                    d.varies(*dtype);
                    d.choice(name, Some(dtype.name()));
                    d.tensor(name, data, View::vector(dtype.dtype(), rows), access);
                }
            }
            Some(Transform::Decode { format, scales }) => {
                d.choice("x_format", Some(format.name()));
                d.input("x_data", input, View::matrix(format.data_dtype(), [rows, input_cols]));
                d.input("x_scale", scales, View::table(DType::E8M0, [rows, scales.stride]));
            }
        }
    }

    /// The numbers of the source, which follow the tensors of the epilogue.
    pub(super) fn describe_constants(&self, d: &mut Description) {
        let ActivationParameters { limit, alpha, offset, beta1, beta2 } = self.parameters;
        let constants: &[_] = match self.activation.map(|activation| activation.curve()) {
            Some(Curve::ClampedSilu) => &[("limit", limit), ("alpha", alpha), ("offset", offset)],
            Some(Curve::Situ) => &[("beta1", beta1), ("beta2", beta2)],
            _ => &[],
        };
        constants.iter().for_each(|&(name, value)| d.number(name, value));
        if self.gate_interleave != 0 {
            d.flag("gate_interleave", true);
            d.integer("gate_interleave", self.gate_interleave as i64);
        }
        if let Some(Transform::Norm(norm)) = &self.transform
            && norm.config.measures
        {
            d.number("eps", norm.eps);
        }
    }

    /// Gives the constants their usual values or others, and returns a legal width near `cols`.
    pub(super) fn vary(&mut self, is_usual: bool, cols: usize) -> usize {
        let other =
            ActivationParameters { limit: 1.5, alpha: 1.25, offset: 0.5, beta1: 2.0, beta2: 3.0 };
        let (parameters, turn, eps) =
            if is_usual { (ActivationParameters::default(), 32, 1e-6) } else { (other, 96, 0.25) };
        self.parameters = parameters;
        if self.gate_interleave != 0 {
            self.gate_interleave = turn;
        }
        if let Some(Transform::Norm(norm)) = &mut self.transform {
            norm.eps = eps;
        }
        match self.is_gated() && self.grad.is_some() {
            true => 2 * cols.next_multiple_of(self.gate_interleave.max(32)),
            false => cols.next_multiple_of(self.gate_interleave.max(1)),
        }
    }

    /// Makes the strides those of contiguous rows.
    pub(super) fn make_contiguous(&mut self) {
        let [input, grad] = self.widths();
        self.input.stride = input;
        self.grad = self.grad.map(|matrix| Matrix { stride: grad, ..matrix });
        match &mut self.transform {
            Some(Transform::Norm(Norm { residual: Some(residual), .. })) => {
                residual.addend.stride = input
            }
            // These keep some padding, which a kernel must step over.
            Some(Transform::Decode { format, scales }) => {
                scales.stride = format.blocks(input).next_multiple_of(4)
            }
            _ => {}
        }
    }

    /// Fills in the inputs of the transform, so that the values stay of ordinary size.
    pub(super) fn fill_transform(&self, trial: &mut Trial) {
        let mut fill = |name, seed, middle| {
            trial.fill_floats(name, |_, index| middle + 0.75 * uniform(index, seed));
        };
        match self.transform {
            None => {}
            Some(Transform::Factors { .. }) => fill("row_factors", 2, 0.25),
            Some(Transform::Norm(norm)) => {
                fill("weight", 2, 0.5);
                fill("bias", 3, 0.0);
                if !norm.config.measures {
                    fill("rstd", 2, 1.0);
                    fill("mean", 3, 0.0);
                }
            }
            Some(Transform::Decode { format, .. }) => {
                let random = |index: usize| (mix(index as u32) >> 8) as u8;
                let top = 127 - format.element().largest_exponent() as u8;
                trial.fill_bytes("x_data", |index| finite(format, random(index)));
                trial.fill_bytes("x_scale", |index| top + 1 - random(!index) % 4);
            }
        }
    }

    /// How far the values may be off before they are rounded, if they may.
    pub(super) fn slack(&self) -> Option<f32> {
        if let Some(Transform::Norm(_)) = self.transform {
            return Some(ROW_ERROR);
        }
        // A gate and a gradient, each up to 4, multiply the error.
        let factors = [self.is_gated(), self.grad.is_some()].map(|has| if has { 4.0 } else { 1.0 });
        let error = CANCELLATION * factors[0] * factors[1];
        self.activation.filter(|activation| !activation.is_exact()).map(|_| error)
    }

    /// Compares the output `name`, if it is one of the source's own.
    pub(super) fn compare(&self, pair: &Pair, name: &str) -> Option<Verdict> {
        let rows: usize = pair.members().iter().map(|member| member.rows).sum();
        Some(match (name, self.transform) {
            ("residual" | "residual_out", _) => pair.within(name, |_, _| Some(0.0)),
            ("rstd", _) => pair.within(name, |_, rstd| Some(rstd * SUM_ERROR)),
            ("mean", _) => pair.within(name, |_, _| Some(ROW_ERROR)),
            ("row_factors_grad", Some(Transform::Factors { gradient: Some(sums), .. })) => {
                let error = self.extent.cols as f32 * ROW_ERROR;
                pair.within(name, |row, sum| {
                    Some(if row < rows { step(sums.dtype, sum) + error } else { 0.0 })
                })
            }
            _ => return None,
        })
    }
}

fn describe_norm(norm: &mut Norm, dtype: Float, [rows, cols]: [usize; 2], d: &mut Description) {
    let Norm { config, weight, bias, rstd, mean, eps: _, residual } = norm;
    let NormConfig { kind, weight_dtype, bias: _, zero_centered, measures, residual: _ } = *config;
    d.choice("norm", Some(kind.name()));
    d.choice("weight_dtype", (weight_dtype != dtype).then_some(weight_dtype.name()));
    d.flag("zero_centered", zero_centered);
    d.flag("given_statistics", !measures);
    let per_column = View::matrix(weight_dtype.dtype(), [1, cols]).flat();
    d.tensor("weight", weight, per_column, Read);
    d.tensor("bias", bias, per_column, Read);

    let is_in_place = d.varies(residual.as_ref().map(Residual::is_in_place)) == Some(true);
    d.flag("in_place", is_in_place);
    if let Some(Residual { addend, sum }) = residual {
        let view = View::matrix(dtype.dtype(), [rows, cols]);
        if is_in_place {
            d.tensor("residual", sum, view, Update);
            addend.data = *sum;
        } else {
            d.input("residual", addend, view);
            d.tensor("residual_out", sum, view, Write);
        }
    }
    let access = if measures { Write } else { Read };
    d.tensor("rstd", rstd, View::vector(DType::F32, rows), access);
    d.tensor("mean", mean, View::vector(DType::F32, rows), access);
}
