//! Small calls that prepare the arguments of others, in stream order.

use std::num::NonZeroU32;
use std::ptr;

use super::Request;
use super::operands::{Access, Operands};
use crate::job::{Clear, Job, Offsets, Plan, Stage, Upload};
use crate::{Checked, Tensor};

/// Sets every byte of up to two contiguous tensors to zero.
#[derive(Clone, Copy, Debug)]
pub struct Zero<'a>(pub [Option<Tensor<'a>>; 2]);

impl<'a> Request<'a> for Zero<'a> {
    fn plan(&self, plan: &mut Plan<'a>) -> Checked {
        let operands = &mut Operands::new();
        let mut ranges = [(ptr::null_mut(), 0); 2];
        for ((name, tensor), range) in ["data", "amax"].into_iter().zip(&self.0).zip(&mut ranges) {
            if let Some(tensor) = tensor {
                *range = (operands.claim(name, tensor, Access::Write)?, tensor.bytes());
            }
        }
        if operands.device().is_some() {
            plan.set(Stage::Clear, Job::Clear(Clear { ranges, noop: ptr::null() }));
        }
        plan.place(operands.device())
    }
}

/// Writes integers from the host to a tensor, without synchronising.
#[derive(Clone, Copy, Debug)]
pub struct Store<'a> {
    /// The integers.
    pub values: &'a [i64],
    /// As many int64 or int32.
    pub output: Tensor<'a>,
}

impl<'a> Request<'a> for Store<'a> {
    fn plan(&self, plan: &mut Plan<'a>) -> Checked {
        let operands = &mut Operands::new();
        let output = operands.integers("out", &self.output, self.values.len(), Access::Write)?;
        if !self.values.is_empty() {
            plan.set(Stage::Main, Job::Upload(Upload { values: self.values, output }));
        }
        plan.place(operands.device())
    }
}

/// Turns sizes into offsets: the running sums of `sizes[i] * factors[i] * stride`.
#[derive(Clone, Copy, Debug)]
pub struct RunningSums<'a> {
    /// The sizes, as int64 or int32.
    pub sizes: Tensor<'a>,
    /// A factor for each; ones if absent.
    pub factors: Option<Tensor<'a>>,
    /// A factor for all.
    pub stride: i64,
    /// Whether a zero comes first.
    pub leading_zero: bool,
    /// One integer per size, and one for the leading zero.
    pub output: Tensor<'a>,
}

impl<'a> Request<'a> for RunningSums<'a> {
    fn plan(&self, plan: &mut Plan<'a>) -> Checked {
        let Self { stride, leading_zero, .. } = *self;
        let operands = &mut Operands::new();
        let count = self.sizes.len();
        let sizes = operands.integers("sizes", &self.sizes, count, Access::Read)?;
        let factors = self
            .factors
            .map(|factors| operands.integers("last_dims", &factors, count, Access::Read))
            .transpose()?;
        let output = operands.integers(
            "offsets",
            &self.output,
            count + usize::from(leading_zero),
            Access::Write,
        )?;
        if !self.output.is_empty() {
            plan.set(
                Stage::Main,
                Job::Offsets(Offsets {
                    count,
                    sizes,
                    factors,
                    stride,
                    leading_zero,
                    inverse: false,
                    output,
                }),
            );
        }
        plan.place(operands.device())
    }
}

/// Turns offsets back into sizes: `(offsets[i + 1] - offsets[i]) / stride`.
#[derive(Clone, Copy, Debug)]
pub struct Differences<'a> {
    /// One more than the sizes, as int64 or int32.
    pub offsets: Tensor<'a>,
    /// The divisor.
    pub stride: NonZeroU32,
    /// The sizes.
    pub output: Tensor<'a>,
}

impl<'a> Request<'a> for Differences<'a> {
    fn plan(&self, plan: &mut Plan<'a>) -> Checked {
        let (operands, count) = (&mut Operands::new(), self.output.len());
        let job = Offsets {
            count,
            sizes: operands.integers("offsets", &self.offsets, count + 1, Access::Read)?,
            factors: None,
            stride: self.stride.get().into(),
            leading_zero: false,
            inverse: true,
            output: operands.integers("sizes", &self.output, count, Access::Write)?,
        };
        plan.set(Stage::Main, Job::Offsets(job));
        plan.place(operands.device())
    }
}
